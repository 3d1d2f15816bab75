"""What the callbacks and the progress bar are told of a step that was dropped."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tb_nanplugin._adapters.keras.internals import Model


def logs_without_step(model: Model, logs: Any, earlier: Any) -> Any:
    """The logs as if the step had not run, so that `TerminateOnNaN` and the like see no NaN that was kept out.

    Call it once the metrics' variables are put back. `earlier` are the logs that were handed on last. With nothing
    better to show, an entry is zero, as a metric is before its first batch.
    """
    if not isinstance(logs, Mapping):
        return logs
    results = model.get_metrics_result() if hasattr(model, "get_metrics_result") else {}
    earlier = earlier if isinstance(earlier, Mapping) else {}
    shown = {}
    for name, value in logs.items():
        # A zero may be that of a metric which the step does not use, as a custom one may not use Keras's `loss`.
        if name in results and np.any(_on_host(results[name]) != 0):
            shown[name] = results[name]
        else:
            is_sound = name not in results and _is_finite(value)
            shown[name] = value if is_sound else earlier.get(name, results.get(name, 0.0))
    return shown


def _is_finite(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_finite, value.values()))
    array = _on_host(value)
    return array.dtype.kind in "OSU" or bool(np.isfinite(array).all())


def _on_host(value: Any) -> np.ndarray:
    # NumPy takes no torch tensor that has a gradient or is on an accelerator.
    return np.asarray(value.tolist() if hasattr(value, "tolist") else value)
