"""The summary ops' time and memory beside a bare sum and the stock histogram: `python benchmarks/summary_op.py`."""

import paired

paired.restart_with_steady_malloc()

import statistics  # noqa: E402
import tempfile  # noqa: E402
from pathlib import Path  # noqa: E402

import tensorflow as tf  # noqa: E402

from tb_nanplugin import summary  # noqa: E402

LARGE, SMALL = 1 << 24, 1000
OPS = {
    "tf.reduce_sum": lambda name, data, step: tf.reduce_sum(data),
    "tf.summary.histogram": tf.summary.histogram,
    "summary.nonfinite": summary.nonfinite,
    "summary.histogram": summary.histogram,
}


def contender(op, data, compiled, steps):
    """Each call logs the next step, since a new step costs more than one more tensor in the same step."""

    def log(x, step):
        return op("x", x, step)

    function, numbers = tf.function(log) if compiled else log, iter(steps)
    return lambda: function(data, next(numbers))


def compare(names, baseline, size, compiled, rounds):
    data, steps = tf.random.normal([size], seed=0), tf.unstack(tf.range(rounds + 3, dtype=tf.int64))
    ops = {name: OPS[name] for name in (*names, baseline)} | {"its twin": OPS[baseline]}
    with tempfile.TemporaryDirectory() as logdir, tf.summary.create_file_writer(logdir).as_default():
        times = paired.take_turns({name: contender(op, data, compiled, steps) for name, op in ops.items()}, rounds)
    mode, twin = "tf.function" if compiled else "eager", paired.ratio(times["its twin"], times[baseline])
    for name in names:
        ratio, milliseconds = paired.ratio(times[name], times[baseline]), statistics.median(times[name]) * 1000
        paired.print_row(f"{size:,}", mode, name, milliseconds, baseline, f"{ratio:.3g}", twin)


def peak_megabytes():
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


def show_memory():
    """Runs first, while the peak of the process is still the tensor itself."""
    compiled = tf.function(lambda x: summary.nonfinite("x", x, 0), input_signature=[tf.TensorSpec([None])])
    with tempfile.TemporaryDirectory() as logdir, tf.summary.create_file_writer(logdir).as_default():
        compiled(tf.ones([SMALL]))
        summary.nonfinite("x", tf.ones([SMALL]), 0)
        data = tf.ones([LARGE * 4])
        before = peak_megabytes()
        compiled(data)
        summary.nonfinite("x", data, 0)
    print(f"summary.nonfinite of {LARGE * 16 >> 20} MB raised the peak memory by {peak_megabytes() - before:.1f} MB\n")


if __name__ == "__main__":
    tf.get_logger().setLevel("ERROR")  # It takes the contenders' shared code for one function that keeps retracing.
    if Path("/proc/self/status").exists():
        show_memory()
    paired.print_row("float32 values", "mode", "op", "ms", "baseline", "ratio", "baseline's twin")
    paired.print_row(*["---"] * 7)
    for compiled in (True, False):
        compare(["summary.nonfinite"], "tf.reduce_sum", LARGE, compiled, rounds=100)
        compare(["summary.nonfinite", "summary.histogram"], "tf.summary.histogram", SMALL, compiled, rounds=400)
    for compiled in (True, False):
        compare(["summary.nonfinite", "summary.histogram"], "tf.summary.histogram", LARGE, compiled, rounds=3)
