"""What recurs across the attempts of one run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from tb_nanplugin._diagnosis.results import Origin, Run
from tb_nanplugin._diagnosis.wording import listing

_Trait = Literal["step", "batch", "host"]
_Findings = Iterator[tuple[list[Origin], str]]


@dataclass(frozen=True)
class Recurrence:
    """Something that several attempts of a run had in common when they went bad."""

    run: str
    what: _Trait
    attempts: list[int]
    text: str


def find_recurrences(run: Run) -> list[Recurrence]:
    origins = _origin_of_each_attempt(run)
    findings: dict[_Trait, _Findings] = {
        "step": _same_step(origins),
        "batch": _same_batch(origins),
        "host": _same_host(origins, run),
    }
    recurrences = []
    for what, found in findings.items():
        for alike, finding in found:
            attempts = [origin.attempt for origin in alike]
            recurrences.append(Recurrence(run.run, what, attempts, f"attempts {listing(attempts, 6)} {finding}"))
    return recurrences


def _origin_of_each_attempt(run: Run) -> list[Origin]:
    origins: dict[int, Origin] = {}
    for incident in sorted(run.incidents, key=lambda incident: not incident.lasting):
        # Every restart from one bad checkpoint fails at the same step, whatever the data.
        if all(advice.cause != "bad_start" for advice in incident.advice):
            origins.setdefault(incident.origin.attempt, incident.origin)
    return [origins[attempt] for attempt in sorted(origins)]


def _same_step(origins: Sequence[Origin]) -> _Findings:
    for alike in _sharing(origins, lambda origin: (origin.step, origin.split)):
        # With one seed, everything recurs at the same step: a diverging learning rate as much as a bad sample.
        meaning = "so the cause repeats, and a random fault of the hardware is unlikely"
        if all(origin.phase == "input" for origin in alike):
            meaning = "which points to the data, since each time it was in the input"
        yield alike, f"went bad at the same step, {alike[0].step:,}, {meaning}"


def _same_batch(origins: Sequence[Origin]) -> _Findings:
    """A resumed run may come to the same batch at another step."""
    for alike in _sharing(origins, lambda origin: (origin.batch, origin.split) if (origin.batch or 0) > 1 else None):
        if _at_different_steps(alike):
            meaning = "which points to the data if its order is the same in each"
            yield alike, f"went bad in batch {alike[0].batch:,} of different epochs, {meaning}"


def _same_host(origins: Sequence[Origin], run: Run) -> _Findings:
    """Only where it could have been otherwise: a run that has one machine always fails on that machine."""
    hosts = {host for attempt in run.attempts for host in attempt.hosts}
    replicas = run.setting.get("replicas")
    several_devices = (isinstance(replicas, int) and replicas > 1) or any(o.rank is not None for o in origins)
    for alike in _sharing(origins, lambda origin: origin.host if _on_one_worker(origin) else None):
        devices = {device for origin in alike for device in origin.devices}
        one_device = several_devices and len(devices) == 1
        if _at_different_steps(alike) and (len(hosts) > 1 or one_device):
            place = f"{alike[0].device} of host {alike[0].host}" if one_device else f"host {alike[0].host}"
            yield alike, f"went bad at different steps but each time on {place}, which points to the hardware"


def _sharing(origins: Sequence[Origin], trait: Callable[[Origin], Hashable]) -> list[list[Origin]]:
    by_trait = defaultdict(list)
    for origin in origins:
        by_trait[trait(origin)].append(origin)
    return [alike for shared, alike in by_trait.items() if shared is not None and len(alike) > 1]


def _at_different_steps(origins: Sequence[Origin]) -> bool:
    return len({origin.step for origin in origins}) > 1


def _on_one_worker(origin: Origin) -> bool:
    return origin.rank is None or all(device.startswith(f"worker{origin.rank}/") for device in origin.devices)
