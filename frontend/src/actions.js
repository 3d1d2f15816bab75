/** All the ways in which the selection changes. Keys and controls share them. */

import { columnAt, firstBadOrder, phasesOf } from "./model/grid.js";
import { isHarmful } from "./model/kinds.js";
import { leadingIncident, otherAttemptOf, runNameOf, selectionOf } from "./model/selection.js";
import { centred, clamp, including, zoomed } from "./model/zoom.js";

/** @import { Zoom } from "./model/zoom.js" */
/** @import { Store } from "./store.js" */
/** @import { Attempt, Choice, Incident, View } from "./types.js" */

export class Actions {
  #store;

  /**
   * @param {Store} store
   * @param {(() => void) | null} reload Null in a saved page.
   */
  constructor(store, reload) {
    this.#store = store;
    this.reload = reload;
  }

  /**
   * Changes part of the selection, and pins the rest so that no new data moves it.
   * @param {Choice} change
   */
  choose(change) {
    const { state } = this.#store;
    const { run, scope, tensor, step, zoom, grid } = selectionOf(state);
    const view = grid && zoom && zoom.count < grid.first.length ? this.#stepsOf(zoom) : {};
    const pinned = { ...state.choice, ...view, run: run?.run, ...scope, tensor, step };
    this.#store.update({ choice: { ...pinned, ...change } });
  }

