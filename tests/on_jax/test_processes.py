"""Two real processes with one device each, joined by gloo."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.on_jax.toys import report

WORKER = """
import sys, jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
logdir, port, rank = sys.argv[1:]
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
)
import tb_nanplugin
from tests.on_jax import toys

mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
def put(tree, *spec):
    sharding = NamedSharding(mesh, P(*spec))
    return jax.tree.map(lambda leaf: jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__), tree)

state, done = put(jax.device_get(toys.weights())), 0
with tb_nanplugin.watch(logdir, on_nan="stop") as watcher:
    step = watcher.wrap(toys.step_with(lambda hidden: tb_nanplugin.probe("logs", toys.take_log(hidden))))
    for batch in toys.batches(30, at=3, row=6):
        state, _ = step(state, put(batch, "data"))
        done += 1
print("ended", done, toys.is_finite(state))
"""


def test_the_process_that_made_the_value_is_named_and_all_stop_together(logdir):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {
        "cwd": Path(__file__).parents[2],
        "env": {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")},
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
    }
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, logdir, str(port), rank], **options) for rank in "01"]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert all("ended 11 True" in output and "there will be no replay" in output for output in outputs), outputs
    origin = report(logdir).origin
    assert (origin.step, origin.tensor, origin.rank, origin.devices) == (3, "logs", 1, ["worker1/CPU:0"])
