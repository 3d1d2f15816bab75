"""`watch(logdir).record`, with no framework."""

import numpy as np
import pytest

import tb_nanplugin
from tb_nanplugin._records.history.windows import unpack
from tb_nanplugin._records.model import Counts, History
from tests.core.helpers import INF, NAN, bulk_records, only_run, warnings, where


def record_all(logdir, *calls):
    """Each call is (name, value, step), and maybe a device."""
    with tb_nanplugin.watch(logdir) as watcher:
        for call in calls:
            watcher.record(*call)
    return only_run(logdir)


def test_a_record_holds_exact_counts_and_is_on_disk_before_close(tmp_path):
    array = np.zeros((2, 3, 4), np.float16)
    array[1, 0, 2:], array[1, 2, 0] = -INF, NAN
    with tb_nanplugin.watch(tmp_path) as watcher:
        watcher.record("pressure", array, step=7, device="node3")
        run = only_run(tmp_path)
    origin = run.origin
    assert (run.status, where(run), origin.phase) == ("failed", (7, "pressure", "node3"), None)
    assert (origin.counts, origin.dtype) == (Counts(nan=1, neginf=2), "float16")
    assert (origin.shape, origin.first_index) == ([2, 3, 4], [1, 0, 2])


def test_a_step_ends_when_a_name_comes_again(tmp_path):
    values = [("u", 1.0), ("v", 1.0), ("u", 1.0), ("v", 1.0), ("u", 1.0), ("v", NAN)]
    assert where(record_all(tmp_path, *values)) == (2, "v", "CPU:0")


def test_within_a_step_the_first_that_was_logged_is_the_origin(tmp_path):
    run = record_all(tmp_path, ("a", 1.0, 0), ("z", 1.0, 0), ("z", INF, 1), ("a", NAN, 1))
    assert (where(run), len(run.incidents)) == ((1, "z", "CPU:0"), 1)


def test_devices_that_tie_are_listed(tmp_path):
    calls = [("u", NAN if step == 2 and node else 1.0, step, f"node{node}") for step in range(3) for node in range(3)]
    assert record_all(tmp_path, *calls).origin.devices == ["node1", "node2"]


def test_sampled_steps_give_a_range(tmp_path):
    run = record_all(tmp_path, ("u", 1.0, 390), ("u", 1.0, 400), ("u", NAN, 410))
    assert (run.origin.step, run.origin.step_range) == (410, [401, 410])


def test_an_earlier_step_that_comes_late_is_still_the_first(tmp_path):
    run = record_all(tmp_path, ("u", NAN, 9), ("u", NAN, 10), ("u", NAN, 4), ("u", 1.0, 3))
    assert (run.status, run.origin.step) == ("failed", 4)


def test_a_finite_earlier_step_that_comes_late_is_no_recovery(tmp_path):
    assert record_all(tmp_path, ("u", NAN, 9), ("u", 1.0, 8), ("u", 1.0, 9)).status == "failed"


def test_a_bad_earlier_step_that_comes_late_has_already_recovered(tmp_path):
    run = record_all(tmp_path, ("u", 1.0, 0), ("u", 1.0, 2), ("u", 1.0, 3), ("u", NAN, 1))
    assert (run.status, run.origin.step) == ("recovered", 1)


def test_a_value_that_heals_does_not_hide_one_that_lasts(tmp_path):
    calls = [("f1", NAN, 2), ("f1", 1.0, 3), ("loss", 1.0, 49), ("loss", NAN, 50), ("f1", NAN, 50)]
    run = record_all(tmp_path, *calls)
    assert (run.status, where(run), len(run.incidents)) == ("failed", (50, "loss", "CPU:0"), 2)


