"""Where two real training runs part."""

import itertools

import pytest
import torch
from torch import nn

import tb_nanplugin
from tb_nanplugin._records.history.files import FileSource
from tb_nanplugin._surfaces.plugin.library import Library
from tb_nanplugin._surfaces.plugin.parting_view import parting_view
from tb_nanplugin._surfaces.plugin.query import Query


def train(logdir, seed, lr=0.05, steps=40, heats_from=None, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr)
    with tb_nanplugin.watch(logdir, model, optimizer, **options):
        for step in range(steps):
            if heats_from is not None and step >= heats_from:
                optimizer.param_groups[0]["lr"] *= 3
            x = torch.randn(16, 4)
            optimizer.zero_grad()
            (loss := nn.functional.mse_loss(model(x), x[:, :1] - x[:, 1:2])).backward()
            optimizer.step()
            if not loss.isfinite():
                break


def parting(logdir, run, other, **attempts):
    return parting_view(Query(Library(), FileSource(str(logdir)), {"run": run, "other": other, **attempts}))


@pytest.mark.parametrize("lr", [0.051, 5.0])
def test_one_seed_with_two_learning_rates_parts_at_step_0_in_the_update(tmp_path, lr):
    train(tmp_path / "a", 0, steps=10)
    train(tmp_path / "b", 0, lr, steps=10)
    answer = parting(tmp_path, "a", "b")
    assert answer["text"].startswith("They part at step 0 in 0.weight (update), ")
    assert len(set(answer["departures"][0]["labels"])) == 2


def test_one_seed_does_not_part_for_being_read_in_other_steps(tmp_path):
    train(tmp_path / "a", 0, 0.2, every=3)
    train(tmp_path / "b", 0, 0.2, every=7)
    answer = parting(tmp_path, "a", "b")
    assert (answer["departures"], "start from the same values, and no" in answer["text"]) == ([], True)


def test_runs_that_differ_only_in_seed_part_only_where_one_diverges(tmp_path):
    for seed in range(4):
        train(tmp_path / f"s{seed}", seed, every=4)
    train(tmp_path / "hot", 4, heats_from=25, every=4)
    for pair in itertools.permutations(range(4), 2):
        assert parting(tmp_path, *(f"s{seed}" for seed in pair))["departures"] == []
    answer = parting(tmp_path, "s0", "hot")
    assert 25 <= answer["departures"][0]["steps"][1] < tb_nanplugin.report(tmp_path).runs[0].origin.step
    assert "before the other run fails" in answer["text"]


def test_two_attempts_of_one_run_part_where_the_first_went_astray(tmp_path):
    train(tmp_path, 0, heats_from=20, every=1)
    train(tmp_path, 0, every=1)
    answer = parting(tmp_path, ".", ".", attempt="1", other_attempt="2")
    assert (answer["departures"][0]["key"].endswith("@weight"), answer["departures"][0]["steps"]) == (True, [20, 20])
    assert "before attempt 1 fails" in answer["text"]
    assert [scope["attempt"] for scope in answer["scopes"]] == [1, 2]
