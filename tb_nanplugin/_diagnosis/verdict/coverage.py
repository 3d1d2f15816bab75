"""What an attempt has not observed, and so cannot claim."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tb_nanplugin._diagnosis.verdict.attempts import AttemptLog
from tb_nanplugin._diagnosis.wording import listing, step_span


@dataclass(frozen=True)
class Limit:
    """One thing that was not observed."""

    text: str
    is_hole: bool = False
    """Harm may lie in it that the watcher was meant to see, so the run is not known to be finite."""
    in_verdict: bool = True


def limits_of(attempt: AttemptLog) -> list[Limit]:
    limits = [*_missed_steps(attempt), *_ranks(attempt)]
    for step in sorted({p.pending_validation for p in attempt.progress if p.pending_validation is not None}):
        limits.append(Limit(f"a validation batch at step {step:,} has run, but is not checked yet", is_hole=True))
    said = dict.fromkeys(text for progress in attempt.progress for text in progress.limits)
    return limits + [Limit(text, in_verdict=False) for text in said]


def missed_ranges(attempt: AttemptLog) -> list[list[int]]:
    """Of all its writers, joined where they touch."""
    joined: list[list[int]] = []
    for first, last in sorted(missed for progress in attempt.progress for missed in progress.missed):
        if joined and first <= joined[-1][1] + 1:
            joined[-1][1] = max(joined[-1][1], last)
        else:
            joined.append([first, last])
    return joined


def _missed_steps(attempt: AttemptLog) -> Iterator[Limit]:
    if ranges := missed_ranges(attempt):
        yield Limit(f"{listing([step_span(*each) for each in ranges])} could not be read in full", is_hole=True)


def _ranks(attempt: AttemptLog) -> Iterator[Limit]:
    starts = [stream.start for stream in attempt.streams if stream.start and stream.start.ranks]
    if not starts:
        return
    count, reach = max(start.ranks or 0 for start in starts), dict[int, int]()
    closed, unended = set[int](), set[int]()
    for stream in attempt.streams:
        if stream.rank is not None and (progress := stream.progress) and progress.first_step is not None:
            reach[stream.rank] = max(reach.get(stream.rank, 0), progress.last_step or 0)
            if progress.ended in ("closed", None):
                (closed if progress.ended else unended).add(stream.rank)
    if not reach:
        return
    present = sorted(reach)
    firsts = range(0, count, starts[0].local_ranks or 1)
    if len(present) < count and (present == [0] or (len(firsts) == len(present) and list(firsts) == present)):
        # On the first rank of the job, or of each machine: that is the user's choice.
        yield Limit(f"only {_rank_names(present)} of {count:,} {'is' if len(present) == 1 else 'are'} watched")
    elif len(present) < count:
        absent = [rank for rank in range(min(count, len(present) + 100)) if rank not in reach]
        yield Limit(f"there are no records of {_rank_names(absent, count - len(present))} of {count:,}", is_hole=True)
    end = min((reach[rank] for rank in closed), default=0)
    if behind := sorted(rank for rank in unended - closed if reach[rank] < end):
        step = min(reach[rank] for rank in behind)
        yield Limit(f"the records of {_rank_names(behind)} end early, after step {step:,}", is_hole=True)


def _rank_names(ranks: Iterable[int], count: int | None = None) -> str:
    names = list(ranks)
    count = len(names) if count is None else count
    shown: list[object] = [*names[:3], f"{count - 3:,} more"] if count > 4 else list(names)
    return f"rank{'s' * (count > 1)} {listing(shown)}"
