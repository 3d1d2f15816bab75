/** What stands below a headline: warnings and notes and, beside them, the blamed line and the advice. */

import { h } from "../dom.js";
import { sourceViews, stackView } from "./source.js";

/** @import { Child } from "../dom.js" */
/** @import { Origin } from "../types.js" */

/**
 * @param {object} content
 * @param {string} content.run
 * @param {Origin | null} content.origin
 * @param {string[]} content.warnings
 * @param {string[]} content.facts
 * @param {string[]} content.advice
 * @param {(text: string) => Child[]} [linked] Makes links of what a note mentions.
 */
export function explanation({ run, origin, warnings, facts, advice }, linked = plain) {
  const observed = [remarks("warning", warnings, linked), remarks("note", facts, linked)].filter(Boolean);
  const blamed = [...sourceViews(origin), remarks("help", advice, plain), stackView(origin, run)].filter(Boolean);
  const columns = [
    observed.length > 0 && h("div", { class: "observed" }, ...observed),
    blamed.length > 0 && h("div", { class: "blamed" }, ...blamed),
  ];
  const attributes = { class: "explanation", tabindex: 0, role: "group", "aria-label": "Explanation" };
  const kept = { "data-focus": "explanation", "data-scroll": `${run} ${origin?.attempt}` };
  return columns.some(Boolean) && h("div", { ...attributes, ...kept }, ...columns);
}

/** @param {string} text */
function plain(text) {
  return [text];
}

/**
 * @param {string} label
 * @param {string[]} texts Backticks in them mark code.
 * @param {(text: string) => Child[]} linked
 */
function remarks(label, texts, linked) {
  const items = texts.map((text) => {
    const parts = text.split(/`([^`]+)`/).flatMap((part, index) => (index % 2 ? h("code", {}, part) : linked(part)));
    return h("li", {}, h("span", { class: "label" }, label), h("span", {}, ...parts));
  });
  return items.length > 0 && h("ul", { class: `remarks ${label}` }, ...items);
}
