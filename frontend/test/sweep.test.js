import assert from "node:assert/strict";
import { test } from "node:test";
import { shortRunNames } from "../src/model/names.js";
import { settingAxis, spreadOut, stepAxis } from "../src/model/plot.js";
import { runFilter } from "../src/model/run-filter.js";
import { arrange } from "../src/model/runs.js";

const shorten = (...names) => [...shortRunNames(names).values()];
const grid = (name) => [0.3, "1e-3"].flatMap((lr) => [16, 32].map((width) => name(lr, width)));

test("long names keep what differs, wherever it lies", () => {
  for (const [name, first] of [
    [(lr, width) => `mlp_regression_sweep_2026-12-25_lr=${lr}_width=${width}`, "…lr=0.3_width=16"],
    [(lr, width) => `mlp_regression_sweep_lr_${lr}_width_${width}`, "…lr_0.3_width_16"],
    [(lr, width) => `mlp-regression-sweep-lr${lr}-w${width}`, "…lr0.3-w16"],
    [(lr, width) => `lr=${lr},width=${width}/lightning_logs/version_0`, "lr=0.3,width=16/…"],
    [(lr, width) => `lr=${lr}_model=resnet50_data=imagenet_w=${width}`, "lr=0.3…w=16"],
    [(lr, width) => `sweep/lr=${lr}_w=${width}`, "sweep/lr=0.3_w=16"],
  ]) {
    const labels = shorten(...grid(name));
    assert.equal(labels[0], first);
    assert.match(labels[3], /1e-3.*32/);
  }
});

test("a sweep among other runs is shortened too, and two sweeps stay apart", () => {
  const sweep = (title) => grid((lr, width) => `${title}_regression_sweep_2026-12-25_lr=${lr}_width=${width}`);
  assert.deepEqual(shorten("baseline", ...sweep("mlp")).slice(0, 2), ["baseline", "…lr=0.3_width=16"]);
  assert.deepEqual(shorten(...sweep("mlp"), ...sweep("cnn")).slice(3, 5), [
    "mlp…lr=1e-3_width=32",
    "cnn…lr=0.3_width=16",
  ]);
  const odd = ["", ".", "a".repeat(40), `${"a".repeat(40)}_`, `${"a".repeat(40)}_b`, ...sweep("mlp"), ...sweep("cnn")];
  assert.equal(new Set(shorten(...odd)).size, odd.length);
});

const run = (name, settings, origin = null) => ({ run: name, status: origin ? "failed" : "finite", origin, settings });
const ROWS = [
  run("r10_lr=3_w=2", { "optimizer.lr": 3, name: "Adam W" }, { step: 5, tensor: "b", device: "CPU:0" }),
  run("r9", { "optimizer.lr": 0.001, name: "sgd" }, { step: 1200, tensor: "attn", device: "CPU:0" }),
  run("r1", { "optimizer.lr": 20, name: null }),
  run("r2", {}),
];
const KEYS = ["optimizer.lr", "name"];

test("the filter knows settings, outcomes and names", () => {
  for (const [text, kept] of Object.entries({
    "lr>=3": "r10 r1",
    "lr ≥ 3 and status = failed": "r10",
    "lr=1e-3,20": "r9 r1",
    "lr<3": "r9",
    "name!=SGD": "r10 r1 r2",
    'name="adam w"': "r10",
    "step>1,000": "r9",
    "^r[12]$ lr>0": "r1",
    attn: "r9",
    "lr=3_w": "r10",
    "w=2": "r10",
    "lr>": "r10 r9 r1 r2",
    "constructor=1": "",
  })) {
    const names = ROWS.filter(runFilter(text, KEYS).accepts).map(({ run }) => run.split("_")[0]);
    assert.equal(names.join(" "), kept, text);
  }
  assert.deepEqual(runFilter("depth>2 lr>1", KEYS).unknown, ["depth"]);
});

test("runs with nothing to be sorted by come last whichever way the table is sorted", () => {
  const order = (sort, reversed) =>
    arrange({ rows: ROWS, keys: KEYS }, { sort, reversed })[0].runs.map(({ run }) => run.split("_")[0]);
  assert.deepEqual(order("step", true), ["r9", "r10", "r1", "r2"]);
  assert.deepEqual(order("tensor", false), ["r9", "r10", "r1", "r2"]);
  assert.deepEqual(order("run", false), ["r1", "r2", "r9", "r10"]);
  assert.deepEqual(order("setting:optimizer.lr", true), ["r1", "r10", "r9", "r2"]);
});

test("few values get a band each, and many numbers a scale", () => {
  const labels = ({ ticks }) => ticks.map(({ label }) => label);
  assert.deepEqual(labels(settingAxis([10, undefined, "auto", 2, 10], 400)), ["2", "10", "auto", "not recorded"]);
  const rates = settingAxis([0, ...Array.from({ length: 21 }, (_, i) => 10 ** (-4 + i / 5))], 524);
  assert.deepEqual(labels(rates), ["0", "1e-4", "0.001", "0.01", "0.1", "1"]);
  assert.deepEqual(
    rates.ticks.map(({ at }) => Math.round(at)),
    [12, 112, 212, 312, 412, 512],
  );
  const dropouts = Array.from({ length: 20 }, (_, i) => 0.09 + i / 75);
  assert.deepEqual(labels(settingAxis(dropouts, 300)), ["0.1", "0.15", "0.2", "0.25", "0.3"]);
  assert.deepEqual(labels(stepAxis([7, undefined, 7], 200)), ["7", "no harm seen"]);
});

test("marks neither overlap nor leave their band or their step", () => {
  const [across, up] = [settingAxis(["a", "b"], 800), stepAxis([3, 90, undefined], 240)];
  const steps = [...Array(12).fill(3), 4, 5, 6, 90, ...Array(40).fill(undefined)];
  const spots = steps.map((step) => [across.spotOf("b"), up.spotOf(step)]);
  const { centres, crowded } = spreadOut(spots, [16, 16]);
  assert.ok(!crowded);
  centres.forEach(([x, y], index) => {
    assert.ok(x > 400 && x < 800 && Math.abs(y - spots[index][1].at) <= spots[index][1].room / 2);
    assert.ok(centres.slice(0, index).every(([u, v]) => Math.abs(x - u) >= 16 || Math.abs(y - v) >= 16));
  });
  assert.ok(spreadOut(spots, [60, 16]).crowded);
});
