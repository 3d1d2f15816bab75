"""The name and the device under which a summary op logs a tensor."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from tb_nanplugin._watch.environment import launched_worker


def replica_id() -> int | None:
    """Within `strategy.run`, the replica that is running or being traced."""
    if not tf.distribute.has_strategy() or tf.distribute.in_cross_replica_context():
        return None
    number = tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group)
    return None if number is None else int(number)


def scoped_name(name: str) -> str:
    """The tag that a stock summary would get here."""
    scope = tf.get_current_name_scope()
    return f"{scope}/{name}" if scope else name


def without_replica(tag: str) -> str:
    """A strategy puts each replica but the first in a name scope, though all hold the same tensor."""
    number = replica_id()
    return f"/{tag}".replace(f"/replica_{number}/", "/", 1)[1:] if number else tag


def device_of(data: Any) -> str:
    """Where `data` was computed. Within a replica that is the replica's device, whatever the tensor says."""
    if (number := replica_id()) is not None:
        devices = tf.distribute.get_strategy().extended.worker_devices
        return device_label(devices[number % len(devices)])
    if isinstance(data, tf.SparseTensor | tf.RaggedTensor):
        return device_of(data.values)
    held = getattr(data, "device", None) if tf.is_tensor(data) else None
    return device_label(held or _default_device())


def replica_devices(count: int) -> list[str]:
    """For the parts of a per-replica value, which may all have been copied to one device on their way out."""
    if tf.distribute.has_strategy() and len(devices := tf.distribute.get_strategy().extended.worker_devices) == count:
        return [device_label(device) for device in devices]
    return [f"replica{number}" for number in range(count)]


@functools.cache
def device_label(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    label = f"{spec.device_type or _default_type()}:{spec.device_index or 0}"
    # Where a launcher has given this process a rank, its stream names the worker.
    is_remote = spec.job not in (None, "localhost") and launched_worker().rank is None
    return f"{spec.job}{spec.task or 0}/{label}" if is_remote else label


def _default_device() -> str:
    """Where a new op would go: the device scope inside the function being traced, or else the one around its call."""
    if device := tf.identity(0.0).device:
        return device
    with tf.init_scope():
        return tf.identity(0.0).device


def _default_type() -> str:
    return "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
