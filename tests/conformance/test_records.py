"""What is kept beside the verdict: the capsule, the setting, and the sample at fault."""

import numpy as np
import pytest

from tests.conformance import programs
from tests.conformance.checks import place
from tests.conformance.differences import FRAMEWORK, lacks
from tests.conformance.programs import LEARNING_RATE, ROW, ROWS, STEP, Data, Memory, Program

HEALTHY = Data.healthy()
ZERO_ROW = HEALTHY.plant("x", (STEP, ROW), 0)
ROW_OF_HALF = ROW - ROWS // 2


def test_a_capsule_holds_the_batch_and_the_weights_from_before_the_step(driver, logdir):
    trainer = driver(program := Program(programs.take_log, memory=Memory(programs.average)))
    run = trainer.train(logdir, ZERO_ROW, capsule=True)
    folders = {}
    with np.load(logdir / run.origin.capsule) as capsule:
        for key, array in capsule.items():
            folder, _, name = key.partition("/")
            folders.setdefault(folder, {})[name] = array
    assert folders.keys() <= {"batch", "weights", "seeds", "slots", "metrics", "call", "manifest"}
    np.testing.assert_equal(folders["batch"], {"x": ZERO_ROW.x[STEP], trainer.tensor("y"): ZERO_ROW.y[STEP]})

    saved, expected = folders["weights"], driver(program).train_unwatched(ZERO_ROW[:STEP]).weights()
    if lacks(driver.name, "state in variables"):  # The whole argument can be rebuilt from `weights/`.
        assert len(folders["slots"]) == len(trainer.slots())
        assert saved.keys() == expected.keys() | folders["slots"].keys()
    elif lacks(driver.name, "weights in a list"):
        assert saved.keys() == expected.keys()
    else:
        assert list(saved) == list(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(saved[name], value, rtol=1e-4)


@pytest.mark.parametrize("optimizer", ["SGD", "Adam", "RMSprop"])
def test_the_setting_is_spelt_alike(driver, logdir, optimizer):
    run = driver(Program(optimizer=optimizer)).train(logdir, HEALTHY[:2], hparams={"depth": 2}, initial_step=100)
    expected = {
        "framework": FRAMEWORK,
        "device_kind": "CPU",
        "replicas": 1,
        "batch_size": ROWS,
        "dtype_policy": "float32",
        "optimizer": optimizer,
        "learning_rate": LEARNING_RATE,
    }
    assert {key: run.setting.get(key) for key in expected} == expected
    assert run.hparams == {"depth": 2}
    assert (run.attempts[0].first_step, run.attempts[0].last_step) == (100, 101)


def sample(origin):
    return origin.rows, origin.batch_rows, origin.micro_batch, origin.member, origin.turn


def test_a_batch_that_is_not_divided_has_one_kind_of_row(driver, logdir):
    origin = driver(Program(programs.take_log)).train(logdir, ZERO_ROW).origin
    assert sample(origin) == ([ROW], [ROW], None, None, None)
    assert origin.examples == (None if lacks(driver.name, "shuffling") else [STEP * ROWS + ROW])


@pytest.mark.needs("shuffling")
def test_a_shuffled_example_is_named_rightly_or_not_at_all(driver, logdir):
    origin = driver(Program(programs.take_log)).train(logdir, ZERO_ROW, shuffle=True).origin
    assert len(origin.batch_rows) == 1
    assert origin.examples in ([STEP * ROWS + ROW], None)


@pytest.mark.needs("replicas")
def test_a_replicas_row_is_also_given_in_the_whole_batch(driver, logdir):
    trainer = driver(Program(programs.take_log, halves="replicas"))
    run = trainer.train(logdir, ZERO_ROW)
    assert (*place(run), run.origin.device) == (STEP, trainer.tensor("middle"), "forward", "CPU:1")
    assert sample(run.origin) == ([ROW_OF_HALF], [ROW], None, None, None)
    assert (run.setting["replicas"], run.setting["batch_size"]) == (2, ROWS)


@pytest.mark.needs("micro-batches")
def test_a_micro_batch_is_named(driver, logdir):
    trainer = driver(Program(programs.take_log, halves="micro-batches"))
    run = trainer.train(logdir, ZERO_ROW)
    assert place(run) == (STEP, trainer.tensor("middle"), "forward")
    assert sample(run.origin) == ([ROW_OF_HALF], [ROW], 2, None, None)


@pytest.mark.needs("vmap and scan")
@pytest.mark.parametrize(("halves", "member", "turn"), [("members", 1, None), ("turns", None, 1)])
def test_a_member_or_a_turn_is_not_taken_for_a_row(driver, logdir, halves, member, turn):
    trainer = driver(Program(programs.take_log, halves=halves))
    run = trainer.train(logdir, ZERO_ROW)
    assert place(run) == (STEP, trainer.tensor("middle"), "forward")
    assert (run.origin.rows, run.origin.member, run.origin.turn) == ([ROW_OF_HALF], member, turn)
