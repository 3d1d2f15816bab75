"""Real Flax and Optax loops."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import dynamic_scale, train_state

import tb_nanplugin
from tb_nanplugin._records.model import Catalogue
from tests.core.helpers import bulk_records
from tests.on_jax.toys import batches, causes, is_finite, line_of, loss_with, place, report, take_root, weights


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x, visible):
        scores = jnp.einsum("bqd,bkd->bqk", nn.Dense(8)(x), x)
        shares = nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf))
        return shares @ x


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(20, 8)(tokens)
        x = nn.LayerNorm()(x + Attention(name="attention")(x, tokens > 0))
        x = nn.BatchNorm(use_running_average=False, name="norm")(x.mean(1))
        return nn.Dense(3)(nn.Dropout(0.1, deterministic=False)(x))


class State(train_state.TrainState):
    batch_stats: dict
    key: jax.Array


MODEL = Classifier()
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3))


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, batch):
    def loss_fn(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        rngs = {"dropout": jax.random.fold_in(state.key, state.step)}
        logits, changed = state.apply_fn(variables, batch["tokens"], rngs=rngs, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean(), (logits, changed)

    (loss, (logits, changed)), gradients = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    metrics = {"accuracy": jnp.mean(logits.argmax(-1) == batch["label"]), "loss": loss}
    return state.apply_gradients(grads=gradients, **changed), metrics


def first_state(initialise=jax.jit(MODEL.init)):  # noqa: B008
    variables = initialise(jax.random.key(0), np.ones((4, 5), np.int32))
    return State.create(apply_fn=MODEL.apply, tx=OPTIMIZER, key=jax.random.key(1), **variables)


def sentences(count):
    tokens = np.random.default_rng(0).integers(1, 20, (count, 4, 5), dtype=np.int32)
    tokens[..., 3:] = 0
    return [{"tokens": each, "label": each[:, 0] % 3} for each in tokens]


def test_a_healthy_run_raises_no_alarm_and_its_roles_and_setting_are_found(train, logdir):
    run, state = train(train_step, first_state(), sentences(60))
    assert (run.status, run.forecasts, state.step) == ("finite", [], 60)
    expected = {"framework": "jax", "optimizer": "Adam", "learning_rate": 3e-3, "epsilon": 1e-8, "batch_size": 4}
    assert run.setting.items() >= (expected | {"dtype_policy": "float32", "compiled": True}).items()
    roles = {(tensor.name, tensor.role) for record in bulk_records(logdir, Catalogue) for tensor in record.tensors}
    assert roles >= {
        ("loss", "loss"),
        ("accuracy", "metric"),
        ("state/params/attention/Dense_0/kernel", "weight"),
        ("state/params/attention/Dense_0/kernel", "gradient"),
        ("state/opt_state/1/0/nu/Embed_0/embedding", "slot"),
        ("state/batch_stats/norm/var", "state"),
    }
    assert {name for name, role in roles if role == "gradient"} == {name for name, role in roles if role == "weight"}


def test_a_fully_masked_row_is_found_by_module_line_and_row(train):
    given = sentences(9)
    given[6]["tokens"][2] = 0
    with pytest.raises(tb_nanplugin.NonFiniteError) as caught:
        train(train_step, first_state(), given, on_nan="raise")
    origin, state = caught.value.origin, caught.value.state
    assert (origin.step, origin.tensor, origin.phase, origin.op) == (6, "Classifier/attention", "forward", "sub")
    assert (origin.rows, origin.source.line) == ([2], line_of(Attention, "nn.softmax"))
    assert "every position of this row is masked" in str(caught.value)
    assert (type(state), state.step, is_finite((state.params, state.opt_state, state.batch_stats))) == (State, 6, True)


def optax_step(optimizer, activation):
    @jax.jit
    def step(state, batch):
        loss, gradients = jax.value_and_grad(loss_with(activation))(state["params"], batch)
        updates, opt_state = optimizer.update(gradients, state["opt_state"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}, loss

    return step, {"params": weights(), "opt_state": optimizer.init(weights())}


def test_the_gradient_is_seen_before_clipping_spreads_it(train):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1e-3))
    run, _ = train(*optax_step(optimizer, take_root), batches(at=2), replay=False)
    assert place(run) == (2, "state/params/w1", "backward", None)


@pytest.mark.parametrize(
    ("optimizer", "reason"),
    [
        (optax.apply_if_finite(optax.adam(1e-3), 5), "loss_scale"),
        (optax.chain(optax.zero_nans(), optax.sgd(1e-3)), "absorbed"),
    ],
)
def test_a_gradient_that_optax_keeps_out_is_harmless(train, optimizer, reason):
    run, _ = train(*optax_step(optimizer, take_root), batches(at=2), on_nan="raise")
    assert (run.status, run.harmless[0].reason) == ("benign", reason)


def scaled_step(activation, scale):
    @jax.jit
    def step(state, batch):
        def in_half_precision(params):
            half = jax.tree.map(lambda leaf: leaf.astype(jnp.float16), (params, batch))
            return loss_with(activation)(*half).astype(jnp.float32)

        scaler, is_fine, loss, gradients = state["scaler"].value_and_grad(in_half_precision)(state["params"])
        params = jax.tree.map(lambda w, g: jnp.where(is_fine, w - 1e-3 * g, w), state["params"], gradients)
        return {"params": params, "scaler": scaler}, {"loss": loss, "norm": optax.tree.norm(gradients)}

    return step, {"params": weights(), "scaler": dynamic_scale.DynamicScale(scale=scale, growth_interval=1)}


def test_a_loss_scale_that_settles_is_benign_and_one_that_collapses_is_not(train):
    run, _ = train(*scaled_step(jnp.tanh, 2.0**22), batches(40), on_nan="raise")
    assert (run.status, run.forecasts, run.setting["dtype_policy"]) == ("benign", [], "mixed_float16")
    run, _ = train(*scaled_step(take_root, 1.0), batches(45, at=range(5, 45)))
    assert (run.status, *place(run)) == ("failed", 5, "take_root", "backward", "div")


class Regressor(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(4, 6, use_bias=False, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(6, 1, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(jnp.log(jnp.abs(self.hidden(x)))))[:, 0]


@pytest.mark.parametrize("on_nan", ["continue", "skip"])
def test_nnx_modules_that_are_updated_in_place(logdir, on_nan):
    @nnx.jit
    def step(model, optimizer, metrics, batch):
        loss, gradients = nnx.value_and_grad(lambda model: jnp.mean((model(batch["x"]) - batch["y"]) ** 2))(model)
        optimizer.update(model, gradients)
        metrics.update(loss=loss)

    model, inner = Regressor(nnx.Rngs(0)), step.jitted_fn
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))
    with tb_nanplugin.watch(logdir, on_nan=on_nan) as watcher:
        watched = watcher.wrap(step)
        for batch in batches(at=3):
            watched(model, optimizer, metrics, batch)
    run = report(logdir)
    assert (*place(run), run.origin.rows, causes(run)) == (
        3,
        "Regressor",
        "forward",
        "log",
        [5],
        ["log_or_division_at_zero"],
    )
    assert (is_finite(nnx.state(model, nnx.Param)), optimizer.step[...]) == (
        (True, 5) if on_nan == "skip" else (False, 6)
    )
    roles = {(tensor.name, tensor.role) for record in bulk_records(logdir, Catalogue) for tensor in record.tensors}
    assert roles >= {("model/head/kernel", "weight"), ("metrics/loss/total", "metric"), ("loss", "loss")}
    assert step.jitted_fn is inner
