"""What the names of files say about the checkpoints in them. Letter case never matters."""

from __future__ import annotations

import re
from collections.abc import Collection

SUFFIXES = (".keras", ".h5", ".hdf5", ".safetensors", ".pt", ".pth", ".pth.tar", ".ckpt", ".msgpack", ".npy", ".npz")
SHARD_LISTS = (".safetensors.index.json", ".bin.index.json", ".msgpack.index.json", ".weights.json")
SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt")
TENSORFLOW_PART = re.compile(r"(.+)\.(index|data-\d{5}-of-\d{5})", re.IGNORECASE)
SHARD = re.compile(r"(.+)-(\d{5,6})(-of-)(\d{5,6})(\.\w+)", re.IGNORECASE)

_TORCH_BIN = re.compile(r".*(model|optimizer).*\.bin")
_NO_WEIGHTS = re.compile(r"rng|random_state|scheduler|scaler|sampler|training_args|optim")
_ORBAX_MARKS = frozenset({"_metadata", "manifest.ocdbt", "_sharding", ".zarray", "zarr.json"})


def is_checkpoint_name(name: str) -> bool:
    name = name.lower()
    if name.startswith("._"):  # macOS puts these beside every file that it copies.
        return False
    return bool(
        name.endswith((*SUFFIXES, *SHARD_LISTS)) or TENSORFLOW_PART.fullmatch(name) or _TORCH_BIN.fullmatch(name)
    )


def may_hold_weights(name: str) -> bool:
    """Not the file of a random state, a scheduler or an optimizer."""
    return "model" in name.lower() or not _NO_WEIGHTS.search(name.lower())


def folder_format(names: Collection[str]) -> str | None:
    """The format of a folder with these files, if it is one checkpoint as a whole."""
    lowered = {name.lower() for name in names}
    if lowered.intersection(SAVED_MODELS):
        return "saved_model"
    if any(name.endswith(".distcp") for name in lowered):
        return "torch_distributed"
    return "orbax" if lowered & _ORBAX_MARKS else None
