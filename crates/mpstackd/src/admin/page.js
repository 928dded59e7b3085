// Everything from the daemon goes in through textContent, so a name is never markup.
"use strict";

const SPAN_S = 60;
const LABELS = { received: "↓", sent: "↑", rtt: "RTT" };
const cards = new Map();

function say(root, selector, text) {
  root.querySelector(selector).textContent = text ?? "";
}

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(bytes, 1)) / 3));
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function plot(figure, samples, series, unit) {
  const latest = samples.at(-1);
  const peak = Math.max(1, ...samples.flatMap((sample) => series.map((name) => sample[name] ?? 0)));
  const step = 10 ** Math.floor(Math.log10(peak));
  const top = Math.ceil(peak / step) * step;
  say(figure, ".scale", `0 to ${top} ${unit}`);
  for (const name of series) {
    const points = samples.map((sample, index) => {
      if (sample[name] === undefined) return "";
      const pen = samples[index - 1]?.[name] === undefined ? "M" : "L";
      return `${pen}${SPAN_S - latest.time + sample.time},${100 - (100 * sample[name]) / top}`;
    });
    figure.querySelector(`path.${name}`).setAttribute("d", points.join(""));
    say(figure, `span.${name}`, `${LABELS[name]} ${latest[name]?.toFixed(1) ?? "–"} ${unit}`);
  }
}

function showPath(path, time) {
  if (!cards.has(path.name)) {
    const node = document.querySelector("#path").content.firstElementChild.cloneNode(true);
    cards.set(path.name, { node, samples: [] });
    document.querySelector("#paths").append(node);
  }
  const card = cards.get(path.name);
  // Samples from the future are from before the daemon restarted.
  card.samples = card.samples.filter((sample) => sample.time < time && sample.time > time - SPAN_S);
  const last = card.samples.at(-1);
  const mbit = (key) => last && Math.max(0, ((path[key] - last.path[key]) * 8) / 1e6 / (time - last.time));
  const rtt = ["up", "backup"].includes(path.state) && path.rtt_ms ? path.rtt_ms : undefined;
  card.samples.push({ time, path, rtt, received: mbit("bytes_received"), sent: mbit("bytes_sent") });

  const totals = [`${size(path.bytes_received)} received`, `${size(path.bytes_sent)} sent`, `${path.subflows} subflows`];
  if (path.udp === false) totals.push("TCP only: UDP does not pass");
  say(card.node, "h2", path.name);
  say(card.node, ".state", path.state);
  say(card.node, ".reason", path.reason && `Unused: ${path.reason}${path.fix ? `. Fix: ${path.fix}` : ""}`);
  say(card.node, ".totals", [...path.addresses, ...totals].join(" · "));
  card.node.querySelector(".state").dataset.state = path.state;
  plot(card.node.querySelector(".rates"), card.samples, ["received", "sent"], "Mbit/s");
  plot(card.node.querySelector(".delay"), card.samples, ["rtt"], "ms");
}

function outages(tunnel) {
  const down = tunnel?.servers.filter(({ error }) => error).map(({ server, error }) => `${server} is down: ${error}`) ?? [];
  const direct = tunnel?.error && tunnel.when_down === "direct" ? ["New connections go direct, outside the tunnel."] : [];
  return [...down, ...direct].join(" · ");
}

function show(status) {
  const { connections, tunnel, paths } = status;
  const settings = [`${status.role} on ${status.carrier}`, `scheduler ${status.scheduler}`, status.cc, status.version];
  say(document, "#settings", settings.join(" · "));
  say(document, "#connections", `Connections: ${connections.open} open, ${connections.total} in all, ${connections.refused} refused`);
  say(document, "#tunnel", tunnel && `Tunnel to ${tunnel.server}: ${tunnel.state}, ${tunnel.warm} connections ready`);
  say(document, "#datagrams", status.datagrams && `Datagrams: ${status.datagrams.summary}`);
  const noUplink = status.role === "client" && !paths.length ? "No uplink has an address and a default route." : null;
  say(document, "#problem", status.draining ? "The daemon is stopping." : (noUplink ?? outages(tunnel)));
  for (const [name, card] of cards) {
    if (!paths.some((path) => path.name === name)) {
      card.node.remove();
      cards.delete(name);
    }
  }
  paths.forEach((path) => showPath(path, status.uptime_s));
}

async function refresh() {
  try {
    show(await (await fetch("status")).json());
  } catch {
    say(document, "#problem", "The daemon does not answer. These are its last figures.");
  }
  setTimeout(refresh, 1000);
}

refresh();
