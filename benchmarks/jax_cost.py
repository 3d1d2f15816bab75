"""What watching costs a JAX step, beside `jax_debug_nans`: python benchmarks/jax_cost.py [--rounds N] [--all]"""

from __future__ import annotations

import argparse
import contextlib
import logging
import statistics
import tempfile
import time

import paired

paired.restart_with_steady_malloc()

import jax  # noqa: E402
import jax_models  # noqa: E402

import tb_nanplugin  # noqa: E402

STEPS_PER_TURN = 1 if jax.default_backend() == "cpu" else 12
"""On a CPU the watcher's work on the host must not hide behind the next step. On an accelerator it is meant to."""


def stepper(step, state, batch, context=contextlib.nullcontext):
    state = jax.tree.map(lambda leaf: jax.numpy.array(leaf, copy=True), state)

    def advance():
        nonlocal state
        with context():
            for _ in range(STEPS_PER_TURN):
                state, _ = step(state, batch)
        jax.block_until_ready(state)

    return advance


def measure(name, rounds, everything):
    step, state, batch = jax_models.build(name)
    with contextlib.ExitStack() as stack:

        def watched(first=state, **options):
            logdir = stack.enter_context(tempfile.TemporaryDirectory())
            watcher = stack.enter_context(tb_nanplugin.watch(logdir, **options))
            return stepper(watcher.wrap(step, state=(0, 0)), first, batch)

        contenders = {
            "unwatched": stepper(step, state, batch),
            "twin": stepper(step, state, batch),
            "watched": watched(),
            "jax_debug_nans": stepper(step, state, batch, lambda: jax.debug_nans(True)),
        }
        if everything:
            dead = state.replace(params=jax.tree.map(lambda leaf: leaf * float("nan"), state.params))
            contenders |= {"raise or skip": watched(on_nan="raise"), "gone NaN": watched(dead)}
        first_calls = {}
        for contender in ("unwatched", "watched"):
            started = time.perf_counter()
            contenders[contender]()
            first_calls[contender] = time.perf_counter() - started
        seconds = paired.take_turns(contenders, rounds, warm_up=max(3, 20 // STEPS_PER_TURN) if everything else 3)
    baseline = seconds.pop("unwatched")
    ratios = {contender: paired.ratio(times, baseline) for contender, times in seconds.items()}
    # The median leaves out the rare step that copies the state, and the sum does not.
    ratios["watched, in total"] = sum(seconds["watched"]) / sum(baseline)
    ratios["first call"] = first_calls["watched"] / first_calls["unwatched"]
    return statistics.median(baseline) / STEPS_PER_TURN, ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=96)
    parser.add_argument("--all", action="store_true", help="also time the guard of on_nan, and a run that has gone NaN")
    parser.add_argument("--model", default="", help="only the models whose name holds this")
    parser.add_argument("--large", action="store_true", help="models that are sized for a GPU")
    options = parser.parse_args()
    logging.getLogger("tb_nanplugin").setLevel(logging.ERROR)
    rows = []
    models = jax_models.LARGE_MODELS if options.large else jax_models.MODELS
    for name in (name for name in models if options.model in name):
        step_seconds, ratios = measure(name, options.rounds, options.all)
        if not rows:
            paired.print_row("model", "step", *ratios)
            paired.print_row(*["---"] * (len(ratios) + 2))
        paired.print_row(name, f"{1000 * step_seconds:.1f} ms", *(f"{ratio:.3f}" for ratio in ratios.values()))
        rows.append(ratios.values())
    means = (statistics.geometric_mean(column) for column in zip(*rows, strict=True))
    paired.print_row("geometric mean", "", *(f"{mean:.3f}" for mean in means))


if __name__ == "__main__":
    main()
