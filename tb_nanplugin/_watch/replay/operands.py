"""Describes what the blamed op was given."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tb_nanplugin._records.kinds import NEGINF
from tb_nanplugin._records.measure import largest_finite
from tb_nanplugin._records.model import Operand
from tb_nanplugin._records.slabs import Elements, Slab, slabs_of


def describe_operand(
    dtype: str, elements: Elements, is_elementwise: bool, shape: tuple[int, ...], index: tuple[int, ...]
) -> Operand:
    """`shape` is that of the op's result, and `index` that of its first bad element."""
    value, is_masked_row = None, False
    if broadcasts(elements.shape, shape) and 0 not in elements.shape:
        at = slab_under(tuple(slice(i, i + 1) for i in index), elements.shape)
        number = elements.values(at).ravel()[0]
        value = _spell_number(number) if is_elementwise or not elements.shape else None
        if elements.shape and elements.shape[-1] > 1 and number == -np.inf:
            row = (elements.kinds((*at[:-1], *part)) for part in slabs_of(elements.shape[-1:]))
            is_masked_row = all(kinds is not None and (kinds == NEGINF).all() for kinds in row)
    return Operand(dtype, value, largest_finite(elements), is_masked_row, tuple(elements.shape))


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    lengths = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(length in (1, target) for length, target in lengths)


def slab_under(slab: Slab, shape: Sequence[int]) -> Slab:
    """The part of an operand of this shape that is broadcast to a slab of the result."""
    own = slab[len(slab) - len(shape) :]
    return tuple(slice(0, 1) if length == 1 else part for part, length in zip(own, shape, strict=True))


def _spell_number(number: np.generic) -> str:
    return repr(float(f"{number:.6g}")) if np.isrealobj(number) else f"{number:.6g}"
