/** Draws the heat map's cells. */

import { freshContext } from "../dom.js";
import { coverageOf } from "../model/coverage.js";
import { columnAt, joinColumns, magnitudeOf } from "../model/grid.js";
import { isHarmful } from "../model/kinds.js";
import { binEdges, clamp } from "../model/zoom.js";
import { Brush } from "./marks.js";

/** @import { Zoom } from "../model/zoom.js" */
/** @import { Cells, Grid, Origin } from "../types.js" */

export const LINE_HEIGHT = 16;
/** The magnitudes of the lightest and of the darkest grey. */
export const GREY_RANGE = [1e-3, 1e5];

const MARGIN = 6; // For the origin's ring.
const LEAST_CELL_WIDTH = 3;
const GREATEST_CELL_WIDTH = 48;
const LEAST_WIDTH_WITH_GAP = 6;
const PARTIAL_INSET = 0.27; // A cell that was read in part is drawn as a band.

/** Where the columns in view lie, in CSS pixels. Where they are too many, neighbours share a bin. */
export class Columns {
  /**
   * @param {Zoom} zoom
   * @param {number} width
   */
  constructor(zoom, width) {
    const room = width - 2 * MARGIN;
    this.zoom = zoom;
    this.width = width;
    this.pitch = Math.min(room / zoom.count, GREATEST_CELL_WIDTH);
    this.edges = binEdges(zoom, room / LEAST_CELL_WIDTH);
  }

  /** @param {number} column */
  leftOf(column) {
    return MARGIN + Math.round((column - this.zoom.start) * this.pitch);
  }

  /**
   * @param {number} x
   * @returns {[start: number, stop: number] | null}
   */
  binAt(x) {
    return this.binOf(Math.floor(this.zoom.start + (x - MARGIN) / this.pitch));
  }

  /**
   * @param {number} column
   * @returns {[start: number, stop: number] | null}
   */
  binOf(column) {
    const next = this.edges.findIndex((edge) => edge > column);
    return next > 0 ? [this.edges[next - 1], this.edges[next]] : null;
  }

  /**
   * @param {[number, number]} bin
   * @returns {[left: number, width: number]}
   */
  spanOf([start, stop]) {
    const left = this.leftOf(start);
    return [left, this.leftOf(stop) - left - (this.pitch >= LEAST_WIDTH_WITH_GAP ? 1 : 0)];
  }
}

/**
 * @param {Brush} brush
 * @param {Grid} grid
 * @param {Columns} columns
 * @param {Cells} cells
 * @param {number} top
 * @param {number} height
 */
export function paintLine(brush, grid, columns, cells, top, height) {
  const [low, high] = GREY_RANGE.map(Math.log10);
  for (let bin = 1; bin < columns.edges.length; bin++) {
    const [start, stop] = [columns.edges[bin - 1], columns.edges[bin]];
    const { code, kinds } = joinColumns(cells, start, stop);
    const [left, width] = columns.spanOf([start, stop]);
    const value = magnitudeOf(grid, code);
    const coverage = isHarmful(kinds) ? "whole" : coverageOf(grid, cells, start, stop);
    const inset = coverage === "partial" ? Math.round(height * PARTIAL_INSET) : 0;
    /** @type {[number, number, number, number]} */
    const box = [left, top + inset, width, height - 2 * inset];
    if (coverage === "missed") brush.missed(box);
    else if (kinds) brush.bad(kinds, box);
    else if (value === null) brush.unrecorded(box);
    else brush.finite(clamp((Math.log10(value) - low) / (high - low), 0, 1) ** 1.6, box);
  }
}

/**
 * @param {HTMLCanvasElement} canvas
 * @param {object} scene
 * @param {Grid} scene.grid
 * @param {Columns} scene.columns
 * @param {number} scene.width
 * @param {number} scene.height
 * @param {number} scene.offset Where the first line begins: at or above the top.
 * @param {(Cells | null)[]} scene.cells For each line in view.
 * @param {number} scene.selected The line.
 * @param {number} scene.column
 * @param {{line: number, origin: Origin}[]} scene.origins
 */
export function paint(canvas, { grid, columns, width, height, offset, cells, selected, column, origins }) {
  const context = freshContext(canvas, width, height);
  const brush = new Brush(context);
  cells.forEach((own, line) => {
    if (own) paintLine(brush, grid, columns, own, offset + line * LINE_HEIGHT, LINE_HEIGHT - 1);
  });

  /**
   * Outlines a cell in ink, on a halo that keeps it apart from any colour.
   * @param {number} line
   * @param {number} at
   * @param {number} outset
   * @param {number} radius
   */
  function outline(line, at, outset, radius) {
    const bin = columns.binOf(at);
    if (!bin || !cells[line]) return null;
    const [left, cellWidth] = columns.spanOf(bin);
    const [top, across] = [offset + line * LINE_HEIGHT, Math.max(cellWidth, 9) + 2 * outset];
    context.beginPath();
    context.roundRect(left + (cellWidth - across) / 2, top - outset, across, LINE_HEIGHT - 1 + 2 * outset, radius);
    for (const [colour, lineWidth] of /** @type {const} */ ([
      ["paper", 4],
      ["ink", 2],
    ])) {
      Object.assign(context, { strokeStyle: brush.colour(colour), lineWidth }).stroke();
    }
    return { left: left + (cellWidth - across) / 2, right: left + (cellWidth + across) / 2, top };
  }

  const ringed = origins.filter(({ origin }) => grid.last[columnAt(grid, origin.step)] >= origin.step);
  for (const [index, { line, origin }] of ringed.entries()) {
    const ring = outline(line, columnAt(grid, origin.step), 4, 12);
    if (ring && index < 5) tag(brush, ring.right + 50 < width ? ring.right : ring.left - 50, ring.top);
  }
  if (!ringed.some(({ line, origin }) => line === selected && columnAt(grid, origin.step) === column)) {
    outline(selected, column, 1, 1);
  }
}

/**
 * @param {Brush} brush
 * @param {number} left
 * @param {number} top
 */
function tag(brush, left, top) {
  const { context } = brush;
  context.beginPath();
  context.roundRect(left + 4, top, 42, LINE_HEIGHT - 1, 3);
  context.fillStyle = brush.colour("ink");
  context.fill();
  Object.assign(context, {
    fillStyle: brush.colour("paper"),
    font: `500 11px ${brush.colour("font")}`,
    textAlign: "center",
  });
  context.fillText("origin", left + 25, top + 11);
}
