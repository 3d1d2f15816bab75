"""However the process ends, forks or is interrupted, what was announced is in the report."""

import inspect
import random
import re
import sys
import threading

import tb_nanplugin
from tests.core.helpers import NAN, Training, event_files, only_run, run_python, spreading, warnings, where

KILLER = """
    import logging, os, random, signal, sys, time
    import numpy as np
    import tb_nanplugin

    def train(logdir, announcements, rng):
        logging.basicConfig(stream=open(announcements, "w"), format=f"{os.path.basename(logdir)} %(message)s")
        watcher = tb_nanplugin.watch(logdir)
        for step in range(10**9):
            values = np.ones(2000)
            if rng.random() < 0.3:
                values[rng.randrange(2000)] = np.nan
            watcher.record(f"tensor{step // 8}", values, step=2 * step)
            watcher.record(f"tensor{step // 8}", np.ones(2000), step=2 * step + 1)

    tb_nanplugin.watch  # Imported once, for all the children.
    for seed in range(200):
        rng, (heard, told) = random.Random(seed), os.pipe()
        if (child := os.fork()) == 0:
            try:
                train(os.path.join(sys.argv[1], str(seed)), told, rng)
            finally:
                os._exit(1)
        os.close(told)
        with open(heard) as announcements:
            for _ in range(rng.choice([0, 1, 1, 5, 20])):
                print(announcements.readline(), end="", flush=True)
            time.sleep(rng.random() * 0.01)
            os.kill(child, signal.SIGKILL)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
            print(announcements.read(), flush=True)
"""


def test_sigkill_at_200_random_moments_loses_nothing_that_was_announced(tmp_path):
    result = run_python(KILLER, tmp_path)
    assert result.returncode == 0, result.stderr
    announced = set(re.findall(r"^(\d+) tb_nanplugin: first NaN at step (\d+) in (\w+)", result.stdout, re.MULTILINE))
    runs = tb_nanplugin.report(tmp_path).runs
    reported = {(run.run, str(i.origin.step), i.origin.tensor) for run in runs for i in run.incidents}
    assert len({run for run, _, _ in announced}) >= 140
    assert announced <= reported
    assert all(re.search("cut short|holds no record", fault) for run in runs for fault in run.damage)


def test_a_restart_after_sigkill_takes_the_same_directory_though_a_forked_worker_lives_on(tmp_path):
    result = run_python(
        """
        import os, signal, sys
        import tb_nanplugin

        (started, start), (released, release) = os.pipe(), os.pipe()
        if (trainer := os.fork()) == 0:
            tb_nanplugin.watch(sys.argv[1]).record("u", float("nan"), step=3)
            if os.fork() == 0:
                os.close(release)
                os.write(start, b".")
                os.read(released, 1)
                os._exit(0)
            os.read(started, 1)
            os.kill(os.getpid(), signal.SIGKILL)
        os.waitpid(trainer, 0)
        with tb_nanplugin.watch(sys.argv[1]) as watcher:
            watcher.record("u", 1.0, step=3)
        """,
        tmp_path,
    )
    assert result.returncode == 0, result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["nan"]
    assert [(a.status, a.ended) for a in only_run(tmp_path).attempts] == [("failed", None), ("finite", "closed")]


def test_exit_without_close_and_an_exception_lose_no_step(tmp_path):
    source = """
        import sys
        import tb_nanplugin

        forgotten = tb_nanplugin.watch(sys.argv[1] + "/forgotten")
        with tb_nanplugin.watch(sys.argv[1] + "/raised") as watcher:
            for step in range(50):
                watcher.record("u", 1.0)
                forgotten.record("u", 1.0)
            raise KeyError("the user's own")
    """
    assert run_python(source, tmp_path).stderr.endswith('KeyError: "the user\'s own"\n')
    attempts = [run.attempts[0] for run in tb_nanplugin.report(tmp_path).runs]
    assert [(attempt.last_step, attempt.ended) for attempt in attempts] == [(49, "interrupted")] * 2


def test_forked_workers_leave_the_parents_file_alone_and_may_record_themselves(tmp_path):
    result = run_python(
        """
        import os, sys, threading
        import tb_nanplugin

        def fork(work):
            if (child := os.fork()) == 0:
                work()
                sys.exit()  # Unwinds through the parent's `with` block, and runs its exit handlers.
            assert os.waitpid(child, 0)[1] == 0

        with tb_nanplugin.watch(sys.argv[1]) as watcher:
            done = threading.Event()

            def keep_recording():  # So that some forks copy a lock that is held.
                while not done.is_set():
                    watcher.record("busy", 1.0, step=0)

            watcher.record("u", 1.0, step=0)
            threading.Thread(target=keep_recording, daemon=True).start()
            for epoch in range(6):
                fork(lambda: None)
                fork(lambda: watcher.record("batch", float("nan") if epoch == 2 else 1.0, step=epoch))
                watcher.record("u", 1.0, step=epoch)
            done.set()
            print("ready")
        """,
        tmp_path,
    )
    assert result.stdout == "ready\n", result.stderr
    run = only_run(tmp_path)
    assert (where(run), run.damage, len(run.attempts)) == ((2, "batch", "CPU:0"), [], 1)
    assert (len(event_files(tmp_path / "nan")), len(run.attempts[0].writers)) == (1, 7)


def test_threads_share_a_watcher(tmp_path, caplog):
    def work(number):
        for step in range(300):
            watcher.record(f"t{number}", NAN if number == 5 and step >= 123 else 1.0, step=step, device=f"d{number}")

    with tb_nanplugin.watch(tmp_path) as watcher:
        threads = [threading.Thread(target=work, args=(number,)) for number in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    run = only_run(tmp_path)
    assert (where(run), run.damage, run.attempts[0].tensors, len(warnings(caplog))) == ((123, "t5", "d5"), [], 8, 1)


def interrupt_at_call(number, action):
    """Raises KeyboardInterrupt on entering a function of the package, which is where Python looks for signals."""
    calls = 0

    def trace(frame, event, argument):
        nonlocal calls
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # One that is being finalised swallows it.
        calls += frame.f_globals.get("__name__", "").startswith("tb_nanplugin") and not is_generator
        if calls == number:
            raise KeyboardInterrupt

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(previous)
    return calls


def test_ctrl_c_anywhere_in_a_bad_step_leaves_a_whole_and_truthful_log(tmp_path, caplog):
    def outcome(number):
        training = Training(tmp_path / str(number)).train(3)
        caplog.clear()
        calls = interrupt_at_call(number, lambda: training.train(1, spreading("head")))
        training.session.close(interrupted=True)
        run, said = only_run(tmp_path / str(number)), warnings(caplog)
        assert (run.damage, run.attempts[0].ended) == ([], "interrupted")
        assert all("first NaN" in message for message in said)
        assert where(run) == (3, "head", "CPU:0") if said or run.origin else run.status == "finite"
        return calls, run.status

    calls, _ = outcome(-1)
    assert {outcome(number)[1] for number in random.Random(0).sample(range(1, calls), 100)} == {"finite", "failed"}


def test_a_replay_claims_no_address_space_that_a_capped_job_would_miss(tmp_path):
    source = """
        import sys
        import psutil
        from tb_nanplugin._watch.protocol import Rerun
        from tests.core.helpers import Training, passing

        training = Training(sys.argv[1]).train(2)
        before = psutil.Process().memory_info().vms
        training.train(1, passing("loss"), replay=lambda spell: Rerun())
        print(psutil.Process().memory_info().vms - before)
    """
    assert int(run_python(source, tmp_path).stdout) < 8 << 20
