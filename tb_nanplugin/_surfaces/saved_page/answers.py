"""The answers that a saved page holds: every verdict, and then as much detail as its budget allows."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tb_nanplugin._records.history.detail import RecordSource
from tb_nanplugin._surfaces.plugin.library import Library
from tb_nanplugin._surfaces.plugin.parting_view import Side
from tb_nanplugin._surfaces.plugin.query import ParameterError, Query
from tb_nanplugin._surfaces.plugin.resources import RESOURCES
from tb_nanplugin._surfaces.plugin.scope import row_key
from tb_nanplugin._surfaces.saved_page.pairs import Pairs

_REQUEST_BYTES = 2000
"""Charged for each answer on top of its size, so that the budget bounds the time too."""
_ROWS_AT_FIRST = 8


class _OutOfBudgetError(Exception):
    """The next answer does not fit."""


class Answers:
    """The requests that the page will make, each with its answer."""

    def __init__(self, source: RecordSource, budget: int) -> None:
        self.by_request: dict[str, Any] = {}
        """The keys are those of `savedKey` in frontend/src/api.js."""
        self._source, self._library = source, Library()
        self._left = float("inf")
        self._ask("runs")
        self.runs = list(self._library.snapshot(source).runs.values())
        self._ask("unwatched")
        self.unwatched, _ = self._library.unwatched(source)
        self._views = {run.run: self._ask("run", run=run.run) for run in self.runs}
        for run in (run for run in self.runs if len(run.attempts) > 1):
            for attempt in run.attempts:
                self._ask("attempt", run=run.run, attempt=attempt.attempt)
        self._left = budget
        self._pairs = Pairs(self._query({}), budget)
        with contextlib.suppress(_OutOfBudgetError):
            for stage in (self._add_opening, self._add_attempts, self._add_rest):
                for name in self._by_interest:
                    stage(name)
        for side, bundle in self._pairs.bundles().items():
            self.by_request[_key("partings", {"run": side.run, "attempt": str(side.attempt)})] = bundle

    @functools.cached_property
    def _by_interest(self) -> list[str]:
        """One run of each way to fail and one healthy run, before a second of any."""
        groups = [group.runs for group in self._library.snapshot(self._source).comparison.groups]
        turns = itertools.zip_longest(*groups, [run.run for run in self.runs if not run.origin])
        return [name for turn in turns for name in turn if name is not None and self._views[name]["opening"]]

    def _add_opening(self, name: str) -> None:
        view = self._views[name]
        origins = [incident["key"] for incident in view["incidents"]]
        self._add_history(name, view["opening"])
        for key in dict.fromkeys([*origins, *itertools.islice(self._bad_rows(name, view["opening"]), _ROWS_AT_FIRST)]):
            self._add_row(name, view["opening"], key)

    def _add_attempts(self, name: str) -> None:
        view = self._views[name]
        for attempt in view["attempts"]:
            if attempt["attempt"] != view["opening"]["attempt"]:
                scope = {"attempt": attempt["attempt"], "split": attempt["splits"][0], "device": attempt["device"]}
                self._add_history(name, scope)

    def _add_history(self, name: str, scope: dict[str, Any]) -> None:
        """With its comparisons, or not at all."""
        held = len(self.by_request)
        try:
            self._ask("grid", run=name, **scope)
            for size, grids in self._pairs.add(Side(name, scope["attempt"])):
                self._spend(size)
                for grid in grids:
                    self._ask("grid", **grid)
        except _OutOfBudgetError:
            self.by_request = dict(itertools.islice(self.by_request.items(), held))
            raise

    def _add_rest(self, name: str) -> None:
        for attempt in self._views[name]["attempts"]:
            for split in attempt["splits"]:
                scope = {"attempt": attempt["attempt"], "split": split, "device": ""}
                devices = {"", attempt["device"]}
                for row in self._ask("grid", run=name, **scope)["rows"]:
                    devices.update(self._add_row(name, scope, row["key"]))
                for device in sorted(devices):
                    self._ask("grid", run=name, **scope | {"device": device})

    def _add_row(self, name: str, scope: dict[str, Any], key: str) -> list[str]:
        row = {"run": name, "attempt": scope["attempt"], "split": scope["split"], "tensor": key}
        try:
            devices = self._ask("devices", **row)["devices"]
        except ParameterError:  # The row of an incident in another attempt or split.
            return []
        for device in devices:
            if any(kinds for _, _, kinds in device["spans"]):
                self._ask("findings", device=device["device"], **row)
        return [device["device"] for device in devices]

    def _bad_rows(self, name: str, scope: dict[str, Any]) -> Iterator[str]:
        """In the order in which they went bad."""
        table = self._query({"run": name, **scope}).scope().table(scope["device"])
        _, rows = np.nonzero(table.sheet.kinds.T)
        return (row_key(table.tensors[row]) for row in dict.fromkeys(rows.tolist()))

    def _spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise _OutOfBudgetError

    def _query(self, parameters: dict[str, Any]) -> Query:
        return Query(self._library, self._source, {key: str(value) for key, value in parameters.items()})

    def _ask(self, resource: str, **parameters: Any) -> Any:
        """Saves all pages of the answer, and returns the first."""
        query = self._query(parameters)
        key = _key(resource, query.parameters)
        if key not in self.by_request:
            answer = RESOURCES[resource](query)
            self._spend(len(json.dumps(answer)) + _REQUEST_BYTES)
            self.by_request[key] = answer
            for page in range(1, 0 if "page" in parameters else answer.get("pages", 1)):
                self._ask(resource, **parameters, page=page)
        return self.by_request[key]


def _key(resource: str, parameters: Mapping[str, str]) -> str:
    return json.dumps([resource, *sorted(parameters.items())])
