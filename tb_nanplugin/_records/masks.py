"""Masks: exact up to `MASK_CELLS` elements, and pooled above so that a single bad element still shows."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from tb_nanplugin._records.codec import DamagedRecordError, inflate
from tb_nanplugin._records.model import Mask
from tb_nanplugin._records.slabs import Slab

MASK_CELLS = 16_384
WHOLE_ROWS = 1024
"""The first axis is left unpooled up to this length, since it names the rows of the batch."""
AXIS_CAPS = tuple(MASK_CELLS >> shift for shift in range(MASK_CELLS.bit_length()))
"""Cells per axis, of which the largest that fits is taken."""


def pooled_shape(shape: Sequence[int], pool: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-length // size) for length, size in zip(shape, pool, strict=True))


def choose_pool(shape: Sequence[int]) -> tuple[int, ...]:
    """How many elements of each axis share a cell."""
    for cap in AXIS_CAPS:
        caps = [max(cap, WHOLE_ROWS), *[cap] * len(shape)]
        pool = tuple(max(1, -(-length // most)) for length, most in zip(shape, caps, strict=False))
        if math.prod(pooled_shape(shape, pool)) <= MASK_CELLS:
            break
    return pool


def pack_mask(cells: np.ndarray, pool: Sequence[int]) -> Mask:
    return Mask(cells.shape, tuple(pool), zlib.compress(cells.astype(np.uint8).tobytes()))


def pooled_piece(slab: Slab, kinds: np.ndarray, pool: Sequence[int]) -> tuple[Slab, np.ndarray]:
    """The cells that a slab touches, and what it adds to them."""
    for axis, (part, size) in enumerate(zip(slab, pool, strict=True)):
        if size > 1 and kinds.shape[axis] > 1:
            starts = np.maximum(np.arange(part.start // size * size, part.stop, size) - part.start, 0)
            kinds = np.bitwise_or.reduceat(kinds, starts, axis=axis)
    return tuple(slice(part.start // size, -(-part.stop // size)) for part, size in zip(slab, pool, strict=True)), kinds


def mask_of(shape: Sequence[int], pieces: Iterable[tuple[Slab, np.ndarray]]) -> Mask:
    pool = choose_pool(shape)
    cells = np.zeros(pooled_shape(shape, pool), np.uint8)
    for place, kinds in pieces:
        cells[place] |= kinds
    return pack_mask(cells, pool)


def mask_cells(mask: Mask) -> np.ndarray:
    cells = np.frombuffer(inflate(mask.cells, MASK_CELLS), np.uint8)
    if len(mask.pool) != len(mask.shape) or min((*mask.shape, *mask.pool), default=1) < 1:
        raise DamagedRecordError(f"a mask has the impossible shape {mask.shape} or pool {mask.pool}")
    try:
        return cells.reshape(mask.shape)
    except ValueError as error:
        raise DamagedRecordError(f"a mask of shape {mask.shape} holds {cells.size} cells") from error
