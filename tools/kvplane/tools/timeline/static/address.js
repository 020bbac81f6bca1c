// The view is all that the user has chosen. The address holds it, so reload, Back and links work.

export const MENUS = ["tenant", "class", "node", "outcome"];

export const NO_FILTERS = { tenant: "", class: "", node: "", outcome: "", q: "" };
export const NO_RANGE = { from: "", to: "", last: "", follow: "" };

const BLANK = {
  ...NO_RANGE, // `from` and `to` in ms since 1970, or `last` as in 15m
  ...NO_FILTERS, // `q` is what is typed in the search box
  rank: "", // waited, unless it is latency
  found: "", // the panel lists the requests that these words find in all of the audit
  listed: "", // how many the panel lists
  id: "", // the open request
};
const UNITS = { s: 1e3, m: 60e3, h: 3600e3, d: 86400e3 };
const LATEST_MS = 1e14;

let lastGesture = "";

export function read() {
  const given = new URLSearchParams(location.hash.slice(1));
  const view = Object.fromEntries(Object.keys(BLANK).map((name) => [name, given.get(name) ?? ""]));
  const isRange = view.from && 0 <= +view.from && +view.from < +view.to && +view.to < LATEST_MS;
  if (!isRange) Object.assign(view, { from: "", to: "" });
  if (view.follow === "0") view.follow = "";
  return view;
}

export function link(view) {
  return `#${new URLSearchParams(Object.entries(view).filter(([, value]) => value !== ""))}`;
}

/** Add a step to the history. The many changes of one gesture, such as a drag, make one step. */
export function push(view, gesture = "") {
  if (gesture && gesture === lastGesture) replace(view);
  else if (link(view) !== location.hash) history.pushState(null, "", link(view));
  lastGesture = gesture;
}

export const replace = (view) => history.replaceState(history.state, "", link(view));

export const endGesture = () => (lastGesture = "");

export function filtersOf(view) {
  return Object.fromEntries(Object.keys(NO_FILTERS).map((name) => [name, view[name]]));
}

export const isFiltered = (view) => Object.values(filtersOf(view)).some(Boolean);

export const rankOf = (view) => view.rank || "waited";

export function lastMs(last) {
  const [, number, unit] = last.match(/^(\d+(?:\.\d+)?)([smhd])$/) ?? [];
  if (number > 0) return number * UNITS[unit];
  throw new Error(`The address has last=${last}. Give a time such as 90s, 15m, 6h or 7d.`);
}
