/** The heat map's filters. */

import { checkbox, dropdown, fill, h, searchBox } from "../dom.js";
import { phasesOf } from "../model/grid.js";
import { selectionOf } from "../model/selection.js";

/** @import { Actions } from "../actions.js" */
/** @import { Store } from "../store.js" */

/**
 * @param {Store} store
 * @param {Actions} actions
 * @param {() => void} selectMatch
 */
export function toolbarView(store, actions, selectMatch) {
  const filter = searchBox("Filter tensors (regex)", (tensors) => actions.arrange({ tensors }), selectMatch);
  Object.assign(filter, { placeholder: "Filter tensors", title: "A name, or a regular expression" });
  const choices = h("span", { class: "choices" });
  store.watch(
    (state) => [state.grid, state.run.value, state.view],
    (state) => {
      const { run, scope, grid } = selectionOf(state);
      const { tensors = "", phase = "", affected } = state.view;
      if (filter.value !== tensors) filter.value = tensors;
      if (!run || !scope || state.grid.loading) return;
      const phases = [...new Set([...(grid ? phasesOf(grid) : []), phase])].filter(Boolean);
      const attempt = run.attempts[scope.attempt - 1];
      /** @type {(names: string[]) => [string, string][]} */
      const options = (names) => names.map((name) => [name, name]);
      const onlyAffected = checkbox("Affected", affected, (affected) => actions.arrange({ affected }));
      onlyAffected.title = "Show only the tensors that hold a NaN or Inf";
      fill(
        choices,
        phases.length > 0 &&
          dropdown("Phase", [["", "all phases"], ...options(phases)], phase, (phase) => actions.arrange({ phase })),
        attempt.splits.length > 1 &&
          dropdown("Split", options(attempt.splits), scope.split, (split) => actions.openAttempt(attempt, split)),
        onlyAffected,
      );
    },
  );

  return { filter, element: h("div", { class: "toolbar" }, filter, choices) };
}
