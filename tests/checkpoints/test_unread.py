"""A folder is not called finite over weights that were not read."""

from pathlib import Path

import pytest
import torch

NAN = float("nan")


def weights(value):
    return {"w": torch.full((64, 64), value)}


def write(path, size=20_000):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(b"\1" * size)


def trainer_folder(step):
    (folder := Path(f"run/checkpoint-{step}")).mkdir(parents=True)
    torch.save({"cpu": torch.get_rng_state()}, folder / "rng_state_0.pth")
    torch.save({"last_epoch": step, "base_lrs": [0.1]}, folder / "scheduler.pt")
    torch.save(Path, folder / "training_args.bin")
    return folder


@pytest.mark.parametrize(
    "save",
    [
        lambda folder: write(folder / "pytorch_model_fsdp_0/__0_0.distcp", 10),
        lambda folder: write(folder / "flax_model.msgpack", 10),
        lambda folder: write(folder / "state/params/_METADATA", 10),
        lambda folder: write(folder / "net.engine"),
        lambda folder: write(folder / "deep/down/net.engine"),
    ],
)
def test_weights_that_cannot_be_read(scan, save):
    torch.save(weights(1.0), trainer_folder(100) / "pytorch_model.bin")
    save(trainer_folder(200))
    result = scan("run")
    assert (result.code, result.series[0]["last_finite"]) == (2, "run/checkpoint-100")
    assert [path.split("/")[1] for path, status in result.statuses.items() if status == "unknown"] == ["checkpoint-200"]


def test_a_member_of_a_series_in_which_nothing_was_read(scan):
    for step in (100, 200):
        torch.save(weights(1.0), trainer_folder(step) / "pytorch_model.bin")
    write("run/checkpoint-300/net.engine")
    assert (scan("run").code, "checkpoint-300/net.engine" in scan("run").errors) == (2, True)


@pytest.mark.parametrize("name", ["MODEL.PT", "checkpoint.tar", "weights.bin", "latest", "global_step200/states.pt"])
def test_weights_under_an_unusual_name_are_read(scan, name):
    torch.save(weights(1.0), trainer_folder(100) / "pytorch_model.bin")
    (path := trainer_folder(200) / name).parent.mkdir(exist_ok=True)
    torch.save(weights(NAN), path)
    result = scan("run")
    assert (result.code, result.statuses[str(path)], result.series[0]["last_finite"]) == (
        1,
        "failed",
        "run/checkpoint-100",
    )


def test_a_large_file_beside_weights_that_were_read_is_no_fault(scan):
    torch.save(weights(1.0), trainer_folder(100) / "pytorch_model.bin")
    write("run/checkpoint-100/tokenizer.model", 100_000)
    write("run/data/train.arrow", 100_000)
    assert scan("run").code == 0


def test_a_folder_with_only_a_file_that_looked_like_a_checkpoint(scan):
    torch.save(Path, "training_args.bin")
    assert (scan().code, "holds no checkpoint" in scan().errors) == (2, True)
