/** All runs in one list, and the run table's order and groups. */

import { counted } from "./format.js";
import { groupBy, shortRunNames } from "./names.js";
import { runFilter } from "./run-filter.js";
import { compareValues, settingOf } from "./settings.js";
import { momentOf } from "./when.js";

/** @import { Harm, RunList, RunRow, Scalar, State, Unwatched, UnwatchedList, View } from "../types.js" */

/**
 * @typedef {object} Roster
 * @property {RunRow[]} rows The earliest failure first, and the unwatched runs last.
 * @property {Map<string, RunRow>} byName
 * @property {string[]} keys Of the settings that vary, first those that set the failures apart.
 * @property {(run: string) => string} labelOf
 */

/** What stands before a setting's key in `View.sort`. */
export const BY_SETTING = "setting:";

/** @type {{list: RunList | null, unwatched: UnwatchedList | null, roster: Roster} | undefined} */
let latest;

/** @param {Pick<State, "list" | "unwatched">} state */
export function rosterOf({ list: { value: list }, unwatched: { value: unwatched } }) {
  if (!latest || latest.list !== list || latest.unwatched !== unwatched) {
    const watched = new Set(list?.runs.map(({ run }) => run));
    const others = (unwatched?.runs ?? []).filter(({ run }) => !watched.has(run)).map(unwatchedRow);
    const rows = [...(list?.runs ?? []), ...others];
    const telling = (list?.conditions ?? []).flat().map(({ key }) => key);
    const keys = [...new Set([...telling, ...rows.flatMap(({ settings }) => Object.keys(settings))])];
    const labels = shortRunNames(rows.map(({ run }) => run));
    const byName = new Map(rows.map((row) => [row.run, row]));
    latest = { list, unwatched, roster: { rows, byName, keys, labelOf: (run) => labels.get(run) ?? run } };
  }
  return latest.roster;
}

/**
 * @param {Unwatched} unwatched
 * @returns {RunRow}
 */
function unwatchedRow(unwatched) {
  const { run, series, first_step: first, last_step: last } = unwatched;
  const lead = series.find(({ is_loss }) => is_loss) ?? series.at(0);
  /** @type {Harm[]} */
  const harm = lead ? [[lead.step, lead.step, lead.kind ?? "nan", true]] : [];
  if (lead?.lasting) harm.push([lead.lasting_from ?? lead.step, lead.last_step, lead.kind ?? "nan", true]);
  return {
    run,
    status: "unwatched",
    unwatched,
    origin: null,
    group: null,
    too_short: false,
    damaged: unwatched.damage.length > 0,
    limits: [],
    overflow_step: null,
    spans: [{ first, last, abandoned: false, harm, missed: [] }],
    opening: null,
    settings: {},
  };
}

/**
 * @param {Pick<Roster, "rows" | "keys">} roster
 * @param {View} view
 */
export function filtered({ rows, keys }, { runs = "", status }) {
  const { accepts } = runFilter(runs, keys);
  return rows.filter((row) => (!status || row.status === status) && accepts(row));
}

/**
 * @param {Pick<Roster, "rows" | "keys">} roster
 * @param {View} view
 * @returns {{heading: string | null, runs: RunRow[]}[]}
 */
export function arrange(roster, view) {
  const { sort = "step", reversed, grouped } = view;
  // Runs that have nothing to be sorted by come last either way.
  const kept = filtered(roster, view).sort((a, b) => {
    const [ours, theirs] = [sortValue(a, sort), sortValue(b, sort)];
    const turned = reversed && ours !== undefined && theirs !== undefined;
    return (turned ? -1 : 1) * compareValues(ours, theirs);
  });
  if (!grouped) return [{ heading: null, runs: kept }];
  const last = roster.rows.length;
  return [...groupBy(kept, (row) => row.group?.index ?? row.status).values()]
    .sort(([a], [b]) => (a.group?.index ?? last) - (b.group?.index ?? last))
    .map((members) => {
      const [{ group, status }] = members;
      return { heading: group?.text ?? `${counted(members.length, "run")}: ${status}`, runs: members };
    });
}

/** The worst first. */
export const STATUSES = ["failed", "recovered", "unknown", "benign", "finite", "unwatched"];

/**
 * @param {RunRow} row
 * @param {string} sort
 * @returns {Scalar | undefined}
 */
function sortValue(row, sort) {
  if (sort.startsWith(BY_SETTING)) return settingOf(row, sort.slice(BY_SETTING.length));
  if (sort === "run") return row.run;
  if (sort === "status") return STATUSES.indexOf(row.status);
  if (sort === "tensor" || sort === "device" || sort === "op") return row.origin?.[sort] ?? undefined;
  // The failures come before the runs that recovered.
  return row.origin ? (momentOf(row.origin) ?? 0) + (row.status === "failed" ? 0 : 2 ** 50) : undefined;
}
