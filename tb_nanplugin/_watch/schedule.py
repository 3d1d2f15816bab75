"""Which steps are read in full, where an ordinary step is only a tripwire."""

from __future__ import annotations

import math
import statistics
import time
from collections import deque
from weakref import WeakKeyDictionary

import numpy as np

from tb_nanplugin._records.model import Split
from tb_nanplugin._records.step import Layout, Step
from tb_nanplugin._watch.options import Options

DENSE_STEPS = 16
"""At the start, and after a magnitude has moved: enough for a forecast."""
SHARE_OF_TIME = 0.01

_FIRST_STRIDE = 32
_LONGEST_STRIDE = 4096
_TIMINGS = 7
_NOTABLE_MAGNITUDE = 256.0
_NOTABLE_GROWTH = 2.0


class ReadingSchedule:
    """The schedule implements `Schedule`, by `every=`. With "auto" it times the steps that it is asked about."""

    def __init__(self, options: Options) -> None:
        self.is_always = options.every == 1 or options.replay is False
        self._harmed: dict[Split, bool] = {}
        self._every = None if options.every == "auto" else options.every
        self._stride = self._every or _FIRST_STRIDE
        self._dense = 1 if self._every else DENSE_STEPS
        """How many more training steps are read whatever their number."""
        self._validations = 0
        self._ordinary_seconds: deque[float] = deque(maxlen=_TIMINGS)
        """Since the last full read. Older ones would not compare, as a machine's speed drifts."""
        self._costs = deque([_FIRST_STRIDE * SHARE_OF_TIME] * (_TIMINGS // 2), maxlen=_TIMINGS)
        """What the last full reads have added, in ordinary steps."""
        self._begun: tuple[int, bool, float] | None = None
        """Of the training step under way: its number, whether it is due, and when it began."""
        self._peaks: WeakKeyDictionary[Layout, np.ndarray] = WeakKeyDictionary()

    def is_harm_open_in(self, split: Split) -> bool:
        return self._harmed.get(split, False)

    def is_due(self, split: Split, number: int) -> bool:
        if split == "validation":  # On a grid of its own, since many batches share a step's number.
            count, self._begun = self._validations, None  # Its time is no part of a step's.
            return self.is_always or (count % self._every == 0 if self._every else count & (count - 1) == 0)
        if self._begun and self._begun[0] == number:
            return self.is_always or self._begun[1]
        now = time.perf_counter()
        if self._begun and not self._every:
            self._note_time(self._begun[1], now - self._begun[2])
        self._begun = (number, self.is_always or self._dense > 0 or number % self._stride == 0, now)
        return self._begun[1]

    def pass_over_validation(self) -> None:
        self._validations += 1

    def read_everything(self) -> None:
        self.is_always = True

    def note_step(self, step: Step, is_harmful: bool) -> None:
        self._harmed |= {"validation": False, step.split: is_harmful}
        if step.split == "validation":
            self._validations += 1
            return
        self._dense = max(0, self._dense - 1)
        if (
            not is_harmful
            and step.kinds is not None
            and any(step.layout.tensors[at].role == "gradient" for at in step.bad_positions())
        ):
            self._dense = max(self._dense, 1)  # It is likely to come again, and a trip costs a second pass.
        if not (self._every or self.is_always) and self._has_moved(step):
            self._dense = DENSE_STEPS

    def _note_time(self, in_full: bool, seconds: float) -> None:
        if not in_full:
            self._ordinary_seconds.append(seconds)
        elif self._ordinary_seconds:
            self._costs.append(seconds / max(statistics.median(self._ordinary_seconds), 1e-9) - 1)
            self._ordinary_seconds.clear()
            # Noise makes many a full read look free, and a pause may make one look dear.
            needed = sorted(self._costs)[-2] / SHARE_OF_TIME
            self._stride = 1 << math.ceil(math.log2(min(max(needed, 2), _LONGEST_STRIDE)))

    def _has_moved(self, step: Step) -> bool:
        """Whether a large magnitude has outgrown all its earlier ones. That can happen only so often."""
        if (peaks := self._peaks.get(step.layout)) is None:
            # Gradients may carry a loss scale that doubles by design.
            floors = [np.inf if tensor.role == "gradient" else _NOTABLE_MAGNITUDE for tensor in step.layout.tensors]
            self._peaks[step.layout] = np.fmax(floors, step.magnitudes * _NOTABLE_GROWTH)
            return False
        if not (moved := step.magnitudes > peaks).any():
            return False
        peaks[moved] = step.magnitudes[moved] * _NOTABLE_GROWTH
        return True
