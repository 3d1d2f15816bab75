/** Two runs: how their settings differ, and where their magnitudes part. */

import { button, dropdown, fill, h, table } from "../dom.js";
import { counted, magnitude, rowTitle, stepRange } from "../model/format.js";
import { compareSettings } from "../model/runs.js";
import { selectionOf } from "../model/selection.js";
import { placeholder } from "./marks.js";

/** @import { Actions } from "../actions.js" */
/** @import { Store } from "../store.js" */
/** @import { Grid, Parting, Run, State } from "../types.js" */

const COLUMNS_BEFORE_PARTING = 10;

/**
 * @param {Store} store
 * @param {Actions} actions
 */
export function sideBySideView(store, actions) {
  const element = h("div", { class: "sheet side-by-side", tabindex: 0 });
  store.watch(
    (state) => [state.list.value, state.run, state.otherRun, state.parting, state.grid, state.choice.tab === "compare"],
    (state) => {
      const { run, grid } = selectionOf(state);
      if (state.choice.tab !== "compare") return fill(element);
      if (!run) return fill(element, placeholder(state.run, ""));
      const [other, parting] = [state.otherRun.value, state.parting.value];
      const magnitudes = parting
        ? [
            h("p", { class: "parting" }, parting.text),
            other && grid && departuresTable(run, other, parting, grid, actions),
          ]
        : [placeholder(state.parting, "Choose a run to see where the two part. Its magnitudes are overlaid below.")];
      fill(
        element,
        h("div", {}, chooser(state, run, actions), ...magnitudes),
        h("div", {}, ...(other ? differencesView(run, other) : [settingsTable(Object.entries(run.settings))])),
      );
    },
  );
  return element;
}

/**
 * @param {State} state
 * @param {Run} run
 * @param {Actions} actions
 */
function chooser({ list, choice }, run, actions) {
  const others = (list.value?.runs ?? []).filter((listed) => listed.run !== run.run);
  // A failure is best understood beside a healthy run, so those come first.
  if (run.main !== null) others.sort((a, b) => Number(Boolean(a.origin)) - Number(Boolean(b.origin)));
  /** @type {[string, string][]} */
  const options = [["", "no other run"]];
  for (const { run, status } of others) options.push([run, `${run} (${status})`]);
  const choose = (/** @type {string} */ other) => actions.show({ other: other || undefined });
  return h("label", {}, "Compare with", dropdown("Compare with", options, choice.other ?? "", choose));
}

/**
 * @param {Run} run
 * @param {Run} other
 * @param {Parting} parting
 * @param {Grid} grid
 * @param {Actions} actions
 */
function departuresTable(run, other, { departures, scopes }, grid, actions) {
  const rows = departures.map(({ key, steps, magnitudes }) => {
    const row = grid.rows.find((row) => row.key === key);
    const earlier = grid.first.filter((step) => step < steps[0]).at(-COLUMNS_BEFORE_PARTING) ?? 0;
    const select = () => {
      actions.jump({ ...scopes?.[0], tensor: key, step: steps[0] });
      actions.choose({ from: earlier, to: run.main === null ? undefined : run.incidents[run.main].origin.step + 5 });
    };
    const name = button(row ? rowTitle(row) : key, select, { class: "link", "data-focus": key });
    return [name, stepRange(steps), ...magnitudes.map(magnitude)];
  });
  return rows.length > 0 && table("The first tensors to part", ["First to part", "Step", run.run, other.run], rows);
}

/**
 * @param {Run} run
 * @param {Run} other
 */
function differencesView(run, other) {
  const { different, same } = compareSettings(run.settings, other.settings);
  const rows = different.map(({ key, ours, theirs }) => [key, settingText(ours), settingText(theirs)]);
  const summary = h("summary", {}, `${counted(same.length, "setting")} in common`);
  return [
    rows.length
      ? table("Settings that differ", ["Setting", run.run, other.run], rows)
      : h("p", {}, "No recorded setting differs."),
    same.length > 0 && h("details", {}, summary, settingsTable(same.map(({ key, ours }) => [key, ours]))),
  ];
}

/** @param {[string, unknown][]} settings */
function settingsTable(settings) {
  const rows = settings.map(([key, value]) => [key, settingText(value)]);
  return rows.length ? table("Settings", ["Setting", "Value"], rows) : h("p", {}, "No setting was recorded.");
}

/** @param {unknown} value */
function settingText(value) {
  return value === undefined ? h("i", {}, "not recorded") : String(value);
}
