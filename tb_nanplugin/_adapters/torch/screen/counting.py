"""The exact look at a bad tensor: on its device, a slab at a time. A sparse one is never made dense."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch

from tb_nanplugin._adapters.torch.tensors import extremes_of, is_inexact, local_part, reducible, to_numpy
from tb_nanplugin._records.masks import choose_pool, pack_mask, pooled_shape
from tb_nanplugin._records.measure import measure
from tb_nanplugin._records.model import Measurement
from tb_nanplugin._records.slabs import Elements, Slab, element_kinds


class TensorElements(Elements):
    """These are the elements of a dense tensor. Only a slab that is bad comes to the host."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self._tensor = tuple(tensor.shape), tensor

    def values(self, slab: Slab) -> np.ndarray:
        return to_numpy(self._tensor[slab])

    def kinds(self, slab: Slab) -> np.ndarray | None:
        return None if is_finite(self._tensor[slab]) else element_kinds(self.values(slab))

    def spread(self, slab: Slab) -> tuple[float, float]:
        part = self._tensor[slab]
        if not part.is_floating_point() or not part.numel():
            return super().spread(slab)
        finite = (part if part.dtype is torch.float64 else part.float()).nan_to_num(0.0, 0.0, 0.0).abs_()
        largest = finite.max()
        squares = finite.div_(largest).square_().sum()
        unit, total = torch.stack([largest, squares]).tolist()
        return (unit, total) if unit else (0.0, 0.0)


def elements_of(local: torch.Tensor) -> Elements:
    """Of a large sparse tensor, only the stored values."""
    return TensorElements(local) if local.layout is torch.strided else Elements(to_numpy(local))


def is_finite(local: torch.Tensor) -> bool:
    if not is_inexact(local) or not (values := reducible(local)).numel():
        return True
    return all(map(math.isfinite, extremes_of(values).tolist()))


def measure_tensor(tensor: torch.Tensor) -> Measurement:
    local = local_part(tensor)
    if local is None:
        return measure(np.zeros(0))
    if local.layout is torch.strided:
        return measure(TensorElements(local))
    sparse = local.to_sparse_coo().coalesce()
    shape, values = tuple(sparse.shape), to_numpy(sparse.values())
    stored = measure(values)
    bad = stored.counts.total
    share = (values.size - bad) / (math.prod(shape) - bad or 1)  # The zeros count toward the RMS.
    whole = replace(stored, shape=shape, magnitude=(stored.magnitude or 0.0) * math.sqrt(share))
    if not bad:
        return whole
    kinds = element_kinds(values)
    entries, *within = np.nonzero(kinds)
    indices = [*to_numpy(sparse.indices())[:, entries], *within]
    pool = choose_pool(shape)
    cells = np.zeros(pooled_shape(shape, pool), np.uint8)
    np.bitwise_or.at(cells, tuple(axis // size for axis, size in zip(indices, pool, strict=True)), kinds[kinds != 0])
    return replace(whole, first_index=tuple(int(axis[0]) for axis in indices), mask=pack_mask(cells, pool))
