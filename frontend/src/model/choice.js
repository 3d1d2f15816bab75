/** The selection and the view as the fields of a URL. */

/** @import { Choice, View } from "../types.js" */

const CHOICE_TEXTS = /** @type {const} */ (["run", "split", "device", "tensor", "other"]);
const CHOICE_NUMBERS = /** @type {const} */ (["attempt", "step", "from", "to", "other_attempt"]);
const VIEW_TEXTS = /** @type {const} */ (["tab", "runs", "status", "sort", "x", "y", "tensors", "phase"]);
const VIEW_SWITCHES = /** @type {const} */ (["sweep", "reversed", "grouped", "affected"]);

/**
 * Passes over what makes no sense, so that a mangled link still opens.
 * @param {URLSearchParams} fields
 */
export function fromFields(fields) {
  /** @type {[Choice, View]} */
  const [choice, view] = [{}, {}];
  for (const name of CHOICE_TEXTS) if (fields.has(name)) choice[name] = fields.get(name) ?? "";
  for (const name of CHOICE_NUMBERS) if (/^\d+$/.test(fields.get(name) ?? "")) choice[name] = Number(fields.get(name));
  for (const name of VIEW_TEXTS) if (fields.get(name)) view[name] = fields.get(name) ?? "";
  for (const name of VIEW_SWITCHES) if (fields.get(name) === "true") view[name] = true;
  return { choice, view };
}

/**
 * @param {Choice} choice
 * @param {View} view
 */
export function toFields(choice, view) {
  return new URLSearchParams([
    ...[...CHOICE_TEXTS, ...CHOICE_NUMBERS].flatMap((name) =>
      choice[name] === undefined ? [] : [[name, String(choice[name])]],
    ),
    ...[...VIEW_TEXTS, ...VIEW_SWITCHES].flatMap((name) => (view[name] ? [[name, String(view[name])]] : [])),
  ]);
}
