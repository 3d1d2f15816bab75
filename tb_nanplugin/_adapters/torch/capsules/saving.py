"""What goes into the capsule of a PyTorch step."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.capsules.structures import Packer
from tb_nanplugin._adapters.torch.names import Inventory, Named, unwrap
from tb_nanplugin._adapters.torch.optimizers import Optimizer, states_of
from tb_nanplugin._adapters.torch.replay import sandbox
from tb_nanplugin._adapters.torch.replay.playback import Playback
from tb_nanplugin._adapters.torch.replay.tape import Given, Result, TapedCall
from tb_nanplugin._adapters.torch.screen.counting import measure_tensor
from tb_nanplugin._adapters.torch.snapshot import UpdateCopy
from tb_nanplugin._adapters.torch.tensors import (
    dtype_name,
    is_inexact,
    is_packed,
    is_too_sparse,
    map_leaves,
    tensors_in,
)
from tb_nanplugin._records.kinds import NEGINF
from tb_nanplugin._records.model import Role
from tb_nanplugin._watch.protocol import Array, SavedVariable, StepContents

NO_WEIGHTS = "the update overwrote the weights and the slots, so it has no earlier ones (every=1 keeps them)"


class Earlier(NamedTuple):
    """The variables as they were before the failing call."""

    values: dict[int, torch.Tensor]
    """By id, those that have changed since."""
    held: UpdateCopy | None
    """It has the optimizers' tables too."""
    has_weights: bool
    is_mid_step: bool
    """Another optimizer has had its turn in the step."""


def step_contents(inventory: Inventory, playback: Playback, given: Sequence[Given], earlier: Earlier) -> StepContents:
    packer = Packer(earlier.values)
    call, arguments = _failing_pass(playback)
    named = _named(given)
    weights = inventory.weights() if earlier.has_weights else []
    slots = {
        name: own for optimizer in inventory.optimizers for name, own in _slots(optimizer, weights, earlier).items()
    }
    variables: list[tuple[Role, str, torch.Tensor]] = [("weight", *each) for each in weights]
    variables += [("state", *each) for each in inventory.state()]
    variables += [("slot", f"{name}.{key}", slot) for name, own in slots.items() for key, slot in own.items()]
    variables = [each for each in variables if not inventory.is_helpers(each[1])]  # `restore` is not given those.
    stored = ((name, role, packer.dense(tensor)) for role, name, tensor in variables if is_saved(tensor))
    ambient = {
        "trained": [name for name, weight in weights if weight.requires_grad] if earlier.has_weights else None,
        "optimizers": [type(optimizer).__name__ for optimizer in inventory.optimizers],
        "slots": slots,
        **(_ambient(call, inventory) if call else {}),
    }
    args, kwargs = packer.pack(arguments)
    return StepContents(
        _batch(named, packer),
        [SavedVariable(name, role, each.value, each.dtype) for name, role, each in stored],
        framework="torch",
        args=args,
        kwargs=kwargs,
        targets={name: packer.stored(source) for name, source in named.items() if source.name is None},
        ambient=packer.pack(ambient),
        lacks=", and ".join(_lacks(call, inventory, earlier)) or None,
    )


def is_saved(variable: Any) -> bool:
    is_dense = isinstance(variable, torch.Tensor) and not torch.nn.parameter.is_lazy(variable)
    return is_dense and not is_packed(variable) and not is_too_sparse(variable)


