/** Below the heat map: a jump to each phase, how many steps a column holds, the zoom, and what was not read. */

import { button, fill, h } from "../dom.js";
import { counted, stepRange } from "../model/format.js";
import { phasesOf } from "../model/grid.js";
import { selectionOf } from "../model/selection.js";

/** @import { Actions } from "../actions.js" */
/** @import { Store } from "../store.js" */
/** @import { Grid } from "../types.js" */

const COUNTING = "A step's number is how many batches came before it, so step 83 is the 84th batch.";

/**
 * @param {Store} store
 * @param {Actions} actions
 */
export function heatMapFooter(store, actions) {
  const jumps = h("span", { class: "phases", role: "group", "aria-label": "Go to a phase" });
  const [stride, coverage] = [h("span", { class: "stride" }), h("p", { class: "legend coverage" })];
  const buttons = h(
    "span",
    { class: "button-group", role: "group", "aria-label": "Zoom" },
    button("−", () => actions.zoomBy(2), { "aria-label": "Zoom out", title: "Zoom out (-)" }),
    button("+", () => actions.zoomBy(0.5), { "aria-label": "Zoom in", title: "Zoom in (+)" }),
    button("Whole run", () => actions.showWholeRun(), { title: "Show the whole run (0)" }),
    button("Fit", () => actions.fitSelection(), { title: "Zoom to the selected cell (f)" }),
  );

  store.watch(
    (state) => [state.grid.value, state.choice, state.run.value],
    (state) => {
      const { grid, row, zoom } = selectionOf(state);
      const phases = grid ? phasesOf(grid) : [];
      const links = phases.map((phase) =>
        button(phase, () => actions.goToPhase(phase), {
          class: "link",
          tabindex: -1, // They have keys of their own.
          "aria-label": `Go to the ${phase} phase`,
          "aria-current": phase === row?.phase,
          title: "Page Up and Page Down go from phase to phase",
        }),
      );
      fill(jumps, ...(phases.length > 1 ? ["Go to", ...links] : []));
      buttons.hidden = !grid || Boolean(grid.calls);
      stride.title = grid?.calls ? "" : COUNTING;
      fill(stride, grid && zoom && describeColumns(grid, zoom.start, zoom.count));
      const entries = grid ? coverageEntries(grid) : [];
      coverage.hidden = !entries.length;
      fill(coverage, ...entries);
    },
  );
  return h("div", { class: "map-footer" }, jumps, stride, buttons, coverage);
}

/**
 * @param {Grid} grid
 * @param {number} start
 * @param {number} count
 */
function describeColumns({ first, last, calls }, start, count) {
  if (calls) return `each cell holds the worst value of ${counted(calls, "call")}`;
  const widths = first.slice(start, start + count).map((step, index) => last[start + index] - step + 1);
  const [least, most] = [Math.min(...widths), Math.max(...widths)];
  const all = `steps ${stepRange([first[0], last[last.length - 1]])}`;
  return most === 1 ? all : `${all}; a column here holds ${stepRange([least, most])} of them`;
}

/** @param {Grid} grid */
function coverageEntries({ inFull, missed, calls }) {
  /** @type {(swatch: string, text: string) => HTMLElement} */
  const entry = (swatch, text) => h("span", {}, h("i", { class: swatch }), text);
  const unit = calls ? "calls" : "steps";
  const sparse = [
    h("span", {}, `The modules' outputs are read only in some ${unit}:`),
    entry("whole", "read"),
    entry("partial", `read in some of the cell's ${unit}`),
    entry("unread", "not read"),
  ];
  return [...(inFull ? sparse : []), ...(missed.size ? [entry("missed", "could not be read")] : [])];
}
