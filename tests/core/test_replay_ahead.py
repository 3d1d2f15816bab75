"""A replay that runs before the update, while the weights are still those of the step."""

import os
import signal

import tb_nanplugin
from tb_nanplugin._records.model import Replay
from tb_nanplugin._watch.replay.policy import MAX_REPLAYS
from tests.core.helpers import DEAD, GRADIENTS, INF, NAN, Training, only_run, passing, run_python, spreading, where


def finding(op):
    return lambda spell: Replay("reproduced", op=op)


def test_it_serves_the_spell_that_the_step_then_opens(tmp_path):
    training = Training(tmp_path).train(3)
    assert training.foresee(spreading("head"), finding("ahead"))
    training.train(1, spreading("head"), replay=finding("after"))
    assert not training.foresee(DEAD, finding("dead"))
    run = training.finish()
    assert (len(run.incidents), run.origin.op, run.origin.counts.nan) == (1, "ahead", 1)


def test_none_is_wanted_for_a_value_that_harms_nothing(tmp_path):
    training = Training(tmp_path).train(3)
    assert not training.foresee({"dense": NAN}, finding("ahead"))
    assert training.train(1, {"dense": NAN}).finish().status == "benign"


def test_one_whose_update_did_no_harm_is_forgotten_and_uses_up_nothing(tmp_path):
    training = Training(tmp_path).train(3)
    for _ in range(MAX_REPLAYS + 1):
        training.foresee(dict.fromkeys(GRADIENTS, INF), finding("clipped"))
        training.train(1, dict.fromkeys(GRADIENTS, INF)).train(1)
    assert only_run(tmp_path).incidents == []
    assert training.foresee(spreading("head"), finding("ahead"))
    assert training.train(1, spreading("head"), replay=finding("after")).finish().origin.op == "ahead"


def test_its_spell_ends_like_any_other_if_the_rest_of_its_step_is_missed(tmp_path):
    training = Training(tmp_path).train(3)
    training.foresee(passing("head"), finding("ahead"))
    with training.session.reading("a step could not be read", training.session.steps.take("train")):
        raise MemoryError
    run = training.train(2).finish()
    assert (run.status, where(run)) == ("recovered", (3, "head", "CPU:0"))


def test_the_verdict_is_on_disk_before_it_runs(tmp_path):
    source = """
        import os, signal, sys
        from tests.core.helpers import Training, spreading
        Training(sys.argv[1]).train(4).foresee(spreading("head"), lambda _: os.kill(os.getpid(), signal.SIGKILL))
    """
    assert run_python(source, tmp_path, cwd=os.path.dirname(tb_nanplugin.__path__[0])).returncode == -signal.SIGKILL
    assert where(only_run(tmp_path)) == (4, "head", "CPU:0")
