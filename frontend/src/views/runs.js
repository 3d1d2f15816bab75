/** The run table, and what sets the failing runs apart. */

import { button, dropdown, fill, h, searchBox } from "../dom.js";
import { counted, whole } from "../model/format.js";
import { arrange } from "../model/runs.js";
import { runNameOf } from "../model/selection.js";
import { mark, statusMark } from "./marks.js";
import { lastStepOf, timeLine } from "./time-line.js";

/** @import { Actions } from "../actions.js" */
/** @import { Arrangement, SortKey } from "../model/runs.js" */
/** @import { Store } from "../store.js" */
/** @import { RunRow } from "../types.js" */

const STATUSES = ["failed", "recovered", "unknown", "benign", "finite"];
/** @type {[SortKey, string][]} */
const COLUMNS = [
  ["run", "Run"],
  ["step", "Step"],
  ["tensor", "Tensor"],
  ["device", "Device"],
];
const ROWS_AT_A_TIME = 500;

/**
 * @param {Store} store
 * @param {Actions} actions
 */
export function runsView(store, actions) {
  /** @type {Arrangement} */
  let arrangement = { pattern: "", status: "", sort: "step", reversed: false, grouped: false };
  let limit = ROWS_AT_A_TIME;
  /** @type {Map<string, HTMLElement>} In the order shown. */
  const rows = new Map();
  const [options, observations] = [h("div", { class: "options" }), h("div", { class: "observations" })];
  const scroller = h("div", { class: "run-table", onkeydown });

  /** @param {Partial<Arrangement>} change */
  function rearrange(change) {
    arrangement = { ...arrangement, ...change };
    draw();
  }

  function draw() {
    const { runs = [], separations = [] } = store.state.list.value ?? {};
    fill(options, statusFilter(runs, arrangement.status, rearrange), groupSwitch(arrangement.grouped, rearrange));
    const observed = separations.map((text) => h("p", {}, h("b", {}, "Observed: "), text));
    fill(observations, observed.length > 0 && h("div", { tabindex: 0, role: "note" }, ...observed));

    const groups = arrange(runs, arrangement);
    const lastStep = lastStepOf(runs.flatMap(({ spans }) => spans));
    rows.clear();
    const bodies = groups.map(({ heading, runs: members }) => {
      const own = members.slice(0, limit - rows.size).map((run) => {
        const row = runRow(run, lastStep, () => actions.openRun(run.run));
        rows.set(run.run, row);
        return row;
      });
      const title = heading && h("tr", { class: "group" }, h("th", { scope: "rowgroup", colspan: 4 }, heading));
      return own.length > 0 && h("tbody", {}, title, ...own);
    });
    const left = groups.reduce((sum, group) => sum + group.runs.length, 0) - rows.size;
    fill(
      scroller,
      h("table", { "aria-label": "Runs" }, h("thead", {}, headings(arrangement, rearrange)), ...bodies),
      !rows.size && h("p", { class: "placeholder" }, "No run matches."),
      left > 0 && button(`Show more of the other ${whole(left)}`, showMore),
    );
    highlight();
  }

  function showMore() {
    limit += ROWS_AT_A_TIME;
    draw();
  }

  /** Also makes the table one Tab stop. */
  function highlight() {
    const current = rows.get(runNameOf(store.state) ?? "");
    const stop = current ?? rows.values().next().value;
    for (const row of rows.values()) {
      if (row === current) row.setAttribute("aria-current", "true");
      else row.removeAttribute("aria-current");
      const [name, tabIndex] = [row.querySelector("button"), row === stop ? 0 : -1];
      if (name && name.tabIndex !== tabIndex) name.tabIndex = tabIndex;
    }
    return current;
  }

  /** @param {number} by */
  function move(by) {
    const names = [...rows.keys()];
    const next = names[names.indexOf(runNameOf(store.state) ?? "") + by];
    if (next === undefined) return;
    if (scroller.contains(document.activeElement)) rows.get(next)?.querySelector("button")?.focus();
    actions.openRun(next);
  }

  /** @param {KeyboardEvent} event */
  function onkeydown(event) {
    if (event.key !== "ArrowUp" && event.key !== "ArrowDown") return;
    event.preventDefault();
    move(event.key === "ArrowUp" ? -1 : 1);
  }

  store.watch((state) => [state.list.value], draw);
  store.watch(
    (state) => [runNameOf(state)],
    () => {
      const row = highlight();
      requestAnimationFrame(() => row?.scrollIntoView({ block: "nearest" }));
    },
  );
  const filter = searchBox("Filter runs (regex)", (pattern) => rearrange({ pattern }));
  return { element: h("nav", { "aria-label": "Runs" }, filter, options, observations, scroller), move };
}

