// The page's state. An action changes the view, and `refresh` fetches and shows what follows.

import * as address from "./address.js";
import { filtersOf, NO_FILTERS, NO_RANGE } from "./address.js";
import { Route } from "./api.js";
import * as controls from "./controls.js";
import * as notices from "./notices.js";
import * as panel from "./panel.js";
import { unpacked } from "./lanes.js";
import { Plot } from "./plot.js";
import { around, bounded, isSliverOf, moving, overlaps, padded, zoomed } from "./range.js";
import { holdersOf, lifeOf } from "./story.js";

const SETTLE_MS = 150;
const POLL_MS = 1000;
const FIRST_LISTED = 50;

const routes = Object.fromEntries(
  ["extent", "latest", "window", "outline", "choices", "search", "request"].map((name) => {
    return [name, new Route(name)];
  }),
);

let view = address.read();
let range = null; // what the view's times come to
let rangeIsOf = ""; // the `last` that gave it, so that opening a request does not move it
let outlineIsOf = ""; // its filters
let turn = 0; // of `refresh`. One that is overtaken shows nothing more.
let settling = 0;
let goesStale = false; // what is shown may still change, or could not be fetched
let found = null; // what the panel's search last gave, and for which `words`

const isUnfinished = (request) => request?.outcome === "unfinished";
const mayChange = ({ total, lanes }) => !total || lanes.some(isUnfinished);

const actions = {
  link: (changes) => address.link({ ...view, ...changes }),
  change: go,
  open(id) {
    plot.reveal();
    go({ id });
  },
  close: () => go(view.id ? { id: "" } : { found: "", listed: "" }),
  listMore: () => go({ listed: 4 * (+view.listed || FIRST_LISTED) }),
  clear: () => go({ ...NO_FILTERS, found: "" }),
  type: (q) => go({ q, found: "" }, "search"),
  search: (words) => attempt(search(words)),
  show,
  frame: (life) => (plot.reveal(), show(around(life))),
  pan: (ms) => range && show(bounded(range.from + ms, range.to + ms), "pan"),
  zoom: (factor, about, gesture) => range && show(zoomed(range, factor, about), gesture),
  showLast(last) {
    rangeIsOf = "";
    go({ ...NO_RANGE, last, follow: view.follow });
  },
  showLatest: () => go(NO_RANGE),
  showAll: () => attempt(showAll()),
  toggleFollow() {
    if (view.follow) return go(view.last ? { follow: "" } : { ...NO_RANGE, ...range });
    plot.scrollTo(Infinity);
    go({ ...NO_RANGE, last: view.last, follow: "1" });
  },
};
const plot = new Plot(actions);

function show(newRange, gesture) {
  go({ ...NO_RANGE, ...newRange }, gesture);
}

/** A gesture is drawn at once, but is fetched only when it pauses. */
function go(changes, gesture = "") {
  view = { ...view, ...changes };
  if (view.from !== "" && !view.last && !view.follow) range = { from: +view.from, to: +view.to };
  turn += 1;
  document.body.ariaBusy = "true";
  controls.show(view, range);
  plot.update({ view, range });
  clearTimeout(settling);
  if (gesture) settling = setTimeout(settle, SETTLE_MS, gesture);
  else settle();
}

function settle(gesture) {
  history.replaceState({ top: plot.top }, ""); // for Back
  address.push(view, gesture);
  attempt(refresh());
}

/** Fill in what the address left open, without a step in the history. */
function amend(changes) {
  view = { ...view, ...changes };
  address.replace(view);
}

async function attempt(work) {
  try {
    await work;
  } catch (error) {
    if (error.name === "AbortError") return;
    notices.warn(error.message);
    goesStale = true;
    document.body.ariaBusy = "false";
  }
}

/** With `fresh`, ask again even for what was answered before. */
async function refresh(fresh = false) {
  const own = ++turn;
  async function ask(route, parameters, again = fresh) {
    const answer = await routes[route].get(parameters, again);
    if (own !== turn) throw new DOMException("The view has changed.", "AbortError");
    return answer;
  }

  const extent = await ask("extent", {}, true);
  notices.warn(extent.is_copy ? notices.aboutCopy(extent) : "");
  document.body.classList.toggle("empty", extent.start === null);
  if (extent.start === null) return awaitRequests(extent);

  if (!view.id && found?.words === view.found) await lookAgain(ask);
  let story = view.id ? await fetchStory(ask, fresh) : null;
  range = await rangeOfView(extent, story, ask);
  controls.show(view, range);
  found = view.found && !story ? await fetchFound(view.found, ask) : null;
  if (story) panel.showStory(story, range, actions);
  else if (found) panel.showFound(found, view, actions);

  const { rank, id, follow, listed } = view;
  const asked = { ...range, ...filtersOf(view), rank, id, follow, listed };
  const answer = await ask("window", asked);
  const seen = { ...answer, ...range, lanes: answer.lanes.map(unpacked) };
  if (story && seen.lanes.some((lane) => lane.id === id && lane.outcome !== story.outcome)) {
    story = (await ask("request", { id }, true)).story ?? story; // rested or not
    panel.showStory(story, range, actions);
  }
  const whole = padded(extent.start, extent.end);
  plot.update({ view, range, whole, nodes: extent.nodes, holders: story ? holdersOf(story) : [] });
  plot.setSeen(seen);
  notices.aboutWindow(seen, view, extent, actions);
  if (!story && !view.found) panel.showRanked(seen, view, actions);
  goesStale = [story, ...seen.lanes].some(isUnfinished) || Boolean(found && mayChange(found));
  document.body.ariaBusy = "false";
  attempt(refreshOutline(extent));
  if (!fresh || routes.choices.isRested) attempt(refreshChoices(fresh));
}

