/** The selection in full: what the user chose, completed from the data that has come so far. */

import { columnAt } from "./grid.js";
import { rosterOf } from "./runs.js";
import { centred, within } from "./zoom.js";

/** @import { Choice, Grid, Incident, Row, Run, Scope, State } from "../types.js" */
/** @import { Zoom } from "./zoom.js" */

/**
 * @typedef {object} Selection
 * @property {Run} [run]
 * @property {Scope} [scope]
 * @property {Incident} [incident] Of those in this attempt and split, the last to begin by the selected step.
 * @property {string} [tensor]
 * @property {number} [step]
 * @property {[number, number]} [steps] Those that share the selected cell.
 * @property {Grid} [grid] Only one that has cells.
 * @property {Row} [row]
 * @property {number} column
 * @property {Zoom} [zoom]
 */

/** @param {State} state */
export function listedRunOf(state) {
  const [{ rows, byName }, { choice, unwatched }] = [rosterOf(state), state];
  const mayCome = choice.run !== undefined && !unwatched.error && !unwatched.value?.settled;
  return byName.get(choice.run ?? "") ?? (mayCome ? undefined : rows.at(0));
}

/** @param {State} state */
export function runNameOf(state) {
  return listedRunOf(state)?.run;
}

/**
 * What a link holds. It names the run and the failed attempt on show, so that newer ones do not take their place.
 * @param {State} state
 * @returns {Choice}
 */
export function linkedChoice(state) {
  const [listed, { choice }] = [listedRunOf(state), state];
  if (!listed || (choice.run ?? listed.run) !== listed.run) return choice;
  return {
    ...choice,
    run: listed.run,
    attempt: choice.attempt ?? (listed.origin ? listed.opening?.attempt : undefined),
  };
}

/**
 * The selected attempt, unless it is the one that the run opens on.
 * @param {State} state
 */
export function otherAttemptOf(state) {
  const { run, scope } = selectionOf(state);
  return scope?.attempt === run?.opening?.attempt ? undefined : scope?.attempt;
}

/**
 * What the selection is compared with. An attempt is named only if it is not the one that its run opens on.
 * @param {State} state
 * @returns {{run: string, attempt?: number} | undefined}
 */
export function counterpartOf(state) {
  const [{ run, scope }, { other = "", other_attempt }] = [selectionOf(state), state.choice];
  const listed = rosterOf(state).byName.get(other);
  const attempt = other_attempt ?? listed?.opening?.attempt;
  if (!run || !listed || listed.unwatched || (other === run.run && attempt === scope?.attempt)) return undefined;
  return attempt === listed.opening?.attempt ? { run: other } : { run: other, attempt };
}

/** @param {State} state */
export function counterpartLabel(state) {
  const [{ run }, { other = "", other_attempt }, roster] = [selectionOf(state), state.choice, rosterOf(state)];
  const attempt = other_attempt ?? roster.byName.get(other)?.opening?.attempt;
  if (other === run?.run) return `attempt ${attempt}`;
  return roster.labelOf(other) + (other_attempt === undefined ? "" : `, attempt ${attempt}`);
}

/** @type {WeakMap<State, Selection>} Every view asks, and finding what a healthy run opens on reads all its cells. */
const known = new WeakMap();

/** @param {State} state */
export function selectionOf(state) {
  const selection = known.get(state) ?? complete(state);
  known.set(state, selection);
  return selection;
}

/**
 * @param {State} state
 * @returns {Selection}
 */
