"""Folders of `torch.distributed.checkpoint`: pieces that are each a PyTorch file, and a pickle that lists them.

PyTorch's own reader would run the pickle's code, so only the pieces are left to it.
"""

from __future__ import annotations

import io
import math
import pickle
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tb_nanplugin._checkpoints.formats.torch import chunks_of, has_floats, load_safely, require_torch, tree_contents
from tb_nanplugin._checkpoints.names import DISTRIBUTED_METADATA
from tb_nanplugin._checkpoints.stored import Contents, StoredTensor, UnreadableError

_KNOWN_PACKAGES = ("torch", "pathlib", "collections", "numpy", "megatron")
_KNOWN_BUILTINS = ("set", "frozenset", "slice", "list", "dict", "tuple")


@dataclass(frozen=True)
class _Piece:
    """One shard of a tensor, or all of another value."""

    file: Path
    start: int
    length: int
    is_encoded: bool


def read_torch_distributed(folder: Path) -> Contents:
    torch = require_torch()
    files = {file.name.lower(): file for file in sorted(folder.iterdir())}
    indices = [file for name, file in files.items() if DISTRIBUTED_METADATA.fullmatch(name)]
    if not indices:
        raise UnreadableError("its .metadata is missing, so the save has not finished, or a copy left out hidden files")
    entries: dict[str, _Inert] = {}
    pieces: dict[str, dict[tuple[int, ...], _Piece]] = defaultdict(dict)
    for index in indices:  # Ranks that save without collectives write one each.
        metadata = _read_metadata(index)
        entries |= metadata["state_dict_metadata"]
        for key, place in metadata["storage_data"].items():
            name = Path(place.state["relative_path"]).name
            where = place.state["offset"], place.state["length"], bool(place.state.get("transform_descriptors"))
            pieces[key.state["fqn"]][_sizes(key.state.get("offset"))] = _Piece(
                files.get(name.lower(), folder / name), *where
            )
    for name, entry in entries.items():
        try:
            if entry.state and "size" in entry.state:
                yield _tensor(torch, name, entry.state, pieces[name])
            else:
                yield from tree_contents(torch, name, _load(torch, pieces[name][()]))
        except Exception as error:
            yield UnreadableError(f"{name}: {UnreadableError.wrapping(error)}")


def _tensor(torch: Any, name: str, described: dict[str, Any], pieces: dict[tuple[int, ...], _Piece]) -> StoredTensor:
    properties, shape = described["properties"].state, _sizes(described["size"])
    dtype_name = (properties["dtype"] if isinstance(properties, dict) else properties[0]).__name__
    if not isinstance(dtype := vars(torch).get(dtype_name), torch.dtype):
        raise UnreadableError(f"torch {torch.__version__} does not know the dtype {dtype_name}")
    return StoredTensor(name, dtype_name, shape, [_elements(torch, name, shape, pieces)] if has_floats(dtype) else ())


def _elements(
    torch: Any, name: str, shape: tuple[int, ...], pieces: dict[tuple[int, ...], _Piece]
) -> Iterator[np.ndarray]:
    """Shards of whole rows are read one at a time. Any others are put together first."""
    is_by_rows, whole, size = not any(any(offsets[1:]) for offsets in pieces), None, 0
    for offsets in sorted(pieces):
        shard = _load(torch, pieces[offsets]).detach()
        size += shard.numel()
        if is_by_rows:
            yield from chunks_of(torch, shard)
        else:
            whole = shard.new_zeros(shape) if whole is None else whole
            whole[tuple(slice(start, start + length) for start, length in zip(offsets, shard.shape, strict=True))] = (
                shard
            )
    if size != math.prod(shape):
        raise UnreadableError(f"the shards of {name} hold {size:,} of its {math.prod(shape):,} values")
    if whole is not None:
        yield from chunks_of(torch, whole)


def _load(torch: Any, piece: _Piece) -> Any:
    if piece.is_encoded:
        raise UnreadableError("it was saved through an extension, such as compression, which scan cannot undo")
    if not piece.file.is_file():
        raise UnreadableError(f"{piece.file.name} is missing")
    if piece.start + piece.length > piece.file.stat().st_size:
        raise UnreadableError(f"{piece.file.name} is truncated")
    with piece.file.open("rb") as file:
        file.seek(piece.start)
        return load_safely(torch, io.BytesIO(file.read(piece.length)))


def _read_metadata(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UnreadableError(f"{path.name} is not a regular file")
    with path.open("rb") as file:
        state = getattr(_InertUnpickler(file).load(), "state", None)
    if not (isinstance(state, dict) and isinstance(state.get("storage_data"), dict)):
        raise UnreadableError(f"{path.name} is not that of a torch.distributed.checkpoint")
    return state


def _sizes(size: _Inert | None) -> tuple[int, ...]:
    """Of a `torch.Size`."""
    return tuple(map(int, size.arguments[0])) if size and size.arguments else ()


class _Inert:
    """Whatever the pickle builds or calls becomes one of these, which only keeps what it is given."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> _Inert:
        inert = super().__new__(cls)
        inert.arguments = arguments
        return inert

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        pass


class _InertUnpickler(pickle.Unpickler):
    """It imports nothing, so a pickle can reach no code but `_Inert`'s."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if module.partition(".")[0] not in _KNOWN_PACKAGES and not (
            module in ("builtins", "__builtin__") and name in _KNOWN_BUILTINS
        ):
            raise UnreadableError(f"its .metadata would call {module}.{name}, and scan never runs a file's code")
        return type(name, (_Inert,), {})
