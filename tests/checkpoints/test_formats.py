"""Each format, written by its own library with a known bad value in it."""

import argparse
import collections
import datetime
import os
import pickle
import shutil
import sys
import types
import zipfile
from pathlib import Path, PureWindowsPath

import h5py
import keras
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import tensorflow as tf
import torch

NAN, INF = float("nan"), float("inf")


def arrays():
    kernel = np.ones((30, 40), np.float32)
    kernel[2, 5], kernel[2, 6], kernel[7, 0], kernel[9, 9], kernel[29, 39] = INF, NAN, NAN, -INF, -12.5
    return {"kernel": kernel, "bias": np.zeros(40, np.float32)}


def keras_model():
    model = keras.Sequential([keras.Input([30]), keras.layers.Dense(40, name="hidden")])
    model.set_weights(list(arrays().values()))
    return model


def module():
    holder = tf.Module()
    holder.kernel, holder.bias = map(tf.Variable, arrays().values())
    holder.words, holder.step = tf.Variable(["text"]), tf.Variable(10**6)
    return holder


def save_v1(path, version):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        for name, array in arrays().items():
            tf.compat.v1.get_variable(name, initializer=array)
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.train.Saver(write_version=version).save(session, f"./{path}")


def tensors():
    return {name: torch.from_numpy(array) for name, array in arrays().items()}


WRITERS = {
    "ckpt": lambda path: tf.train.Checkpoint(model=module()).write(path),
    "session.ckpt": lambda path: save_v1(path, 2),
    "oldest.ckpt": lambda path: save_v1(path, 1),
    "saved_model": lambda path: tf.saved_model.save(module(), path),
    "m.keras": lambda path: keras_model().save(path),
    "m.weights.h5": lambda path: keras_model().save_weights(path),
    "m.h5": lambda path: keras_model().save(path),
    "m.safetensors": lambda path: safetensors.numpy.save_file(arrays(), path),
    "m.pt": lambda path: torch.save(tensors(), path),
    "m.pth": lambda path: torch.save(tensors(), path, _use_new_zipfile_serialization=False),
    "m.ckpt": lambda path: torch.save({"state_dict": tensors(), "epoch": 3, "lr": 1e3}, path),
    "pytorch_model.bin": lambda path: torch.save(tensors(), path),
    "m.npy": lambda path: np.save(path, np.asfortranarray(arrays()["kernel"])),
    "m.npz": lambda path: np.savez_compressed(path, **arrays()),
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_bad_tensor_is_listed_with_its_counts_and_first_index(name, scan):
    WRITERS[name](name)
    for result in (scan(name), scan("."), scan(*sorted(os.listdir()))):
        assert (result.code, result.statuses, result.errors) == (1, {name: "failed"}, "")
        (bad,) = result.bad.values()
        assert (bad["counts"], bad["first_index"]) == ({"nan": 2, "+inf": 1, "-inf": 1}, [2, 5])
        assert (bad["dtype"], bad["shape"], bad["harmful"]) == ("float32", [30, 40], True)
        assert "kernel" in bad["tensor"] or bad["alias"] == "hidden/0" or name == "m.npy"
        assert result.checkpoints[name]["largest_magnitude"] == 12.5
        assert "2 NaN, 1 +Inf, 1 -Inf, first at [2, 5]" in result.text


def shout(folder):
    for path in sorted(Path(folder).rglob("*"), reverse=True):
        path.rename(path.with_name(path.name.upper()))


@pytest.mark.parametrize("name", WRITERS)
def test_letter_case_does_not_matter(name, scan):
    WRITERS[name](name)
    shout(".")
    for result in (scan(name.upper()), scan(), scan(*sorted(os.listdir()))):
        assert (result.statuses, result.errors) == ({name.upper(): "failed"}, "")


@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_file_is_named_and_the_others_are_still_scanned(name, scan):
    WRITERS[name](name)
    holder = next(Path().rglob("*.data-*"), Path(name))
    os.truncate(holder, holder.stat().st_size // 2)
    np.save("other.npy", [1.0])
    result = scan(name, "other.npy")
    assert (result.code, result.statuses) == (2, {name: "unknown", "other.npy": "finite"})
    assert f"{name}: " in result.errors and "truncated" in result.errors


@pytest.mark.parametrize(
    ("name", "library"),
    [("ckpt", "tensorflow"), ("m.keras", "h5py"), ("m.safetensors", "safetensors"), ("m.pt", "torch")],
)
def test_a_missing_library_is_named(name, library, scan, monkeypatch):
    WRITERS[name](name)
    np.save("other.npy", [1.0])
    monkeypatch.setitem(sys.modules, library, None)
    result = scan()
    assert (result.code, result.statuses["other.npy"]) == (2, "finite")
    assert f"pip install {library}" in result.errors


@pytest.mark.parametrize("suffix", ["pt", "safetensors"])
def test_every_float_dtype_of_pytorch(suffix, scan):
    names = ["float64", "float16", "bfloat16", "complex64", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"]
    values = {name: torch.tensor([1, -3, NAN]).to(getattr(torch, name)) for name in names}
    values |= {"count": torch.tensor([99]), "flags": torch.tensor([True]), "empty": torch.zeros(0, 3)}
    (torch.save if suffix == "pt" else safetensors.torch.save_file)(values, f"m.{suffix}")
    result = scan()
    assert {name: (bad["dtype"], bad["first_index"]) for name, bad in result.bad.items()} == {
        n: (n, [2]) for n in names
    }
    assert (result.errors, result.checkpoints[f"m.{suffix}"]["largest_magnitude"]) == ("", 3)


def test_bfloat16_in_tensorflow_and_keras(scan):
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1, dtype="bfloat16")])
    model.layers[0].kernel.assign([[2], [NAN]])
    model.save("m.keras")
    tf.train.Checkpoint(w=tf.Variable([[2], [NAN]], dtype=tf.bfloat16, name="own_name")).write("ckpt")
    bad = scan().bad
    assert [(item["dtype"], item["first_index"]) for item in bad.values()] == [("bfloat16", [1, 0])] * 2
    assert bad["w"]["alias"] == "own_name"


