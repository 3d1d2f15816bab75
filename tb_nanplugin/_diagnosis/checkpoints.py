"""Which of a run's checkpoints came last before its failure, and the advice to scan them."""

from __future__ import annotations

import itertools
import os
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tb_nanplugin._checkpoints.nearby import SavedCheckpoint, checkpoints_in
from tb_nanplugin._diagnosis.results import Advice, Run
from tb_nanplugin._records.paths import is_remote, join_path

_LEAST_LONE_STEP = 10
"""A lone `ckpt-3` is more likely the third that was saved, and a lone `ckpt-500` that of step 500."""


@dataclass(frozen=True)
class Moment:
    """When a series went bad, in steps and by the clock."""

    step: int
    time: float
    last_step: int
    """Of the whole series."""
    counts_epochs: bool


def last_before(checkpoints: Sequence[SavedCheckpoint], moment: Moment) -> SavedCheckpoint | None:
    """By their numbers where those count what the series' steps count, and else by the times of their files."""
    families = defaultdict(list)
    for each in checkpoints:
        families[each.position and each.position.series].append(each)
    lasts = [last for family in families.values() if (last := _last_of_family(family, moment))]
    return max(lasts, key=lambda last: last.written or 0.0, default=None)


def scan_advice(checkpoints: Sequence[SavedCheckpoint], directory: str) -> list[Advice]:
    if not checkpoints:
        return []
    if is_remote(directory):
        text = f"checkpoints are in {directory}; on a copy, `tb-nanplugin scan` tells which hold NaN or Inf"
    else:
        folder = shlex.quote(os.path.commonpath([os.path.dirname(each.file) for each in checkpoints]))
        text = f"`tb-nanplugin scan {folder}` tells which of this run's checkpoints hold NaN or Inf"
    return [Advice("checkpoints", text)]


def with_scan_advice(runs: Sequence[Run], directories: dict[str, str]) -> list[Run]:
    """Points each harmed run to `scan`, if checkpoints lie in its directory. `directories` is by run."""
    taken = set(directories.values())

    def advised(run: Run) -> Run:
        if not run.origin or not (directory := directories.get(run.run)):
            return run
        advice = scan_advice(checkpoints_of(directory, taken), directory)
        return replace(run, advice=[*run.advice, *advice]) if advice else run

    return list(map(advised, runs))


def checkpoints_of(directory: str, other_runs: set[str]) -> list[SavedCheckpoint]:
    """Those in a run's directory. The `Trainer` logs to `OUTPUT/runs/DATE`, and saves to `OUTPUT/checkpoint-STEP`."""
    parent = os.path.dirname(directory)
    if (found := checkpoints_in(directory, other_runs)) or os.path.basename(parent) != "runs":
        return found
    if any(os.path.dirname(other) == parent for other in other_runs - {directory}):
        return []  # Any of these runs may have written them.
    output = os.path.dirname(parent)
    return [each for each in checkpoints_in(output, {parent}) if each.path.startswith(join_path(output, "checkpoint-"))]


def _last_of_family(family: list[SavedCheckpoint], moment: Moment) -> SavedCheckpoint | None:
    numbered = {each.position.step: each for each in family if each.position}
    label = family[0].position.label if family[0].position else None
    offset = _offset(sorted(numbered), label, moment) if numbered else None
    if offset is not None:
        earlier = [number for number in numbered if number - offset < moment.step]
        return numbered[max(earlier)] if earlier else None
    timed = [(written, each) for each in family if (written := each.written) is not None and written <= moment.time]
    return (
        max(timed, key=lambda pair: (pair[0], pair[1].position.order if pair[1].position else ()))[1] if timed else None
    )


def _offset(numbers: list[int], label: str | None, moment: Moment) -> int | None:
    """What the numbers in the names are ahead of the steps. None if they count something else."""
    if label == "step":
        return None if moment.counts_epochs else 0
    is_count = any(
        later - earlier == 1 for earlier, later in itertools.pairwise(numbers[:-1] if len(numbers) > 2 else numbers)
    )
    if is_count:  # Of epochs or of saves. If it ends where the steps do, one was saved for each.
        return numbers[-1] - moment.last_step if numbers[-1] - moment.last_step in (0, 1) else None
    is_step = label != "epoch" and not moment.counts_epochs and (len(numbers) > 1 or numbers[0] >= _LEAST_LONE_STEP)
    return 0 if is_step else None
