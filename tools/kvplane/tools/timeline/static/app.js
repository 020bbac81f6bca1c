// The page's state, and what changes it. The address holds the view, so a link reopens it.

import { cancel, get } from "./api.js";
import { brush, drawLoad, drawOutline, loadAt } from "./charts.js";
import { byId, html } from "./dom.js";
import { onDrag, onHover, xIn } from "./gestures.js";
import { drawLanes, ROW, tipFor, unpacked } from "./lanes.js";
import * as panel from "./panel.js";
import { Scale } from "./scale.js";
import { count, LEGEND } from "./words.js";

const [SHORTEST_MS, LONGEST_MS] = [5, 10 * 365 * 86400e3];
const SETTLE_MS = 120;
const FOLLOW_MS = 2000;

const view = { from: 0, to: 1, node: "", q: "", id: "" };
let extent = { nodes: [], start: null }; // of the whole audit
let outline = null;
let seen = null; // the last window that came, which is drawn until the next does
let listing = true; // the panel has the longest waits
let reveal = false; // scroll to the selected lane when it comes
let failed = false; // so ask again in a while
let settling = 0;

const scroller = byId("scroller");
const actions = { open: (id) => attempt(find(id)), close };
const laneOf = (target) => seen?.lanes.find(({ id }) => id === target.closest(".lane")?.dataset.id);
const scale = () => new Scale(view.from, view.to, scroller.clientWidth);
const wholeScale = () => new Scale(...padded(extent.start, extent.end), scroller.clientWidth);

function padded(from, to, share = 0.02) {
  const margin = Math.max((to - from) * share, SHORTEST_MS);
  return [from - margin, to + margin];
}

function attempt(work) {
  return work.catch((error) => {
    if (error.name === "AbortError") return;
    say(error.message);
    failed = true;
  });
}

function say(words) {
  Object.assign(byId("notice"), { textContent: words, hidden: !words });
}

function draw() {
  if (extent.start === null) return;
  const lanes = seen?.lanes ?? [];
  const { clientHeight: height } = scroller;
  byId("extent").style.height = `${Math.max(height, lanes.length * ROW + 8)}px`;
  drawOutline(byId("outline"), outline, wholeScale(), view);
  drawLoad(byId("load"), seen, scale(), !view.node && extent.nodes.length > 1);
  drawLanes(byId("lanes"), lanes, scale(), { top: scroller.scrollTop, height, selected: view.id });
}

function change(changes) {
  Object.assign(view, changes);
  draw();
  clearTimeout(settling);
  document.body.ariaBusy = "true";
  settling = setTimeout(() => attempt(fetchWindow()), SETTLE_MS);
}

function show(from, to) {
  const span = Math.min(Math.max(to - from, SHORTEST_MS), LONGEST_MS);
  const start = Math.max(0, (from + to - span) / 2);
  change({ from: start, to: start + span });
}

function zoom(factor, about = (view.from + view.to) / 2) {
  show(about - (about - view.from) * factor, about + (view.to - about) * factor);
}

const isSliver = (lane) => lane.end - lane.start < (view.to - view.from) / 100;

function frame(lane) {
  reveal = true;
  show(...padded(lane.start, Math.max(lane.end, lane.start + 100), 0.3));
}

function pan(ms) {
  follow(false);
  show(view.from + ms, view.to + ms);
}

async function fetchWindow() {
  const asked = { ...view, from: Math.floor(view.from), to: Math.ceil(view.to) };
  const given = Object.entries(asked).filter(([, value]) => value !== "");
  history.replaceState(null, "", `#${new URLSearchParams(given)}`);
  const found = await get("window", asked);
  const topmost = seen?.lanes[Math.floor(scroller.scrollTop / ROW)];
  failed = false;
  seen = { ...found, from: asked.from, to: asked.to, lanes: found.lanes.map(unpacked) };
  const all = count(seen.total, "request");
  const some = `The ${seen.shown} most delayed of ${all}. Zoom in for the rest.`;
  byId("count").textContent = seen.shown < seen.total ? some : `${all} in view`;
  const none = view.q
    ? "No request here matches. Press Enter to search all."
    : "No request ran here.";
  say(seen.lanes.length ? "" : none);
  if (listing) setPanel(panel.longestWaits(seen.lanes, actions), true);
  draw();
  scroller.scrollTop = restingPlace(topmost);
  reveal = false;
  document.body.ariaBusy = "false";
}

/** Where to scroll when lanes have come and gone, so that those in sight stay put. */
function restingPlace(topmost) {
  const selected = seen.lanes.findIndex(({ id }) => id === view.id);
  if (reveal && selected >= 0) return selected * ROW - scroller.clientHeight / 3;
  if (following()) return scroller.scrollHeight;
  if (!scroller.scrollTop || !topmost) return 0;
  const place = seen.lanes.findIndex(({ start }) => start >= topmost.start);
  return place * ROW + (scroller.scrollTop % ROW);
}

async function fetchExtent() {
  extent = await get("extent", { node: view.node });
  const option = (value) => html("option", { value }, value || "All nodes");
  if (byId("node").length !== extent.nodes.length + 1) {
    byId("node").replaceChildren(...["", ...extent.nodes].map(option));
  }
  Object.assign(byId("node"), { value: view.node, hidden: extent.nodes.length < 2 && !view.node });
  if (extent.start === null) say("The audit has no requests yet. They appear as they come.");
  return extent.start !== null;
}

async function fetchOutline() {
  const { from, to } = wholeScale();
  outline = { ...(await get("outline", { from, to, node: view.node })), from, to };
  draw();
}

