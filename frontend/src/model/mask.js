/** Two axes of a mask at a time. */

/** @import { Mask } from "../types.js" */

/**
 * @typedef {object} Slice
 * @property {number} down The axis that runs down, or -1 in a vector.
 * @property {number} across
 * @property {number[]} at The cell on each axis. Those of `down` and `across` do not matter.
 */

/**
 * The last two axes that are longer than 1, at the first bad element.
 * @param {Mask} mask
 * @returns {Slice}
 */
export function firstBadSlice({ shape, cells }) {
  const axes = [...shape.keys()].sort((a, b) => Math.min(shape[a], 2) - Math.min(shape[b], 2));
  const shown = axes.slice(-2).sort((a, b) => a - b);
  const at = unravel(Math.max(0, cells.findIndex(Boolean)), shape);
  return { down: shown.length > 1 ? shown[0] : -1, across: shown[shown.length - 1], at };
}

/**
 * @param {Mask} mask
 * @param {Slice} slice
 * @returns {{height: number, width: number, cells: Uint8Array}}
 */
export function cutSlice({ shape, cells }, { down, across, at }) {
  const strides = shape.map((_, axis) => shape.slice(axis + 1).reduce((a, b) => a * b, 1));
  const offset = at.reduce((sum, cell, axis) => sum + (axis === down || axis === across ? 0 : cell * strides[axis]), 0);
  const [height, width] = [shape[down] ?? 1, shape[across]];
  const cut = new Uint8Array(height * width).map(
    (_, index) => cells[offset + Math.floor(index / width) * (strides[down] ?? 0) + (index % width) * strides[across]],
  );
  return { height, width, cells: cut };
}

/**
 * Where the slices that hold a bad element lie, in order.
 * @param {Mask} mask
 * @param {Slice} slice
 */
export function badSlices({ shape, cells }, slice) {
  /** @type {Map<number, number[]>} */
  const found = new Map();
  cells.forEach((kinds, index) => {
    if (!kinds) return;
    const at = unravel(index, shape);
    found.set(rank({ ...slice, at }, shape), at);
  });
  return [...found].sort(([a], [b]) => a - b);
}

/**
 * The next slice that holds a bad element; after the last comes the first.
 * @param {Mask} mask
 * @param {Slice} slice
 */
export function nextBadSlice(mask, slice) {
  const bad = badSlices(mask, slice);
  const next = bad.find(([position]) => position > rank(slice, mask.shape)) ?? bad.at(0);
  return next ? { ...slice, at: next[1] } : slice;
}

/**
 * Lets another axis run down or across. If it already runs the other way, the two change places.
 * @param {Slice} slice
 * @param {"down" | "across"} direction
 * @param {number} axis
 * @returns {Slice}
 */
export function turned(slice, direction, axis) {
  const other = direction === "down" ? "across" : "down";
  return { ...slice, [direction]: axis, [other]: slice[other] === axis ? slice[direction] : slice[other] };
}

/**
 * The indices that share a cell, as one would write them in a subscript.
 * @param {number} cell
 * @param {number} pool
 * @param {number} length
 */
export function indexText(cell, pool, length) {
  return pool === 1 ? String(cell) : `${cell * pool}:${Math.min((cell + 1) * pool, length)}`;
}

/**
 * @param {Slice} slice
 * @param {number[]} shape
 */
function rank({ down, across, at }, shape) {
  return at.reduce((sum, cell, axis) => (axis === down || axis === across ? sum : sum * shape[axis] + cell), 0);
}

/**
 * @param {number} index
 * @param {number[]} shape
 */
function unravel(index, shape) {
  const at = shape.map(() => 0);
  for (let axis = shape.length - 1, rest = index; axis >= 0; rest = Math.floor(rest / shape[axis--])) {
    at[axis] = rest % shape[axis];
  }
  return at;
}
