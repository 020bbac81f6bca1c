// Beside the lanes: a list of requests, or the story of one.

import { rankOf } from "./address.js";
import { byId, html } from "./dom.js";
import { bar, heading, pair, quiet } from "./pieces.js";
import { overlaps } from "./range.js";
import { explanation, lifeOf } from "./story.js";
import { count, duration, RANKS, remarkOn, shortId, tone } from "./words.js";

const MOST_LISTED = 1000;

const panel = byId("panel");
const places = new Map(); // how far each list was scrolled, for the way back to it
let shown = "";
let postponed = null; // while a button is down, or its click would be lost
let isPressed = false;

panel.onpointerdown = () => (isPressed = true);
for (const name of ["pointerup", "pointercancel"]) {
  window.addEventListener(name, () => {
    isPressed = false;
    setTimeout(() => postponed?.());
  });
}

/** The panel is drawn again each second under Follow, which must not disturb its reader. */
function show(subject, children) {
  postponed = isPressed ? () => show(subject, children) : null;
  if (postponed) return;
  const next = html("div", {}, children);
  if (subject === shown && next.textContent === panel.textContent) return;
  const focused = panel.contains(document.activeElement) && document.activeElement.dataset.key;
  if (!shown.startsWith("story") || subject === shown) places.set(shown, panel.scrollTop);
  panel.replaceChildren(...next.childNodes);
  panel.scrollTop = places.get(subject) ?? 0;
  panel.querySelector(`[data-key="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
  shown = subject;
}

export function showStory(story, range, actions) {
  show(`story ${story.id}`, explanation(story, overlaps(range, lifeOf(story)), actions));
}

export function showRanked(seen, view, actions) {
  const rank = rankOf(view);
  const lanes = new Map(seen.lanes.map((lane) => [lane.id, lane]));
  const ranked = seen.ranked.map((id) => lanes.get(id));
  const choice = ([name, label]) => {
    const onclick = () => actions.change({ rank: name });
    return html("button", { "data-key": name, "aria-pressed": name === rank, onclick }, label);
  };
  const some = ranked.length < seen.total ? `The first ${ranked.length} of ` : "";
  show(`ranked ${rank}`, [
    html(
      "div",
      { id: "rank", role: "group", "aria-label": "Rank" },
      Object.entries(RANKS).map(choice),
    ),
    quiet(
      `${some}${count(seen.total, "request")} in view.`,
      seen.total && " Click one to see why.",
    ),
    ...list(ranked, seen.total, rank, actions),
  ]);
}

export function showFound({ by, total, lanes }, view, actions) {
  const words = `“${view.found}”`;
  const how = {
    id: `${words} names them, or starts their ids.`,
    name: `${words} is their tenant, class, node or outcome.`,
    part: `Nothing is named ${words}. These have it within an id or a tenant.`,
  };
  const which = lanes.length < total ? `the latest ${lanes.length}` : "the latest first";
  const nothing = [
    heading("Nothing to show", actions.close),
    html("p", {}, `No request matches ${words}.`),
    quiet("A request appears about a second after it arrives. The page keeps looking."),
  ];
  const some = [
    heading(`Found ${count(total, "request")}`, actions.close),
    quiet(`${how[by]} From all of the audit, ${which}.`),
    ...list(lanes.toReversed(), total, rankOf(view), actions),
  ];
  show(`found ${view.found}`, total ? some : nothing);
}

function list(lanes, total, rank, { open, listMore }) {
  const item = (lane) => {
    const parts = lane.stretches.map((each) => ({
      kind: tone(each),
      length: each.end - each.start,
    }));
    const { words, failed } = remarkOn(lane);
    const took = lane.outcome === "unfinished" ? "so far" : "took";
    const figure = `${rank === "waited" ? "waited" : took} ${duration(lane[rank])}`;
    const button = html(
      "button",
      { "data-id": lane.id, "data-key": lane.id, onclick: () => open(lane.id) },
      pair(html("code", {}, shortId(lane.id)), figure),
      bar(parts),
      html(
        "div",
        { class: "quiet" },
        `${lane.tenant} on ${lane.node}`,
        words && [": ", html("span", { class: failed ? "failed" : "" }, words)],
      ),
    );
    return html("li", {}, button);
  };
  const more = html(
    "button",
    { class: "action", "data-key": "more", onclick: listMore },
    "Show more",
  );
  const hasMore = lanes.length < Math.min(total, MOST_LISTED);
  return [html("ol", { class: "requests" }, lanes.map(item)), hasMore && more];
}
