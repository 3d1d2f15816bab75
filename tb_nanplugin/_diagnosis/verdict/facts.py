"""What was observed about an incident, a sentence each. Guesses belong in `advice.py`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import numpy as np

from tb_nanplugin._diagnosis.growth import growth_phrase, steady_factor
from tb_nanplugin._diagnosis.live.drafts import is_unplaced
from tb_nanplugin._diagnosis.live.harm import SCALER_SKIP_LIMIT
from tb_nanplugin._diagnosis.results import Origin, to_json
from tb_nanplugin._diagnosis.verdict.axes import axis_facts
from tb_nanplugin._diagnosis.verdict.birth_facts import birth_facts, capsule_facts
from tb_nanplugin._diagnosis.verdict.episodes import Outbreak
from tb_nanplugin._diagnosis.verdict.origin import notes_of
from tb_nanplugin._diagnosis.verdict.rows import blamed_cells, find_samples, sample_facts
from tb_nanplugin._diagnosis.wording import KIND_LABELS, counted, listing, occasion, tensor_label
from tb_nanplugin._records.kinds import NEGINF
from tb_nanplugin._records.model import Scalar, Trend

_ROLE_NOUNS = {"weight": "the weights", "slot": "the optimizer's slots", "state": "the layers' state"}
_GROUP = 3
_NAMES_VARIABLE = re.compile(r"kernel|weight|bias|gamma|beta|embedding|grad|param", re.IGNORECASE)


def incident_facts(outbreak: Outbreak, origin: Origin, setting: dict[str, Scalar]) -> list[str]:
    return [
        *birth_facts(outbreak.first, origin),
        *_the_values(outbreak, origin),
        *sample_facts(find_samples(outbreak.first), origin, notes_of(outbreak.first)),
        *axis_facts(origin),
        *_the_lead_up(outbreak, setting),
        *_the_spread(outbreak, origin),
        *_the_outcome(outbreak, origin),
        *_the_limits(outbreak, origin),
        *capsule_facts(outbreak.first, origin),
    ]


def _the_values(outbreak: Outbreak, origin: Origin) -> Iterator[str]:
    if origin.counts is None or not origin.shape:
        return
    size = math.prod(origin.shape)
    kinds = listing([f"{number:,} {KIND_LABELS[kind]}" for kind, number in to_json(origin.counts).items() if number])
    tensor = f"{origin.dtype}{origin.shape}"
    if origin.counts.total >= size:
        yield f"all of {tensor} is bad: {kinds}"
        return
    yield f"{kinds} among the {size:,} values of {tensor}, the first at {origin.first_index}"
    measurement = outbreak.first.measurement
    if (cells := blamed_cells(measurement, outbreak.first)) is None or origin.counts.total == 1 or origin.columns:
        return
    named_axes = len(find_samples(outbreak.first).part.leading_axes) + bool(origin.rows)
    named_axes += origin.position is not None
    for axis, (length, hits) in enumerate(zip(origin.shape, np.nonzero(cells), strict=False)):
        indices = np.unique(hits).tolist()
        if len(indices) == 1 and 1 < length == cells.shape[axis] and axis >= named_axes:
            subject = "the NaN" if origin.counts.nan and origin.counts.neginf else "they"
            part = "channel" if 0 < axis == len(origin.shape) - 1 else None
            where = f"in one {part} ({indices[0]})" if part else f"at index {indices[0]} of axis {axis}"
            yield f"{subject} are all {where}"


def _the_lead_up(outbreak: Outbreak, setting: dict[str, Scalar]) -> Iterator[str]:
    spell = outbreak.first.spell
    if factor := steady_factor(spell.trend):
        yield f"before that {tensor_label(spell.tensor)} grew {growth_phrase(factor, setting)}"
    elif spell.trend and len(spell.trend.magnitudes) > 1:
        yield f"before that {_movement(spell.trend, tensor_label(spell.tensor))}"
    if spell.weight_trend and spell.weight_trend.name != spell.tensor.name and diverged(spell.weight_trend):
        yield _movement(spell.weight_trend, spell.weight_trend.name)
    if spell.input_trend and spell.input_trend.name != spell.tensor.name and diverged(spell.input_trend):
        yield _movement(spell.input_trend, spell.input_trend.name)


def diverged(trend: Trend) -> bool:
    """Whether a weight grew beyond what learning does. Biases start at zero, so a ratio alone says nothing."""
    return bool(trend.magnitudes) and trend.magnitudes[-1] >= 100 * max(min(trend.magnitudes), 1.0)


def _movement(trend: Trend, label: str) -> str:
    first, last = trend.magnitudes[0], trend.magnitudes[-1]
    span = counted(trend.steps[-1] - trend.steps[0] if trend.steps else 0, "step")
    if last > 10 * first or first > 10 * last:
        return f"the magnitude of {label} went from {first:.3g} to {last:.3g} in {span}"
    lowest, highest = f"{min(trend.magnitudes):.3g}", f"{max(trend.magnitudes):.3g}"
    return f"the magnitude of {label} stayed " + (
        f"at {lowest}" if lowest == highest else f"between {lowest} and {highest}"
    )


def fallen_together(outbreak: Outbreak) -> list[str]:
    """Logged tensors that went bad in one step, where the order of logging cannot tell which came first.

    It can for a pass whose earlier tensors were finite. It cannot for weights or gradients, which change together.
    """
    first = outbreak.first
    tensors = [
        each.spell.tensor for each in outbreak.episodes if each.is_logged and each.moment[:2] == first.moment[:2]
    ]
    names = list(dict.fromkeys(tensor.name for tensor in tensors))
    are_variables = (
        _NAMES_VARIABLE.search(first.spell.tensor.name) and sum(map(bool, map(_NAMES_VARIABLE.search, names))) > 1
    )
    is_everything = first.stream.progress is not None and _GROUP <= first.stream.progress.tensors <= len(names)
    return names if first.is_logged and (are_variables or is_everything) else []


def _the_spread(outbreak: Outbreak, origin: Origin) -> Iterator[str]:
    first, spell = outbreak.first, outbreak.first.spell
    if first.is_logged:
        if group := fallen_together(outbreak):
            yield f"{len(group):,} logged tensors went bad in the same step: {listing(group)}"
        named = {origin.tensor, *group}
        later = dict.fromkeys(episode.spell.tensor.name for episode in outbreak.episodes)
        if followers := [name for name in later if name not in named]:
            yield f"then {listing(followers)} went bad"
        return
    moved = (origin.tensor, origin.phase) != (origin.watched_tensor, origin.watched_phase)
    if followers := list(dict.fromkeys([tensor_label(spell.tensor)] * moved + list(spell.followers))):
        rest = spell.bad_tensors - (not moved) - len(followers)
        yield f"in the same {occasion(origin)} it spread to {listing(followers + [f'{rest:,} more'] * (rest > 0), 5)}"
    loss_steps = [episode.course.loss_step for episode in outbreak.episodes if episode.course.loss_step is not None]
    if loss_steps and origin.phase != "loss":
        yield "the loss showed it " + (
            f"in the same {occasion(origin)}" if min(loss_steps) == origin.step else f"at step {min(loss_steps):,}"
        )
    elif not loss_steps and spell.has_loss and outbreak.reached != ["metric"] and outbreak.last_step > origin.step:
        yield f"the loss did not show it: it was still finite at step {outbreak.last_step:,}"


def _the_outcome(outbreak: Outbreak, origin: Origin) -> Iterator[str]:
    spell = outbreak.first.spell
    damaged = [noun for role, noun in _ROLE_NOUNS.items() if role in outbreak.reached]
    if origin.inference and not spell.raised:
        if "output" in outbreak.reached:
            yield "it reached the result"
        elif outbreak.reached == ["gradient"]:
            yield "the result is finite, but its gradients are not"
    progress = outbreak.first.stream.progress
    if origin.inference and progress and (harmed := outbreak.first.course.calls) > 1:
        yield f"{harmed:,} of the {progress.calls:,} calls were harmed"
    if spell.raised:
        yield f"the {occasion(origin)} ended in an exception: {spell.raised}"
    if was_kept_out(outbreak):
        yield "the step was dropped, so it did not reach the weights, the optimizer's slots or the layers' state"
    elif damaged and (step := outbreak.damage_step) is not None and not spell.inherited:
        start, why = outbreak.first.stream.start, ""
        if start and start.on_nan != "continue":
            is_late = origin.phase == "update" and not spell.received
            why = (
                ": it was born in the update, so it could not be prevented"
                if is_late
                else ": it could not be prevented"
            )
        is_dated = step != origin.step and not (progress and any(last == step - 1 for _, last in progress.missed))
        yield f"it reached {listing(damaged)}{f', from step {step:,} on' * is_dated}{why}"
    elif is_collapsed_scale(outbreak):
        yield f"the loss scaler skipped {SCALER_SKIP_LIMIT} or more steps in a row, so a lower scale did not help"
    elif spell.update == "scaler_skipped":
        yield "the loss scaler skipped the update"
    if outbreak.recurrences or outbreak.latest_start != origin.step:
        least = "at least " * bool(progress and progress.missed)
        times = f" {least}{counted(outbreak.recurrences, 'time')}" if outbreak.recurrences else ""
        lasts = ", and is still there" if outbreak.lasting else ""
        yield f"it came back{times}, last at step {outbreak.latest_start:,}{lasts}"


def was_kept_out(outbreak: Outbreak) -> bool:
    return outbreak.first.spell.update == "dropped" and outbreak.damage_step is None


def is_collapsed_scale(outbreak: Outbreak) -> bool:
    spell = outbreak.first.spell
    return spell.update == "scaler_skipped" and spell.reached == ("gradient",)


def _the_limits(outbreak: Outbreak, origin: Origin) -> Iterator[str]:
    """What the records cannot settle."""
    if origin.replay == "unavailable":
        yield f"this is the first among the watched tensors, and a replay could not find the op: {origin.replay_reason}"
    progress = outbreak.first.stream.progress
    is_first_read = progress is not None and origin.step_range[0] <= (progress.first_step or 0)
    is_first_read &= not origin.inference or origin.batch == 1
    if is_first_read and origin.replay != "reproduced":
        if (origin.watched_role, origin.kind) == ("target", "nan"):
            yield "nothing earlier was read, so it is not known whether the loss ignores these labels on purpose"
        elif origin.watched_role in ("input", "output") and outbreak.first.spell.kinds == NEGINF:
            yield "nothing earlier was read, so it is not known whether this is only a mask, with the fault after it"
    if is_unplaced(outbreak.first.spell) and origin.op is None:
        yield (
            f"the modules' outputs were not read in this {occasion(origin)}, so it may have been born in any module "
            f"before this place. Every later {occasion(origin)} is read in full"
        )
    if outbreak.first.spell.received:
        yield "this worker's own pass was finite, and the value arrived with the other workers' gradients"
    if not outbreak.first.is_logged:
        return
    rivals = [
        episode.spell.tensor.name
        for episode in outbreak.episodes
        if episode.spell.tensor.name != origin.tensor
        and (
            (episode.stream is not outbreak.first.stream and episode.moment == outbreak.first.moment)
            or (
                episode.spell.clean_step is not None and episode.spell.clean_step + 1 < origin.step < episode.spell.step
            )
        )
    ]
    doubt = f"; whether {listing(list(dict.fromkeys(rivals)))} went bad before it is unknown" if rivals else ""
    yield f"this is the first among the logged tensors{doubt}"
