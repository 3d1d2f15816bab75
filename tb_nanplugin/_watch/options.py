"""The options that `watch` and the callbacks share."""

from __future__ import annotations

import fnmatch
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from tb_nanplugin._records.kinds import parse_expected
from tb_nanplugin._records.paths import as_logdir
from tb_nanplugin._watch.plain import fields_of

OnNan = Literal["continue", "stop", "raise", "skip"]
ReplayOption = Literal["auto"] | bool
Every = Literal["auto"] | int
Expected = Mapping[str, str | Iterable[str]]


@dataclass
class Options:
    """They are checked when they are given, not when training is under way."""

    logdir: Any
    on_nan: OnNan = "continue"
    initial_step: int | None = None
    hparams: Any = None
    replay: ReplayOption = "auto"
    capsule: bool = False
    expected: Expected | None = None
    every: Every = "auto"
    _patterns: dict[str, int] = field(init=False, repr=False)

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
        if self.hparams is not None and fields_of(self.hparams) is None:
            raise TypeError(f'hparams= got a {type(self.hparams).__name__}; give a dict, as in {{"lr": 0.01}}')
        if not isinstance(self.every, str) or self.every != "auto":
            if isinstance(self.every, bool) or not hasattr(self.every, "__index__") or operator.index(self.every) < 1:
                raise ValueError(
                    f'every= got {self.every!r}; give "auto", or N from 1 up to read each Nth step in full'
                )
            self.every = operator.index(self.every)
        patterns = {} if self.expected is None else self.expected
        if not isinstance(patterns, Mapping) or not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError(
                f"expected= got {self.expected!r}; give a dict from patterns of names to kinds, "
                'as in {"episode_return": "nan", "*/mask": "-inf"}'
            )
        self._patterns = {pattern: parse_expected(kinds) for pattern, kinds in patterns.items()}

    def below(self, directory: str, hparams: Mapping[str, Any]) -> Options:
        """For one run of a sweep. The user's own hparams win."""
        merged = {**hparams, **(fields_of(self.hparams) or {})}
        return replace(self, logdir=f"{self.logdir}/{directory}", hparams=merged)

    def expected_in(self, name: str) -> int:
        """The kinds that `expected=` declares harmless in a tensor."""
        kinds = 0
        for pattern, declared in self._patterns.items():
            if pattern == name or fnmatch.fnmatchcase(name, pattern):  # A name may hold brackets.
                kinds |= declared
        return kinds


def as_step(value: Any, subject: str) -> int:
    try:
        step = operator.index(value.numpy() if hasattr(value, "numpy") else value)
    except TypeError:
        raise TypeError(f"{subject} got {value!r}; give a whole number") from None
    if not 0 <= step < 2**63:
        raise ValueError(f"{subject} got {step}; steps count from 0")
    return step
