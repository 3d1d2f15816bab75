"""The watched modules and variables, under the names that the user knows them by."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.screen.reduction import Place
from tb_nanplugin._adapters.torch.tensors import named_tensors
from tb_nanplugin._records.model import Phase, Role

Named = tuple[str, torch.Tensor]


@functools.lru_cache(maxsize=1 << 16)
def place(name: str, role: Role, phase: Phase, layer_type: str | None = None, expected: int = 0) -> Place:
    return Place(name, role, phase, layer_type, expected)


LOSS = place("loss", "loss", "loss")


class Inventory:
    """Variables are looked up anew each time, since assignment and sharding replace them."""

    def __init__(self, models: Sequence[nn.Module], optimizers: Sequence[Any]) -> None:
        self.models, self.optimizers = list(models), list(optimizers)
        self.outputs: dict[nn.Module, Place] = {}
        self.sharded = False
        self._prefixes: list[tuple[str, nn.Module]] = []
        self._parameters: list[tuple[str, dict[str, Any], str]] = []
        self._buffers: list[tuple[str, dict[str, Any], str]] = []
        self._held: list[Any] = []
        self._weights: list[Named] = []
        self.refresh()

    def refresh(self) -> None:
        self._prefixes = list(self._walk())
        self.outputs.clear()
        self._held = []
        for prefix, module in self._prefixes:
            if unwrap(module) is module:
                kind = _type_name(module)
                phase: Phase = "loss" if type(module).__module__ == nn.modules.loss.__name__ else "forward"
                self.outputs[module] = place(prefix[:-1] or kind, "output", phase, kind)
        self._parameters = self._entries(internals.own_parameters)
        self._buffers = self._entries(internals.own_buffers)
        self.sharded = any(_is_sharded(module) for _, module in self._prefixes)

    def weights(self) -> list[Named]:
        """A tied weight comes once, under its first name. The same list is returned while nothing has changed."""
        held = [holder.get(key) for _, holder, key in self._parameters]
        for optimizer in self.optimizers:
            held += updated_by(optimizer)
        if len(held) != len(self._held) or not all(map(operator.is_, held, self._held)):
            self._held, self._weights = held, self._name_weights()
        return self._weights

    def _name_weights(self) -> list[Named]:
        found: dict[int, Named] = {}
        for name, holder, key in self._parameters:
            if (weight := holder.get(key)) is not None:
                found.setdefault(id(weight), (name, weight))
        for optimizer in self.optimizers:
            for number, group in enumerate(optimizer.param_groups):
                for index, weight in enumerate(group["params"]):
                    if id(weight) not in found:
                        names = group.get("param_names")
                        found[id(weight)] = (names[index] if names else f"param_groups[{number}][{index}]", weight)
        return list(found.values())

    def buffers(self) -> list[Named]:
        return [(name, holder[key]) for name, holder, key in self._buffers if holder.get(key) is not None]

    def slots(self, optimizer: Any) -> list[Named]:
        return [
            (f"{name}.{key}", slot)
            for name, weight in self.weights()
            for key, slot in optimizer.state.get(weight, {}).items()
            if key != "step" and isinstance(slot, torch.Tensor)
        ]

    def weights_in_use(self, module: nn.Module) -> list[Named]:
        """What a sharded module computes with: gathered tensors, which stand in for its parameters while it runs."""
        prefix = self.outputs[module].name + "." if module not in map(unwrap, self.models) else ""
        owners = [(prefix, module), *((f"{prefix}{name}.", child) for name, child in module.named_children())]
        return [
            (path + key, value)
            for path, owner in owners
            for key, value in (vars(owner) | internals.own_parameters(owner)).items()
            if isinstance(value, torch.Tensor) and value.requires_grad and not key.startswith("_flat_param")
        ]

    def inputs(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Named]:
        names = self.argument_names(module)
        given = [(names[index] if index < len(names) else "input", value) for index, value in enumerate(args)]
        return [found for name, value in [*given, *kwargs.items()] for found in named_tensors(value, name)]

    def argument_names(self, module: nn.Module) -> list[str]:
        return _argument_names((module if module in self.outputs else unwrap(module)).__class__)

    def _entries(self, registry: Any) -> list[tuple[str, dict[str, Any], str]]:
        return [(prefix + key, registry(module), key) for prefix, module in self._prefixes for key in registry(module)]

    def _walk(self) -> Iterator[tuple[str, nn.Module]]:
        kinds = [_type_name(unwrap(model)) for model in self.models]
        counts, seen = Counter(kinds), set[nn.Module]()
        for index, (model, kind) in enumerate(zip(self.models, kinds, strict=True)):
            label = kind if counts[kind] == 1 else f"{kind}[{index}]"
            yield from _descend(model, f"{label}." if len(self.models) > 1 else "", seen)


def updated_by(optimizer: Any) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _descend(module: nn.Module, prefix: str, seen: set[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    if module not in seen:
        seen.add(module)
        yield prefix, module
        for name, child in module.named_children():
            yield from _descend(child, prefix if child is _wrapped(module) else f"{prefix}{name}.", seen)


def _wrapped(module: nn.Module) -> nn.Module | None:
    children = dict(module.named_children())
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return children["module"]
    return next((children[name] for name in internals.WRAPPED_ATTRIBUTES if name in children), None)


def unwrap(module: nn.Module) -> nn.Module:
    """The user's module inside DDP, FSDP, `torch.compile` and the checkpoint wrapper."""
    while (inner := _wrapped(module)) is not None:
        module = inner
    return module


def _type_name(module: nn.Module) -> str:
    name = type(module).__name__
    return name.removeprefix("FSDP") if _is_sharded(module) else name  # `fully_shard` renames the class.


def _is_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel):
        return True
    return any(hasattr(weight, "to_local") for weight in internals.own_parameters(module).values())


@functools.lru_cache(maxsize=256)
def _argument_names(kind: Any) -> list[str]:
    try:
        parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
    except (TypeError, ValueError, AttributeError):  # TorchScript has no signature.
        return []
    return [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
