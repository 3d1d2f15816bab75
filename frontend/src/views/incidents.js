/** Every incident of the run, in every attempt, and the values that did no harm. */

import { button, fill, h, table } from "../dom.js";
import { counted, whole } from "../model/format.js";
import { KINDS } from "../model/kinds.js";
import { mainIncident, otherAttemptOf, selectionOf } from "../model/selection.js";
import { explanation } from "./explanation.js";
import { mark, placeholder } from "./marks.js";

/** @import { Actions } from "../actions.js" */
/** @import { Store } from "../store.js" */
/** @import { Incident, Run } from "../types.js" */

const REASONS = new Map([
  ["expected", "it is listed in expected="],
  ["initial", "it was there from the start"],
  ["loss_scale", "the loss scaler skipped the step"],
  ["mask", "it is a mask"],
  ["absorbed", "it never reached the loss, a metric or a variable"],
]);

/**
 * @param {Store} store
 * @param {Actions} actions
 */
export function incidentsView(store, actions) {
  const element = h("div", { class: "sheet incidents", tabindex: 0 });
  store.watch(
    (state) => [state.run, state.view.tab === "incidents", otherAttemptOf(state)],
    (state) => {
      const { run } = selectionOf(state);
      if (state.view.tab !== "incidents") return fill(element);
      if (!run) return fill(element, placeholder(state.run, ""));
      const above = otherAttemptOf(state) === undefined && mainIncident(run);
      const rest = run.incident_count - run.incidents.length;
      const unlisted = run.harmless_count - run.harmless.length;
      fill(
        element,
        !run.incidents.length && h("p", {}, "No harmful value was recorded."),
        ...run.incidents.map((incident, index) => incidentView(run, incident, incident === above, index, actions)),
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
 * @param {boolean} main Whether the verdict above is about it.
 * @param {number} index
 * @param {Actions} actions
 */
function incidentView(run, incident, main, index, actions) {
  const { origin, verdict, facts, advice } = incident;
  const labels = [
    main && "the verdict above",
    run.attempts.length > 1 && `${incident.abandoned ? "abandoned " : ""}attempt ${origin.attempt}`,
    incident.lasting && "the damage lasts",
  ];
  const open = button(verdict, () => actions.openIncident(incident), { class: "link", "data-focus": index });
  return h(
    "article",
    {},
    h("h2", {}, mark(origin.kind), open, ...labels.map((label) => label && h("span", { class: "status" }, label))),
    !main && explanation({ run: run.run, origin, warnings: [], facts, advice }),
  );
}

/** @param {Run} run */
function harmlessTable({ harmless, attempts }) {
  const dated = attempts.some(({ calls }) => !calls);
  const rows = harmless.map(({ tensor, role, kinds, first_step, device, reason }) => [
    role === "gradient" ? `the gradient of ${tensor}` : tensor,
    KINDS.flatMap(({ name, label }) => (kinds.includes(name) ? [label] : [])).join(", "),
    ...(dated ? [whole(first_step)] : []),
    device,
    !dated && reason === "absorbed" ? "it never reached the result" : (REASONS.get(reason) ?? reason),
  ]);
  return table(
    "Harmless values",
    ["Harmless value in", "Kind", ...(dated ? ["First step"] : []), "Device", "Harmless because"],
    rows,
  );
}
