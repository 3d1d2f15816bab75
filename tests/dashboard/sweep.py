"""One logdir with a run of each kind that the page has to show."""

import time

import numpy as np
from tensorboard.compat.proto import event_pb2, summary_pb2

import tb_nanplugin
from tb_nanplugin._records.framing import frame
from tb_nanplugin._records.model import Source
from tests.dashboard.simulated import SimulatedRun, simulate

GPUS = ("GPU:0", "GPU:1", "GPU:2", "GPU:3")
MARKUP = "<img src=x onerror=document.title='hacked'>```&amp; é#%"
MARKUP_RUN = f"odd {MARKUP}"
MARKUP_TENSOR = f"</script>{MARKUP}"


def append_events(path, *events):
    path.parent.mkdir(parents=True, exist_ok=True)
    header = [] if path.exists() else [{"file_version": "brain.Event:2"}]
    with path.open("ab") as file:
        for fields in [*header, *events]:
            file.write(frame(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString()))


def scalar(step):
    return {"step": step, "summary": summary_pb2.Summary(value=[{"tag": "accuracy", "simple_value": step}])}


def write_sweep(logdir):
    for index, fail_at in enumerate((412, 431, 455, 470)):
        simulate(
            logdir / f"fp16-{index}",
            fail_at + 40,
            fail_at=fail_at,
            devices=GPUS,
            bad_device="GPU:2",
            seed=index,
            hparams={"lr": 0.003, "seed": index},
            setting={"dtype_policy": "mixed_float16"},
        )
    for index in range(5):
        setting = {"dtype_policy": "float32"}
        hparams = {"lr": 0.003, "seed": index}
        simulate(logdir / f"fp32-{index}", 600, devices=GPUS, seed=index, suffix="_2", hparams=hparams, setting=setting)
    simulate(logdir / "short", 50, setting={"dtype_policy": "mixed_float16"})


def write_restarted(logdir):
    """Fails at step 150; the second attempt rewrites the steps from 100 on and passes it."""
    simulate(logdir, 170, fail_at=150)
    simulate(logdir, 200, initial_step=100)


def write_workers(logdir, workers=64, bad_worker=37, steps=40, fail_at=30, blocks=2):
    runs = [
        SimulatedRun(
            logdir, fail_at=fail_at + (rank != bad_worker), bad_device="GPU:0", rank=rank, blocks=blocks, seed=rank
        )
        for rank in range(workers)
    ]
    for run in runs:
        run.train(steps).close()


def write_arrays(logdir, bad_step=None, name="pressure", steps=30, shape=(40, 60), index=(7, 11), **options):
    with tb_nanplugin.watch(logdir, **options) as watcher:
        for step in range(steps):
            array = np.full(shape, 1.0 + step, np.float32)
            watcher.record("velocity", array, step=step)
            if bad_step is not None and step >= bad_step:
                array[index] = np.nan
            watcher.record(name, array, step=step)


def write_growth(logdir):
    with tb_nanplugin.watch(logdir) as watcher:
        for step in range(28):
            watcher.record("steady", np.float32(1), step=step)
            watcher.record("total", np.float32(8.0**step), step=step)


def write_markup(logdir):
    write_arrays(logdir / MARKUP_RUN, 3, MARKUP_TENSOR, hparams={MARKUP: MARKUP})
    simulate(logdir / "odd-source", 12, fail_at=5, source=Source(MARKUP, 1, MARKUP, MARKUP_TENSOR))


def write_oddities(logdir):
    write_restarted(logdir / "restarted")
    write_workers(logdir / "workers")
    write_arrays(logdir / "arrays", 12, shape=(3000, 3000), index=(2999, 17), steps=14)
    write_arrays(logdir / "finite")
    write_growth(logdir / "growing")
    write_markup(logdir)
