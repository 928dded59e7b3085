// Everything from the daemon goes in through textContent, so a name is never markup.
"use strict";

const KEPT_S = 3600;
const LABELS = { received: "↓", sent: "↑", rtt: "RTT" };
const cards = new Map();
const span = document.querySelector("#span");
let past = {};
let latest;

function say(root, selector, text) {
  root.querySelector(selector).textContent = text ?? "";
}

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(bytes, 1)) / 3));
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function duration(seconds) {
  const [length, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([length]) => seconds >= 2 * length) ?? [1, "s"];
  return `${Math.round(seconds / length)} ${unit}`;
}

// By the browser's clock, since a router's may be wrong.
function ago(seconds) {
  const then = new Date(Date.now() - 1000 * seconds);
  return then.toLocaleString([], { dateStyle: seconds > 43200 ? "medium" : undefined, timeStyle: "short" });
}

function pair(down, up, unit) {
  const figure = (value) => value?.toFixed(1) ?? "–";
  return `↓ ${figure(down)} ↑ ${figure(up)} ${unit}`;
}

function element(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text });
}

function facts(list, entries) {
  const known = Object.entries(entries).filter(([, value]) => value);
  list.replaceChildren(...known.map(([name, value]) => {
    const fact = element("div");
    fact.append(element("dt", name), element("dd", value));
    return fact;
  }));
}

function plot(figure, all, series, unit) {
  const last = all.at(-1);
  const samples = all.filter((sample) => sample.time >= last.time - span.value);
  const peak = Math.max(1, ...samples.flatMap((sample) => series.map((name) => sample[name] ?? 0)));
  const step = 10 ** Math.floor(Math.log10(peak));
  const top = Math.ceil(peak / step) * step;
  say(figure, ".span", span.selectedOptions[0].text);
  say(figure, ".scale", `0 to ${top} ${unit}`);
  for (const name of series) {
    const points = samples.map((sample, index) => {
      if (sample[name] === undefined) return "";
      const pen = samples[index - 1]?.[name] === undefined ? "M" : "L";
      return `${pen}${100 - (100 * (last.time - sample.time)) / span.value},${100 - (100 * sample[name]) / top}`;
    });
    figure.querySelector(`path.${name}`).setAttribute("d", points.join(""));
    say(figure, `span.${name}`, `${LABELS[name]} ${last[name]?.toFixed(1) ?? "–"} ${unit}`);
  }
}

function works(path) {
  return ["up", "backup"].includes(path.state);
}

function showPath(path, time) {
  if (!cards.has(path.name)) {
    const node = document.querySelector("#path").content.firstElementChild.cloneNode(true);
    const earlier = Object.hasOwn(past, path.name) ? past[path.name] : [];
    cards.set(path.name, { node, samples: earlier.map(([time, received, sent, rtt]) => ({ time, received, sent, rtt: rtt || undefined })) });
    document.querySelector("#paths").append(node);
  }
  const card = cards.get(path.name);
  // Samples from the future are from before the daemon restarted.
  card.samples = card.samples.filter((sample) => sample.time < time && sample.time > time - KEPT_S);
  card.samples.push({ time, rtt: (works(path) && path.rtt_ms) || undefined, received: path.down_mbit, sent: path.up_mbit });

  const percent = (share) => (share === null ? null : 100 * share);
  const ms = (value, when) => (value ? [`${value.toFixed(0)} ms ${when}`] : []);
  say(card.node, "h2", path.name);
  say(card.node, ".state", path.state);
  say(card.node, ".reason", path.reason && `Unused: ${path.reason}${path.fix ? `. Fix: ${path.fix}` : ""}`);
  say(card.node, ".warning", path.warning);
  facts(card.node.querySelector("dl"), {
    Capacity: (path.down_capacity_mbit ?? path.up_capacity_mbit) && pair(path.down_capacity_mbit, path.up_capacity_mbit, "Mbit/s"),
    Loss: (path.down_loss ?? path.up_loss) !== null && pair(percent(path.down_loss), percent(path.up_loss), "%"),
    Delay: [...ms(path.idle_rtt_ms, "idle"), ...ms(path.loaded_rtt_ms, "loaded")].join(", "),
    Carried: `↓ ${size(path.bytes_received)} ↑ ${size(path.bytes_sent)}`,
    Cap: path.cap_bytes && `${size(path.used_bytes)} of ${size(path.cap_bytes)}`,
    Carries: path.udp === false && "TCP only: UDP does not pass",
    Addresses: path.addresses.join(", "),
  });
  card.node.querySelector(".state").dataset.state = path.state;
  plot(card.node.querySelector(".rates"), card.samples, ["received", "sent"], "Mbit/s");
  plot(card.node.querySelector(".delay"), card.samples, ["rtt"], "ms");
}

