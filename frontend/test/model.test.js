import assert from "node:assert/strict";
import { test } from "node:test";
import { fromFields, toFields } from "../src/model/choice.js";
import { describeSpread, harmlessKindsAt, inspectedDevice, shortNames } from "../src/model/devices.js";
import { age, magnitude, matcher } from "../src/model/format.js";
import { verdictAsMarkdown } from "../src/model/markdown.js";
import { mentionsIn } from "../src/model/mentions.js";
import { compareSettings } from "../src/model/settings.js";
import { buildTree, pathTo, visibleLines } from "../src/model/tree.js";

test("a choice and a view survive the URL, and nonsense in it is passed over", () => {
  const choice = { run: "a b&c=#é", device: "", tensor: "x/y@output.1", attempt: 2, step: 0, other_attempt: 1 };
  const view = { runs: "lr>=1 a&b", sort: "setting:lr", reversed: true, sweep: true };
  assert.deepEqual(fromFields(new URLSearchParams(String(toFields(choice, { ...view, tensors: "" })))), {
    choice,
    view,
  });
  const mangled = new URLSearchParams("step=-1&attempt=x&from=&colour=red&grouped=no");
  assert.deepEqual(fromFields(mangled), { choice: {}, view: {} });
});

test("magnitudes have two digits", () => {
  assert.deepEqual([0, 0.0004, 0.256, 1234, 65504, 3.4e38].map(magnitude), [
    "0",
    "4e-4",
    "0.26",
    "1,200",
    "6.6e4",
    "3.4e38",
  ]);
});

test("a filter is a regular expression, or plain text where it has to be", () => {
  assert.ok(matcher("^BLOCK\\d")("block2"));
  assert.ok(matcher("params[0]")("state.params[0]"));
  assert.ok(matcher("f(")("f(x)"));
  assert.ok(!matcher("f(")("g(x)"));
});

const rowsOf = (phase, ...names) => names.map((name) => ({ name, phase, key: `${name}@${phase}`, occurrence: 0 }));
const outline = (lines) => lines.map(({ branch, path }) => " ".repeat(Math.max(0, path.length - 1)) + branch.label);

test("modules group without leaving execution order", () => {
  const rows = [
    ...rowsOf("forward", "net.a.x", "net.a.y", "net.a", "net.b", "shared", "net.c"),
    ...rowsOf("update", "m/n/kernel", "m/n/bias", "m/n/gain"),
  ];
  const tree = buildTree(rows);
  const lines = visibleLines(tree, () => true);
  assert.deepEqual(outline(lines), [
    "net",
    " a",
    "  x",
    "  y",
    "  a",
    " b",
    "shared",
    "net.c",
    "m/n",
    " kernel",
    " bias",
    " gain",
  ]);
  assert.deepEqual(
    lines.filter(({ type }) => type === "tensor").flatMap(({ branch }) => branch.rows),
    rows,
  );
  assert.deepEqual(
    pathTo(tree, rows[1]).map(({ label }) => label),
    ["forward", "net", "a"],
  );
  assert.deepEqual(outline(visibleLines(tree, () => false)), ["forward", "update"]);
});

test("odd names neither lose a row nor recurse for ever", () => {
  const rows = rowsOf(
    null,
    "",
    "/",
    "//",
    "///a",
    "a",
    "a",
    "a",
    "a/",
    "a.b/c",
    "a.b/d",
    "a.b/e",
    "a.b",
    "..",
    "...",
    "....",
  );
  const lines = visibleLines(buildTree(rows), () => true).filter(({ type }) => type === "tensor");
  assert.deepEqual(
    lines.flatMap(({ branch }) => branch.rows),
    rows,
  );
});

test("devices are told apart by the numbers that differ", () => {
  assert.deepEqual(shortNames(["worker0/GPU:0", "worker12/GPU:0"]), ["0", "12"]);
  assert.deepEqual(shortNames(["worker0/GPU:0", "worker1/GPU:3"]), ["0.0", "1.3"]);
  assert.deepEqual(shortNames(["CPU:0", "GPU:0"]), ["CPU:0", "GPU:0"]);
});

