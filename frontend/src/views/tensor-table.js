/** The heat map in words: every tensor that holds a NaN or Inf, in the order in which they went bad. */

import { button, fill, h, table } from "../dom.js";
import { deviceLabel, magnitude, rowLabel, stepRange, whole } from "../model/format.js";
import { magnitudeOf } from "../model/grid.js";
import { describeKinds, isHarmful } from "../model/kinds.js";
import { selectionOf } from "../model/selection.js";
import { kindsMark, placeholder } from "./marks.js";

/** @import { Actions } from "../actions.js" */
/** @import { Store } from "../store.js" */
/** @import { Grid } from "../types.js" */

const MOST_ROWS = 2000;

/**
 * @param {Store} store
 * @param {Actions} actions
 */
export function tensorTableView(store, actions) {
  const element = h("div", { class: "sheet" });
  /** @type {Map<string, HTMLTableRowElement>} By the key of the heat map's row. */
  let lines = new Map();
  let scrolledFor = "";
  store.watch(
    (state) => [state.grid, state.run.value, state.view.tab === "table"],
    (state) => {
      const { grid, scope } = selectionOf(state);
      lines = new Map();
      if (state.view.tab !== "table") return fill(element);
      if (!grid || !scope || state.grid.standIn)
        return fill(element, placeholder(state.grid, "There is no readable history."));
      const affected = affectedRows(grid);
      const where = `${deviceLabel(grid.rows.some((row) => row.on_device) ? scope.device : grid.worker)}${grid.calls ? "" : `, ${scope.split}`}`;
      if (!affected.length) return fill(element, placeholder(state.grid, `No NaN or Inf was recorded (${where}).`));
      const rows = affected.slice(0, MOST_ROWS).map(({ row, column }) => {
        const earlier = row.inner ? row.codes.subarray(0, column).findLast(Boolean) : row.codes[column - 1];
        const before = magnitudeOf(grid, earlier ?? 0);
        const select = () => actions.jump({ tensor: row.key, step: grid.first[column] });
        const course = [
          stepRange([grid.first[column], grid.last[column]]),
          whole(grid.last[row.kinds.findLastIndex(Boolean)]),
          before === null ? "" : magnitude(before),
        ];
        return [
          button(rowLabel(row), select, { class: "link", "data-focus": row.key }),
          row.phase && row.phase !== row.role ? `${row.phase}, ${row.role}` : row.role,
          h("span", {}, kindsMark(row.kinds[column]), describeKinds(row.kinds[column])),
          ...(grid.calls ? [] : course),
        ];
      });
      const headings = [`Tensor (${where})`, "Phase", "Kind"];
      if (!grid.calls) headings.push("First step", "Last step", "Magnitude before");
      const rest = affected.length - rows.length;
      const listing = table("Affected tensors", headings, rows);
      lines = new Map([...listing.tBodies[0].rows].map((line, index) => [affected[index].row.key, line]));
      fill(element, listing, rest > 0 && h("p", {}, `And ${whole(rest)} more.`));
    },
  );
  store.watch(
    (state) => [lines, selectionOf(state).tensor, state.reveals],
    (state) => {
      const { tensor = "" } = selectionOf(state);
      element.querySelector("[aria-current]")?.removeAttribute("aria-current");
      const [line, occasion] = [lines.get(tensor), `${state.reveals} ${tensor}`];
      line?.setAttribute("aria-current", "true");
      // New data must not move what the user is reading.
      if (line && occasion !== scrolledFor) line.scrollIntoView({ block: "nearest" });
      scrolledFor = line ? occasion : "";
    },
  );
  return element;
}

/**
 * Those with only harmless values come last.
 * @param {Grid} grid
 */
function affectedRows(grid) {
  return grid.rows
    .map((row) => {
      const harmful = row.kinds.findIndex(isHarmful);
      return { row, harmless: harmful < 0, column: harmful < 0 ? row.kinds.findIndex(Boolean) : harmful };
    })
    .filter(({ column }) => column >= 0)
    .sort((a, b) => Number(a.harmless) - Number(b.harmless) || a.column - b.column);
}
