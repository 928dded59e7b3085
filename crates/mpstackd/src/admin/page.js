// Everything from the daemon goes in through textContent, so a name is never markup.
"use strict";

const COLOURS = ["#2a7de1", "#e8890c", "#1ba784", "#b45fd0", "#d6527c", "#8a8f2a", "#3fb1d4", "#96694a"];
// The devices and the outages that are listed until more are asked for.
const FIRST_ROWS = 5;
const span = document.querySelector("#span");
const expanded = new Set();
let status;
let timeline;
// The browser's clock less the daemon's, in seconds, since a router's may be wrong.
let skew = 0;

function say(root, selector, text) {
  root.querySelector(selector).textContent = text || "";
}

function element(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text });
}

function template(name) {
  return document.querySelector(`template#${name}`).content.cloneNode(true);
}

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(bytes, 1)) / 3));
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function duration(seconds) {
  const [length, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([length]) => seconds >= 2 * length) ?? [1, "s"];
  return `${Math.round(seconds / length)} ${unit}`;
}

function clock(time, withSeconds) {
  const then = new Date(1000 * (time + skew));
  const day = then.toDateString() === new Date().toDateString() ? {} : { month: "short", day: "numeric" };
  return then.toLocaleString([], { ...day, hour: "numeric", minute: "2-digit", second: withSeconds ? "2-digit" : undefined });
}

function pair(down, up, unit = "") {
  if ((down ?? up) === null) return "not measured";
  const figure = (value) => value?.toFixed(1) ?? "–";
  return `↓ ${figure(down)} ↑ ${figure(up)} ${unit}`.trim();
}

function works(path) {
  return ["up", "backup"].includes(path.state);
}

function label(name) {
  return status.paths.find((path) => path.name === name)?.label ?? name;
}

function colour(name) {
  const names = [...new Set([...status.paths.map((path) => path.name), ...Object.keys(timeline.links)])];
  return COLOURS[names.indexOf(name) % COLOURS.length];
}

function samples(name) {
  const rows = Object.hasOwn(timeline.links, name) ? timeline.links[name] : [];
  return rows.map(([start, seconds, , [down, up], rtt]) => ({ start, end: start + seconds, down, up, rtt }));
}

// Each layer has its steps: from `start` to `end` it is at `high`, and an area reaches down to `low`.
function chart(figure, legend, unit, layers, outages) {
  const [to, length] = [timeline.now, Number(span.value)];
  const peak = layers.flatMap((layer) => layer.steps).reduce((peak, step) => Math.max(peak, step.high), 1);
  const magnitude = 10 ** Math.floor(Math.log10(peak));
  const top = Math.ceil(peak / magnitude) * magnitude;
  const x = (time) => Math.max(0, 100 - (100 * (to - time)) / length).toFixed(2);
  const y = (value) => (100 - (100 * value) / top).toFixed(2);
  const box = ({ start, end, low, high }) => `M${x(start)},${y(low)}H${x(end)}V${y(high)}H${x(start)}Z`;
  const line = ({ start, end, high }, index, steps) => {
    const isJoined = index > 0 && start - steps[index - 1].end <= timeline.step_s;
    return `${isJoined ? "L" : "M"}${x(start)},${y(high)}H${x(end)}`;
  };
  // An outage stays visible however long the span is.
  const marks = outages.filter(({ ended }) => (ended ?? to) > to - length)
    .map(({ began, ended }) => ({ start: began, end: Math.max(ended ?? to, began + length / 150), low: 0, high: top }));
  figure.replaceChildren(template("chart"));
  figure.hidden = false;
  const svg = figure.querySelector("svg");
  svg.setAttribute("aria-label", legend);
  for (const { kind, steps, color } of [{ kind: "outage", steps: marks }, ...layers]) {
    const path = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
    path.setAttribute("class", kind);
    path.setAttribute("d", steps.map(kind === "line" ? line : box).join(""));
    path.style.color = color ?? "";
  }
  say(figure, ".legend", legend);
  say(figure, ".scale", `${top} ${unit}`);
  figure.querySelector(".times").append(...[1, 0.5, 0].map((part) => element("span", clock(to - part * length, length <= 60))));
}

