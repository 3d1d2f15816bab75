"""Scans each checkpoint, one tensor at a time. What cannot be read never stops the rest."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np

from tb_nanplugin._checkpoints.by_design import excuse, is_bookkeeping, packed_by
from tb_nanplugin._checkpoints.discovery import Candidate, discover
from tb_nanplugin._checkpoints.formats.detection import READERS, identify
from tb_nanplugin._checkpoints.progress import ProgressBar
from tb_nanplugin._checkpoints.results import BadTensor, Checkpoint, Scan, Status
from tb_nanplugin._checkpoints.series import arrange
from tb_nanplugin._checkpoints.stored import THREADS, StoredTensor, UnreadableError
from tb_nanplugin._checkpoints.tally import Tally
from tb_nanplugin._checkpoints.unread import passed_over

_ERRORS_NAMED = 3


def scan(paths: Sequence[str], expected: Sequence[str] = ()) -> Scan:
    """`expected` has shell-style patterns for tensors whose non-finite values are harmless."""
    candidates = discover(paths)
    sizes = [candidate.size for candidate in candidates]
    checkpoints = []
    with ThreadPoolExecutor(THREADS) as pool, contextlib.closing(ProgressBar(sum(sizes))) as bar:
        for candidate, size in zip(candidates, sizes, strict=True):
            with bar.section(size):
                checkpoint = _Scanner(candidate, expected, pool, bar).run()
            if checkpoint.tensors or not candidate.is_guess:
                checkpoints.append(checkpoint)
    folders = [Path(path) for path in paths if os.path.isdir(path)]
    return Scan(*arrange([*checkpoints, *passed_over(folders, checkpoints)]))


class _Scanner:
    """The scanner of one checkpoint."""

    def __init__(self, candidate: Candidate, expected: Sequence[str], pool: Executor, bar: ProgressBar) -> None:
        self._files = candidate.files
        self._expected = expected
        self._pool = pool
        self._bar = bar
        self._result = Checkpoint(str(candidate.path), errors=list(candidate.errors))
        self._magnitudes: list[tuple[float, str]] = []
        self._packed: set[str | None] = set()
        """That a weight is packed may show only after it, or in another shard."""

    def run(self) -> Checkpoint:
        result = self._result
        for file in self._files:
            try:
                self._scan_file(file)
            except Exception as error:  # Each library has exceptions of its own for a damaged file.
                self._note_error(file, error)
        result.errors = list(dict.fromkeys(result.errors))
        result.bad_tensors = [bad for bad in result.bad_tensors if bad.tensor not in self._packed]
        if magnitudes := [(largest, name) for largest, name in self._magnitudes if name not in self._packed]:
            result.largest_magnitude, result.largest_tensor = max(magnitudes, key=lambda pair: pair[0])
        if not result.tensors and not result.errors:
            result.errors.append("holds no tensors")
        if (more := len(result.errors) - _ERRORS_NAMED) > 1:
            result.errors[_ERRORS_NAMED:] = [f"and {more:,} more faults"]
        result.status = _status(result)
        return result

    def _scan_file(self, file: Path) -> None:
        self._result.format = identify(file)
        for item in READERS[self._result.format](file):
            try:
                if isinstance(item, UnreadableError):
                    raise item
                self._scan_tensor(item)
            except Exception as error:
                self._note_error(file, error)

    def _scan_tensor(self, tensor: StoredTensor) -> None:
        others = [self._pool.submit(self._tally, part) for part in tensor.parts[1:]]
        try:
            tally = self._tally(tensor.parts[0]) if tensor.parts else Tally()
        finally:
            wait(others)  # The next tensor's parts share their buffers.
        result, tally = self._result, sum((other.result() for other in others), tally)
        result.tensors += 1
        reason = None
        if tally.first_bad is not None:
            position, reason = tally.first_bad, excuse(tensor, tally, self._expected)
            index = tensor.locate(position) if tensor.locate else map(int, np.unravel_index(position, tensor.shape))
            described = (tensor.name, tensor.alias, tensor.dtype, tensor.shape)
            result.bad_tensors.append(BadTensor(*described, tally.counts, tuple(index), reason is None, reason))
        self._packed.add(packed_by(tensor.name))
        if tally.largest is not None and not reason and not is_bookkeeping(tensor):
            self._magnitudes.append((tally.largest, tensor.name))

    def _tally(self, chunks: Iterable[np.ndarray]) -> Tally:
        tally = Tally()
        for chunk in chunks:
            tally += Tally.of(chunk)
            self._bar.advance(chunk.nbytes)
        return tally

    def _note_error(self, file: Path, error: Exception) -> None:
        cause = str(UnreadableError.wrapping(error))
        self._result.errors.append(f"{file.name}: {cause}" if len(self._files) > 1 else cause)


def _status(checkpoint: Checkpoint) -> Status:
    if any(tensor.harmful for tensor in checkpoint.bad_tensors):
        return "failed"
    return "unknown" if checkpoint.errors else "benign" if checkpoint.bad_tensors else "finite"
