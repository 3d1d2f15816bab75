/** Looking things up in the heat map's data, and joining its cells. */

import { isHarmful, worse } from "./kinds.js";

/** @import { Cells, Grid, Row } from "../types.js" */

/**
 * The column that holds a step, or else the nearest before it.
 * @param {Pick<Grid, "first">} grid
 * @param {number} step
 */
export function columnAt({ first }, step) {
  let [low, high] = [0, first.length - 1];
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (first[middle] <= step) low = middle;
    else high = middle - 1;
  }
  return low;
}

/**
 * @param {Pick<Grid, "codeOfOne" | "codesPerOctave">} grid
 * @param {number} code
 */
export function magnitudeOf({ codeOfOne, codesPerOctave }, code) {
  if (code <= 1) return code ? 0 : null;
  return Math.min(2 ** ((code - codeOfOne) / codesPerOctave), Number.MAX_VALUE);
}

/**
 * In execution order.
 * @param {Grid} grid
 */
export function phasesOf({ rows }) {
  return [...new Set(rows.flatMap(({ phase }) => phase ?? []))];
}

/**
 * Several rows as one.
 * @param {Cells[]} rows
 * @param {number} columns
 * @returns {Cells}
 */
export function joinRows(rows, columns) {
  const [codes, kinds] = [new Uint16Array(columns), new Uint8Array(columns)];
  for (const row of rows) {
    for (let column = 0; column < columns; column++) {
      if (row.codes[column] > codes[column]) codes[column] = row.codes[column];
      if (row.kinds[column]) kinds[column] = worse(kinds[column], row.kinds[column]);
    }
  }
  return { codes, kinds, inner: rows.some((row) => row.inner) };
}

/**
 * The columns from `start` to before `stop` as one cell, and the column that it takes after.
 * @param {Cells} cells
 * @param {number} start
 * @param {number} stop
 */
export function joinColumns(cells, start, stop) {
  let [code, kinds, column] = [0, 0, start];
  for (let index = start; index < stop; index++) {
    code = Math.max(code, cells.codes[index]);
    if (worse(kinds, cells.kinds[index]) !== kinds) [kinds, column] = [cells.kinds[index], index];
  }
  return { code, kinds, column };
}

/**
 * Of the rows of a folded module, the one that its cell takes after.
 * @param {Row[]} rows
 * @param {number} column
 */
export function worstRow(rows, column) {
  return (
    rows.find((row) => isHarmful(row.kinds[column])) ??
    rows.find((row) => row.kinds[column]) ??
    rows.reduce((largest, row) => (row.codes[column] > largest.codes[column] ? row : largest))
  );
}

/**
 * The rows that hold a harmful value from the column `start` on, in the order in which they went bad.
 * @param {Grid} grid
 * @param {number} start
 */
export function firstBadOrder(grid, start) {
  return grid.rows
    .map((row) => ({ row, column: start + row.kinds.subarray(start).findIndex(isHarmful) }))
    .filter(({ column }) => column >= start)
    .sort((a, b) => a.column - b.column);
}