def _failing_pass(playback: Playback) -> tuple[TapedCall | None, Any]:
    """With its arguments. Of several, the first that raises or returns something bad, or else the first."""
    passes = [call for call in playback.calls if call.is_pass]
    if not passes:
        return None, ((), {})
    is_given = not any(isinstance(source, Result) for source in passes[0].sources)
    takes_from_stream = any(call.attributes and call.attributes.streams for call in passes)
    if takes_from_stream or (len(passes) == 1 and is_given):
        return (passes[0], passes[0].arguments) if is_given else (None, ((), {}))

    def as_it_is_now(leaf: Any) -> Any:
        if not isinstance(leaf, Result):
            return leaf
        tensor = playback.value_of(leaf)
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    met: list[tuple[TapedCall, Any]] = []
    with playback.staged(_Bystander()), sandbox.fenced(), contextlib.suppress(ValueError, AssertionError):
        for call in playback.calls[: playback.calls.index(passes[-1]) + 1]:
            if call.is_pass:
                met[1:] = [(call, map_leaves(call.arguments, as_it_is_now))]
            playback.run(call)
            if call.is_pass and any(map(_is_bad, playback.results[call])):
                break
        else:
            return met[0]
    return met[-1] if met else (None, ((), {}))


class _Bystander:
    """This onlooker sees nothing."""

    def looking(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def give(self, tensor: torch.Tensor, name: str, role: Role) -> None:
        """It follows no value."""


def _is_bad(result: torch.Tensor) -> bool:
    return is_inexact(result) and bool(measure_tensor(result).counts.kinds & ~NEGINF)


def _slots(optimizer: Optimizer, weights: Sequence[Named], earlier: Earlier) -> dict[str, dict[str, Any]]:
    """By the weight's name."""
    as_it_was = earlier.held.table if earlier.held else dict
    found: dict[str, dict[str, Any]] = {}
    for state in map(as_it_was, states_of(optimizer)):
        for name, weight in weights:
            if state.get(weight):
                found.setdefault(name, {}).update(as_it_was(state[weight]))
    return found


def _ambient(call: TapedCall, inventory: Inventory) -> dict[str, Any]:
    saved = call.attributes
    before = dict(zip(map(id, saved.namespaces), saved.bindings, strict=True)) if saved else {}
    modules = {where.name: (vars(m), before.get(id(vars(m)), vars(m))) for m, where in inventory.outputs.items()}
    return {
        "random": call.ambient.random_state and call.ambient.random_state.parts,
        "autocast": {kind: dtype and dtype_name(dtype) for kind, dtype in call.ambient.autocast.items()},
        "attributes": {name: _carried(now, then) for name, (now, then) in modules.items()},
    }


def _carried(now: dict[str, Any], then: dict[str, Any]) -> dict[str, Any]:
    """A module's mode, and the numbers and tensors that its pass has replaced, such as a recurrent state."""
    changed = {key: value for key, value in then.items() if key not in internals.MODULE_REGISTRIES}
    changed = {key: value for key, value in changed.items() if now.get(key) is not value}
    is_plain = {key: value is None or isinstance(value, int | float) for key, value in changed.items()}
    carried = {key: value for key, value in changed.items() if is_plain[key] or tensors_in(value)}
    return carried | ({"training": then["training"]} if "training" in then else {})


def _lacks(call: TapedCall | None, inventory: Inventory, earlier: Earlier) -> list[str]:
    clauses = [] if earlier.has_weights else [NO_WEIGHTS]
    if earlier.is_mid_step:
        clauses.append("its variables are those after the step's earlier updates")
    if call is None:
        return [*clauses, "it has no call of a model"]
    called = unwrap(call.target) if isinstance(call.target, nn.Module) else call.target
    if [called] != list(map(unwrap, inventory.models)):
        name = inventory.outputs[called].name if called in inventory.outputs else type(called).__name__
        clauses.append(f"its arguments are those of {name} alone")
    return clauses


def _named(given: Sequence[Given]) -> dict[str, Given]:
    named: dict[str, Given] = {}
    seen: Counter[str] = Counter()
    for source in given:
        seen[name := source.name or "target"] += 1
        named[f"{name}#{seen[name]}" if seen[name] > 1 else name] = source
    return named


def _batch(named: dict[str, Given], packer: Packer) -> dict[str, Array]:
    batch: dict[str, Array] = {}
    for name, source in named.items():
        if is_too_sparse(source.tensor):
            parts = packer.stored(source).value
            batch |= {f"{name}/{part}": parts[part] for part in ("indices", "values", "shape")}
        else:
            batch[name] = packer.dense(source).value
    return batch
