"""Faults from public bug reports, rewritten in small. Each gets its op, its line and a remedy, and the remedy works."""

import functools

import jax.numpy as jnp
import pytest

from tests.on_jax.toys import batches, causes, step_with, weights


def unsquash(hidden, mended):
    """Cloning takes the inverse tanh of an expert's action that lies on its bound (rail-berkeley/hil-serl#6)."""
    action = 1 - jnp.tanh(hidden) / 2
    return jnp.arctanh(jnp.clip(action, -1 + 1e-6, 1 - 1e-6) if mended else action)


def log_determinant(hidden, mended):
    """A wave function takes the log-determinant of a singular matrix (google-deepmind/ferminet#5)."""
    matrices = hidden[:, :4].reshape(-1, 2, 2) * jnp.array([[2.0, 0.1], [0.1, 2.0]])
    return hidden + jnp.linalg.slogdet(matrices + 1e-2 * mended * jnp.eye(2))[1][:, None] / 100


@pytest.mark.parametrize(
    ("function", "code", "cause"),
    [(unsquash, "jnp.arctanh(", "outside_domain"), (log_determinant, "slogdet(", "singular_matrix")],
    ids=["unsquash", "log_determinant"],
)
def test_report(train, function, code, cause):
    run, _ = train(step_with(functools.partial(function, mended=False)), weights(), batches(4, at=2))
    assert (run.origin.step, run.origin.rows, causes(run)) == (2, [5], [cause])
    assert code in run.origin.source.code
    run, _ = train(step_with(functools.partial(function, mended=True), rate=1e-9), weights(), batches(4, at=2))
    assert run.origin is None
