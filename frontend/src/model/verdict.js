/** Whose verdict is on show, and what the reader must know beside it. */

import { deviceLabel } from "./format.js";
import { listedRunOf, otherAttemptOf, selectionOf } from "./selection.js";

/** @import { Origin, State, Verdict } from "../types.js" */

/**
 * The run's or, if another attempt is selected than the one that the run opens on, that attempt's own.
 * @param {State} state
 * @returns {Verdict | undefined}
 */
export function verdictOf(state) {
  const unwatched = listedRunOf(state)?.unwatched;
  if (unwatched) {
    const advice = unwatched.advice.map(({ text }) => text);
    return { ...unwatched, origin: null, advice, forecasts: [], settings: {} };
  }
  const [{ run }, attempt] = [selectionOf(state), otherAttemptOf(state)];
  if (!run || attempt === undefined) return run && { ...run, facts: [...run.facts, ...run.recurrences] };
  const own = state.attempt.value;
  return own?.run === run.run && own.attempt === attempt ? own : undefined;
}

/**
 * The frames that are shown without asking, the outermost first.
 * @param {Origin | null} origin
 */
export function blamedLines(origin) {
  return [origin?.caller, origin?.source, origin?.library_source].flatMap((line) => line ?? []);
}

/** @param {State} state */
export function warningsOf(state) {
  const { choice, list, grid: remote } = state;
  const { run, scope, grid, incident } = selectionOf(state);
  const shown = listedRunOf(state)?.run;
  const warnings = [];
  if (shown !== undefined && (choice.run ?? shown) !== shown) {
    warnings.push(`the link names the run ${choice.run}, which is not in this logdir; this is another run`);
  } else if (scope && (choice.attempt ?? scope.attempt) !== scope.attempt) {
    warnings.push(`the link names attempt ${choice.attempt}, which this run does not have`);
  }
  const known = [grid?.worker, incident?.origin.device].includes(scope?.device) || grid?.rows.some((r) => r.on_device);
  if (grid && scope?.device && !known && !remote.standIn) {
    warnings.push(`this attempt has no device ${scope.device}; the heat map shows ${deviceLabel(grid.worker)}`);
  }
  if (run && otherAttemptOf(state) !== undefined) {
    warnings.push(`this verdict is for attempt ${scope?.attempt} only. The status of the whole run is "${run.status}"`);
  }
  if (run && !list.value?.settled) warnings.push("the files are still being checked for damage");
  return [...warnings, ...(remote.value?.damage ?? []).map((fault) => `part of the history is damaged: ${fault}`)];
}
