/** A run that has only stock summaries: those that hold a NaN or Inf. */

import { fill, h, table } from "../dom.js";
import { counted, stepRange, whole } from "../model/format.js";
import { kindLabel } from "../model/kinds.js";
import { listedRunOf } from "../model/selection.js";
import { mark } from "./marks.js";

/** @import { Store } from "../store.js" */
/** @import { Unwatched } from "../types.js" */

/** @param {Store} store */
export function unwatchedView(store) {
  const element = h("section", { class: "sheet unwatched", "aria-label": "Summaries", tabindex: 0 });
  store.watch(
    (state) => [listedRunOf(state)?.unwatched],
    (state) => {
      const run = listedRunOf(state)?.unwatched;
      element.hidden = !run;
      if (!run) return fill(element);
      const logged = `${counted(run.scalars, "scalar")} and ${counted(run.histograms, "histogram")}`;
      const rest = run.series_count - run.series.length;
      fill(
        element,
        h(
          "p",
          {},
          `tb_nanplugin did not watch this run, so there is no heat map. Only its summaries are known: ${logged}. `,
          "A NaN in any other tensor cannot be seen here.",
        ),
        run.series.length > 0 && seriesTable(run),
        rest > 0 && h("p", {}, `And ${whole(rest)} more.`),
      );
    },
  );
  return element;
}

/** @param {Unwatched} run */
function seriesTable({ series }) {
  const rows = series.map(({ tag, split, type, kind, step_range, last_step, lasting }) => [
    split === "train" ? tag : `${tag} (${split})`,
    type,
    kind ? h("span", {}, mark(kind), kindLabel(kind)) : "NaN or Inf",
    stepRange(step_range),
    whole(last_step),
    lasting ? "yes" : "no",
  ]);
  const headings = ["Summary", "Type", "Kind", "First bad step", "Last bad step", "Still bad at the end"];
  return table("Summaries with a NaN or Inf", headings, rows);
}
