"""Reports each aten op of a replay to the lineage, under the name of the module that it runs in."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._adapters.torch.observe.device_asserts import raise_before_op
from tb_nanplugin._adapters.torch.replay.composites import called_function
from tb_nanplugin._adapters.torch.replay.sandbox import Fence
from tb_nanplugin._adapters.torch.replay.second_opinion import is_finite_on_cpu
from tb_nanplugin._adapters.torch.screen.counting import elements_of, is_finite, measure_tensor
from tb_nanplugin._adapters.torch.tensors import (
    dtype_name,
    is_inexact,
    is_packed,
    is_too_sparse,
    local_part,
    results_in,
    stored_bytes,
    tensors_in,
    to_numpy,
)
from tb_nanplugin._records.measure import measure
from tb_nanplugin._records.model import Measurement, Phase, Replay, Role
from tb_nanplugin._watch import probes
from tb_nanplugin._watch.protocol import Inquiry
from tb_nanplugin._watch.replay.lineage import Lineage, OpKind, Site, Value
from tb_nanplugin._watch.replay.source import Frame, stack_between

PLUMBING = (
    "torch/nn/modules/module.py",
    "torch/nn/functional.py",
    "torch/_",
    "torch/autograd/",
    "torch/optim/optimizer.py",
    "torch/overrides.py",
    "torch/utils/",
)

_SELECTS = ("where", "masked_fill")
_FILLS = ("full", "fill", "full_like", "new_full", "scalar_tensor", "index_fill", "constant_pad_nd")
_OVERWRITES = ("copy", "fill", "zero")
_COPIES = (internals.CAST_OP, "clone", "copy", "detach", "alias")
_UNINITIALIZED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_MAX_ALIASES = 4
_COPIED_BYTES = 4 << 20
"""Of what an op overwrites. A larger operand cannot be described if that op is to blame."""

Owner = Callable[[Sequence[nn.Module], str], tuple[str, Phase | None] | None]
"""The name and phase for an op inside these modules, or None if none of them is watched."""


class HarmFoundError(Exception):
    """This ends a rerun at the first harm."""

    def __init__(self, replay: Replay) -> None:
        self.replay = replay


class _Storage:
    """A storage tells values apart by where they lie, since autograd hands back what it saved as new objects."""

    def __init__(self) -> None:
        self.writes = 0
        self.is_packed = False
        self.bad_views: dict[Any, None] = {}


class OpTracer(internals.TorchDispatchMode):
    """The tracer of one rerun sees each op while `tracing` is entered."""

    def __init__(self, inquiry: Inquiry, owner: Owner, plumbing: Sequence[str] = PLUMBING) -> None:
        super().__init__()
        spell = inquiry.spell
        self.lineage = inquiry.lineage(plumbing)
        self.outer = Site("loss", "loss")
        """Stands for the code around the running op, as far as no module does."""
        self.base: FrameType | None = None
        """Frames from here outward are not the step's."""
        self.stack = stack_between
        """Gives an op's frames."""
        self.latest_bad: list[torch.Tensor] = []
        self.last_output: list[torch.Tensor] = []
        """In a call that no loss follows: of the last module that returned a floating-point tensor."""
        self._owner, self._is_call = owner, not spell.has_loss
        self._modules: list[nn.Module] = []
        self._storages: weakref.WeakKeyDictionary[Any, _Storage] = weakref.WeakKeyDictionary()
        self._node_numbers: list[int] = []
        self._node_sites: list[Site] = []
        self._failing_node: tuple[int, Site, torch.Tensor] | None = None
        """The running node, if it has made a bad value from finite ones, and its latest bad result."""
        self._node_results: dict[tuple[str | None, str | None], tuple[str, Measurement]] = {}
        self.keeps_latest = spell.raised is not None
        self._fence = Fence()
        self._sparse_measurements: dict[Measurement | None, Measurement] = {}
        """Of large sparse tensors, by that of their stored values, which are all that the lineage is shown."""
        self.is_looking = False
        self._unmeasured = spell.tensor.name if spell.tensor.role == "output" and not spell.measurement else None
        self._bad_outputs: dict[str | None, Measurement] = {}
        """The first of each layer that is wanted."""

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        thread = threading.get_ident()

        def ours() -> bool:
            return threading.get_ident() == thread

        def enter(module: nn.Module, args: Any) -> None:
            if ours():
                self._modules.append(module)
                if internals.has_forward_hooks(module):  # What they compute is the module's doing too.
                    late[module] = module.register_forward_hook(leave_late, always_call=True)

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            if ours() and module not in late and self._modules[-1:] == [module]:
                self._modules.pop()
                if self._is_call:
                    self.last_output = list(filter(is_inexact, results_in(output))) or self.last_output
                self._measure_if_watched(module, output)

        def leave_late(module: nn.Module, args: Any, output: Any) -> None:
            late.pop(module).remove()
            leave(module, args, output)

        late: dict[nn.Module, Any] = {}
        probes.receivers.append(self._probe)
        try:
            with (
                register_module_forward_pre_hook(enter),
                register_module_forward_hook(leave, always_call=True),
                # Each thread numbers its own nodes, and an accelerator's backward pass would run on another.
                torch.autograd.set_multithreading_enabled(False),
                self,
            ):
                yield
        finally:
            probes.receivers.remove(self._probe)
            for handle in late.values():
                handle.remove()
            self._fence.restore_generators()

    def give(self, tensor: torch.Tensor, name: str, role: Role) -> None:
        """An input or a variable of the step."""
        with self.looking():
            if is_packed(tensor):
                if storage := self._storage(tensor):
                    storage.is_packed = True
            elif is_inexact(tensor) and (value := self._value(tensor)) and value.bad:
                self.lineage.give(value, name, role)
                self._remember(tensor, value)

    def blame(self, tensors: Sequence[torch.Tensor], spare_masks: bool = False) -> Replay | None:
        """The birth behind these tensors, or None if they are finite."""
        with self.looking():
            return self._described(self.lineage.blame(self._bad_values(tensors), spare_masks))

    def blame_result(self, tensors: Sequence[torch.Tensor]) -> Replay | None:
        """For what a call returns, which may hold masks."""
        with self.looking():
            return self._described(self.lineage.blame_result(self._bad_values(tensors)))

    def _bad_values(self, tensors: Sequence[torch.Tensor]) -> list[Value]:
        return [value for value in map(self.value_of, tensors) if value and value.bad]

    def _described(self, replay: Replay | None) -> Replay | None:
        if replay is None:
            return None
        if replay.phase != "backward":
            measurement = self._sparse_measurements.get(replay.measurement, replay.measurement)
            return replace(replay, measurement=measurement, watched_measurement=self._watched_measurement(replay))
        # A derivative is named by its node, so it is the node's result that is described.
        self._measure_node()
        dtype, measurement = self._node_results.get((replay.op, replay.name), (replay.dtype, replay.measurement))
        return replace(replay, dtype=dtype, measurement=measurement)

    def value_of(self, tensor: torch.Tensor) -> Value | None:
        with self.looking():
            return self._input(tensor) if is_inexact(tensor) else None

    def stop_if_bad(self, tensor: torch.Tensor | None) -> None:
        if tensor is not None and (replay := self.blame([tensor])):
            raise HarmFoundError(replay)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_looking or op is torch.ops.aten.lift_fresh.default:  # A constant is laid on the op that uses it.
            return op(*args, **kwargs)
        self._fence.check(op, args, kwargs)
        self.lineage.check_time()
        name = op.overloadpacket.__name__.removesuffix("_")
        raise_before_op(name, args)
        node = None if internals.is_recomputing(sys._getframe()) else internals.running_node()
        if self._failing_node and not (node and internals.node_number(node) == self._failing_node[0]):
            self._measure_node()
        site = self._backward_site(node, name, op) if node else self._forward_site(name, op)
        written = [tensor for tensor in tensors_in(internals.written_arguments(op, args, kwargs)) if is_inexact(tensor)]
        statistics = internals.training_statistics(op, args, kwargs)
        written += [] if node else statistics
        unread = [*statistics, *(args[:1] if name in _OVERWRITES else ())]
        inputs = self._inputs([arg for arg in args if not any(arg is other for other in unread)], site, written)
        result = op(*args, **kwargs)
        if name in _UNINITIALIZED and result.layout is torch.strided:
            return result.zero_()  # Whatever lay in that memory would pass for a NaN of the step's.
        for tensor in written:
            if storage := self._storage(tensor):
                storage.writes += 1
        made = {id(tensor): tensor for tensor in (*tensors_in(result), *written) if is_inexact(tensor)}
        outputs = [(tensor, value) for tensor in made.values() if (value := self._value(tensor))]
        second_opinion = None if written else functools.partial(is_finite_on_cpu, op, args, kwargs)
        self.lineage.follow(site, inputs, [value for _, value in outputs], second_opinion)
        for tensor, value in outputs:
            if value.bad:
                self._remember(tensor, value)
                self.latest_bad = [tensor] if self.keeps_latest else []
                if node and (self._failing_node or not any(given.bad for given in inputs)):
                    self._failing_node = (internals.node_number(node), site, tensor)
        return result

    def _measure_node(self) -> None:
        if self._failing_node:
            (_, site, result), self._failing_node = self._failing_node, None
            if (site.op, site.name) not in self._node_results:
                self._node_results[site.op, site.name] = dtype_name(result.dtype), measure_tensor(result)

    def _measure_if_watched(self, module: nn.Module, output: Any) -> None:
        """An accelerator keeps no copy of a bad output, and only that shows the batch's rows in some layers."""
        name = (owner := self._owner([module], "")) and owner[0]
        if name and name not in self._bad_outputs and self._wants_output(name):
            with self.looking():
                values = (self._value(tensor) for tensor in results_in(output) if is_inexact(tensor))
                if bad := next((value for value in values if value and value.bad), None):
                    self._bad_outputs[name] = measure(bad.fetch())

    def _wants_output(self, layer: str) -> bool:
        return layer == self._unmeasured

    def _watched_measurement(self, birth: Replay) -> Measurement | None:
        return self._bad_outputs.get(self._unmeasured)

    def _forward_site(self, name: str, op: Any) -> Site:
        outer = self.outer
        owner, phase = self._owner(self._modules, name) or (outer.name, outer.phase)
        frames: list[Frame] = [*self.stack(sys._getframe(), self.base), *outer.frames]
        composite = called_function(sys._getframe(), self.base) or outer.composite
        composite = None if composite and composite.strip("_") in name else composite
        site = Site(owner, phase, str(op.overloadpacket), frames, kind=_kind(name, op), composite=composite)
        self._note_node(site)
        return site

    def _note_node(self, site: Site) -> None:
        """Autograd makes an op's node just before the op runs."""
        if [number := internals.newest_node_number()] != self._node_numbers[-1:]:
            self._node_numbers.append(number)
            self._node_sites.append(site)

    def _backward_site(self, node: Any, name: str, op: Any) -> Site:
        index = bisect.bisect_right(self._node_numbers, internals.node_number(node)) - 1
        forward = self._node_sites[index] if index >= 0 else self.outer
        derivative = node.name().rpartition("::")[2]
        if isinstance(node, torch.autograd.function.BackwardCFunction):  # Its `backward` is the user's own code.
            stack = stack_between(sys._getframe(), self.base)
            own = itertools.takewhile(lambda frame: frame.file != torch.autograd.function.__file__, stack)
            site = Site(forward.name, "backward", derivative, [*own, *forward.frames], kind=_kind(name, op))
            self._note_node(replace(site, op=str(op.overloadpacket)))
            return site
        self._note_node(forward)  # With `create_graph`, the derivative of this op is one more of the forward op.
        return replace(
            forward,
            phase="backward",
            op=derivative,
            forward_op=forward.op,
            kind=_kind(name, op),
            forward_kind=forward.kind,
        )

    def _inputs(self, args: Sequence[Any], site: Site, written: list[torch.Tensor]) -> list[Value]:
        values = []
        for argument in args:
            if site.kind == "pointwise" and type(argument) in (int, float):
                values.append(_constant(object(), np.array(argument)))
            for tensor in tensors_in(argument):
                numeric = is_inexact(tensor) or (site.kind == "pointwise" and tensor.dtype is not torch.bool)
                if numeric and (value := self._input(tensor)):
                    if any(tensor is target for target in written):
                        is_small = stored_bytes(tensor) <= _COPIED_BYTES
                        old = to_numpy(tensor).copy() if is_small else np.zeros(0)
                        value = replace(value, fetch=_constant(None, old).fetch)
                    values.append(value)
        return values

    def _input(self, tensor: torch.Tensor) -> Value | None:
        """A bad value that no op made as such was written through another view of its memory."""
        value, storage = self._value(tensor), self._storage(tensor)
        if value and value.bad and storage and storage.bad_views and value.key not in storage.bad_views:
            aliases = [_constant(key, np.zeros(0)) for key in list(storage.bad_views)[-_MAX_ALIASES:]]
            self.lineage.follow(self.outer, aliases, [value])
            self._remember(tensor, value)
        return value

    def _value(self, tensor: torch.Tensor) -> Value | None:
        if (local := local_part(tensor)) is None:
            return None
        storage = self._storage(local)
        bad = not (storage and storage.is_packed) and not is_finite(local)
        if bad and is_too_sparse(local):
            self._sparse_measurements[measure(elements_of(local))] = measure_tensor(local)
        key: Any = (local.layout, local.shape, local.dtype)
        if storage:
            key = (storage, storage.writes, local.storage_offset(), local.stride(), *key)
        return Value(key, dtype_name(local.dtype), bad, lambda: elements_of(local))

    def _storage(self, tensor: torch.Tensor) -> _Storage | None:
        if tensor.layout is not torch.strided or tensor.is_nested:
            return None
        memory = tensor.untyped_storage()
        if (storage := self._storages.get(memory)) is None:
            storage = self._storages[memory] = _Storage()
            weakref.finalize(memory, _forget, weakref.ref(self.lineage), storage.bad_views).atexit = False
        return storage

    def _remember(self, tensor: torch.Tensor, value: Value) -> None:
        if storage := self._storage(tensor):
            storage.bad_views[value.key] = None

    def _probe(self, name: str, value: Any, expected: int) -> Any:
        if not isinstance(value, torch.Tensor):
            return None
        with self.looking():
            if known := self._input(value):
                self.lineage.excuse(known, expected)
                within = self._owner(self._modules, "")
                self.lineage.name_after_probe(known, name, within[0] if within else self.outer.name)
        return value

    @contextlib.contextmanager
    def looking(self) -> Iterator[None]:
        """The ops inside are ours, and not the step's."""
        before, self.is_looking = self.is_looking, True
        try:
            yield
        finally:
            self.is_looking = before


def _forget(lineage: weakref.ref[Lineage], keys: dict[Any, None]) -> None:
    if alive := lineage():
        for key in keys:
            alive.forget(key)


def _constant(key: Any, array: np.ndarray) -> Value:
    return Value(key, array.dtype.name, False, lambda: array)


def _kind(name: str, op: Any) -> OpKind:
    if name in _SELECTS:
        return "select"
    if name in _FILLS:
        return "fill"
    return "pointwise" if name in _COPIES or torch.Tag.pointwise in op.tags else "other"