function awaitRequests(extent) {
  if (view.from === "" && !view.id) amend({ follow: "1" });
  controls.show(view, null);
  notices.aboutEmptyAudit(extent);
  goesStale = true;
  document.body.ariaBusy = "false";
}

/** A link may name its request by anything that a search takes. */
async function fetchStory(ask, fresh) {
  const { story } = await ask("request", { id: view.id }, fresh && routes.request.isRested);
  if (story) return story;
  const { total, lanes } = await fetchFound(view.id, ask);
  amend(total === 1 ? { id: lanes[0].id } : { id: "", found: view.id });
  return total === 1 ? (await ask("request", { id: view.id })).story : null;
}

async function fetchFound(words, ask, again = false) {
  const answer = await ask("search", { q: words, listed: view.listed }, again);
  return { ...answer, words, lanes: answer.lanes.map(unpacked) };
}

/** An id is often pasted before its node has shipped the request, which then opens as it comes. */
async function lookAgain(ask) {
  if (!routes.search.isRested || !(view.follow || mayChange(found))) return;
  const answer = await fetchFound(view.found, ask, true);
  if (answer.total && !found.total) amend(leadTo(view.found, answer));
}

async function rangeOfView(extent, story, ask) {
  if (view.last || view.follow) {
    const moved = view.follow || view.last !== rangeIsOf ? moving(view, extent) : range;
    rangeIsOf = view.last;
    return moved;
  }
  rangeIsOf = "";
  if (view.from === "" && story) amend(around(lifeOf(story)));
  if (view.from === "") {
    const times = await ask("latest", filtersOf(view), true);
    amend(times.length ? padded(...times) : padded(extent.start, extent.end));
  }
  return { from: +view.from, to: +view.to };
}

/** It reads all of the audit, so new requests reach it only as often as that is cheap. */
async function refreshOutline({ start, end }) {
  const filters = address.link(filtersOf(view));
  if (filters === outlineIsOf && !routes.outline.isRested) return;
  outlineIsOf = filters;
  const whole = padded(start, end);
  const counts = await routes.outline.get({ ...whole, ...filtersOf(view) });
  plot.update({ outline: { ...counts, ...whole } });
}

async function refreshChoices(fresh) {
  controls.setChoices(await routes.choices.get(range, fresh));
  controls.show(view, range);
}

async function showAll() {
  document.body.ariaBusy = "true";
  const { start, end } = await routes.extent.get({}, true);
  show(start === null ? {} : padded(start, end));
}

async function search(words) {
  clearTimeout(settling);
  const own = ++turn;
  document.body.ariaBusy = "true";
  const answer = await routes.search.get({ q: words }, true);
  if (own !== turn) return;
  view = { ...view, ...leadTo(words, { ...answer, lanes: answer.lanes.map(unpacked) }) };
  address.push(view, "search"); // in place of the step that typing made
  go({});
}

/** The changes that go to the one request that the words name, or list those that they find. */
function leadTo(words, { by, total, lanes: [lane] }) {
  if (total !== 1 || by === "name") {
    return { found: words, q: by === "name" ? words : "", id: "", listed: "" };
  }
  plot.reveal();
  const isPlain = range && overlaps(range, lane) && !isSliverOf(range, lane);
  return { found: "", q: "", id: lane.id, ...(isPlain ? {} : { ...NO_RANGE, ...around(lane) }) };
}

function openAddress() {
  view = address.read();
  address.endGesture();
  if (view.id) plot.reveal();
  else plot.scrollTo(view.follow ? Infinity : (history.state?.top ?? 0));
  clearTimeout(settling);
  document.body.ariaBusy = "true";
  controls.show(view, range);
  return attempt(refresh(true));
}

controls.wire(actions, () => range);
window.onhashchange = openAddress;
await openAddress();
for (let tookMs = 0; ;) {
  await new Promise((wake) => setTimeout(wake, Math.max(POLL_MS, 2 * tookMs)));
  const began = performance.now();
  const isIdle = document.body.ariaBusy !== "true" && !document.hidden;
  if (isIdle && (view.follow || goesStale)) await attempt(refresh(true));
  tookMs = performance.now() - began;
}
