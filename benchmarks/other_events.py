"""What a gigabyte of other plugins' events adds to `report`: `python benchmarks/other_events.py`."""

import os
import statistics
import tempfile
import time
from pathlib import Path

from tensorboard.compat.proto import event_pb2

import tb_nanplugin
from tb_nanplugin._records.framing import frame

GIGABYTE = 10**9
REPEATS = 3


def event(step, **value):
    return frame(event_pb2.Event(wall_time=1e9 + step, step=step, summary={"value": [value]}).SerializeToString())


def scalars(steps):
    tags = ["train/loss", "train/accuracy", "train/lr", *(f"grad_norm/layer{number}" for number in range(7))]
    return b"".join(event(step, tag=tag, simple_value=1 / step) for step in steps for tag in tags)


def images(steps):
    picture = {"encoded_image_string": os.urandom(100_000)}
    return b"".join(scalars([step]) + event(step, tag="samples", image=picture) for step in steps)


def seconds(call):
    """The median CPU time. It has one thread, and the files are in the page cache."""
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return statistics.median(times)


def measure(logdir):
    def verdicts():
        assert tb_nanplugin.report(logdir).runs[0].origin.step == 900

    return seconds(verdicts), seconds(lambda: tb_nanplugin.report(logdir).unwatched)


def main():
    print("| Beside a watched run | The watched verdicts | With the unwatched run too |\n|---|---|---|")
    blocks = {
        "nothing": b"",
        "1 GB of images, with scalars": images(range(1, 100)),
        "1 GB of scalars": scalars(range(1, 9999)),
    }
    for name, block in blocks.items():
        with tempfile.TemporaryDirectory() as logdir:
            with tb_nanplugin.watch(Path(logdir, "watched")) as watcher:
                for step in range(1000):
                    watcher.record("u", float("nan") if step >= 900 else 1.0)
            Path(logdir, "old").mkdir()
            with Path(logdir, "old", "events.out.tfevents.1.host").open("wb") as file:
                while block and file.tell() < GIGABYTE:
                    file.write(block)
                os.fsync(file.fileno())
            print("| {} | {:.3f} s | {:.3f} s |".format(name, *measure(logdir)), flush=True)


if __name__ == "__main__":
    main()
