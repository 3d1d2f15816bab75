"""Which of a run's streams belong to one start of it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tb_nanplugin._records.read.logs import StreamLog


def group_attempts(streams: Sequence[StreamLog]) -> list[list[StreamLog]]:
    """Attempts in the order of their start. A new one begins when a writer takes the place of one that has ended."""
    attempts: list[list[StreamLog]] = []
    for stream in sorted(streams, key=lambda stream: (_started(stream), stream.id)):
        if home := next((attempt for attempt in attempts if any(_are_kin(stream, other) for other in attempt)), None):
            home.append(stream)
            continue
        current = attempts[-1] if attempts else []
        holders = [other for other in current if _takes_over(stream, other)]
        ended = max(map(_last_heard, holders), default=math.inf)
        if current and ended > _started(stream):
            current.append(stream)
            continue
        # A restart's other writers may have been quicker than the one that gives it away.
        early = [other for other in current if _started(other) > ended and _last_heard(other) > _started(stream)]
        current[:] = [other for other in current if all(other is not moved for moved in early)]
        attempts.append([*early, stream])
    return attempts


def _are_kin(one: StreamLog, other: StreamLog) -> bool:
    return bool(one.start and other.start and one.start.session and one.start.session == other.start.session)


def _takes_over(stream: StreamLog, other: StreamLog) -> bool:
    ranks = [log.start.rank if log.start else None for log in (stream, other)]
    if ranks.count(None) == 1:  # A job is restarted on one machine after several, or the other way round.
        return stream.user_directory == other.user_directory
    return stream.directory == other.directory and ranks[0] == ranks[1]


def _started(stream: StreamLog) -> float:
    return stream.start.time if stream.start else 0.0


def _last_heard(stream: StreamLog) -> float:
    return stream.progress.time if stream.progress else _started(stream)
