/** Where the runs lie in the sweep's plot, in pixels. */

import { whole } from "./format.js";
import { groupBy } from "./names.js";
import { roundTicks } from "./scale.js";
import { compareValues, settingText } from "./settings.js";

/** @import { Scalar } from "../types.js" */

/**
 * @typedef {Scalar | undefined} Value
 * @typedef {{at: number, room: number}} Spot `room` is the width of its band, or 0 on a continuous scale.
 * @typedef {{spotOf: (value: Value) => Spot, ticks: (Spot & {label: string, value: Value})[]}} Axis
 */

const MOST_NUMBERS_AS_BANDS = 10;
const LEAST_RATIO_FOR_LOG = 50;
const TICK_SPACING = 45;
const MOST_IN_PLAIN_SCATTER = 60;
const END_PADDING = 12;

/**
 * A few values get a band each. Many numbers get a scale, and the other values bands after it.
 * @param {Value[]} values
 * @param {number} length
 * @returns {Axis}
 */
export function settingAxis(values, length) {
  const distinct = [...new Set(values)].sort(compareValues);
  const numbers = distinct.filter((value) => typeof value === "number");
  const scaled = numbers.length > MOST_NUMBERS_AS_BANDS ? numbers : [];
  const banded = distinct.slice(scaled.length);
  const room = length / (banded.length + (scaled.length ? Math.max(6, banded.length) : 0));
  return axisOf(scaled, banded, room, length, settingText);
}

/**
 * The failing steps on a scale, and after it a band for the runs that have none.
 * @param {(number | undefined)[]} steps
 * @param {number} length
 * @returns {Axis}
 */
export function stepAxis(steps, length) {
  const numbers = steps.filter((step) => step !== undefined).sort(compareValues);
  const banded = numbers.length < steps.length ? [undefined] : [];
  /** @param {Value} step */
  const label = (step) => (typeof step === "number" ? whole(step) : "no harm seen");
  return axisOf(numbers, banded, numbers.length ? length / 4 : length, length, label);
}

/**
 * @param {number[]} numbers Rising.
 * @param {Value[]} banded
 * @param {number} room Of a band.
 * @param {number} length
 * @param {(value: Value) => string} label
 * @returns {Axis}
 */
function axisOf(numbers, banded, room, length, label) {
  const end = length - banded.length * room;
  const bands = new Map(banded.map((value, index) => [value, { at: end + (index + 0.5) * room, room }]));
  const scale = scaleOf(numbers, end - 2 * END_PADDING);
  /** @param {Value} value */
  const spotOf = (value) => bands.get(value) ?? { at: END_PADDING + scale.place(Number(value)), room: 0 };
  return {
    spotOf,
    ticks: [...scale.ticks, ...banded].map((value) => ({ ...spotOf(value), value, label: label(value) })),
  };
}

/**
 * Logarithmic where the numbers span several powers of ten. A 0 then lies one power below the least of the others.
 * @param {number[]} numbers Rising.
 * @param {number} length
 * @returns {{place: (number: number) => number, ticks: number[]}}
 */
function scaleOf(numbers, length) {
  const [low, high] = [numbers[0], numbers[numbers.length - 1]];
  if (!(high > low)) return { place: () => length / 2, ticks: numbers.slice(0, 1) };
  const most = Math.max(2, length / TICK_SPACING);
  const least = numbers.find((number) => number > 0) ?? high;
  if (low >= 0 && high / least >= LEAST_RATIO_FOR_LOG) {
    /** @param {number} number */
    const log = (number) => Math.log10(number || least / 10);
    const powers = roundTicks(Math.log10(least), log(high), most).map((power) => Number(`1e${power}`));
    return {
      place: (number) => ((log(number) - log(low)) / (log(high) - log(low))) * length,
      ticks: low ? powers : [0, ...powers],
    };
  }
  const unit = numbers.every(Number.isInteger) ? 1 : 10 ** Math.floor(Math.log10(high - low) - 2);
  const ticks = roundTicks(low / unit, high / unit, most).map((tick) => Number((tick * unit).toPrecision(12)));
  return { place: (number) => ((number - low) / (high - low)) * length, ticks: ticks.length > 1 ? ticks : [low, high] };
}

/**
 * Moves marks apart within their bands, and never along a scale.
 * @param {[x: Spot, y: Spot][]} spots
 * @param {[width: number, height: number]} size Of a mark.
 * @returns {{centres: number[][], crowded: boolean}} `crowded` if marks may still overlap.
 */
export function spreadOut(spots, size) {
  const centres = spots.map(([x, y]) => [x.at, y.at]);
  let crowded = false;
  /** @type {(count: number, axis: number, room: number) => number} */
  const pitchFor = (count, axis, room) => {
    crowded ||= count * size[axis] > room;
    return Math.min(size[axis], room / count);
  };
  const cells = groupBy(spots.keys(), (index) => spots[index].map(({ at, room }) => (room ? at : "")).join());
  for (const members of cells.values()) {
    const [{ room: width }, { room: height }] = spots[members[0]];
    if (width && height) {
      const fitting = Math.max(Math.floor(width / size[0]), 1);
      const lines = Math.min(Math.ceil(members.length / fitting), Math.max(Math.floor(height / size[1]), 1));
      const across = Math.ceil(members.length / lines);
      const pitches = [pitchFor(across, 0, width), pitchFor(lines, 1, height)];
      members.forEach((index, place) => {
        centres[index][0] += ((place % across) - (across - 1) / 2) * pitches[0];
        centres[index][1] += (Math.floor(place / across) - (lines - 1) / 2) * pitches[1];
      });
    } else if (width || height) {
      const [free, fixed] = width ? [0, 1] : [1, 0];
      members.sort((a, b) => centres[a][fixed] - centres[b][fixed]);
      const lanes = lanesOf(
        members.map((index) => centres[index][fixed]),
        size[fixed],
      );
      const pitch = pitchFor(lanes.reduce((a, b) => Math.max(a, b)) + 2, free, width || height);
      members.forEach((index, place) => {
        centres[index][free] += Math.ceil(lanes[place] / 2) * (lanes[place] % 2 ? pitch : -pitch);
      });
    } else crowded ||= members.length > MOST_IN_PLAIN_SCATTER;
  }
  return { centres, crowded };
}

/**
 * For each position the first lane in which it keeps its distance.
 * @param {number[]} positions Rising.
 * @param {number} distance
 */
function lanesOf(positions, distance) {
  /** @type {number[]} */
  const ends = [];
  return positions.map((position) => {
    const open = ends.findIndex((end) => position - end >= distance);
    const lane = open < 0 ? ends.length : open;
    ends[lane] = position;
    return lane;
  });
}
