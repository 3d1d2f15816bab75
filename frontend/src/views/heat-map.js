/** Steps × tensors in execution order: which lines are shown, and what the keys do to them. */

import { fill, h, onResize } from "../dom.js";
import { isUnfolded, setUnfolded } from "../folds.js";
import { matcher } from "../model/format.js";
import { joinColumns, joinRows, worstRow } from "../model/grid.js";
import { incidentsIn, runNameOf, selectionOf } from "../model/selection.js";
import { buildTree, pathTo, visibleLines } from "../model/tree.js";
import { clamp } from "../model/zoom.js";
import { Axis } from "./heat-map-axis.js";
import { heatMapFooter } from "./heat-map-footer.js";
import { labelOf, parentsOf } from "./heat-map-labels.js";
import { Columns, LINE_HEIGHT, paint } from "./heat-map-paint.js";
import { followPointer } from "./heat-map-pointer.js";
import { toolbarView } from "./heat-map-toolbar.js";
import { placeholder } from "./marks.js";

/** @import { Actions } from "../actions.js" */
/** @import { Branch, Line } from "../model/tree.js" */
/** @import { Store } from "../store.js" */
/** @import { Cells, Row } from "../types.js" */

const ROWS_SHOWN_UNFOLDED = 40;
const BRANCHES_SHOWN_IN_PHASE = 6;

export class HeatMap {
  #store;
  #actions;
  #axis;
  #toolbar;
  /** @type {string | undefined} The row that a jump went to. It is shown even if the filter would hide it. */
  #revealed;
  /** @type {Branch[]} */
  #tree = [];
  /** @type {Line[]} */
  #lines = [];
  /** @type {WeakMap<Branch, Cells>} */
  #joined = new WeakMap();
  /** @type {Columns | null} */
  #columns = null;
  #revealDue = true;
  #labels = h("div", { class: "labels", "aria-hidden": true });
  #canvas = h("canvas", { "aria-hidden": true });
  #viewport = h("div", { class: "viewport" }, this.#labels, this.#canvas);
  #extent = h("div", {}, this.#viewport);
  #notice = h("div", { class: "notice" });
  #scroller = h("div", { class: "scroller", tabindex: 0, role: "application" }, this.#extent);

