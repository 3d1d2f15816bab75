/** Above the run table: the filters, and what sets the failing runs apart. */

import { button, checkbox, dropdown, fill, h, searchBox } from "../dom.js";
import { counted, whole } from "../model/format.js";
import { runFilter } from "../model/run-filter.js";
import { filtered, rosterOf, STATUSES } from "../model/runs.js";

/** @import { Actions } from "../actions.js" */
/** @import { Roster } from "../model/runs.js" */
/** @import { Store } from "../store.js" */
/** @import { RunRow, View } from "../types.js" */

const FILTER_HELP =
  "Words match the run, tensor, device or op, and may be regular expressions. " +
  "Comparisons test a setting, or status, step, tensor, device, op or kind: lr>=0.1 width=16,32 status!=finite";
const KEYS_NAMED = 6;

/**
 * @param {Store} store
 * @param {Actions} actions
 * @param {() => void} openFirst
 */
export function runControls(store, actions, openFirst) {
  const filter = searchBox("Filter runs", (runs) => actions.arrange({ runs }), openFirst);
  filter.title = FILTER_HELP;
  const [switcher, options] = [h("span", { class: "switcher" }), h("div", { class: "options" })];
  const hint = h("p", { class: "caption hint", role: "status" });
  store.watch(
    (state) => [rosterOf(state), state.view],
    (state) => {
      const { rows, keys } = rosterOf(state);
      const { runs = "", status = "", sweep, grouped } = state.view;
      if (filter.value !== runs) filter.value = runs;
      filter.placeholder = exampleFor(rows, keys);
      switcher.hidden = rows.length < 2 && !sweep;
      const title = sweep ? "Back to the selected run (s)" : "All runs with their settings, and a plot (s)";
      const attributes = { title, "data-focus": "sweep" };
      fill(
        switcher,
        button(sweep ? "‹ One run" : "Sweep ›", () => actions.toggleSweep(), attributes),
      );
      fill(
        options,
        dropdown("Status", statusOptions(rows, status), status, (status) => actions.arrange({ status })),
        checkbox("Group by origin", grouped, (grouped) => actions.arrange({ grouped })),
      );
      fill(hint, runs && describeMatches(rosterOf(state), state.view));
    },
  );
  return { filter, element: h("div", { class: "run-controls" }, filter, switcher, options, hint) };
}

/**
 * @param {Roster} roster
 * @param {View} view
 */
function describeMatches(roster, view) {
  const { rows, keys } = roster;
  const matches = `Showing ${whole(filtered(roster, view).length)} of ${counted(rows.length, "run")}.`;
  const [unknown] = runFilter(view.runs ?? "", keys).unknown;
  if (!unknown) return matches;
  const known = `${keys.slice(0, KEYS_NAMED).join(", ")}${keys.length > KEYS_NAMED ? " and others" : ""}`;
  return `${matches} No setting called ${unknown} varies, so the names were searched. ${known && `These vary: ${known}.`}`;
}

/**
 * @param {RunRow[]} rows
 * @param {string[]} keys
 */
function exampleFor(rows, keys) {
  const settings = rows.find((row) => Object.hasOwn(row.settings, keys[0]))?.settings ?? {};
  const key = keys.find((key) => typeof settings[key] === "number" && !/\s/.test(key));
  return key ? `Filter, as in ${key}>=${settings[key]}` : "Filter runs";
}

/**
 * @param {RunRow[]} rows
 * @param {string} chosen
 */
function statusOptions(rows, chosen) {
  /** @type {[string, string][]} */
  const options = [["", counted(rows.length, "run")]];
  for (const status of new Set([...STATUSES, chosen].filter(Boolean))) {
    const { length } = rows.filter((row) => row.status === status);
    if (length || status === chosen) options.push([status, `${whole(length)} ${status}`]);
  }
  return options;
}

/**
 * @param {Store} store
 * @param {Actions} actions
 */
export function observationsView(store, actions) {
  const element = h("div", { class: "observations" });
  store.watch(
    (state) => [state.list.value],
    ({ list: { value: list } }) => {
      const lines = (list?.separations ?? []).map((text, index) => {
        const [x, y] = new Set(list?.conditions[index].map(({ key }) => key));
        const attributes = {
          class: "link",
          "data-focus": `plot ${index}`,
          title: "Plot the runs against this setting",
        };
        const plot = button("Plot", () => actions.arrange({ sweep: true, x, y }), attributes);
        return h("p", {}, h("b", {}, "Observed: "), text, " ", plot);
      });
      if (list?.no_separation) lines.push(h("p", { class: "sentence" }, list.no_separation));
      fill(element, lines.length > 0 && h("div", { tabindex: 0, role: "note", "data-scroll": "notes" }, ...lines));
    },
  );
  return element;
}
