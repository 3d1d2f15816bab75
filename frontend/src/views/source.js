/** The blamed line in its context, the user's or the library's line beside it, and the whole stack. */

import { foldable, h } from "../dom.js";
import { counted } from "../model/format.js";
import { blamedLines } from "../model/verdict.js";

/** @import { Origin, Source } from "../types.js" */

const CONTEXT_LINES = 2;

/** @param {Origin | null} origin */
export function sourceViews(origin) {
  const lines = blamedLines(origin);
  return lines.map((line) => lineView(line, lines.length === 1 ? CONTEXT_LINES : 0));
}

/**
 * Nothing, where the stack holds only the lines that are shown anyway.
 * @param {Origin | null} origin
 * @param {string} run
 */
export function stackView(origin, run) {
  const lines = blamedLines(origin);
  if (!origin || origin.stack.length <= lines.length) return null;
  const frames = origin.stack.map((frame) => {
    const blamed = lines.some(({ file, line }) => file === frame.file && line === frame.line);
    return h("li", { class: blamed ? "blamed-frame" : null }, placeOf(frame), h("code", {}, frame.code));
  });
  const summary = `Stack: ${counted(frames.length, "frame")}, the outermost first`;
  return foldable([run, `stack ${origin.attempt} ${origin.step}`], summary, h("ol", { class: "stack" }, ...frames));
}

/**
 * @param {Source} source
 * @param {number} reach How many lines to show before it and after it.
 */
function lineView(source, reach) {
  const { line, code, context = [], context_line = 0 } = source;
  const all = context.map((text, index) => ({ text, number: context_line + index }));
  const near = all.filter(({ number, text }) => Math.abs(number - line) <= reach && text.trim());
  const shown = near.length ? near : [{ text: code, number: line }];
  const indent = Math.min(...shown.map(({ text }) => text.length - text.trimStart().length));
  const lines = shown.map(({ text, number }) =>
    h(
      number === line ? "mark" : "span",
      {},
      h("span", { class: "number" }, String(number)),
      h("span", {}, text.slice(indent)),
    ),
  );
  return h("figure", { class: "source" }, h("figcaption", {}, placeOf(source)), h("pre", {}, ...lines));
}

/** @param {Source} source */
function placeOf({ file, line, function: name }) {
  const end = file.split(/[/\\]/).slice(-2).join("/");
  return h("span", { class: "place", title: `${file}:${line}` }, h("b", {}, `${end}:${line}`), ` in ${name}`);
}