  /**
   * Like `choose`, and brings the cell into view.
   * @param {Choice} change
   */
  jump(change) {
    this.choose(change);
    const { grid, zoom, column } = selectionOf(this.#store.state);
    const hidden = grid && zoom && including(zoom, column, grid.first.length) !== zoom;
    if (hidden) this.choose({ from: undefined, to: undefined });
    this.#reveal();
  }

  /** @param {string | undefined} run */
  openRun(run) {
    this.#open({ run });
  }

  /**
   * Like `openRun`, and leaves the sweep view.
   * @param {string} run
   */
  enterRun(run) {
    this.arrange({ sweep: false });
    this.openRun(run);
  }

  toggleSweep() {
    this.arrange({ sweep: !this.#store.state.view.sweep });
  }

  /** Of the selected attempt. */
  toOrigin() {
    const { state } = this.#store;
    const attempt = otherAttemptOf(state);
    this.#showCells();
    this.#open(attempt === undefined ? {} : { attempt });
  }

  /**
   * At the step in which it went bad, if it did.
   * @param {string} key
   */
  goToTensor(key) {
    const { grid, incident, step } = selectionOf(this.#store.state);
    const start = grid && incident ? columnAt(grid, incident.origin.step) : 0;
    const row = grid?.rows.find((row) => row.key === key);
    const column = row?.kinds.findIndex((kinds, column) => column >= start && isHarmful(kinds)) ?? -1;
    this.#showCells();
    this.jump({ tensor: key, step: grid?.first[column] ?? step });
  }

  /**
   * To its first tensor that is bad in the selected step, or else to its first.
   * @param {string} phase
   */
  goToPhase(phase) {
    const { grid, column } = selectionOf(this.#store.state);
    const rows = grid?.rows.filter((row) => row.phase === phase) ?? [];
    const row = rows.find(({ kinds }) => isHarmful(kinds[column])) ?? rows.at(0);
    if (row) this.jump({ tensor: row.key });
  }

  /** @param {number} by */
  movePhase(by) {
    const { grid, row } = selectionOf(this.#store.state);
    const phases = grid ? phasesOf(grid) : [];
    const index = row?.phase ? phases.indexOf(row.phase) : phases.length;
    if (phases[index + by]) this.goToPhase(phases[index + by]);
  }

  /** @param {Incident} incident */
  openIncident({ origin: { attempt, split, device, step }, key }) {
    this.#showCells();
    this.#open({ attempt, split, device, step, tensor: key });
  }

  /**
   * @param {Attempt} attempt
   * @param {string} [split]
   */
  openAttempt({ attempt, splits, device }, split) {
    const { run } = selectionOf(this.#store.state);
    const own = (run?.incidents ?? []).filter(
      ({ origin }) => origin.attempt === attempt && origin.split === (split ?? origin.split),
    );
    const origin = run && leadingIncident(run, own)?.origin;
    this.#open({ attempt, split: origin?.split ?? split ?? splits[0], device: origin?.device ?? device });
  }

  /** @param {Pick<Choice, "other" | "other_attempt">} counterpart */
  compareWith({ other, other_attempt }) {
    const { state } = this.#store;
    this.#store.update({ choice: { ...state.choice, run: runNameOf(state), other, other_attempt } });
  }

  /** @param {View} change */
  arrange(change) {
    const { state } = this.#store;
    const choice = state.choice.run === undefined ? { ...state.choice, run: runNameOf(state) } : state.choice;
    this.#store.update({ view: { ...state.view, ...change }, choice });
  }

  /** @param {number} columns */
  moveStep(columns) {
    const { grid, zoom, column } = selectionOf(this.#store.state);
    if (!grid || !zoom) return;
    const target = clamp(column + columns, 0, grid.first.length - 1);
    this.choose({ step: grid.first[target] });
    this.setZoom(including(zoom, target, grid.first.length));
  }

  /** @param {number} by */
  moveDevice(by) {
    const { state } = this.#store;
    const names = ["", ...(state.devices.value ?? []).map(({ device }) => device)];
    const index = Math.max(0, names.indexOf(selectionOf(state).scope?.device ?? ""));
    if (names.length > 2) this.choose({ device: names.at((index + by) % names.length) });
  }

  /**
   * Goes to the tensor that went bad after or before the selected one.
   * @param {number} by
   */
  followSpread(by) {
    const { grid, row, incident } = selectionOf(this.#store.state);
    if (!grid) return;
    const order = firstBadOrder(grid, incident ? columnAt(grid, incident.origin.step) : 0);
    const next = order[clamp(order.findIndex((entry) => entry.row === row) + by, 0, order.length - 1)];
    if (next) this.jump({ tensor: next.row.key, step: grid.first[next.column] });
  }

  /**
   * @param {number} factor Below 1 to zoom in.
   * @param {number} [pivot] The column that stays in place; by default the selected one.
   */
  zoomBy(factor, pivot) {
    const { grid, zoom, column } = selectionOf(this.#store.state);
    if (grid && zoom) this.setZoom(zoomed(zoom, factor, pivot ?? column, grid.first.length));
  }

  showWholeRun() {
    this.choose({ from: 0, to: undefined });
  }

  fitSelection() {
    const { grid, column } = selectionOf(this.#store.state);
    if (grid) this.setZoom(centred(column, grid.first.length));
    this.#reveal();
  }

  /** @param {Zoom} zoom */
  setZoom(zoom) {
    if (zoom.count === selectionOf(this.#store.state).grid?.first.length) this.showWholeRun();
    else this.choose(this.#stepsOf(zoom));
  }

  /**
   * The view is kept in steps, since a live run's columns change.
   * @param {Zoom} zoom
   */
  #stepsOf({ start, count }) {
    const { grid } = selectionOf(this.#store.state);
    return { from: grid?.first[start], to: grid?.last[start + count - 1] };
  }

  /** @param {Choice} choice All else follows the origin again. */
  #open(choice) {
    const { state } = this.#store;
    const { other, other_attempt } = state.choice;
    this.#store.update({ choice: { run: runNameOf(state), other, other_attempt, ...choice } });
    this.#reveal();
  }

  /** Only the heat map and its table show where the selection is. */
  #showCells() {
    this.arrange({ sweep: false, tab: this.#store.state.view.tab === "table" ? "table" : undefined });
  }

  #reveal() {
    this.#store.update({ reveals: this.#store.state.reveals + 1 });
  }
}
