"""The leaves of the nested containers that a checkpoint loads as."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tb_nanplugin._checkpoints.formats.pickled_containers import PickledNamespace


def leaves(name: str, value: Any, separator: str, seen: set[int] | None = None) -> Iterator[tuple[str, Any, bool]]:
    """Each with its path, and whether it was Python numbers. Those come as an array."""
    seen = set() if seen is None else seen
    value = vars(value) if isinstance(value, PickledNamespace) else value
    if type(value) in (float, complex):
        yield name, np.array(value), True
    elif not isinstance(value, Mapping | list | tuple | set):
        yield name, value, False
    elif value and not isinstance(value, Mapping) and all(type(item) is float for item in value):
        yield name, np.array(list(value)), True
    elif id(value) not in seen:  # A pickle may hold itself.
        seen.add(id(value))
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(f"{name}{separator}{key}" if name else str(key), item, separator, seen)
