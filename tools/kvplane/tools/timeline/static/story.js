// One request's story, as `kvplane explain` tells it.

import { html } from "./dom.js";
import { bar, command, heading, pair } from "./pieces.js";
import { count, duration, moment, partTone, shortId } from "./words.js";

const MOST_EVENTS = 200;
const NOTABLE = 0.02; // of the latency
const AN_ID = /((?:chat)?cmpl-[0-9a-f]{24}(?:-\d+)?)/;

const section = (title, ...children) => [html("h3", {}, title), ...children];

export function lifeOf(story) {
  const start = Date.parse(story.arrived_at);
  return { start, end: start + story.latency_s * 1e3 };
}

/** The requests that held a notable part of what it waited for. */
export function holdersOf({ waits, latency_s: latency }) {
  const shares = waits.flatMap(({ requests }) => requests);
  return shares.filter(({ seconds }) => seconds > NOTABLE * latency).map(({ id }) => id);
}

export function explanation(story, isInRange, actions) {
  const link = (id) => anchor({ id }, shortId(id), actions);
  const linked = (words) =>
    words.split(AN_ID).map((part, index) => (index % 2 ? link(part) : part));
  function note(words) {
    const [prose, line] = words.split(/(?=kvplane replay )/);
    return html("p", {}, linked(prose), line && command(line));
  }
  const parts = story.split.map(({ part, seconds, text }) => {
    return { kind: partTone(part), length: seconds * 1e3, text };
  });
  const share = ({ kind, length, text }) =>
    pair([html("span", { class: `swatch ${kind}` }), ...linked(text)], duration(length));
  const victims = story.evicted.flatMap((id) => [link(id), " "]);
  const went = story.outcome === "unfinished" ? "so far went" : "went";
  const frame = html(
    "button",
    { class: "action", "data-key": "frame", onclick: () => actions.frame(lifeOf(story)) },
    isInRange ? "Zoom to it" : "It ran outside this range. Go to it",
  );
  return [
    heading(html("code", {}, story.id), actions.close),
    html(
      "p",
      { class: "answer" },
      linked(`${story.answer[0].toUpperCase()}${story.answer.slice(1)}.`),
    ),
    frame,
    parts.length &&
      section(
        `Where its ${duration(story.latency_s * 1e3)} ${went}`,
        bar(parts),
        ...parts.map(share),
      ),
    story.notes.length && section("Causes and cures", story.notes.map(note)),
    victims.length && section("It took the place of", html("p", {}, victims)),
    section("Request", terms(facts(story, actions))),
    story.events.length && section("Events", terms(happenings(story, linked))),
  ];
}

/** A link to the view with these changes. With Ctrl and the like, the browser follows it. */
function anchor(changes, label, actions) {
  function onclick(event) {
    event.currentTarget.href = actions.link(changes); // the view may have moved since
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    if (changes.id) actions.open(changes.id);
    else actions.change(changes);
  }
  return html("a", { class: changes.id ? "id" : "", href: actions.link(changes), onclick }, label);
}

function terms(pairs) {
  const given = pairs.filter(([, value]) => value);
  return html(
    "dl",
    {},
    given.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]),
  );
}

function facts(story, actions) {
  const filter = (name, value) => value && anchor({ [name]: value }, value, actions);
  const asked = story.asked_priority ?? story.priority;
  const priority = `priority ${story.priority}${asked === story.priority ? "" : ` (asked for ${asked})`}`;
  const attempts = [...story.earlier_attempts, story];
  const tokens = [
    `${story.prompt_tokens} in`,
    story.cached_tokens && `${story.cached_tokens} of them cached`,
    story.image_tokens && `${story.image_tokens} of images`,
    story.output_tokens && `${story.output_tokens} out`,
  ];
  const spans = count(story.image_spans ?? 0, "span");
  const drafted = count(story.drafted_tokens ?? 0, "token");
  return [
    ["Outcome", story.outcome],
    ["Tenant", filter("tenant", story.tenant)],
    ["Class", [story.service_class && [filter("class", story.service_class), ", "], priority]],
    ["Tokens", tokens.filter(Boolean).join(", ")],
    ["Images", story.image_spans && `${spans}, ${count(story.encoded_tokens, "token")} encoded`],
    ["Drafts", story.drafted_tokens && `${drafted} drafted, ${story.accepted_tokens} accepted`],
    ["Arrived", `${moment(Date.parse(story.arrived_at))} UTC`],
    ["Node", attempts.flatMap(({ node }, index) => [index && " → ", filter("node", node)])],
    ["Caller's id", story.alias],
    ["Trace", story.trace_id && html("code", {}, story.trace_id)],
  ];
}

function happenings({ events, arrived_at: arrived }, linked) {
  function since(at) {
    const seconds = (Date.parse(at) - Date.parse(arrived)) / 1e3; // another clock may be behind
    return `${seconds < 0 ? "" : "+"}${seconds.toFixed(3)} s`;
  }
  const shown = events.slice(0, MOST_EVENTS).map(({ at, text }) => [since(at), linked(text)]);
  const more = events.length - shown.length;
  return [...shown, ["…", more && `${more} more, which kvplane explain prints`]];
}
