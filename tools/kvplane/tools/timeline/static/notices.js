// What the page says when there is nothing to draw, more than it draws, or a fault.

import { isFiltered, rankOf } from "./address.js";
import { byId, html } from "./dom.js";
import { command } from "./pieces.js";
import { count, duration, moment, RANKS } from "./words.js";

const paragraph = (...children) => html("p", {}, ...children);
const button = (label, onclick) => html("button", { onclick }, label);
const quoted = (word) =>
  /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;

/** Untouched while it reads the same, so that its text can be selected. */
function say(element, ...children) {
  const said = html("div", {}, ...children);
  if (said.textContent !== element.textContent) element.replaceChildren(...said.childNodes);
  element.hidden = !element.textContent;
}

export const warn = (words) => say(byId("warning"), words);

export function aboutCopy({ database }) {
  const cure = `Run kvplane db upgrade --db ${quoted(database)}, and start kvplane ui again.`;
  return `The database has an older schema, so this is a copy, which gets no new requests. ${cure}`;
}

export function aboutEmptyAudit({ database, nodes }) {
  const body = `'{"prompt": "Hello"}'`;
  const next = nodes
    ? [
        paragraph(`It knows ${count(nodes, "node")}. Send a request, with the node's address:`),
        command(
          `curl http://127.0.0.1:8000/v1/completions -H 'Content-Type: application/json' -d ${body}`,
        ),
      ]
    : [
        paragraph("No node has written to it. Start one, and send it a request:"),
        command(`kvplane serve MODEL --db ${quoted(database)}`),
      ];
  say(
    byId("notice"),
    html("h2", {}, "The audit has no requests yet"),
    paragraph("This page reads ", html("code", {}, database), "."),
    next,
    paragraph("If your scheduler has another --db, start kvplane ui with that one."),
    html("p", { class: "quiet" }, "Requests appear here as they come."),
  );
}

export function aboutWindow(seen, view, extent, actions) {
  const all = count(seen.total, isFiltered(view) ? "matching request" : "request");
  const which = view.follow ? "newest" : RANKS[rankOf(view)].toLowerCase();
  const some = `The ${seen.shown.toLocaleString("en")} ${which} of ${all}. Zoom in for the rest.`;
  byId("count").textContent = seen.shown < seen.total ? some : `${all} in view`;
  if (seen.lanes.length) return say(byId("notice"));

  const ago = duration(Math.max(0, extent.now - extent.end));
  const ends = `The audit ends at ${moment(extent.end).slice(0, 19)} UTC, ${ago} ago.`;
  say(
    byId("notice"),
    paragraph(isFiltered(view) ? "No request in this range matches." : "No request ran here."),
    view.q && paragraph("A name must be whole. Press Enter to search all of the audit."),
    extent.end < seen.from && paragraph(ends),
    button(isFiltered(view) ? "Show the latest that match" : "Show the latest", actions.showLatest),
    isFiltered(view) && button("Clear the filters", actions.clear),
  );
}
