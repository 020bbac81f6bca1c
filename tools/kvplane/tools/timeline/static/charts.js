// Above the lanes: the outline of the whole audit, each node's load, and the time axis.

import { isFiltered } from "./address.js";
import { FONT, MARGIN } from "./columns.js";
import { svg, text } from "./dom.js";
import { labelsFor, widthOf } from "./names.js";
import { count, duration, moment } from "./words.js";

const OUTLINE_HEIGHT = 44;
const AXIS_HEIGHT = 24;
const NODE_FONT = "12px system-ui, sans-serif";
const SCALE_WIDTH = 90; // of "KV 0–100%"

const peak = (values) => Math.max(0, ...values);

/** Equal buckets from `from` to `to`, as steps that stand on `base`. A null leaves a hole. */
function area(kind, values, { from, to }, scale, base, perUnit) {
  const x = (index) => scale.x(from + ((to - from) * index) / values.length).toFixed(1);
  let fill = "";
  let line = "";
  values.forEach((value, index) => {
    if (value === null) return;
    const y = (base - value * perUnit).toFixed(1);
    const opens = (values[index - 1] ?? null) === null;
    const closes = (values[index + 1] ?? null) === null;
    const step = `V${y}H${x(index + 1)}`;
    fill += `${opens ? `M${x(index)} ${base}` : ""}${step}${closes ? `V${base}` : ""}`;
    line += `${opens ? `M${x(index)} ${y}` : ""}${step}`;
  });
  const paths = [svg("path", { class: "fill", d: fill }), svg("path", { class: "line", d: line })];
  return svg("g", { class: kind }, paths);
}

export function brush(scale, from, to, height) {
  const left = scale.x(from);
  const width = Math.max(scale.x(to) - left, 3);
  return svg("rect", { class: "brush", x: left, y: 0.5, width, height: height - 2 });
}

export function drawOutline(element, outline, scale, range, view) {
  const drawn = [
    text(MARGIN, 14, "", isFiltered(view) ? "All that match" : "All arrivals"),
    brush(scale, range.from, range.to, OUTLINE_HEIGHT),
  ];
  if (outline) {
    const perUnit = (OUTLINE_HEIGHT - 8) / Math.max(1, ...outline.arrivals);
    const sum = outline.arrivals.reduce((sum, each) => sum + each);
    const span = scale.left > 200 ? ` in ${duration(scale.to - scale.from)}` : "";
    drawn.unshift(
      area("arrivals", outline.arrivals, outline, scale, OUTLINE_HEIGHT - 1, perUnit),
      area("troubled", outline.troubled, outline, scale, OUTLINE_HEIGHT - 1, perUnit),
      text(MARGIN, 31, "quiet", count(sum, "request") + span),
    );
  }
  element.replaceChildren(...drawn);
}

/** A strip for each node. All have the same scales, so that they can be compared. */
export function drawLoad(element, seen, scale) {
  const { charts, nodes } = seen.load;
  const chart = [42, 42, 24][charts.length] ?? 16; // the height of each of a strip's two
  const strip = 2 * chart + 14;
  const deepest = Math.max(1, ...charts.map(({ waiting }) => peak(waiting)));
  const room = Math.max(scale.left - MARGIN - SCALE_WIDTH, 60);
  const names = labelsFor(
    charts.map(({ node }) => node),
    NODE_FONT,
    room,
  );
  const strips = charts.map(({ node, kv, waiting, gap }, index) => {
    const top = index * strip;
    const kvBase = top + 5 + chart;
    const queueBase = kvBase + 5 + chart;
    const peaks = `peak: KV ${Math.round(peak(kv) * 100)}%, ${peak(waiting)} waiting`;
    const name = text(MARGIN, top + 14, "node", names.get(node));
    name.dataset.node = node;
    return svg(
      "g",
      { class: "strip", "data-of": node },
      index > 0 && svg("path", { class: "grid", d: `M0 ${top}H${scale.right + MARGIN}` }),
      name,
      widthOf(peaks, FONT) < room && text(MARGIN, top + 30, "quiet", peaks),
      text(scale.left - 8, kvBase - chart / 2, "quiet end", "KV 0–100%"),
      text(scale.left - 8, queueBase - chart / 2, "quiet end", `Queue 0–${deepest}`),
      area("kv", kv, seen, scale, kvBase, chart),
      area("depth", waiting, seen, scale, queueBase, chart / deepest),
      area("gap", gap, seen, scale, kvBase + 4, 4),
    );
  });
  const more = `${count(nodes - charts.length, "more node")} with shorter queues. Choose one above.`;
  const note = nodes > charts.length ? more : nodes ? "" : "No load is on record here.";
  const bottom = charts.length * strip;
  const height = Math.max(bottom + (note ? 24 : 0), strip);
  element.setAttribute("height", height);
  element.replaceChildren(
    ...scale.grid(0, height),
    ...strips,
    ...(note ? [text(MARGIN, bottom + 14, "quiet", note)] : []),
  );
}

export function drawAxis(element, columns, scale) {
  const middle = AXIS_HEIGHT / 2;
  const title = ({ x, title, isNumber, isRank }) =>
    text(x, middle, `${isRank ? "slow" : "quiet"} ${isNumber ? "end" : ""}`, title);
  const day = `${moment(scale.from).slice(0, 10)} UTC`;
  const dayEnds = scale.left + widthOf(day, FONT) + 10;
  const ticks = scale.ticks().filter(({ x }) => x > dayEnds && x < scale.right - 60);
  element.replaceChildren(
    ...columns.placed.map(title),
    text(scale.left + 2, middle, "quiet", day),
    ...ticks.flatMap(({ x, label }) => [
      svg("line", { class: "grid", x1: x, x2: x, y1: 0, y2: AXIS_HEIGHT }),
      text(x + 4, middle, "quiet", label),
    ]),
  );
}

export function loadAt(seen, ms) {
  const lines = seen.load.charts.map(({ node, kv, running, waiting, gap }) => {
    const at = Math.floor(((ms - seen.from) / (seen.to - seen.from)) * kv.length);
    if ((kv[at] ?? null) === null) return `${node}: no record`;
    const levels = `KV ${Math.round(kv[at] * 100)}%, ${running[at]} running, ${waiting[at]} waiting`;
    return `${node}: ${levels}${gap[at] ? ". The audit has a gap here." : ""}`;
  });
  return [moment(ms), ...lines].join("\n");
}
