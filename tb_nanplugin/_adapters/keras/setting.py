"""The part of a run's setting that Keras knows."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

from tb_nanplugin._adapters.keras import internals
from tb_nanplugin._adapters.keras.internals import Model, Optimizer
from tb_nanplugin._adapters.keras.names import without_loss_scaler
from tb_nanplugin._watch.protocol import TrainingSetting


def describe_keras(models: Sequence[Model], optimizers: Sequence[Optimizer]) -> TrainingSetting:
    """Of the first model and the first optimizer. Either sequence may be empty."""
    policy = getattr(getattr(models[0], "dtype_policy", None), "name", None) if models else None
    if not optimizers:
        return TrainingSetting(dtype_policy=policy)
    optimizer = without_loss_scaler(optimizers[0])
    if groups := getattr(optimizer, "param_groups", None):  # PyTorch's, in a custom step.
        rate, epsilon = groups[0].get("initial_lr", groups[0].get("lr")), groups[0].get("eps")
    else:
        rate, epsilon = internals.learning_rate_as_given(optimizer), getattr(optimizer, "epsilon", None)
    return TrainingSetting(
        dtype_policy=policy,
        optimizer=type(optimizer).__name__,
        learning_rate=None if rate is None else _plain_rate(rate),
        epsilon=float(epsilon) if isinstance(epsilon, numbers.Real) else None,
    )


def _plain_rate(rate: Any) -> float | str:
    if callable(rate):
        return getattr(rate, "__name__", type(rate).__name__)
    return float(rate.numpy() if hasattr(rate, "numpy") else rate)
