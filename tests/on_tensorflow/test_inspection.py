"""The counts and masks that are made on the device, held against NumPy's."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from tb_nanplugin._adapters.tensorflow.observe.replicas import Replica
from tb_nanplugin._adapters.tensorflow.screen.counting import COUNTED, MASKS_PER_GROUP
from tb_nanplugin._adapters.tensorflow.screen.groups import ScreenGroup
from tb_nanplugin._records.masks import mask_cells
from tb_nanplugin._records.measure import as_numeric, measure

SHAPES = [(), (7,), (3, 5), (2, 3, 1, 4), (130, 129), (2000, 9), (3, 40, 50, 47)]
DTYPES = [tf.float32, tf.float16, tf.bfloat16, tf.float64, tf.complex64, tf.float32, tf.float32]


def draw(rng, shape, dtype):
    values = np.array(rng.normal(size=shape))
    if rng.random() < 0.3:
        values = np.sign(values) * (float(dtype.max) if dtype.size < 8 else 1e30) / 2
    values = np.array(values, dtype.as_numpy_dtype)
    for bad in rng.choice([np.nan, np.inf, -np.inf], rng.integers(3)):
        values.reshape(-1)[rng.integers(values.size, size=rng.choice([1, 50]))] = bad
    return values


@pytest.mark.parametrize("compiled", [False, True])
def test_counts_first_indices_and_masks(compiled):
    replica = Replica(0, "CPU:0", ["CPU:0"])
    group = ScreenGroup(replica, [len(shape) for shape in SHAPES])
    signature = [[tf.TensorSpec([None] * len(shape), dtype) for shape, dtype in zip(SHAPES, DTYPES, strict=True)]]
    examine = tf.function(group.examine, input_signature=signature, jit_compile=compiled, autograph=False)
    for seed in range(40):
        arrays = list(map(functools.partial(draw, np.random.default_rng(seed)), SHAPES, DTYPES))
        replica.tick.assign_add(2)
        screens, kinds, magnitudes = examine([tf.constant(array) for array in arrays]).numpy().reshape(3, -1)
        masks = 0
        for index, array in enumerate(arrays):
            expected = measure(as_numeric(array, "the test")[0])
            assert kinds[index] == (expected.counts.kinds and expected.counts.kinds + COUNTED), (seed, index)
            if not np.isfinite(screens[index]) and expected.magnitude:
                assert magnitudes[index] == pytest.approx(expected.magnitude, rel=0.01)
            if expected.counts.total:
                found = group.measurement(group.fetch(), index, magnitudes[index])
                assert (found.counts, found.shape, found.first_index) == (
                    expected.counts,
                    array.shape,
                    expected.first_index,
                )
                assert (found.mask is not None) == (masks < MASKS_PER_GROUP)
                if found.mask:
                    assert found.mask.pool == expected.mask.pool
                    np.testing.assert_array_equal(mask_cells(found.mask), mask_cells(expected.mask))
                masks += 1
