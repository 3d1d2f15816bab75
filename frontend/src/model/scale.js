/** Axes. */

/**
 * Round whole numbers between two, at most about `most` of them.
 * @param {number} low
 * @param {number} high
 * @param {number} most
 */
export function roundTicks(low, high, most) {
  const rough = Math.max(1, (high - low) / Math.max(1, most));
  const decade = 10 ** Math.floor(Math.log10(rough));
  const stride = decade * ([1, 2, 5].find((factor) => factor * decade >= rough) ?? 10);
  const start = Math.ceil(low / stride);
  return Array.from({ length: Math.max(0, Math.floor(high / stride) - start + 1) }, (_, i) => (start + i) * stride);
}

/**
 * The powers of ten that a chart spans. It takes in the dtype's limit only where that would not flatten the line.
 * @param {number[]} magnitudes
 * @param {number | null} limit
 * @returns {[number, number]}
 */
export function decadesOf(magnitudes, limit) {
  const logs = magnitudes.filter((value) => value > 0).map(Math.log10);
  if (!logs.length) return [-1, 0];
  const low = Math.floor(logs.reduce((a, b) => Math.min(a, b)));
  const high = logs.reduce((a, b) => Math.max(a, b));
  const ceiling = limit && Math.log10(limit) - high <= Math.max(3, high - low) ? Math.log10(limit) : high;
  return [low, Math.max(Math.ceil(Math.max(high, ceiling)), low + 1)];
}

/**
 * The columns to label: the roundest step in each stretch of `spacing` columns, none too near another.
 * @param {number[]} steps Each column's first step. They need not be evenly spaced.
 * @param {{start: number, count: number}} zoom
 * @param {number} spacing
 */
export function labelledColumns(steps, { start, count }, spacing) {
  /** @param {number} step */
  const roundness = (step) => {
    const zeros = String(step).length - String(step).replace(/0+$/, "").length;
    return step === 0 ? 99 : 2 * zeros + Number(step % (5 * 10 ** zeros) === 0);
  };
  const candidates = Array.from({ length: count }, (_, index) => ({
    column: start + index,
    roundness: roundness(steps[start + index]),
  })).sort((a, b) => b.roundness - a.roundness);
  /** @type {number[]} */
  const chosen = [];
  for (const { column, roundness } of candidates) {
    if (!roundness && chosen.length >= 3 && spacing > 1) break;
    if (chosen.every((other) => Math.abs(other - column) >= spacing)) chosen.push(column);
  }
  return chosen.sort((a, b) => a - b);
}
