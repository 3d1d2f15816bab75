"""A replay that blocks in Python gives up, and leaves the program's signals and timers alone."""

import queue
import signal
import threading

import pytest

from tests.core.helpers import Training, spreading


@pytest.fixture(autouse=True)
def short_limit(monkeypatch):
    monkeypatch.setattr("tb_nanplugin._watch.replay.lineage.REPLAY_SECONDS", 0.05)


def test_a_replay_that_waits_for_ever(tmp_path):
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    signal.setitimer(signal.ITIMER_REAL, 1000)
    try:
        run = Training(tmp_path).train(1, spreading("head"), replay=lambda spell: queue.Queue().get()).finish()
    finally:
        left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
    assert (run.origin.replay, "past its limit" in run.origin.replay_reason) == ("unavailable", True)
    assert (left > 500, {number: signal.getsignal(number) for number in handlers}) == (True, handlers)


def test_a_replay_that_spins_on_another_thread(tmp_path):
    def spin(spell):
        while True:
            pass

    training = Training(tmp_path)
    thread = threading.Thread(target=lambda: training.train(1, spreading("head"), replay=spin), daemon=True)
    thread.start()
    thread.join(60)
    assert "past its limit" in training.finish().origin.replay_reason
