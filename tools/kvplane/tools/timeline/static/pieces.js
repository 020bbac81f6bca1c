// What the panel and the notices are built of.

import { html } from "./dom.js";

export const quiet = (...children) => html("p", { class: "quiet" }, ...children);

/** It wraps between words, and not at the hyphens of a flag or an id. */
export function command(line) {
  const words = line.split(" ").map((word, index) => [index && " ", html("span", {}, word)]);
  return html("code", { class: "command" }, words);
}

export const pair = (left, right) =>
  html("div", { class: "pair" }, html("span", {}, left), html("span", {}, right));

export function bar(parts) {
  const whole = parts.reduce((sum, { length }) => sum + length, 0);
  const piece = ({ kind, length }) =>
    html("span", { class: kind, style: { flex: length / whole } });
  const visible = parts.filter(({ length }) => length > whole / 300);
  return html("div", { class: "bar" }, visible.map(piece));
}

export function heading(title, close) {
  const attributes = { class: "close", "aria-label": "Close", "data-key": "close", onclick: close };
  return html("h2", {}, title, html("button", attributes, "×"));
}