function bondChart() {
  const sums = new Map();
  const areas = Object.keys(timeline.links).map((name) => {
    const steps = samples(name).map(({ start, end, down, up }) => {
      const slot = Math.floor(start / timeline.step_s);
      const below = sums.get(slot) ?? { down: 0, high: 0 };
      sums.set(slot, { start, end, down: below.down + down, high: below.high + up });
      return { start, end, low: below.down, high: below.down + down };
    });
    return { kind: "area", steps, color: colour(name) };
  });
  const upload = { kind: "line", steps: [...sums.values()].sort((a, b) => a.start - b.start) };
  chart(document.querySelector("#bond"), "Download by link; the line is upload", "Mbit/s", [...areas, upload], status.outages);
}

// Keeps each row's node, so that one which was opened stays so.
function list(id, rows) {
  const section = document.querySelector(`#${id}`);
  const [holder, more] = [section.querySelector("div"), section.querySelector("button")];
  const shown = more && !expanded.has(id) ? rows.slice(0, FIRST_ROWS) : rows;
  const old = new Map([...holder.children].map((node) => [node.dataset.key, node]));
  section.hidden = !rows.length;
  if (more) Object.assign(more, { hidden: shown.length === rows.length, textContent: `Show all ${rows.length}` });
  const nodes = shown.map((row) => {
    const node = old.get(row.key) ?? template("row").firstElementChild;
    node.dataset.key = row.key;
    for (const part of ["name", "state", "figures", "last", "reason", "warning"]) say(node, `.${part}`, row[part]);
    node.querySelector(".state").dataset.well = row.isWell;
    node.querySelector("dl").replaceChildren(...row.facts.filter(([, value]) => value).map(([name, value]) => {
      const fact = element("div");
      fact.append(element("dt", name), element("dd", value));
      return fact;
    }));
    row.draw?.(node);
    return node;
  });
  if (nodes.length !== old.size || nodes.some((node, index) => node !== holder.children[index])) holder.replaceChildren(...nodes);
}

function pathRow(path) {
  const percent = (share) => (share === null ? null : 100 * share);
  const ms = (value, when) => (value ? [`${value.toFixed(0)} ms ${when}`] : []);
  const uses = ["overflow", "interactive"].filter((use) => path[use]);
  const isWrapped = works(path) && path.carrier !== status.carrier;
  return {
    key: path.name,
    name: label(path.name),
    state: path.state === "up" ? uses.join(", ") : path.state,
    isWell: works(path),
    figures: works(path) && pair(path.down_mbit, path.up_mbit),
    last: works(path) && (path.rtt_ms ? `${path.rtt_ms.toFixed(0)} ms` : "– ms"),
    reason: !works(path) && `Unused: ${path.reason}${path.fix ? `. Fix: ${path.fix}` : ""}`,
    warning: path.warning,
    facts: [
      ["Capacity", pair(path.down_capacity_mbit, path.up_capacity_mbit, "Mbit/s")],
      ["Loss", pair(percent(path.down_loss), percent(path.up_loss), "%")],
      ["Delay", [...ms(path.idle_rtt_ms, "idle"), ...ms(path.loaded_rtt_ms, "loaded")].join(", ") || "not measured"],
      ["Carried", `↓ ${size(path.bytes_received)} ↑ ${size(path.bytes_sent)}`],
      ["Cap", path.cap_bytes && `${size(path.used_bytes)} of ${size(path.cap_bytes)}`],
      ["Carries", path.udp === false ? "TCP only: UDP does not pass" : isWrapped && "all inside UDP: MPTCP does not pass"],
      [path.name, path.addresses.join(", ")],
    ],
    draw(node) {
      const swatch = Object.assign(node.querySelector(".swatch"), { hidden: false });
      swatch.style.color = colour(path.name);
      const steps = samples(path.name).filter(({ rtt }) => rtt !== null).map((sample) => ({ ...sample, high: sample.rtt }));
      const outages = status.outages.filter(({ name }) => name === path.name);
      chart(node.querySelector("figure"), "Round trip", "ms", [{ kind: "line", steps, color: colour(path.name) }], outages);
    },
  };
}

function deviceRow(device) {
  return {
    key: device.id,
    name: device.name,
    state: device.priority !== "normal" && device.priority,
    isWell: true,
    figures: device.down_mbit + device.up_mbit >= 0.05 && pair(device.down_mbit, device.up_mbit),
    last: size(device.bytes_sent + device.bytes_received),
    facts: [
      ...device.paths.map((path) => [label(path.name), `↓ ${size(path.bytes_received)} ↑ ${size(path.bytes_sent)}`]),
      [device.id, device.addresses.join(", ")],
    ],
  };
}

