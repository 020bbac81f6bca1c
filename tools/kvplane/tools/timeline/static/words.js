// What the page calls things, and which colour each has.

export const LEGEND = {
  prefill: "Prefill",
  decode: "Decode",
  turns: "Running or taking turns",
  blocks: "No KV blocks",
  slot: "No slot",
  budget: "No room in the step",
  queue: "Behind others",
  evicted: "Evicted",
};

const REASONS = {
  no_blocks: ["blocks", "no KV blocks"],
  no_slot: ["slot", "no slot"],
  no_budget: ["budget", "no token budget"],
  prefill_interval: ["budget", "prefill interval"],
  no_slack: ["budget", "no slack"],
  paced: ["budget", "paced"],
  behind: ["queue", "behind others"],
  beyond_window: ["queue", "deep in the queue"],
};

const PARTS = {
  prefill: "prefill",
  decode: "decode",
  running: "turns",
  preempted: "evicted",
  recompute: "evicted",
  swap: "evicted",
  neighbour_prefill: "neighbour",
};

export const isWork = (state) => ["prefill", "decode", "turns"].includes(state);

export function tone({ state, reason }) {
  return isWork(state) || state === "evicted" ? state : (REASONS[reason]?.[0] ?? "queue");
}

/** The colour of a part of the latency's split. */
export const partTone = (part) => REASONS[part]?.[0] ?? PARTS[part] ?? "other";

export function describe({ state, reason, other }) {
  if (state === "evicted") return `evicted for ${shortId(other)}`;
  if (isWork(state)) return LEGEND[state].toLowerCase();
  if (reason === "behind" && other) return `behind ${shortId(other)}`;
  return REASONS[reason]?.[1] ?? (reason || "waiting for the next step");
}

export const endedWell = ({ outcome }) => outcome === "stop" || outcome === "length";

/** In a few words: how it failed, or else its longest wait. */
export function trouble(lane) {
  const length = ({ start, end }) => end - start;
  const waits = lane.stretches.filter(({ state }) => !isWork(state));
  return endedWell(lane) ? describe(waits.sort((a, b) => length(b) - length(a))[0]) : lane.outcome;
}

export const shortId = (id) => clip(id.replace(/^(?:chat)?(cmpl-\w{6})\w+/, "$1"), 13);

export function clip(words, most) {
  const letters = [...words];
  return letters.length > most ? `${letters.slice(0, most - 1).join("")}…` : words;
}

export function duration(ms) {
  if (ms < 9.95) return `${ms.toFixed(1)} ms`;
  if (ms < 999.5) return `${ms.toFixed(0)} ms`;
  if (ms < 120e3) return `${(ms / 1e3).toFixed(ms < 9995 ? 2 : 1)} s`;
  if (ms < 7200e3) return `${(ms / 60e3).toFixed(0)} min`;
  return ms < 172800e3 ? `${(ms / 3600e3).toFixed(1)} h` : `${(ms / 86400e3).toFixed(1)} days`;
}

/** As 2030-01-31 23:59:59.999, in UTC. */
export const moment = (ms) => new Date(ms).toISOString().slice(0, 23).replace("T", " ");

export const count = (number, noun) =>
  `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
