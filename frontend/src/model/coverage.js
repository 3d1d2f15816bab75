/** How much of a cell was read. Only what was read may be called finite. */

import { whole } from "./format.js";

/** @import { Cells, Grid } from "../types.js" */
/** @typedef {Pick<Grid, "first" | "last" | "missed" | "inFull" | "calls">} Columns */

/**
 * Of the columns from `start` to before `stop` as one cell.
 * @param {Columns} grid
 * @param {Pick<Cells, "inner">} cells
 * @param {number} start
 * @param {number} [stop]
 * @returns {"missed" | "partial" | "whole"}
 */
export function coverageOf({ first, last, missed, inFull }, { inner }, start, stop = start + 1) {
  let partial = false;
  for (let column = start; column < stop; column++) {
    if (missed.has(column)) return "missed";
    partial ||= Boolean(inner && inFull && inFull[column] <= last[column] - first[column]);
  }
  return partial ? "partial" : "whole";
}

/**
 * What follows the word "finite" for a cell that holds no bad value. Empty if all of it was read.
 * @param {Columns} grid
 * @param {Pick<Cells, "inner">} cells
 * @param {number} column
 */
export function whereRead(grid, cells, column) {
  if (coverageOf(grid, cells, column) !== "partial") return "";
  if (grid.calls) return " where read (perhaps not in each call)";
  const [read, steps] = [grid.inFull?.[column] ?? -1, grid.last[column] - grid.first[column] + 1];
  if (read > 0) return ` where read (${whole(read)} of these ${whole(steps)} steps)`;
  return ` where read (perhaps not in each ${steps > 1 ? "step" : "batch"})`;
}

/**
 * Why a cell is empty.
 * @param {Columns} grid
 * @param {Pick<Cells, "inner">} cells
 * @param {number} column
 */
export function whyEmpty(grid, cells, column) {
  const coverage = coverageOf(grid, cells, column);
  if (coverage === "missed") return "could not be read, so nothing is known";
  return coverage === "partial"
    ? `not read; a module's output is read only in some ${grid.calls ? "calls" : "steps"}`
    : "not recorded";
}
