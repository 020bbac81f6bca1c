// The stretch of time in view, as {from, to} in milliseconds since 1970.

import { lastMs } from "./address.js";

const SHORTEST_MS = 5;
const LONGEST_MS = 10 * 365 * 86400e3;
const FOLLOWED_MS = 60e3;

export function bounded(from, to) {
  const span = Math.min(Math.max(to - from, SHORTEST_MS), LONGEST_MS);
  const start = Math.max(0, (from + to - span) / 2);
  return { from: Math.floor(start), to: Math.ceil(start + span) };
}

export function padded(from, to, share = 0.02) {
  const margin = Math.max((to - from) * share, SHORTEST_MS);
  return bounded(from - margin, to + margin);
}

export const around = ({ start, end }) => padded(start, Math.max(end, start + 100), 0.3);

export const overlaps = (range, { start, end }) => start <= range.to && end >= range.from;

export const isSliverOf = (range, { start, end }) => end - start < (range.to - range.from) / 100;

export function zoomed({ from, to }, factor, about = (from + to) / 2) {
  return bounded(about - (about - from) * factor, about + (to - about) * factor);
}

/** Of a view with `last` or `follow`. The server's clock counts, since the browser's may be off. */
export function moving(view, { start, end, now }) {
  if (view.last) return bounded(Math.max(0, now - Math.min(lastMs(view.last), LONGEST_MS)), now);
  const newest = end > now + FOLLOWED_MS ? now : end; // one node's clock may be far ahead
  return padded(Math.max(Math.min(start, newest), newest - FOLLOWED_MS), newest);
}
