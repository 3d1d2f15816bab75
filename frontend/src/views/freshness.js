/** How old the page's data is, and whether it will be loaded again by itself. */

import { button, fill, h } from "../dom.js";
import { age } from "../model/format.js";

/** @import { Actions } from "../actions.js" */
/** @import { Store } from "../store.js" */

/**
 * @param {Store} store
 * @param {Actions} actions
 */
export function freshnessView(store, { reload }) {
  const element = h("footer", { class: "freshness caption" });
  store.watch(
    (state) => [state.list.value, state.now, state.autoReload, state.unwatched.error],
    ({ list, now, autoReload, unwatched }) => {
      element.hidden = !reload || !list.value;
      if (!reload || !list.value) return;
      const how = { title: "Turn it on in TensorBoard's settings (the gear at the top right): Reload data" };
      fill(
        element,
        unwatched.error && h("p", {}, `The unwatched runs could not be loaded: ${unwatched.error}.`),
        `Loaded ${age(now - list.value.loaded)}. `,
        autoReload === false && h("span", how, "TensorBoard's auto-reload is off. "),
        button("Reload", reload, { class: "link" }),
      );
    },
  );
  return element;
}
