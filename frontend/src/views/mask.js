/** Where in the selected tensor the bad elements lie. */

import { button, dropdown, fill, freshContext, h, onResize } from "../dom.js";
import { whereRead } from "../model/coverage.js";
import { harmlessKindsAt, inspectedDevice, kindsAt } from "../model/devices.js";
import { describeCounts, whole } from "../model/format.js";
import { describeKinds, withHarmless } from "../model/kinds.js";
import { badSlices, cutSlice, firstBadSlice, indexText, nextBadSlice, turned } from "../model/mask.js";
import { bornAt, selectionOf } from "../model/selection.js";
import { columnPhrase } from "../model/when.js";
import { clamp } from "../model/zoom.js";
import { Brush, placeholder } from "./marks.js";

/** @import { Slice } from "../model/mask.js" */
/** @import { Store } from "../store.js" */
/** @import { Mask, Measurement, State } from "../types.js" */
/** @typedef {{measurement: Measurement, subject: string, identity: string, harmless: number}} Sight */

const GREATEST_CELL = 16;
const LEAST_BAD_CELL = 2; // Pixels, so that one bad element among thousands still shows.

/** @param {Store} store */
export function maskView(store) {
  const [subject, body] = [h("span", { class: "caption" }), h("div", { class: "panel-body" })];
  const canvas = h("canvas", { role: "img" });
  const picture = h("div", { class: "picture" }, canvas);
  /** @type {{identity: string, slice: Slice} | null} It outlives a reload, which brings the same mask anew. */
  let viewed = null;
  let repaint = () => {};

  function draw() {
    const sight = sightOf(store.state);
    fill(subject, "subject" in sight && sight.subject);
    if (!("subject" in sight)) return fill(body, sight);
    const { measurement, identity, harmless } = sight;
    const { mask, counts, shape, first_index } = measurement;
    const size = shape.reduce((a, b) => a * b, 1);
    const whollyBad = counts.nan + counts["+inf"] + counts["-inf"] >= size;
    const uniform = whollyBad && Object.values(counts).filter(Boolean).length === 1;
    const first = whollyBad ? "" : `, first at [${first_index?.join(", ")}]`;
    const summary = `${describeCounts(counts, harmless)} of ${whole(size)} in shape [${shape.join(", ")}]${first}`;
    const caption = h(
      "p",
      { class: "caption" },
      shape.length ? summary : `The scalar is ${describeCounts(counts, harmless).slice(2)}.`,
    );
    if (!shape.length) return fill(body, caption);
    if (uniform || !mask) {
      const why = uniform ? "No element is finite." : "No mask was saved here.";
      return fill(body, caption, h("p", { class: "placeholder" }, why));
    }

    if (viewed?.identity !== identity) viewed = { identity, slice: firstBadSlice(mask) };
    const { slice } = viewed;
    /** @param {Slice} next */
    const view = (next) => {
      viewed = { identity, slice: next };
      draw();
    };
    const pooled = mask.pool.some((pool) => pool > 1) && `Each cell stands for ${mask.pool.join(" × ")} elements.`;
    const controls = shape.length > 1 && h("div", { class: "axes" }, ...axisControls(mask, shape, slice, view));
    fill(
      body,
      caption,
      h("div", { class: "mask-body" }, picture, controls),
      pooled && h("p", { class: "caption" }, pooled),
    );
    const marked = { ...mask, cells: mask.cells.map((kinds) => withHarmless(kinds, harmless)) };
    repaint = () => paintSlice(canvas, picture, marked, shape, slice);
    repaint();
  }

  store.watch((state) => [state.choice, state.run.value, state.grid, state.devices, state.findings, state.dark], draw);
  onResize(picture, () => repaint());
  return h("div", { class: "panel mask" }, h("header", {}, h("h2", {}, "Mask"), subject), body);
}

/**
 * The exact look at the selected cell, or else words on why there is none.
 * @param {State} state
 * @returns {Sight | HTMLElement}
 */
function sightOf(state) {
  const { run, scope, tensor, steps, grid, row, column } = selectionOf(state);
  if (!run || !scope || !steps) return placeholder(state.grid, "");
  const device = inspectedDevice(state.devices.value ?? [], scope.device, steps);
  const name = device?.device ?? scope.device;
  /** @param {number} step */
  const identify = (step) => JSON.stringify([run.run, scope.attempt, scope.split, tensor, name, step]);

  const findings = state.findings.value?.get(name) ?? [];
  const finding = findings.find(({ step }) => steps[0] <= step && step <= steps[1]);
  const born = bornAt(selectionOf(state), name);
  if (born?.measurement && (born.measurement.mask || !finding)) {
    const { op, dtype, step } = born.origin;
    const subject = born.of_op && op ? `${dtype} result of ${op}, from the replay` : `${dtype} on ${name}`;
    const harmless = born.spared | (device && !born.of_op ? harmlessKindsAt(device, step) : 0);
    return { measurement: born.measurement, subject, identity: `origin ${identify(step)}`, harmless };
  }
  if (finding) {
    const subject = `on ${name}${steps[0] === steps[1] ? "" : ` at step ${whole(finding.step)}`}`;
    const harmless = device ? harmlessKindsAt(device, finding.step) : 0;
    return { measurement: finding, subject, identity: identify(finding.step), harmless };
  }
  if (!device) return placeholder(state.grid.loading ? state.grid : state.devices, "");
  const kinds = kindsAt(device, steps);
  if (!kinds) {
    const what = kinds === null ? "Not recorded" : "Every element is finite";
    const read = kinds === 0 && grid && row && whereRead(grid, row, column);
    return h(
      "p",
      { class: "placeholder" },
      `${what}${read || ` ${grid?.calls ? "in" : "at"} ${columnPhrase(grid, steps)}`} on ${name}.`,
    );
  }
  const nearest = findings.findLast(({ step }) => step < steps[0]) ?? findings.at(0);
  const hint = nearest ? ` They were counted at step ${whole(nearest.step)}.` : "";
  return placeholder(state.findings, `${describeKinds(kinds)}, but the elements were not counted here.${hint}`);
}

