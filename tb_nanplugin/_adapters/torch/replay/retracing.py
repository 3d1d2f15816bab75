"""Computes a bad input or target again along its trail, so that the tracer sees where the loop made it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tb_nanplugin._adapters.torch.names import is_sharded, unwrap
from tb_nanplugin._adapters.torch.replay import sandbox
from tb_nanplugin._adapters.torch.replay.cells import Stream
from tb_nanplugin._adapters.torch.replay.objects import copy_object
from tb_nanplugin._adapters.torch.replay.playback import Playback, has_scripted_weights, name_and_role, site_of
from tb_nanplugin._adapters.torch.replay.tape import Given, Result, TapedCall
from tb_nanplugin._adapters.torch.replay.tracer import OpTracer
from tb_nanplugin._adapters.torch.replay.trail import TrailCall, trail_to
from tb_nanplugin._adapters.torch.screen.counting import measure_tensor
from tb_nanplugin._adapters.torch.tensors import is_inexact, map_leaves, results_in
from tb_nanplugin._records.model import Replay
from tb_nanplugin._watch.protocol import is_plain_object
from tb_nanplugin._watch.replay.lineage import ReplayTimeoutError


def retrace(blamed: Replay, playback: Playback, tracer: OpTracer, has_loss: bool = True) -> Replay:
    """For a birth in one of the playback's inputs: the birth on its trail, if that tells more.

    Where there is no loss to name it after, the code that prepares an input bears that input's name.
    """
    for given in playback.given:
        if given.history and name_and_role(given)[0] == blamed.name:
            with tracer.looking():
                is_blamed = is_inexact(given.tensor) and measure_tensor(given.tensor) == blamed.measurement
            if is_blamed:
                birth = _birth_on_trail(given, given.history, tracer, playback.accelerators) or blamed
                is_loops_own = birth.phase == "loss" and given.name and not has_loss
                return replace(birth, name=given.name, phase="forward") if is_loops_own else birth
    return blamed


def _birth_on_trail(given: Given, end: Result, tracer: OpTracer, accelerators: Sequence[torch.device]) -> Replay | None:
    calls = trail_to(given)
    modules = [inner for call in calls if isinstance(call.target, nn.Module) for inner in call.target.modules()]
    if not calls or has_scripted_weights(modules) or any(map(is_sharded, modules)):
        return None
    try:
        with sandbox.undisturbed(modules, accelerators) as cells, sandbox.stand_ins(modules, {}):
            if any(isinstance(cell, Stream) for cell in cells):
                return None
            made = _run(calls, given, tracer)[end.call][end.index]
    except ReplayTimeoutError:
        raise
    except Exception:  # A model that is not watched may have changed in any way since.
        return None
    with tracer.looking():
        if made.shape != given.tensor.shape or not torch.equal(made.isfinite(), given.tensor.isfinite()):
            return None
    birth = tracer.blame([made], spare_masks=True)
    # Bad data is described as it came, as long as its rows are those of the batch.
    return birth if birth and (birth.op or not any(call.reorders for call in calls)) else None


def _run(calls: Sequence[TrailCall], given: Given, tracer: OpTracer) -> dict[TapedCall, list[torch.Tensor]]:
    results: dict[TapedCall, list[torch.Tensor]] = {}
    roots: dict[Given, torch.Tensor] = {}

    def copy_of(original: torch.Tensor) -> torch.Tensor:
        with tracer.looking():
            tensor = original.clone()
        tracer.give(tensor, *name_and_role(given))
        return tensor

    def value_of(leaf: Any) -> Any:
        if isinstance(leaf, Result):
            return results[leaf.call][leaf.index]
        if isinstance(leaf, Given):
            return roots[leaf] if leaf in roots else roots.setdefault(leaf, copy_of(leaf.tensor))
        return copy_object(leaf, copy_of) if is_plain_object(leaf) else leaf

    for call in calls:
        tracer.outer = site_of(call, "loss")
        args, kwargs = map_leaves(call.arguments, value_of)
        target = unwrap(call.target) if isinstance(call.target, nn.Module) else call.target
        with call.ambient.restored():
            result = target(*args, **kwargs)
        results[call] = results_in(args[0] if call.returns_argument else result)
        if call.writes_down_nonfinite:
            for tensor in results[call]:
                tracer.give(tensor, *name_and_role(given))
    return results
