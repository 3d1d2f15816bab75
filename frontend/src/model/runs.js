/** The run table's filter, order and groups. */

import { counted, matcher } from "./format.js";

/** @import { RunRow } from "../types.js" */

/**
 * @typedef {"run" | "step" | "tensor" | "device"} SortKey
 * @typedef {{pattern: string, status: string, sort: SortKey, reversed: boolean, grouped: boolean}} Arrangement
 */

const NATURAL = new Intl.Collator("en", { numeric: true });

/**
 * @param {RunRow[]} runs The earliest failure first, as the server sends them.
 * @param {Arrangement} arrangement
 * @returns {{heading: string | null, runs: RunRow[]}[]}
 */
export function arrange(runs, { pattern, status, sort, reversed, grouped }) {
  const matches = matcher(pattern);
  const kept = runs.filter(
    ({ run, origin, ...row }) =>
      (!status || row.status === status) &&
      [run, origin?.tensor, origin?.device, origin?.op].some((text) => text && matches(text)),
  );
  /** @param {RunRow} row */
  const textOf = (row) => (sort === "run" ? row.run : sort === "step" ? "" : (row.origin?.[sort] ?? ""));
  kept.sort((a, b) => NATURAL.compare(textOf(a), textOf(b)));
  if (reversed) kept.reverse();
  // Runs that have no origin have nothing to be sorted by, and come last either way.
  if (sort !== "run") kept.sort((a, b) => Number(!a.origin) - Number(!b.origin));
  if (!grouped) return [{ heading: null, runs: kept }];

  /** @type {Map<number | string, RunRow[]>} */
  const groups = new Map();
  for (const row of kept) {
    const key = row.group?.index ?? row.status;
    if (!groups.get(key)?.push(row)) groups.set(key, [row]);
  }
  return [...groups.values()]
    .sort(([a], [b]) => (a.group?.index ?? runs.length) - (b.group?.index ?? runs.length))
    .map((members) => {
      const [{ group, status }] = members;
      return { heading: group?.text ?? `${counted(members.length, "run")}: ${status}`, runs: members };
    });
}

/**
 * The settings of two runs, those that differ apart from those that do not.
 * @param {Record<string, unknown>} ours
 * @param {Record<string, unknown>} theirs
 */
export function compareSettings(ours, theirs) {
  const [left, right] = [new Map(Object.entries(ours)), new Map(Object.entries(theirs))];
  const rows = [...new Set([...left.keys(), ...right.keys()])].map((key) => ({
    key,
    ours: left.get(key),
    theirs: right.get(key),
  }));
  return {
    different: rows.filter((row) => row.ours !== row.theirs),
    same: rows.filter((row) => row.ours === row.theirs),
  };
}
