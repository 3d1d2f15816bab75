/** The heat map's filters and zoom buttons. */

import { button, dropdown, fill, h, searchBox } from "../dom.js";
import { selectionOf } from "../model/selection.js";

/** @import { Actions } from "../actions.js" */
/** @import { Store } from "../store.js" */
/** @import { Filter } from "./heat-map.js" */

/**
 * @param {Store} store
 * @param {Actions} actions
 * @param {(change: Partial<Filter>) => void} refilter
 */
export function toolbarView(store, actions, refilter) {
  const filter = searchBox("Filter tensors (regex)", (pattern) => refilter({ pattern }));
  const choices = h("span", { class: "choices" });
  let phase = "";
  /** @param {string} value */
  const choosePhase = (value) => {
    phase = value;
    refilter({ phase });
  };

  store.watch(
    (state) => [state.grid.value, state.run.value],
    (state) => {
      const { run, scope, grid } = selectionOf(state);
      if (!run || !scope || state.grid.loading) return;
      const phases = [...new Set([...(grid?.rows ?? []).map((row) => row.phase ?? ""), phase])].filter(Boolean);
      const attempt = run.attempts[scope.attempt - 1];
      /** @type {(names: string[]) => [string, string][]} */
      const options = (names) => names.map((name) => [name, name]);
      fill(
        choices,
        phases.length > 0 && dropdown("Phase", [["", "all phases"], ...options(phases)], phase, choosePhase),
        attempt.splits.length > 1 &&
          dropdown("Split", options(attempt.splits), scope.split, (split) => actions.openAttempt(attempt, split)),
      );
    },
  );

  const affected = h("input", { type: "checkbox" });
  affected.addEventListener("change", () => refilter({ affected: affected.checked }));
  const zoom = h(
    "span",
    { class: "button-group", role: "group", "aria-label": "Zoom" },
    button("−", () => actions.zoomBy(2), { "aria-label": "Zoom out", title: "Zoom out (-)" }),
    button("+", () => actions.zoomBy(0.5), { "aria-label": "Zoom in", title: "Zoom in (+)" }),
    button("Whole run", () => actions.showWholeRun(), { title: "Show the whole run (0)" }),
    button("Fit", () => actions.fitSelection(), { title: "Zoom to the selection (f)" }),
  );
  const onlyAffected = h("label", { title: "Only tensors that hold a NaN or Inf" }, affected, "Affected");
  return { filter, element: h("div", { class: "toolbar" }, filter, choices, onlyAffected, zoom) };
}
