"""Which birth each bad element of a value comes from."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from tb_nanplugin._records.slabs import slabs_of

NO_BIRTH = -1
NEW_BIRTH = -2
"""Stands for the birth that the running op is about to get."""

_MAX_ENTRIES = 256
_KIND_BITS = 3
_WORTH_DEFLATING = 1 << 12


class Taint:
    """A taint has a byte for each element, which stands for a kind and a birth.

    It is deflated, since a replay holds one for every bad activation.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)
        self.entries: list[tuple[int, int]] = [(0, NO_BIRTH)]
        """By code, a kind and a birth."""
        self.first: dict[int, int] = {}
        """For each kind, the birth that is most to blame. The lineage keeps it."""
        self._slabs: list[bytes] = []
        self._level = int(math.prod(shape) > _WORTH_DEFLATING)

    def append(self, kinds: np.ndarray, births: np.ndarray | int) -> None:
        """The next of `slabs_of(shape)`."""
        pairs = np.where(kinds != 0, (np.asarray(births, np.int32) - NEW_BIRTH) << _KIND_BITS | kinds, 0).ravel()
        table = np.zeros(int(pairs.max(initial=0)) + 1, np.uint8)
        for pair in np.flatnonzero(np.bincount(pairs)).tolist():
            table[pair] = pair and self._code(pair % (1 << _KIND_BITS), (pair >> _KIND_BITS) + NEW_BIRTH)
        self._slabs.append(zlib.compress(table[pairs].tobytes(), self._level))

    def settle(self, birth: int) -> None:
        self.entries = [(kind, birth if own == NEW_BIRTH else own) for kind, own in self.entries]

    def over(self, shape: tuple[int, ...], reshaped: bool = False) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The kinds and the births under each slab of a shape that this one broadcasts to, or is `reshaped` to."""
        kinds, births = (
            np.array([kind for kind, _ in self.entries], np.uint8),
            np.array([b for _, b in self.entries], np.int32),
        )
        if shape == self.shape:
            lengths = ([part.stop - part.start for part in slab] for slab in slabs_of(shape))
            parts = (
                np.frombuffer(zlib.decompress(data), np.uint8).reshape(own)
                for data, own in zip(self._slabs, lengths, strict=True)
            )
        else:
            flat = np.frombuffer(b"".join(map(zlib.decompress, self._slabs)), np.uint8)
            whole = flat.reshape(shape) if reshaped else np.broadcast_to(flat.reshape(self.shape), shape)
            parts = (whole[slab] for slab in slabs_of(shape))
        return ((np.asarray(kinds[codes]), np.asarray(births[codes])) for codes in parts)

    def _code(self, kind: int, birth: int) -> int:
        if (kind, birth) not in self.entries:
            same_kind = [code for code, (own, _) in enumerate(self.entries) if own == kind]
            if same_kind and len(self.entries) >= _MAX_ENTRIES - 2:  # The last two are kept for the other kinds.
                return same_kind[0]
            self.entries.append((kind, birth))
        return self.entries.index((kind, birth))
