/** The keyboard shortcuts, and the dialog that lists them. */

import { button, h, table } from "../dom.js";

/** @import { Actions } from "../actions.js" */
/** @import { HeatMap } from "./heat-map.js" */

const LONG_STRIDE = 10;
const KEY_LABELS = new Map(Object.entries({ ArrowLeft: "←", ArrowRight: "→", ArrowUp: "↑", ArrowDown: "↓" }));

/**
 * @param {Actions} actions
 * @param {HeatMap} heatMap
 * @param {(by: number) => void} moveRun
 */
export function bindKeys(actions, heatMap, moveRun) {
  const open = () => element.showModal();
  /** @type {[keys: string[], meaning: string, act: (by: number) => void][]} Of two keys the first goes back. */
  const shortcuts = [
    [["ArrowLeft", "ArrowRight"], "Previous or next step; with Shift, ten", (by) => actions.moveStep(by)],
    [["ArrowUp", "ArrowDown"], "Previous or next tensor; with Shift, ten", (by) => heatMap.moveLine(by)],
    [[",", "."], "Previous or next tensor to go bad", (by) => actions.followSpread(by)],
    [["o"], "Back to the origin", () => actions.toOrigin()],
    [["p", "n"], "Previous or next run", moveRun],
    [["[", "]"], "Previous or next device", (by) => actions.moveDevice(by)],
    [["-", "+"], "Zoom out or in; or Ctrl and the wheel. Drag to pan", (by) => actions.zoomBy(2 ** -by)],
    [["0"], "Show the whole run", () => actions.showWholeRun()],
    [["f"], "Zoom to the selection", () => actions.fitSelection()],
    [["Enter"], "Fold or unfold the selected module", () => heatMap.toggleSelected()],
    [["/"], "Filter the tensors", () => heatMap.focusFilter()],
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
    if (target.matches("input, select")) return;
    // Elsewhere these keys press a button, or scroll what has the focus.
    const forMap = target === document.body || heatMap.contains(target);
    if (!forMap && ["Enter", "ArrowUp", "ArrowDown"].includes(event.key)) return;
    const key = event.key === "=" ? "+" : event.key;
    const shortcut = shortcuts.find(([keys]) => keys.includes(key));
    if (!shortcut) return;
    event.preventDefault();
    const [keys, , act] = shortcut;
    act((key === keys[0] ? -1 : 1) * (event.shiftKey && KEY_LABELS.has(key) ? LONG_STRIDE : 1));
  });
  return { element, open };
}
