"""A pretend adapter that hands a real session the steps that a test describes, and ways to look at the result."""

import logging
import math
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import numpy as np

import tb_nanplugin
from tb_nanplugin._records.codec import decode
from tb_nanplugin._records.measure import measure
from tb_nanplugin._records.model import Tensor
from tb_nanplugin._records.read.files import read_entries
from tb_nanplugin._records.series import BULK_PLUGIN
from tb_nanplugin._records.slabs import element_kinds
from tb_nanplugin._records.step import Layout, Step
from tb_nanplugin._watch.options import Options
from tb_nanplugin._watch.protocol import Rerun, SavedVariable, StepContents
from tb_nanplugin._watch.session import Session

NAN, INF = math.nan, math.inf

# What tests call a place: its name, role and phase, in execution order.
PLACES = {
    "x": ("x", "input", "input"),
    "y": ("y", "target", "input"),
    "dense": ("dense", "output", "forward"),
    "bn": ("bn", "output", "forward"),
    "variance": ("bn/moving_variance", "state", "state"),
    "head": ("head", "output", "forward"),
    "loss": ("loss", "loss", "loss"),
    "d_head": ("head/kernel", "gradient", "backward"),
    "d_dense": ("dense/kernel", "gradient", "backward"),
    "slot": ("adam/dense_kernel_velocity", "slot", "update"),
    "w_dense": ("dense/kernel", "weight", "update"),
    "w_head": ("head/kernel", "weight", "update"),
    "f1": ("f1", "metric", "metric"),
}
VARIABLES = ("variance", "slot", "w_dense", "w_head")
TRIPWIRE = tuple(place for place, (_, role, _) in PLACES.items() if role != "output")
GRADIENTS = {"d_head": INF, "d_dense": INF}
DEAD = dict.fromkeys(list(PLACES)[2:], NAN)
"""A step over weights that are NaN."""


def spreading(place, value=NAN, until="f1"):
    """`value` in one place, and NaN in those after it."""
    names = list(PLACES)
    later = names[names.index(place) + 1 : names.index(until) + 1]
    return {place: value} | {name: NAN for name in later if name != "y"}


def passing(place, value=NAN):
    """Harm that reaches the loss and no variable."""
    return {name: bad for name, bad in spreading(place, value, "d_dense").items() if name not in VARIABLES}


class Replayer:
    """`found` takes the spell, and gives the birth or the whole `Rerun`."""

    def __init__(self, found):
        self._found = found

    def rerun(self, inquiry):
        found = self._found(inquiry.spell)
        return found if isinstance(found, Rerun) else Rerun(found)

    def contents(self, spell):
        variables = [
            SavedVariable("dense/kernel", "weight", np.eye(2)),
            SavedVariable("dense/kernel/velocity", "slot", np.ones(2)),
        ]
        return StepContents({"x": np.arange(3.0), "text": np.array([b"a"], object)}, variables)


class Training:
    """Every tensor is a 4 × 3 array of ones. `bad` maps a place, or (place, device), to its element [2, 1]."""

    def __init__(
        self, logdir, devices=("CPU:0",), rank=None, ranks=None, names=None, declared=None, dtype="float32", **options
    ):
        self.session = Session(Options(logdir, **options))
        if rank is not None:
            self.session.join(rank, ranks)
        self._tensors = {
            (place, device): Tensor(
                (names or {}).get(name, name),
                role,
                phase,
                device,
                dtype,
                order,
                expected=(declared or {}).get(place, 0),
            )
            for device in devices
            for order, (place, (name, role, phase)) in enumerate(PLACES.items())
        }
        self._layouts = {}

    @property
    def step(self):
        return self.session.steps.current

    def start_with(self, bad, **fields):
        self.session.observe_initial(self._step(VARIABLES, bad, {}, **fields))
        return self

    def train(self, steps=1, bad=None, *, sizes=None, replay=None, **fields):
        for _ in range(steps):
            step = self._step(
                tuple(PLACES) if fields.get("in_full", True) else TRIPWIRE, bad or {}, sizes or {}, **fields
            )
            self.session.steps.take("train")
            self.stopped = self.session.observe(step, replay and Replayer(replay))
        return self

    def foresee(self, bad, replay):
        """Before the update of the coming step. Returns whether a replay was wanted."""
        places = tuple(place for place in PLACES if PLACES[place][1] not in ("weight", "slot", "metric"))
        if inquiry := self.session.foresee(self._step(places, bad, {})):
            self.session.replay_ahead(inquiry, Replayer(replay))
        return inquiry is not None

    def validate(self, batches=1, bad=None):
        for _ in range(batches):
            self.session.observe(
                self._step(("x", "y", "dense", "head", "loss", "f1"), bad or {}, {}, split="validation")
            )
        return self

    def infer(self, calls=1, bad=None, replay=None):
        """Calls that return `head`."""
        for _ in range(calls):
            batch = self.session.steps.count_call()
            step = self._step(("x", "dense", "head"), bad or {}, {}, split="validation", batch=batch, results=[2])
            self.session.observe(step, replay and Replayer(replay))
        return self

    def close(self):
        self.session.close()

    def finish(self):
        """The one run of the logdir."""
        self.close()
        return only_run(self.session.options.logdir)

    def _step(self, places, bad, sizes, undone=(), **fields):
        keys = [key for key in self._tensors if key[0] in places]
        layout = self._layouts.setdefault(places, Layout([self._tensors[key] for key in keys]))
        planted = np.array([bad.get(key, bad.get(key[0], 1.0)) for key in keys])
        kinds = element_kinds(planted)
        magnitudes = np.where(kinds, NAN, [sizes.get(place, 1.0) for place, _ in keys])

        if undone:
            fields |= {"update": "dropped", "left_kinds": np.where([place in undone for place, _ in keys], 0, kinds)}

        def look(position):
            array = np.ones((4, 3), np.float32)
            array[2, 1] = planted[position]
            return measure(array)

        return Step(
            self.step, layout, magnitudes, kinds if kinds.any() else None, **{"measure": look, "batch_size": 4} | fields
        )


def record_run(logdir, steps, bad_from=None, name="x", **options):
    with tb_nanplugin.watch(logdir, **options) as watcher:
        for step in range(steps):
            watcher.record(name, [1.0, NAN if bad_from is not None and step >= bad_from else 2.0], step=step)


def only_run(logdir):
    (run,) = tb_nanplugin.report(logdir).runs
    return run


def where(run_or_incident):
    origin = run_or_incident.origin
    return origin.step, origin.tensor, origin.device


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def event_files(logdir):
    return sorted(Path(logdir).rglob("*tfevents*"))


def bulk_records(logdir, kind, directory="nan"):
    records = (decode(entry.point) for entry in read_entries(str(logdir), directory) if entry.plugin == BULK_PLUGIN)
    return [record for record in records if isinstance(record, kind)]


def series_counts(logdir, directory="nan"):
    return Counter(
        plugin for plugin, _ in {(entry.plugin, entry.tag) for entry in read_entries(str(logdir), directory)}
    )


def run_python(source, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, **options)
