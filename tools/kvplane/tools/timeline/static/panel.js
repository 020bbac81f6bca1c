// Beside the lanes: a list of requests, or the explanation of one.

import { html } from "./dom.js";
import { count, duration, moment, partTone, shortId, tone, trouble } from "./words.js";

const MOST_LISTED = 12;
const MOST_EVENTS = 200;
const AN_ID = /((?:chat)?cmpl-[0-9a-f]{24}(?:-\d+)?)/;

const quiet = (...children) => html("p", { class: "quiet" }, ...children);
const pair = (left, right) =>
  html("div", { class: "pair" }, html("span", {}, left), html("span", {}, right));

function bar(parts) {
  const whole = parts.reduce((sum, { length }) => sum + length, 0);
  const piece = ({ kind, length }) =>
    html("span", { class: kind, style: { flex: length / whole } });
  return html(
    "div",
    { class: "bar" },
    parts.filter(({ length }) => length > whole / 300).map(piece),
  );
}

function heading(title, close) {
  const button = html("button", { class: "close", "aria-label": "Close", onclick: close }, "×");
  return html("h2", {}, title, close && button);
}

function requests(lanes, open) {
  const item = (lane) => {
    const parts = lane.stretches.map((each) => ({ ...each, length: each.end - each.start }));
    return html(
      "button",
      { "data-id": lane.id, onclick: () => open(lane.id) },
      pair(html("code", {}, shortId(lane.id)), `waited ${duration(lane.waited)}`),
      bar(parts.map((part) => ({ ...part, kind: tone(part) }))),
      html("div", { class: "quiet" }, `${lane.tenant}: ${trouble(lane)}`),
    );
  };
  return html(
    "ol",
    { class: "requests" },
    lanes.map((lane) => html("li", {}, item(lane))),
  );
}

export function longestWaits(lanes, { open }) {
  const longest = lanes.toSorted((a, b) => b.waited - a.waited).slice(0, MOST_LISTED);
  return [
    heading("Longest waits in view"),
    quiet("Click a request to see why. Drag over a chart to zoom, or over the lanes to pan."),
    requests(longest, open),
  ];
}

export function matches(lanes, { open, close }) {
  return [
    heading(`Found ${count(lanes.length, "request")}`, close),
    requests(lanes.toReversed(), open),
  ];
}

export function failure(message, { close }) {
  return [heading("Nothing to show", close), html("p", {}, message)];
}

export function explanation(story, { open, close }) {
  function link(id) {
    const onclick = (event) => (event.preventDefault(), open(id));
    return html("a", { class: "id", href: `#id=${encodeURIComponent(id)}`, onclick }, shortId(id));
  }
  const linked = (words) =>
    words.split(AN_ID).map((part, index) => (index % 2 ? link(part) : part));
  function note(words) {
    const [prose, command] = words.split(/(?=kvplane replay )/);
    return quiet(linked(prose), command && html("code", { class: "command" }, command));
  }
  const section = (title, ...children) => [html("h3", {}, title), ...children];
  const parts = story.split.map(({ part, seconds, text }) => {
    return { kind: partTone(part), length: seconds * 1e3, text };
  });
  const share = ({ kind, length, text }) =>
    pair([html("span", { class: `swatch ${kind}` }), ...linked(text)], duration(length));
  const victims = story.evicted.flatMap((id) => [link(id), " "]);
  return [
    heading(html("code", {}, story.id), close),
    html(
      "p",
      { class: "answer" },
      linked(`${story.answer[0].toUpperCase()}${story.answer.slice(1)}.`),
    ),
    parts.length &&
      section(`Where its ${duration(story.latency_s * 1e3)} went`, bar(parts), ...parts.map(share)),
    story.notes.map(note),
    victims.length && section("It took the place of", html("p", {}, victims)),
    section("Request", terms(facts(story))),
    story.events.length && section("Events", terms(happenings(story, linked))),
  ]
    .flat()
    .filter(Boolean);
}

function terms(pairs) {
  const given = pairs.filter(([, value]) => value);
  return html(
    "dl",
    {},
    given.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]),
  );
}

function facts(story) {
  const asked = story.asked_priority ?? story.priority;
  const priority = `priority ${story.priority}${asked === story.priority ? "" : ` (asked for ${asked})`}`;
  const tokens = [
    `${story.prompt_tokens} in`,
    story.cached_tokens && `${story.cached_tokens} of them cached`,
    story.output_tokens && `${story.output_tokens} out`,
  ];
  return [
    ["Outcome", story.outcome],
    ["Tenant", story.tenant],
    ["Class", [story.service_class, priority].filter(Boolean).join(", ")],
    ["Tokens", tokens.filter(Boolean).join(", ")],
    ["Arrived", `${moment(Date.parse(story.arrived_at))} UTC`],
    ["Node", story.node],
    ["Caller's id", story.alias],
    ["Trace", story.trace_id && html("code", {}, story.trace_id)],
  ];
}

function happenings({ events, arrived_at: arrived }, linked) {
  const since = (at) => `+${((Date.parse(at) - Date.parse(arrived)) / 1e3).toFixed(3)} s`;
  const shown = events.slice(0, MOST_EVENTS).map(({ at, text }) => [since(at), linked(text)]);
  const more = events.length - shown.length;
  return [...shown, ["…", more && `${more} more, which kvplane explain prints`]];
}
