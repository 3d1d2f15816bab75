/** Steps × tensors in execution order: which lines are shown, and what the pointer and the keys do to them. */

import { fill, h, onResize } from "../dom.js";
import { counted, matcher, whole } from "../model/format.js";
import { joinColumns, joinRows, worstRow } from "../model/grid.js";
import { incidentsIn, selectionOf } from "../model/selection.js";
import { buildTree, pathTo, visibleLines } from "../model/tree.js";
import { clamp, within } from "../model/zoom.js";
import { cellText } from "./details.js";
import { Axis, coverageLegend } from "./heat-map-axis.js";
import { Columns, LINE_HEIGHT, paint } from "./heat-map-paint.js";
import { toolbarView } from "./heat-map-toolbar.js";
import { mark, placeholder } from "./marks.js";

/** @import { Actions } from "../actions.js" */
/** @import { Branch, Line } from "../model/tree.js" */
/** @import { Store } from "../store.js" */
/** @import { Cells } from "../types.js" */
/** @typedef {{pattern: string, phase: string, affected: boolean}} Filter */

const ROWS_SHOWN_UNFOLDED = 40;
const BRANCHES_SHOWN_IN_PHASE = 6;
const DRAG_PIXELS = 4;

export class HeatMap {
  #store;
  #actions;
  #axis;
  #toolbar;
  /** @type {Filter} */
  #filter = { pattern: "", phase: "", affected: false };
  /** @type {Map<string, boolean>} Whether a branch is open, where that is not by default. */
  #opened = new Map();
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
    this.#toolbar = toolbarView(store, actions, (change) => {
      this.#filter = { ...this.#filter, ...change };
      this.#rebuild();
    });
    const body = h("div", { class: "map-body" }, this.#scroller, this.#notice);
    this.element = h("div", { class: "heat-map" }, this.#axis.element, body, coverageLegend(store));
    this.toolbar = this.#toolbar.element;
    this.#scroller.ariaLabel = "Heat map of steps and tensors. The arrow keys move; the next tab has it as a table.";
    this.#scroller.addEventListener("scroll", () => this.#draw());
    onResize(this.#scroller, () => this.#draw());
    this.#followPointer();

    store.watch(
      (state) => [state.run.value?.run],
      () => this.#opened.clear(),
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

  /** @param {Element} element */
  contains(element) {
    return this.#scroller.contains(element);
  }

  focusFilter() {
    this.#actions.show({ tab: undefined });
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

  toggleSelected() {
    const line = this.#lines[this.#selectedLine()];
    if (!line) return;
    this.#toggle(line.type === "folded" ? line.branch : line.path[line.path.length - 1]);
    this.#scrollTo(this.#selectedLine(), false);
  }

  /** @param {Branch} branch */
  #toggle(branch) {
    this.#opened.set(branch.id, !this.#isOpen(branch));
    this.#layOut();
    this.#draw();
  }

  /** @param {Branch} branch */
  #isOpen(branch) {
    const few = this.#tree.reduce((sum, phase) => sum + phase.rows.length, 0) <= ROWS_SHOWN_UNFOLDED;
    const most = this.#tree.length === 1 ? Infinity : BRANCHES_SHOWN_IN_PHASE * (branch.id === "forward" ? 3 : 1);
    return this.#opened.get(branch.id) ?? (few || (this.#tree.includes(branch) && branch.children.length <= most));
  }

  #rebuild() {
    const { pattern, phase, affected } = this.#filter;
    const matches = matcher(pattern);
    const rows = (this.#store.state.grid.value?.rows ?? []).filter(
      (row) => matches(row.name) && (!phase || row.phase === phase) && (!affected || row.kinds.some(Boolean)),
    );
    this.#tree = buildTree(rows);
    this.#layOut();
    this.#draw();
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

  #draw() {
    const { state } = this.#store;
    const { run, scope, grid, row, zoom, column } = selectionOf(state);
    const height = this.#scroller.clientHeight;
    const empty = grid ? "No tensor matches the filter." : "There is no readable history of this attempt.";
    const ready = run && scope && grid && zoom && this.#lines.length > 0;
    fill(this.#notice, !ready && placeholder(state.run.value ? state.grid : state.run, empty));
    this.element.classList.toggle("ready", Boolean(ready));
    this.element.classList.toggle("stand-in", Boolean(state.grid.standIn));
    if (!ready || !height) return;

    if (this.#revealDue && row && !state.grid.standIn) {
      this.#revealDue = false;
      for (const branch of pathTo(this.#tree, row)) this.#opened.set(branch.id, true);
      this.#layOut();
      this.#scrollTo(this.#selectedLine(), true);
    }
    const { scrollTop } = this.#scroller;
    const start = Math.floor(scrollTop / LINE_HEIGHT);
    const lines = this.#lines.slice(start, start + Math.ceil(height / LINE_HEIGHT) + 1);
    const [offset, selected] = [start * LINE_HEIGHT - scrollTop, this.#selectedLine() - start];
    this.#viewport.style.height = `${Math.min(height, this.#extent.offsetHeight)}px`;
    this.#labels.style.translate = `0 ${offset}px`;
    fill(this.#labels, ...lines.map((line, index) => this.#label(line, index === 0, index === selected)));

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

  /**
   * @param {Line} line
   * @param {boolean} topmost
   * @param {boolean} selected
   */
  #label({ branch, path, type, opensPhase }, topmost, selected) {
    const phase = path.at(0) ?? branch;
    const named = (opensPhase || topmost) && this.#tree.length > 1;
    const margin = h(
      "span",
      { class: "phase", onclick: () => named && this.#toggle(phase) },
      named && phase.rows.length > 1 && mark(path.length ? "open" : "folded"),
      named && phase.label,
    );
    const onclick = () => (type === "tensor" ? this.#actions.choose({ tensor: branch.id }) : this.#toggle(branch));
    const name = h(
      "span",
      { class: "name", onclick, title: type === "tensor" ? branch.rows[0].name : null },
      type !== "tensor" && path.length > 0 && mark(type === "folded" ? "folded" : "open"),
      path.length > 0 && h("bdi", {}, branch.label),
      type === "folded" &&
        h("small", {}, path.length ? `(${whole(branch.rows.length)})` : counted(branch.rows.length, "tensor")),
    );
    name.style.paddingLeft = `${path.length && (path.length - Number(type !== "tensor")) * 13}px`;
    const classes = ["line", type, opensPhase && "opens-phase", selected && "selected"];
    return h("div", { class: classes.filter(Boolean).join(" ") }, margin, name);
  }

  /** @param {MouseEvent} event */
  #cellUnder({ offsetX, offsetY }) {
    const line = this.#lines[Math.floor((offsetY + this.#scroller.scrollTop) / LINE_HEIGHT)];
    const bin = this.#columns?.binAt(offsetX);
    if (!line || line.type === "heading" || !bin) return null;
    const { column } = joinColumns(this.#cellsOf(line.branch), ...bin);
    return { row: worstRow(line.branch.rows, column), column };
  }

  #followPointer() {
    const canvas = this.#canvas;
    /** @type {{x: number, start: number, moved: boolean} | null} */
    let drag = null;
    /** @param {number} start */
    const panTo = (start) => {
      const { grid, zoom } = selectionOf(this.#store.state);
      if (grid && zoom) this.#actions.setZoom(within(start, zoom.count, grid.first.length));
    };
    canvas.addEventListener("pointerdown", (event) => {
      drag = { x: event.clientX, start: this.#columns?.zoom.start ?? 0, moved: false };
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => {
      const [cell, { grid }] = [this.#cellUnder(event), selectionOf(this.#store.state)];
      canvas.title = cell && grid ? cellText(grid, cell.row, cell.column) : "";
      if (!drag || !event.buttons || !this.#columns) return;
      drag.moved ||= Math.abs(event.clientX - drag.x) > DRAG_PIXELS;
      if (drag.moved) panTo(drag.start - (event.clientX - drag.x) / this.#columns.pitch);
    });
    canvas.addEventListener("pointerup", (event) => {
      const [cell, { grid }] = [this.#cellUnder(event), selectionOf(this.#store.state)];
      if (drag?.moved === false && cell) this.#actions.choose({ tensor: cell.row.key, step: grid?.first[cell.column] });
      drag = null;
    });
    /** @param {WheelEvent} event */
    const onwheel = (event) => {
      const [columns, sideways] = [this.#columns, event.deltaX || (event.shiftKey ? event.deltaY : 0)];
      const zooming = event.ctrlKey || event.metaKey;
      if (!columns || !(zooming || event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY))) return;
      event.preventDefault();
      if (zooming) this.#actions.zoomBy(2 ** clamp(event.deltaY / 200, -0.5, 0.5), columns.binAt(event.offsetX)?.[0]);
      else panTo(columns.zoom.start + Math.sign(sideways) * Math.ceil(Math.abs(sideways) / columns.pitch));
    };
    canvas.addEventListener("wheel", onwheel, { passive: false });
  }
}
