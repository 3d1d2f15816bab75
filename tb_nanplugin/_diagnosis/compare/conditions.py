"""The conditions that can be put on the settings of some runs, each with the runs that meet it."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tb_nanplugin._records.model import Scalar

Settings = Mapping[str, Scalar]

_LABEL = re.compile(
    r"(^|[^a-z])(seed|random_state|timestamp|(run|job|trial|fold)(_?(id|name|number|index))?)$|^id$", re.IGNORECASE
)


def is_seed(key: str) -> bool:
    return key.lower().endswith(("seed", "random_state")) and is_label(key)


@functools.lru_cache(4096)
def is_label(key: str) -> bool:
    """Whether it only tells repeats apart. Failures may share a seed, but they follow its size only by accident."""
    return _LABEL.search(key) is not None


def value_text(value: Scalar) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


@dataclass(frozen=True)
class Condition:
    """A bound on one setting, or its value."""

    key: str
    relation: Literal["=", "≠", "≥", "≤"]
    value: Scalar

    def __str__(self) -> str:
        return f"{self.key} {self.relation} {value_text(self.value)}"

    def is_met_by(self, settings: Settings) -> bool:
        if self.key not in settings:
            return False
        value: Any = settings[self.key]
        if self.relation in ("=", "≠"):
            return bool(value == self.value) == (self.relation == "=")
        return is_number(value) and bool(value >= self.value if self.relation == "≥" else value <= self.value)


@dataclass(frozen=True)
class Column:
    """One setting that varies."""

    key: str
    recorded: np.ndarray
    """For each run, whether it has the setting."""
    conditions: list[Condition]
    met: np.ndarray
    """Conditions × runs."""
    chains: list[list[int]]
    """The conditions as series in which each is met by the runs of the one before and more: how many runs meet each."""
    partition: bytes
    """The same for settings that sort the runs alike, as the user's `lr` and the adapter's `learning_rate` do."""


def tabulate(runs: Sequence[Settings]) -> list[Column]:
    by_key: dict[str, dict[Any, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, settings in enumerate(runs):
        for key, value in settings.items():
            by_key[key][value].append(number)
    columns = (_column(key, having, len(runs)) for key, having in by_key.items() if len(having) > 1)
    return [column for column in columns if column]


def _column(key: str, having: dict[Any, list[int]], runs: int) -> Column | None:
    is_quantity = not is_label(key) and all(value is None or is_number(value) for value in having)
    if not is_quantity and all(len(numbers) == 1 for numbers in having.values()):
        return None  # Text that is unique to a run is its name.
    values = sorted(having, key=lambda value: (value is None, value)) if is_quantity else list(having)
    ranks = np.full(runs, -1)
    for rank, value in enumerate(values):
        ranks[having[value]] = rank
    equal, recorded = ranks == np.arange(len(values))[:, None], ranks >= 0
    chains = list((_bounds if is_quantity else _choices)(key, values, equal))
    return Column(
        key,
        recorded,
        [condition for conditions, _ in chains for condition in conditions],
        np.concatenate([met for _, met in chains]),
        [met.sum(axis=1).tolist() for _, met in chains],
        ranks.tobytes(),
    )


_Chain = tuple[list[Condition], np.ndarray]


def _choices(key: str, values: list[Any], equal: np.ndarray) -> Iterator[_Chain]:
    for value, met in zip(values, equal, strict=True):
        yield [Condition(key, "=", value)], met[None]
    if len(values) > 2 and not is_label(key):
        for value, others in zip(values, equal.any(axis=0) & ~equal, strict=True):
            yield [Condition(key, "≠", value)], others[None]


def _bounds(key: str, values: list[Any], equal: np.ndarray) -> Iterator[_Chain]:
    numbers = len(values) - (values[-1] is None)
    # A number that a single run has is only a point on a scale.
    is_choice = (equal.sum(axis=1) > 1).tolist()
    rising = list(range(numbers))
    for relation, order in ("≥", rising[::-1]), ("≤", rising):
        if relation == "≤" or numbers == len(values):
            order = order[:-1]  # The last bound would leave no run out, or would be the other direction's last.
        if order:
            conditions = [Condition(key, "≥" if relation == "≥" else "≤", values[rank]) for rank in order]
            if is_choice[order[0]]:
                conditions[0] = Condition(key, "=", values[order[0]])
            yield conditions, np.logical_or.accumulate(equal[order])
    for rank, value in enumerate(values):
        if value is None or (0 < rank < numbers - 1 and is_choice[rank]):
            yield [Condition(key, "=", value)], equal[rank : rank + 1]


def is_number(value: Any) -> bool:
    return type(value) in (int, float)
