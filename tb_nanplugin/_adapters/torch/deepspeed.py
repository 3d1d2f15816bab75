"""Shows DeepSpeed's ZeRO as an ordinary optimizer of the model's own weights.

ZeRO gives the real optimizer flat float32 shards and steps it group by group, so that one's hooks tell nothing.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

import torch
from torch import nn

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._watch.patching import patched

StepHook = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class DeepSpeedZero:
    """This stands for ZeRO's optimizer of stage 1 or 2."""

    def __init__(self, zero: Any) -> None:
        if not hasattr(zero, "single_partition_of_fp32_groups"):
            raise TypeError(
                f"DeepSpeed's {type(zero).__name__} keeps the weights where they cannot be read; use ZeRO stage 1 or 2"
            )
        self.optimizer: torch.optim.Optimizer = zero.optimizer
        self._zero, self._patch = zero, contextlib.ExitStack()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        groups = zip(self.optimizer.param_groups, self._zero.bit16_groups, strict=False)
        return [group | {"params": weights, "param_names": None} for group, weights in groups]

    @property
    def state(self) -> dict[Any, Any]:
        """This rank's part of each weight's slots, to read. To undo an update, the whole shards are copied instead."""
        shards = self._zero.single_partition_of_fp32_groups
        state: dict[Any, Any] = {"shards": dict(enumerate(shards))}
        for shard, weights in zip(shards, self._zero.bit16_groups, strict=True):
            slots = self.optimizer.state.get(shard, {}).items()
            flat = {key: slot for key, slot in slots if getattr(slot, "shape", None) == shard.shape}
            for weight in weights:
                if part := internals.part_in_shard(weight):
                    state[weight] = MappingProxyType({key: slot[part] for key, slot in flat.items()})
        return state

    @property
    def has_skipped(self) -> bool:
        """Whether the last `step` found bad gradients and changed nothing, as it also does with no loss scale."""
        return bool(self._zero.overflow)

    def surround_step(self, before: StepHook, after: StepHook) -> DeepSpeedZero:
        """Until `remove`."""
        own_step = self._zero.step

        def step(*args: Any, **kwargs: Any) -> Any:
            before(self, (), {})
            result = own_step(*args, **kwargs)
            after(self, (), {})
            return result

        self._patch.enter_context(patched(self._zero, "step", step))
        return self

    def remove(self) -> None:
        self._patch.close()


def zero_in(given: Any) -> DeepSpeedZero | None:
    """Accelerate and Lightning put wrappers of their own around it."""
    while given is not None:
        if type(given).__module__.startswith("deepspeed.runtime.") and hasattr(given, "optimizer"):
            return DeepSpeedZero(given)
        given = getattr(given, "optimizer", None)
    return None


def is_engine(module: nn.Module) -> bool:
    """The engine's `forward` prepares the backward pass, so a replay must call only the model inside."""
    engines = sys.modules.get("deepspeed.runtime.engine")
    return engines is not None and isinstance(module, getattr(engines, "DeepSpeedEngine", ()))
