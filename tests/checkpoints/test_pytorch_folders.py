"""Folders of `torch.distributed.checkpoint`, written by PyTorch."""

import os
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

from tests.checkpoints.test_formats import INF, NAN, MakesADirectory

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def save(folder, state):
    dcp.save(state, checkpoint_id=folder, no_dist=True)


def test_a_series_of_models_with_their_optimizers(scan):
    model = torch.nn.Linear(4, 3, dtype=torch.bfloat16)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4, dtype=torch.bfloat16)).sum().backward()
    optimizer.step()
    for step in (100, 200):
        extras = {"step": step, "best_loss": INF, "data": Path("data"), "rng": torch.get_rng_state()}
        save(f"run/step_{step}", {"model": model.state_dict(), "optimizer": optimizer.state_dict(), **extras})
        model.weight.data[1, 2] = NAN
    result = scan("run")
    assert (result.statuses, result.errors) == ({"run/step_100": "benign", "run/step_200": "failed"}, "")
    bad = result.bad["model.weight"]
    assert (bad["dtype"], bad["shape"], bad["first_index"]) == ("bfloat16", [3, 4], [1, 2])
    assert result.series[0]["last_finite"] == "run/step_100"
    assert scan(*Path("run/step_200").iterdir()).statuses == {"run/step_200": "failed"}


@pytest.mark.parametrize(("shape", "first"), [([36], [29]), ([6, 6], [4, 5])])
def test_shards_keep_the_indices_of_the_whole_tensor(scan, shape, first):
    whole = torch.ones(36)
    whole[29], whole[30] = -INF, NAN
    shards = [part.contiguous() for part in whole.reshape(shape).chunk(2, -1)]
    save("sharded", {"w": LocalShardsWrapper(shards, [(0, start)[-len(shape) :] for start in (0, shape[-1] // 2)])})
    bad = scan().bad["w"]
    assert (bad["shape"], bad["counts"], bad["first_index"]) == (shape, {"nan": 1, "+inf": 0, "-inf": 1}, first)


def drop_a_shard():
    metadata = dcp.FileSystemReader("saved").read_metadata()
    metadata.storage_data.popitem()
    Path("saved/.metadata").write_bytes(pickle.dumps(metadata))


def plant(wrap):
    metadata = dcp.FileSystemReader("saved").read_metadata()
    metadata.planner_data = MakesADirectory()
    Path("saved/.metadata").write_bytes(pickle.dumps(wrap(metadata)))


class LoadsAPickle:
    def __init__(self, metadata):
        self.metadata = metadata

    def __reduce__(self):
        return torch.storage._load_from_bytes, (pickle.dumps(self.metadata),)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda: os.remove("saved/.metadata"), ".metadata is missing"),
        (lambda: os.truncate("saved/.metadata", 99), "truncated"),
        (lambda: os.truncate("saved/__0_0.distcp", 99), "__0_0.distcp is truncated"),
        (lambda: os.rename("saved/__0_0.distcp", "saved/__1_0.distcp"), "__0_0.distcp is missing"),
        (drop_a_shard, "hold 0 of its 9 values"),
        (lambda: plant(lambda metadata: metadata), "never runs a file's code"),
        (lambda: plant(LoadsAPickle), "is not that of a torch.distributed.checkpoint"),
        (lambda: save("saved", {"w": torch.ones(1), "extra": MakesADirectory()}), "never runs a file's code"),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
def test_a_spoiled_folder_is_unknown_and_its_code_never_runs(scan, spoil, cause):
    save("saved", {"w": torch.ones(9)})
    spoil()
    result = scan()
    assert (result.statuses, cause in result.errors, os.path.exists("ran")) == ({"saved": "unknown"}, True, False)