def test_pytorch_views_and_sparse_tensors_keep_their_own_indices(scan):
    dense = torch.tensor([[0, 0, NAN], [INF, 1, 0]])
    loop = {"transposed": dense.T, "coo": dense.to_sparse(), "lists": [torch.nn.Parameter(dense)]}
    loop |= {"meta": torch.empty(3, device="meta"), "itself": loop}
    torch.save(loop, "m.pt")
    result = scan()
    found = {name: bad["first_index"] for name, bad in result.bad.items()}
    assert (found, result.errors) == ({"transposed": [0, 1], "coo": [0, 2], "lists.0": [0, 2]}, "")


def test_numpy_values_and_a_namespace_in_a_pytorch_file(scan):
    extras = {"rng": np.random.get_state(), "best_loss": np.float64(INF), "names": np.array(["a", None])}
    extras |= {"mean": np.asfortranarray([[0, 1], [NAN, 2]]), "args": argparse.Namespace(clip=INF)}
    torch.save(extras, "m.pt")
    result = scan()
    assert {name: bad["harmful"] for name, bad in result.bad.items()} == {
        "best_loss": False,
        "mean": True,
        "args.clip": False,
    }
    assert (result.bad["mean"]["first_index"], result.errors) == ([1, 0], "")


def test_paths_and_plain_containers_in_a_pytorch_file(scan):
    from lightning.fabric.utilities.data import AttributeDict

    bad = torch.tensor([1, NAN])
    containers = {
        "default": collections.defaultdict(list, w=[bad]),
        "queue": collections.deque([bad], maxlen=3),
        "frozen": frozenset([bad]),
        "set": {bad},
        "namespace": types.SimpleNamespace(w=bad),
        "user": collections.UserDict(w=bad),
        "lightning": AttributeDict(w=bad),
    }
    values = [Path("data"), PureWindowsPath("c:/"), range(3), slice(2), datetime.datetime.now(), torch.__version__]
    torch.save(containers | {"values": values, "by_path": {Path("a"): 1}}, "m.ckpt")
    result = scan()
    assert ([name.split(".")[0] for name in result.bad], result.errors) == (list(containers), "")


@pytest.mark.parametrize("suffix", ["pt", "safetensors"])
def test_packed_4_bit_weights_are_no_numbers_but_their_scales_are(suffix, scan):
    """As bitsandbytes saves a Linear4bit with `quant_storage=torch.bfloat16`."""
    state = {"fc.weight": torch.tensor([0x7F, 0x7F, 0xFF, 0xFF], dtype=torch.uint8).view(torch.bfloat16)[:, None]}
    state["fc.weight.quant_state.bitsandbytes__nf4"] = torch.tensor(list(b'{"quant_type": "nf4"}'), dtype=torch.uint8)
    for scale, bad in ((0.5, []), (NAN, ["fc.weight.absmax"])):
        state["fc.weight.absmax"] = torch.tensor([scale, 0.25])
        (torch.save if suffix == "pt" else safetensors.torch.save_file)(state, f"m.{suffix}")
        result = scan()
        assert (list(result.bad), result.checkpoints[f"m.{suffix}"]["largest_tensor"]) == (bad, "fc.weight.absmax")


