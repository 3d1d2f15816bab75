/** Each run's outcome and first bad step against one or two settings. A click on a mark opens its run. */

import { dropdown, fill, h, onResize, svg } from "../dom.js";
import { counted, whole } from "../model/format.js";
import { groupBy } from "../model/names.js";
import { settingAxis, spreadOut, stepAxis } from "../model/plot.js";
import { filtered, rosterOf } from "../model/runs.js";
import { runNameOf } from "../model/selection.js";
import { settingOf, settingText } from "../model/settings.js";
import { hasSteps, momentOf, momentPhrase } from "../model/when.js";
import { mark, runMark, statusMark } from "./marks.js";

/** @import { Actions } from "../actions.js" */
/** @import { Axis, Spot } from "../model/plot.js" */
/** @import { Store } from "../store.js" */
/** @import { RunRow } from "../types.js" */

const [LEFT, RIGHT, TOP, BOTTOM] = [96, 8, 2, 32];
const MARK = 16;
const CHARACTER_WIDTH = 6.5;

/**
 * @param {Store} store
 * @param {Actions} actions
 */
export function sweepPlotView(store, actions) {
  const [header, body] = [h("header"), h("div", { class: "plot" })];
  const element = h("section", { class: "sweep-plot", "aria-label": "Plot of the runs" }, header, body);

  function draw() {
    const { state } = store;
    const [roster, { view }] = [rosterOf(state), state];
    element.hidden = !view.sweep;
    if (element.hidden) return fill(header);
    const { keys } = roster;
    element.classList.toggle("empty", !keys.length);
    if (!keys.length) {
      fill(body);
      return fill(header, "No recorded setting varies, so there is no plot. To record yours, pass hparams={…}.");
    }
    const x = keys.find((key) => key === view.x) ?? keys[0];
    const y = keys.find((key) => key === view.y && key !== x);
    /** @type {[string, string][]} */
    const options = keys.map((key) => [key, key]);
    const others = options.filter(([key]) => key !== x);
    const moment = `first bad ${hasSteps(roster.rows) ? "step" : "call"}`;
    const sizeNote = h("span");
    fill(
      header,
      h(
        "label",
        {},
        "x",
        dropdown("Horizontal axis", options, x, (x) => actions.arrange({ x })),
      ),
      h(
        "label",
        {},
        "y",
        dropdown("Vertical axis", [["", moment], ...others], y ?? "", (y) => actions.arrange({ y })),
      ),
      h("span", { class: "legend" }, ...legendOf(roster.rows), sizeNote),
    );
    const rows = filtered(roster, view).filter(({ unwatched }) => !unwatched);
    const [width, height] = [body.clientWidth - LEFT - RIGHT, body.clientHeight - TOP - BOTTOM];
    if (!rows.length || width <= 0 || height <= 0) return fill(body);

    const { across, up, centres, labelled } = layOut(rows, x, y, width, height);
    const steps = rows.flatMap(({ origin }) => momentOf(origin) ?? []).sort((a, b) => a - b);
    const sized = y !== undefined && !labelled;
    if (y !== undefined) sizeNote.append(sized ? "a larger mark went bad earlier" : `the number is the ${moment}`);
    const points = rows.map((row, index) => {
      const earliness = sized && row.origin ? 1 - steps.indexOf(momentOf(row.origin) ?? 0) / steps.length : 0.4;
      const point = pointOf(row, 7 + 7 * earliness, labelled, describe(row, roster.labelOf(row.run), x, y));
      point.setAttribute("transform", `translate(${centres[index][0]} ${centres[index][1]})`);
      point.classList.toggle("current", row.run === runNameOf(state));
      point.addEventListener("click", () => actions.enterRun(row.run));
      return point;
    });
    const label = `${counted(rows.length, "run")} by ${x} and ${y ?? moment}. The table below lists them.`;
    const frame = [...columnsOf(across, rows, x, height), ...linesOf(up, width, height)];
    const viewBox = `${-LEFT} ${-TOP} ${body.clientWidth} ${body.clientHeight}`;
    fill(body, svg("svg", { viewBox, role: "img", "aria-label": label }, ...frame, ...points));
  }

  store.watch((state) => [rosterOf(state), state.view, runNameOf(state)], draw);
  onResize(body, draw);
  return element;
}

/**
 * @param {RunRow[]} rows
 * @param {string} x
 * @param {string | undefined} y
 * @param {number} width
 * @param {number} height
 */
function layOut(rows, x, y, width, height) {
  const [xs, steps] = [rows.map((row) => settingOf(row, x)), rows.map(({ origin }) => momentOf(origin))];
  const ys = y === undefined ? steps : rows.map((row) => settingOf(row, y));
  const [across, up] = [settingAxis(xs, width), y === undefined ? stepAxis(steps, height) : settingAxis(ys, height)];
  /** @type {[Spot, Spot][]} */
  const spots = rows.map((_, index) => {
    const { at, room } = up.spotOf(ys[index]);
    return [across.spotOf(xs[index]), { at: height - at, room }];
  });
  // Against two settings a step stands beside each mark, if there is room.
  const digits = whole(steps.reduce((/** @type {number} */ most, step) => Math.max(most, step ?? 0), 0)).length;
  const wide = y !== undefined && spreadOut(spots, [MARK + digits * CHARACTER_WIDTH + 2, MARK]);
  if (wide && !wide.crowded) return { across, up, centres: wide.centres, labelled: true };
  return { across, up, centres: spreadOut(spots, [MARK, MARK]).centres, labelled: false };
}

