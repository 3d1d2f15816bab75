"""Magnitudes and kinds over the steps, thinned as they are written.

The first 256 steps are kept one by one. After that each doubling of the run's length gets 128 windows, which
keep the worst of their steps, so a run's history grows with the logarithm of its length.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tb_nanplugin._records.codec import DamagedRecordError
from tb_nanplugin._records.model import History, Split

LEAD_UP_STEPS = 64
_AFTERMATH_STEPS = 32
_WINDOWS_PER_DOUBLING = 128

# A magnitude is stored as a 16-bit logarithm, which spans float64 in steps of 2.3%.
CODES_PER_OCTAVE = 30
CODE_OF_ONE = 32768
_UNKNOWN, ZERO = 0, 1


@dataclass
class Window:
    """The worst of one or more steps, indexed by tensor id. NaN and no kind means not recorded."""

    first_step: int
    last_step: int
    magnitudes: np.ndarray
    kinds: np.ndarray

    @classmethod
    def empty(cls, step: int, size: int) -> Window:
        return cls(step, step, np.full(size, np.nan), np.zeros(size, np.uint8))

    def grow(self, size: int) -> None:
        if (missing := size - len(self.kinds)) > 0:
            self.magnitudes = np.concatenate([self.magnitudes, np.full(missing, np.nan)])
            self.kinds = np.concatenate([self.kinds, np.zeros(missing, np.uint8)])


@dataclass(frozen=True)
class Grid:
    """A decoded `History`: one row per tensor id, one column per window."""

    first_steps: np.ndarray
    last_steps: np.ndarray
    tensor_ids: np.ndarray
    codes: np.ndarray
    kinds: np.ndarray

    @property
    def magnitudes(self) -> np.ndarray:
        magnitudes = np.exp2(np.minimum((self.codes.astype(np.float64) - CODE_OF_ONE) / CODES_PER_OCTAVE, 1023.99))
        magnitudes[self.codes == ZERO] = 0.0
        magnitudes[self.codes == _UNKNOWN] = np.nan
        return magnitudes


class HistoryBuffer:
    """Folds one split's steps into windows, and remembers the latest ones as they were."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self.recent: deque[Window] = deque(maxlen=LEAD_UP_STEPS + 1)
        self.steps = 0
        self._windows: list[Window] = []
        self._room = 0
        self._fine_until = 0
        self._unfolded = False
        self._first_step: int | None = None

    @property
    def pending(self) -> int:
        return len(self._windows)

    def add(self, step: int, size: int, ids: np.ndarray, magnitudes: np.ndarray, kinds: np.ndarray | None) -> None:
        """Adds readings of the tensors `ids`, out of `size` known ones. A step may come in several parts."""
        if self.recent and self.recent[-1].first_step == step:
            current = self.recent[-1]
            current.grow(size)
            magnitudes = np.fmax(current.magnitudes[ids], magnitudes)
        else:
            self._fold()
            current = Window.empty(step, size)
            self.recent.append(current)
            self.steps += 1
            if self._first_step is None:
                self._first_step = step
        current.magnitudes[ids] = magnitudes
        if kinds is not None:
            current.kinds[ids] |= kinds
        self._unfolded = True

    def lead_up(self) -> History:
        """The latest steps one by one. The next few will be kept so too."""
        self._fine_until = self.steps + _AFTERMATH_STEPS
        self._room = 0
        return _pack(self._split, self.recent)

    def take(self) -> History | None:
        """All that has not been taken yet."""
        self._fold()
        windows, self._windows, self._room = self._windows, [], 0
        if not windows:
            return None
        return _pack(self._split, windows, windows[0].first_step == windows[0].last_step == self._first_step)

    def _fold(self) -> None:
        if not self._unfolded:
            return
        self._unfolded = False
        step = self.recent[-1]
        if not self._room or step.first_step < self._windows[-1].last_step:
            width = 1 << max(0, (self.steps // _WINDOWS_PER_DOUBLING).bit_length() - 1)
            self._room = 1 if self.steps <= self._fine_until else width - (self.steps - 1) % width
            self._windows.append(Window.empty(step.first_step, len(step.kinds)))
        window = self._windows[-1]
        window.grow(len(step.kinds))
        window.last_step = step.first_step
        np.fmax(window.magnitudes, step.magnitudes, out=window.magnitudes)
        window.kinds |= step.kinds
        self._room -= 1


def stack_magnitudes(windows: Sequence[Window]) -> np.ndarray:
    """Tensors × windows."""
    size = max(len(window.kinds) for window in windows)
    for window in windows:
        window.grow(size)
    return np.stack([window.magnitudes for window in windows], axis=1)


def to_codes(magnitudes: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        codes = np.clip(np.rint(np.log2(magnitudes) * CODES_PER_OCTAVE) + CODE_OF_ONE, ZERO, 0xFFFF)
    return np.nan_to_num(codes, nan=_UNKNOWN).astype("<u2")


def _pack(split: Split, windows: Sequence[Window], is_first: bool = False) -> History:
    magnitudes = stack_magnitudes(windows)
    kinds = np.stack([window.kinds for window in windows], axis=1)
    ids = np.flatnonzero(~np.isnan(magnitudes).all(axis=1) | kinds.any(axis=1))
    with np.errstate(over="ignore"):
        unrounded = magnitudes[ids, 0].astype("<f4").tobytes() if is_first else None
    return History(
        split,
        tuple(window.first_step for window in windows),
        tuple(window.last_step for window in windows),
        ids.astype("<u4").tobytes(),
        to_codes(magnitudes[ids]).tobytes(),
        kinds[ids].tobytes(),
        unrounded,
    )


def unpack(history: History) -> Grid:
    try:
        ids = np.frombuffer(history.tensor_ids, "<u4")
        first_steps, last_steps = np.array([history.first_steps, history.last_steps], np.int64)
        codes = np.frombuffer(history.magnitudes, "<u2").reshape(len(ids), len(first_steps))
        kinds = np.frombuffer(history.kinds, np.uint8).reshape(codes.shape)
    except ValueError as error:
        raise DamagedRecordError(f"the parts of a history record do not fit together ({error})") from error
    return Grid(first_steps, last_steps, ids, codes, kinds)
