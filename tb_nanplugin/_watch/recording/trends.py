"""The magnitudes before a spell, cut out of the recent steps as evidence for its verdict."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tb_nanplugin._records.history.windows import LEAD_UP_STEPS, Window, stack_magnitudes
from tb_nanplugin._records.model import Tensor, Trend


class TrendKeeper:
    """The keeper adds the initial weights to the recent steps, and cuts trends out of both."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._initial: list[Window] = []

    def set_initial(self, first_step: int, ids: np.ndarray, magnitudes: np.ndarray) -> None:
        """Weights that blow up in the very first update can be compared with nothing else."""
        self._initial = [Window.empty(first_step - 1, len(self._tensors))]
        self._initial[0].magnitudes[ids] = magnitudes

    def of_tensor(self, recent: Iterable[Window], tensor_id: int, step: int) -> Trend | None:
        points = [
            (window.first_step, float(f"{window.magnitudes[tensor_id]:.4g}"))
            for window in recent
            if window.first_step < step and tensor_id < len(window.kinds) and not window.kinds[tensor_id]
        ]
        points = [(number, magnitude) for number, magnitude in points if np.isfinite(magnitude)]
        return Trend(self._tensors[tensor_id].name, *zip(*points, strict=True)) if points else None

    def of_fastest_weight(self, recent: Iterable[Window], step: int) -> Trend | None:
        windows = [window for window in recent if window.first_step < step]
        windows = self._initial * (len(windows) < LEAD_UP_STEPS) + windows
        if len(windows) < 2:
            return None
        magnitudes = stack_magnitudes(windows)
        weights = [index for index in range(len(magnitudes)) if self._tensors[index].role == "weight"]
        if not weights:
            return None
        last_read = np.argmax(~np.isnan(magnitudes[weights, ::-1]), axis=1)  # Not every step has their magnitudes.
        growth = magnitudes[weights, -1 - last_read] / np.fmax(np.fmin.reduce(magnitudes[weights], axis=1), 1.0)
        return self.of_tensor(windows, weights[int(np.argmax(np.nan_to_num(growth)))], step)

    def of_largest_input(self, recent: Iterable[Window], step: int) -> Trend | None:
        """A state that the loop carries from batch to batch is an input of each."""
        windows = [window for window in recent if window.first_step < step]
        last = windows[-1].magnitudes if windows else np.empty(0)
        inputs = [index for index in range(len(last)) if self._tensors[index].role in ("input", "state")]
        return self.of_tensor(windows, inputs[int(np.argmax(np.nan_to_num(last[inputs])))], step) if inputs else None