/**
 * @param {RunRow[]} runs
 * @param {string} chosen
 * @param {(change: Partial<Arrangement>) => void} rearrange
 */
function statusFilter(runs, chosen, rearrange) {
  /** @type {[string, string][]} */
  const options = [["", counted(runs.length, "run")]];
  for (const status of STATUSES) {
    const { length } = runs.filter((run) => run.status === status);
    if (length || status === chosen) options.push([status, `${whole(length)} ${status}`]);
  }
  return dropdown("Status", options, chosen, (status) => rearrange({ status }));
}

/**
 * @param {boolean} grouped
 * @param {(change: Partial<Arrangement>) => void} rearrange
 */
function groupSwitch(grouped, rearrange) {
  const onchange = () => rearrange({ grouped: !grouped });
  return h(
    "label",
    {},
    h("input", { type: "checkbox", checked: grouped, "data-focus": "group", onchange }),
    "Group by origin",
  );
}

/**
 * @param {Arrangement} arrangement
 * @param {(change: Partial<Arrangement>) => void} rearrange
 */
function headings({ sort, reversed }, rearrange) {
  const cells = COLUMNS.map(([key, title]) => {
    const sorted = key === sort;
    const arrow = sorted && mark("open", reversed ? "" : "flipped");
    const control = button([title, arrow], () => rearrange({ sort: key, reversed: sorted && !reversed }), {
      "data-focus": `sort ${key}`,
    });
    return h("th", { scope: "col", "aria-sort": sorted ? (reversed ? "descending" : "ascending") : null }, control);
  });
  return h("tr", {}, ...cells);
}

/**
 * @param {RunRow} row
 * @param {number} lastStep
 * @param {() => void} onclick
 */
function runRow(row, lastStep, onclick) {
  const { run, status, origin, spans } = row;
  const name = h("button", { type: "button", title: run, "data-focus": `run ${run}` }, run);
  const place = origin ? origin.tensor : describeHealth(row);
  const remarks = [origin && status === "recovered" && status, origin && row.damaged && "damaged"].filter(Boolean);
  return h(
    "tr",
    { class: "run", onclick },
    h("th", { scope: "row" }, statusMark(status, origin?.kind), name, h("small", {}, remarks.join(", "))),
    h("td", {}, origin ? whole(origin.step) : status),
    h("td", { title: place, class: !origin && row.overflow_step !== null ? "warning" : null }, place),
    h(
      "td",
      { title: origin?.device },
      origin?.device,
      h("span", { class: "spans" }, ...spans.slice(-3).map((span) => timeLine(span, lastStep))),
    ),
  );
}

/** @param {RunRow} row */
function describeHealth({ damaged, limits, overflow_step, spans, too_short }) {
  const last = spans.findLast((span) => span.last !== null)?.last ?? null;
  if (damaged) return "damaged records";
  if (spans.at(-1)?.missed.length) return "some steps could not be read";
  if (limits.length) return limits.join("; ");
  if (last === null) return "no step yet";
  if (overflow_step !== null && overflow_step >= last) return `will overflow at about ${whole(overflow_step)}`;
  if (spans.some(({ abandoned }) => abandoned)) return `through ${whole(last)}; failed before a restart`;
  return `${too_short ? "only " : ""}through step ${whole(last)}`;
}
