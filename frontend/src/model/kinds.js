/** A cell's kinds, as the server packs them into a byte. */

/** @import { KindName } from "../types.js" */

export const NEGINF = 4;
export const BLURRED = 8;
export const HARMLESS = 16;

/** @type {{name: KindName, bit: number, label: string}[]} */
export const KINDS = [
  { name: "nan", bit: 1, label: "NaN" },
  { name: "+inf", bit: 2, label: "+Inf" },
  { name: "-inf", bit: NEGINF, label: "-Inf" },
];

/** @param {KindName} kind */
export function kindLabel(kind) {
  return KINDS.find(({ name }) => name === kind)?.label;
}

/** @param {number} kinds */
export function isHarmful(kinds) {
  return kinds > 0 && !(kinds & HARMLESS);
}

/**
 * A mask's cell as it is drawn: by its harmful kinds, or pale if it has none.
 * @param {number} kinds
 * @param {number} harmless The kinds that did no harm.
 */
export function withHarmless(kinds, harmless) {
  return kinds & ~harmless || (kinds && kinds | HARMLESS);
}

/**
 * The kind that a cell is drawn as.
 * @param {number} kinds
 */
export function leadingKind(kinds) {
  return KINDS.find(({ bit }) => kinds & bit)?.name ?? null;
}

/** @param {number} kinds */
export function describeKinds(kinds) {
  const labels = KINDS.filter(({ bit }) => kinds & bit).map(({ label }) => label);
  return labels.join(", ") + (kinds & HARMLESS ? " (harmless)" : "");
}

/**
 * What two cells show as one: any bad value wins, a harmful one over a harmless one, and else the earlier.
 * @param {number} earlier
 * @param {number} later
 */
export function worse(earlier, later) {
  return isHarmful(earlier) || !later || (earlier && !isHarmful(later)) ? earlier : later;
}