class MakesADirectory:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_pickles_code_never_runs(scan, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"w": torch.ones(1), "extra": MakesADirectory()}, "zipped.pt")
    torch.save(MakesADirectory(), "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save(torch.nn.Linear(1, 1), "module.pt")
    Path("plain.pt").write_bytes(pickle.dumps(MakesADirectory()))
    np.save("objects.npy", np.array([MakesADirectory()]))
    np.savez("mixed.npz", objects=np.array([MakesADirectory()]), w=[1.0])
    result = scan()
    assert not os.path.exists("ran")
    assert (result.code, set(result.statuses.values())) == (2, {"unknown"})
    assert [" pickle" in line for line in result.errors.splitlines()] == [True] * 6
    assert "state_dict" in result.errors and result.checkpoints["mixed.npz"]["tensors"] == 1


def test_shards_are_one_checkpoint(scan):
    import transformers

    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=1, vocab_size=50, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2Model(config)
    model.h[1].mlp.c_fc.weight.data[3, 4] = NAN
    model.save_pretrained("model", max_shard_size="4kB")
    shards, listing = sorted(Path("model").glob("*.safetensors")), "model/model.safetensors.index.json"
    for result in (scan("model"), scan(listing), scan(*shards), scan(*Path("model").glob("model*"))):
        (checkpoint,) = result.checkpoints.values()
        assert (checkpoint["tensors"], checkpoint["errors"]) == (len(model.state_dict()), [])
        assert (list(result.bad), result.series) == (["h.1.mlp.c_fc.weight"], [])
    assert len(shards) > 2 and scan(shards[0]).code == 0
    shutil.copytree("model", "loud/model")
    shout("loud")
    assert [(len(each["bad_tensors"]), each["errors"]) for each in scan("loud").checkpoints.values()] == [(1, [])]
    shards[0].unlink()
    assert f"{shards[0].name}: no such file" in scan().errors
    os.remove(listing)
    assert f"{shards[0].name}: no such file" in scan().errors


def test_sharded_keras_weights_are_one_checkpoint(scan):
    model = keras.Sequential([keras.Input([40]), keras.layers.Dense(30), *keras_model().layers])
    model.save_weights("m.weights.json", max_shard_size=6000 / 2**30)
    assert len(list(Path().glob("*.h5"))) > 1
    assert scan().statuses == {"m.weights.json": "failed"}


def test_what_else_hdf5_and_numpy_may_hold(scan):
    records = np.array([(1, 2.0), (3, NAN)], [("id", int), ("value", ">f4")])
    with h5py.File("m.h5", "w") as file:
        file["text"], file["nothing"], file["table"], file["link"] = "a", h5py.Empty("f"), records, h5py.SoftLink("/no")
    np.save("records.npy", records)
    result = scan()
    assert {name: bad["first_index"] for name, bad in result.bad.items()} == {"table.value": [1], "records.value": [1]}
    assert result.errors == ""


def test_what_cannot_be_scanned_names_its_cause(scan):
    Path("notes.txt").write_text("words")
    Path("empty.pt").touch()
    Path("pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("lost.data-00000-of-00001").write_text("x")
    Path("broken.safetensors.index.json").write_text("{")
    Path("folder").mkdir()
    os.mkfifo("pipe.pt")
    torch.save({"epoch": 3}, "bare.pt")
    np.save("raw.npy", np.zeros(2, "V2"))
    with zipfile.ZipFile("other.zip", "w") as archive:
        archive.writestr("a", "b")
    WRITERS["ckpt"]("halved")
    os.remove("halved.data-00000-of-00001")
    causes = {
        "notes.txt": "unknown format",
        "other.zip": "unknown format",
        "empty.pt": "empty",
        "pointer.safetensors": "git lfs pull",
        "lost.data-00000-of-00001": "lost.index is missing",
        "halved": "data file is missing",
        "broken.safetensors.index.json": "list of shards is damaged",
        "folder": "holds no checkpoint",
        "pipe.pt": "not a regular file",
        "bare.pt": "holds no tensors",
        "raw.npy": "raw bytes",
        "absent": "no such file",
        "s3://bucket/key": "local files only",
    }
    for path, cause in causes.items():
        result = scan(path)
        assert (result.code, list(result.statuses.values())) == (2, ["unknown"]) and cause in result.errors, path
