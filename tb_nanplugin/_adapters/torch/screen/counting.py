"""The exact look at a bad tensor. A sparse one is never made dense."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch

from tb_nanplugin._adapters.torch.tensors import local_part, to_numpy
from tb_nanplugin._records.masks import choose_pool, pack_mask, pooled_shape
from tb_nanplugin._records.measure import measure
from tb_nanplugin._records.model import Measurement
from tb_nanplugin._records.slabs import element_kinds


def measure_tensor(tensor: torch.Tensor) -> Measurement:
    local = local_part(tensor)
    if local is None or local.layout is torch.strided:
        return measure(to_numpy(tensor))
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
