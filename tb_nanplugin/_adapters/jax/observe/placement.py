"""The devices that a step runs on, and how to look at each one's own part of a value."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from tb_nanplugin._adapters.jax.internals import Array, JitOptions, Spec, current_mesh
from tb_nanplugin._adapters.jax.observe.graph import Graph
from tb_nanplugin._adapters.jax.observe.plan import Tap
from tb_nanplugin._records.slabs import Elements, slabs_of


def device_name(device: jax.Device) -> str:
    number = jax.local_devices(backend=device.platform).index(device)
    return f"{device.platform.upper()}:{number}"


def is_finite(array: Array) -> bool:
    elements = Elements(np.asarray(array))
    return all(np.isfinite(elements.values(slab)).all() for slab in slabs_of(elements.shape))


def is_consumed(leaf: Array) -> bool:
    """Whether it was donated."""
    return isinstance(leaf, jax.Array) and leaf.is_deleted()


def copy_of(leaf: Array) -> Array:
    """Made on the array's own devices, without waiting for them."""
    if isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) == 1:
        return jax.device_put(leaf, may_alias=False)  # Unlike `copy`, it compiles nothing.
    return leaf.copy() if isinstance(leaf, jax.Array | np.ndarray) else leaf


def shards_of(array: Array) -> dict[str, Array]:
    """Each local device's part of an array."""
    shards = sorted(array.addressable_shards, key=lambda shard: shard.device.id)
    return {device_name(shard.device): shard.data for shard in shards}


