/** The tensors and steps that a note speaks of. */

import { groupBy } from "./names.js";

/** @import { Grid, Row } from "../types.js" */
/** @typedef {{text: string, row?: Row, step?: number}} Part */

const STEP = String.raw`\bsteps? (?<step>\d+(?:,\d{3})*)\b`;
const ARTICLE = /\b(the|an?|its|this|each|every|one|no|bad|first|same) $/;

/**
 * Cuts a note into plain text and mentions. Joined, the parts are the note.
 * @param {string} note
 * @param {Pick<Grid, "rows" | "first" | "last">} grid
 * @returns {Part[]}
 */
export function mentionsIn(note, grid) {
  const named = groupBy(
    grid.rows.filter(({ name }) => name && note.includes(name)),
    ({ name }) => name,
  );
  const names = [...named.keys()]
    .sort((a, b) => b.length - a.length)
    .map((name) => String.raw`(?<![\w/.-])${name.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")}(?![\w/]|[.-]\w)`);
  /** @type {Part[]} */
  const parts = [];
  let done = 0;
  for (const { 0: text, index, groups } of note.matchAll(new RegExp([STEP, ...names].join("|"), "g"))) {
    const step = Number(groups?.step?.replaceAll(",", ""));
    const row = rowMeant(named.get(text) ?? [], note.slice(0, index), note.slice(index + text.length));
    if (!row && !(grid.first[0] <= step && step <= grid.last[grid.last.length - 1])) continue;
    parts.push({ text: note.slice(done, index) }, row ? { text, row } : { text, step });
    done = index + text.length;
  }
  return [...parts, { text: note.slice(done) }].filter(({ text }) => text);
}

/**
 * A layer may be called 2, value or batch, and then most such words in a note do not mean it.
 * @param {Row[]} rows Of one name.
 * @param {string} before
 * @param {string} after
 */
function rowMeant(rows, before, after) {
  const gradient = before.endsWith("gradient of ");
  const row = rows.find(({ role }) => (role === "gradient") === gradient) ?? rows.at(0);
  if (!row || row.role === "loss") return row;
  if (/^\d+(\.\d+)?$/.test(row.name)) return /\b(layer|module) $/.test(before) ? row : undefined;
  return /^[a-z]+$/i.test(row.name) && (ARTICLE.test(before) || /^ \d/.test(after)) ? undefined : row;
}
