"""From a verdict to a proven fix: `explain`, and capsules that load."""

import importlib
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tb_nanplugin
from tests.conformance import programs
from tests.conformance.checks import assert_same_variables, causes, says
from tests.conformance.differences import FRAMEWORK, lacks, op_name
from tests.conformance.programs import NAN, ROW, STEP, Data, Memory, Program

CAPSULES = Path(__file__).parents[1] / "fixtures" / "format1-capsules"
HEALTHY = Data.healthy()
ZERO_ROW = HEALTHY.plant("x", (STEP, ROW), 0)


def test_a_bad_result_is_followed_to_its_op(driver):
    trainer = driver(Program(programs.take_log))
    found = trainer.explain(ZERO_ROW[STEP])
    origin = found.origin
    assert (found.status, origin.tensor, origin.phase) == ("failed", trainer.tensor("middle"), "forward")
    assert (origin.op, origin.kind, origin.rows) == (op_name("log"), "-inf", [ROW])
    assert (origin.source.code, causes(found)) == ("return ops.log(h)", ["log_or_division_at_zero"])
    assert str(found).startswith(found.verdict) and "step" not in found.verdict and "<svg" in found._repr_html_()
    assert trainer.explain(HEALTHY[STEP]).status == "finite"
    assert trainer.explain(HEALTHY.plant("x", (STEP, ROW, 1), NAN)[STEP]).origin.phase == "input"
    assert trainer.hooks() == []


def test_a_scalar_is_followed_into_its_gradients(driver):
    trainer = driver(Program(programs.take_root))
    batch = ZERO_ROW.plant("y", (STEP, ROW), -1)[STEP]
    assert trainer.explain(batch).status == "finite"
    found = trainer.explain(batch, with_loss=True)
    assert (found.origin.phase, found.origin.op) == ("backward", op_name("derivative of sqrt"))
    assert causes(found) == ["infinite_derivative"] and says(found, "its gradients are not")


def test_harmless_values_are_passed_over(driver):
    assert driver(Program(programs.guarded_log)).explain(ZERO_ROW[STEP]).status == "benign"
    assert driver(Program(programs.mask_large, has_head=False)).explain(HEALTHY[STEP]).status == "benign"


def test_a_result_that_hides_its_values_is_no_all_clear(driver):
    ops = importlib.import_module(f"tests.conformance.drivers.on_{FRAMEWORK}").OPS
    x = ZERO_ROW.x[STEP]
    in_object = tb_nanplugin.explain(lambda x: SimpleNamespace(loc=ops.sqrt(x - 1e-3)), x)
    assert (in_object.status, in_object.origin.rows) == ("failed", [ROW])
    assert tb_nanplugin.explain(lambda x: ops.sqrt(x - 1e-3) > 0, x).status == "unknown"
    assert tb_nanplugin.explain(lambda x: ops.sqrt(x) > 0, x).status == "finite"


def test_explain_changes_no_state(driver):
    program = Program(programs.add_memory, memory=Memory(programs.average), has_batch_norm=True)
    trainer = driver(program)
    assert trainer.explain(HEALTHY[0], with_loss=True).status == "finite"
    assert_same_variables(trainer, driver(program))


def test_debug_stops_at_the_op_or_says_that_it_cannot(driver, monkeypatch, capsys):
    stops = []

    def debugger():
        frame = sys._getframe(1)
        stops.append((frame.f_code.co_name, frame.f_lineno, tuple(frame.f_locals["h"].shape)))

    monkeypatch.setattr("sys.breakpointhook", debugger)
    found = driver(Program(programs.take_root)).explain(ZERO_ROW.plant("y", (STEP, ROW), -1)[STEP], with_loss=True)
    found.debug()
    if lacks(driver.name, "live frames"):
        assert not stops and "no Python frame" in capsys.readouterr().out
    else:
        assert stops == [("take_root", found.origin.source.line, ZERO_ROW[STEP].x.shape)]


def test_fail_load_explain_mend_and_explain_again(driver, logdir):
    program = Program(programs.take_log, optimizer="Adam")
    run = driver(program).train(logdir, ZERO_ROW, capsule=True)
    capsule = tb_nanplugin.load_capsule(logdir)
    assert (capsule.path, capsule.step, capsule.lacks) == (str(logdir / run.origin.capsule), STEP, None)

    again = driver(program)
    found = again.explain_again(capsule)
    assert (found.origin.op, found.origin.source, found.origin.rows) == (run.origin.op, run.origin.source, [ROW])
    assert_same_variables(again, driver(program).train_unwatched(ZERO_ROW[:STEP]))
    assert driver(Program(programs.take_safe_log, optimizer="Adam")).explain_again(capsule).status == "finite"

    other = driver(Program(programs.take_log, optimizer="Adam", has_batch_norm=True))
    before = other.weights()
    with pytest.raises(ValueError, match=r"does not fit: .*norm"):
        other.explain_again(capsule)
    np.testing.assert_equal(other.weights(), before)


def test_a_capsule_of_the_first_release_loads(driver):
    """Each was saved by that release's driver of the same name, on this program and `ZERO_ROW`. It kept few slots."""
    capsule = tb_nanplugin.load_capsule(CAPSULES / f"{driver.name}.npz")
    trainer = driver(program := Program(programs.take_log))
    trainer.restore(capsule)
    np.testing.assert_array_equal(capsule.args[-1], ZERO_ROW.x[STEP])
    assert list(capsule.targets) == [trainer.tensor("y")]
    for name, value in driver(program).train_unwatched(ZERO_ROW[:STEP]).weights().items():
        np.testing.assert_allclose(trainer.weights()[name], value, rtol=1e-4)
