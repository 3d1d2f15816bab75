/** The runs' settings: looking them up, ordering them and writing them. */

/** @import { RunRow, Scalar } from "../types.js" */

export const NATURAL = new Intl.Collator("en", { numeric: true });

/**
 * @param {Pick<RunRow, "settings">} row
 * @param {string} key It may be any text, also "constructor".
 * @returns {Scalar | undefined}
 */
export function settingOf({ settings }, key) {
  return Object.hasOwn(settings, key) ? settings[key] : undefined;
}

/**
 * Numbers by size, and after them all else as text.
 * @param {Scalar | undefined} a
 * @param {Scalar | undefined} b
 */
export function compareValues(a, b) {
  /** @param {Scalar | undefined} value */
  const rank = (value) => (typeof value === "number" ? 0 : value === undefined ? 2 : 1);
  if (typeof a === "number" && typeof b === "number") return a - b;
  return rank(a) - rank(b) || NATURAL.compare(String(a), String(b));
}

/** @param {Scalar | undefined} value */
export function settingText(value) {
  if (value === undefined) return "not recorded";
  return typeof value === "number" && value !== 0 && Math.abs(value) < 1e-3 ? value.toExponential() : String(value);
}

/**
 * The settings of two runs, those that differ apart from those that do not.
 * @param {Record<string, Scalar>} ours
 * @param {Record<string, Scalar>} theirs
 */
export function compareSettings(ours, theirs) {
  const rows = [...new Set([...Object.keys(ours), ...Object.keys(theirs)])].map((key) => ({
    key,
    ours: settingOf({ settings: ours }, key),
    theirs: settingOf({ settings: theirs }, key),
  }));
  return {
    different: rows.filter((row) => row.ours !== row.theirs),
    same: rows.filter((row) => row.ours === row.theirs),
  };
}
