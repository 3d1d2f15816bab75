"""The manual's examples for JAX."""

import jax
import jax.numpy as jnp
import pytest

import tb_nanplugin
from tests.manual import examples, run
from tests.on_jax.test_flax import first_state, sentences, train_step

_, _, README_LOOP, _ = examples("README.md")
LOOP, PROBE, CAPSULE = examples("jax.md")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ending_in_an_empty_sentence():
    given = sentences(3)
    given[2]["tokens"][1] = 0
    return given


def only_run():
    (found,) = tb_nanplugin.report("logs").runs
    return found


@pytest.mark.parametrize("example", [README_LOOP, LOOP], ids=["README", "jax.md"])
def test_loop(example):
    given = {"train_step": train_step, "state": first_state(), "batches": ending_in_an_empty_sentence()}
    run(example, **given, tb_nanplugin=tb_nanplugin)
    assert ((origin := only_run().origin).step, origin.tensor) == (2, "Classifier/attention")


def test_probe():
    @jax.jit
    def step(scores):
        return jax.nn.softmax(run(PROBE, scores=scores, tb_nanplugin=tb_nanplugin)["scores"]).sum()

    with tb_nanplugin.watch("logs") as watcher:
        watcher.wrap(jax.jit(lambda x: step(jnp.log(x))))(jnp.arange(3.0))
    assert only_run().status == "benign"


def test_a_capsule_reproduces_the_failure():
    given, state = ending_in_an_empty_sentence(), first_state()
    with tb_nanplugin.watch("logs/run", capsule=True) as watcher:
        step = watcher.wrap(train_step)
        for batch in given:
            state, _ = step(state, batch)
    names = run(CAPSULE, state=first_state(), train_step=train_step, tb_nanplugin=tb_nanplugin)
    assert (names["state"].step, names["explanation"].origin.source) == (2, only_run().origin.source)
