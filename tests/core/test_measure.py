"""Counts, magnitudes and masks, held against plain NumPy."""

import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from tb_nanplugin._records import kinds
from tb_nanplugin._records.masks import MASK_CELLS, mask_cells
from tb_nanplugin._records.measure import as_numeric, measure
from tb_nanplugin._records.model import Counts
from tests.core.helpers import INF, NAN

FLOATS = [np.float16, np.float32, np.float64, np.longdouble, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ">f4"]


def look(data):
    return measure(as_numeric(data, "test")[0])


def random_array(rng):
    shape = tuple(rng.integers(1, rng.choice([4, 12, 60]), rng.integers(0, 4)))
    array = np.array(rng.normal(size=shape) * 10.0 ** rng.integers(-2, 3))
    for value in (NAN, INF, -INF):
        array[rng.random(shape) < rng.choice([0, 0, 0.001, 0.2, 1.0], p=[0.3, 0.2, 0.2, 0.25, 0.05])] = value
    array = array.astype(FLOATS[rng.integers(len(FLOATS))])
    return [array, array.T, array[::-1] if shape else array][rng.integers(3)]


@pytest.mark.parametrize("seed", range(8))
def test_random_arrays_agree_with_numpy(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr("tb_nanplugin._records.slabs.SLAB_ELEMENTS", 1000)
    rng = np.random.default_rng(seed)
    for array in (random_array(rng) for _ in range(60)):
        seen, plain = look(array), array.astype(np.float64)
        bits = kinds.NAN * np.isnan(plain) + kinds.POSINF * np.isposinf(plain) + kinds.NEGINF * np.isneginf(plain)
        assert seen.counts == Counts(np.isnan(plain).sum(), np.isposinf(plain).sum(), np.isneginf(plain).sum())
        assert seen.shape == array.shape
        finite = plain[np.isfinite(plain)]
        assert seen.magnitude == (pytest.approx(math.sqrt(np.mean(finite**2)), rel=1e-3) if finite.size else None)
        if not bits.any():
            assert (seen.first_index, seen.mask) == (None, None)
            continue
        assert seen.first_index == tuple(np.argwhere(bits)[0])
        cells = np.zeros(seen.mask.shape, np.uint8)
        if plain.ndim:
            np.bitwise_or.at(cells, tuple((np.argwhere(bits) // seen.mask.pool).T), bits[bits > 0].astype(np.uint8))
        np.testing.assert_array_equal(mask_cells(seen.mask), cells if plain.ndim else bits)
        assert (cells.shape == array.shape) == (array.size <= MASK_CELLS)


@pytest.mark.parametrize("shape", [(1_000_003,), (2000, 501), (3, 5, 7, 11, 13, 17), (2,) * 18, (1, 100_000, 1)])
def test_a_single_bad_element_shows_in_a_pooled_mask(shape):
    array = np.ones(shape, np.float32)
    index = tuple(np.random.default_rng(0).integers(shape))
    array[index] = -INF
    seen = measure(array)
    cells = mask_cells(seen.mask)
    assert (seen.first_index, cells.size <= MASK_CELLS) == (index, True)
    assert np.argwhere(cells).tolist() == [[i // size for i, size in zip(index, seen.mask.pool, strict=True)]]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_the_largest_and_smallest_values_are_finite_with_their_own_magnitude(dtype):
    for size in (float(ml_dtypes.finfo(dtype).max), float(ml_dtypes.finfo(dtype).tiny)):
        seen = look(np.array([size, -size] * 50, dtype))
        assert (seen.counts, seen.magnitude) == (Counts(), pytest.approx(size, rel=1e-3, abs=0))


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_a_complex_element_counts_once(dtype):
    seen = look(np.array([3 + 4j, complex(1, NAN), complex(NAN, INF), complex(0, -INF), complex(INF, -INF)], dtype))
    assert (seen.counts, seen.first_index, seen.magnitude) == (Counts(2, 1, 1), (1,), pytest.approx(5))


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint8, np.int64, np.uint64])
def test_integers_are_finite(dtype):
    largest = 1 if dtype is np.bool_ else np.iinfo(dtype).max
    seen = look(np.full(9, largest, dtype))
    assert (seen.counts, seen.magnitude) == (Counts(), pytest.approx(largest, rel=1e-6))


@pytest.mark.parametrize("shape", [(0,), (3, 0, 2)])
def test_an_empty_array_is_finite(shape):
    assert (look(np.zeros(shape)).counts, look(np.zeros(shape)).shape) == (Counts(), shape)


def test_masked_out_elements_do_not_count():
    assert look(np.ma.masked_invalid([1.0, NAN])).counts == Counts()


def test_the_dtype_is_the_users_own():
    assert as_numeric(np.zeros(2, ml_dtypes.bfloat16), "test")[1] == "bfloat16"


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_counting_a_large_array_copies_none_of_it(dtype):
    array = np.ones((40, 400_000), dtype).T
    array[7, 3] = NAN
    tracemalloc.start()
    seen, (_, peak) = measure(array), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (seen.counts, seen.first_index, peak < array.nbytes / 5) == (Counts(1), (7, 3), True)
