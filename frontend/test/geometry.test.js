import assert from "node:assert/strict";
import { test } from "node:test";
import { columnAt, joinColumns, joinRows } from "../src/model/grid.js";
import { HARMLESS } from "../src/model/kinds.js";
import { badSlices, cutSlice, firstBadSlice, indexText, nextBadSlice, turned } from "../src/model/mask.js";
import { decadesOf, labelledColumns, roundTicks } from "../src/model/scale.js";
import { binEdges, within, zoomed } from "../src/model/zoom.js";

/** Runs a check on seeded random whole numbers, each below the bound that it asks for. */
function property(name, check) {
  let seed = 1;
  const below = (bound) => {
    seed = (seed * 48271) % 2147483647;
    return seed % bound;
  };
  test(name, () => {
    for (let round = 0; round < 300; round++) check(below);
  });
}

const cellsOf = (kinds) => ({ kinds: Uint8Array.from(kinds), codes: new Uint16Array(kinds.length) });

property("one bad cell shows in exactly one bin, at any zoom and width", (below) => {
  const columns = 1 + below(4000);
  const zoom = within(below(columns), 1 + below(columns), columns);
  const bad = zoom.start + below(zoom.count);
  const cells = cellsOf(Array.from({ length: columns }, (_, column) => (column === bad ? 2 : 0)));
  const edges = binEdges(zoom, below(400));
  const bins = edges.slice(1).map((stop, index) => joinColumns(cells, edges[index], stop));
  assert.deepEqual(
    bins.filter(({ kinds }) => kinds),
    [{ code: 0, kinds: 2, column: bad }],
  );
});

test("joined cells take the earliest harmful kind", () => {
  assert.deepEqual(joinColumns(cellsOf([0, 4 | HARMLESS, 2, 1]), 0, 4), { code: 0, kinds: 2, column: 2 });
  const joined = joinRows([cellsOf([4 | HARMLESS, 4 | HARMLESS, 2]), cellsOf([0, 1, 1])], 3);
  assert.deepEqual([...joined.kinds], [4 | HARMLESS, 1, 2]);
});

property("zooming keeps its pivot in view, and reaches both one column and all", (below) => {
  const columns = 1 + below(4000);
  const pivot = below(columns);
  let zoom = within(0, columns, columns);
  for (const [factor, count] of [
    [0.8, 1],
    [1.2, columns],
  ]) {
    for (let turn = 0; turn < 60; turn++) {
      zoom = zoomed(zoom, factor, pivot, columns);
      assert.ok(0 <= zoom.start && zoom.start <= pivot && pivot < zoom.start + zoom.count);
      assert.ok(zoom.start + zoom.count <= columns);
    }
    assert.equal(zoom.count, count);
  }
});

test("a step finds its column", () => {
  assert.deepEqual(
    [0, 5, 9, 10, 99].map((step) => columnAt({ first: [5, 6, 10] }, step)),
    [0, 0, 1, 2, 2],
  );
});

property("a mask opens on its bad element, which stays in the slice as the axes turn", (below) => {
  const shape = Array.from({ length: 1 + below(4) }, () => 1 + below(5));
  const index = shape.map(below);
  const cells = new Uint8Array(shape.reduce((a, b) => a * b));
  cells[index.reduce((sum, at, axis) => sum * shape[axis] + at, 0)] = 1;
  const mask = { shape, cells };
  const opened = firstBadSlice(mask);
  for (const slice of shape.length > 1 ? [opened, turned(opened, "down", below(shape.length))] : [opened]) {
    const cut = cutSlice(mask, slice);
    assert.equal(cut.cells.indexOf(1), (index[slice.down] ?? 0) * cut.width + index[slice.across]);
  }
});

test("the bad slices are visited in turn", () => {
  const mask = { shape: [4, 2, 2], cells: Uint8Array.from({ length: 16 }, (_, i) => Number([5, 6, 12].includes(i))) };
  const second = nextBadSlice(mask, firstBadSlice(mask));
  assert.deepEqual([badSlices(mask, second).length, second.at[0], nextBadSlice(mask, second).at[0]], [2, 3, 1]);
  assert.deepEqual([indexText(3, 1, 9), indexText(2, 4, 9)], ["3", "8:9"]);
});

test("axes have round ticks, and show the dtype's limit only when it is near", () => {
  assert.deepEqual(roundTicks(373, 428, 4), [380, 400, 420]);
  assert.deepEqual(decadesOf([2, 900], 65504), [0, 5]);
  assert.deepEqual(decadesOf([0, 2, 900], 3.4e38), [0, 3]);
  const steps = Array.from({ length: 30 }, (_, column) => 97 + column);
  assert.deepEqual(
    labelledColumns(steps, { start: 0, count: 30 }, 8).map((column) => steps[column]),
    [100, 110, 120],
  );
});
