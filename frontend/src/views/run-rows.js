/** The run table's rows in its two forms: narrow beside one run, and wide with a column for each setting. */

import { h } from "../dom.js";
import { counted, whole } from "../model/format.js";
import { BY_SETTING } from "../model/runs.js";
import { settingOf, settingText } from "../model/settings.js";
import { hasSteps, momentText } from "../model/when.js";
import { runMark } from "./marks.js";
import { lastStepOf, timeLine } from "./time-line.js";

/** @import { Roster } from "../model/runs.js" */
/** @import { RunRow } from "../types.js" */

/**
 * @typedef {object} Form
 * @property {[sort: string | null, title: string][]} columns
 * @property {(row: RunRow) => HTMLElement[]} cellsOf
 */

const SHORTEST_BAR = 0.35; // Of the longest, so that a short run's failure can still be placed.
const ATTEMPTS_SHOWN = 3;

/**
 * @param {Roster} roster
 * @returns {Form}
 */
export function narrowForm({ rows, labelOf }) {
  const longest = lastStepOf(rows.flatMap(({ spans }) => spans));
  return {
    columns: [
      ["run", "Run"],
      ["step", hasSteps(rows) ? "Step" : "Call"],
      ["tensor", "Tensor"],
      ["device", "Device"],
    ],
    cellsOf: (row) => [
      nameCell(row, labelOf(row.run), row.origin ? remarksOn(row).slice(Number(row.status === "failed")) : []),
      h("td", {}, row.origin ? momentText(row.origin) : row.status),
      placeCell(row),
      h("td", { title: row.origin?.device }, row.origin?.device, bars(row, longest)),
    ],
  };
}

/**
 * @param {Roster} roster
 * @returns {Form}
 */
export function wideForm({ rows, keys, labelOf }) {
  const longest = lastStepOf(rows.flatMap(({ spans }) => spans));
  return {
    columns: [
      ["run", "Run"],
      ["status", "Status"],
      ["step", hasSteps(rows) ? "First bad step" : "First bad call"],
      ...keys.map((key) => /** @type {[string, string]} */ ([BY_SETTING + key, key])),
      ["tensor", "Tensor"],
      ["op", "Op"],
      ["device", "Device"],
      [null, hasSteps(rows) ? "Steps" : "Calls"],
    ],
    cellsOf: (row) => [
      nameCell(row, labelOf(row.run), []),
      h("td", {}, remarksOn(row).join(", ")),
      h("td", {}, row.origin && momentText(row.origin)),
      ...keys.map((key) => {
        const value = settingOf(row, key);
        return h("td", { class: "setting", title: settingText(value) }, value === undefined ? "–" : settingText(value));
      }),
      placeCell(row),
      h("td", {}, row.origin?.op),
      h("td", {}, row.origin?.device),
      h("td", {}, bars(row, longest)),
    ],
  };
}

/** @param {RunRow} row */
function remarksOn({ status, damaged }) {
  return damaged ? [status, "damaged"] : [status];
}

/**
 * @param {RunRow} row
 * @param {string} label
 * @param {string[]} remarks
 */
function nameCell(row, label, remarks) {
  const name = h("button", { type: "button", title: row.run, "data-focus": `run ${row.run}` }, label);
  return h("th", { scope: "row" }, h("div", {}, runMark(row), name, h("small", {}, remarks.join(", "))));
}

/** @param {RunRow} row */
function placeCell(row) {
  if (row.origin) return h("td", { title: row.origin.tensor, class: "keep-end" }, h("bdi", {}, row.origin.tensor));
  const text = describeHealth(row);
  return h("td", { title: text, class: row.overflow_step === null ? "health" : "health warning" }, text);
}

/**
 * A longer run has a longer bar, but each has its own scale of steps.
 * @param {RunRow} row
 * @param {number} longest
 */
function bars({ spans }, longest) {
  const own = lastStepOf(spans);
  const share = SHORTEST_BAR + ((1 - SHORTEST_BAR) * (own + 1)) / (longest + 1);
  const lines = spans.slice(-ATTEMPTS_SHOWN).map((span) => timeLine(span, own));
  const title = spans.at(-1)?.calls ? counted(own + 1, "call") : `Steps 0 to ${whole(own)}`;
  return h("span", { class: "spans", title, style: `--share: ${share}` }, ...lines);
}

/** @param {RunRow} row */
function describeHealth({ damaged, limits, overflow_step, spans, too_short, unwatched }) {
  const last = spans.findLast((span) => span.last !== null)?.last ?? null;
  if (unwatched) return unwatched.series.length ? unwatched.verdict : "only its summaries are known";
  if (damaged) return "damaged records";
  if (spans.at(-1)?.missed.length) return "some steps could not be read";
  if (limits.length) return limits.join("; ");
  if (last === null) return "no step yet";
  const calls = spans.at(-1)?.calls;
  if (calls) return counted(calls, "call");
  if (overflow_step !== null && overflow_step >= last) return `will overflow at about step ${whole(overflow_step)}`;
  if (spans.some(({ abandoned }) => abandoned)) return `failed before a restart; now at step ${whole(last)}`;
  return `${too_short ? "only " : ""}up to step ${whole(last)}`;
}