function outageRow({ name, cause, began, ended }) {
  return {
    key: `${began} ${name}`,
    name: label(name),
    state: ended === null && "still out",
    isWell: false,
    figures: clock(began),
    last: duration(Math.max(0, (ended ?? Date.now() / 1000 - skew) - began)),
    facts: [["Cause", cause]],
  };
}

function clientRow(client) {
  const isOnline = client.online_s !== null;
  return {
    key: client.name,
    name: client.name,
    state: isOnline ? "online" : "offline",
    isWell: isOnline,
    figures: isOnline && pair(client.down_mbit, client.up_mbit),
    last: size(client.bytes_sent + client.bytes_received),
    facts: [
      ["Online for", isOnline && duration(client.online_s)],
      ["Carried", `↓ ${size(client.bytes_sent)} ↑ ${size(client.bytes_received)}`],
      ["Links", client.links.join(", ")],
      ["Connections", client.connections],
      ["Ports", client.ports.join(", ")],
    ],
  };
}

function troubles({ draining, role, paths, tunnel, published, reload }) {
  const pathTrouble = (path) => (works(path)
    ? path.warning && `${label(path.name)}: ${path.warning.split(":")[0]}`
    : path.state !== "no-server" && `${label(path.name)} is ${path.state}`);
  return [
    draining && "The daemon is stopping",
    role === "client" && !paths.length && "No uplink has an address and a default route",
    ...(tunnel?.servers ?? []).map(({ server, error }) => error && `The server ${server} is down`),
    tunnel?.error && tunnel.when_down === "direct" && "New connections go direct, outside the tunnel",
    ...paths.map(pathTrouble),
    ...published.map(({ port, error }) => error && `Port ${port} is not published`),
    reload.problems.length && "The last reload was refused",
  ].filter(Boolean);
}

function lead(text, isWell) {
  say(document, "h1", text);
  document.querySelector("h1").dataset.well = isWell;
}

function show() {
  const { connections, tunnel, paths, clients, devices, outages, published, reload } = status;
  const wrong = troubles(status);
  lead(wrong.join(". ") || "All is well", !wrong.length);
  const sum = (key) => [...paths, ...clients].reduce((total, each) => total + each[key], 0);
  say(document, "#rate", paths.length + clients.length && pair(sum("down_mbit"), sum("up_mbit"), "Mbit/s"));
  span.hidden = status.role !== "client";
  if (!span.hidden) bondChart();
  list("paths", paths.map(pathRow));
  list("clients", clients.map(clientRow));
  // Whoever fills the links now comes first.
  const load = (device) => Math.round(Math.log2(1 + device.down_mbit + device.up_mbit) / 2);
  list("devices", devices.toSorted((a, b) => load(b) - load(a)).map(deviceRow));
  list("outages", outages.map(outageRow));
  document.querySelector("footer").replaceChildren(...[
    ...reload.problems,
    reload.needs_restart.length && `Waiting for a restart: ${reload.needs_restart.join(", ")}`,
    tunnel && `Tunnel to ${tunnel.server}: ${tunnel.state}, ${tunnel.warm} connections ready`,
    status.datagrams && `Datagrams: ${status.datagrams.summary}`,
    ...published.map(({ port, to, state, error }) => `Port ${port} to ${to}: ${error ?? state}`),
    `Connections: ${connections.open} open, ${connections.total} in all, ${connections.refused} refused`,
    `mpstackd ${status.version} · ${status.role} on ${status.carrier} · scheduler ${status.scheduler} · ${status.cc}`,
  ].filter(Boolean).map((text) => element("p", text)));
}

async function refresh(hasNewSpan) {
  const get = async (address) => (await fetch(address)).json();
  try {
    if (hasNewSpan || !timeline || Date.now() / 1000 - skew - timeline.now >= Math.min(timeline.step_s, 60)) {
      timeline = await get(`timeline?seconds=${span.value}`);
      skew = Date.now() / 1000 - timeline.now;
    }
    status = await get("status");
  } catch {
    return lead("The daemon does not answer. These are its last figures.", false);
  }
  show();
}

async function poll() {
  await refresh(false);
  setTimeout(poll, 1000);
}

span.addEventListener("change", () => refresh(true));
for (const button of document.querySelectorAll("section button")) {
  button.addEventListener("click", () => expanded.add(button.parentElement.id) && show());
}
poll();
