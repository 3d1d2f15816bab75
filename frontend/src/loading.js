/** Keeps the state's remote parts in step with the selection. */

import { inspectedDevice, isBadAt } from "./model/devices.js";
import { bornAt, counterpartOf, listedRunOf, otherAttemptOf, selectionOf } from "./model/selection.js";

/** @import { Api } from "./api.js" */
/** @import { Store } from "./store.js" */
/** @import { Remote, State } from "./types.js" */
/** @typedef {{[S in keyof State]: State[S] extends Remote<unknown> ? S : never}[keyof State]} Slot */

/** @type {Remote<never>} */
export const IDLE = { value: null, error: null, loading: false };

const DEVICES_COUNTED = 8;
const UNSETTLED_DELAY_MS = 500;

/**
 * @param {Store} store
 * @param {Api} api
 * @returns {() => void} Asks for everything again. What is on show stays until its successor has come.
 */
export function keepLoaded(store, api) {
  /** @type {Map<Slot, {key: string, epoch: unknown, family?: string}>} */
  const requests = new Map();
  let [reloads, unwatchedReloads] = [0, 0];

  /**
   * @template {Slot} S
   * @template Q
   * @param {S} slot
   * @param {Q | null | undefined | false | ""} query Nothing, where nothing is needed.
   * @param {(query: Q) => Promise<NonNullable<State[S]["value"]>>} load
   * @param {unknown} epoch When this changes, the same query is asked again.
   * @param {string} [family] The answer to another query of the same family may stand in.
   */
  function need(slot, query, load, epoch, family) {
    const request = { key: JSON.stringify(query || null), epoch, family };
    const previous = requests.get(slot);
    if (previous?.key === request.key && (previous.epoch === epoch || !query)) return;
    requests.set(slot, request);
    if (!query) return store.update({ [slot]: IDLE });
    const shown = store.state[slot];
    const value = previous?.key === request.key && !shown.standIn ? shown.value : null;
    const standIn = !value && family && family === previous?.family ? shown.value : null;
    /** @param {Remote<unknown>} remote */
    const settle = (remote) => requests.get(slot) === request && store.update({ [slot]: remote });
    settle({ value: value ?? standIn, error: null, loading: true, standIn: Boolean(standIn) });
    load(query).then(
      (fresh) => settle({ value: fresh, error: null, loading: false }),
      (error) => settle({ value, error: error.message, loading: false }),
    );
  }

  function sync() {
    need("list", {}, () => api.runs(), reloads);
    const list = store.state.list.value;
    const listed = listedRunOf(store.state);
    const run = listed?.unwatched ? undefined : listed?.run;
    need("run", run && { run }, (query) => api.run(query), list);
    // The watched runs come first, since other plugins' events may take long to read.
    need("unwatched", list && {}, () => api.unwatched(), `${reloads} ${unwatchedReloads}`);
    const attempt = otherAttemptOf(store.state);
    need("attempt", run && attempt !== undefined && { run, attempt }, (query) => api.verdict(query), list);

    // The list says what a run opens on, so that its heat map need not wait for its verdict.
    const { choice } = store.state;
    const untouched = (choice.split ?? choice.device) === undefined;
    const opening = untouched && [undefined, listed?.opening?.attempt].includes(choice.attempt) && listed?.opening;
    const scope = selectionOf(store.state).scope ?? (opening || undefined);
    // Another device's cells keep the keys and the scroll position working while this one's are on their way.
    const family = JSON.stringify([run, scope?.attempt, scope?.split]);
    need("grid", run && scope && { run, ...scope }, (query) => api.grid(query), list, family);

    // The rest waits for the heat map, which would otherwise share the server's time with it.
    const selection = selectionOf(store.state);
    const { tensor, row, steps } = selection;
    const waiting = store.state.grid.loading && !store.state.devices.value;
    const place = run && scope && row && !waiting && tensor;
    const rowQuery = place && { run, attempt: scope.attempt, split: scope.split, tensor: place };
    need("devices", rowQuery, (query) => api.devices(query), list);

    const devices = store.state.devices.value ?? [];
    const inspected = scope && steps && inspectedDevice(devices, scope.device, steps);
    const counted = devices.length > DEVICES_COUNTED ? devices.filter((device) => device === inspected) : devices;
    const bad = counted
      .filter((device) => steps && isBadAt(device, steps) && !bornAt(selection, device.device)?.measurement?.mask)
      .map(({ device }) => device);
    need(
      "findings",
      rowQuery && bad.length > 0 && { ...rowQuery, devices: bad },
      (query) => api.findings(query),
      list,
      JSON.stringify(rowQuery),
    );

    const other = counterpartOf(store.state);
    const pair = run && other && { run, attempt, other: other.run, other_attempt: other.attempt };
    need("other", other, (query) => api.verdict(query), list);
    need("parting", pair, (query) => api.parting(query), list);
    const otherScope = store.state.parting.value?.scopes?.[1];
    need("otherGrid", other && otherScope && { run: other.run, ...otherScope }, (query) => api.grid(query), list);
  }

  function reload() {
    reloads++;
    sync();
  }

  store.watch((state) => [state], sync);
  store.watch(
    (state) => [state.list.value],
    ({ list }) => list.value?.settled === false && setTimeout(reload, UNSETTLED_DELAY_MS),
  );
  store.watch(
    (state) => [state.unwatched.value],
    ({ unwatched }) => {
      if (unwatched.value?.settled !== false) return;
      setTimeout(() => {
        unwatchedReloads++;
        sync();
      }, UNSETTLED_DELAY_MS);
    },
  );
  return reload;
}
