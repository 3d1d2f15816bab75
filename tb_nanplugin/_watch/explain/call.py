"""`explain`, which has an adapter trace one call and hands what it saw to the diagnosis."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tb_nanplugin._diagnosis.live import masks
from tb_nanplugin._diagnosis.verdict.episodes import find_outbreaks
from tb_nanplugin._diagnosis.verdict.incidents import describe_incident
from tb_nanplugin._records.kinds import NEGINF
from tb_nanplugin._records.model import PHASE_OF_ROLE, Course, Progress, Spell, Tensor
from tb_nanplugin._records.read.logs import StreamLog
from tb_nanplugin._watch.explain.debugging import OpCounter, stop_at
from tb_nanplugin._watch.explain.explanation import Explanation
from tb_nanplugin._watch.frameworks import adapter_module, package_for
from tb_nanplugin._watch.log import Voice
from tb_nanplugin._watch.protocol import CannotReplayError, TracedCall
from tb_nanplugin._watch.replay.inquiry import SpellInquiry
from tb_nanplugin._watch.replay.lineage import ReplayTimeoutError
from tb_nanplugin._watch.replay.meaning import meaning_of

_Trace = Callable[[SpellInquiry], TracedCall]


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Runs `function(*args, **kwargs)` op by op, and says where a NaN or Inf in its result comes from.

    A finite scalar result is followed into its gradients. Weights, buffers and the random state stay as they were.

    Args:
        function: a model, a loss or any function of tensors, in TensorFlow, PyTorch or JAX, compiled or not.
    """
    if not callable(function):
        raise TypeError(
            f"explain got a {type(function).__name__}; give the function itself and then its arguments, "
            "as in explain(model, x)"
        )
    if (package := package_for(function, *args, *kwargs.values())) is None:
        raise TypeError(
            "explain found no model or tensor of TensorFlow, PyTorch or JAX in the function or its arguments; "
            "give the arguments as tensors of the function's framework"
        )
    trace = functools.partial(_trace, package, function, args, kwargs)
    inquiry = _inquiry(getattr(function, "__name__", None) or type(function).__name__)
    counter = OpCounter(inquiry)
    try:
        call = trace(inquiry)
    except (CannotReplayError, ReplayTimeoutError) as obstacle:
        return Explanation("unknown", f"the call could not be followed op by op: {obstacle}")
    if call.rerun.birth is None and not call.compiled_kinds & ~(NEGINF if counter.has_births else 0):
        return _all_clear(call, counter.has_births)
    return _failure(call, inquiry, counter, trace)


def _trace(package: str, function: Any, args: Any, kwargs: Any, inquiry: SpellInquiry) -> TracedCall:
    return adapter_module(package, "explain").trace_call(inquiry, function, args, kwargs)


def _inquiry(name: str) -> SpellInquiry:
    """Nothing has been screened, so any harm is traced, and no earlier call tells what is a mask."""
    result = Tensor(name, "output", "forward", device="", dtype="unknown")
    spell = Spell(0, 0, "validation", result, 0, (), ("output", "gradient", "state"), has_loss=False)
    return SpellInquiry(spell, lambda _, role, kinds: masks.standing(role, kinds, known=0, is_first_step=True))


def _all_clear(call: TracedCall, has_births: bool) -> Explanation:
    read = "the result or its gradients" if call.has_gradients else "the result"
    if call.rerun.doubt:
        return Explanation("unknown", f"nothing harmful was seen in {read}, but {call.rerun.doubt}")
    if has_births and not (call.has_numbers or call.has_gradients):
        return Explanation(
            "unknown",
            "a NaN or Inf was made inside the call, and the result has no floating-point tensor that could show it; "
            "explain a function that returns the scores",
        )
    if has_births:
        return Explanation(
            "benign", f"nothing harmful in {read}: the NaN or Inf inside the call are masks, or do not reach it"
        )
    return Explanation("finite", f"no NaN or Inf in {read}")


def _failure(call: TracedCall, inquiry: SpellInquiry, counter: OpCounter, trace: _Trace) -> Explanation:
    inquiry.spell = replace(inquiry.spell, reached=(call.reached,))
    replay = meaning_of(call.rerun, inquiry, Voice())
    watched = inquiry.spell.tensor
    spell = replace(
        inquiry.spell,
        tensor=replace(
            watched,
            name=replay.name or watched.name,
            phase=replay.phase or PHASE_OF_ROLE[call.reached],
            device=call.device,
        ),
        kinds=call.compiled_kinds,
        devices=(call.device,),
        part=call.part,
        raised=call.raised,
    )
    log = StreamLog("explain", ".", progress=Progress(0, calls=1))
    log.add(spell)
    log.add(replay)
    log.courses[spell.id] = Course(0, steps=1, since=0, reached=spell.reached)
    (outbreak,) = find_outbreaks([log])
    incident = describe_incident(outbreak, 1, {})
    ordinal = counter.ordinal_of_blamed()

    def debug() -> bool:
        return ordinal is not None and stop_at(ordinal, replay.source, _inquiry(watched.name), trace)

    return Explanation(
        "failed", incident.verdict, incident.origin, incident.facts, incident.advice, replay.measurement, debug
    )
