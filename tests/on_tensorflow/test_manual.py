"""The manual's examples for Keras and TensorFlow."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tb_nanplugin
from tests.manual import examples, run
from tests.on_tensorflow import test_session
from tests.on_tensorflow.support import assert_identical, full_model, price_model, prices, run_in, watched_fit
from tests.on_tensorflow.test_loops import batches, step_of

README_FIT, _, _, _ = examples("README.md")
FIT, LOOP, SESSION, CAPSULE = examples("keras.md")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("example", [README_FIT, FIT], ids=["README", "keras.md"])
def test_fit(example):
    x, y = prices(zero_at=[4])
    run(example, model=price_model(), x=x, y=y)
    assert run_in("logs").origin.op == "Log"


def test_loop():
    model = price_model()
    given = {"model": model, "optimizer": model.optimizer, "train_step": tf.function(step_of(model))}
    run(LOOP, **given, dataset=batches(zero_at=[4]), tb_nanplugin=tb_nanplugin)
    assert ((origin := run_in("logs").origin).step, origin.op) == (4, "Log")


def test_session_loop():
    model = test_session.build(test_session.take_log)
    with tf.compat.v1.Session(graph=model.graph) as session:
        session.run(model.start)
        given = {"session": session, "train_op": model.train, "x": model.x, "batches": test_session.batches()}
        run(SESSION, **given, tb_nanplugin=tb_nanplugin)
    assert run_in("logs").origin.op == "Log"


def test_a_capsule_reproduces_the_failure():
    x, y = prices(steps=6, zero_at=[5])
    watched_fit("logs/run1", failed := full_model(), x, y, capsule=True)
    keras.utils.set_random_seed(1)
    again = full_model(run_eagerly=True)
    assert np.isnan(run(CAPSULE, model=again, tb_nanplugin=tb_nanplugin)["logs"]["loss"])
    assert_identical(*([model.get_layer("drop").seed_generator.state.numpy()] for model in (again, failed)))
