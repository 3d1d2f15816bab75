"""The variables that a step may change: Keras's own, and whatever else turns out to be trained or written."""

from __future__ import annotations

import functools
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import keras
import torch

from tb_nanplugin._adapters.keras import internals
from tb_nanplugin._adapters.keras.internals import Layer, Model, Optimizer, Variable
from tb_nanplugin._adapters.keras.names import (
    Inventory,
    NamedVariable,
    is_seed,
    metric_variables,
    slots_of,
    without_loss_scaler,
)
from tb_nanplugin._adapters.torch.names import Named, place
from tb_nanplugin._adapters.torch.screen.reduction import Place
from tb_nanplugin._records.model import PHASE_OF_ROLE, Role

_ORDER: tuple[Role, ...] = ("weight", "slot", "state", "metric")


@dataclass(frozen=True, eq=False)
class TrackedTensor:
    """A tracked tensor is one variable, whose tensor is looked up anew since a step may replace it."""

    role: Role
    name: str | None
    """None for one that is only copied and never read, such as an optimizer's counter."""
    get: Callable[[], torch.Tensor]
    frozen: bool = False
    goes_on: bool = False
    """A dropped step does not put it back: with the same seed or loss scale, the same fault would come again."""
    forget: Callable[[], object] | None = None
    """Takes back one that the step has made."""
    layer_type: str | None = None

    @functools.cached_property
    def place(self) -> Place:
        return place(self.name or "", self.role, PHASE_OF_ROLE[self.role], self.layer_type)


