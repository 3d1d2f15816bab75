/** One tensor across its devices. */

import { counted, stepPhrase } from "./format.js";
import { HARMLESS, isHarmful, leadingKind, NEGINF, worse } from "./kinds.js";

/** @import { Device } from "../types.js" */

/**
 * The kinds that a device holds in some steps, or null if it recorded none of them.
 * @param {Device} device
 * @param {number[]} steps
 */
export function kindsAt({ spans }, [first, last]) {
  const touching = spans.filter((span) => span[0] <= last && span[1] >= first);
  return touching.length ? touching.map((span) => span[2]).reduce(worse) : null;
}

/**
 * @param {Device} device
 * @param {number[]} steps
 */
export function isBadAt(device, steps) {
  return Boolean(kindsAt(device, steps));
}

/**
 * The kinds that do no harm in a step: all of a harmless cell, and else a -Inf mask that was there just before.
 * @param {Device} device
 * @param {number} step
 */
export function harmlessKindsAt({ spans }, step) {
  const index = spans.findIndex(([first, last]) => first <= step && step <= last);
  const [kinds, before] = [spans[index]?.[2] ?? 0, spans[index - 1]?.[2]];
  if (kinds & HARMLESS) return kinds & ~HARMLESS;
  return before === (NEGINF | HARMLESS) && leadingKind(kinds) !== "-inf" ? NEGINF : 0;
}

/**
 * The device whose mask is shown: the chosen one, or else the first that is bad.
 * @param {Device[]} devices
 * @param {string} chosen
 * @param {number[]} steps
 */
export function inspectedDevice(devices, chosen, steps) {
  const ofWorker = devices.filter(({ device }) => device.startsWith(chosen));
  const candidates = ofWorker.length ? ofWorker : devices;
  return (
    devices.find(({ device }) => device === chosen) ??
    candidates.find((device) => isHarmful(kindsAt(device, steps) ?? 0)) ??
    candidates.find((device) => isBadAt(device, steps)) ??
    candidates.at(0)
  );
}

/**
 * Of each name only the numbers that tell it from the others: "worker12/GPU:0" may become "12".
 * @param {string[]} names
 */
export function shortNames(names) {
  const parts = names.map((name) => name.split(/(\d+)/));
  const telling = (parts.at(0) ?? []).map((part, index) => parts.some((other) => other[index] !== part));
  const alike =
    parts.every((own) => own.length === telling.length) && !telling.some((tells, i) => tells && i % 2 === 0);
  return alike && telling.includes(true) ? parts.map((own) => own.filter((_, i) => telling[i]).join(".")) : names;
}

/**
 * Who went bad first, and who followed.
 * @param {Device[]} devices
 */
export function describeSpread(devices) {
  const bad = devices.flatMap(({ device, first_bad }) => (first_bad ? [{ device, steps: first_bad }] : []));
  if (!bad.length) return `No harm was seen on any of ${counted(devices.length, "device")}.`;
  bad.sort((a, b) => a.steps[1] - b.steps[1]);
  const first = bad.filter(({ steps }) => steps[0] <= bad[0].steps[1]);
  const later = bad.filter((entry) => !first.includes(entry));
  const who = first.length === 1 ? first[0].device : counted(first.length, "device");
  const parts = [`First on ${who} at ${stepPhrase(bad[0].steps)}`];
  if (later.length) parts.push(`${later.length} more from ${stepPhrase(later[0].steps)}`);
  if (bad.length < devices.length) parts.push(`never on ${devices.length - bad.length}`);
  return `${parts.join("; ")}.`;
}
