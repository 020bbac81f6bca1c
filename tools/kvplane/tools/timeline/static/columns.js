// The table to the left of the lanes. Each column is as wide as its cells, up to a limit.

import { labelsFor, widthOf } from "./names.js";
import { duration, shortId } from "./words.js";

export const MARGIN = 14;
export const FONT = "11px system-ui, sans-serif"; // as in style.css

const ID_FONT = "bold 12px ui-monospace, monospace";
const GAP = 10;
const MOST_OF_ROOM = 0.53;

/** In the order in which they stand. Those of the highest `spare` give way first. */
function candidates(rank, withNode) {
  const time = (name, title) => ({
    name,
    title,
    cell: (lane) => duration(lane[name]),
    least: 46,
    isNumber: true,
    spare: name === rank ? 1 : 4,
  });
  return [
    { name: "id", title: "Request", cell: ({ id }) => shortId(id), font: ID_FONT, spare: 0 },
    { name: "tenant", title: "Tenant", cell: ({ tenant }) => tenant, most: 140, spare: 2 },
    withNode && { name: "node", title: "Node", cell: ({ node }) => node, most: 90, spare: 3 },
    {
      name: "class",
      title: "Class",
      cell: (lane) => lane.service_class ?? `${lane.priority}`,
      most: 66,
      spare: 5,
    },
    time("waited", "Waited"),
    time("latency", "Latency"),
  ].filter(Boolean);
}

export function columnsFor(lanes, { room, rank, withNode }) {
  let kept = candidates(rank, withNode).map((column) => fitted(column, lanes));
  const width = () => kept.reduce((sum, column) => sum + column.width + GAP, MARGIN);
  for (const spare of [5, 4, 3, 2, 1]) {
    if (width() > room * MOST_OF_ROOM) kept = kept.filter((column) => column.spare !== spare);
  }
  let left = MARGIN;
  const placed = kept.map((column) => {
    const x = column.isNumber ? left + column.width : left;
    left += column.width + GAP;
    return { ...column, x, isRank: column.name === rank };
  });
  return { placed, width: Math.max(left, Math.min(260, room * 0.4)) };
}

function fitted(column, lanes) {
  const { cell, title, font = FONT, least = 0, most = 110 } = column;
  const cells = column.isNumber ? [] : lanes.map(cell);
  const labels = labelsFor(cells, font, most);
  const widths = [...labels.values()].map((label) => widthOf(label, font));
  const width = Math.ceil(Math.max(least, widthOf(title, FONT), ...widths));
  return { ...column, width, label: (lane) => labels.get(cell(lane)) ?? cell(lane) };
}