def test_expected_kinds_are_benign_and_others_are_not(tmp_path):
    with tb_nanplugin.watch(tmp_path) as watcher:
        watcher.record("scores", [0.0, -INF], expected=("-inf",))
        assert only_run(tmp_path).status == "benign"
        watcher.record("scores", [-INF, INF], expected="-inf")
    run = only_run(tmp_path)
    assert (run.status, run.origin.step, run.origin.kind) == ("failed", 1, "+inf")


def test_the_first_index_passes_over_expected_values(tmp_path):
    with tb_nanplugin.watch(tmp_path) as watcher:
        watcher.record("scores", [-INF, 0.0, NAN], expected="-inf")
    assert only_run(tmp_path).origin.first_index == [2]


@pytest.mark.parametrize("data", ["text", [None], {"a": 1}, [[1], [1, 2]], object(), np.array(["2020"], "datetime64")])
def test_what_is_no_array_of_numbers_is_a_type_error_that_names_the_record(tmp_path, data):
    with tb_nanplugin.watch(tmp_path) as watcher, pytest.raises(TypeError, match=r"record\('pressure'\)"):
        watcher.record("pressure", data)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"step": -1}, "count from 0"), ({"step": 1.5}, "whole number"), ({"expected": "inf"}, '"-inf"')],
)
def test_a_bad_argument_says_what_to_give(tmp_path, arguments, message):
    with tb_nanplugin.watch(tmp_path) as watcher, pytest.raises((TypeError, ValueError), match=message):
        watcher.record("u", 1.0, **arguments)


@pytest.mark.parametrize(
    "options", [{"on_nan": "halt"}, {"replay": "yes"}, {"capsule": 1}, {"hparams": [1]}, {"initial_step": -2}]
)
def test_a_bad_option_is_named(tmp_path, options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))}= got"):
        tb_nanplugin.watch(tmp_path, **options)


def test_a_closed_watcher_refuses(tmp_path):
    watcher = tb_nanplugin.watch(tmp_path)
    watcher.close()
    with pytest.raises(ValueError, match="closed"):
        watcher.record("u", 1.0)


def test_the_largest_step_can_be_recorded(tmp_path):
    assert record_all(tmp_path, ("u", 1.0, 0), ("u", NAN, 2**63 - 1)).origin.step == 2**63 - 1


@pytest.mark.parametrize("before", [True, False])
def test_notes_are_kept_for_the_bad_step_only(tmp_path, before):
    with tb_nanplugin.watch(tmp_path) as watcher:
        for step in range(6):
            if before:
                watcher.note(shard=f"shard-{step}")
            watcher.record("u", NAN if step == 3 else 0)
            if not before:
                watcher.note(shard=f"shard-{step}")
    assert only_run(tmp_path).origin.notes == {"shard": "shard-3"}
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*tfevents*"))
    assert b"shard-3" in written
    assert b"shard-2" not in written


def test_each_incident_is_announced_once(tmp_path, caplog):
    record_all(tmp_path, *[(name, NAN if step % 2 else 1.0, step) for step in range(20) for name in "uv"])
    (message,) = warnings(caplog)
    assert "first NaN at step 1 in u on CPU:0" in message


def test_history_keeps_each_windows_worst_and_the_lead_up_step_by_step(tmp_path):
    sizes = np.ones(3000)
    sizes[1501], sizes[-1] = 50.0, NAN
    record_all(tmp_path, *[("u", size, step) for step, size in enumerate(sizes)])
    windows = {
        (first, last): magnitude
        for grid in map(unpack, bulk_records(tmp_path, History))
        for first, last, magnitude in zip(grid.first_steps, grid.last_steps, grid.magnitudes[0], strict=True)
    }
    (spike,) = [window for window, magnitude in windows.items() if magnitude > 2]
    assert spike[0] <= 1501 <= spike[1] > spike[0]
    assert windows[spike] == pytest.approx(50, rel=0.012)
    assert {(step, step) for step in range(2999 - 64, 3000)} <= windows.keys()
    assert {step for first, last in windows for step in range(first, last + 1)} == set(range(3000))
