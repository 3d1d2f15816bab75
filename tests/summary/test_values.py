"""Counts, first indices, masks and histograms, held against NumPy and the stock op."""

import itertools
import tempfile

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tb_nanplugin import summary
from tb_nanplugin._records import model
from tb_nanplugin._records.kinds import NAN as NAN_BIT
from tb_nanplugin._records.kinds import NEGINF, POSINF
from tb_nanplugin._records.masks import mask_cells
from tests.summary.logdirs import INF, NAN, histograms, only_run, planted, records, spells

FLOATS = [tf.float16, tf.bfloat16, tf.float32, tf.float64]
seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)
with_holes = arrays.arrays(
    st.sampled_from([np.float16, np.float32, np.float64]),
    arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5),
    elements=st.sampled_from([0, 1.5, -7, 60000, NAN, INF, -INF]),
)


def assert_like_numpy(measurement, dense):
    kinds = np.isnan(dense) * NAN_BIT | np.isposinf(dense) * POSINF | np.isneginf(dense) * NEGINF
    assert measurement.counts == model.Counts(*(np.sum(kinds == kind) for kind in (NAN_BIT, POSINF, NEGINF)))
    assert measurement.shape == dense.shape
    assert measurement.first_index == tuple(np.argwhere(kinds)[0])
    expected = np.zeros(measurement.mask.shape, np.uint8)
    for index in np.argwhere(kinds):
        expected[tuple(index // np.array(measurement.mask.pool, int))] |= kinds[tuple(index)]
    np.testing.assert_array_equal(mask_cells(measurement.mask), expected)


def check_logging(tensor, dense, traced):
    with tempfile.TemporaryDirectory() as logdir, tf.summary.create_file_writer(logdir).as_default():

        def log():
            return summary.nonfinite("x", tensor, 0)

        assert tf.function(log, autograph=False)() if traced else log()
        if np.isfinite(dense).all():
            assert only_run(logdir).status == "finite"
        else:
            assert_like_numpy(spells(logdir)["x"].measurement, dense)


@seeded
@given(with_holes, st.booleans())
def test_dense_tensors(dense, traced):
    check_logging(tf.constant(dense), dense, traced)


@seeded
@given(with_holes.filter(np.ndim), st.booleans(), st.randoms(use_true_random=False))
def test_sparse_tensors_with_indices_in_any_order(dense, traced, random):
    indices = np.argwhere(dense != 0)
    indices = indices[random.sample(range(len(indices)), len(indices))]
    check_logging(tf.SparseTensor(indices, dense[tuple(indices.T)], dense.shape), dense, traced)


@seeded
@given(with_holes.filter(np.ndim), st.booleans(), st.booleans(), st.randoms(use_true_random=False))
def test_indexed_slices(values, traced, has_shape, random):
    rows = np.array(random.sample(range(9), len(values)), np.int64)
    dense = np.zeros((9 if has_shape else rows.max(initial=0) + 1, *values.shape[1:]), values.dtype)
    dense[rows] = values
    shape = tf.constant(dense.shape) if has_shape else None
    check_logging(tf.IndexedSlices(tf.constant(values), tf.constant(rows), shape), dense, traced)


@seeded
@given(st.lists(st.lists(st.lists(st.sampled_from([1.0, NAN, INF, -INF]), max_size=3), max_size=3)), st.booleans())
def test_ragged_tensors(lists, traced):
    ragged = tf.ragged.constant(lists, tf.float32, ragged_rank=2)
    check_logging(ragged, ragged.to_tensor().numpy(), traced)


@pytest.mark.parametrize("seed", range(3))
def test_a_pooled_mask_shows_each_bad_element(seed):
    random = np.random.default_rng(seed)
    dense = np.zeros(random.integers(30, 90, 3), np.float32)
    dense.flat[random.integers(dense.size, size=3)] = [NAN, INF, -INF]
    check_logging(tf.constant(dense), dense, traced=True)
    check_logging(tf.sparse.from_dense(dense), dense, traced=True)


def test_a_vast_sparse_tensor_is_never_made_dense(run, writer, tmp_path):
    sparse = tf.SparseTensor([[5, 10**9 - 1], [2, 7]], [1, NAN], [10**9, 10**9])
    run(lambda x: summary.histogram("x", x, 0))(sparse)
    origin = only_run(tmp_path).origin
    assert (origin.shape, origin.first_index) == ([10**9, 10**9], [2, 7])


def test_the_gradient_of_an_embedding_names_its_row(run, writer, tmp_path):
    table = tf.Variable(planted((50, 4), (31, 2), 0))

    @run
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sqrt(tf.gather(table, ids)))
        summary.histogram("gradient", tape.gradient(loss, table), 0)

    step(tf.constant([[3, 31], [8, 9]]))
    origin = only_run(tmp_path).origin
    assert (origin.shape, origin.first_index, origin.kind) == ([50, 4], [31, 2], "+inf")


def test_one_trace_serves_any_shape(writer, tmp_path):
    signature = [tf.TensorSpec(None), tf.TensorSpec(None, tf.int64)]
    step = tf.function(lambda x, number: summary.histogram("x", x, number), input_signature=signature)
    for number, shape in enumerate([(), (0, 3), (2,) * 9]):
        step(tf.ones(shape), number)
    assert only_run(tmp_path).status == "finite"
    dense = planted((2,) * 9, (1,) * 9)
    step(dense, 3)
    assert_like_numpy(spells(tmp_path)["x"].measurement, dense)


def test_every_float_dtype_keeps_its_name_and_its_counts(run, writer, tmp_path):
    dtypes = [*FLOATS, tf.complex64, tf.complex128]
    tensors = {dtype.name: tf.cast([1, NAN, INF, INF, -INF, 3], dtype) for dtype in dtypes}
    run(lambda: [summary.histogram(name, tensor, 0) for name, tensor in tensors.items()])()
    found = {spell.tensor.dtype: spell.measurement.counts for spell in spells(tmp_path).values()}
    assert found == dict.fromkeys(tensors, model.Counts(1, 2, 1))
    for rows in histograms(tmp_path).values():
        assert (rows[0, 0], rows[-1, 1], rows[:, 2].sum()) == (1, 3, 2)


def test_a_bad_imaginary_part_counts(writer, tmp_path):
    summary.histogram("x", tf.complex([1.0, 2.0], [0.0, -INF]), 0)
    assert (only_run(tmp_path).origin.kind, only_run(tmp_path).origin.first_index) == ("-inf", [1])
    assert histograms(tmp_path)["x"][:, 2].sum() == 1


def test_extreme_finite_values_are_not_accused(run, writer, tmp_path):
    dtypes = [*FLOATS, tf.int8, tf.uint8, tf.int32, tf.int64, tf.uint64]
    tensors = {dtype.name: np.array([dtype.max, dtype.min] * 50, dtype.as_numpy_dtype) for dtype in dtypes}
    others = {"bool": [True, False], "python": [1e300], "tiny": np.array([0, 5e-324]), "empty": tf.zeros((0, 2))}
    run(lambda: [summary.histogram(name, data, 0) for name, data in (tensors | others).items()])()
    assert only_run(tmp_path).status == "finite"
    magnitudes = [reading.magnitude for reading in records(tmp_path, model.Reading)]
    assert magnitudes[:4] == pytest.approx([float(dtype.max) for dtype in FLOATS], rel=1e-3)
    written = histograms(tmp_path)
    assert all(np.isfinite(rows).all() for rows in written.values())
    totals = {name: rows[:, 2].sum() for name, rows in written.items()}
    assert totals == dict.fromkeys(tensors, 100) | {"bool": 2, "python": 1, "tiny": 2, "empty": 0}


def test_arrays_and_lists_of_tensors_convert(writer, tmp_path):
    summary.nonfinite("bfloat16", tf.constant([NAN], tf.bfloat16).numpy(), 0)
    summary.nonfinite("float32", [tf.constant(1.0), tf.Variable(NAN)], 0)
    summary.nonfinite("float16", np.float16(INF), 0)
    summary.nonfinite("float64", np.array([NAN], ">f8"), 0)
    summary.nonfinite("masked", np.ma.masked_invalid([1, NAN]), 0)
    found = {name: spell.tensor.dtype for name, spell in spells(tmp_path).items()}
    assert found == {name: name for name in ("bfloat16", "float32", "float16", "float64")}


@pytest.mark.parametrize("buckets", [None, 0, 1, 7, tf.constant(5)], ids=str)
def test_the_histogram_is_the_stock_one_of_the_finite_values(buckets, run, writer, tmp_path):
    random = np.random.default_rng(0)
    samples = [random.normal(size=999), random.integers(0, 31, 500), np.full(4, 2.5), np.zeros(0)]
    ours = run(lambda x: summary.histogram("ours", x, 0, buckets))
    if hasattr(ours, "get_concrete_function"):
        ours = ours.get_concrete_function(tf.TensorSpec([None]))
    for finite, holes in itertools.product(samples, [[], [NAN, INF, -INF]]):
        ours(tf.constant(np.concatenate([holes, finite]), tf.float32))
        tf.summary.histogram("stock", tf.constant(finite.astype(np.float32)), 0, buckets)
        written = histograms(tmp_path)
        np.testing.assert_allclose(written["ours"], written["stock"], atol=1e-12)