test("devices that tie are counted together, and the first bad one is inspected", () => {
  const device = (name, step) => ({
    device: name,
    spans: step ? [[step, 9, 1]] : [[0, 9, 0]],
    first_bad: step && [step, step, 1],
  });
  const devices = [device("a", null), device("b", 5), device("c", 4), device("d", 4)];
  assert.equal(describeSpread(devices), "First on 2 devices at step 4; 1 more from step 5; never on 1.");
  assert.equal(inspectedDevice(devices, "", [4, 4]).device, "c");
  assert.equal(inspectedDevice(devices, "a", [4, 4]).device, "a");
});

test("a setting may have any name", () => {
  const { different, same } = compareSettings({ constructor: 1, lr: 2 }, { lr: 2 });
  assert.deepEqual([different, same.length], [[{ key: "constructor", ours: 1, theirs: undefined }], 1]);
});

test("nothing of the user's leaves the code in the Markdown", () => {
  const run = {
    run: "`a`\n# b",
    status: "failed",
    verdict: "in ```\n<b>",
    origin: null,
    settings: { "</details>": "\x1b[2J" },
  };
  const markdown = verdictAsMarkdown({ ...run, forecasts: [], facts: ["f"], advice: ["h"] });
  assert.deepEqual(markdown.split("\n\n"), [
    "**NaN report** for `` `a`\\u000a# b ``: failed",
    "````text\nin ```\\u000a<b>\nnote: f\nhelp: h\n````",
    "<details><summary>Settings</summary>",
    "```text\n</details>: \\u001b[2J\n```",
    "</details>\n",
  ]);
});

test("a note's tensors and steps are found, and its ordinary words are left alone", () => {
  const row = (name, role = "output") => ({ name, role, key: `${name}@${role}` });
  const rows = [row("a/b"), row("a/b.c"), row("2"), row("value"), row("batch"), row("loss", "loss"), row("f(x)")];
  const grid = { rows: [...rows, row("w.k", "gradient"), row("w.k", "weight")], first: [0], last: [2000] };
  const found = (note) => {
    const parts = mentionsIn(note, grid);
    assert.equal(parts.map(({ text }) => text).join(""), note);
    return parts.flatMap(({ row, step }) => row?.key ?? step ?? []);
  };
  assert.deepEqual(found("it spread to a/b.c, a/b, a/bc and f(x)."), ["a/b.c@output", "a/b@output", "f(x)@output"]);
  assert.deepEqual(found("the gradient of w.k, then w.k"), ["w.k@gradient", "w.k@weight"]);
  assert.deepEqual(found("the loss showed it at step 1,234, 12 steps before step 2,001"), ["loss@loss", 1234]);
  assert.deepEqual(found("the value lies in row 2 of batch 84"), []);
  assert.deepEqual(found("it spread to layer 2 and value"), ["2@output", "value@output"]);
});

test("the Markdown has the user's line, the library's, and the whole stack apart", () => {
  const frame = (file) => ({ file, line: 1, function: "f", code: "g()" });
  const origin = { caller: frame("own.py"), source: frame("lib.py"), stack: ["own.py", "mid.py", "lib.py"].map(frame) };
  const empty = { settings: {}, forecasts: [], facts: [], advice: [] };
  const [verdict, stack] = verdictAsMarkdown({ run: "r", verdict: "v", origin, ...empty }).split("Stack");
  assert.deepEqual(verdict.match(/\w+\.py/g), ["own.py", "lib.py"]);
  assert.deepEqual(stack.match(/\w+\.py/g), ["own.py", "mid.py", "lib.py"]);
});

test("a mask stays harmless beside a new NaN, but -Inf that does harm alone does not", () => {
  const [nan, neginf, harmless] = [1, 4, 16];
  const after = (before, kinds) => {
    const spans = [before, kinds].map((kinds, step) => [step, step, kinds]);
    return harmlessKindsAt({ spans }, 1);
  };
  assert.equal(after(0, neginf | harmless), neginf);
  assert.equal(after(neginf | harmless, nan | neginf), neginf);
  assert.equal(after(neginf | harmless, neginf), 0);
  assert.equal(after(0, nan | neginf), 0);
});

test("an age is given in one unit", () => {
  assert.deepEqual(
    [-5, 1.5, 119, 150, 3000].map((minutes) => age(minutes * 60_000)),
    ["less than a minute ago", "1 minute ago", "119 minutes ago", "2 hours ago", "2 days ago"],
  );
});