class StepVariables:
    """The variables of the watched models and optimizers, and those adopted from their steps."""

    def __init__(self, inventory: Inventory, models: Sequence[Model], known: Callable[[], Sequence[Optimizer]]) -> None:
        self.all: list[TrackedTensor] = []
        """In the order in which they are read."""
        self.optimizers: dict[int, Optimizer] = {}
        """Those that were seen to update come first: `compile` gives a model one even if its step uses another."""
        self._inventory, self._models, self._known_optimizers = inventory, models, known
        self._stepped: dict[int, Optimizer] = {}
        self._by_key: dict[object, TrackedTensor] = {}
        self._stray_variables: dict[int, Variable] = {}
        self._stray_tensors: dict[int, torch.Tensor] = {}
        self._candidates: list[weakref.ref[torch.Tensor]] = []
        self._frozen_layers: list[Layer] = []
        self._once_trainable: set[int] = set()
        self._census: list[object] = []
        self._by_roles: dict[tuple[Role, ...], list[TrackedTensor]] = {}

    def refresh(self) -> None:
        """Cheap unless something was built: optimizers, metrics and some layers are, in the first step."""
        if self._census != self._count():
            self.optimizers = self._stepped | {id(optimizer): optimizer for optimizer in self._known_optimizers()}
            found = _with_unique_names(dict(self._discover()))
            self._by_key = {key: _either(self._by_key.get(key), tracked) for key, tracked in found.items()}
            self.all = sorted(self._by_key.values(), key=lambda tracked: _ORDER.index(tracked.role))
            self._frozen_layers = self._never_trainable()
            self._census, self._by_roles = self._count(), {}

    def with_role(self, *roles: Role) -> list[TrackedTensor]:
        """Those that are read."""
        if roles not in self._by_roles:
            self._by_roles[roles] = [tracked for tracked in self.all if tracked.role in roles and tracked.name]
        return self._by_roles[roles]

    def of(self, variable: Variable) -> TrackedTensor | None:
        return self._by_key.get(id(variable))

    def weight_and_slots(self, name: str) -> tuple[TrackedTensor, TrackedTensor, list[TrackedTensor]]:
        """The weight or the slot of this name, its weight, and all slots of that."""
        named = {tracked.place.name: tracked for tracked in self.with_role("weight", "slot")}
        weight = name if named[name].role == "weight" else name.rpartition("/")[0]
        slots = [slot for slot in self.with_role("slot") if slot.place.name.rpartition("/")[0] == weight]
        return named[name], named.get(weight, named[name]), slots

    @property
    def trained(self) -> list[Named]:
        return [(tracked.place.name, tracked.get()) for tracked in self.with_role("weight") if not tracked.frozen]

    @property
    def updating(self) -> list[Optimizer]:
        """Those that were seen to, or else all."""
        return list((self._stepped or self.optimizers).values())

    @property
    def loss_scales(self) -> list[torch.Tensor]:
        scales = (getattr(optimizer, "dynamic_scale", None) for optimizer in self.optimizers.values())
        return [scale.value for scale in scales if scale is not None]

    def adopt(self, optimizer: Optimizer, variables: Iterable[Variable]) -> None:
        """An optimizer that is about to update, and what it trains outside the models."""
        self._stepped[id(optimizer)] = optimizer
        self.refresh()
        self._stray_variables |= {id(variable): variable for variable in variables if not self.of(variable)}
        weights = [weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"]]
        self._stray_tensors |= {id(weight): weight for weight in self.strangers_among(weights)}
        self.refresh()

    def strangers_among(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        known = {id(tracked.get()) for tracked in self.all if tracked.role != "slot"} if tensors else set()
        return [tensor for tensor in tensors if id(tensor) not in known]

    def consider(self, leaves: Iterable[torch.Tensor]) -> None:
        """These get a gradient. One that outlives its step is a weight, which the step may update by hand."""
        self._candidates += map(weakref.ref, leaves)

    def adopt_survivors(self) -> None:
        if self._candidates:
            alive = [tensor for candidate in self._candidates if (tensor := candidate()) is not None]
            self._stray_tensors |= {id(tensor): tensor for tensor in self.strangers_among(alive)}
            self._candidates = []

    def _never_trainable(self) -> list[Layer]:
        layers = [layer for layer, _ in self._inventory.prefixes()]
        self._once_trainable.update(id(layer) for layer in layers if layer.trainable)
        return [layer for layer in layers if id(layer) not in self._once_trainable]

    def _count(self) -> list[object]:
        census: list[object] = [(model.built, id(vars(model).get("optimizer"))) for model in self._models]
        for owner in [*self.optimizers.values(), *(metric for model in self._models for metric in model.metrics)]:
            is_torch = isinstance(owner, torch.optim.Optimizer)
            census.append((id(owner.state), len(owner.state)) if is_torch else (id(owner), len(owner.variables)))
        census += [layer.trainable for layer in self._frozen_layers]
        adopted = map(len, (self._stepped, self._stray_variables, self._stray_tensors))
        return [*census, *adopted, internals.global_seed_state() is None]

    def _discover(self) -> Iterator[tuple[object, TrackedTensor]]:
        """Each with a key that stays the same."""
        of_layers = self._inventory.variables()
        listed = {id(named.variable) for named in of_layers}
        of_layers += [
            NamedVariable(v.path, "weight", v) for key, v in self._stray_variables.items() if key not in listed
        ]
        names = {id(named.variable.value): named.name for named in of_layers}
        for named in [*of_layers, *metric_variables(self._models)]:
            own, tracked = _tracked(named.variable, named.role, named.name, named.frozen, is_seed(named.variable))
            yield own, replace(tracked, layer_type=named.layer_type)
        if (seed := internals.global_seed_state()) is not None:
            yield _tracked(seed, "state", None, goes_on=True)
        for key, tracked in self._of_torch():
            if id(tracked.get()) not in names:
                names[id(tracked.get())] = tracked.place.name
                yield key, tracked
        for optimizer in self.optimizers.values():
            if isinstance(optimizer, torch.optim.Optimizer):
                yield from _torch_slots(optimizer, names)
                continue
            slots = {id(slot.variable): slot.name for slot in slots_of(optimizer, of_layers)}
            learning = set(map(id, without_loss_scaler(optimizer).variables))
            for variable in optimizer.variables:
                yield _tracked(variable, "slot", slots.get(id(variable)), goes_on=id(variable) not in learning)

    def _of_torch(self) -> Iterator[tuple[object, TrackedTensor]]:
        """The parameters and buffers of layers and of the torch modules in them, and the tensors outside all."""
        for layer, prefix in self._inventory.prefixes():
            for path, module in _own_modules(layer, prefix):
                members = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
                for name, tensor in members:
                    role: Role = "weight" if isinstance(tensor, torch.nn.Parameter) else "state"
                    yield (id(module), name), TrackedTensor(role, path + name, functools.partial(getattr, module, name))
        for number, (key, tensor) in enumerate(self._stray_tensors.items(), 1):
            yield key, lone_weight(tensor, f"parameter#{number}")


def lone_weight(tensor: torch.Tensor, name: str | None = None) -> TrackedTensor:
    return TrackedTensor("weight", name, lambda: tensor)


def _tracked(
    variable: Variable, role: Role, name: str | None, frozen: bool = False, goes_on: bool = False
) -> tuple[int, TrackedTensor]:
    forget = (lambda: variable.value.data.zero_()) if role in ("slot", "metric") else None
    return id(variable), TrackedTensor(
        role, name, functools.partial(getattr, variable, "value"), frozen, goes_on, forget
    )


def _with_unique_names(found: dict[object, TrackedTensor]) -> dict[object, TrackedTensor]:
    """Two optimizers may have like slots for one weight."""
    counts: Counter[tuple[Role, str | None]] = Counter()
    for key, tracked in found.items():
        counts[tracked.role, tracked.name] += 1
        if tracked.name and (count := counts[tracked.role, tracked.name]) > 1:
            found[key] = replace(tracked, name=f"{tracked.name}#{count}")
    return found


def _either(old: TrackedTensor | None, new: TrackedTensor) -> TrackedTensor:
    """Copies go by identity, so the old one stays while it is right. A step may thaw a layer and freeze it again."""
    if old and new.frozen and not old.frozen:
        return old
    return old if old and (old.role, old.name, old.frozen) == (new.role, new.name, new.frozen) else new


def _own_modules(module: torch.nn.Module, path: str) -> Iterator[tuple[str, torch.nn.Module]]:
    yield path, module
    for name, child in module.named_children():
        if not isinstance(child, keras.Layer | torch.nn.ParameterDict):  # The dict lists Keras's variables.
            yield from _own_modules(child, f"{path}{name}/")


def _torch_slots(optimizer: torch.optim.Optimizer, names: dict[int, str]) -> Iterator[tuple[object, TrackedTensor]]:
    for weight, state in optimizer.state.items():
        for kind, value in state.items():
            if isinstance(value, torch.Tensor):
                name = f"{names[id(weight)]}/{kind}" if kind != "step" and id(weight) in names else None
                get = functools.partial(operator.getitem, state, kind)
                forget = functools.partial(optimizer.state.pop, weight, None)
                yield (id(state), kind), TrackedTensor("slot", name, get, forget=forget)
