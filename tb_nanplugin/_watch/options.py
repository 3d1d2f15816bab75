"""The options that `watch` and the callbacks share."""

from __future__ import annotations

import argparse
import dataclasses
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from tb_nanplugin._records.paths import as_logdir

OnNan = Literal["continue", "stop", "raise", "skip"]
ReplayOption = Literal["auto"] | bool

REPLAY_BUDGET_BYTES = 1 << 30
"""The largest copy of the weights, per device, that `replay="auto"` will hold."""


@dataclass
class Options:
    logdir: Any
    on_nan: OnNan = "continue"
    initial_step: int | None = None
    hparams: Any = None
    replay: ReplayOption = "auto"
    capsule: bool = False

    def __post_init__(self) -> None:
        self.logdir = as_logdir(self.logdir)
        if self.on_nan not in get_args(OnNan):
            raise ValueError(f'on_nan= got {self.on_nan!r}; give "continue", "stop", "raise" or "skip"')
        if self.initial_step is not None:
            self.initial_step = as_step(self.initial_step, "initial_step=")
        if self.replay != "auto" and not isinstance(self.replay, bool):
            raise ValueError(f'replay= got {self.replay!r}; give "auto", True or False')
        if not isinstance(self.capsule, bool):
            raise TypeError(f"capsule= got {self.capsule!r}; give True or False")
        if self.capsule and self.replay is False:
            raise ValueError("capsule=True saves what the replay keeps, but got replay=False; leave replay= out")
        if isinstance(self.hparams, argparse.Namespace) or dataclasses.is_dataclass(self.hparams):
            self.hparams = vars(self.hparams)
        if self.hparams is not None and not isinstance(self.hparams, Mapping):
            raise TypeError(f'hparams= got a {type(self.hparams).__name__}; give a dict, as in {{"lr": 0.01}}')

    @property
    def guards(self) -> bool:
        """Whether a harmful step must be kept from the variables."""
        return self.on_nan != "continue"


def as_step(value: Any, subject: str) -> int:
    try:
        step = operator.index(value.numpy() if hasattr(value, "numpy") else value)
    except TypeError:
        raise TypeError(f"{subject} got {value!r}; give a whole number") from None
    if not 0 <= step < 2**63:
        raise ValueError(f"{subject} got {step}; steps count from 0")
    return step
