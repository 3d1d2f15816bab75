"""What an op depends on besides its arguments: grad mode, autocast and the random generators."""

from __future__ import annotations

import contextlib
import functools
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

_RANDOM = re.compile("rand|dropout|^normal_?$|bernoulli|uniform|gumbel|poisson|exponential|rrelu|gamma|dirichlet")


class RandomState:
    """A snapshot of the global random generators."""

    def __init__(self, accelerators: Sequence[torch.device]) -> None:
        self.parts = {
            "host": torch.get_rng_state(),
            "devices": {str(device): torch.get_device_module(device).get_rng_state(device) for device in accelerators},
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
        }

    def restore(self) -> None:
        restore_random_state(self.parts)


def restore_random_state(parts: Mapping[str, Any]) -> None:
    """A capsule may name a device that this machine lacks."""
    torch.set_rng_state(parts["host"])
    for name, state in parts["devices"].items():
        device = torch.device(name)
        if (device.index or 0) < (backend := torch.get_device_module(device)).device_count():
            backend.set_rng_state(state, device)
    random.setstate(parts["python"])
    np.random.set_state(parts["numpy"])


class Ambient(NamedTuple):
    """The ambient state in which a call was made."""

    grad_enabled: bool
    autocast: dict[str, Any]
    random_state: RandomState | None

    @classmethod
    def now(cls, accelerators: Sequence[torch.device], with_random_state: bool) -> Ambient:
        autocast = {}
        for kind in ("cpu", *map(attrgetter("type"), accelerators)):
            autocast[kind] = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return cls(torch.is_grad_enabled(), autocast, RandomState(accelerators) if with_random_state else None)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
            for kind, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False))
            if self.random_state:
                self.random_state.restore()
            yield


@functools.lru_cache(maxsize=1024)
def is_random(op: str) -> bool:
    return bool(_RANDOM.search(op))
