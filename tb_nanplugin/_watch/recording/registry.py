"""Numbers a stream's tensors, for the bulk records."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import numpy as np

from tb_nanplugin._records.model import Catalogue, Tensor
from tb_nanplugin._records.step import Layout


class TensorRegistry:
    """The registry gives each of a stream's tensors an id, in the order in which they are first seen."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._places: dict[tuple[str, str, int], dict[str, int]] = {}
        self._layouts: WeakKeyDictionary[Layout, np.ndarray] = WeakKeyDictionary()
        self._logged: dict[tuple[str, str, str, int], Layout] = {}
        self._taken = 0

    @property
    def places(self) -> int:
        """How many tensors there are, counting one on several devices once."""
        return len(self._places)

    def id_of(self, tensor: Tensor) -> int:
        devices = self._places.setdefault((tensor.name, tensor.role, tensor.occurrence), {})
        if tensor.device not in devices:
            devices[tensor.device] = len(self.tensors)
            self.tensors.append(tensor)
        return devices[tensor.device]

    def ids(self, layout: Layout) -> np.ndarray:
        if (ids := self._layouts.get(layout)) is None:
            ids = self._layouts[layout] = np.array([self.id_of(tensor) for tensor in layout.tensors], np.intp)
        return ids

    def logged_layout(self, name: str, device: str, dtype: str, expected: int) -> Layout:
        if (layout := self._logged.get((name, device, dtype, expected))) is None:
            twin = next(iter(self._places.get((name, "logged", 0), {}).values()), None)
            order = self.places if twin is None else self.tensors[twin].order
            layout = Layout([Tensor(name, "logged", None, device, dtype, order, expected=expected)])
            self._logged[name, device, dtype, expected] = layout
        return layout

    def take(self) -> Catalogue | None:
        """The tensors that have not been taken yet."""
        first, self._taken = self._taken, len(self.tensors)
        return Catalogue(first, tuple(self.tensors[first:])) if first < self._taken else None
