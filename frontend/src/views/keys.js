/** The keyboard shortcuts, and the dialog that lists them. */

import { button, h, table } from "../dom.js";

/** @import { Actions } from "../actions.js" */
/** @import { Store } from "../store.js" */
/** @import { HeatMap } from "./heat-map.js" */

const LONG_STRIDE = 10;
const ARROWS = { ArrowLeft: "←", ArrowRight: "→", ArrowUp: "↑", ArrowDown: "↓" };
const KEY_LABELS = new Map(Object.entries({ ...ARROWS, PageUp: "Page Up", PageDown: "Page Down" }));
const SCROLLING_KEYS = ["ArrowUp", "ArrowDown", "PageUp", "PageDown"];
const KEYS_IN_SWEEP = ["p", "n", "s", "/", "?"];

/**
 * @param {Store} store
 * @param {Actions} actions
 * @param {HeatMap} heatMap
 * @param {{move: (by: number) => void, filter: HTMLElement}} runs
 */
export function bindKeys(store, actions, heatMap, runs) {
  const inSweep = () => Boolean(store.state.view.sweep);
  const open = () => element.showModal();
  /** @type {[keys: string[], meaning: string, act: (by: number) => void][]} Of two keys the first goes back. */
  const shortcuts = [
    [["ArrowLeft", "ArrowRight"], "Previous or next step; with Shift, ten", (by) => actions.moveStep(by)],
    [["ArrowUp", "ArrowDown"], "Previous or next tensor; with Shift, ten", (by) => heatMap.moveLine(by)],
    [["PageUp", "PageDown"], "Previous or next phase", (by) => actions.movePhase(by)],
    [["l"], "Go to the loss", () => actions.goToPhase("loss")],
    [[",", "."], "Previous or next tensor to go bad", (by) => actions.followSpread(by)],
    [["o"], "Back to the origin", () => actions.toOrigin()],
    [["p", "n"], "Previous or next run", runs.move],
    [["s"], "Open or close the sweep view", () => actions.toggleSweep()],
    [["[", "]"], "Previous or next device", (by) => actions.moveDevice(by)],
    [["-", "+"], "Zoom out or in; or Ctrl and the wheel. Drag to move the view", (by) => actions.zoomBy(2 ** -by)],
    [["0"], "Show the whole run", () => actions.showWholeRun()],
    [["f"], "Zoom to the selected cell", () => actions.fitSelection()],
    [["Enter"], "Fold or unfold the selected module", () => heatMap.toggleSelected()],
    [["/"], "Filter; Enter goes to the first match", () => (inSweep() ? runs.filter.focus() : heatMap.focusFilter())],
    [["?"], "Show this list", open],
  ];

  /** @param {string} key */
  const keycap = (key) => h("kbd", {}, KEY_LABELS.get(key) ?? key);
  const rows = shortcuts.map(([keys, meaning]) => [h("span", {}, ...keys.map(keycap)), meaning]);
  const element = h(
    "dialog",
    { "aria-label": "Keyboard shortcuts" },
    table("Keyboard shortcuts", ["Keys", "Action"], rows),
    button("Close", () => element.close()),
  );

  document.addEventListener("keydown", (event) => {
    const target = /** @type {Element} */ (event.target);
    if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey || element.open) return;
    if (target.matches("input[type=search], select")) return;
    if (event.key === "Enter" && target.matches("button, a, summary")) return;
    if (SCROLLING_KEYS.includes(event.key) && target.matches(".sheet, [data-scroll]")) return;
    const key = event.key === "=" ? "+" : event.key;
    if (inSweep() && !KEYS_IN_SWEEP.includes(key)) return;
    const shortcut = shortcuts.find(([keys]) => keys.includes(key));
    if (!shortcut) return;
    event.preventDefault();
    const [keys, , act] = shortcut;
    act((key === keys[0] ? -1 : 1) * (event.shiftKey && key in ARROWS ? LONG_STRIDE : 1));
  });
  releaseAfterClicks();
  return { element, open };
}

/** A control that was clicked gives the keys back. One that was reached with Tab keeps those that it uses. */
function releaseAfterClicks() {
  let byPointer = false;
  /** @param {string} controls */
  const release = (controls) => {
    const focused = document.activeElement;
    if (byPointer && focused instanceof HTMLElement && focused.matches(controls) && !focused.closest("dialog")) {
      focused.blur();
    }
  };
  for (const type of ["pointerdown", "keydown"]) {
    const note = () => {
      byPointer = type === "pointerdown";
    };
    document.addEventListener(type, note, { capture: true });
  }
  document.addEventListener("click", () => release("button, a, summary, input[type=checkbox]"));
  document.addEventListener("change", () => release("select, input[type=checkbox]"));
}
