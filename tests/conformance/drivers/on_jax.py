"""A jitted step with Optax, passed through `wrap`; and Keras on JAX."""

import contextlib
import os
import tempfile
from types import SimpleNamespace

from tests.quick_xla import quick_xla_flags

os.environ["KERAS_BACKEND"] = "jax"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
os.environ.setdefault("XLA_FLAGS", quick_xla_flags())

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax

import tb_nanplugin
from tests.conformance.drivers import on_keras
from tests.conformance.drivers.base import Driver
from tests.conformance.programs import KERNELS, LEARNING_RATE, LOSS_SCALE, WIDTH

# Many scenarios compile the same step.
_compiled = tempfile.TemporaryDirectory()
jax.config.update("jax_compilation_cache_dir", os.environ.get("JAX_COMPILATION_CACHE_DIR", _compiled.name))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

OPS = SimpleNamespace(
    **{name: getattr(jnp, name) for name in ("log", "exp", "sqrt", "where", "isnan", "minimum", "sum", "mean")},
    softmax=jax.nn.softmax,
    stop_gradient=jax.lax.stop_gradient,
)


def normalize(x, statistics):
    mean, variance = x.mean(0), x.var(0)
    updated = {"mean": (statistics["mean"] + mean) / 2, "variance": (statistics["variance"] + variance) / 2}
    return (x - mean) * jax.lax.rsqrt(variance + 1e-3), updated


def predict(program, params, buffers, x, mask):
    buffers, extras = dict(buffers), [] if mask is None else [mask]
    if program.has_batch_norm:
        with jax.named_scope("norm"):
            x, buffers["norm"] = normalize(x, buffers["norm"])
    with jax.named_scope("hidden"):
        h = x @ params["hidden"]["kernel"]
    with jax.named_scope("middle"):
        if program.memory:
            extras.append(memory := buffers["middle"]["memory"])
        result = program.layer(OPS, h, *extras)
        if program.memory and program.memory.update:
            buffers["middle"] = {"memory": program.memory.update(OPS, memory, OPS.stop_gradient(h))}
    with jax.named_scope("head"):
        return result @ params["head"]["kernel"] if program.has_head else result, buffers


def build_optimizer(program):
    rate = (lambda step: program.schedule(OPS, jnp.float32(step))) if program.schedule else LEARNING_RATE
    if program.optimizer == "SGD":
        optimizer = optax.sgd(rate, momentum=0.5)
    else:
        optimizer = getattr(optax, program.optimizer.lower())(rate, eps=program.epsilon)
    return optax.apply_if_finite(optimizer, 100) if program.scales_loss else optimizer


