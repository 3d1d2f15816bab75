"""Steady growth toward a dtype's limit: seen coming, and recognised afterwards."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from tb_nanplugin._diagnosis.wording import counted
from tb_nanplugin._records.history.windows import Window, stack_magnitudes
from tb_nanplugin._records.measure import dtype_limit
from tb_nanplugin._records.model import Forecast, Scalar, Tensor, Trend

_SAMPLES = 9
_STRIDES = (1, 8, 64, 512)
"""Steps between samples: a drift of a percent a step is as fatal as a doubling, only later."""
_LEAST_GROWTH = math.log(16)
_LEAST_ALARMING = 256.0


def steady_rate(steps: np.ndarray, magnitudes: np.ndarray) -> float | None:
    """The logarithm of the growth per step, if it is geometric: counters, sums and warm-ups slow down instead."""
    with np.errstate(all="ignore"):
        logs = np.log(magnitudes)
        rates = np.diff(logs) / np.diff(steps)
    if len(rates) < 4 or not np.all(np.isfinite(rates) & (rates > 0)) or logs[-1] - logs[0] < _LEAST_GROWTH:
        return None
    early, late = (float(half.mean()) for half in np.array_split(rates, 2))
    return late if late >= 0.85 * early and rates.max() <= 3 * rates.min() else None


def steady_factor(trend: Trend | None) -> float | None:
    """The growth per step just before a failure, if it was geometric."""
    if trend is None or len(trend.steps) != len(trend.magnitudes):
        return None
    for span in (_SAMPLES, len(trend.steps)):
        if rate := steady_rate(np.array(trend.steps[-span:]), np.array(trend.magnitudes[-span:])):
            return math.exp(min(rate, 700))
    return None


class Forecaster:
    """Watches a stream's magnitudes at several time scales."""

    def __init__(self) -> None:
        self._samples: list[deque[Window]] = [deque(maxlen=_SAMPLES) for _ in _STRIDES]
        self._samples_in_full: list[deque[Window]] = [deque(maxlen=_SAMPLES) for _ in _STRIDES]
        """Where not every step is read in full, only these show the inner outputs."""
        self._thresholds = np.empty(0)
        self._count = self._count_in_full = 0
        self._quiet_until = -math.inf
        self._warned: set[str] = set()

    def add(self, window: Window, tensors: Sequence[Tensor], in_full: bool = True) -> Forecast | None:
        """Takes one finished step. Of tensors that grow together only the first to overflow is announced."""
        self._count += 1
        due = [samples for samples, stride in zip(self._samples, _STRIDES, strict=True) if self._count % stride == 0]
        self._count_in_full += in_full
        strides = zip(self._samples_in_full, _STRIDES, strict=True)
        due_in_full = [samples for samples, stride in strides if in_full and self._count_in_full % stride == 0]
        for samples in due + due_in_full:
            samples.append(window)
        due += due_in_full if self._count_in_full < self._count else []
        if len(self._thresholds) != len(window.magnitudes):
            added = tensors[len(self._thresholds) : len(window.magnitudes)]
            self._thresholds = np.append(self._thresholds, [_threshold(tensor) for tensor in added])
        large = window.magnitudes > self._thresholds
        if window.last_step < self._quiet_until or not large.any():
            return None
        forecasts = [f for samples in due for f in self._extrapolate(samples, np.flatnonzero(large), tensors)]
        soonest = min(forecasts, key=lambda forecast: forecast.overflow_step, default=None)
        if soonest:
            self._warned.update(forecast.tensor.name for forecast in forecasts)
            self._quiet_until = 2 * soonest.overflow_step - soonest.step
        return soonest

    def _extrapolate(self, samples: deque[Window], ids: np.ndarray, tensors: Sequence[Tensor]) -> list[Forecast]:
        if len(samples) < _SAMPLES:
            return []
        samples[0].grow(len(samples[-1].magnitudes))
        ids = ids[samples[-1].magnitudes[ids] / math.exp(_LEAST_GROWTH) >= samples[0].magnitudes[ids]]
        if not len(ids):
            return []
        steps = np.array([window.last_step for window in samples])
        forecasts = []
        for tensor, magnitudes in zip([tensors[i] for i in ids], stack_magnitudes(samples)[ids], strict=True):
            limit, rate = dtype_limit(tensor.dtype), steady_rate(steps, magnitudes)
            if rate and limit and tensor.name not in self._warned:
                step, magnitude = int(steps[-1]), float(magnitudes[-1])
                overflow_step = step + max(1, math.ceil((math.log(limit) - math.log(magnitude)) / rate))
                forecasts.append(Forecast(step, tensor, magnitude, math.exp(min(rate, 700)), overflow_step))
        return forecasts


def _threshold(tensor: Tensor) -> float:
    """The magnitude from which growth is alarming: a third of the way to the limit, on a log scale."""
    limit = dtype_limit(tensor.dtype)
    # Gradients may carry a loss scale that doubles by design; what they do shows in the weights.
    return math.inf if limit is None or tensor.role == "gradient" else max(limit ** (1 / 3), _LEAST_ALARMING)


def growth_phrase(factor: float, setting: dict[str, Scalar]) -> str:
    amount = f"{factor:.3g}×" if factor >= 1.5 else f"{factor - 1:.2%}"
    replicas = setting.get("replicas")
    if isinstance(replicas, int) and replicas > 1 and abs(factor / replicas - 1) < 0.03:
        return f"{amount} a step, which is the number of replicas"
    return f"{amount} a step"


def forecast_message(forecast: Forecast, setting: dict[str, Scalar]) -> str:
    tensor, ahead = forecast.tensor, forecast.overflow_step - forecast.step
    return (
        f"{tensor.name} will overflow {tensor.dtype} at about step {forecast.overflow_step:,}, "
        f"{counted(ahead, 'step')} after step {forecast.step:,}: it is at {forecast.magnitude:.3g} "
        f"and grows {growth_phrase(forecast.factor, setting)}"
    )
