"""A made-up transformer's steps, fed to the real recorder as an adapter would feed them."""

import numpy as np

from tb_nanplugin._records.kinds import NAN, NEGINF, POSINF
from tb_nanplugin._records.measure import measure
from tb_nanplugin._records.model import Operand, Replay, Source, Tensor
from tb_nanplugin._records.step import Layout, Step
from tb_nanplugin._watch.options import Options
from tb_nanplugin._watch.protocol import Rerun, TrainingSetting
from tb_nanplugin._watch.session import Session

ORIGIN = "block1/attn/scores"
MASKED = "block0/attn/mask"
SHAPE = (4, 8, 12, 16)
FIRST_INDEX = (2, 5, 3, 6)
GROWING_STEPS = 24
SOURCE = Source(
    "/home/ada/lm/model.py",
    88,
    "call",
    "weights = tf.exp(scores)",
    (
        "        q, k = self.query(x), self.key(x)",
        "        scores = tf.matmul(q, k, transpose_b=True)",
        "        weights = tf.exp(scores)",
        "        weights /= tf.reduce_sum(weights, -1, keepdims=True)",
        "        return self.out(weights @ self.value(x))",
    ),
    86,
)


def places(blocks, suffix=""):
    """(name, role, phase): 20 for each block, and 4 more."""
    layers = [f"block{n}/{part}" for n in range(blocks) for part in ("attn/qkv", "attn/out", "mlp/dense" + suffix)]
    variables = [f"{layer}/{kind}" for layer in layers for kind in ("kernel", "bias")]
    parts = ("attn/qkv", "attn/mask", "attn/scores", "attn/probs", "attn/out", "norm", "mlp/dense" + suffix, "mlp/gelu")
    return [
        ("x", "input", "input"),
        *((f"block{n}/{part}", "output", "forward") for n in range(blocks) for part in parts),
        ("head", "output", "forward"),
        ("loss", "loss", "loss"),
        *((name, "gradient", "backward") for name in reversed(variables)),
        *((name, "weight", "update") for name in variables),
        ("perplexity", "metric", "metric"),
    ]


class SimulatedRun:
    """`ORIGIN` grows for `GROWING_STEPS` steps and overflows at `fail_at` on `bad_device`. Then all is NaN.

    With `every`, a healthy step that is not due is a tripwire. The steps `missed` cannot be read, and in those of
    `overflows` a loss scaler skips two gradients' +Inf.
    """

    def __init__(
        self,
        logdir,
        *,
        fail_at=None,
        devices=("GPU:0",),
        bad_device="GPU:0",
        rank=None,
        blocks=3,
        seed=0,
        suffix="",
        source=SOURCE,
        setting=None,
        missed=(),
        overflows=(),
        **options,
    ):
        self.session = Session(Options(logdir, **options))
        if rank is not None:
            self.session.join(rank, None)
        self.session.describe(
            TrainingSetting("keras", **{"optimizer": "Adam", "replicas": len(devices), **(setting or {})})
        )
        self._fail_at, self._source = fail_at, source
        self._every, self._missed, self._overflows = options.get("every"), missed, overflows
        own = places(blocks, suffix)
        tensors = [
            Tensor(name, role, phase, device, "float16" if phase == "forward" else "float32", order)
            for device in devices
            for order, (name, role, phase) in enumerate(own)
        ]
        self._layout = Layout(tensors)
        self._random = np.random.default_rng(seed)
        scales = {"input": 1, "output": 2, "loss": 3, "gradient": 0.003, "weight": 0.05, "metric": 20}
        spread = np.random.default_rng(0).lognormal(0, 0.7, len(own))
        self._levels = np.array([scales[t.role] * spread[t.order] for t in tensors])
        self._noise = np.array([0.002 if t.role == "weight" else 0.08 for t in tensors])

        def where(test):
            return np.array([test(tensor) for tensor in tensors])

        origin = [name for name, _, _ in own].index(ORIGIN)
        self._origin = where(lambda t: t.order == origin and t.device == bad_device)
        downstream = where(lambda t: t.order > origin and t.device == bad_device)
        self._healthy = where(lambda t: t.name == MASKED) * np.uint8(NEGINF)
        born = (downstream | where(lambda t: t.role == "weight")) * np.uint8(NAN)
        self._failing = self._healthy | born | self._origin * np.uint8(POSINF)
        self._dead = where(lambda t: t.role != "input") * np.uint8(NAN)
        self._overflowed = where(lambda t: t.role == "gradient" and t.name.startswith("block0/attn/qkv/"))
        self._outer = where(lambda t: t.role != "output")
        self._tripwire = Layout([tensor for tensor in tensors if tensor.role != "output"])
        self._measurements = {kind: measure(_array(kind)) for kind in (NAN, POSINF, NEGINF)}

    def train(self, steps):
        for _ in range(steps):
            number = self.session.steps.take("train")
            ahead = np.inf if self._fail_at is None else self._fail_at - number
            magnitudes = self._levels * (1 + self._noise * self._random.uniform(-2, 2, len(self._levels)))
            if ahead < GROWING_STEPS:
                magnitudes[self._origin] *= 1.5 ** (GROWING_STEPS - max(ahead, 0))
            kinds = self._healthy if ahead > 0 else self._failing if ahead == 0 else self._dead
            magnitudes[kinds == NAN] = np.nan
            if number in self._missed:
                with self.session.reading("a step could not be read", number):
                    raise MemoryError("planted")
                continue
            layout, update = self._layout, "applied"
            if number in self._overflows:
                kinds, update = kinds | self._overflowed * np.uint8(POSINF), "scaler_skipped"
            if not (in_full := not self._every or ahead <= 0 or self.session.schedule.is_due("train", number)):
                layout, magnitudes, kinds = self._tripwire, magnitudes[self._outer], kinds[self._outer]
            fields = {"update": update, "batch_size": SHAPE[0], "in_full": in_full}
            step = Step(number, layout, magnitudes, kinds if kinds.any() else None, self._measurer(kinds), **fields)
            self.session.observe(step, self if self._source else None)
        return self

    def close(self):
        self.session.close()

    def _measurer(self, kinds):
        return lambda position: self._measurements[kinds[position]]

    def rerun(self, inquiry):
        return Rerun(self._birth(inquiry.spell))

    def _birth(self, spell):
        return Replay(
            "reproduced",
            name=spell.tensor.name,
            phase=spell.tensor.phase,
            op="Exp",
            source=self._source,
            dtype="float16",
            measurement=spell.measurement,
            operands=(Operand("float16", "11.6", 13.2),),
        )


def simulate(logdir, steps, **options):
    SimulatedRun(logdir, **options).train(steps).close()


def _array(kind):
    array = np.ones(SHAPE, np.float16)
    if kind == NAN:
        array[:] = np.nan
    elif kind == NEGINF:
        array[..., ~np.tri(*SHAPE[2:], dtype=bool)] = -np.inf
    else:
        array[2, 5, 3:6, 6:9] = array[3, 1, 0, 0] = np.inf
    return array
