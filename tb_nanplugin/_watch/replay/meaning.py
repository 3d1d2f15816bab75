"""What the outcome of a rerun means."""

from __future__ import annotations

import sys
from dataclasses import replace

from tb_nanplugin._diagnosis.op_names import LOGS, plain_op
from tb_nanplugin._records.model import Replay
from tb_nanplugin._records.slabs import as_elements
from tb_nanplugin._watch.log import Voice
from tb_nanplugin._watch.protocol import Rerun, UpdateEvidence
from tb_nanplugin._watch.replay.inquiry import SpellInquiry
from tb_nanplugin._watch.replay.lineage import FINITE_ON_CPU
from tb_nanplugin._watch.replay.operands import describe_operand
from tb_nanplugin._watch.replay.source import stack_between, with_callers, with_lines

_BORN_IN_UPDATE = "the value was born in the update, which overwrites its own inputs"


def meaning_of(rerun: Rerun, inquiry: SpellInquiry, voice: Voice) -> Replay:
    replay = _of_birth(rerun.birth, rerun, inquiry) if rerun.birth else _of_no_birth(rerun, inquiry, voice)
    if rerun.update and rerun.birth:
        with voice.contained("the gradient that the update was given could not be described"):
            replay = _with_update(replay, rerun.update)
    return with_callers(replay, stack_between(sys._getframe(), None) if rerun.callers is None else rerun.callers)


def is_mask(rerun: Rerun, is_first_call: bool) -> bool:
    """For a rerun that has followed a result's -Inf. Masks are also made as the logarithm of zeros and ones."""
    if rerun.birth is None:
        return is_first_call or not rerun.doubt
    return is_first_call and (rerun.birth.op is None or plain_op(rerun.birth.op) in LOGS)


def _of_birth(birth: Replay, rerun: Rerun, inquiry: SpellInquiry) -> Replay:
    if inquiry.is_in_variable and birth.op and birth.phase != "backward":
        # The variable's name says more than that of the code around the op.
        birth = replace(birth, name=None, phase=None)
    elif inquiry.spell.metric and birth.op and birth.phase == "loss":  # It has reached no loss.
        birth = replace(birth, name=inquiry.spell.metric, phase="metric")
    if not inquiry.traces("gradient"):  # A select can hide a value only from the loss.
        birth = replace(birth, hidden_by_select=False)
    if birth.op and not rerun.doubt and rerun.is_finite_on_cpu and rerun.is_finite_on_cpu():
        return replace(birth, outcome="differs", reason=FINITE_ON_CPU)
    return replace(birth, error=rerun.error)


def _of_no_birth(rerun: Rerun, inquiry: SpellInquiry, voice: Voice) -> Replay:
    if inquiry.is_in_update and not rerun.includes_update:
        return Replay("unavailable", _BORN_IN_UPDATE)
    if inquiry.is_in_update and rerun.update and rerun.update.reconstructed:
        return Replay("unavailable", f"{_BORN_IN_UPDATE}, and a reconstruction of the update is finite")
    if rerun.doubt:
        return Replay("unavailable", f"it is finite when run again, but {rerun.doubt}")
    if not rerun.compiled:
        return Replay("differs", "with the same batch, weights and random state, it is finite when run again")
    result = Replay("differs", "it fails when compiled, but is finite op by op")
    with voice.contained("the place where the compiled code fails could not be found"):
        if site := rerun.locate_compiled and rerun.locate_compiled():
            return with_lines(replace(result, name=site.name or None, phase=site.phase), site.frames, inquiry.plumbing)
    return result


def _with_update(replay: Replay, update: UpdateEvidence) -> Replay:
    replay = replace(replay, first_slot=update.first_slot, reconstructed=update.reconstructed)
    if update.gradient is None or (made := replay.measurement) is None:
        return replay
    elements = as_elements(update.gradient.fetch())
    is_aligned = tuple(elements.shape) == made.shape
    gradient = describe_operand(update.gradient.dtype, elements, is_aligned, made.shape, made.first_index or ())
    return replace(replay, gradient=gradient)