function complete(state) {
  const run = state.run.value;
  if (!run || run.run !== runNameOf(state)) return { column: 0 };
  // A link to a run that is not here says nothing about the one shown in its place.
  const choice = (state.choice.run ?? run.run) === run.run ? state.choice : {};
  const scope = scopeOf(run, choice);
  if (!scope) return { run, column: 0 };

  const incidents = incidentsIn(run, scope);
  const opening = leadingIncident(run, incidents);
  const grid = state.grid.value?.rows.length ? state.grid.value : undefined;
  const wanted = choice.tensor ?? opening?.key;
  const row = grid && (grid.rows.find(({ key }) => key === wanted) ?? noteworthyRow(run, grid));
  const step = choice.step ?? opening?.origin.step ?? (grid && row && noteworthyStep(grid, row));
  const incident = incidents.findLast(({ origin }) => origin.step <= (step ?? 0)) ?? opening;
  if (step === undefined) return { run, scope, column: 0 };
  if (!grid) return { run, scope, incident, tensor: wanted, step, steps: [step, step], column: 0 };

  const column = columnAt(grid, step);
  const zoom = zoomOf(grid, choice, opening || choice.step !== undefined ? column : null);
  /** @type {[number, number]} */
  const steps = [grid.first[column], grid.last[column]];
  return { run, scope, incident, tensor: row?.key, step, steps, grid, row, column, zoom };
}

/** @param {Run} run */
export function mainIncident(run) {
  return run.main === null ? undefined : run.incidents[run.main];
}

/**
 * Of some of a run's incidents, the one that matters most.
 * @param {Run} run
 * @param {Incident[]} incidents
 */
export function leadingIncident(run, incidents) {
  const main = mainIncident(run);
  return incidents.find((incident) => incident === main) ?? incidents.find(({ lasting }) => lasting) ?? incidents.at(0);
}

/**
 * @param {Run} run
 * @param {Scope} scope
 */
export function incidentsIn(run, { attempt, split }) {
  return run.incidents.filter(({ origin }) => origin.attempt === attempt && origin.split === split);
}

/**
 * The incident that was born in the selected cell on a device, if one was.
 * @param {Selection} selection
 * @param {string} device
 */
export function bornAt({ run, scope, tensor, steps }, device) {
  if (!run || !scope || !steps) return undefined;
  return incidentsIn(run, scope).find(
    ({ key, origin }) =>
      key === tensor && origin.device === device && steps[0] <= origin.step && origin.step <= steps[1],
  );
}

/**
 * @param {Run} run
 * @param {Choice} choice
 * @returns {Scope | undefined}
 */
function scopeOf(run, choice) {
  const { opening, attempts, incidents } = run;
  const attempt = attempts.find(({ attempt }) => attempt === choice.attempt) ?? attempts[(opening?.attempt ?? 0) - 1];
  if (!opening || !attempt) return undefined;
  const own = incidents.filter(({ origin }) => origin.attempt === attempt.attempt);
  const usual = attempt.attempt === opening.attempt ? opening : leadingIncident(run, own)?.origin;
  const split = [choice.split, usual?.split].find((split) => split && attempt.splits.includes(split));
  const device = choice.device ?? usual?.device ?? attempt.device;
  return { attempt: attempt.attempt, split: split ?? attempt.splits[0], device };
}

/**
 * What a run without harm opens on.
 * @param {Run} run
 * @param {Grid} grid
 */
function noteworthyRow(run, { rows }) {
  return (
    rows.find(({ name }) => name === run.forecasts.at(0)?.tensor) ??
    rows.find(({ kinds }) => kinds.some(Boolean)) ??
    rows.find(({ role }) => role === "loss") ??
    rows[0]
  );
}

/**
 * @param {Grid} grid
 * @param {Row} row
 */
function noteworthyStep(grid, row) {
  const firstBad = row.kinds.findIndex(Boolean);
  return grid.first[firstBad >= 0 ? firstBad : Math.max(0, row.codes.findLastIndex(Boolean))];
}

/**
 * @param {Grid} grid
 * @param {Choice} choice
 * @param {number | null} focus The column to open on, or null for the whole run.
 */
function zoomOf(grid, { from, to }, focus) {
  const columns = grid.first.length;
  if (from === undefined) return focus === null ? within(0, columns, columns) : centred(focus, columns);
  const start = columnAt(grid, from);
  return within(start, columnAt(grid, to ?? Infinity) - start + 1, columns);
}
