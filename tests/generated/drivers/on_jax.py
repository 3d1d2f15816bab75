"""Programs in plain JAX, with Optax."""

from __future__ import annotations

import contextlib
import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax

import tb_nanplugin
from tests.generated.data import RATE, WIDTH, constant_of, first_kernels, ids_of
from tests.generated.drivers.loop import PlainDriver
from tests.generated.formulas import Formulas, unseen
from tests.generated.program import HALF

OPS = SimpleNamespace(
    **{name: getattr(jnp, name) for name in ("log", "exp", "sqrt", "tanh", "where", "isnan", "sum", "mean")},
    softmax=jax.nn.softmax,
    stop_gradient=jax.lax.stop_gradient,
)
_ROLES = {"params": "weight", "slots": "slot", "statistics": "state"}
_LOSS_SCALE = 1024.0


def seeing(diary):
    """Under `grad` a value is a tracer even without `jit`. The callback gets the array, at once."""
    return lambda name, value: diary.is_open and jax.debug.callback(functools.partial(diary.see, name), value)


class Layers:
    """The layers of one call of the model. `statistics` holds what they wrote."""

    def __init__(self, formulas, params, statistics):
        self.formulas, self.params, self.statistics = formulas, params, statistics
        self.gate = formulas.gate

    def stem(self, x):
        return x @ self.params["stem"]["kernel"] + self.params["stem"]["bias"]

    def head(self, h):
        return h @ self.params["head"]["kernel"] + self.params["head"]["bias"]

    def affinity(self, h):
        return self.formulas.affinity(h, constant_of(self.formulas.program))

    def body(self, h, x=None):
        program = self.formulas.program
        if program.model == "nan_buffer":
            return self.formulas.fill(h, constant_of(program))
        level = self.statistics["body"]["level"]
        if program.model == "batch_norm":
            h, level = (h - h.mean(0)) * jax.lax.rsqrt(h.var(0) + 1e-3), 0.9 * level + 0.1 * h.mean(0)
        else:
            h, level = self.formulas.body(h, x, level)
        self.statistics = {"body": {"level": level}}
        return h


class JaxTrainer:
    """The trainer's twin runs op by op, on one device."""

    def __init__(self, program, diary):
        self.program, self.diary, self.watcher = program, diary, None
        self.formulas = Formulas(program, OPS, seeing(diary) if diary else unseen)
        kernels = first_kernels(program)
        params = {name: {"kernel": each, "bias": np.zeros_like(each[0])} for name, each in kernels.items()}
        several = program.loop in ("two_optimizers", "two_reversed")
        shares = [["stem"], ["head"]][:: -1 if program.loop == "two_reversed" else 1] if several else [list(params)]
        self.shares, self.optimizer = shares, self._make_optimizer()
        is_stateful = program.model in ("batch_norm", "ema", "recurrent")
        state = {
            "params": params,
            "slots": [self.optimizer.init({name: params[name] for name in share}) for share in shares],
            "statistics": {"body": {"level": np.zeros(WIDTH, np.float32)}} if is_stateful else {},
            "count": np.int32(0),
        }
        self.by_rows = whole = None
        if program.loop == "replicas" and not diary:
            mesh = jax.sharding.Mesh(jax.devices()[:2], ("rows",))
            self.by_rows, whole = jax.NamedSharding(mesh, jax.P("rows")), jax.NamedSharding(mesh, jax.P())
        self.state = jax.device_put(jax.tree.map(np.array, state), whole)
        self.train_step, self.test_step = self._train, self._test
        if not diary:
            self.train_step = jax.jit(self._train, donate_argnums=(0,) if program.loop == "donated" else ())
            self.test_step = jax.jit(self._test)

    def _make_optimizer(self):
        """It gives the direction, and `_update` the rate."""
        # With the default epsilon, the rounding of a gradient that is truly zero decides the update.
        choices = {"adam": optax.scale_by_adam(eps=1e-3), "momentum": optax.trace(0.9), "sgd": optax.identity()}
        optimizer = choices[self.program.optimizer]
        return optax.apply_if_finite(optimizer, 100) if self.program.loop == "scaled" else optimizer

    @contextlib.contextmanager
    def watch(self, logdir, **options):
        try:
            with tb_nanplugin.watch(logdir, **options) as self.watcher:
                self.train_step = self.watcher.wrap(self.train_step, state=(0, 0))
                if self.program.loop == "validation":
                    self.test_step = self.watcher.wrap(self.test_step)
                yield
        except tb_nanplugin.NonFiniteError as error:
            if self.program.loop == "donated":
                self.state = error.state
            raise

    def train(self, step, x, y):
        if self.watcher:
            self.watcher.note(ids=ids_of(x))
        self.state, _ = self.train_step(self.state, *jax.device_put((x, y), self.by_rows))

    def validate(self, x, y):
        self.test_step(self.state, jnp.asarray(x), jnp.asarray(y))

    def _loss(self, params, statistics, x, y):
        layers = Layers(self.formulas, params, statistics)
        prediction = self.formulas.predict(layers, x)
        loss = self.formulas.loss(y, prediction).mean()
        return (loss * _LOSS_SCALE if self.program.loop == "scaled" else loss), (loss, layers.statistics, prediction)

    def _test(self, state, x, y):
        return {"loss": self._loss(state["params"], state["statistics"], x, y)[0]}

    def _differentiate(self, params, statistics, batch):
        gradients, (loss, statistics, prediction) = jax.grad(self._loss, has_aux=True)(params, statistics, *batch)
        score = self.formulas.score(batch[1], prediction).mean()
        self.formulas.see("score", score)
        for name, gradient in _named(gradients).items():
            self.formulas.see(f"gradient {name}", gradient)
        return statistics, (gradients, {"loss": loss, "score": score})

    def _train(self, state, x, y):
        differentiate = functools.partial(self._differentiate, state["params"])
        if self.program.loop == "accumulation":
            with jax.disable_jit(bool(self.diary)):
                halves = (x.reshape(2, HALF, -1), y.reshape(2, HALF, -1))
                statistics, stacked = jax.lax.scan(differentiate, state["statistics"], halves)
            gradients, results = jax.tree.map(lambda each: each.mean(0), stacked)
        else:
            statistics, (gradients, results) = differentiate(state["statistics"], (x, y))
        if self.program.loop == "scaled":
            gradients = jax.tree.map(lambda gradient: gradient / _LOSS_SCALE, gradients)
        with jax.disable_jit(bool(self.diary)):
            following = {**self._update(state, gradients), "statistics": statistics, "count": state["count"] + 1}
        if self.program.loop == "skipping":
            following = jax.tree.map(functools.partial(jnp.where, jnp.isfinite(results["loss"])), following, state)
        return following, results

    def _update(self, state, gradients):
        params, slots, rate = dict(state["params"]), [], RATE
        if fault := self.program.update_fault:
            rate = RATE / (state["count"] != fault.steps[0]).astype(jnp.float32)  # update:div
        for share, own in zip(self.shares, state["slots"], strict=True):
            directions = {name: gradients[name] for name in share}
            if self.program.loop != "by_hand":
                directions, own = self.optimizer.update(directions, own)
            slots.append(own)
            for name in share:
                params[name] = jax.tree.map(lambda weight, way: weight - rate * way, params[name], directions[name])
        return {"params": params, "slots": slots}

    def variables(self):
        return {
            (role, name): np.array(leaf)
            for key, role in _ROLES.items()
            for name, leaf in _named(self.state[key]).items()
        }

    def save(self):
        return self.state

    def restore(self, saved):
        self.state = saved


def _named(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


DRIVER = PlainDriver(JaxTrainer)
