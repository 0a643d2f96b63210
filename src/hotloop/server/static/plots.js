// Plots the last minute of the server's activity.
import { byId, element } from "./dom.js";
import { POINTS } from "./metrics.js";

const [WIDTH, HEIGHT] = [240, 40];
const number = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

const fields = (...names) => Object.fromEntries(names.map((name) => [name, (point) => point[name]]));
const tier = (title, name) => ({
  title,
  isKnown: (point) => point.fast.size > 0, // A server with several keys hides its cache's use.
  unit: (point) => `of ${number.format(point[name].size)} tokens`,
  series: { "in use": (point) => point[name].held, cached: (point) => point[name].cached },
});

const PLOTS = [
  { title: "Throughput", unit: () => "tokens/s", series: fields("generated", "prompt") },
  { title: "Queue", unit: () => "sequences", series: fields("running", "waiting") },
  tier("KV in memory", "fast"),
  tier("KV on disk", "slow"),
];

function svg(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

function plot({ title, unit, series, isKnown = () => true }) {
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
  const whole = element("figure", {}, element("figcaption", {}, title, units), picture, legend);
  byId("plots").append(whole);

  return (history) => {
    whole.hidden = !isKnown(history.at(-1));
    for (const line of lines) line.values = history.map(line.read);
    const top = Math.max(...lines.flatMap((line) => line.values));
    for (const { shape, figure, values } of lines) {
      const x = (index) => ((POINTS - values.length + index) * WIDTH) / (POINTS - 1);
      const points = values.map((value, index) => `${x(index)},${HEIGHT - 1 - (value / (top || 1)) * (HEIGHT - 3)}`);
      // The outline closes out of sight, so that one shape gives both the line and its fill.
      const [left, right, below] = [x(0), WIDTH + 9, HEIGHT + 9];
      shape.setAttribute("points", `${left},${below} ${points.join(" ")} ${right},${points.at(-1).split(",")[1]} ${right},${below}`);
      figure.textContent = number.format(values.at(-1));
    }
    units.textContent = unit(history.at(-1));
    peak.textContent = `peak ${number.format(top)}`;
  };
}

const updates = PLOTS.map(plot);

export function showPlots(history) {
  for (const update of updates) update(history);
}
