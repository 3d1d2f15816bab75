"""Runs with the names, sizes and histories that strain the page."""

import itertools

import numpy as np

import tb_nanplugin
from tb_nanplugin._records.model import Replay, Source
from tests.core.helpers import NAN, Training, passing, spreading
from tests.dashboard.simulated import SOURCE, simulate
from tests.dashboard.sweep import append_events, write_arrays

PREFIX = "mlp_regression_sweep_2026-12-25_"
LONG_RUN = "experiments/language_model/" + "very_long_name_" * 6 + "run"
LONG_TENSOR = "model/language_model/decoder/layers/23/cross_attention/" * 2 + "output_projection"
LIBRARY = Source("/lib/site-packages/transformers/modeling.py", 310, "forward", "return torch.exp(scores)")
STACK = (Source("/home/ada/lm/train.py", 12, "<module>", "main()"), SOURCE, LIBRARY)


def write_noisy_sweep(logdir):
    """Of the 8 runs with lr = 3 all but one fail, and none of the other 16. Width has no effect."""
    for lr, width, seed in itertools.product((0.0003, 0.03, 3.0), (16, 32), range(4)):
        fail_at = 4 + seed + width // 4 if lr == 3 and (width, seed) != (32, 3) else 20
        hparams = {"lr": lr, "width": width, "seed": seed}
        write_arrays(
            logdir / f"{PREFIX}lr={lr}_width={width}_seed={seed}",
            fail_at,
            steps=20,
            shape=(2, 2),
            index=(0, 1),
            hparams=hparams,
        )


def found_in_library(spell):
    return Replay("reproduced", op="aten.exp", source=SOURCE, library_source=LIBRARY, stack=STACK)


def write_long_names(logdir):
    names = {"dense": LONG_TENSOR, "bn": LONG_TENSOR + "/norm", "head": LONG_TENSOR + "/head"}
    Training(logdir / LONG_RUN, names=names).train(1234).train(2, spreading("dense"), replay=found_in_library).close()


def write_inference(logdir):
    """The third of five calls returns a NaN."""
    model = Training(logdir)
    for call in range(1, 6):
        bad = {"dense": NAN, "head": NAN} if call == 3 else {}
        fields = {"split": "validation", "batch": model.session.steps.count_call(), "results": [2]}
        model.session.observe(model._step(("x", "dense", "head"), bad, {}, **fields))
    model.close()


def write_zeros(logdir):
    with tb_nanplugin.watch(logdir) as watcher:
        for step in range(12):
            watcher.record("bias", np.full(3, 0.0 if step < 6 else 1.0 + step % 2), step=step)


def write_unwatched(logdir):
    losses = [{"tag": "loss", "simple_value": NAN if step >= 35 else 1.0} for step in range(50)]
    events = [{"step": step, "summary": {"value": [loss]}} for step, loss in enumerate(losses)]
    append_events(logdir / "events.out.tfevents.1", *events)


def write_awkward(logdir):
    write_unwatched(logdir / "unwatched")
    write_long_names(logdir)
    write_inference(logdir / "inference")
    write_zeros(logdir / "zeros")
    simulate(logdir / "deep", 12, fail_at=9, blocks=50)
    simulate(logdir / "mended", 30, fail_at=20, hparams={"lr": 0.5})
    simulate(logdir / "mended", 40, hparams={"lr": 0.01})
    Training(logdir / "twice").train(10).train(1, passing("dense")).train(69).train(1, passing("dense")).train(
        19
    ).close()
    (logdir / "garbage" / "nan").mkdir(parents=True)
    (logdir / "garbage" / "nan" / "events.out.tfevents.1").write_bytes(np.random.default_rng(0).bytes(500))
