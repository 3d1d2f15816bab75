/** Joins the state, the server, the host and the views. */

import { Actions } from "./actions.js";
import { IDLE, keepLoaded } from "./loading.js";
import { choiceFromFields, fieldsFromChoice } from "./model/choice.js";
import { Store } from "./store.js";
import { page } from "./views/page.js";

/** @import { Api } from "./api.js" */
/** @import { Host } from "./host.js" */

const URL_DELAY_MS = 100; // Browsers limit how often a URL may be replaced, and a held arrow key is faster.

/**
 * @param {Api} api
 * @param {Host} host
 */
export function start(api, host) {
  const store = new Store({
    choice: {},
    reveals: 0,
    dark: false,
    list: IDLE,
    run: IDLE,
    grid: IDLE,
    devices: IDLE,
    findings: IDLE,
    otherRun: IDLE,
    parting: IDLE,
    otherGrid: IDLE,
  });
  host.followTheme((dark) => {
    document.documentElement.dataset.theme = dark ? "dark" : "light";
    store.update({ dark });
  });
  host.followUrl((fields) => {
    // TensorBoard rewrites the hash on a change of tab, from what it last read there.
    if (fields.size) store.update({ choice: choiceFromFields(fields), reveals: store.state.reveals + 1 });
  });
  let timer = 0;
  store.watch(
    (state) => [state.choice],
    (state) => {
      clearTimeout(timer);
      timer = setTimeout(() => host.writeUrl(fieldsFromChoice(state.choice)), URL_DELAY_MS);
    },
  );
  const reload = keepLoaded(store, api);
  host.followReload(reload);
  document.body.append(page(store, new Actions(store, host.live ? reload : null)));
}
