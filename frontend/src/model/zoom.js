/** Which columns are in view. */

/** @typedef {{start: number, count: number}} Zoom */

const CLOSE_UP_COLUMNS = 56;
const SHARE_BEFORE_SELECTION = 0.7; // What led up to a failure tells more than what followed.

/**
 * @param {number} value
 * @param {number} low
 * @param {number} high
 */
export function clamp(value, low, high) {
  return Math.max(low, Math.min(high, value));
}

/**
 * @param {number} start
 * @param {number} count
 * @param {number} columns
 * @returns {Zoom}
 */
export function within(start, count, columns) {
  const fitting = clamp(Math.round(count), 1, columns);
  return { start: clamp(Math.round(start), 0, columns - fitting), count: fitting };
}

/**
 * @param {number} column
 * @param {number} columns
 */
export function centred(column, columns) {
  return within(column - CLOSE_UP_COLUMNS * SHARE_BEFORE_SELECTION, CLOSE_UP_COLUMNS, columns);
}

/**
 * Pans as little as it can. Returns `zoom` itself if the column is in view.
 * @param {Zoom} zoom
 * @param {number} column
 * @param {number} columns
 */
export function including(zoom, column, columns) {
  const start = clamp(zoom.start, column - zoom.count + 1, column);
  return start === zoom.start ? zoom : within(start, zoom.count, columns);
}

/**
 * @param {Zoom} zoom
 * @param {number} factor
 * @param {number} pivot The column that stays in place.
 * @param {number} columns
 */
export function zoomed(zoom, factor, pivot, columns) {
  const count = clamp((factor < 1 ? Math.floor : Math.ceil)(zoom.count * factor), 1, columns);
  const share = clamp((pivot + 0.5 - zoom.start) / zoom.count, 0, 1);
  return including(within(pivot + 0.5 - share * count, count, columns), pivot, columns);
}

/**
 * Splits the columns in view into at most `most` bins. Each column is in exactly one.
 * @param {Zoom} zoom
 * @param {number} most
 * @returns {number[]} The first column of each bin, and last the column after the view.
 */
export function binEdges({ start, count }, most) {
  const bins = clamp(Math.floor(most), 1, count);
  return Array.from({ length: bins + 1 }, (_, bin) => start + Math.floor((bin * count) / bins));
}