function setPanel(children, isListing = false) {
  byId("panel").replaceChildren(...children);
  if (!isListing) byId("panel").scrollTop = 0;
  listing = isListing;
}

async function select(id) {
  follow(false);
  change({ id });
  setPanel(panel.explanation(await get("request", { id }), actions));
}

function close() {
  cancel("request");
  listing = true;
  change({ id: "" });
}

/** Go to the one request that the words name, or list those that they match. */
async function find(words) {
  const found = (await get("search", { q: words })).map(unpacked);
  if (!found.length) return setPanel(panel.failure(`No request matches “${words}”.`, actions));
  if (found.length > 1) return setPanel(panel.matches(found, actions));
  const [lane] = found;
  if (lane.start < view.from || lane.end > view.to || isSliver(lane)) frame(lane);
  if (view.node && view.node !== lane.node) await chooseNode(lane.node);
  [byId("search").value, view.q, reveal] = ["", "", true];
  await select(lane.id);
}

async function chooseNode(node) {
  change({ node });
  if (await fetchExtent()) attempt(fetchOutline());
}

async function jump(where) {
  if (!(await fetchExtent())) return;
  attempt(fetchOutline());
  show(...padded(extent[where], extent.end));
}

const following = () => byId("follow").ariaPressed === "true";
const follow = (on) => (byId("follow").ariaPressed = `${on}`);

async function keepUp() {
  if (extent.start === null) await jump("latest");
  else if (following() && (await fetchExtent())) {
    const span = view.to - view.from;
    if (!outline || extent.end > outline.to) attempt(fetchOutline());
    show(extent.end - span * 0.98, extent.end + span * 0.02);
  } else if (failed) await fetchWindow();
}

async function openAddress() {
  const given = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  Object.assign(view, { node: given.node ?? "", q: given.q ?? "", id: "" });
  byId("search").value = view.q;
  const [from, to] = [Number(given.from), Number(given.to)];
  [listing, reveal] = [true, true];
  await jump("latest");
  if (from < to) show(from, to);
  if (given.id) await (from < to ? select(given.id) : find(given.id));
}

function wireChart(element, scaleOf, click) {
  const between = (...xs) => xs.map((x) => scaleOf().ms(x)).sort((a, b) => a - b);
  onDrag(element, {
    move(start, x) {
      draw();
      element.append(brush(scaleOf(), ...between(start, x), element.clientHeight));
    },
    drop: (start, x) => (follow(false), show(...between(start, x))),
    click,
  });
}

function wirePointer() {
  const lanes = byId("lanes");
  const centre = (x) => pan(wholeScale().ms(x) - (view.from + view.to) / 2);
  wireChart(byId("outline"), wholeScale, centre);
  wireChart(byId("load"), scale);
  onDrag(lanes, {
    move: (start, x, moved) => pan(-moved / scale().perMs),
    click(x, target) {
      const lane = laneOf(target);
      if (!lane) return close();
      if (isSliver(lane) && lane.waited) frame(lane);
      attempt(select(lane.id));
    },
  });
  onHover(lanes, byId("tip"), ({ target }) => {
    const lane = laneOf(target);
    return lane ? tipFor(lane, lane.stretches[target.dataset.index]) : "";
  });
  onHover(
    byId("load"),
    byId("tip"),
    (event) => seen && loadAt(seen, scale().ms(xIn(lanes, event))),
  );
  onHover(
    byId("outline"),
    byId("tip"),
    () => "Red: evicted, refused or failed. Drag to choose a window.",
  );

  function onWheel(event) {
    const zooms = event.ctrlKey || event.metaKey || event.currentTarget !== scroller;
    if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(event.deltaX / scale().perMs);
    else if (zooms) zoom(1.003 ** event.deltaY, scale().ms(xIn(lanes, event)));
    else return;
    event.preventDefault();
  }
  for (const area of [scroller, byId("charts")])
    area.addEventListener("wheel", onWheel, { passive: false });
}

function wireControls() {
  byId("in").onclick = () => zoom(1 / 2);
  byId("out").onclick = () => zoom(2);
  byId("all").onclick = () => attempt(jump("start"));
  byId("latest").onclick = () => attempt(jump("latest"));
  byId("follow").onclick = () => (follow(!following()), attempt(keepUp()));
  byId("node").onchange = ({ target }) => attempt(chooseNode(target.value));
  byId("search").oninput = ({ target }) => change({ q: target.value.trim() });
  byId("find").onsubmit = (event) => (event.preventDefault(), view.q && attempt(find(view.q)));
}

function wireKeys() {
  const keys = {
    "+": () => zoom(1 / 2),
    "=": () => zoom(1 / 2),
    "-": () => zoom(2),
    ArrowLeft: () => pan((view.from - view.to) / 5),
    ArrowRight: () => pan((view.to - view.from) / 5),
    "/": () => byId("search").focus(),
    Escape: close,
  };
  document.onkeydown = (event) => {
    const plain = !(event.ctrlKey || event.metaKey || event.altKey);
    if (!plain || !(event.key in keys) || event.target.matches("input, select")) return;
    event.preventDefault();
    keys[event.key]();
  };
}

const key = ([kind, name]) => html("li", {}, html("span", { class: `swatch ${kind}` }), name);
byId("legend").append(...Object.entries(LEGEND).map(key));
wirePointer();
wireControls();
wireKeys();
scroller.onscroll = draw;
new ResizeObserver(draw).observe(scroller);
window.onhashchange = () => attempt(openAddress());
await attempt(openAddress());
for (;;) {
  await new Promise((wake) => setTimeout(wake, FOLLOW_MS));
  if (document.body.ariaBusy !== "true" || failed) await attempt(keepUp());
}
