"""What a capsule holds of a TensorFlow step. This module also implements `Restorer`."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tb_nanplugin._adapters.keras.capsules import model_call, restore_variables, saved_counters
from tb_nanplugin._adapters.keras.internals import Variable
from tb_nanplugin._adapters.keras.names import saved_variables
from tb_nanplugin._adapters.tensorflow.names import named_leaves
from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica
from tb_nanplugin._adapters.tensorflow.observe.watched import Watched
from tb_nanplugin._adapters.tensorflow.replay.draws import Draw
from tb_nanplugin._adapters.tensorflow.replay.sandbox import Scene, StepCall
from tb_nanplugin._records.model import Spell
from tb_nanplugin._watch.protocol import Array, SavedStep, SavedVariable, StepContents, Stored

_MOST_MADE_DENSE = 1 << 20
_PLAIN_DRAWS = ("random_uniform", "random_uniform_int", "random_standard_normal", "truncated_normal")
"""Their results do not depend on the step's values, so they still hold when its code has been mended."""

restored_draws: list[Draw] = []
"""TensorFlow's own random state cannot be set. `explain` takes these in its place."""


def contents_of(
    watched: Watched, call: StepCall, replica: Replica, scene: Scene, spell: Spell, is_intact: bool
) -> StepContents:
    """Unless the step `is_intact`, its update has overwritten the weights."""
    variables, optimizers = watched.variables, list(watched.optimizers.values())
    is_updated = spell.split == "train" and spell.update == "applied"
    listed: set[int] = set()

    def value_of(variable: Variable) -> Array | None:
        listed.add(id(copy := replica.own_copy(variable)))
        named = variables.named(variable)
        is_lost = is_updated and (named is None or (not is_intact and named.role == "weight" and not named.frozen))
        return scene.before.get(id(copy), None if is_lost else copy)

    saved = saved_variables(variables.models, optimizers, value_of)
    for named in variables.named_variables:
        is_of_no_model = id(replica.own_copy(named.variable)) not in listed
        if is_of_no_model and (value := value_of(named.variable)) is not None:
            role = "carried" if variables.models or named.role != "weight" else named.role
            saved.append(SavedVariable(named.name, role, value))
    args, kwargs = tf.nest.map_structure(_stored, (call.args, call.kwargs))
    draws = [(op, Stored(values)) for op, values in scene.draws if op in _PLAIN_DRAWS]
    return StepContents(
        dict(_as_arrays(call.inputs())),
        saved,
        framework="tensorflow",
        **(model_call(args[0], spell.split == "train") if call.is_of_keras else {"args": args, "kwargs": kwargs}),
        ambient={**saved_counters(variables.models, optimizers, value_of), "draws": draws},
        lacks=None if is_intact else 'the update had overwritten the weights; on_nan="stop" keeps them',
    )


def tensor(stored: Stored) -> Any:
    if stored.dtype not in ("sparse", "ragged"):
        return tf.cast(stored.value, stored.dtype) if stored.dtype else tf.constant(stored.value)
    with np.load(io.BytesIO(stored.value.tobytes()), allow_pickle=False) as archive:
        values, *layout = archive.values()
    if stored.dtype == "sparse":
        return tf.SparseTensor(layout[0], values, layout[1])
    return tf.RaggedTensor.from_nested_row_splits(values, layout)


def may_build(cls: type) -> bool:
    return False


def restore(saved: SavedStep, model: Any, optimizer: Any) -> None:
    restore_variables(saved, model, optimizer)
    restored_draws[:] = [Draw(*draw) for draw in saved.ambient.get("draws", ())]


def _stored(value: Any) -> Any:
    """A sparse or ragged tensor is stored as one archive of its parts."""
    if isinstance(value, tf.SparseTensor):
        kind, parts = "sparse", [value.values, value.indices, value.dense_shape]
    elif isinstance(value, tf.RaggedTensor):
        kind, parts = "ragged", [value.flat_values, *value.nested_row_splits]
    else:
        return Stored(value) if isinstance(value, tf.Tensor) else value
    arrays = [part.numpy().astype(bytes) if part.dtype == tf.string else part.numpy() for part in parts]
    np.savez(archive := io.BytesIO(), *arrays)
    return Stored(np.frombuffer(archive.getvalue(), np.uint8), dtype=kind)


def _as_arrays(inputs: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    """A sparse or ragged input is saved as the tensors that it is made of, unless it is small even when dense."""
    for name, value in named_leaves("", inputs):
        if isinstance(value, tf.SparseTensor):
            if math.prod(value.dense_shape.numpy().tolist()) <= _MOST_MADE_DENSE:
                yield name, tf.sparse.to_dense(tf.sparse.reorder(value))
            else:
                yield from ((f"{name}/{part}", getattr(value, part)) for part in ("indices", "values", "dense_shape"))
        elif isinstance(value, tf.RaggedTensor):
            if math.prod(value.bounding_shape().numpy().tolist()) <= _MOST_MADE_DENSE:
                yield name, value.to_tensor()
            else:
                yield f"{name}/flat_values", value.flat_values
                yield from ((f"{name}/row_splits/{axis}", each) for axis, each in enumerate(value.nested_row_splits))
        else:
            yield name, value
