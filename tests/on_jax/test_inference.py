"""Functions with no gradient, `explain`, and capsules, in the forms that only JAX has."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import tb_nanplugin
from tests.on_jax.toys import assert_same, causes, report

TABLE = jnp.array([[1.0, 2.0], [0.5, 1.0], [100.0, 1.0]])


def test_a_decoder_that_consumes_its_cache_is_replayed_as_it_was(logdir):
    @functools.partial(jax.jit, donate_argnums=1)
    def decode(params, cache, tokens):
        cache = {"sum": cache["sum"] + params["table"][tokens]}
        return jnp.exp(cache["sum"]), cache

    cache = {"sum": jnp.zeros((2, 3, 2))}
    with tb_nanplugin.watch(logdir, on_nan="stop") as watcher:
        watched = watcher.wrap(decode)
        for call, last in enumerate([0, 1, 2, 0]):
            watcher.note(prompt=call)
            _, cache = watched({"table": TABLE}, cache, np.array([[0, 1, 0], [1, 0, last]]))
    origin = report(logdir).origin
    assert (call, origin.batch, origin.op, origin.rows, origin.position) == (2, 3, "exp", [1], 2)
    assert origin.notes == {"prompt": 2}


def test_classes_are_judged_by_the_scores_that_they_were_chosen_from(logdir):
    with tb_nanplugin.watch(logdir) as watcher:
        watcher.wrap(jax.jit(lambda x: jnp.exp(x).argmax(-1)))(TABLE)
    origin = report(logdir).origin
    assert (origin.watched_tensor, origin.op, origin.rows) == ("scores", "exp", [2])


def test_a_call_that_cannot_be_judged_says_so(logdir):
    with tb_nanplugin.watch(logdir) as watcher:
        watcher.wrap(jax.jit(lambda x: jnp.exp(x) > 1))(TABLE)
    assert "is not judged" in report(logdir).limits[0]


def test_weights_that_are_bad_are_not_called_bad_data(logdir):
    with tb_nanplugin.watch(logdir) as watcher:
        watcher.wrap(jax.jit(lambda params, x: x @ params["w"]))({"w": TABLE * np.nan}, jnp.ones((4, 3)))
    assert (report(logdir).origin.tensor, causes(report(logdir))) == ("params/w", ["bad_start"])


@pytest.mark.parametrize("compile_", [jax.jit, lambda function: function], ids=["jit", "plain"])
def test_a_result_that_is_shaped_like_the_argument_is_no_state(logdir, compile_):
    with pytest.raises(tb_nanplugin.NonFiniteError) as raised, tb_nanplugin.watch(logdir, on_nan="raise") as watcher:
        watcher.wrap(compile_(lambda x: jnp.exp(x)))(TABLE)
    assert (raised.value.origin.inference, raised.value.origin.op, raised.value.origin.rows) == (True, "exp", [2])


def test_explain_follows_python_that_looks_at_the_values():
    def mean_of_large(x, least):
        large = jax.nn.relu(x)[x > least]
        return large.mean() if float(x.sum()) else 0.0

    found = tb_nanplugin.explain(mean_of_large, TABLE, least=200)
    assert (causes(found), found.origin.source.code[:19]) == (["too_few_elements"], "return large.mean()")
    assert tb_nanplugin.explain(mean_of_large, TABLE, least=0).status == "finite"
    with pytest.raises(TypeError, match="incompatible shapes"):
        tb_nanplugin.explain(lambda x: x + x.T, TABLE)


def test_explain_goes_by_what_the_compiled_function_returns():
    def chosen(x):
        return jax.nn.one_hot(1, 3) * jnp.log(x)

    assert tb_nanplugin.explain(chosen, jnp.arange(3.0)).origin.op == "log"
    assert jnp.isfinite(jax.jit(chosen)(jnp.arange(3.0))).all()
    assert tb_nanplugin.explain(jax.jit(chosen), jnp.arange(3.0)).status == "benign"


def test_explain_leaves_a_module_of_nnx_alone_and_sees_the_state_that_it_writes():
    norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    found = tb_nanplugin.explain(norm, jnp.array([[1e20, 1.0], [-1e20, 2.0]]))
    assert (found.status, found.origin.kind) == ("failed", "+inf")
    np.testing.assert_array_equal(norm.var[...], [1, 1])
    assert tb_nanplugin.explain(lambda x: norm(x), TABLE).status == "unknown"


def test_a_capsule_gives_back_a_train_state_with_keys_narrow_dtypes_and_static_arguments(logdir):
    def first_state():
        params = {"w": jnp.ones(2, jnp.bfloat16)}
        return TrainState.create(
            apply_fn=lambda params, x: jnp.log(x @ params["w"]), params=params, tx=optax.sgd(0.1, 0.5)
        )

    @functools.partial(jax.jit, static_argnames="scale")
    def step(state, batch, key, scale):
        def loss(params):
            return scale * (state.apply_fn(params, batch["x"][0]) * jax.random.uniform(key)).mean()

        value, gradients = jax.value_and_grad(loss)(state.params)
        return state.apply_gradients(grads=gradients), value

    states = [first_state()]
    with tb_nanplugin.watch(logdir, capsule=True) as watcher:
        watched = watcher.wrap(step)
        for x in (TABLE, -TABLE):
            states.append(watched(states[-1], {"x": (x.astype(jnp.bfloat16),)}, jax.random.key(7), scale=2)[0])
    capsule = tb_nanplugin.load_capsule(logdir)
    assert (capsule.lacks, capsule.kwargs, capsule.args[1]["x"][0].dtype) == (None, {"scale": 2}, jnp.bfloat16)
    assert capsule.args[2] == jax.random.key(7) and set(capsule.args[0]) == {"step", "params", "opt_state"}
    assert_same(jax.tree.leaves(capsule.restore(first_state())), jax.tree.leaves(states[1]))
    assert tb_nanplugin.explain(step, *capsule.args, **capsule.kwargs).origin.op == "log"


def test_a_capsule_restores_modules_of_nnx_in_place(logdir):
    def build(seed):
        model = nnx.Linear(2, 1, rngs=nnx.Rngs(seed))
        return model, nnx.Optimizer(model, optax.sgd(0.1, 0.5), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda model: jnp.sqrt(model(x) ** 2 * x[:, :1]).mean())(model)
        optimizer.update(model, gradients)
        return loss

    trained, again = build(0), build(1)
    with tb_nanplugin.watch(logdir, capsule=True, on_nan="skip") as watcher:
        watched = watcher.wrap(step)
        for x in (TABLE, -TABLE):
            watched(*trained, x)
    capsule = tb_nanplugin.load_capsule(logdir)
    capsule.restore(*again)
    assert_same(jax.tree.leaves(again), jax.tree.leaves(trained))
    assert tb_nanplugin.explain(step, *capsule.args).origin.op == "sqrt"
    assert_same(jax.tree.leaves(again), jax.tree.leaves(trained))
