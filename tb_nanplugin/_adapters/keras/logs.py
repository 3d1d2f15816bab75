"""What the callbacks and the progress bar are told of a step that was dropped."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tb_nanplugin._adapters.keras.internals import Model


def logs_without_step(model: Model, logs: Any, earlier: Any) -> Any:
    """The logs as if the step had not run, so that `TerminateOnNaN` and the like see no NaN that was kept out.

    Call it once the metrics' variables are put back. An entry that is no metric's result and is not finite gets its
    value in `earlier`, which are the logs that were handed on last, or else is left out.
    """
    if not isinstance(logs, Mapping):
        return logs
    results = model.get_metrics_result() if hasattr(model, "get_metrics_result") else {}
    earlier = earlier if isinstance(earlier, Mapping) else {}
    shown = {}
    for name, value in logs.items():
        if name in results:
            shown[name] = results[name]
        elif _is_finite(value):
            shown[name] = value
        elif name in earlier:
            shown[name] = earlier[name]
    return shown


def _is_finite(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_finite, value.values()))
    # NumPy takes no torch tensor that has a gradient or is on an accelerator.
    array = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
    return array.dtype.kind in "OSU" or bool(np.isfinite(array).all())
