"""What the names of files say about the checkpoints in them, in any letter case."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Literal

SUFFIXES = (".keras", ".h5", ".hdf5", ".safetensors", ".pt", ".pth", ".pth.tar", ".ckpt", ".msgpack", ".npy", ".npz")
SHARD_LISTS = (".safetensors.index.json", ".bin.index.json", ".msgpack.index.json", ".weights.json")
SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt")
TENSORFLOW_PART = re.compile(r"(.+)\.(index|data-\d{5}-of-\d{5})", re.IGNORECASE)
FLAX_FILE = re.compile(r"(checkpoint|ckpt)_\d+", re.IGNORECASE)
"""As `flax.training.checkpoints` names them."""
DISTRIBUTED_METADATA = re.compile(r"(__\d+)?\.metadata", re.IGNORECASE)
UNFINISHED_ORBAX = ".orbax-checkpoint-tmp"

_TORCH_BIN = re.compile(r".*(model|optimizer).*\.bin")
_NO_WEIGHTS = re.compile(r"rng|random_state|scheduler|scaler|sampler|training_args|optim")
_ORBAX_MARKS = frozenset({"_METADATA", "manifest.ocdbt", "_sharding", ".zarray"})
"""These are matched exactly: a Parquet data set has a `_metadata`."""


def is_checkpoint_name(name: str) -> bool:
    name = name.lower()
    if name.startswith("._"):  # macOS puts these beside every file that it copies.
        return False
    return name.endswith((*SUFFIXES, *SHARD_LISTS)) or any(
        each.fullmatch(name) for each in (TENSORFLOW_PART, _TORCH_BIN)
    )


def may_hold_weights(name: str) -> bool:
    """Not the file of a random state, a scheduler or an optimizer."""
    return "model" in name.lower() or not _NO_WEIGHTS.search(name.lower())


def folder_format(files: Collection[str]) -> Literal["saved_model", "pytorch_distributed", "orbax"] | None:
    """The format of a folder with these files, if it is a checkpoint as a whole."""
    lowered = {name.lower() for name in files}
    if lowered.intersection(SAVED_MODELS):
        return "saved_model"
    if any(name.endswith(".distcp") for name in lowered):
        return "pytorch_distributed"
    return None if _ORBAX_MARKS.isdisjoint(files) else "orbax"
