"""The watched modules and variables, under the names that the user knows them by."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, repeat
from typing import Any

import torch
from torch import nn

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.deepspeed import is_engine
from tb_nanplugin._adapters.torch.optimizers import Optimizer, family, groups_of, share_weights, states_of, updated_by
from tb_nanplugin._adapters.torch.screen.reduction import Place
from tb_nanplugin._adapters.torch.tensors import named_tensors
from tb_nanplugin._records.model import LEARNING_RATE, Phase, Role

Named = tuple[str, torch.Tensor]
_Entry = tuple[str, dict[str, Any], str]


@functools.lru_cache(maxsize=1 << 16)
def place(name: str, role: Role, phase: Phase | None, layer_type: str | None = None, expected: int = 0) -> Place:
    return Place(name, role, phase, layer_type, expected)


@functools.lru_cache(maxsize=256)
def places(names: tuple[str, ...], role: Role, phase: Phase | None) -> tuple[Place, ...]:
    return tuple(place(name, role, phase) for name in names)


LOSS = place("loss", "loss", "loss")
IN_LOSS = place("loss", "output", "loss")
"""Where a value is read that the code outside the modules has made."""
AFTER_MODEL = place("postprocessing", "output", "forward")
"""The same where nothing is trained, as in the sampling of `generate`."""
RATE = place(LEARNING_RATE, "learning_rate", "update")
MAX_OUTPUTS = 16
"""Of one call: a model may return every layer's cache."""


class Listing:
    """A listing has variables by columns, so that an ordinary step goes through them with `map` and no Python call."""

    def __init__(self, names: Iterable[str], tensors: Iterable[torch.Tensor]) -> None:
        self.names, self.tensors = tuple(names), list(tensors)

    @classmethod
    def of(cls, variables: Sequence[Named]) -> Listing:
        return cls(map(operator.itemgetter(0), variables), map(operator.itemgetter(1), variables))

    @functools.cached_property
    def ids(self) -> frozenset[int]:
        return frozenset(map(id, self.tensors))

    def where(self, conditions: Iterable[Any]) -> Listing:
        flags = list(conditions)
        return self if all(flags) else Listing(compress(self.names, flags), compress(self.tensors, flags))

    def among(self, ids: Collection[int]) -> Iterator[bool]:
        return map(ids.__contains__, map(id, self.tensors))


class _Shelf:
    """A shelf knows where variables are kept: for each its name, the module's dict, and its key there."""

    def __init__(self, entries: list[_Entry]) -> None:
        self.names = tuple(name for name, _, _ in entries)
        self._holders, self._keys = [holder for _, holder, _ in entries], [key for _, _, key in entries]

    def look_up(self) -> list[Any]:
        return list(map(dict.get, self._holders, self._keys))


