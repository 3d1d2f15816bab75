/** The selection as the fields of a URL. */

/** @import { Choice } from "../types.js" */

const TEXTS = /** @type {const} */ (["run", "split", "device", "tensor", "other", "tab"]);
const NUMBERS = /** @type {const} */ (["attempt", "step", "from", "to"]);

/**
 * Passes over what makes no sense, so that a mangled link still opens.
 * @param {URLSearchParams} fields
 */
export function choiceFromFields(fields) {
  /** @type {Choice} */
  const choice = {};
  for (const name of TEXTS) if (fields.has(name)) choice[name] = fields.get(name) ?? "";
  for (const name of NUMBERS) if (/^\d+$/.test(fields.get(name) ?? "")) choice[name] = Number(fields.get(name));
  return choice;
}

/** @param {Choice} choice */
export function fieldsFromChoice(choice) {
  const given = [...TEXTS, ...NUMBERS].filter((name) => choice[name] !== undefined);
  return new URLSearchParams(given.map((name) => [name, String(choice[name])]));
}
