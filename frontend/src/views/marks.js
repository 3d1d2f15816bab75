/** A kind's shape and colour, the same in the DOM and on a canvas. */

import { h, svg } from "../dom.js";
import { BLURRED, HARMLESS, leadingKind } from "../model/kinds.js";

/** @import { KindName, Remote, RunRow, Status } from "../types.js" */

/** Outlines in a box of 10 × 10. */
export const SHAPES = {
  nan: "M1.6 0 5 3.4 8.4 0 10 1.6 6.6 5 10 8.4 8.4 10 5 6.6 1.6 10 0 8.4 3.4 5 0 1.6Z",
  "+inf": "M5 .5 10 9.5H0Z",
  "-inf": "M5 9.5 10 .5H0Z",
  finite: "M0 5.4 1.3 4.1 3.6 6.4 8.7 1.3 10 2.6 3.6 9Z",
  recovered: "M5 0A5 5 0 1 0 5 10 5 5 0 1 0 5 0ZM5 2A3 3 0 1 1 5 8 3 3 0 1 1 5 2Z",
  unknown: "M4 0H6V6.6H4ZM4 8H6V10H4Z",
  unwatched: "M0 4H10V6H0Z",
  folded: "M3 1 8 5 3 9Z",
  open: "M1 3H9L5 8Z",
};
export const CLASSES = { nan: "nan", "+inf": "posinf", "-inf": "neginf" };

const STATUS_MEANINGS = {
  failed: "A NaN or Inf did harm, and the damage lasts",
  recovered: "A NaN or Inf did harm, but later steps were healthy again",
  benign: "There were NaN or Inf values, but none did harm",
  finite: "No NaN or Inf was found in what was watched",
  unknown: "Some records are damaged or missing",
  unwatched: "tb_nanplugin did not watch this run; only its summaries are known",
};
const GREY_LEVELS = 12;
const LEAST_SIZE_FOR_SHAPE = 8;
const HATCH_PITCH = 4;

/**
 * @param {keyof typeof SHAPES} shape
 * @param {string} [extraClass]
 */
export function mark(shape, extraClass = "") {
  const colour = shape in CLASSES ? CLASSES[/** @type {KindName} */ (shape)] : shape;
  const attributes = { class: `mark ${colour} ${extraClass}`, viewBox: "0 0 10 10", "aria-hidden": true };
  return svg("svg", attributes, svg("path", { d: SHAPES[shape] }));
}

/** @param {number} kinds */
export function kindsMark(kinds) {
  return mark(leadingKind(kinds) ?? "finite", kinds & HARMLESS ? "harmless" : "");
}

/**
 * @param {Status} status
 * @param {KindName} [kind]
 */
export function statusMark(status, kind) {
  if (status === "unknown" || status === "unwatched") return mark(kind ?? status);
  return mark(status === "recovered" ? status : (kind ?? "finite"));
}

/** @param {RunRow} row */
export function runMark({ status, origin, unwatched }) {
  const loss = unwatched?.loss_failed ? unwatched.series.find(({ is_loss, lasting }) => is_loss && lasting) : undefined;
  return statusMark(status, origin?.kind ?? loss?.kind ?? undefined);
}

/** @param {Status} status */
export function statusPill(status) {
  return h("span", { class: `status ${status}`, title: STATUS_MEANINGS[status] }, status);
}

/**
 * What a panel shows in place of data that it does not have.
 * @param {Remote<unknown>} remote
 * @param {string} otherwise
 */
export function placeholder(remote, otherwise) {
  if (remote.loading) return h("p", { class: "placeholder loading" }, "Loading…");
  return h("p", { class: "placeholder" }, remote.error ? `Not available: ${remote.error}.` : otherwise);
}

/**
 * @param {CanvasRenderingContext2D} context
 * @param {string} colour
 */
function hatch(context, colour) {
  const tile = h("canvas", { width: HATCH_PITCH, height: HATCH_PITCH });
  const pen = Object.assign(/** @type {CanvasRenderingContext2D} */ (tile.getContext("2d")), { fillStyle: colour });
  for (let x = 0; x < HATCH_PITCH; x++) pen.fillRect(x, HATCH_PITCH - 1 - x, 1, 1);
  return /** @type {CanvasPattern} */ (context.createPattern(tile, "repeat"));
}

/** Draws cells in the colours of the current theme. */
export class Brush {
  #paths = new Map(Object.entries(SHAPES).map(([name, outline]) => [name, new Path2D(outline)]));
  #style = getComputedStyle(document.documentElement);
  /** @type {Map<string, string>} */
  #colours = new Map();
  /** @type {CanvasPattern | undefined} */
  #hatch;

  /** @param {CanvasRenderingContext2D} context */
  constructor(context) {
    this.context = context;
  }

  /** @param {string} name Of a custom property in style.css. */
  colour(name) {
    if (!this.#colours.has(name)) this.#colours.set(name, this.#style.getPropertyValue(`--${name}`));
    return /** @type {string} */ (this.#colours.get(name));
  }

  /**
   * @param {number} level From 0 to 1.
   * @param {[x: number, y: number, width: number, height: number]} box
   */
  finite(level, box) {
    this.#fill("finite-low", 1, box);
    if (level > 0) this.#fill("finite-high", Math.round(level * GREY_LEVELS) / GREY_LEVELS, box);
  }

  /**
   * @param {number} kinds
   * @param {[x: number, y: number, width: number, height: number]} box
   */
  bad(kinds, box) {
    const { context } = this;
    const [x, y, width, height] = box;
    const kind = leadingKind(kinds) ?? "nan";
    const faint = kinds & HARMLESS ? 0.28 : kinds & BLURRED ? 0.6 : 1;
    this.#fill(CLASSES[kind], faint, box);
    const size = Math.min(width, height);
    if (size < LEAST_SIZE_FOR_SHAPE) return;
    const scale = Math.min(size * 0.55, 9) / 10;
    context.save();
    context.translate(x + width / 2 - 5 * scale, y + height / 2 - 5 * scale);
    context.scale(scale, scale);
    context.fillStyle = this.colour(kinds & HARMLESS ? CLASSES[kind] : "on-bad");
    context.fill(/** @type {Path2D} */ (this.#paths.get(kind)));
    context.restore();
  }

  /** @param {[x: number, y: number, width: number, height: number]} box */
  missed(box) {
    this.#hatch ??= hatch(this.context, this.colour("warning"));
    this.context.fillStyle = this.#hatch;
    this.context.fillRect(...box);
  }

  /** @param {[x: number, y: number, width: number, height: number]} box */
  unrecorded([x, y, width, height]) {
    this.#fill("line", 1, [Math.floor(x + width / 2), Math.floor(y + height / 2), 1, 1]);
  }

  /**
   * @param {string} colour
   * @param {number} alpha
   * @param {[x: number, y: number, width: number, height: number]} box
   */
  #fill(colour, alpha, box) {
    this.context.globalAlpha = alpha;
    this.context.fillStyle = this.colour(colour);
    this.context.fillRect(...box);
    this.context.globalAlpha = 1;
  }
}
