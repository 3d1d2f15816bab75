"""Two runs, or two attempts of one, side by side: which rows are the same place, and where their magnitudes part."""

from __future__ import annotations

import functools
import heapq
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tb_nanplugin._diagnosis.compare.conditions import is_label
from tb_nanplugin._diagnosis.compare.parting import Parting, find_parting
from tb_nanplugin._diagnosis.compare.parting_text import describe_parting, distinct_texts
from tb_nanplugin._diagnosis.compare.settings import settings_of
from tb_nanplugin._diagnosis.compare.trajectories import Places, Trajectory
from tb_nanplugin._diagnosis.results import Origin
from tb_nanplugin._diagnosis.verdict.runs import diagnose_runs
from tb_nanplugin._records.model import Scalar, Tensor
from tb_nanplugin._records.read.logs import RunLog
from tb_nanplugin._surfaces.plugin.query import Query
from tb_nanplugin._surfaces.plugin.run_views import opening_of
from tb_nanplugin._surfaces.plugin.scope import Scope, row_key, workers_of
from tb_nanplugin._surfaces.plugin.wire import pages_of

_PEERS = 6
"""Each costs the reading of its history."""

Json = dict[str, Any]


@dataclass(frozen=True)
class Side:
    """One attempt of one run."""

    run: str
    attempt: int


def parting_view(query: Query) -> Json:
    sides = []
    for run, parameter in (query.run(), "attempt"), (query.run("other"), "other_attempt"):
        if not (opening := opening_of(query, run)):
            return {"text": "One of the runs has no readable record.", "departures": [], "renamed": [], "scopes": None}
        sides.append(Side(run.run, query.number(parameter, range(1, len(run.attempts) + 1), opening["attempt"])))
    return Comparer(query).answers(*sides)[0]


class Comparer:
    """Keeps what it has read of each attempt, for the saved page's many pairs."""

    def __init__(self, query: Query) -> None:
        self._query, self._runs = query, query.snapshot.runs
        self._attempt = functools.cache(self._read_attempt)
        self._trajectory = functools.cache(self._read_trajectory)
        self._device = functools.cache(self._choose_device)
        self._places = functools.cache(Places)
        self._renamed = functools.cache(_renamed)

    def answers(self, left: Side, right: Side) -> tuple[Json, Json]:
        """For the request that names `left` first, and for the one that names `right` first."""
        # Like is compared with like: the training steps, on the device that went bad.
        harmed = min((left, right), key=lambda side: (self._attempt(side).harm_step, side.run, side.attempt))
        sides = [(side, self._device(side, self._attempt(harmed).device)) for side in (left, right)]
        parting = find_parting(*(self._trajectory(*side) for side in sides))
        return self._answer(parting, *sides), self._answer(parting.mirrored(), *sides[::-1])

    def cells(self, side: Side) -> int:
        """Comparing it takes time in proportion to this."""
        return self._own_trajectory(side).sheet.codes.size

    def _answer(self, parting: Parting, *sides: tuple[Side, str]) -> Json:
        (left, _), (right, _) = sides
        ours, theirs = (self._trajectory(*side) for side in sides)
        names = ("this run", "the other run")
        if left.run == right.run:
            names = f"attempt {left.attempt}", f"attempt {right.attempt}"
        return {
            "text": describe_parting(parting, (ours, theirs), names),
            "departures": [
                {
                    "key": row_key(ours.places.tensors[departure.rows[0]]),
                    "steps": [departure.first_step, departure.last_step],
                    "magnitudes": [float(f"{magnitude:.7g}") for magnitude in departure.magnitudes],
                    "labels": distinct_texts(*departure.magnitudes),
                }
                for departure in parting.departures
            ],
            "renamed": self._renamed(ours.places, theirs.places),
            "scopes": [{"attempt": side.attempt, "split": "train", "device": device} for side, device in sides],
        }

    def _read_attempt(self, side: Side) -> _Attempt:
        run = self._runs[side.run]
        scope = self._query.scope_of(run, side.attempt, "train")
        (alone,) = diagnose_runs([RunLog(run.run, scope.streams)]) if len(run.attempts) > 1 else [run]
        workers = workers_of(scope.streams)
        device = alone.origin.device if alone.origin else workers[0] if len(workers) > 1 else ""
        return _Attempt(scope, alone.origin, alone.status == "failed", device, settings_of(alone))

    def _choose_device(self, side: Side, wanted: str) -> str:
        """Where it does not have that device, or has no other, the one that it opens on."""
        attempt = self._attempt(side)
        devices = attempt.scope.devices_beside(wanted) if wanted else set()
        has_others = len(devices) > 1 or len(workers_of(attempt.scope.streams)) > 1
        return wanted if wanted in devices and has_others else attempt.device

    def _own_trajectory(self, side: Side) -> Trajectory:
        return self._trajectory(side, self._attempt(side).device)

    def _read_trajectory(self, side: Side, device: str) -> Trajectory:
        attempt = self._attempt(side)
        table, unrounded = attempt.scope.table(device), attempt.scope.unrounded(device)
        tripwires = table.coverage.least_in_full <= table.sheet.windows.last - table.sheet.windows.first
        return Trajectory(
            self._places(tuple(map(_place, table.tensors))),
            table.sheet,
            attempt.harm_step if attempt.has_failed else math.inf,
            attempt.settings,
            tripwires if tripwires.any() else None,
            table.inner,
            None if np.isnan(unrounded).all() else unrounded,
            functools.cache(lambda: self._peers(side)),
        )

    def _peers(self, side: Side) -> list[Trajectory]:
        """The healthy runs whose settings are most like its own."""
        own = self._attempt(side).settings

        def distance(name: str) -> tuple[int, str]:
            return sum(not is_label(key) for key, _ in own.items() ^ self._healthy[name][1].items()), name

        nearest = heapq.nsmallest(_PEERS, self._healthy.keys() - {side.run}, key=distance)
        runs = (self._own_trajectory(self._healthy[name][0]) for name in nearest)
        return [run for run in runs if run.sheet.codes.size]

    @functools.cached_property
    def _healthy(self) -> dict[str, tuple[Side, dict[str, Scalar]]]:
        return {
            run.run: (Side(run.run, opening["attempt"]), settings_of(run))
            for run in self._runs.values()
            if run.status in ("finite", "benign") and (opening := opening_of(self._query, run))
        }


@dataclass(frozen=True)
class _Attempt:
    """What one attempt's verdict would be if it were the run's only one."""

    scope: Scope
    origin: Origin | None
    has_failed: bool
    device: str
    settings: dict[str, Scalar]

    @property
    def harm_step(self) -> float:
        return self.origin.step if self.origin else math.inf


def _place(tensor: Tensor) -> Tensor:
    return replace(tensor, device="")


def _renamed(ours: Places, theirs: Places) -> list[tuple[str, str]]:
    keys = ((row_key(ours.tensors[left]), row_key(theirs.tensors[right])) for left, right in ours.match(theirs).T)
    renamed = [pair for pair in keys if pair[0] != pair[1]]
    return renamed[pages_of(renamed)[0]]
