"""What the process can tell about where it runs."""

from __future__ import annotations

import json
import os
import platform
import sys
from typing import NamedTuple

import numpy as np

from tb_nanplugin._records.model import Scalar

_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
)
_LIBRARIES = ("tensorflow", "keras", "tf_keras", "torch", "jax", "flax", "optax", "transformers", "lightning")


class Worker(NamedTuple):
    """One process's place in a job. All is None in a job of one."""

    rank: int | None = None
    ranks: int | None = None
    local_ranks: int | None = None


def launched_worker() -> Worker:
    """As a launcher has announced it."""
    try:
        for rank, size, local in _LAUNCHERS:
            if int(os.environ.get(size, 1)) > 1:
                local_ranks = int(os.environ[local]) if local in os.environ else None
                return Worker(int(os.environ[rank]), int(os.environ[size]), local_ranks)
        config = json.loads(os.environ.get("TF_CONFIG", "{}"))
        chiefs, workers = (len(config["cluster"].get(job, ())) for job in ("chief", "worker"))
        offset = {"chief": 0, "worker": chiefs}[config["task"]["type"]]
        return Worker(offset + int(config["task"]["index"]), chiefs + workers) if chiefs + workers > 1 else Worker()
    except (KeyError, ValueError, TypeError, AttributeError):
        return Worker()


def library_versions() -> dict[str, Scalar]:
    """Of the libraries that the program has imported."""
    versions: dict[str, Scalar] = {"python": platform.python_version(), "numpy": np.__version__}
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    return versions