function clientCard(client) {
  const node = document.querySelector("#client").content.firstElementChild.cloneNode(true);
  const isOnline = client.online_s !== null;
  say(node, "h2", client.name);
  say(node, ".state", isOnline ? `online since ${ago(client.online_s)}` : "offline");
  node.querySelector(".state").dataset.state = isOnline ? "up" : "offline";
  facts(node.querySelector("dl"), {
    Rate: isOnline && pair(client.down_mbit, client.up_mbit, "Mbit/s"),
    Carried: `↓ ${size(client.bytes_sent)} ↑ ${size(client.bytes_received)}`,
    Links: client.links.join(", "),
    Connections: client.connections,
    Ports: client.ports.join(", "),
  });
  return node;
}

function troubles({ draining, role, paths, tunnel, published, transparent_error }) {
  const isDirect = tunnel?.error && tunnel.when_down === "direct";
  return [
    draining && "The daemon is stopping",
    role === "client" && !paths.length && "No uplink has an address and a default route",
    ...(tunnel?.servers ?? []).map(({ server, error }) => error && `The server ${server} is down`),
    isDirect && "New connections go direct, outside the tunnel",
    transparent_error && "The firewall keeps the LAN from the tunnel",
    ...paths.map((path) => (works(path) ? path.warning && `${path.name}: ${path.warning.split(":")[0]}` : path.state !== "no-server" && `${path.name} is ${path.state}`)),
    ...published.map(({ port, error }) => error && `Port ${port} is not published`),
  ].filter(Boolean);
}

function lead(text, isWell) {
  say(document, "h1", text);
  document.querySelector("h1").dataset.well = isWell;
}

function show(status) {
  const { connections, tunnel, paths, clients, outages, published, uptime_s: now } = status;
  const wrong = troubles(status);
  lead(wrong.join(". ") || "All is well", !wrong.length);
  const sum = (key) => [...paths, ...clients].reduce((total, each) => total + each[key], 0);
  say(document, "#rate", paths.length + clients.length ? pair(sum("down_mbit"), sum("up_mbit"), "Mbit/s") : null);
  span.hidden = !paths.length;

  for (const [name, card] of cards) {
    if (!paths.some((path) => path.name === name)) {
      card.node.remove();
      cards.delete(name);
    }
  }
  paths.forEach((path) => showPath(path, now));
  document.querySelector("#clients").replaceChildren(...clients.map(clientCard));

  document.querySelector("#outages").hidden = !outages.length;
  document.querySelector("#outages ul").replaceChildren(...outages.map(({ name, cause, began_s, ended_s }) => {
    const length = `${duration((ended_s ?? now) - began_s)}${ended_s === null ? " so far" : ""}`;
    return element("li", `${ago(now - began_s)}, ${name}, ${length}: ${cause}`);
  }));
  document.querySelector("footer").replaceChildren(...[
    tunnel && `Tunnel to ${tunnel.server}: ${tunnel.state}, ${tunnel.warm} connections ready`,
    status.transparent_error,
    status.datagrams && `Datagrams: ${status.datagrams.summary}`,
    ...published.map(({ port, to, state, error }) => `Port ${port} to ${to}: ${error ?? state}`),
    `Connections: ${connections.open} open, ${connections.total} in all, ${connections.refused} refused`,
    `mpstackd ${status.version} · ${status.role} on ${status.carrier} · scheduler ${status.scheduler} · ${status.cc}`,
  ].filter(Boolean).map((text) => element("p", text)));
}

async function refresh() {
  try {
    if (!latest) past = await (await fetch("history")).json();
    latest = await (await fetch("status")).json();
    show(latest);
  } catch {
    lead("The daemon does not answer. These are its last figures.", false);
  }
  setTimeout(refresh, 1000);
}

span.addEventListener("change", () => latest && show(latest));
refresh();
