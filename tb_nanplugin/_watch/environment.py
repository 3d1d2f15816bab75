"""What the process can tell about where it runs."""

from __future__ import annotations

import json
import os
import platform
import sys

import numpy as np

from tb_nanplugin._records.model import Scalar

_RANK_AND_SIZE = (("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))
_LIBRARIES = ("tensorflow", "keras", "tf_keras", "torch", "jax", "flax", "optax", "transformers", "lightning")


def launcher_rank() -> int | None:
    """This worker's number among several, where a launcher has announced it."""
    try:
        for rank, size in _RANK_AND_SIZE:
            if int(os.environ.get(size, 1)) > 1:
                return int(os.environ[rank])
        config = json.loads(os.environ.get("TF_CONFIG", "{}"))
        chiefs, workers = (len(config["cluster"].get(job, ())) for job in ("chief", "worker"))
        offset = {"chief": 0, "worker": chiefs}[config["task"]["type"]]
        return offset + int(config["task"]["index"]) if chiefs + workers > 1 else None
    except (KeyError, ValueError, TypeError, AttributeError):
        return None


def library_versions() -> dict[str, Scalar]:
    """Of the libraries that the program has imported."""
    versions: dict[str, Scalar] = {"python": platform.python_version(), "numpy": np.__version__}
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    return versions
