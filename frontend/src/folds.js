/** What the user has folded and unfolded. It outlives new data and, where the browser allows, a reload of the page. */

const KEY = "tb_nanplugin.folds";
const MOST_KEPT = 2000;

/** @type {Map<string, boolean>} */
const folds = new Map(JSON.parse(inStorage((storage) => storage.getItem(KEY)) ?? "[]"));

/**
 * @param {string[]} place
 * @returns {boolean | undefined} Undefined where it was left as it came.
 */
export function isUnfolded(...place) {
  return folds.get(JSON.stringify(place));
}

/**
 * @param {boolean} unfolded
 * @param {string[]} place
 */
export function setUnfolded(unfolded, ...place) {
  folds.set(JSON.stringify(place), unfolded);
  inStorage((storage) => storage.setItem(KEY, JSON.stringify([...folds].slice(-MOST_KEPT))));
}

/**
 * @template T
 * @param {(storage: Storage) => T} use
 */
function inStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // A notebook's sandboxed frame has none.
  }
}
