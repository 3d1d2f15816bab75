"""`scan` on the checkpoints of Orbax and Flax, which only this environment can write."""

import os
import shutil
import sys
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

from tests.checkpoints.conftest import scan  # noqa: F401

# ruff: noqa: F811


def state(value=np.nan, dtype=jnp.float32):
    kernel = jnp.ones((4, 2 * jax.device_count()), dtype).at[3, 0].set(value).at[2, -1].set(value)
    columns = jax.sharding.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P(None, "x"))
    params = {"dense": {"kernel": jax.device_put(kernel, columns), "bias": jnp.zeros(4)}}
    return {"params": params, "opt_state": optax.adam(0.1).init(params), "step": 7, "best_loss": np.inf}


def save_orbax(path, tree, **options):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(Path(path).absolute(), tree)


WRITERS = {
    "orbax": save_orbax,
    "orbax_zarr3": lambda path, tree: save_orbax(path, tree, use_zarr3=True),
    "orbax_in_folders": lambda path, tree: save_orbax(path, tree, use_ocdbt=False),
    "flax_model.MSGPACK": lambda path, tree: Path(path).write_bytes(flax.serialization.to_bytes(tree)),
    "checkpoint_7": lambda path, tree: Path(path).write_bytes(flax.serialization.to_bytes(tree)),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", WRITERS)
def test_the_bad_tensor_is_listed(scan, name, dtype):
    WRITERS[name](name, state(dtype=dtype))
    for result in (scan(), scan(*Path(name).iterdir() if os.path.isdir(name) else [name])):
        assert (result.code, result.statuses, result.errors) == (1, {name: "failed"}, "")
        bad = {key.replace("/", "."): value for key, value in result.bad.items()}
        assert {key: value["harmful"] for key, value in bad.items()} == {
            "params.dense.kernel": True,
            "best_loss": False,
        }
        kernel = bad["params.dense.kernel"]
        assert (kernel["dtype"], kernel["counts"]["nan"]) == (dtype, 2)
        assert kernel["first_index"] == [2, 2 * jax.device_count() - 1]


def test_a_managers_steps_are_a_series(scan):
    with ocp.CheckpointManager(Path("run").absolute()) as manager:
        for step, value in ((9, 1.0), (10, np.inf)):
            items = {"state": ocp.args.StandardSave(state(value)), "config": ocp.args.JsonSave({"lr": 1})}
            manager.save(step, args=ocp.args.Composite(**items))
    assert (scan().series[0]["last_finite"], scan().series[0]["first_failed"], scan().errors) == ("run/9", "run/10", "")
    shutil.copytree("run/9", "run/11.orbax-checkpoint-tmp")
    assert (scan().series[0]["last_finite"], "has not finished" in scan().errors) == ("run/9", True)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("orbax", lambda: shutil.rmtree("orbax/ocdbt.process_0")),
        ("orbax", lambda: os.remove("orbax/manifest.ocdbt")),
        ("orbax_in_folders", lambda: os.remove("orbax_in_folders/params.dense.kernel/0.0")),
        ("orbax_in_folders", lambda: shutil.rmtree("orbax_in_folders/params.dense.kernel")),
        ("checkpoint_7", lambda: os.truncate("checkpoint_7", 200)),
    ],
)
def test_data_that_is_missing_is_not_taken_for_zeros(scan, name, spoil):
    WRITERS[name](name, state(1.0) | {"large": np.random.default_rng(0).random(2000)})
    assert scan().statuses == {name: "benign"}
    spoil()
    assert scan().statuses == {name: "unknown"}


@pytest.mark.parametrize(
    ("name", "library", "package"), [("orbax", "tensorstore", "orbax-checkpoint"), ("checkpoint_7", "flax", "flax")]
)
def test_a_missing_library_is_named(scan, monkeypatch, name, library, package):
    WRITERS[name](name, state())
    monkeypatch.setitem(sys.modules, library, None)
    assert (scan().code, f"pip install {package}" in scan().errors) == (2, True)
