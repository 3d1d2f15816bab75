"""A bar over the bytes of all checkpoints, shown only on a terminal."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any


class ProgressBar:
    """The bar of one scan."""

    def __init__(self, total: int) -> None:
        self._lock = threading.Lock()
        self._left = 0
        self._bar: Any = None
        if sys.stderr and sys.stderr.isatty():
            from tqdm import tqdm  # Importing it takes as long as scanning a gigabyte.

            self._bar = tqdm(desc="scanning", total=total, unit="B", unit_scale=True, leave=False)

    @contextlib.contextmanager
    def section(self, size: int) -> Iterator[None]:
        """Advances by just `size`: a file holds more than its tensors, or less if it is compressed."""
        self._left = size
        yield
        self.advance(self._left)

    def advance(self, count: int) -> None:
        if self._bar is not None:
            with self._lock:
                count = min(count, self._left)
                self._left -= count
                self._bar.update(count)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
