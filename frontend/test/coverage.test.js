import assert from "node:assert/strict";
import { test } from "node:test";
import { coverageOf, whereRead } from "../src/model/coverage.js";

const grid = {
  first: [0, 1, 2, 10, 18, 19],
  last: [0, 1, 9, 17, 18, 26],
  missed: new Set([4]),
  inFull: [1, 0, 8, 2, 0, -1],
};

test("a cell is whole only if each of its steps was read", () => {
  const columns = [...grid.first.keys()];
  const inner = columns.map((column) => coverageOf(grid, { inner: true }, column));
  assert.deepEqual(inner, ["whole", "partial", "whole", "partial", "missed", "partial"]);
  assert.deepEqual([coverageOf(grid, {}, 0, 4), coverageOf(grid, {}, 0, 6)], ["whole", "missed"]);
  assert.equal(coverageOf(grid, { inner: true }, 0, 3), "partial");
});

test("a count that the records do not give is not made up", () => {
  const texts = [2, 3, 5].map((column) => whereRead(grid, { inner: true }, column));
  assert.deepEqual(texts, ["", " where read (2 of these 8 steps)", " where read (perhaps not in each step)"]);
});
