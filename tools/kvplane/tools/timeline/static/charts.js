// Above the lanes: the outline of the whole audit, and the window's KV use and queue depth.

import { svg, text } from "./dom.js";
import { COLUMNS } from "./scale.js";
import { count, duration, moment } from "./words.js";

const [OUTLINE_BASE, OUTLINE_HEIGHT] = [43, 36];
const [KV_BASE, QUEUE_BASE, CHART_HEIGHT] = [76, 138, 48];
const HEADINGS = 134;

/** A series of equal buckets from `from` to `to`, as steps that stand on `base`. */
function area(kind, values, { from, to }, scale, base, perUnit) {
  const x = (index) => scale.x(from + ((to - from) * index) / values.length).toFixed(1);
  const steps = values.map((value, index) => `V${base - value * perUnit}H${x(index + 1)}`);
  return svg("path", { class: kind, d: `M${x(0)} ${base}${steps.join("")}V${base}` });
}

export function brush(scale, from, to, height) {
  const [left, right] = [scale.x(from), scale.x(to)];
  const width = Math.max(right - left, 3);
  return svg("rect", { class: "brush", x: left, y: 0.5, width, height: height - 2 });
}

export function drawOutline(element, outline, scale, view) {
  const drawn = [text(14, 14, "", "All arrivals"), brush(scale, view.from, view.to, 44)];
  if (outline) {
    const perUnit = OUTLINE_HEIGHT / Math.max(1, ...outline.arrivals);
    const total = count(
      outline.arrivals.reduce((sum, each) => sum + each),
      "request",
    );
    drawn.unshift(
      area("arrivals", outline.arrivals, outline, scale, OUTLINE_BASE, perUnit),
      area("troubled", outline.troubled, outline, scale, OUTLINE_BASE, perUnit),
      text(
        14,
        31,
        "quiet",
        scale.narrow ? total : `${total} in ${duration(scale.to - scale.from)}`,
      ),
    );
  }
  element.replaceChildren(...drawn);
}

export function drawLoad(element, seen, scale, manyNodes) {
  const ticks = scale.ticks().filter(({ x }) => x < scale.right - 60);
  const drawn = [
    ...scale.grid(4, QUEUE_BASE + 6),
    ...ticks.map(({ x, label }) => text(x + 4, 13, "quiet", label)),
    text(14, 13, "quiet", `${moment(scale.from).slice(0, 10)} UTC`),
    text(14, HEADINGS, "quiet", "Request"),
  ];
  if (!scale.narrow) {
    drawn.push(
      text(COLUMNS.tenant, HEADINGS, "quiet", "Tenant"),
      text(COLUMNS.priority, HEADINGS, "quiet end", "Priority"),
      text(COLUMNS.waited, HEADINGS, "quiet end", "Waited"),
    );
  }
  if (seen) {
    const { kv, waiting, gap } = seen.load;
    const deepest = Math.max(1, ...waiting);
    const chart = (base, name, note, top) => [
      text(14, base - 44, "", name),
      text(14, base - 29, "quiet", note),
      text(scale.left - 6, base - CHART_HEIGHT + 4, "quiet end", top),
      svg("path", { class: "grid", d: `M${scale.left} ${base - CHART_HEIGHT}H${scale.right}` }),
    ];
    drawn.push(
      ...chart(KV_BASE, "KV in use", manyNodes ? "the fullest node" : "of the pool", "100%"),
      ...chart(QUEUE_BASE, "Queue", manyNodes ? "the longest" : "requests waiting", `${deepest}`),
      area("kv", kv, seen, scale, KV_BASE, CHART_HEIGHT),
      area("depth", waiting, seen, scale, QUEUE_BASE, CHART_HEIGHT / deepest),
      area("gap", gap, seen, scale, KV_BASE + 8, 6),
    );
  }
  element.replaceChildren(...drawn);
}

export function loadAt(seen, ms) {
  const { kv, running, waiting, gap } = seen.load;
  const at = Math.floor(((ms - seen.from) / (seen.to - seen.from)) * kv.length);
  if (kv[at] === undefined) return "";
  const levels = `KV ${Math.round(kv[at] * 100)}%, ${running[at]} running, ${waiting[at]} waiting`;
  return `${moment(ms)}\n${levels}${gap[at] ? "\nThe audit has a gap here." : ""}`;
}
