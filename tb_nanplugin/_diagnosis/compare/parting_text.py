"""Where two runs part, in words."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tb_nanplugin._diagnosis.compare.parting import Departure, Parting
from tb_nanplugin._diagnosis.compare.trajectories import Trajectory
from tb_nanplugin._diagnosis.wording import counted, step_span, tensor_label

_MOST_DIGITS = 7


def describe_parting(parting: Parting, runs: Sequence[Trajectory], names: Sequence[str]) -> str:
    """`names` are what the two are called in a sentence, as in "the other run"."""
    left, right = runs
    shared = left.places.match(right.places).shape[1]
    failure = min(left.failure, right.failure)
    fails = "both fail" if left.failure == right.failure else f"{names[right.failure < left.failure]} fails"
    if not shared:
        return "They have no tensor in common."
    if parting.compared is None:
        return f"There is no step that both recorded{f' before {fails}' if failure < math.inf else ''}."
    if not parting.departures:
        sentences = [f"They do not part in {step_span(*parting.compared)} ({counted(shared, 'tensor')} compared)"]
        sentences += [f"Then {fails} at step {failure:,}"] if failure < math.inf else []
    else:
        first = parting.departures[0]
        lead = f", {counted(int(failure) - first.last_step, 'step')} before {fails}" if failure < math.inf else ""
        sentences = [f"They part {_where(first, left)}, {' against '.join(distinct_texts(*first.magnitudes))}{lead}"]
    return " ".join(f"{sentence}." for sentence in [*sentences, *_grounds(parting, left, right)])


def distinct_texts(left: float, right: float) -> list[str]:
    """With as many digits as it takes to tell them apart."""
    for digits in range(3, _MOST_DIGITS + 1):
        if len(set(texts := [f"{left:.{digits}g}", f"{right:.{digits}g}"])) > 1:
            break
    return texts


def _where(departure: Departure, run: Trajectory) -> str:
    first, last, tensor = departure.first_step, departure.last_step, run.places.tensors[departure.rows[0]]
    when = f"at step {first:,}" if first == last else f"between steps {first:,} and {last:,}"
    return f"{when} in {tensor_label(tensor)}" + (f" ({tensor.phase})" if tensor.phase else "")


def _grounds(parting: Parting, left: Trajectory, right: Trajectory) -> Iterator[str]:
    if not parting.twins:
        others = " and in similar healthy runs" if left.peers() or right.peers() else ""
        yield (
            "They were not seen to start from the same values, so a tensor counts only if it goes far outside "
            f"its range in the other one{others}"
        )
    elif not parting.departures:
        yield "They start from the same values, and no magnitude differs by more than 5%"
    elif not parting.first_clear:
        yield "They start from the same values, and the difference stays below 5%"
    elif parting.first_clear != parting.departures[0]:
        yield f"They start from the same values, and first differ by more than 5% {_where(parting.first_clear, left)}"
    else:
        yield "They start from the same values, so a difference of 5% counts"
    if any(run.inner is not None and run.inner.any() for run in (left, right)):
        yield "The modules' outputs are compared only where both runs read them"
