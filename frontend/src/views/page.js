/** The whole page: its panels, and what it shows while it has no runs. */

import { button, fill, h } from "../dom.js";
import { rosterOf } from "../model/runs.js";
import { listedRunOf, selectionOf } from "../model/selection.js";
import { attemptsView } from "./attempts.js";
import { detailsView } from "./details.js";
import { HeatMap } from "./heat-map.js";
import { incidentsView } from "./incidents.js";
import { bindKeys } from "./keys.js";
import { mark } from "./marks.js";
import { runsView } from "./runs.js";
import { sideBySideView } from "./side-by-side.js";
import { tensorTableView } from "./tensor-table.js";
import { unwatchedView } from "./unwatched.js";
import { verdictView } from "./verdict.js";

/** @import { Actions } from "../actions.js" */
/** @import { Store } from "../store.js" */

const SNIPPETS = [
  ["Keras", "model.fit(x, y, callbacks=[tb_nanplugin.NanCallback(logdir)])"],
  ["PyTorch", "with tb_nanplugin.watch(logdir, model, optimizer):\n    train()"],
  ["JAX", "with tb_nanplugin.watch(logdir) as watcher:\n    step = watcher.wrap(step, state=(0, 0))"],
  ["tf.summary", 'tb_nanplugin.summary.histogram("logits", logits, step=step)'],
  ["Any array", 'with tb_nanplugin.watch(logdir) as watcher:\n    watcher.record("pressure", array, step=step)'],
];

/**
 * @param {Store} store
 * @param {Actions} actions
 */
export function page(store, actions) {
  const runs = runsView(store, actions);
  const heatMap = new HeatMap(store, actions);
  const help = bindKeys(store, actions, heatMap, runs);
  const tabs = tabsView(store, actions, help.open, {
    map: ["Heat map", heatMap.element, heatMap.toolbar],
    table: ["Affected tensors", tensorTableView(store, actions)],
    incidents: ["Incidents", incidentsView(store, actions)],
    compare: ["Side by side", sideBySideView(store, actions)],
  });
  const watched = h("div", { class: "watched" }, attemptsView(store, actions), tabs, detailsView(store, actions));
  const main = h("main", {}, verdictView(store, actions), watched, unwatchedView(store));
  const dashboard = h("div", { class: "dashboard" }, runs.element, main);
  const welcome = h("main", { class: "welcome" });
  const alert = h("div", { class: "alert", role: "alert" });

  store.watch(
    (state) => [rosterOf(state), state.list.error, state.unwatched.error],
    (state) => {
      const { list, unwatched } = state;
      dashboard.hidden = !rosterOf(state).rows.length;
      welcome.hidden = !dashboard.hidden;
      if (welcome.hidden) fill(welcome);
      else if (unwatched.value?.settled || unwatched.error) fill(welcome, ...gettingStarted(actions));
      else if (!list.error) fill(welcome, h("h1", { class: "loading" }, "Loading the runs…"));
      else fill(welcome, h("h1", {}, "The runs could not be loaded."));
    },
  );
  store.watch(
    (state) => [state.view.sweep, listedRunOf(state)],
    (state) => {
      main.hidden = dashboard.classList.toggle("sweep", Boolean(state.view.sweep));
      watched.hidden = Boolean(listedRunOf(state)?.unwatched);
    },
  );
  store.watch(
    (state) => [state.list.error ?? state.run.error ?? state.grid.error, state.list.value],
    ({ list, run, grid }) => {
      const error = list.error ?? run.error ?? grid.error;
      const stale = list.value ? " What you see may be out of date." : "";
      const { reload } = actions;
      if (error && reload) fill(alert, mark("unknown"), `Loading failed: ${error}.${stale}`, button("Retry", reload));
      else fill(alert);
    },
  );
  return h("div", { class: "page" }, alert, welcome, dashboard, help.element);
}

/** @param {Actions} actions */
function gettingStarted({ reload }) {
  return [
    h("h1", {}, "No NaN records were found."),
    h("p", {}, "To watch a program, add ", h("code", {}, "import tb_nanplugin"), " and one of these:"),
    h("dl", {}, ...SNIPPETS.flatMap(([name, code]) => [h("dt", {}, name), h("dd", {}, h("pre", {}, code))])),
    h("p", {}, "Or change nothing, and start it with ", h("code", {}, "tb-nanplugin run --logdir DIR train.py"), "."),
    h(
      "p",
      {},
      "If you have done that, check that the run writes below TensorBoard's logdir. A large logdir needs time to load.",
    ),
    reload && button("Look again", reload),
  ];
}

/**
 * @param {Store} store
 * @param {Actions} actions
 * @param {() => void} openHelp
 * @param {Record<string, [title: string, panel: HTMLElement, tools?: HTMLElement]>} panels
 */
function tabsView(store, actions, openHelp, panels) {
  const names = Object.keys(panels);
  const list = h("div", { role: "tablist", "aria-label": "Views of the run" });
  const body = h("div", { class: "tab-body", role: "tabpanel" }, ...Object.values(panels).map(([, panel]) => panel));
  /** @param {string | undefined} name */
  const show = (name) => actions.arrange({ tab: name === names[0] ? undefined : name });

  store.watch(
    (state) => [state.view.tab, state.run.value],
    (state) => {
      const current = names.find((name) => name === state.view.tab) ?? names[0];
      const incidents = selectionOf(state).run?.incident_count;
      /** @param {KeyboardEvent} event */
      const onkeydown = (event) => {
        if (event.key !== "ArrowLeft" && event.key !== "ArrowRight") return;
        event.preventDefault();
        show(names.at((names.indexOf(current) + (event.key === "ArrowLeft" ? -1 : 1)) % names.length));
      };
      const focused = list.contains(document.activeElement);
      const tabs = names.map((name) => {
        const [title, panel, tools] = panels[name];
        panel.hidden = name !== current;
        if (tools) tools.hidden = panel.hidden;
        const count = name === "incidents" && incidents ? h("span", { class: "count" }, String(incidents)) : null;
        const attributes = { role: "tab", "aria-selected": !panel.hidden, tabindex: panel.hidden ? -1 : 0, onkeydown };
        return button([title, count], () => show(name), attributes);
      });
      fill(list, ...tabs);
      if (focused) tabs[names.indexOf(current)].focus();
      body.setAttribute("aria-label", panels[current][0]);
    },
  );
  const keys = button("?", openHelp, { "aria-label": "Keyboard shortcuts", title: "Keyboard shortcuts (?)" });
  const toolbars = Object.values(panels).map(([, , tools]) => tools);
  return h("div", { class: "tabs" }, h("div", { class: "tab-bar" }, list, ...toolbars, keys), body);
}
