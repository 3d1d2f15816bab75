/** The selected cell up close: in words, on each device, element by element, and over time. */

import { button, fill, h } from "../dom.js";
import { whereRead, whyEmpty } from "../model/coverage.js";
import { deviceLabel, magnitude, rowTitle } from "../model/format.js";
import { magnitudeOf } from "../model/grid.js";
import { BLURRED, describeKinds, kindLabel, leadingKind } from "../model/kinds.js";
import { bornAt, selectionOf } from "../model/selection.js";
import { columnPhrase } from "../model/when.js";
import { devicesView } from "./devices.js";
import { maskView } from "./mask.js";
import { trendView } from "./trend.js";

/** @import { Actions } from "../actions.js" */
/** @import { Store } from "../store.js" */
/** @import { Grid, Incident, Row } from "../types.js" */

/**
 * @param {Store} store
 * @param {Actions} actions
 */
export function detailsView(store, actions) {
  const text = h("p", { class: "selected-cell", "aria-live": "polite" });
  const spread = h(
    "span",
    { class: "button-group" },
    button("‹", () => actions.followSpread(-1), {
      "aria-label": "Previous to go bad",
      title: "Previous to go bad (,)",
    }),
    button("Next to go bad ›", () => actions.followSpread(1), { title: "The next tensor to go bad (.)" }),
    button("Back to origin", () => actions.toOrigin(), { title: "Back to the origin (o)" }),
  );
  store.watch(
    (state) => [state.choice, state.grid, state.run.value],
    (state) => {
      const selection = selectionOf(state);
      const { grid, row, column, scope, incident } = selection;
      spread.hidden = !incident;
      if (!grid || !row || !scope || state.grid.standIn) return fill(text);
      const [name, where, what] = cellText(grid, row, column, deviceLabel(row.on_device ? scope.device : grid.worker));
      const content = what + tracedFrom(bornAt(selection, scope.device), row, column);
      if (name + where + content === text.textContent) return; // Or a screen reader would repeat it at every reload.
      text.title = name + where + content;
      fill(text, h("span", { class: "keep-end" }, h("bdi", {}, name)), h("span", {}, where), h("span", {}, content));
    },
  );
  const panels = [devicesView(store, actions), maskView(store), trendView(store, actions)];
  const header = h("header", {}, text, spread);
  return h(
    "section",
    { class: "details", "aria-label": "Selected cell" },
    header,
    h("div", { class: "panels" }, ...panels),
  );
}

/**
 * Why the origin's cell may not be what the verdict names: a replay sees inside and between the watched tensors.
 * @param {Incident | undefined} incident
 * @param {Row} row
 * @param {number} column
 */
function tracedFrom(incident, row, column) {
  if (!incident) return "";
  const { kind, tensor, op } = incident.origin;
  if (kind === leadingKind(row.kinds[column]) && tensor === row.name) return "";
  return `, from the ${kindLabel(kind)} ${op ? `that ${op} made ` : ""}in ${tensor}`;
}

/**
 * @param {Grid} grid
 * @param {Row} row
 * @param {number} column
 * @param {string} [device]
 * @returns {[name: string, where: string, what: string]} Joined, they are one sentence.
 */
export function cellText(grid, row, column, device) {
  const [kinds, value] = [row.kinds[column], magnitudeOf(grid, row.codes[column])];
  const where = `, ${columnPhrase(grid, [grid.first[column], grid.last[column]])}${device ? `, ${device}` : ""}: `;
  const measure = row.magnitude === "rms" ? "RMS" : "largest";
  const what = kinds
    ? `${describeKinds(kinds)}${kinds & BLURRED ? ", here or in a neighbouring column" : ""}`
    : value === null
      ? whyEmpty(grid, row, column)
      : `finite${whereRead(grid, row, column)}, ${measure} ${magnitude(value)}`;
  return [rowTitle(row), where, what];
}
