/** Above the heat map: its legend, the whole run in one line with the part in view framed, and the steps of the columns. */

import { fill, freshContext, h } from "../dom.js";
import { magnitude, whole } from "../model/format.js";
import { joinRows } from "../model/grid.js";
import { KINDS } from "../model/kinds.js";
import { labelledColumns } from "../model/scale.js";
import { selectionOf } from "../model/selection.js";
import { columnText } from "../model/when.js";
import { clamp, within } from "../model/zoom.js";
import { Columns, GREY_RANGE, paintLine } from "./heat-map-paint.js";
import { Brush, mark } from "./marks.js";

/** @import { Actions } from "../actions.js" */
/** @import { Store } from "../store.js" */
/** @import { Cells, Grid } from "../types.js" */

const OVERVIEW_HEIGHT = 14;
const CHARACTER_WIDTH = 7;

export class Axis {
  #store;
  #overview = h("canvas", { class: "overview", title: "The whole run. Click or drag to move the view." });
  parents = h("span", { class: "parents keep-end" });
  #ticks = h("div", { class: "ticks" });
  /** @type {WeakMap<Grid, Cells>} */
  #joined = new WeakMap();
  /** @type {Columns | null} */
  #all = null;
  element = h("div", { class: "axis", "aria-hidden": true }, legend(), this.#overview, this.parents, this.#ticks);

  /**
   * @param {Store} store
   * @param {Actions} actions
   */
  constructor(store, actions) {
    this.#store = store;
    /** @param {PointerEvent} event */
    const pan = (event) => {
      const { zoom } = selectionOf(store.state);
      if (!event.buttons || !zoom || !this.#all) return;
      this.#overview.setPointerCapture(event.pointerId);
      const centre = (event.offsetX - this.#all.leftOf(0)) / this.#all.pitch;
      actions.setZoom(within(centre - zoom.count / 2, zoom.count, this.#all.zoom.count));
    };
    this.#overview.addEventListener("pointerdown", pan);
    this.#overview.addEventListener("pointermove", pan);
  }

  /** @param {Columns} columns */
  draw(columns) {
    const { grid, column } = selectionOf(this.#store.state);
    if (!grid) return;
    this.#drawOverview(grid, columns);
    this.#drawTicks(grid, columns, column);
  }

  /**
   * @param {Grid} grid
   * @param {Columns} columns
   */
  #drawOverview(grid, { zoom, width }) {
    const all = new Columns({ start: 0, count: grid.first.length }, width);
    this.#all = all;
    const cells = this.#joined.get(grid) ?? joinRows(grid.rows, grid.first.length);
    this.#joined.set(grid, cells);
    const brush = new Brush(freshContext(this.#overview, width, OVERVIEW_HEIGHT));
    paintLine(brush, grid, all, { ...cells, inner: false }, 4, OVERVIEW_HEIGHT - 8);
    const [left, right] = [all.leftOf(zoom.start), all.leftOf(zoom.start + zoom.count)];
    Object.assign(brush.context, { strokeStyle: brush.colour("ink"), lineWidth: 1 });
    brush.context.strokeRect(left - 1.5, 0.5, right - left + 2, OVERVIEW_HEIGHT - 1);
  }

  /**
   * @param {Grid} grid
   * @param {Columns} columns
   * @param {number} selected
   */
  #drawTicks(grid, columns, selected) {
    const { zoom, pitch, width } = columns;
    const widest = whole(grid.first[zoom.start + zoom.count - 1]).length * CHARACTER_WIDTH;
    const own = columnText(grid, [grid.first[selected], grid.last[selected]]);
    /**
     * @param {number} column
     * @param {string} text
     */
    const centreOf = (column, text) => {
      const half = (text.length * CHARACTER_WIDTH) / 2;
      return clamp(columns.leftOf(column) + pitch / 2, half, width - 4 - half);
    };
    const shown = columns.binOf(selected) !== null;
    const clearance = (widest + own.length * CHARACTER_WIDTH) / 2 + 8;
    const ticks = labelledColumns(grid.first, zoom, (widest + 26) / pitch)
      .map((column) => ({ text: whole(grid.first[column]), x: centreOf(column, whole(grid.first[column])) }))
      .filter(({ x }) => !shown || Math.abs(x - centreOf(selected, own)) > clearance)
      .map(({ text, x }) => h("span", { style: `left: ${x}px` }, text));
    fill(this.#ticks, ...ticks, shown && h("b", { style: `left: ${centreOf(selected, own)}px` }, own));
  }
}

function legend() {
  const [low, high] = GREY_RANGE.map(magnitude);
  return h(
    "span",
    { class: "legend" },
    ...KINDS.map(({ name, label }) => h("span", {}, mark(name), label)),
    h(
      "span",
      { title: "A pale cell is harmless: a mask, for example, or an overflow that a loss scaler handled" },
      h("i", { class: "pale" }),
      "harmless",
    ),
    h("span", { title: "The magnitude of finite values" }, low, h("i", { class: "ramp" }), high),
  );
}
