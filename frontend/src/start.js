/** Joins the state, the server, the host and the views. */

import { Actions } from "./actions.js";
import { IDLE, keepLoaded } from "./loading.js";
import { fromFields, toFields } from "./model/choice.js";
import { linkedChoice } from "./model/selection.js";
import { Store } from "./store.js";
import { page } from "./views/page.js";

/** @import { Api } from "./api.js" */
/** @import { Host } from "./host.js" */

const URL_DELAY_MS = 100; // Browsers limit how often a URL may be replaced, and a held arrow key is faster.
const CLOCK_MS = 10_000;

/**
 * @param {Api} api
 * @param {Host} host
 */
export function start(api, host) {
  const store = new Store({
    choice: {},
    view: {},
    reveals: 0,
    dark: false,
    now: Date.now(),
    autoReload: null,
    list: IDLE,
    unwatched: IDLE,
    run: IDLE,
    attempt: IDLE,
    grid: IDLE,
    devices: IDLE,
    findings: IDLE,
    other: IDLE,
    parting: IDLE,
    otherGrid: IDLE,
  });
  host.followTheme((dark) => {
    document.documentElement.dataset.theme = dark ? "dark" : "light";
    store.update({ dark });
  });
  host.followUrl((fields) => {
    // TensorBoard rewrites the hash on a change of tab, from what it last read there.
    if (fields.size) store.update({ ...fromFields(fields), reveals: store.state.reveals + 1 });
  });
  let timer = 0;
  store.watch(
    (state) => [String(toFields(linkedChoice(state), state.view))],
    (state) => {
      clearTimeout(timer);
      timer = setTimeout(() => host.writeUrl(toFields(linkedChoice(state), state.view)), URL_DELAY_MS);
    },
  );
  host.followAutoReload((autoReload) => store.update({ autoReload }));
  setInterval(() => store.update({ now: Date.now() }), CLOCK_MS);
  const reload = keepLoaded(store, api);
  host.followReload(reload);
  document.body.append(page(store, new Actions(store, host.live ? reload : null)));
}
