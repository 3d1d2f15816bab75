/** The names at the left of the heat map. */

import { h } from "../dom.js";
import { counted, whole } from "../model/format.js";
import { mark } from "./marks.js";

/** @import { Branch, Line } from "../model/tree.js" */

const INDENT = 13;
const DEEPEST_INDENT = 5; // Or a deep model would leave no room for its names.

/**
 * @param {Line} line
 * @param {{namesPhase: boolean, selected: boolean}} look
 * @param {(branch: Branch) => void} activate Folds a phase or a module, or selects a tensor.
 */
export function labelOf({ branch, path, type, opensPhase }, { namesPhase, selected }, activate) {
  const phase = path.at(0) ?? branch;
  const margin = h(
    "span",
    { class: "phase", onclick: () => namesPhase && activate(phase) },
    namesPhase && phase.rows.length > 1 && mark(path.length ? "open" : "folded"),
    namesPhase && phase.label,
  );
  const name = h(
    "span",
    { class: "name", onclick: () => activate(branch), title: type === "tensor" ? branch.rows[0].name : branch.label },
    type !== "tensor" && path.length > 0 && mark(type === "folded" ? "folded" : "open"),
    path.length > 0 && h("span", { class: "keep-end" }, h("bdi", {}, branch.label)),
    type === "folded" &&
      h("small", {}, path.length ? `(${whole(branch.rows.length)})` : counted(branch.rows.length, "tensor")),
  );
  const depth = path.length && Math.min(path.length, DEEPEST_INDENT) - Number(type !== "tensor");
  name.style.paddingLeft = `${depth * INDENT}px`;
  const classes = ["line", type, opensPhase && "opens-phase", selected && "selected"];
  return h("div", { class: classes.filter(Boolean).join(" ") }, margin, name);
}

/**
 * The modules that hold the topmost line, whose own lines have scrolled away.
 * @param {Line | undefined} line
 */
export function parentsOf(line) {
  const text = (line?.path ?? [])
    .slice(1)
    .map(({ label }) => label)
    .join(" › ");
  return text && h("bdi", { title: text }, text);
}
