"""The screen against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tb_nanplugin._adapters.jax.screen.reduction import KINDS, MAGNITUDE, screen
from tb_nanplugin._records.measure import as_numeric, largest_finite, measure


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_the_screen_agrees_with_numpy(dtype):
    random = np.random.default_rng(0)
    with jax.enable_x64(dtype == "float64"):
        screened, largest = jax.jit(lambda *values: screen(values)), float(jnp.finfo(dtype).max)
        for _ in range(25):
            arrays = [
                random.uniform(-1, 1, shape) * random.choice([1, largest])
                for shape in [(), (3, 1, 7), (70_001,), (21,), (1,)]
            ]
            for array in map(np.asarray, arrays):
                for planted in random.choice([np.nan, np.inf, -np.inf], random.integers(3)):
                    array.flat[random.integers(array.size)] = planted
            values = [jnp.asarray(array, dtype) for array in arrays]
            for value, reading in zip(values, np.asarray(screened(*values)), strict=True):
                expected = measure(as_numeric(value, "the test")[0])
                assert reading[KINDS] == expected.counts.kinds
                magnitude = np.nan if reading[KINDS] else expected.magnitude
                if magnitude > np.finfo(reading.dtype).max ** 0.5:
                    magnitude = largest_finite(as_numeric(value, "the test")[0])
                np.testing.assert_allclose(reading[MAGNITUDE], magnitude, 1e-3)


def test_the_magnitude_of_a_long_value_is_right():
    value = jnp.full((3000, 7001), 0.3)
    np.testing.assert_allclose(screen([value])[0, MAGNITUDE], 0.3, 1e-3)
