/** Every incident of the run, in every attempt, and the values that did no harm. */

import { button, fill, h, table } from "../dom.js";
import { counted, whole } from "../model/format.js";
import { KINDS } from "../model/kinds.js";
import { mainIncident, selectionOf } from "../model/selection.js";
import { mark, placeholder } from "./marks.js";
import { explanation } from "./verdict.js";

/** @import { Actions } from "../actions.js" */
/** @import { Store } from "../store.js" */
/** @import { Incident, Run } from "../types.js" */

const REASONS = new Map([
  ["expected", "it was declared expected"],
  ["initial", "it was there from the start"],
  ["loss_scale", "the loss scaler skipped the step"],
  ["absorbed", "it never reached the loss, a metric or a variable"],
]);

/**
 * @param {Store} store
 * @param {Actions} actions
 */
export function incidentsView(store, actions) {
  const element = h("div", { class: "sheet incidents", tabindex: 0 });
  store.watch(
    (state) => [state.run, state.choice.tab === "incidents"],
    (state) => {
      const { run } = selectionOf(state);
      if (state.choice.tab !== "incidents") return fill(element);
      if (!run) return fill(element, placeholder(state.run, ""));
      const rest = run.incident_count - run.incidents.length;
      const unlisted = run.harmless_count - run.harmless.length;
      fill(
        element,
        !run.incidents.length && h("p", {}, "No harmful value was recorded."),
        ...run.incidents.map((incident, index) => incidentView(run, incident, index, actions)),
        rest > 0 && h("p", {}, `And ${counted(rest, "more incident")}; tb-nanplugin report --json lists them all.`),
        run.harmless.length > 0 && harmlessTable(run),
        unlisted > 0 && h("p", {}, `And harmless values in ${counted(unlisted, "more tensor")}.`),
      );
    },
  );
  return element;
}

/**
 * @param {Run} run
 * @param {Incident} incident
 * @param {number} index
 * @param {Actions} actions
 */
function incidentView(run, incident, index, actions) {
  const { origin, verdict, facts, advice } = incident;
  const main = incident === mainIncident(run);
  const labels = [
    main && "the verdict above",
    run.attempts.length > 1 && `${incident.abandoned ? "abandoned " : ""}attempt ${origin.attempt}`,
    incident.lasting && "lasting",
  ];
  const open = button(verdict, () => actions.openIncident(incident), { class: "link", "data-focus": index });
  return h(
    "article",
    {},
    h("h2", {}, mark(origin.kind), open, ...labels.map((label) => label && h("span", { class: "status" }, label))),
    !main && explanation(origin.source, [], facts, advice),
  );
}

/** @param {Run} run */
function harmlessTable({ harmless }) {
  const rows = harmless.map(({ tensor, role, kinds, first_step, device, reason }) => [
    role === "gradient" ? `the gradient of ${tensor}` : tensor,
    KINDS.flatMap(({ name, label }) => (kinds.includes(name) ? [label] : [])).join(", "),
    whole(first_step),
    device,
    REASONS.get(reason) ?? reason,
  ]);
  return table("Harmless values", ["Harmless value in", "Kind", "First step", "Device", "Harmless because"], rows);
}
