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


def stepper(step, state, batch, context=contextlib.nullcontext):
    """Waits for each step, so that none of the watcher's work on the host hides behind the next one."""
    state = jax.tree.map(lambda leaf: jax.numpy.array(leaf, copy=True), state)

    def advance():
        nonlocal state
        with context():
            state, _ = jax.block_until_ready(step(state, batch))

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
        seconds = paired.take_turns(contenders, rounds, warm_up=20 if everything else 3)
    baseline = seconds.pop("unwatched")
    ratios = {contender: paired.ratio(times, baseline) for contender, times in seconds.items()}
    # The median leaves out the rare step that copies the state, and the sum does not.
    ratios["watched, in total"] = sum(seconds["watched"]) / sum(baseline)
    return statistics.median(baseline), ratios | {"first call": first_calls["watched"] / first_calls["unwatched"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=96)
    parser.add_argument("--all", action="store_true", help="also time the guard of on_nan, and a run that has gone NaN")
    parser.add_argument("--model", default="", help="only the models whose name holds this")
    options = parser.parse_args()
    logging.getLogger("tb_nanplugin").setLevel(logging.ERROR)
    rows = []
    for name in (name for name in jax_models.MODELS if options.model in name):
        step_seconds, ratios = measure(name, options.rounds, options.all)
        if not rows:
            paired.print_row("model", "step", *ratios)
            paired.print_row(*["---"] * (len(ratios) + 2))
        paired.print_row(name, f"{1000 * step_seconds:.0f} ms", *(f"{ratio:.3f}" for ratio in ratios.values()))
        rows.append(ratios.values())
    means = (statistics.geometric_mean(column) for column in zip(*rows, strict=True))
    paired.print_row("geometric mean", "", *(f"{mean:.3f}" for mean in means))


if __name__ == "__main__":
    main()