  /**
   * @param {Store} store
   * @param {Actions} actions
   */
  constructor(store, actions) {
    this.#store = store;
    this.#actions = actions;
    this.#axis = new Axis(store, actions);
    this.#toolbar = toolbarView(store, actions, () => this.#selectMatch());
    const body = h("div", { class: "map-body" }, this.#scroller, this.#notice);
    this.element = h("div", { class: "heat-map" }, this.#axis.element, body, heatMapFooter(store, actions));
    this.toolbar = this.#toolbar.element;
    this.#scroller.ariaLabel = "Heat map of steps and tensors. The arrow keys move; the next tab has it as a table.";
    this.#scroller.addEventListener("scroll", () => this.#draw());
    onResize(this.#scroller, () => this.#draw());
    const cellUnder = (/** @type {MouseEvent} */ event) => this.#cellUnder(event);
    followPointer(this.#canvas, store, actions, { columns: () => this.#columns, cellUnder });

    store.watch(
      ({ view }) => [view.tensors, view.phase, view.affected],
      () => {
        this.#revealed = undefined;
        this.#rebuild();
      },
    );
    store.watch(
      (state) => [state.reveals, state.run.value?.run, state.run.value?.main],
      () => {
        this.#revealDue = true;
      },
    );
    store.watch(
      (state) => [state.grid.value],
      () => this.#rebuild(),
    );
    store.watch(
      (state) => [state.choice, state.reveals, state.run, state.grid, state.dark],
      () => this.#draw(),
    );
  }

  focusFilter() {
    this.#actions.arrange({ tab: undefined });
    requestAnimationFrame(() => this.#toolbar.filter.focus());
  }

  /** @param {number} by */
  moveLine(by) {
    const stops = this.#lines.filter(({ type }) => type !== "heading");
    const line = stops[clamp(stops.indexOf(this.#lines[this.#selectedLine()]) + by, 0, stops.length - 1)];
    if (!line) return;
    this.#actions.choose({ tensor: worstRow(line.branch.rows, selectionOf(this.#store.state).column).key });
    this.#scrollTo(this.#lines.indexOf(line), false);
  }

  /** Unless the selected row is among those that the filter leaves. */
  #selectMatch() {
    const first = this.#tree.at(0)?.rows[0];
    if (first) this.#actions.jump(this.#selectedLine() < 0 ? { tensor: first.key } : {});
  }

  toggleSelected() {
    const line = this.#lines[this.#selectedLine()];
    if (!line) return;
    this.#toggle(line.type === "folded" ? line.branch : line.path[line.path.length - 1]);
    this.#scrollTo(this.#selectedLine(), false);
  }

  get #run() {
    return runNameOf(this.#store.state) ?? "";
  }

  /** @param {Branch} branch */
  #toggle(branch) {
    setUnfolded(!this.#isOpen(branch), this.#run, branch.id);
    this.#layOut();
    this.#draw();
  }

  /** @param {Branch} branch */
  #isOpen(branch) {
    const few = this.#tree.reduce((sum, phase) => sum + phase.rows.length, 0) <= ROWS_SHOWN_UNFOLDED;
    const most = this.#tree.length === 1 ? Infinity : BRANCHES_SHOWN_IN_PHASE * (branch.id === "forward" ? 3 : 1);
    const usually = few || (this.#tree.includes(branch) && branch.children.length <= most);
    return isUnfolded(this.#run, branch.id) ?? usually;
  }

  #rebuild() {
    this.#filter();
    this.#layOut();
    this.#draw();
  }

  #filter() {
    const { tensors = "", phase, affected } = this.#store.state.view;
    const matches = matcher(tensors);
    const rows = (this.#store.state.grid.value?.rows ?? []).filter(
      (row) =>
        row.key === this.#revealed ||
        (matches(row.name) && (!phase || row.phase === phase) && (!affected || row.kinds.some(Boolean))),
    );
    this.#tree = buildTree(rows);
  }

  #layOut() {
    this.#lines = visibleLines(this.#tree, (branch) => this.#isOpen(branch));
    this.#extent.style.height = `${(this.#lines.length + 0.5) * LINE_HEIGHT}px`;
  }

  /** @param {string} [key] */
  #selectedLine(key = selectionOf(this.#store.state).tensor) {
    return this.#lines.findIndex(
      ({ type, branch }) => type !== "heading" && branch.rows.some((row) => row.key === key),
    );
  }

  /**
   * @param {number} line
   * @param {boolean} centre Whether to show its neighbours too, if it has to scroll at all.
   */
  #scrollTo(line, centre) {
    const { scrollTop, clientHeight } = this.#scroller;
    const [top, bottom] = [line * LINE_HEIGHT, (line + 1.5) * LINE_HEIGHT];
    const nearest = clamp(scrollTop, bottom - clientHeight, top);
    const middle = Math.round((top - clientHeight * 0.45) / LINE_HEIGHT) * LINE_HEIGHT;
    if (line >= 0) this.#scroller.scrollTop = centre && nearest !== scrollTop ? middle : nearest;
  }

  /** @param {Branch} branch */
  #cellsOf(branch) {
    if (branch.rows.length === 1) return branch.rows[0];
    const cells = this.#joined.get(branch) ?? joinRows(branch.rows, branch.rows[0].kinds.length);
    this.#joined.set(branch, cells);
    return cells;
  }

  /** @param {Row} row */
  #reveal(row) {
    [this.#revealDue, this.#revealed] = [false, row.key];
    this.#filter();
    for (const branch of pathTo(this.#tree, row)) setUnfolded(true, this.#run, branch.id);
    this.#layOut();
    this.#scrollTo(this.#selectedLine(), true);
  }

  #draw() {
    const { state } = this.#store;
    const { run, scope, grid, row, zoom, column } = selectionOf(state);
    const height = this.#scroller.clientHeight;
    if (this.#revealDue && row && height && !state.grid.standIn) this.#reveal(row);
    const empty = grid ? "No tensor matches the filter." : "There is no readable history of this attempt.";
    const ready = run && scope && grid && zoom && this.#lines.length > 0;
    fill(this.#notice, !ready && placeholder(state.run.value ? state.grid : state.run, empty));
    this.element.classList.toggle("ready", Boolean(ready));
    this.element.classList.toggle("stand-in", Boolean(state.grid.standIn));
    if (!ready || !height) return;

    const { scrollTop } = this.#scroller;
    const start = Math.floor(scrollTop / LINE_HEIGHT);
    const lines = this.#lines.slice(start, start + Math.ceil(height / LINE_HEIGHT) + 1);
    const [offset, selected] = [start * LINE_HEIGHT - scrollTop, this.#selectedLine() - start];
    this.#viewport.style.height = `${Math.min(height, this.#extent.offsetHeight)}px`;
    this.#labels.style.translate = `0 ${offset}px`;
    /** @param {Branch} branch */
    const activate = (branch) =>
      branch.children.length ? this.#toggle(branch) : this.#actions.choose({ tensor: branch.id });
    const labels = lines.map((line, index) => {
      const namesPhase = (line.opensPhase || index === 0) && this.#tree.length > 1;
      return labelOf(line, { namesPhase, selected: index === selected }, activate);
    });
    fill(this.#labels, ...labels);
    fill(this.#axis.parents, parentsOf(lines.at(0)));

    const width = this.#scroller.clientWidth - this.#labels.offsetWidth;
    this.#columns = new Columns(zoom, width);
    this.#axis.draw(this.#columns);
    const origins = incidentsIn(run, scope).map(({ key, origin }) => ({
      line: this.#selectedLine(key) - start,
      origin,
    }));
    const cells = lines.map(({ type, branch }) => (type === "heading" ? null : this.#cellsOf(branch)));
    paint(this.#canvas, { grid, columns: this.#columns, width, height, offset, cells, selected, column, origins });
  }

  /** @param {MouseEvent} event */
  #cellUnder({ offsetX, offsetY }) {
    const line = this.#lines[Math.floor((offsetY + this.#scroller.scrollTop) / LINE_HEIGHT)];
    const bin = this.#columns?.binAt(offsetX);
    if (!line || line.type === "heading" || !bin) return null;
    const { column } = joinColumns(this.#cellsOf(line.branch), ...bin);
    return { row: worstRow(line.branch.rows, column), column };
  }
}
