/** Numbers and names as the page writes them. */

import { KINDS } from "./kinds.js";

/** @import { KindName, Row } from "../types.js" */

const WHOLE = new Intl.NumberFormat("en-US");
const TWO_DIGITS = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 2 });

/** @param {number} number */
export function whole(number) {
  return WHOLE.format(number);
}

/**
 * @param {number} number
 * @param {string} noun
 */
export function counted(number, noun) {
  return `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
}

/** @param {number[]} steps The first and the last. */
export function stepRange([first, last]) {
  return first === last ? whole(first) : `${whole(first)}–${whole(last)}`;
}

/** @param {number[]} steps */
export function stepPhrase(steps) {
  return `${steps[0] === steps[1] ? "step" : "steps"} ${stepRange(steps)}`;
}

/**
 * With two digits, which is what the history keeps.
 * @param {number} value
 */
export function magnitude(value) {
  if (value === 0 || (value >= 0.01 && value < 1e4)) return TWO_DIGITS.format(value);
  return value.toExponential(1).replace(".0e", "e").replace("e+", "e");
}

/** @param {number} milliseconds */
export function age(milliseconds) {
  const minutes = Math.floor(milliseconds / 60_000);
  if (minutes < 1) return "less than a minute ago";
  if (minutes < 120) return `${counted(minutes, "minute")} ago`;
  return `${minutes < 48 * 60 ? counted(Math.floor(minutes / 60), "hour") : counted(Math.floor(minutes / 1440), "day")} ago`;
}

/**
 * @param {Record<KindName, number>} counts
 * @param {number} [harmless] The kinds that did no harm.
 */
export function describeCounts(counts, harmless = 0) {
  return KINDS.filter(({ name }) => counts[name])
    .map(({ name, label, bit }) => `${whole(counts[name])} ${label}${bit & harmless ? " (harmless)" : ""}`)
    .join(", ");
}

/**
 * @param {Pick<Row, "name" | "occurrence">} row
 * @param {string} [name] A shorter name to use in its place.
 */
export function rowLabel(row, name = row.name) {
  return row.occurrence ? `${name} #${row.occurrence + 1}` : name;
}

/** @param {Row} row */
export function rowTitle(row) {
  return row.role === "logged" || row.role === row.name
    ? rowLabel(row)
    : `${rowLabel(row)} (${row.role.replace("_", " ")})`;
}

/** @param {string} device Empty for all, and "worker3/" for all of a worker's. */
export function deviceLabel(device) {
  return device.replace(/\/$/, "") || "all devices";
}

/**
 * A regular expression, or the text itself while it is not one.
 * @param {string} pattern
 * @returns {(text: string) => boolean}
 */
export function matcher(pattern) {
  try {
    const expression = new RegExp(pattern, "i");
    return (text) => text.includes(pattern) || expression.test(text);
  } catch {
    return (text) => text.toLowerCase().includes(pattern.toLowerCase());
  }
}