class PlainLoop(Driver):
    """This driver keeps the weights, the buffers and the slots in one dict, which its step takes and returns."""

    name = "jax"

    def __init__(self, program):
        super().__init__(program)
        buffers = {"middle": {"memory": program.memory.initial()}} if program.memory else {}
        if program.has_batch_norm:
            buffers["norm"] = {"mean": np.zeros(WIDTH, "float32"), "variance": np.ones(WIDTH, "float32")}
        params = {name: {"kernel": kernel} for name, kernel in KERNELS.items()}
        self.state = jax.tree.map(jnp.asarray, {"params": params, "buffers": buffers})
        self.rebuild_optimizer()
        if program.halves == "members":
            self.state = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), self.state)
        elif program.halves == "replicas":
            self.state = jax.device_put(self.state, _sharding())

    def rebuild_optimizer(self):
        self.optimizer = build_optimizer(self.program)
        self.state["slots"] = self.optimizer.init(self.state["params"])

    def watch(self, logdir, **options):
        return tb_nanplugin.watch(logdir, **options)

    def training(self, wrap):
        program, optimizer = self.program, self.optimizer

        def step(state, x, y, mask=None):
            def objective(params):
                prediction, buffers = predict(program, params, state["buffers"], x, mask)
                loss = program.loss(OPS, y, prediction)
                return loss * LOSS_SCALE if program.scales_loss else loss, (loss, prediction, buffers)

            gradients, (loss, prediction, buffers) = jax.grad(objective, has_aux=True)(state["params"])
            if program.scales_loss:
                gradients = jax.tree.map(lambda gradient: gradient / LOSS_SCALE, gradients)
            if program.updates_by_hand:
                updates, slots = jax.tree.map(lambda gradient: -LEARNING_RATE * gradient, gradients), state["slots"]
            else:
                updates, slots = optimizer.update(gradients, state["slots"])
            metrics = {program.metric.__name__: program.metric(OPS, y, prediction)} if program.metric else {}
            params = optax.apply_updates(state["params"], updates)
            return {"params": params, "buffers": buffers, "slots": slots}, {"loss": loss} | metrics

        def in_turns(state, x, y):
            return jax.lax.scan(lambda state, half: step(state, *half), state, (x, y))

        function = {"members": jax.vmap(step), "turns": in_turns}.get(program.halves, step)
        self.step = jax.jit(function)
        watched = wrap(self.step, state=(0, 0))

        def train(batch):
            self.state, _ = watched(self.state, *map(self._placed, self.arguments(batch)))

        return train

    def evaluation(self, wrap):
        def step(state, x, y, mask=None):
            prediction, _ = predict(self.program, state["params"], state["buffers"], x, mask)
            return {"loss": self.program.loss(OPS, y, prediction)}

        watched = wrap(jax.jit(step))
        return lambda batch: watched(self.state, *self.arguments(batch))

    def predict(self, logdir, data, **options):
        with tb_nanplugin.watch(logdir, **options) as watcher:
            serve = watcher.wrap(jax.jit(self._model))
            for batch in data:
                serve(self.state["params"], batch.x)

    def explain(self, batch, with_loss=False):
        def loss(params, x, y):
            return self.program.loss(OPS, y, self._model(params, x))

        if with_loss:
            return tb_nanplugin.explain(jax.jit(loss), self.state["params"], batch.x, batch.y)
        return tb_nanplugin.explain(self._model, self.state["params"], batch.x)

    def restore(self, capsule):
        self.state = capsule.restore(self.state)

    def explain_again(self, capsule):
        self.restore(capsule)
        self.training(lambda step, **options: step)
        return tb_nanplugin.explain(self.step, *capsule.args, **capsule.kwargs)

    def weights(self):
        leaves = jax.tree.leaves_with_path({"state": {key: self.state[key] for key in ("params", "buffers")}})
        return {jax.tree_util.keystr(path, simple=True, separator="/"): np.array(leaf) for path, leaf in leaves}

    def slots(self):
        return [np.array(leaf) for leaf in jax.tree.leaves(self.state["slots"])]

    def hookable(self):
        return [jax, jax.lax]

    def _model(self, params, x):
        return predict(self.program, params, self.state["buffers"], x, None)[0]

    def _placed(self, array):
        if self.program.halves == "replicas":
            return jax.device_put(array, _sharding("rows"))
        return np.stack(np.split(array, 2)) if self.program.halves else array


def _sharding(*axes):
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ["rows"]), jax.sharding.PartitionSpec(*axes))


class KerasFit(on_keras.Fit):
    """Keras on JAX, whose `train_step` is stateless. Inside `watch` this driver calls `train_on_batch` instead."""

    name = "keras-jax"

    def on_replicas(self):
        return keras.distribution.DataParallel().scope()

    def train(self, *args, **options):
        with self.on_replicas() if self.program.halves else contextlib.nullcontext():
            return super().train(*args, **options)

    def training(self, wrap):
        return lambda batch: self.model.train_on_batch(*self._arrays(batch))

    def evaluation(self, wrap):
        return lambda batch: self.model.test_on_batch(*self._arrays(batch))