/**
 * @param {Mask} mask
 * @param {number[]} shape
 * @param {Slice} slice
 * @param {(slice: Slice) => void} view
 */
function axisControls(mask, shape, slice, view) {
  /** @type {[string, string][]} */
  const axes = shape.map((_, axis) => [String(axis), `axis ${axis}`]);
  /**
   * @param {"down" | "across"} direction
   * @param {string} arrow
   */
  const chooser = (direction, arrow) =>
    h(
      "label",
      {},
      arrow,
      dropdown(`Axis ${direction}`, axes, String(slice[direction]), (axis) =>
        view(turned(slice, direction, Number(axis))),
      ),
    );
  const steppers = shape.map((length, axis) => {
    if (axis === slice.down || axis === slice.across || length === 1) return null;
    /** @param {number} by */
    const step = (by) =>
      view({ ...slice, at: slice.at.with(axis, clamp(slice.at[axis] + by, 0, mask.shape[axis] - 1)) });
    return h(
      "span",
      { class: "stepper" },
      `axis ${axis}`,
      button("‹", () => step(-1), { "aria-label": `Previous on axis ${axis}` }),
      h("output", { "aria-label": `Index on axis ${axis}` }, indexText(slice.at[axis], mask.pool[axis], length)),
      button("›", () => step(1), { "aria-label": `Next on axis ${axis}` }),
    );
  });
  const stepped = steppers.some(Boolean);
  const next =
    stepped &&
    button(`Next bad slice (${whole(badSlices(mask, slice).length)})`, () => view(nextBadSlice(mask, slice)), {
      "data-focus": "next",
    });
  return [h("span", { class: "directions" }, chooser("down", "↓"), chooser("across", "→")), ...steppers, next];
}

/**
 * @param {HTMLCanvasElement} canvas
 * @param {HTMLElement} room
 * @param {Mask} mask
 * @param {number[]} shape
 * @param {Slice} slice
 */
function paintSlice(canvas, room, mask, shape, slice) {
  const { height, width, cells } = cutSlice(mask, slice);
  const fitting = [room.clientWidth / width, room.clientHeight / height].map((size) => Math.min(size, GREATEST_CELL));
  // Square cells, unless that would leave them too small to see.
  const [cellWidth, cellHeight] =
    Math.min(...fitting) >= 4 ? fitting.map(() => Math.floor(Math.min(...fitting))) : fitting;
  const [right, bottom] = [width * cellWidth, height * cellHeight];
  const brush = new Brush(freshContext(canvas, right, bottom));
  const gap = Math.min(cellWidth, cellHeight) >= 4 ? 1 : 0;
  if (!gap) brush.finite(0.15, [0, 0, right, bottom]);
  cells.forEach((kinds, index) => {
    const [x, y] = [(index % width) * cellWidth, Math.floor(index / width) * cellHeight];
    const [across, down] = [cellWidth, cellHeight].map((size) => Math.max(size - gap, LEAST_BAD_CELL));
    if (kinds) brush.bad(kinds, [Math.min(x, right - across), Math.min(y, bottom - down), across, down]);
    else if (gap) brush.finite(0.15, [x, y, across, down]);
  });

  /** @param {(axis: number) => number | null} cellOn */
  const subscript = (cellOn) => {
    const parts = shape.map((length, axis) => {
      const cell = axis === slice.down || axis === slice.across ? cellOn(axis) : slice.at[axis];
      return cell === null ? ":" : indexText(cell, mask.pool[axis], length);
    });
    return `[${parts.join(", ")}]`;
  };
  canvas.ariaLabel = `Slice ${subscript(() => null)}: ${cells.filter(Boolean).length} of ${cells.length} cells are not finite`;
  canvas.onpointermove = ({ offsetX, offsetY }) => {
    const [x, y] = [Math.floor(offsetX / cellWidth), Math.floor(offsetY / cellHeight)];
    const kinds = cells[y * width + x];
    canvas.title = `${subscript((axis) => (axis === slice.down ? y : x))}: ${kinds ? describeKinds(kinds) : "finite"}`;
  };
}
