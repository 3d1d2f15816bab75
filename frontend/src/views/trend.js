/** The selected tensor's magnitude over the steps in view, on a log scale, with the other run's beside it. */

import { fill, h, onResize, svg } from "../dom.js";
import { magnitude, stepPhrase, whole } from "../model/format.js";
import { columnAt, magnitudeOf } from "../model/grid.js";
import { HARMLESS, isHarmful, leadingKind } from "../model/kinds.js";
import { decadesOf, roundTicks } from "../model/scale.js";
import { counterpartLabel, selectionOf } from "../model/selection.js";
import { CLASSES, placeholder, SHAPES } from "./marks.js";

/** @import { Actions } from "../actions.js" */
/** @import { Store } from "../store.js" */
/** @import { Grid, Row, State } from "../types.js" */
/** @typedef {{step: number, value: number | null, kinds: number, missed: boolean}} Point */

const [LEFT, RIGHT, TOP, BOTTOM] = [38, 10, 16, 16];
const MARK_SPACING = 9;
const DOT_SPACING = 6;
const ZERO_GAP = 16; // A logarithm has no place for 0, so it gets a line of its own below the scale.
const REACH = 3; // Beyond the first and the last step, for a dot there.

/**
 * @param {Store} store
 * @param {Actions} actions
 */
export function trendView(store, actions) {
  const [caption, body] = [h("span", { class: "caption" }), h("div", { class: "panel-body" })];

  function draw() {
    const { state } = store;
    const { grid, row, zoom, steps } = selectionOf(state);
    if (!grid || !row || !zoom || !steps || state.grid.standIn) {
      fill(caption);
      return fill(body, placeholder(state.grid, ""));
    }
    if (grid.calls) {
      fill(caption);
      return fill(body, h("p", { class: "placeholder" }, "All calls share one cell, so there is no line to draw."));
    }
    const range = [grid.first[zoom.start], grid.last[zoom.start + zoom.count - 1]];
    const [ours, theirs] = [pointsOf(grid, row, range), otherPoints(state, row, range)];
    const kind = row.magnitude === "rms" ? "RMS of the finite values" : "largest finite value";
    const other =
      theirs.length > 0 && h("span", { class: "other", title: state.choice.other }, counterpartLabel(state));
    fill(caption, other ? h("span", { class: "ours" }, "selected") : kind, other);

    const [width, height] = [body.clientWidth, body.clientHeight];
    const values = [...ours, ...theirs].flatMap(({ value }) => value ?? []);
    const [low, high] = decadesOf(values, row.limit);
    const span = Math.max(range[1] - range[0], 1);
    /** @param {number} step */
    const x = (step) => LEFT + ((step - range[0]) / span) * (width - LEFT - RIGHT);
    const [hasZero, hasScale] = [values.includes(0), values.some(Boolean)];
    const tall = height - TOP - BOTTOM - (hasZero ? ZERO_GAP : 0);
    /** @param {number} log */
    const y = (log) => (log === -Infinity ? height - BOTTOM - 2 : TOP + ((high - log) / (high - low)) * tall);
    const levels = [...(hasScale ? roundTicks(low, high, tall / 22) : []), ...(hasZero ? [-Infinity] : [])];
    const limit = Math.log10(row.limit ?? Infinity);
    const plot = Math.max(width - LEFT - RIGHT + 2 * REACH, 1);
    const cursor = x((steps[0] + steps[1]) / 2);
    /** @param {MouseEvent} event */
    const onclick = ({ offsetX }) => {
      const step = Math.round(range[0] + ((offsetX - LEFT) / (width - LEFT - RIGHT)) * span);
      actions.choose({ step: grid.first[columnAt(grid, Math.max(step, range[0]))] });
    };
    const chart = svg(
      "svg",
      { width, height, role: "img", "aria-label": describe(kind, ours, range), onclick },
      ...levels.flatMap((log) => [
        svg("path", { class: log === -Infinity ? "rule zero" : "rule", d: `M${LEFT} ${y(log)}H${width - RIGHT}` }),
        svg(
          "text",
          { x: LEFT - 5, y: y(log) + 3, "text-anchor": "end" },
          Math.abs(log) < 3 || log === -Infinity ? magnitude(10 ** log) : `1e${log}`,
        ),
      ]),
      ...roundTicks(range[0], range[1], width / 75).map((step) =>
        svg("text", { x: x(step), y: height - 3, "text-anchor": x(step) > width - 30 ? "end" : "middle" }, whole(step)),
      ),
      limit <= high && svg("path", { class: "limit", d: `M${LEFT} ${y(limit)}H${width - RIGHT}` }),
      limit <= high && svg("text", { x: LEFT + 4, y: y(limit) - 3 }, `${row.dtype} limit`),
      cursor >= LEFT && svg("path", { class: "cursor", d: `M${cursor} ${TOP - 3}V${height - BOTTOM}` }),
      // The line to a reading that lies out of view ends at the chart's edge.
      svg(
        "svg",
        { x: LEFT - REACH, width: plot, height, viewBox: `${LEFT - REACH} 0 ${plot} ${height}` },
        svg("path", { class: "series other", d: outline(theirs, x, y) }),
        svg("path", { class: "series ours", d: outline(ours, x, y) }),
        row.inner &&
          ours.length * DOT_SPACING < plot &&
          svg("path", { class: "series ours readings", d: readings(ours, x, y) }),
      ),
      ...rail(
        ours.filter(({ step }) => step >= range[0] && step <= range[1]),
        x,
      ),
    );
    fill(body, width > LEFT + RIGHT && height > TOP + BOTTOM && chart);
  }

  store.watch((state) => [state.choice, state.grid, state.run.value, state.otherGrid.value], draw);
  onResize(body, draw);
  return h("div", { class: "panel trend" }, h("header", {}, h("h2", {}, "Magnitude"), caption), body);
}

