// Plots the last minute of /metrics.
import { request } from "./api.js";
import { byId, element } from "./dom.js";

const POINTS = 60;
const [WIDTH, HEIGHT] = [240, 40];
const number = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

const total = (sample, name, ...labels) =>
  sample.lines
    .filter((line) => line.startsWith(`${name}{`) && labels.every((label) => line.includes(label)))
    .reduce((sum, line) => sum + Number(line.slice(line.lastIndexOf(" "))), 0);
const gauge = (...key) => (now) => total(now, ...key);
const rate = (...key) => (now, before) => Math.max(0, total(now, ...key) - total(before, ...key)) / (now.time - before.time);
const tokens = (tier, state) => (now) => 32 * total(now, "hotloop:kv_blocks", `tier="${tier}"`, state ? `state="${state}"` : "");
const tier = (title, name) => ({
  title,
  unit: (now) => `of ${number.format(tokens(name)(now))} tokens`,
  series: { "in use": tokens(name, "held"), cached: tokens(name, "cached") },
});

const PLOTS = [
  {
    title: "Throughput",
    unit: () => "tokens/s",
    series: { generated: rate("vllm:generation_tokens_total"), prompt: rate("vllm:prompt_tokens_total") },
  },
  {
    title: "Queue",
    unit: () => "sequences",
    series: { running: gauge("vllm:num_requests_running"), waiting: gauge("vllm:num_requests_waiting") },
  },
  tier("KV in memory", "fast"),
  tier("KV on disk", "slow"),
];

function svg(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

function plot({ title, unit, series }) {
  const picture = svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true });
  const [units, peak] = [element("span"), element("span", { className: "peak" })];
  const legend = element("div", { className: "legend" });
  const lines = Object.entries(series).map(([name, read], index) => {
    const [shape, figure] = [svg("polyline", { class: `series-${index}` }), element("b", {}, "0")];
    picture.prepend(shape);
    legend.append(element("span", { className: `series-${index}` }, figure, ` ${name}`));
    return { read, shape, figure, values: [] };
  });
  legend.append(peak);
  byId("plots").append(element("figure", {}, element("figcaption", {}, title, units), picture, legend));

  return (now, before) => {
    for (const line of lines) line.values = [...line.values, line.read(now, before)].slice(-POINTS);
    const top = Math.max(...lines.flatMap((line) => line.values));
    for (const { shape, figure, values } of lines) {
      const x = (index) => ((POINTS - values.length + index) * WIDTH) / (POINTS - 1);
      const points = values.map((value, index) => `${x(index)},${HEIGHT - 1 - (value / (top || 1)) * (HEIGHT - 3)}`);
      // The outline closes out of sight, so that one shape gives both the line and its fill.
      const [left, right, below] = [x(0), WIDTH + 9, HEIGHT + 9];
      shape.setAttribute("points", `${left},${below} ${points.join(" ")} ${right},${points.at(-1).split(",")[1]} ${right},${below}`);
      figure.textContent = number.format(values.at(-1));
    }
    units.textContent = unit(now);
    peak.textContent = `peak ${number.format(top)}`;
  };
}

export async function watchServer() {
  const updates = PLOTS.map(plot);
  for (let before = null; ; await new Promise((resolve) => setTimeout(resolve, 1000))) {
    if (document.hidden) continue;
    try {
      const now = { lines: (await (await request("metrics")).text()).split("\n"), time: performance.now() / 1000 };
      for (const update of updates) update(now, before ?? { ...now, time: now.time - 1 });
      before = now;
    } catch {
      before = null;
    }
    byId("state").textContent = byId("state").className = before ? "live" : "unreachable";
  }
}
