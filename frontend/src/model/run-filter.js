/** The run filter: words and comparisons, all of which must hold, as in `attn lr>=1e-3 optimizer=Adam,SGD`. */

import { matcher } from "./format.js";
import { settingOf } from "./settings.js";
import { momentOf } from "./when.js";

/** @import { RunRow, Scalar } from "../types.js" */
/** @typedef {(row: RunRow) => Scalar | undefined} Field */

const TERM = /([^\s<>=!≤≥"]+|"[^"]+")\s*(<=|>=|!=|==|[<>=≤≥≠])\s*("[^"]*"|\S*)|\S+/gu;

/** @type {Map<string, Field>} */
const FIELDS = new Map([
  ["status", /** @type {Field} */ ((row) => row.status)],
  ["step", (row) => momentOf(row.origin)],
  ["tensor", (row) => row.origin?.tensor],
  ["device", (row) => row.origin?.device],
  ["op", (row) => row.origin?.op ?? undefined],
  ["kind", (row) => row.origin?.kind],
]);

/**
 * @param {string} text
 * @param {string[]} keys Of the settings that vary.
 * @returns {{accepts: (row: RunRow) => boolean, unknown: string[]}} `unknown` has the keys that name no setting.
 */
export function runFilter(text, keys) {
  /** @type {string[]} */
  const unknown = [];
  const terms = [...text.matchAll(TERM)].filter(([term]) => term !== "and");
  const tests = terms.map(([term, key, relation, value]) => {
    const field = key && fieldNamed(unquoted(key), keys);
    if (!field) {
      if (key) unknown.push(key);
      return inTexts(term);
    }
    if (!value) return () => true; // It is still being typed.
    const holds = comparison(relation, value);
    // Part of a name, such as lr=0.3_width=32, looks like a comparison too.
    const asText = relation === "=" && /[=_/]/.test(value);
    return (/** @type {RunRow} */ row) => holds(field(row)) || (asText && row.run.includes(term));
  });
  return { accepts: (row) => tests.every((test) => test(row)), unknown };
}

/**
 * A setting may go by its last part: `lr` finds `optimizer.lr`.
 * @param {string} name
 * @param {string[]} keys
 * @returns {Field | undefined}
 */
function fieldNamed(name, keys) {
  const lower = name.toLowerCase();
  const exact = keys.find((key) => key === name) ?? keys.find((key) => key.toLowerCase() === lower);
  if (!exact && FIELDS.has(lower)) return FIELDS.get(lower);
  const key = exact ?? keys.find((key) => key.toLowerCase().split(/[./]/).at(-1) === lower);
  return key ? (row) => settingOf(row, key) : undefined;
}

/** @param {string} pattern */
function inTexts(pattern) {
  const matches = matcher(pattern);
  return (/** @type {RunRow} */ { run, origin }) =>
    [run, origin?.tensor, origin?.device, origin?.op].some((text) => text && matches(text));
}

/**
 * @param {string} relation
 * @param {string} written
 * @returns {(value: Scalar | undefined) => boolean}
 */
function comparison(relation, written) {
  const wanted = written.startsWith('"') ? [unquoted(written)] : written.split(",").filter(Boolean);
  /** @param {Scalar | undefined} value */
  const equals = (value) =>
    value !== undefined &&
    wanted.some((text) =>
      typeof value === "number" ? value === Number(text) : String(value).toLowerCase() === text.toLowerCase(),
    );
  if (relation === "=" || relation === "==") return equals;
  if (relation === "!=" || relation === "≠") return (value) => !equals(value);
  const [bound, sign] = [Number(written.replaceAll(",", "")), /[<≤]/.test(relation) ? -1 : 1];
  return (value) =>
    typeof value === "number" && (value === bound ? /[=≤≥]/.test(relation) : sign * (value - bound) > 0);
}

/** @param {string} text */
function unquoted(text) {
  return text.replace(/^"|"$/g, "");
}