class Placement:
    """The placement of one program on its devices."""

    def __init__(self, graph: Graph, leaves: Sequence[Array], options: JitOptions) -> None:
        self._graph = graph
        declared = options.in_shardings or [None] * len(leaves)
        self._in_shardings = [
            given or getattr(leaf, "sharding", None) for given, leaf in zip(declared, leaves, strict=True)
        ]
        self._out_shardings = options.out_shardings or [None] * len(graph.outputs)
        self.mesh: Any = self._find_mesh()
        committed = [leaf for leaf in leaves if getattr(leaf, "committed", False)]
        self._is_committed = bool(committed)
        if self.mesh:
            devices = list(self.mesh.devices.flat)
        else:
            anchor = next(iter(committed), None)
            devices = list((jax.device_put(0) if anchor is None else anchor).devices())
            if len(devices) > 1:
                raise NotImplementedError("the step's arrays are sharded, but not over a mesh")
        self.devices = devices
        local = [(device.id, row) for row, device in enumerate(devices) if device.process_index == jax.process_index()]
        self._rows = [row for _, row in sorted(local)]
        self.names = [device_name(devices[row]) for row in self._rows]
        self.stacked = PartitionSpec(self.mesh.axis_names) if self.mesh else PartitionSpec()
        """Of an array with one row on each device."""

    def on_each_device(self, function: Callable[..., Array], values: Sequence[Array], specs: Sequence[Spec]) -> Array:
        """Applies `function` to each device's own parts, with no collective. The results get a row for each device."""

        def with_row(*parts: Array) -> Array:
            return jax.tree.map(lambda result: result[None], function(*parts))

        if self.mesh is None:
            return with_row(*values)
        if AxisType.Explicit in self.mesh.axis_types:  # Here the types know better than any guess.
            specs = [jax.typeof(value).sharding.spec for value in values]
        mapped = jax.shard_map(with_row, mesh=self.mesh, in_specs=tuple(specs), out_specs=self.stacked, check_vma=False)
        return mapped(*values)

    def rows(self, stacked: Array) -> np.ndarray:
        """The local devices' rows, in the order of `names`."""
        if self.mesh is None:
            return np.asarray(stacked)
        return np.concatenate([np.asarray(shard) for shard in shards_of(stacked).values()])

    def replicate(self, value: Array) -> Array:
        """Placed like a small result of the step, so that feeding such a result back compiles nothing new."""
        if self.mesh:
            return jax.device_put(value, NamedSharding(self.mesh, PartitionSpec()))
        return jax.device_put(value, self.devices[0] if self._is_committed else None)

    def as_given(self, index: int, leaf: Array) -> Array:
        """An argument on the devices where the compiled step has it."""
        return jax.device_put(leaf, NamedSharding(self.mesh, self.input_spec(index)) if self.mesh else self.devices[0])

    def part_of(self, value: Array, tap: Tap, device: str) -> Array:
        """What the tap's screen saw on this device."""
        if self.mesh is None:
            return value
        if AxisType.Explicit not in self.mesh.axis_types or not isinstance(value, jax.Array):
            sharding = NamedSharding(self.mesh, self.spec_of(tap))
            if not isinstance(value, jax.Array) or not value.sharding.is_equivalent_to(sharding, value.ndim):
                if not getattr(value, "is_fully_addressable", True):  # Only a collective could fetch it.
                    return None
                return np.asarray(value)[self.window_of(tap, device)]
        return shards_of(value).get(device, value)

    def spec_of(self, tap: Tap) -> Spec:
        """Where the compiler chooses, a guess. A wrong one costs a transfer, and the replay corrects the device."""
        graph, shape = self._graph, self._graph.avals[tap.value].shape
        if self.mesh is None or not shape:
            return PartitionSpec()
        if tap.output is not None and (spec := self._spec_on_mesh(self._out_shardings[tap.output])) is not None:
            return spec
        value = tap.value
        while value not in graph.specs and graph.op(value) == "jit":
            value = graph.parents[value][0]
        if value in graph.specs:
            return graph.specs[value]
        if tap.like is not None and graph.avals[graph.inputs[tap.like]].shape == shape:
            return self.input_spec(tap.like)
        return self._specs_by_shape.get(shape) or self._specs_by_shape.get(shape[0], PartitionSpec())

    def input_spec(self, index: int) -> Spec:
        spec = self._graph.specs.get(self._graph.inputs[index], self._spec_on_mesh(self._in_shardings[index]))
        return PartitionSpec() if spec is None else spec

    def window_of(self, tap: Tap, device: str) -> tuple[slice, ...]:
        """Where the part that the tap's screen saw lies in the value. Empty if it is all of it."""
        aval, maker = self._graph.avals[tap.value], self._graph.makers[tap.value]
        if self.mesh is None or (maker and any(caller.op == "shard_map" for caller in maker.callers)):
            return ()
        spec = aval.sharding.spec if AxisType.Explicit in self.mesh.axis_types else self.spec_of(tap)
        return self._windows(spec, aval.shape)[device]

    def position_along(self, mesh_axes: object, device: str) -> int:
        """The number of the device's part of an array that is dealt out over these axes."""
        size = self.mesh.size
        start, stop, _ = self._windows(PartitionSpec(mesh_axes), (size,))[device][0].indices(size)
        return start // (stop - start)

    def local_indices(self, index: int, axis: int) -> Sequence[int]:
        """Those that this process holds along one axis of an argument."""
        shape = self._graph.avals[self._graph.inputs[index]].shape
        whole = range(shape[axis])
        if len(self.names) == len(self.devices):
            return whole
        return sorted({i for each in self._windows(self.input_spec(index), shape).values() for i in whole[each[axis]]})

    def local_shape(self, index: int) -> tuple[int, ...]:
        shape = self._graph.avals[self._graph.inputs[index]].shape
        return NamedSharding(self.mesh, self.input_spec(index)).shard_shape(shape) if self.mesh else shape

    def _windows(self, spec: Spec, shape: tuple[int, ...]) -> dict[str, tuple[slice, ...]]:
        windows = NamedSharding(self.mesh, spec).addressable_devices_indices_map(shape)
        return {device_name(device): window or () for device, window in windows.items()}

    @functools.cached_property
    def _specs_by_shape(self) -> dict[object, Spec]:
        """Of the sharded arguments, and of their first axes by length. The batch comes last, so it wins."""
        specs: dict[object, Spec] = {}
        for index, value in enumerate(self._graph.inputs):
            if any(spec := self.input_spec(index)):
                shape = self._graph.avals[value].shape
                specs[shape] = spec
                if spec[0]:
                    specs[shape[0]] = PartitionSpec(spec[0])
        return specs

    def _spec_on_mesh(self, sharding: object) -> Spec:
        return sharding.spec if isinstance(sharding, NamedSharding) and sharding.mesh == self.mesh else None

    def _find_mesh(self) -> Mesh | None:
        nodes = self._graph.nodes.values()
        constraints = [node.eqn.params["sharding"] for node in nodes if node.op == "sharding_constraint"]
        meshes = [node.eqn.params["mesh"] for node in nodes if node.op == "shard_map"]
        meshes += [getattr(each, "mesh", None) for each in (*self._in_shardings, *self._out_shardings, *constraints)]
        meshes.append(current_mesh())
        return next((mesh for mesh in meshes if isinstance(mesh, Mesh) and not mesh.empty), None)