/**
 * Those in the range and, for a row that is read only in some steps, the nearest on each side of it.
 * @param {Grid} grid
 * @param {Row} row
 * @param {number[]} range Of steps.
 * @returns {Point[]}
 */
function pointsOf(grid, row, [from, to]) {
  const points = grid.first
    .map((first, column) => ({
      step: (first + grid.last[column]) / 2,
      value: magnitudeOf(grid, row.codes[column]),
      kinds: row.kinds[column],
      missed: grid.missed.has(column),
    }))
    .filter(({ value, kinds, missed }) => value !== null || kinds || missed);
  const [start, stop] = [
    points.findLastIndex(({ step }) => step < from) + 1,
    points.findLastIndex(({ step }) => step <= to) + 1,
  ];
  if (!row.inner) return points.slice(start, stop);
  return points.slice(
    Math.max(start - Number(points[start]?.step !== from), 0),
    stop + Number(points[stop - 1]?.step !== to),
  );
}

/**
 * @param {State} state
 * @param {Row} row
 * @param {number[]} range
 */
function otherPoints(state, { key }, range) {
  const grid = state.otherGrid.value;
  const theirKey = new Map(state.parting.value?.renamed).get(key) ?? key;
  const row = grid?.rows.find((candidate) => candidate.key === theirKey);
  return grid && row && selectionOf(state).scope?.split === "train" ? pointsOf(grid, row, range) : [];
}

/**
 * A line that breaks at each harmful or missed step. A point on its own is drawn as a dot.
 * @param {Point[]} points
 * @param {(step: number) => number} x
 * @param {(log: number) => number} y
 */
function outline(points, x, y) {
  /** @param {Point | undefined} point */
  const isDrawn = (point) => point && point.value !== null && !isHarmful(point.kinds);
  const parts = points.map((point, index) => {
    if (!isDrawn(point)) return "";
    const at = `${x(point.step).toFixed(1)} ${y(Math.log10(point.value ?? 0)).toFixed(1)}`;
    return isDrawn(points[index - 1]) ? `L${at}` : `M${at}h0`;
  });
  return parts.join("");
}

/**
 * A dot for each reading, since the line between two says nothing of the steps that it crosses.
 * @param {Point[]} points
 * @param {(step: number) => number} x
 * @param {(log: number) => number} y
 */
function readings(points, x, y) {
  return points.map((point) => outline([point], x, y)).join("");
}

/**
 * The bad steps, as marks above the chart.
 * @param {Point[]} points
 * @param {(step: number) => number} x
 */
function rail(points, x) {
  let [taken, takenByHarm] = [-Infinity, -Infinity];
  return points.map(({ step, kinds }) => {
    const kind = leadingKind(kinds);
    if (!kind || x(step) - (isHarmful(kinds) ? takenByHarm : taken) < MARK_SPACING) return null;
    taken = x(step);
    if (isHarmful(kinds)) takenByHarm = taken;
    const classes = `mark ${CLASSES[kind]}${kinds & HARMLESS ? " harmless" : ""}`;
    return svg("path", { class: classes, d: SHAPES[kind], transform: `translate(${taken - 4} 2) scale(0.8)` });
  });
}

/**
 * @param {string} kind
 * @param {Point[]} points
 * @param {number[]} range
 */
function describe(kind, points, range) {
  const values = points.flatMap(({ value, kinds }) => (value === null || isHarmful(kinds) ? [] : [value]));
  const [first, last] = [values.at(0), values.at(-1)];
  const course = first === undefined || last === undefined ? "none" : `from ${magnitude(first)} to ${magnitude(last)}`;
  return `${kind} over ${stepPhrase(range)}: ${course}`;
}
