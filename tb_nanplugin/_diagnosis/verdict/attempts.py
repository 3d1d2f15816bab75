"""Which of a run's streams belong to one start of it."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from tb_nanplugin._diagnosis.verdict.episodes import Outbreak, find_outbreaks
from tb_nanplugin._records.model import Progress, Scalar
from tb_nanplugin._records.read.logs import StreamLog

_MOMENT = 1e-3


@dataclass(eq=False)
class Lifetime:
    """When a stream was written, on a clock that agrees with the order of its directory's files."""

    stream: StreamLog
    started: float
    last_heard: float

    @property
    def seats(self) -> list[tuple[object, ...]]:
        """What it occupies while it lives."""
        return [(self.stream.directory, self.stream.rank), (self.stream.user_directory, self.stream.rank is None, None)]

    @property
    def wanted_seats(self) -> list[tuple[object, ...]]:
        """Whose place it takes. A job is also restarted on one machine after several, or the other way round."""
        return [self.seats[0], (self.stream.user_directory, self.stream.rank is not None, None)]


@dataclass(eq=False)
class AttemptLog:
    """One attempt's streams, and what they add up to."""

    number: int
    lifetimes: list[Lifetime] = field(default_factory=list)

    @functools.cached_property
    def streams(self) -> list[StreamLog]:
        return [lifetime.stream for lifetime in self.lifetimes]

    @functools.cached_property
    def last_heard(self) -> dict[str, float]:
        """By the stream's id."""
        return {lifetime.stream.id: lifetime.last_heard for lifetime in self.lifetimes}

    @functools.cached_property
    def outbreaks(self) -> list[Outbreak]:
        return find_outbreaks(self.streams)

    @functools.cached_property
    def progress(self) -> list[Progress]:
        return [stream.progress for stream in self.streams if stream.progress]

    @functools.cached_property
    def setting(self) -> dict[str, Scalar]:
        return {key: value for stream in self.streams for key, value in stream.setting.values.items()}

    @functools.cached_property
    def has_steps(self) -> bool:
        return bool(self.outbreaks) or any(each.first_step is not None or each.missed for each in self.progress)


def group_attempts(streams: Sequence[StreamLog]) -> list[AttemptLog]:
    """Attempts in the order of their start. A new one begins when a writer takes the place of one that has ended."""
    attempts: list[AttemptLog] = []
    homes: dict[str, AttemptLog] = {}
    held_until: dict[tuple[object, ...], float] = {}

    def admit(lifetime: Lifetime, attempt: AttemptLog) -> None:
        attempt.lifetimes.append(lifetime)
        homes[_family(lifetime.stream)] = attempt
        for seat in lifetime.seats if attempt is attempts[-1] else ():
            held_until[seat] = max(held_until.get(seat, -math.inf), lifetime.last_heard)

    for lifetime in sorted(_lifetimes(streams), key=lambda each: (each.started, each.stream.id)):
        ended = max((held_until[seat] for seat in lifetime.wanted_seats if seat in held_until), default=math.inf)
        if _family(lifetime.stream) not in homes and (not attempts or ended <= lifetime.started):
            # A restart's other writers may have been quicker than the one that gives it away.
            before = attempts[-1].lifetimes if attempts else []
            early = dict.fromkeys(
                each for each in before if each.started > ended and each.last_heard > lifetime.started
            )
            before[:] = [each for each in before if each not in early]
            attempts.append(AttemptLog(len(attempts) + 1))
            held_until.clear()
            for each in early:
                admit(each, attempts[-1])
        admit(lifetime, homes.get(_family(lifetime.stream), attempts[-1]))
    return attempts


def _family(stream: StreamLog) -> str:
    """The same for a watcher and the processes that were forked from it."""
    return (stream.start and stream.start.session) or f"{stream.directory}/{stream.id}"


def _lifetimes(streams: Sequence[StreamLog]) -> list[Lifetime]:
    """A writer that found another's files in its directory came after it, whatever the two clocks say."""
    lifetimes = []
    by_directory: dict[str, list[tuple[int, Lifetime]]] = defaultdict(list)
    for stream in streams:
        started = stream.start.time if stream.start else 0.0
        lifetimes.append(Lifetime(stream, started, stream.progress.time if stream.progress else started))
        if stream.progress and stream.progress.file_stamp is not None:
            by_directory[stream.directory].append((stream.progress.file_stamp, lifetimes[-1]))
    for stamped in by_directory.values():
        stamped.sort(key=lambda pair: (pair[0], pair[1].started))
        for (_, earlier), (_, later) in itertools.pairwise(stamped):
            # Two watchers on one machine may overlap, and they share its clock.
            is_skewed = later.started < earlier.started or _host(earlier.stream) != _host(later.stream)
            has_ended = bool(earlier.stream.progress and earlier.stream.progress.ended)
            if is_skewed and later.started < (earlier.last_heard if has_ended else earlier.started):
                shift = max(earlier.started, earlier.last_heard) + _MOMENT - later.started
                later.started, later.last_heard = later.started + shift, later.last_heard + shift
    return lifetimes


def _host(stream: StreamLog) -> str | None:
    return stream.start.host if stream.start else None
