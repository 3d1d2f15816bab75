"""What an op depends on besides its arguments: grad mode, autocast and the random generators."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from tb_nanplugin._adapters.torch.internals import is_any_autocast_on

_RANDOM = re.compile("rand|dropout|^normal_?$|bernoulli|uniform|gumbel|poisson|exponential|rrelu|gamma|dirichlet")


_TWISTER_BYTES = 624 * 4 + 4
"""Of a Mersenne Twister: its words, and its place in them."""
_PYTHON_GENERATOR: Any = random.getstate.__self__  # type: ignore[attr-defined]


class _LastState:
    """To ask a Mersenne Twister for its state takes as long as a small model's pass. Its bytes tell when to ask."""

    def __init__(self, ask: Callable[[], Any]) -> None:
        self._ask = ask
        self._last: tuple[Any, Any] = (None, None)

    def unless_changed(self, sign: Any) -> Any:
        seen, state = self._last
        if sign is None or sign != seen:
            self._last = (sign, state := self._ask())
        return state

    def forget(self) -> None:
        self._last = (None, None)


_python_state = _LastState(random.getstate)
_numpy_state = _LastState(functools.partial(np.random.get_state, legacy=False))


def _python_now() -> Any:
    words = ctypes.string_at(id(_PYTHON_GENERATOR) + object.__basicsize__, _TWISTER_BYTES)
    return _python_state.unless_changed((words, _PYTHON_GENERATOR.gauss_next))


def _numpy_now() -> Any:
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    is_twister = type(generator) is np.random.MT19937
    state = _numpy_state.unless_changed(
        ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES) if is_twister else None
    )
    if state["has_gauss"]:  # A normal value in store is taken without a trace.
        _numpy_state.forget()
    return state


class RandomState:
    """A snapshot of the global random generators."""

    def __init__(self, accelerators: Sequence[torch.device]) -> None:
        self.parts = {
            "host": torch.get_rng_state(),
            "devices": {str(device): torch.get_device_module(device).get_rng_state(device) for device in accelerators},
            "python": _python_now(),
            "numpy": _numpy_now(),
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
        if not (accelerators or with_random_state or is_any_autocast_on()):
            return _ON_HOST[torch.is_grad_enabled()]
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


_ON_HOST = {grad_enabled: Ambient(grad_enabled, {"cpu": None}, None) for grad_enabled in (False, True)}


@functools.lru_cache(maxsize=1024)
def is_random(op: str) -> bool:
    return bool(_RANDOM.search(op))
