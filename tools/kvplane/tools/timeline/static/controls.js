// The header and the keys: they show the view, and turn what the user does into actions.

import { isFiltered, MENUS } from "./address.js";
import { byId, html } from "./dom.js";
import { bounded } from "./range.js";
import { duration, moment } from "./words.js";

const LASTS = ["1m", "5m", "15m", "30m", "1h", "6h", "24h", "7d"];
const UNITS = { s: " s", m: " min", h: " h", d: " days" };
const OTHER = "other";

let choices = {};

export const setChoices = (found) => (choices = found);

export function show(view, range) {
  for (const name of MENUS) {
    const values = new Set([...(choices[name] ?? []), view[name]].filter(Boolean));
    const all = ["", byId(name).options[0].text];
    fill(byId(name), [all, ...[...values].map((value) => [value, value])], view[name]);
    byId(name).classList.toggle("set", Boolean(view[name]));
    byId(name).title = view[name];
  }
  const lasts = [...new Set([...LASTS, view.last].filter(Boolean))].map((last) => {
    return [last, `Last ${last.replace(/[smhd]$/, (unit) => UNITS[unit])}`];
  });
  const span = range && !view.follow && !view.last ? `${duration(range.to - range.from)}` : "";
  const own = ["", view.follow ? "Newest" : span || "Range"];
  fill(byId("range"), [...(view.last ? [] : [own]), ...lasts, [OTHER, "Other…"]], view.last);
  byId("clear").disabled = !isFiltered(view);
  byId("follow").ariaPressed = `${Boolean(view.follow)}`;
  const words = view.q || view.found;
  if (byId("search").value.trim() !== words) byId("search").value = words;
}

/** A menu that changes while it is open would move under the pointer. */
function fill(menu, options, value) {
  const isOpen = CSS.supports("selector(:open)") && menu.matches(":open");
  if (isOpen) return;
  const shown = [...menu.options].map((option) => [option.value, option.textContent]);
  if (JSON.stringify(shown) !== JSON.stringify(options)) {
    menu.replaceChildren(...options.map(([value, label]) => html("option", { value }, label)));
  }
  menu.value = value;
}

export function wire(actions, currentRange) {
  for (const name of MENUS) {
    byId(name).onchange = ({ target }) => actions.change({ [name]: target.value });
  }
  byId("clear").onclick = actions.clear;
  byId("in").onclick = () => actions.zoom(1 / 2);
  byId("out").onclick = () => actions.zoom(2);
  byId("all").onclick = actions.showAll;
  byId("latest").onclick = actions.showLatest;
  byId("follow").onclick = actions.toggleFollow;
  const typed = () => byId("search").value.trim();
  byId("search").oninput = () => actions.type(typed());
  byId("find").onsubmit = (event) => {
    event.preventDefault();
    if (typed()) actions.search(typed());
  };
  wireRange(actions, currentRange);
  wireKeys(actions, currentRange);
}

function wireRange(actions, currentRange) {
  const { from, to } = byId("between").elements;
  const utcMs = (input) => Date.parse(`${input.value}Z`);
  const checkOrder = () =>
    to.setCustomValidity(utcMs(to) <= utcMs(from) ? "Give a time after the start." : "");
  byId("range").onchange = ({ target }) => {
    if (target.value !== OTHER) return actions.showLast(target.value);
    const range = currentRange() ?? { from: Date.now() - 3600e3, to: Date.now() };
    from.value = moment(range.from).slice(0, 19);
    to.value = moment(range.to + 999).slice(0, 19);
    checkOrder();
    byId("other-range").showModal();
  };
  byId("other-range").onclose = () => actions.change({}); // so the menu shows the view again
  byId("minutes").onsubmit = ({ target }) => actions.showLast(`${+target.minutes.value}m`);
  byId("between").oninput = checkOrder;
  byId("between").onsubmit = () => actions.show(bounded(utcMs(from), utcMs(to)));
}

function wireKeys(actions, currentRange) {
  const fifth = () => (currentRange()?.to - currentRange()?.from) / 5;
  const keys = {
    "+": () => actions.zoom(1 / 2),
    "=": () => actions.zoom(1 / 2),
    "-": () => actions.zoom(2),
    ArrowLeft: () => actions.pan(-fifth()),
    ArrowRight: () => actions.pan(fifth()),
    "/": () => byId("search").focus(),
    Escape: actions.close,
  };
  document.onkeydown = (event) => {
    const plain = !(event.ctrlKey || event.metaKey || event.altKey);
    // A search that opens a request leaves the focus in its box, which is then empty.
    const isSpare = event.key === "Escape" && event.target.matches("#search:placeholder-shown");
    const isTaken = event.target.closest("input, select, dialog") && !isSpare;
    if (!plain || !(event.key in keys) || isTaken) return;
    event.preventDefault();
    keys[event.key]();
  };
}
