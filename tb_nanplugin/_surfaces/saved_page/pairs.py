"""Where any two of a saved page's attempts part. It is worked out here, so that the rule needs no copy in the page."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Iterator
from typing import Any

from tb_nanplugin._surfaces.plugin.parting_view import Comparer, Side
from tb_nanplugin._surfaces.plugin.query import Query

# The number of pairs grows with the square of the runs, so their time has a budget too, counted in cells compared.
_CELLS_FOR_EACH_BYTE = 25
_CELLS_FOR_EACH_PAIR = 40_000


class _Bundle:
    """One attempt's answers, as deflated lines of JSON. They repeat each other's words, and shrink to a tenth."""

    def __init__(self) -> None:
        self._deflater = zlib.compressobj(memLevel=5)
        self._parts: list[bytes] = []

    def add(self, other: Side, answer: dict[str, Any]) -> int:
        """Returns the bytes that it adds to the page."""
        line = json.dumps([other.run, other.attempt, answer], separators=(",", ":")) + "\n"
        self._parts.append(self._deflater.compress(line.encode()) + self._deflater.flush(zlib.Z_SYNC_FLUSH))
        return len(self._parts[-1]) * 4 // 3

    def close(self) -> str:
        return base64.b64encode(b"".join(self._parts) + self._deflater.flush()).decode()


class Pairs:
    """Compares each attempt that is added with all the earlier ones or, once time is up, with one healthy run."""

    def __init__(self, query: Query, budget_bytes: int) -> None:
        self._runs, self._comparer = query.snapshot.runs, Comparer(query)
        self._cells_left = budget_bytes * _CELLS_FOR_EACH_BYTE
        self._bundles: dict[Side, _Bundle] = {}

    def add(self, side: Side) -> Iterator[tuple[int, list[dict[str, Any]]]]:
        """For each new pair, its size and the requests for the two heat maps that it refers to."""
        others = list(self._bundles)
        self._bundles[side] = _Bundle()
        self._cells_left -= len(others) * (self._comparer.cells(side) + _CELLS_FOR_EACH_PAIR)
        if self._cells_left < 0:
            others = [other for other in others if not self._runs[other.run].origin][:1]
        for other in others:
            ours, theirs = self._comparer.answers(side, other)
            size = self._bundles[side].add(other, ours) + self._bundles[other].add(side, theirs)
            yield size, [{"run": each.run, **scope} for each, scope in zip((side, other), ours["scopes"], strict=True)]

    def bundles(self) -> dict[Side, str]:
        """`savedAnswers` in frontend/src/api.js reads them."""
        return {side: bundle.close() for side, bundle in self._bundles.items()}
