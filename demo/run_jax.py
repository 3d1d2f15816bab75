"""A Flax text classifier meets an empty sentence: all its attention scores are masked, and their softmax is NaN."""

from __future__ import annotations

import functools
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

import tb_nanplugin

WORDS, LENGTH, BATCH, STEPS = 50, 12, 16, 120
EMPTY_SENTENCE = 1403


class Pooling(nn.Module):
    @nn.compact
    def __call__(self, vectors, is_word):
        scores = jnp.where(is_word, nn.Dense(1, name="score")(vectors)[..., 0], -jnp.inf)
        shares = nn.softmax(tb_nanplugin.probe("scores", scores, expected="-inf"))
        return jnp.einsum("bt,btd->bd", shares, vectors)


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        pooled = Pooling(name="pooling")(nn.Embed(WORDS, 16, name="embedding")(tokens), tokens > 0)
        return nn.Dense(2, name="head")(pooled)


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, tokens, labels):
    def batch_loss(params):
        logits = state.apply_fn({"params": params}, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, gradients = jax.value_and_grad(batch_loss)(state.params)
    return state.apply_gradients(grads=gradients), loss


def train(logdir):
    random = np.random.default_rng(0)
    lengths = random.integers(3, LENGTH, STEPS * BATCH)
    lengths[EMPTY_SENTENCE] = 0
    tokens = random.integers(1, WORDS, (len(lengths), LENGTH)) * (np.arange(LENGTH) < lengths[:, None])
    labels = (tokens == 7).any(1).astype(np.int32)

    model = Classifier()
    params = jax.jit(model.init)(jax.random.key(0), tokens[:BATCH])["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-2))
    with tb_nanplugin.watch(logdir) as watcher:
        step = watcher.wrap(train_step)
        for rows in np.arange(len(tokens)).reshape(STEPS, BATCH):
            watcher.note(sentence=rows)
            state, _ = step(state, tokens[rows], labels[rows])


if __name__ == "__main__":
    train(sys.argv[1] if len(sys.argv) > 1 else "logs/jax")