class Inventory:
    """The inventory looks the variables up anew each time, since assignment and sharding replace them."""

    def __init__(
        self,
        models: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        helpers: Mapping[str, nn.Module] | None = None,
    ) -> None:
        """`helpers` bear their own names, and leave those in the models as they are."""
        self._helpers = helpers or {}
        self.models, self.optimizers = list(models), list(dict.fromkeys(optimizers))
        self.outputs: dict[nn.Module, Place] = {}
        self.time_major: set[nn.Module] = set()
        self.sharded = False
        self.written_by_forward: set[str] = set()
        """A Parameter among them is state, and no weight."""
        self.known_weights: list[Named] = []
        """As of the last `weights`. It is the same list while nothing has changed."""
        self.listed_weights = Listing((), ())
        """The same, by columns."""
        self._prefixes: list[tuple[str, nn.Module]] = []
        self._parameters = self._state = _Shelf([])
        self._held: list[Any] = []
        self._by_name: dict[str, torch.Tensor] = {}
        self._ids: set[int] = set()
        self._within = weakref.WeakKeyDictionary[nn.Module, frozenset[str]]()
        self._ever_seated = weakref.WeakSet[Optimizer]()
        self.refresh()

    def refresh(self) -> None:
        self._prefixes = list(self._walk())
        self.outputs.clear()
        for prefix, module in self._prefixes:
            if unwrap(module) is module:
                kind = _type_name(module)
                phase: Phase = "loss" if type(module).__module__ == nn.modules.loss.__name__ else "forward"
                self.outputs[module] = place(prefix[:-1] or kind, "output", phase, kind)
        self.time_major = {module for module in self.outputs if vars(module).get("batch_first") is False}
        parameters = self._entries(internals.own_parameters)
        self._parameters = _Shelf([entry for entry in parameters if entry[0] not in self.written_by_forward])
        written = [entry for entry in parameters if entry[0] in self.written_by_forward]
        self._state = _Shelf(self._entries(internals.own_buffers) + written)
        self.sharded = any(is_sharded(module) for _, module in self._prefixes)
        registries = (internals.own_modules, internals.own_parameters, internals.own_buffers)
        children, parameters_of, buffers_of = ([own(module) for _, module in self._prefixes] for own in registries)
        self._families, self._registries = list(filter(None, children)), children + parameters_of + buffers_of
        self._build = self._current_build()
        self._held = []
        self.weights()

    @property
    def is_rebuilt(self) -> bool:
        """Whether a module or a variable has been added, or a module replaced."""
        return self._current_build() != self._build

    def refresh_if_rebuilt(self) -> bool:
        if is_rebuilt := self.is_rebuilt:
            self.refresh()
        return is_rebuilt

    def _current_build(self) -> tuple[list[Any], int]:
        return list(chain.from_iterable(map(dict.values, self._families))), sum(map(len, self._registries))

    def take_as_state(self, name: str) -> None:
        self.written_by_forward.add(name)
        self.refresh()

    def weights(self) -> list[Named]:
        """A tied weight comes once, under its first name."""
        held = self._parameters.look_up()
        for optimizer in self.optimizers:
            held += updated_by(optimizer)
        if len(held) != len(self._held) or not all(map(operator.is_, held, self._held)):
            self._held, self.known_weights = held, self._name_weights()
            self.listed_weights = Listing.of(self.known_weights)
            self._within.clear()
            self._by_name, self._ids = dict(self.known_weights), {id(weight) for _, weight in self.known_weights}
        return self.known_weights

    def is_helpers(self, name: str) -> bool:
        """Whether this variable is one of a helper's."""
        return name.partition(".")[0] in self._helpers

    def weight_named(self, name: str) -> torch.Tensor | None:
        return self._by_name.get(name)

    def names_within(self, module: Any) -> frozenset[str]:
        """Of the weights of a module."""
        if module not in self._within:
            own = set(map(id, module.parameters()))
            self._within[module] = frozenset(name for name, weight in self.known_weights if id(weight) in own)
        return self._within[module]

    def is_watched(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._ids

    def is_weight(self, tensor: torch.Tensor) -> bool:
        """Of any model, or a plain tensor that a watched optimizer updates."""
        return isinstance(tensor, nn.Parameter) or id(tensor) in self._ids

    def _name_weights(self) -> list[Named]:
        found: dict[int, Named] = {}
        for name, weight in zip(self._parameters.names, self._parameters.look_up(), strict=True):
            if weight is not None:
                found.setdefault(id(weight), (name, weight))
        for seat, optimizer in enumerate(self.optimizers):
            owner = f"optimizers[{seat}]." if seat else ""
            for number, group in enumerate(groups_of(optimizer)):
                names = group.get("param_names")
                for index, weight in enumerate(group["params"]):
                    name = names[index] if names else f"{owner}param_groups[{number}][{index}]"
                    found.setdefault(id(weight), (name, weight))
        for _, tensor in self.state():
            found.pop(id(tensor), None)
        return list(found.values())

    def state(self) -> list[Named]:
        listing = self.listed_state()
        return list(zip(listing.names, listing.tensors, strict=True))

    def listed_state(self) -> Listing:
        held = self._state.look_up()
        return Listing(self._state.names, held).where(are_given(held))

    def is_statistic(self, name: str) -> bool:
        """Whether it belongs to a norm layer, which writes its buffers without counting the write."""
        prefix = name[: name.rfind(".") + 1]
        return any(path == prefix and "track_running_stats" in vars(module) for path, module in self._prefixes)

    def slots(self, optimizer: Optimizer) -> list[Named]:
        states = states_of(optimizer)
        return [
            (f"{name}.{key}", slot)
            for name, weight in self.weights()
            for state in states
            for key, slot in state.get(weight, {}).items()
            if key != "step" and isinstance(slot, torch.Tensor)
        ]

    def claimed_weights(self) -> set[int]:
        """The ids of those that a known optimizer has."""
        return set(map(id, chain.from_iterable(map(updated_by, self.optimizers))))

    def has_unclaimed_weights(self) -> bool:
        claimed = self.claimed_weights()
        return any(weight.requires_grad and id(weight) not in claimed for _, weight in self.weights())

    def seat_of(self, optimizer: Optimizer) -> int | None:
        """Its index, or that of the wrapper around it."""
        if optimizer in self.optimizers:
            return self.optimizers.index(optimizer)
        return next((seat for seat, known in enumerate(self.optimizers) if optimizer in family(known)), None)

    def adopt(self, optimizer: Optimizer) -> int | None:
        """The seat for an optimizer that is about to step. None if it has no watched weight.

        A new one for the weights of a known one has been rebuilt, or wraps it. If the old one comes back, it stays.
        """
        if (seat := self.seat_of(optimizer)) is not None or self._ids.isdisjoint(map(id, updated_by(optimizer))):
            return seat
        seat = next((seat for seat, known in enumerate(self.optimizers) if share_weights(known, optimizer)), None)
        if seat is None or optimizer in self._ever_seated:
            self.optimizers.append(optimizer)
            return len(self.optimizers) - 1
        self._ever_seated.add(self.optimizers[seat])
        self.optimizers[seat] = optimizer
        return seat

    def weights_in_use(self, module: nn.Module) -> list[Named]:
        """What a sharded module computes with: gathered tensors, which stand in for its parameters while it runs."""
        prefix = self.outputs[module].name + "." if module not in map(unwrap, self.models) else ""
        owners = [(prefix, module), *((f"{prefix}{name}.", child) for name, child in module.named_children())]
        return [
            (path + key, value)
            for path, owner in owners
            for key, value in (vars(owner) | internals.own_parameters(owner)).items()
            if isinstance(value, torch.Tensor) and value.requires_grad and not key.startswith(internals.FLAT_WEIGHT)
        ]

    def inputs(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Named]:
        names = self.argument_names(module)
        given = [(names[index] if index < len(names) else "input", value) for index, value in enumerate(args)]
        return [found for name, value in [*given, *kwargs.items()] for found in named_tensors(value, name)]

    def argument_names(self, module: nn.Module) -> list[str]:
        return _argument_names((module if module in self.outputs else unwrap(module)).__class__)

    def _entries(self, registry: Any) -> list[_Entry]:
        return [(prefix + key, registry(module), key) for prefix, module in self._prefixes for key in registry(module)]

    def _walk(self) -> Iterator[tuple[str, nn.Module]]:
        kinds = [_type_name(unwrap(model)) for model in self.models]
        counts, seen = Counter(kinds), set[nn.Module]()
        for index, (model, kind) in enumerate(zip(self.models, kinds, strict=True)):
            label = kind if counts[kind] == 1 else f"{kind}[{index}]"
            yield from _descend(model, f"{label}." if len(self.models) > 1 else "", seen)
        for name, helper in self._helpers.items():
            yield from _descend(helper, f"{name}.", seen)


def are_given(values: Iterable[Any]) -> Iterator[bool]:
    return map(operator.is_not, values, repeat(None))


def paths_in(model: nn.Module, label: str) -> dict[nn.Module, str]:
    return {module: prefix[:-1] for prefix, module in _descend(model, f"{label}.", set())}


def _descend(module: nn.Module, prefix: str, seen: set[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    if module not in seen:
        seen.add(module)
        yield prefix, module
        for name, child in module.named_children():
            yield from _descend(child, prefix if child is _wrapped(module) else f"{prefix}{name}.", seen)


def _wrapped(module: nn.Module) -> nn.Module | None:
    children = dict(module.named_children())
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel) or is_engine(module):
        return children["module"]
    return next((children[name] for name in internals.WRAPPED_ATTRIBUTES if name in children), None)


def unwrap(module: nn.Module) -> nn.Module:
    """The user's module inside DDP, FSDP, DeepSpeed, `torch.compile` and the checkpoint wrapper."""
    while (inner := _wrapped(module)) is not None:
        module = inner
    return module


def _type_name(module: nn.Module) -> str:
    name = type(module).__name__
    return name.removeprefix("FSDP") if is_sharded(module) else name  # `fully_shard` renames the class.


def is_fully_sharded(model: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and any(isinstance(module, fsdp.FSDPModule) for module in model.modules())


def is_sharded(module: nn.Module) -> bool:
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