/**
 * @param {RunRow} row
 * @param {number} size
 * @param {boolean} labelled
 * @param {string} title
 */
function pointOf(row, size, labelled, title) {
  const step = labelled && row.origin ? whole(momentOf(row.origin) ?? 0) : "";
  const width = MARK + step.length * CHARACTER_WIDTH;
  const [left, middle] = [-width / 2, (MARK - width) / 2];
  const box = { x: middle - size / 2, y: -size / 2, width: size, height: size };
  return svg(
    "g",
    { class: row.too_short ? "point too-short" : "point" },
    svg("title", {}, title),
    svg("rect", { x: left, y: -MARK / 2, width, height: MARK, rx: 3 }),
    svg("svg", box, runMark(row)),
    step && svg("text", { x: left + MARK - 1, y: 4 }, step),
  );
}

/**
 * @param {RunRow} row
 * @param {string} label
 * @param {(string | undefined)[]} keys
 */
function describe(row, label, ...keys) {
  const { status, origin, too_short } = row;
  const outcome = origin ? `${status}: first bad at ${momentPhrase(origin)} in ${origin.tensor}` : status;
  const settings = keys.flatMap((key) => (key === undefined ? [] : `${key} = ${settingText(settingOf(row, key))}`));
  return [label, too_short ? `${outcome}, but it ended before others failed` : outcome, ...settings].join("\n");
}

/**
 * Below each value stands how many of its runs failed.
 * @param {Axis} axis
 * @param {RunRow[]} rows
 * @param {string} key
 * @param {number} height
 */
function columnsOf({ ticks }, rows, key, height) {
  const byValue = groupBy(rows, (row) => settingOf(row, key));
  return thinned(ticks, 40).flatMap(({ at, room, label, value }) => {
    const own = (room && byValue.get(value)) || [];
    const rate = `${whole(own.filter(({ status }) => status === "failed").length)} of ${whole(own.length)}`;
    return [
      svg("path", { class: "rule", d: `M${at - room / 2} 0V${height}` }),
      tickLabel(label, room ? Math.max(room, 40) : Infinity, { x: at, y: height + 14, "text-anchor": "middle" }),
      room >= 50 && svg("text", { class: "rate", x: at, y: height + 28 }, room >= 90 ? `${rate} failed` : rate),
    ];
  });
}

/**
 * @param {Axis} axis
 * @param {number} width
 * @param {number} height
 */
function linesOf({ ticks }, width, height) {
  const lines = thinned(ticks, 13).flatMap(({ at, room, label }) => [
    svg("path", { class: room ? "rule" : "rule faint", d: `M0 ${height - at + room / 2}H${width}` }),
    tickLabel(label, LEFT - 8, { x: -6, y: height - at + 4, "text-anchor": "end" }),
  ]);
  return [svg("path", { class: "rule", d: `M0 0H${width}V${height}H0Z` }), ...lines];
}

/**
 * @param {Axis["ticks"]} ticks
 * @param {number} distance
 */
function thinned(ticks, distance) {
  let taken = -Infinity;
  return ticks.filter(({ at }) => {
    if (at - taken >= distance) taken = at;
    return taken === at;
  });
}

/**
 * A label that is too long keeps its end, where the names of models and paths differ.
 * @param {string} text
 * @param {number} room
 * @param {import("../dom.js").Attributes} attributes
 */
function tickLabel(text, room, attributes) {
  const most = Math.floor(room / CHARACTER_WIDTH);
  if (text.length <= most) return svg("text", attributes, text);
  return svg("text", attributes, svg("title", {}, text), `…${text.slice(1 - most)}`);
}

/** @param {RunRow[]} rows */
function legendOf(rows) {
  const shown = new Set(rows.map(({ status }) => status));
  return [
    shown.has("failed") && h("span", {}, ...failedMarks(rows), "failed"),
    shown.has("recovered") && h("span", {}, statusMark("recovered"), "recovered"),
    (shown.has("finite") || shown.has("benign")) && h("span", {}, statusMark("finite"), "healthy"),
    rows.some((row) => row.too_short) && h("span", {}, mark("finite", "too-short"), "healthy, but ended early"),
    shown.has("unknown") && h("span", {}, statusMark("unknown"), "unknown"),
  ];
}

/** @param {RunRow[]} rows */
function failedMarks(rows) {
  const kinds = new Set(rows.filter(({ status }) => status === "failed").map(({ origin }) => origin?.kind));
  return [...kinds].map((kind) => statusMark("failed", kind));
}
