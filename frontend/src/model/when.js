/** When something happened. Training is counted in steps; inference has none, and is counted in calls. */

import { stepPhrase, stepRange, whole } from "./format.js";

/** @import { BriefOrigin, Grid, RunRow } from "../types.js" */

/** @param {RunRow[]} rows */
export function hasSteps(rows) {
  return rows.some(({ spans }) => !spans.at(-1)?.calls);
}

/**
 * Its step, or the number of its call.
 * @param {BriefOrigin | null | undefined} origin
 */
export function momentOf(origin) {
  return (origin?.inference ? origin.batch : origin?.step) ?? undefined;
}

/**
 * For a column that is headed "Step".
 * @param {BriefOrigin} origin
 */
export function momentText(origin) {
  return origin.inference ? momentPhrase(origin) : whole(origin.step);
}

/** @param {BriefOrigin} origin */
export function momentPhrase({ inference, batch, step }) {
  if (!inference) return `step ${whole(step)}`;
  return batch === null ? "a call" : `call ${whole(batch)}`;
}

/**
 * All the calls of an inference run share one column.
 * @param {Pick<Grid, "calls"> | undefined} grid
 * @param {number[]} steps
 */
export function columnPhrase(grid, steps) {
  return grid?.calls ? "all calls" : stepPhrase(steps);
}

/**
 * @param {Pick<Grid, "calls">} grid
 * @param {number[]} steps
 */
export function columnText(grid, steps) {
  return grid.calls ? "all calls" : stepRange(steps);
}
