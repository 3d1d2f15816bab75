"""Two real processes under torchrun, with gloo. Rank 1 makes the value."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from torch import nn

from tests.on_torch.helpers import batches, place, run_in, watched

WRAPPERS = ["ddp", "fsdp2", "fsdp1"]
CULPRIT = 1
GUARDS = ["stop", "raise", "skip"]
BIRTHS = {"forward": ("mine", "aten.log"), "backward": ("Edge", "SqrtBackward0")}
TRIPWIRES = [f"tripwire-{fault}-{on_nan}" for fault in BIRTHS for on_nan in ("continue", "skip")]
ACCUMULATIONS = [
    f"accumulating-{wrapper}-{fault}-{on_nan}"
    for wrapper in ("ddp", "fsdp2")
    for fault, on_nan in [("forward", "skip"), ("backward", "continue")]
]
SCENARIOS = [
    *TRIPWIRES,
    *ACCUMULATIONS,
    *(f"{wrapper}-{fault}-continue" for wrapper in WRAPPERS for fault in ("none", "forward", "backward")),
    *(f"{wrapper}-forward-{on_nan}" for wrapper in WRAPPERS for on_nan in GUARDS),
    "ddp-backward-skip",
    "fsdp2-backward-skip",
    "unreplayed-forward",
    "unreplayed-backward",
    "fsdp2-update-raise",
    *(f"apart-{case}-skip" for case in ("alone", "join", "absent", "late")),
    "lightning",
]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory, root = tmp_path_factory.mktemp("ranks"), Path(__file__).parents[2]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launch += ["--master-port=29500", "-m", "tests.on_torch.on_ranks", str(directory), *SCENARIOS]
    # torchrun's store listens on every interface, so the ranks get a network that has nothing but loopback.
    assert shutil.which("unshare"), "these tests need `unshare` from util-linux"
    isolated = ["unshare", "-rn", sys.executable, "-m", "tests.on_torch.loopback", *launch]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(isolated, cwd=root, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return directory


@pytest.fixture(scope="module")
def results(directory):
    ranks = [json.loads((directory / f"rank{rank}.json").read_text()) for rank in range(2)]
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


def test_no_scenario_has_a_fault_of_ours_or_leaves_anything_behind(results):
    for name in SCENARIOS:
        for rank in results[name]:
            assert not rank["leftovers"] and not [line for line in rank["said"] if "training goes on" in line], name


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_healthy_run_is_finite_and_says_whether_it_can_replay(directory, results, wrapper):
    run = run_in(directory / f"{wrapper}-none-continue")
    assert (run.status, run.setting["replicas"], len(run.attempts)) == ("finite", 2, 1)
    said = results[f"{wrapper}-none-continue"][0]["said"]
    assert sum("there will be no replay" in line for line in said) == (wrapper == "fsdp1")


def test_ddp_is_bit_identical(results):
    assert results["ddp-none-continue"][0]["weights"] == results["unwatched"][0]["weights"]


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_the_rank_that_made_the_value_is_named(directory, results, wrapper, fault):
    run = run_in(directory / f"{wrapper}-{fault}-continue")
    origin = run.origin
    assert (origin.step, origin.phase, origin.rank, origin.devices) == (3, fault, 1, ["worker1/CPU:0"])
    assert (run.status, len(run.incidents)) == ("failed", 1)
    expected = BIRTHS[fault]
    if wrapper != "fsdp1":
        assert (origin.tensor, origin.op) == expected
    else:
        assert (origin.tensor.partition(".")[0], origin.replay) == (
            "mine" if fault == "forward" else "first",
            "unavailable",
        )
    innocent = results[f"{wrapper}-{fault}-continue"][0]["said"]
    assert not [line for line in innocent if "first NaN" in line]


@pytest.mark.parametrize(
    "name",
    [name for name in SCENARIOS if name.endswith(tuple(GUARDS)) and "ward" in name and name not in ACCUMULATIONS],
)
def test_on_nan_acts_on_all_ranks_together(directory, results, name):
    for rank in results[name]:
        assert (rank["finite"], rank["updates"]) == (True, 5 if name.endswith("skip") else 3)
        assert rank["ended"].startswith("raised" if name.endswith("raise") else "normally")
    run = run_in(directory / name)
    assert (run.origin.step, run.origin.devices, len(run.incidents)) == (3, ["worker1/CPU:0"], 1)


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_a_joint_replay_leaves_no_trace(directory, results, fault):
    assert run_in(directory / f"fsdp2-{fault}-skip").origin.replay == "reproduced"
    for replayed, plain in zip(results[f"fsdp2-{fault}-skip"], results[f"unreplayed-{fault}"], strict=True):
        assert (replayed["weights"], replayed["buffers"]) == (plain["weights"], plain["buffers"])


@pytest.mark.parametrize("name", TRIPWIRES + ACCUMULATIONS)
def test_between_full_reads_and_in_accumulation_the_rank_and_the_line_are_named(directory, results, name):
    run, (*_, fault, on_nan) = run_in(directory / name), name.split("-")
    step, micro_batch = (3, None) if name in TRIPWIRES else (1, 1)
    assert (place(run.origin), run.origin.micro_batch) == ((step, fault, *BIRTHS[fault]), micro_batch)
    assert (run.origin.devices, len(run.incidents)) == (["worker1/CPU:0"], 1)
    assert run.status == ("recovered" if on_nan == "skip" else "failed")
    innocent, _ = results[name]
    assert innocent["finite"] == (on_nan == "skip")
    assert not [line for line in innocent["said"] if "first NaN" in line]


def test_a_model_whose_pass_holds_collectives_is_read_in_full(tmp_path):
    def verdict(norm, every):
        model = nn.Sequential(nn.Linear(4, 8), norm(8), nn.Linear(8, 1))
        return watched(tmp_path / f"{norm.__name__}-{every}", model, batches(), every=every).verdict

    assert verdict(nn.SyncBatchNorm, 1000) == verdict(nn.BatchNorm1d, 1) != verdict(nn.BatchNorm1d, 1000)


def test_a_value_born_in_one_shard_s_update_halts_all(directory, results):
    innocent, culprit = results["fsdp2-update-raise"]
    assert "another worker" in innocent["ended"] and "first.weight" in culprit["ended"]
    assert run_in(directory / "fsdp2-update-raise").origin.rank == 1


@pytest.mark.parametrize(("case", "warning"), [("alone", "not every rank watches"), ("absent", "did not come")])
def test_a_rank_that_does_not_vote_is_not_waited_for(results, case, warning):
    ranks = results[f"apart-{case}-skip"]
    assert [(rank["ended"], rank["updates"]) for rank in ranks] == [("normally", 3)] * 2
    assert ranks[0]["weights"] == ranks[1]["weights"]
    assert sum(warning in line for line in ranks[0]["said"]) == 1


@pytest.mark.parametrize("case", ["join", "late"])
def test_the_ranks_still_vote_after_uneven_inputs_or_a_late_start(directory, results, case):
    for rank in results[f"apart-{case}-skip"]:
        assert (rank["ended"], rank["finite"]) == ("normally", True)
        assert not [line for line in rank["said"] if "this rank alone" in line]
    run = run_in(directory / f"apart-{case}-skip")
    assert (run.status, run.origin.rank, run.origin.phase) == ("recovered", CULPRIT, "input")


def test_lightning_with_ddp(directory, results):
    origin = run_in(directory / "lightning").origin
    assert (place(origin), origin.rank) == ((3, "forward", "net.mine", "aten.log"), 1)
    assert [rank["calls"] for rank in results["lightning"]] == [[0, 1, 2, 3]] * 2
