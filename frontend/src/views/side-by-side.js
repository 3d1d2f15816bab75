/** Two runs, or two attempts of one: how their settings differ, and where their magnitudes part. */

import { button, dropdown, fill, foldable, h, table } from "../dom.js";
import { counted, magnitude, rowTitle, stepRange } from "../model/format.js";
import { rosterOf } from "../model/runs.js";
import { counterpartLabel, counterpartOf, selectionOf } from "../model/selection.js";
import { compareSettings, settingText } from "../model/settings.js";
import { verdictOf } from "../model/verdict.js";
import { placeholder } from "./marks.js";

/** @import { Actions } from "../actions.js" */
/** @import { Store } from "../store.js" */
/** @import { Grid, Parting, Run, Scalar, State, Verdict } from "../types.js" */

const COLUMNS_BEFORE_PARTING = 10;
const INVITATION = "Choose a run to see where the two begin to differ. The Magnitude panel then draws both.";

/**
 * @param {Store} store
 * @param {Actions} actions
 */
export function sideBySideView(store, actions) {
  const element = h("div", { class: "sheet side-by-side", tabindex: 0 });
  store.watch(
    (state) => [state.list.value, state.run, state.attempt, state.other, state.parting, state.grid, state.view.tab],
    (state) => {
      const [{ run, scope, grid }, verdict] = [selectionOf(state), verdictOf(state)];
      if (state.view.tab !== "compare") return fill(element);
      if (!run || !verdict) return fill(element, placeholder(run ? state.attempt : state.run, ""));
      const [other, parting] = [state.other.value, state.parting.value];
      const own = other?.run === run.run ? `attempt ${scope?.attempt}` : rosterOf(state).labelOf(run.run);
      const names = [own, counterpartLabel(state)];
      const magnitudes = parting
        ? [h("p", { class: "parting" }, parting.text), grid && departuresTable(verdict, names, parting, grid, actions)]
        : [placeholder(state.parting, INVITATION)];
      const settings = other
        ? differencesView(verdict, other, names)
        : [settingsTable(Object.entries(verdict.settings))];
      fill(element, h("div", {}, chooser(state, run, actions), ...magnitudes), h("div", {}, ...settings));
    },
  );
  return element;
}

/**
 * @param {State} state
 * @param {Run} run
 * @param {Actions} actions
 */
function chooser(state, run, actions) {
  const { rows, labelOf } = rosterOf(state);
  const others = rows.filter((listed) => listed.run !== run.run && !listed.unwatched);
  // A failure is best understood beside a healthy run, so those come first.
  if (run.main !== null) others.sort((a, b) => Number(Boolean(a.origin)) - Number(Boolean(b.origin)));
  const attempts = run.attempts.filter(({ attempt }) => attempt !== selectionOf(state).scope?.attempt);
  // No run's name begins with a line break, so an attempt's value cannot be taken for one.
  /** @type {Map<string, string>} */
  const options = new Map([["", "nothing"]]);
  for (const { attempt, status } of attempts) options.set(`\n${attempt}`, `attempt ${attempt} of this run (${status})`);
  for (const { run, status } of others) options.set(run, `${labelOf(run)} (${status})`);
  const other = counterpartOf(state);
  const chosen = other?.run === run.run ? `\n${other.attempt ?? run.opening?.attempt}` : (other?.run ?? "");
  if (other?.attempt && other.run !== run.run) options.set(chosen, counterpartLabel(state));
  /** @param {string} value */
  const choose = (value) =>
    actions.compareWith(
      value.startsWith("\n") ? { other: run.run, other_attempt: Number(value) } : { other: value || undefined },
    );
  return h("label", {}, "Compare with", dropdown("Compare with", [...options], chosen, choose));
}

/**
 * @param {Verdict} verdict
 * @param {string[]} names
 * @param {Parting} parting
 * @param {Grid} grid
 * @param {Actions} actions
 */
function departuresTable({ origin }, names, { departures, scopes }, grid, actions) {
  const rows = departures.map(({ key, steps, magnitudes, labels }) => {
    const row = grid.rows.find((row) => row.key === key);
    const earlier = grid.first.filter((step) => step < steps[0]).at(-COLUMNS_BEFORE_PARTING) ?? 0;
    const select = () => {
      actions.jump({ ...scopes?.[0], tensor: key, step: steps[0] });
      actions.choose({ from: earlier, to: origin ? origin.step + 5 : undefined });
    };
    const name = button(row ? rowTitle(row) : key, select, { class: "link", "data-focus": key });
    return [name, stepRange(steps), ...(labels ?? magnitudes.map(magnitude))];
  });
  return rows.length > 0 && table("The first tensors to differ", ["First to differ", "Step", ...names], rows);
}

/**
 * @param {Verdict} ours
 * @param {Verdict} theirs
 * @param {string[]} names
 */
function differencesView(ours, theirs, names) {
  const { different, same } = compareSettings(ours.settings, theirs.settings);
  const rows = different.map(({ key, ours, theirs }) => [key, settingCell(ours), settingCell(theirs)]);
  const common = settingsTable(same.map(({ key, ours }) => [key, ours]));
  return [
    rows.length
      ? table("Settings that differ", ["Setting", ...names], rows)
      : h("p", {}, "No recorded setting differs."),
    same.length > 0 && foldable(["common settings"], `${counted(same.length, "setting")} in common`, common),
  ];
}

/** @param {[string, Scalar | undefined][]} settings */
function settingsTable(settings) {
  const rows = settings.map(([key, value]) => [key, settingCell(value)]);
  return rows.length ? table("Settings", ["Setting", "Value"], rows) : h("p", {}, "No setting was recorded.");
}

/** @param {Scalar | undefined} value */
function settingCell(value) {
  return value === undefined ? h("i", {}, settingText(value)) : settingText(value);
}
