/** Long run names, cut down to the parts in which they differ. */

const SHORT_ENOUGH = 28;
const LEAST_CUT = 8;
const FAMILY_PREFIX = 12;
// A word with the separator after it. The hyphens of a date, of 1e-3 and of a negative value do not separate.
const WORD = /(?:[^/_,; -]|(?<=\de?)-(?=\d)|(?<==)-)*[/_,; -]*/giu;

/**
 * @param {string[]} names
 * @returns {Map<string, string>} By the full name. No two are the same.
 */
export function shortRunNames(names) {
  const labels = new Map(names.map((name) => [name, name]));
  const taken = new Set(names);

  /**
   * @param {string[]} family
   * @param {boolean} cutsSettings A setting that few runs share is what tells them from the others.
   */
  function shorten(family, cutsSettings) {
    const before = family.map((name) => labels.get(name) ?? name);
    if (family.length < 2 || before.every((label) => label.length <= SHORT_ENOUGH)) return;
    const after = withoutSharedWords(before, cutsSettings);
    for (const label of before) taken.delete(label);
    const distinct = new Set(after).size === after.length && !after.some((label) => taken.has(label));
    const kept = distinct ? after : before;
    family.forEach((name, index) => {
      labels.set(name, kept[index]);
      taken.add(kept[index]);
    });
    // A logdir may hold several sweeps, each with a prefix of its own.
    for (const part of groupBy(family, (name) => labels.get(name)?.slice(0, FAMILY_PREFIX)).values()) {
      if (part.length < family.length) shorten(part, 2 * part.length > family.length);
    }
  }

  shorten(names, true);
  return labels;
}

/**
 * @param {string[]} names
 * @param {boolean} cutsSettings
 */
function withoutSharedWords(names, cutsSettings) {
  const split = names.map((name) => (name.match(WORD) ?? []).filter(Boolean));
  const shared = split.reduce((words, own) => words.filter((word) => own.includes(word)));
  /** @type {(word: string, next?: string) => boolean} In lr_0.3 the word lr is shared, but names the number. */
  const isCut = (word, next = "") =>
    shared.includes(word) &&
    (cutsSettings || !word.includes("=")) &&
    !(/^[a-z]+[_-]$/i.test(word) && /^\d/.test(next) && !shared.includes(next));
  return split.map((words, index) => {
    let [label, pending] = ["", ""];
    const flush = () => {
      label = pending.length < LEAST_CUT ? label + pending : `${label.replace(/[_,; -]+$/, "")}…`;
      pending = "";
    };
    words.forEach((word, at) => {
      if (isCut(word, words[at + 1])) pending += word;
      else {
        flush();
        label += word;
      }
    });
    flush();
    return label === "…" ? names[index] : label;
  });
}

/**
 * @template T, K
 * @param {Iterable<T>} items
 * @param {(item: T) => K} keyOf
 */
export function groupBy(items, keyOf) {
  /** @type {Map<K, T[]>} */
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.get(key)?.push(item)) groups.set(key, [item]);
  }
  return groups;
}
