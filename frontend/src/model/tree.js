/** The heat map's rows as phases and modules that fold. Rows never leave their execution order. */

import { rowLabel } from "./format.js";

/** @import { Row } from "../types.js" */

/**
 * @typedef {object} Branch
 * @property {string} id
 * @property {string} label
 * @property {Row[]} rows All that lie below it.
 * @property {Branch[]} children Empty for a tensor.
 *
 * @typedef {object} Line
 * @property {Branch} branch
 * @property {Branch[]} path From its phase down to its parent.
 * @property {"tensor" | "folded" | "heading"} type
 * @property {boolean} opensPhase
 */

const LEAST_ROWS_IN_MODULE = 3; // A heading over a kernel and a bias would take more room than it saves.

/**
 * @param {Row[]} rows
 * @returns {Branch[]} One for each phase.
 */
export function buildTree(rows) {
  return stretches(rows, (row) => row.phase ?? "logged").map(([phase, members]) => ({
    id: phase,
    label: phase,
    rows: members,
    children: branches(members, ""),
  }));
}

/**
 * @param {Row[]} rows
 * @param {string} prefix What their names have in common, with its last separator.
 * @returns {Branch[]}
 */
function branches(rows, prefix) {
  /** @param {Row} row */
  const rest = (row) => row.name.slice(prefix.length);
  return stretches(rows, (row) => firstSegment(rest(row))).flatMap(([segment, members]) => {
    const below = members.find((row) => rest(row).length > segment.length + 1);
    if (members.length < LEAST_ROWS_IN_MODULE || !below) {
      // A module's own output has no name left below the module.
      const own = prefix.slice(0, -1).split(/[/.]/).at(-1);
      return members.map((row) => ({ id: row.key, label: rowLabel(row, rest(row) || own), rows: [row], children: [] }));
    }
    const inner = below.name.slice(0, prefix.length + segment.length + 1);
    const children = branches(members, inner);
    const only = children.length === 1 && children[0];
    if (only) return { ...only, label: inner.slice(prefix.length) + only.label };
    return { id: `${inner} ${members[0].key}`, label: segment, rows: members, children };
  });
}

/** @param {string} name */
function firstSegment(name) {
  return name.split(name.includes("/") ? "/" : ".", 1)[0];
}

/**
 * Cuts a list wherever the key changes.
 * @param {Row[]} rows
 * @param {(row: Row) => string} keyOf
 */
function stretches(rows, keyOf) {
  /** @type {[string, Row[]][]} */
  const cut = [];
  for (const row of rows) {
    const [key, last] = [keyOf(row), cut.at(-1)];
    if (last?.[0] === key) last[1].push(row);
    else cut.push([key, [row]]);
  }
  return cut;
}

/**
 * @param {Branch[]} phases
 * @param {(branch: Branch) => boolean} isOpen
 */
export function visibleLines(phases, isOpen) {
  /** @type {Line[]} */
  const lines = [];
  /**
   * @param {Branch} branch
   * @param {Branch[]} path
   */
  function visit(branch, path) {
    const opensPhase = (lines.at(-1)?.path[0] ?? lines.at(-1)?.branch) !== (path[0] ?? branch);
    const open = isOpen(branch) || (!path.length && branch.rows.length === 1);
    const type = !branch.children.length ? "tensor" : open ? "heading" : "folded";
    // An open phase is named in the margin, and needs no line of its own.
    if (path.length || type !== "heading") lines.push({ branch, path, type, opensPhase });
    if (type === "heading") for (const child of branch.children) visit(child, [...path, branch]);
  }
  for (const phase of phases) visit(phase, []);
  return lines;
}

/**
 * The phase and the modules that hold a row.
 * @param {Branch[]} tree
 * @param {Row} row
 * @returns {Branch[]}
 */
export function pathTo(tree, row) {
  const holder = tree.find((branch) => branch.children.length && branch.rows.includes(row));
  return holder ? [holder, ...pathTo(holder.children, row)] : [];
}
