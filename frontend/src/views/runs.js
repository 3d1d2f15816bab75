/** All runs: a list at the side of one run or, as the sweep view, a table and a plot over the full width. */

import { button, fill, h } from "../dom.js";
import { whole } from "../model/format.js";
import { arrange, rosterOf } from "../model/runs.js";
import { runNameOf } from "../model/selection.js";
import { freshnessView } from "./freshness.js";
import { mark } from "./marks.js";
import { observationsView, runControls } from "./run-controls.js";
import { narrowForm, wideForm } from "./run-rows.js";
import { sweepPlotView } from "./sweep-plot.js";

/** @import { Actions } from "../actions.js" */
/** @import { Store } from "../store.js" */
/** @import { View } from "../types.js" */
/** @import { Form } from "./run-rows.js" */

const ROWS_AT_A_TIME = 500;

/**
 * @param {Store} store
 * @param {Actions} actions
 */
export function runsView(store, actions) {
  let limit = ROWS_AT_A_TIME;
  /** @type {Map<string, HTMLElement>} In the order shown. */
  const rows = new Map();
  const scroller = h("div", { onkeydown });

  function draw() {
    const [roster, { view }] = [rosterOf(store.state), store.state];
    const form = view.sweep ? wideForm(roster) : narrowForm(roster);
    const groups = arrange(roster, view);
    rows.clear();
    const bodies = groups.map(({ heading, runs }) => {
      const own = runs.slice(0, limit - rows.size).map((run) => {
        const row = h("tr", { class: "run", onclick: () => actions.enterRun(run.run) }, ...form.cellsOf(run));
        rows.set(run.run, row);
        return row;
      });
      const title = heading && h("th", { scope: "rowgroup", colspan: form.columns.length }, heading);
      return own.length > 0 && h("tbody", {}, title && h("tr", { class: "group" }, title), ...own);
    });
    const left = groups.reduce((sum, group) => sum + group.runs.length, 0) - rows.size;
    scroller.className = `run-table ${view.sweep ? "wide" : "narrow"}`;
    fill(
      scroller,
      h("table", { "aria-label": "Runs" }, h("thead", {}, headings(form, view, actions)), ...bodies),
      !rows.size && h("p", { class: "placeholder" }, "No run matches the filter."),
      left > 0 && button(`Show more runs (${whole(left)} left)`, showMore),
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

  function openFirst() {
    const [first] = rows.keys();
    if (first !== undefined && !rows.has(runNameOf(store.state) ?? "")) actions.openRun(first);
  }

  /** @param {KeyboardEvent} event */
  function onkeydown(event) {
    if (event.key !== "ArrowUp" && event.key !== "ArrowDown") return;
    event.preventDefault();
    move(event.key === "ArrowUp" ? -1 : 1);
  }

  store.watch(({ view, ...state }) => {
    const { sweep, runs, status, sort, reversed, grouped } = view;
    return [rosterOf(state), sweep, runs, status, sort, reversed, grouped];
  }, draw);
  store.watch(
    (state) => [runNameOf(state), state.view.sweep],
    () => {
      const row = highlight();
      const show = () => row?.scrollIntoView({ block: "nearest" });
      // Twice, since rows that are out of view have only an estimated height.
      requestAnimationFrame(() => {
        show();
        requestAnimationFrame(show);
      });
    },
  );
  const controls = runControls(store, actions, openFirst);
  const parts = [controls.element, observationsView(store, actions), sweepPlotView(store, actions), scroller];
  const element = h("nav", { "aria-label": "Runs" }, ...parts, freshnessView(store, actions));
  return { element, move, filter: controls.filter };
}

/**
 * @param {Form} form
 * @param {View} view
 * @param {Actions} actions
 */
function headings({ columns }, { sort = "step", reversed }, actions) {
  const cells = columns.map(([key, title]) => {
    if (!key) return h("th", { scope: "col" }, title);
    const sorted = key === sort;
    const arrow = sorted && mark("open", reversed ? "" : "flipped");
    const control = button([title, arrow], () => actions.arrange({ sort: key, reversed: sorted && !reversed }), {
      "data-focus": `sort ${key}`,
    });
    return h("th", { scope: "col", "aria-sort": sorted ? (reversed ? "descending" : "ascending") : null }, control);
  });
  return h("tr", {}, ...cells);
}
