"""The oldest releases that the adapters are tested with. docs/support.md lists them."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable

_OLDEST = {
    "torch": ("PyTorch", (2, 6)),
    "jax": ("JAX", (0, 7)),
    "tensorflow": ("TensorFlow", (2, 18)),
    "keras": ("Keras", (3, 8)),
    "tf_keras": ("tf_keras", (2, 18)),
    "transformers": ("Transformers", (4, 46)),
    "lightning": ("Lightning", (2, 4)),
    "pytorch_lightning": ("Lightning", (2, 4)),
}


class UnsupportedVersionError(RuntimeError):
    """A library is too old for `on_nan` to be relied on."""


def too_old(packages: Iterable[str]) -> str | None:
    """A sentence about the first of these imported packages that is older than supported."""
    for package in packages:
        version = str(getattr(sys.modules.get(package), "__version__", ""))
        if package in _OLDEST and (found := re.match(r"(\d+)\.(\d+)", version)):
            name, oldest = _OLDEST[package]
            if (int(found[1]), int(found[2])) < oldest:
                return f"{name} {version} is not supported; upgrade it to {oldest[0]}.{oldest[1]} or newer"
    return None
