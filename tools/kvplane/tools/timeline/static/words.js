// What the page calls things, and which colour each has.

export const LEGEND = {
  preparing: "Preparing",
  encoding: "Encoding images",
  prefill: "Prefill",
  decode: "Decode",
  turns: "Running",
  blocks: "No KV blocks",
  slot: "No slot",
  budget: "No room in the step",
  encoder: "No encoder budget",
  queue: "Behind others",
  evicted: "Evicted",
  between: "Between nodes",
};

export const RANKS = { waited: "Longest waits", latency: "Longest latencies" };

const REASONS = {
  no_blocks: ["blocks", "no KV blocks"],
  no_slot: ["slot", "no slot"],
  no_budget: ["budget", "no token budget"],
  no_encoder_budget: ["encoder", "no encoder budget"],
  prefill_interval: ["budget", "prefill interval"],
  no_slack: ["budget", "no slack"],
  paced: ["budget", "paced"],
  behind: ["queue", "behind others"],
  beyond_window: ["queue", "deep in the queue"],
  fetching: ["preparing", "fetching images"],
  images_queue: ["queue", "waiting for the image decoder"],
  images: ["preparing", "decoding images"],
  tokenizing_queue: ["queue", "waiting to be tokenized"],
  tokenizing: ["preparing", "tokenizing"],
  grammar_queue: ["queue", "waiting for the grammar compiler"],
  grammar: ["preparing", "compiling its grammar"],
  between_nodes: ["between", "between nodes"],
};

const PARTS = {
  encoding: "encoding",
  prefill: "prefill",
  drafting: "decode",
  decode: "decode",
  running: "turns",
  preempted: "evicted",
  recompute: "evicted",
  swap: "evicted",
  neighbour_prefill: "neighbour",
  earlier_attempts: "between",
  resuming: "between",
};

export const isWork = (state) => ["encoding", "prefill", "decode", "turns"].includes(state);

export function tone({ state, reason }) {
  return isWork(state) || state === "evicted" ? state : (REASONS[reason]?.[0] ?? "queue");
}

/** The colour of a part of the latency's split. */
export const partTone = (part) => REASONS[part]?.[0] ?? PARTS[part] ?? "other";

export function describe({ state, reason, other }) {
  if (state === "evicted") return `evicted for ${shortId(other)}`;
  if (isWork(state)) return LEGEND[state].toLowerCase();
  return REASONS[reason]?.[1] ?? (reason || "before its first verdict");
}

/** A router's own name stands last if it ended the request itself. */
export const nodesOf = ({ node, hops }) => [...hops.map(({ source }) => source), node];

export const describeHop = ({ verdict, target }) =>
  ({ moved: `moved to ${target}`, resumed: `resumed on ${target}` })[verdict] ?? `then ${target}`;

/** In a few words: what it does now, how it ended if early, or else its longest wait. */
export function remarkOn({ outcome, stretches, hops, waited, latency, is_silent: isSilent }) {
  if (isSilent) return { words: "its node is silent" };
  if (outcome === "unfinished") {
    return { words: isWork(stretches.at(-1).state) ? "still running" : "still waiting" };
  }
  if (outcome === "aborted") return { words: "its client left" };
  if (outcome !== "stop" && outcome !== "length") return { words: outcome, failed: true };
  if (hops.length) return { words: describeHop(hops.at(-1)) };
  const length = ({ start, end }) => end - start;
  const waits = stretches.filter(({ state }) => !isWork(state));
  const notable = waited > latency / 3 || waits.some(({ state }) => state === "evicted");
  return { words: notable ? describe(waits.sort((a, b) => length(b) - length(a))[0]) : "" };
}

/** As `explain` takes it: chatcmpl-5249ab…-2 is cmpl-5249ab-2. */
export const shortId = (id) => id.replace(/^(?:chat)?(cmpl-[0-9a-f]{6})[0-9a-f]+/, "$1");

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
