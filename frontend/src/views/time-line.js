/** Attempts as bars on an axis of steps or, in inference, of calls. Each ends where its data ends. */

import { h } from "../dom.js";
import { CLASSES } from "./marks.js";

/** @import { Span } from "../types.js" */

/** @param {Span[]} spans */
export function lastStepOf(spans) {
  return spans.reduce(
    (most, { last, calls, missed }) => Math.max(most, calls ? calls - 1 : (last ?? 0), missed.at(-1)?.[1] ?? 0),
    0,
  );
}

/**
 * @param {Span} span
 * @param {number} lastStep Of the axis.
 */
export function timeLine({ first, last, calls, harm, missed, abandoned }, lastStep) {
  /**
   * @param {number} from
   * @param {number} to
   * @param {string} kind
   */
  const bar = (from, to, kind) => {
    const [left, width] = [from, to - from + 1].map((steps) => (100 * steps) / (lastStep + 1));
    return h("i", { class: kind, style: `left: min(${left}%, 100% - 3px); width: ${width}%` });
  };
  return h(
    "span",
    { class: `time-line${abandoned ? " abandoned" : ""}`, "aria-hidden": true },
    calls ? bar(0, calls - 1, "ran") : first !== null && bar(first, last ?? first, "ran"),
    ...missed.map(([from, to]) => bar(from, to, "missed")),
    ...harm.map(([from, to, kind, unbroken]) => bar(from, to, CLASSES[kind] + (unbroken ? "" : " broken"))),
  );
}
