"""Runs of which not everything was read: tripwires, and steps that were missed."""

import base64
import zlib

import numpy as np
import pytest
from playwright.sync_api import expect

import tb_nanplugin
from tb_nanplugin._records.history.sheet import Windows
from tb_nanplugin._records.history.unread import UNCOUNTED, steps_in_full
from tb_nanplugin._records.kinds import NAN, NEGINF
from tb_nanplugin._records.model import Progress
from tb_nanplugin._surfaces.plugin.harmless import HARMLESS
from tests.dashboard.pages import Page
from tests.dashboard.servers import tensorboard, wait_for_report
from tests.dashboard.simulated import MASKED, ORIGIN, simulate
from tests.dashboard.test_routes import KEY, from_files

EVERY, FAIL_AT, MISSED = 16, 2101, (700, 1030, 1031, 1032)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    path = tmp_path_factory.mktemp("coverage")
    simulate(path / "sparse", FAIL_AT + 5, fail_at=FAIL_AT, every=EVERY, blocks=2)
    simulate(path / "other-grid", 2200, every=5, blocks=2)
    simulate(path / "missed", 1100, missed=MISSED, overflows=(20,), blocks=2)
    return path


@pytest.fixture(scope="module")
def served(logs):
    with tensorboard("--logdir", logs) as server:
        wait_for_report(server, logs)
        yield server


def grid_of(logs, run):
    """The answer, and by each row's key whether its cells are recorded, and their kinds."""
    grid = from_files(logs)("grid", run=run, attempt=1, split="train")
    cells = np.frombuffer(zlib.decompress(base64.b64decode(grid["cells"])), np.uint8).reshape(3, len(grid["rows"]), -1)
    keys = [row["key"] for row in grid["rows"]]
    return grid, dict(zip(keys, cells.any(axis=0), strict=True)), dict(zip(keys, cells[2], strict=True))


def test_an_output_has_a_cell_exactly_where_it_was_read(logs):
    grid, recorded, _ = grid_of(logs, "sparse")
    columns = map(range, grid["first"], np.array(grid["last"]) + 1)
    read = [sum(step % EVERY == 0 or step >= FAIL_AT for step in steps) for steps in columns]
    assert grid["in_full"] == read
    for row in grid["rows"]:
        assert row["inner"] == (row["role"] == "output")
        assert recorded[row["key"]].tolist() == [count > 0 or not row["inner"] for count in read]


def test_a_mask_that_was_seldom_read_is_still_harmless_in_the_failing_step(logs):
    grid, recorded, kinds = grid_of(logs, "sparse")
    key, steps = f"{MASKED}@output", np.array(grid["first"])
    assert set(kinds[key][recorded[key] & (steps <= FAIL_AT)]) == {NEGINF | HARMLESS}
    assert kinds[key][steps == FAIL_AT] == NEGINF | HARMLESS
    assert set(kinds[key][steps > FAIL_AT]) == {NAN}


@pytest.mark.parametrize(("run", "key"), [("sparse", KEY), ("sparse", f"{MASKED}@output"), ("missed", "loss@loss")])
def test_the_devices_panel_agrees_with_the_heat_map(logs, run, key):
    grid, recorded, kinds = grid_of(logs, run)
    (device,) = from_files(logs)("devices", run=run, attempt=1, split="train", tensor=key)["devices"]
    shown = {step: found for first, last, found in device["spans"] for step in range(first, last + 1)}
    assert [shown.get(step) for step in grid["first"]] == np.where(recorded[key], kinds[key], None).tolist()


def test_a_missed_step_is_cut_out_of_the_window_around_it(logs):
    grid, recorded, _ = grid_of(logs, "missed")
    assert [step for i in grid["missed"] for step in range(grid["first"][i], grid["last"][i] + 1)] == list(MISSED)
    assert all(np.flatnonzero(~row).tolist() == grid["missed"] for row in recorded.values())


def test_the_verdict_counts_the_pale_rows(logs):
    _, _, kinds = grid_of(logs, "missed")
    pale = [key for key, row in kinds.items() if (row & HARMLESS).any()]
    (run,) = tb_nanplugin.report(logs / "missed").runs
    assert len(pale) == 3
    assert sorted(f"{value.tensor}@{value.role}" for value in run.harmless) == sorted(pale)


def test_twins_that_read_different_steps_do_not_part_for_that(logs):
    parting = from_files(logs)("parting", run="sparse", other="other-grid")
    assert {departure["key"] for departure in parting["departures"]} <= {KEY}
    assert "only where both runs read them" in parting["text"]


def test_steps_between_the_runs_that_were_kept_are_not_counted():
    columns = Windows(np.array([0, 8, 50, 100, 101, 130, 200]), np.array([7, 15, 60, 100, 107, 140, 200]))
    runs = {"read_in_full": ((0, 9, 1), (100, 124, 8)), "tripwire_steps": 9, "last_trained_step": 150}
    whole, thinned = (Progress(0.0, steps_in_full=count, **runs) for count in (14, 20))
    assert steps_in_full(whole, "train", columns).tolist() == [8, 2, 0, 1, 0, 0, UNCOUNTED]
    assert steps_in_full(thinned, "train", columns).tolist() == [8, UNCOUNTED, UNCOUNTED, 1, 0, 0, UNCOUNTED]


def test_the_page_says_what_was_read_when(tab, served):
    page = Page.alone(tab, served, run="sparse", step=FAIL_AT - 1)
    expect(page.cell).to_contain_text(f"{ORIGIN} (output), step 2,100, GPU:0: not read")
    expect(page.devices.locator("tbody tr")).to_have_text(["GPU:0not read2,101"])
    expect(page.frame.locator(".legend.coverage")).to_contain_text("read in some of the cell's steps")
    assert page.trend.locator(".series.ours").first.get_attribute("d").count("L") >= 3
    assert not page.accessibility_faults()

    page = Page.alone(tab, served, run="other-grid", tensor=KEY, step=2050)
    expect(page.cell).to_contain_text("finite where read (3 of these 16 steps)")
    expect(page.mask).to_contain_text("finite where read (3 of these 16 steps)")
    expect(page.devices).to_contain_text("finite where read")


def test_the_page_shows_missed_steps_and_calls_a_gradient_a_gradient(tab, served):
    page = Page.alone(tab, served, run="missed", tensor="loss@loss", step=700)
    expect(page.cell).to_contain_text("step 700, all devices: could not be read")
    row = page.runs.filter(has_text="missed")
    expect(row).to_contain_text("unknownsome steps could not be read")
    expect(row.locator(".time-line .missed")).to_have_count(2)
    assert page.pixels("warning") > 100
    page.click("Incidents", role="tab")
    expect(page.frame.get_by_role("table", name="Harmless values")).to_contain_text("the gradient of block0/attn/qkv/")
