"""`summary.SummaryWriter`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from tensorboard.compat.proto import summary_pb2
from torch.utils import tensorboard

from tb_nanplugin._adapters.torch.screen.counting import measure_tensor
from tb_nanplugin._adapters.torch.tensors import device_name, dtype_name, is_too_sparse, local_part, to_numpy
from tb_nanplugin._records.kinds import parse_expected
from tb_nanplugin._records.measure import as_numeric, measure
from tb_nanplugin._records.model import Measurement
from tb_nanplugin._watch.probes import check_name
from tb_nanplugin._watch.summaries.place import LoggedPlace
from tb_nanplugin._watch.summaries.streams import report_fault, stream_of

_LARGEST = float(np.finfo(np.float32).max)
"""TensorBoard reads this format's edges as float32, and one that is Inf blanks the chart."""


class SummaryWriter(tensorboard.SummaryWriter):
    """A drop-in for PyTorch's `SummaryWriter`. Only `add_histogram` differs."""

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Any = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
        *,
        expected: str | Iterable[str] = (),
    ) -> None:
        """Draws the finite values, and records the counts, magnitude and mask. A first offender is on disk on return.

        It never raises on NaN or Inf.

        Args:
            tag, values, global_step, bins, walltime, max_bins: as for PyTorch's own.
            expected: kinds that are harmless here, of "nan", "+inf" and "-inf".

        Raises:
            TypeError: if `values` holds no numbers.
        """
        check_name(tag, "add_histogram")
        kinds, is_tensor = parse_expected(expected), isinstance(values, torch.Tensor)
        if is_tensor and (values.is_quantized or local_part(values) is None):  # It has no elements to read.
            super().add_histogram(tag, values, global_step, bins, walltime, max_bins)
            return
        if is_tensor:
            array, place = (
                to_numpy(values),
                LoggedPlace(tag, device_name(values.device), dtype_name(values.dtype), kinds),
            )
        else:
            array, dtype = as_numeric(values, f"add_histogram({tag!r})")
            place = LoggedPlace(tag, "CPU:0", dtype, kinds)
        is_dense, step = not (is_tensor and is_too_sparse(values)), 0 if global_step is None else int(global_step)
        self._record(place, step, lambda: measure(array) if is_dense else measure_tensor(values))
        self._draw(tag, array, global_step, bins, walltime, max_bins)

    def _record(self, place: LoggedPlace, step: int, look: Callable[[], Measurement]) -> None:
        def write(summary: bytes, event_step: int) -> None:
            # Unlike `file_writer`, it opens a new file after `close`, as all the other methods do.
            self._get_file_writer().add_summary(summary_pb2.Summary.FromString(summary), event_step)

        def write_durably(summary: bytes, event_step: int) -> None:
            write(summary, event_step)
            self.flush()

        try:
            rest, event_step = stream_of(self).add(place, step, look(), write_durably)
            if rest:
                write(rest, event_step)
        except Exception as error:
            report_fault(place.name, error)

    def _draw(self, tag: str, array: np.ndarray, step: Any, bins: Any, walltime: Any, max_bins: int | None) -> None:
        is_finite = np.isfinite(array)
        finite = array.real[is_finite].astype(np.float64).clip(-_LARGEST, _LARGEST)
        if isinstance(bins, str) and bins == "tensorflow" and finite.size:
            bins = _covering(self.default_bins, finite.min(), finite.max())
        try:
            super().add_histogram(tag, finite, step, bins, walltime, max_bins)
        except ValueError:  # No value is left, or none within the bins.
            if is_finite.all():
                raise
            self.add_histogram_raw(tag, 0, 0, 0, 0, 0, [0], [0], step, walltime)


def _covering(edges: list[float], low: float, high: float) -> list[float]:
    """PyTorch's bins end at ±1e20, and it raises if all values lie beyond, as they may just before an overflow."""
    return [*[low] * bool(low < edges[0]), *edges, *[high] * bool(high > edges[-1])]
