"""The Flax models of benchmarks/jax_cost.py, each with an Adam step that donates its state."""

from __future__ import annotations

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training import train_state


class Mlp(nn.Module):
    width: int = 1024

    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            x = nn.relu(nn.Dense(self.width)(x))
        return nn.Dense(10)(x)


class Cnn(nn.Module):
    widths: tuple[int, ...] = (32, 64, 128)

    @nn.compact
    def __call__(self, x):
        for width in self.widths:
            x = nn.BatchNorm(use_running_average=False)(nn.Conv(width, (3, 3))(x))
            x = nn.max_pool(nn.relu(x), (2, 2), (2, 2))
        return nn.Dense(10)(x.mean((1, 2)))


class Transformer(nn.Module):
    blocks: int = 3
    width: int = 256
    dtype: str = "float32"

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(1000, self.width)(tokens)
        for _ in range(self.blocks):
            x += nn.MultiHeadDotProductAttention(self.width // 64, dtype=self.dtype)(nn.LayerNorm()(x))
            hidden = nn.gelu(nn.Dense(4 * self.width, dtype=self.dtype)(nn.LayerNorm()(x)))
            x += nn.Dense(self.width, dtype=self.dtype)(hidden)
        return nn.Dense(10)(x.mean(1))


class State(train_state.TrainState):
    batch_stats: dict


_RANDOM = np.random.default_rng(0)
MODELS = {
    "MLP 3×1024, batch 256": (Mlp(), (256, 1024)),
    "CNN 32-64-128, 32 images": (Cnn(), (32, 32, 32, 3)),
    "transformer 3×256, 16×64 tokens": (Transformer(), (16, 64)),
}
WIDE_MODELS = {"MLP 3×2048, batch 256": (Mlp(2048), (256, 2048))}
"""On a CPU, their arrays outweigh the rest of the process."""
LARGE_MODELS = {
    "MLP 3×8192, batch 4096": (Mlp(8192), (4096, 8192)),
    "CNN 64-128-256-512, 128 images of 224²": (Cnn((64, 128, 256, 512)), (128, 224, 224, 3)),
    "transformer 12×768, 16×1024 tokens": (Transformer(12, 768, "bfloat16"), (16, 1024)),
}


def build(name):
    """A jitted step, its first state, and a batch."""
    model, shape = (MODELS | WIDE_MODELS | LARGE_MODELS)[name]
    is_text = isinstance(model, Transformer)
    x = _RANDOM.integers(1000, size=shape, dtype=np.int32) if is_text else _RANDOM.standard_normal(shape, np.float32)
    variables = jax.jit(model.init)(jax.random.key(0), x)
    state = State.create(
        apply_fn=model.apply,
        params=variables["params"],
        tx=optax.adam(1e-5),
        batch_stats=variables.get("batch_stats", {}),
    )

    def step(state, batch):
        def loss_of(params):
            given = {"params": params, "batch_stats": state.batch_stats}
            logits, changed = state.apply_fn(given, batch["x"], mutable=["batch_stats"])
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean(), changed

        (loss, changed), gradients = jax.value_and_grad(loss_of, has_aux=True)(state.params)
        return state.apply_gradients(grads=gradients, batch_stats=changed["batch_stats"]), loss

    batch = {"x": x, "y": _RANDOM.integers(10, size=len(x), dtype=np.int32)}
    return jax.jit(step, donate_argnums=0), state, jax.device_put(batch)
