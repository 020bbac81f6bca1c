// A lane for each request, and an arrow for each eviction. Only the rows in sight are drawn.

import { svg, text } from "./dom.js";
import { overlaps } from "./range.js";
import { describe, describeHop, duration, isWork, nodesOf, remarkOn, shortId, tone } from "./words.js";

export const ROW = 20;

const BAR = 14;
const LETTER = 6.2; // about how wide one of a label's is
const MOST_ARROWS = 150;

/** Give each stretch its end, and names to its fields. */
export function unpacked(lane) {
  const stretches = lane.stretches.map(([start, state, reason, other], index, all) => {
    return { start, end: all[index + 1]?.[0] ?? lane.end, state, reason, other };
  });
  return { ...lane, start: stretches[0].start, stretches };
}

export function drawLanes(element, lanes, scale, { columns, top, height, selected, holders }) {
  const middle = (index) => index * ROW + ROW / 2 + 4 - top;
  const evictions = evictionsOf(lanes);
  const touches = (eviction) => eviction.ids.includes(selected);
  const related = new Set(evictions.filter(touches).flatMap(({ ids }) => ids));
  const tinted = new Set([...related, ...holders]);
  const first = Math.max(0, Math.floor(top / ROW) - 1);
  const rows = lanes.slice(first, first + height / ROW + 3).map((lane, index) => {
    const kind = lane.id === selected ? "selected" : tinted.has(lane.id) ? "related" : "";
    return row(lane, middle(first + index), scale, columns, kind);
  });
  const inSight = (index) => middle(index) > -ROW && middle(index) < height + ROW;
  const arrows = evictions
    .filter(({ at, from, to }) => at >= scale.from && at <= scale.to && [from, to].some(inSight))
    .filter((eviction, index) => index < MOST_ARROWS || touches(eviction))
    .map((eviction) => {
      const kind = touches(eviction) ? "strong" : related.size ? "faint" : "";
      return arrow(eviction, scale.x(eviction.at), middle, kind);
    });
  element.setAttribute("height", height);
  element.replaceChildren(...scale.grid(0, height), ...rows, ...arrows);
}

function evictionsOf(lanes) {
  const places = new Map(lanes.map((lane, index) => [lane.id, index]));
  return lanes.flatMap((lane, to) =>
    lane.stretches
      .filter(({ state, other }) => state === "evicted" && places.has(other))
      .map(({ start, other }) => ({
        at: start,
        from: places.get(other),
        to,
        ids: [other, lane.id],
      })),
  );
}

function row(lane, y, scale, columns, kind) {
  function cell({ name, x, label, isNumber }) {
    const slow = name === "waited" && lane.waited > lane.latency / 3;
    const look = name === "id" ? "id" : `cell-${name} ${slow ? "slow" : "quiet"}`;
    return text(x, y, isNumber ? `${look} end` : look, label(lane));
  }
  return svg(
    "g",
    { class: `lane ${kind} ${lane.matches ? "" : "aside"}`, "data-id": lane.id },
    svg("rect", { class: "row", y: y - ROW / 2, width: "100%", height: ROW }),
    columns.placed.map(cell),
    lane.stretches.map((stretch, index) => bar(stretch, index, y, scale, lane.hops)),
    lane.hops.map((hop, at) => hopMark(hop, lane.hops[at + 1]?.left_ms ?? lane.end, y, scale)),
    overlaps(scale, lane) ? remark(lane, y, scale) : !lane.matches && elsewhere(lane, y, scale),
  );
}

function bar(stretch, index, y, scale, hops) {
  if (stretch.end < scale.from || stretch.start > scale.to) return [];
  const x = scale.x(stretch.start);
  const width = Math.max(scale.x(stretch.end) - x, 1);
  const kind = tone(stretch);
  const box = { x, y: y - BAR / 2, width, height: BAR };
  const length = duration(stretch.end - stretch.start);
  const brief = describe(stretch).replace(/ (for )?cmpl-.*/, "");
  // Where a diamond stands, the node's name takes the label's place.
  const isPlain = isWork(stretch.state) || hops.some((hop) => hop.came_ms === stretch.start);
  const labels = isPlain ? [] : [`${describe(stretch)}, ${length}`, `${brief}, ${length}`, length];
  const label = labels.find((words) => words.length * LETTER + 14 < width);
  return [
    svg("rect", { class: `stretch ${kind}`, "data-index": index, ...box }),
    label && text(x + 8, y, `label ${kind}`, label),
  ];
}

/** A diamond where it came to another node, and that node's name if there is room. */
function hopMark(hop, until, y, scale) {
  if (hop.came_ms < scale.from || hop.came_ms > scale.to) return [];
  const x = scale.x(hop.came_ms);
  const words = describeHop(hop);
  const fits = words.length * LETTER + 14 < scale.x(until) - x;
  return [
    svg("path", { class: "hop", d: `M${x} ${y - 6}l5 6l-5 6l-5 -6z` }),
    fits && text(x + 9, y, "label hop-name", words),
  ];
}

/** After the lane if there is room, or else before it. */
function remark(lane, y, scale) {
  const { words, failed } = remarkOn(lane);
  if (!words) return null;
  const kind = failed ? "failed" : "quiet";
  const [start, end, width] = [scale.x(lane.start), scale.x(lane.end), words.length * LETTER + 8];
  if (end + width < scale.right) return text(end + 6, y, `remark ${kind}`, words);
  return start - width > scale.left && text(start - 6, y, `remark ${kind} end`, words);
}

function elsewhere({ start, end }, y, scale) {
  return end < scale.from
    ? text(scale.left + 6, y, "remark quiet", `← ${duration(scale.from - end)} earlier`)
    : text(scale.right - 6, y, "remark quiet end", `${duration(start - scale.to)} later →`);
}

/** From the beneficiary, bowed so that it does not hide where the eviction begins. */
function arrow({ from, to, ids }, x, middle, kind) {
  const way = Math.sign(to - from);
  const [y1, y2] = [middle(from), middle(to) - (way * BAR) / 2];
  const bow = Math.min(14, Math.abs(y2 - y1) / 8);
  const neck = y2 - way * 6;
  return svg(
    "g",
    { class: `arrow ${kind}`, "data-beneficiary": ids[0], "data-victim": ids[1] },
    svg("circle", { cx: x, cy: y1, r: 2 }),
    svg("path", { class: "shaft", d: `M${x} ${y1}Q${x - bow} ${(y1 + neck) / 2} ${x} ${neck}` }),
    svg("path", { d: `M${x} ${y2}L${x - 3} ${neck}h6z`, "stroke-width": 0.5 }),
  );
}

export function tipFor(lane, stretch) {
  const way = nodesOf(lane).join(" → ");
  const who = [lane.tenant, lane.service_class, `priority ${lane.priority}`, way].filter(Boolean);
  const last = stretch && lane.hops.findLast(({ came_ms: came }) => came <= stretch.start);
  const where = last && `On ${last.target}.`;
  const inAll = lane.outcome === "unfinished" ? "so far" : "in all";
  const whole = `${duration(lane.latency)} ${inAll}, ${duration(lane.waited)} waiting`;
  const here = stretch && `${describe(stretch)}: ${duration(stretch.end - stretch.start)}`;
  const held = stretch?.state === "paused" && "It kept its KV.";
  // The audit has no event when the one ahead changes, so this is true only of the wait's start.
  const ahead = stretch?.reason === "behind" && `At first behind ${shortId(stretch.other)}.`;
  const lines = [here, where, held, ahead, lane.id, who.join(", "), `${lane.outcome}; ${whole}`];
  return lines.filter(Boolean).join("\n");
}
