"""Two workers train one model, and the second meets a zero. Run it in a network namespace of its own."""

import contextlib
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

SET_INTERFACE_FLAGS, UP = 0x8914, 0x1


def launch(logdir):
    with socket.socket() as control:
        fcntl.ioctl(control, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    workers = []
    for index in range(2):
        config = {
            "cluster": {"worker": ["127.0.0.1:20000", "127.0.0.1:20001"]},
            "task": {"type": "worker", "index": index},
        }
        environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        command = [sys.executable, "-m", __spec__.name, logdir, str(index)]
        workers.append(subprocess.Popen(command, env=environment | {"TF_CONFIG": json.dumps(config)}))
    try:
        return max(abs(worker.wait(timeout=360)) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()


def work(logdir, index):
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()

    import tb_nanplugin
    from tests.on_tensorflow.support import all_finite, price_model
    from tests.on_tensorflow.test_loops import batches, step_of

    def train(on_nan):
        with strategy.scope():
            model = price_model()
            replica_step = step_of(model)
        done = 0
        watcher = tb_nanplugin.watch(Path(logdir, on_nan), model, model.optimizer, on_nan=on_nan)
        with contextlib.suppress(tb_nanplugin.NonFiniteError), watcher:
            step = watcher.wrap(tf.function(lambda x, y: strategy.run(replica_step, args=(x, y))))
            for batch in batches(zero_at=[4] * index):
                step(*batch)
                done += 1
        return done, all_finite(weight.value.values[0].numpy() for weight in model.weights)

    outcome = json.dumps({on_nan: train(on_nan) for on_nan in ("continue", "skip", "raise")})
    print(outcome + "\n", end="", flush=True)  # In one write, since both workers share the pipe.


if __name__ == "__main__":
    sys.exit(work(sys.argv[1], int(sys.argv[2])) if sys.argv[2:] else launch(sys.argv[1]))
