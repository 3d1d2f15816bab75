"""What an adapter puts into a capsule, and what it gets back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from tb_nanplugin._records.model import Role

Folder = Literal["weights", "slots", "metrics", "seeds", "carried"]
_NOUNS = {"weights": "weight", "slots": "slot", "metrics": "metric variable", "seeds": "seed", "carried": "state"}


class SavedVariable(NamedTuple):
    """A variable as it was before a step."""

    name: str
    role: Role | Literal["seed", "carried"]
    """`carried` is state that the framework does not list among a model's weights, such as a stateful RNN's."""
    value: Any
    dtype: str | None = None
    """See `Stored.dtype`."""


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor in a structure. If its value is the very object that the batch or a variable has, it is saved once."""

    value: Any
    device: str | None = None
    requires_grad: bool = False
    dtype: str | None = None
    """One that NumPy lacks, such as bfloat16, where `value` holds the numbers as float32, as a loaded one does."""


@dataclass(frozen=True, eq=False)
class Fields:
    """An object in a structure that is nothing but its attributes. See `Restorer.may_build`."""

    cls: type
    values: Mapping[str, Any]


@dataclass(frozen=True)
class StepContents:
    """What a step was given. Arrays are whatever `numpy.asarray` takes.

    A structure is made of dicts, lists, tuples, dataclasses, `Fields`, `Stored`, NumPy arrays, numbers, text and None.
    """

    batch: Mapping[str, Any]
    variables: Sequence[SavedVariable]
    """In the order in which the model takes its weights back."""
    is_one_state: bool = False
    """The step takes them all in one argument, as in JAX."""
    framework: str | None = None
    """The adapter's package, such as `keras.on_jax`."""
    args: Sequence[Any] = ()
    """Like `kwargs`, structures that make the failing call: of the model, or of the step if that was wrapped."""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    targets: Mapping[str, Any] = field(default_factory=dict)
    """What else the loss was given."""
    ambient: Mapping[str, Any] = field(default_factory=dict)
    """What `restore` puts back beside the variables, such as the random state."""
    lacks: str | None = None
    """What is not as it was before the step, as a clause."""


@dataclass(frozen=True)
class SavedStep:
    """What a capsule holds for `Restorer.restore`. One without a manifest has no `ambient`, and no narrow dtypes."""

    path: str
    folders: Mapping[str, Mapping[str, np.ndarray]]
    """The variables by name, in the order in which they were saved."""
    ambient: Mapping[str, Any]
    """Its `Stored` have become tensors."""
    dtypes: Mapping[str, str]
    """By key, as in `slots/name`: see `Stored.dtype`."""

    def fit(
        self, folder: Folder, wanted: Sequence[tuple[str, Sequence[int]]], renames: bool = False
    ) -> list[np.ndarray]:
        """The array for each name and shape, or a ValueError that names the first mismatch.

        With `renames` the order decides where the names differ: Keras numbers a layer anew each time it is built.
        """
        saved, names, noun = self.folders.get(folder, {}), [name for name, _ in wanted], _NOUNS[folder]
        keys = list(saved) if renames and set(names) != set(saved) else names
        owner = "the optimizer" if folder == "slots" else "the model"
        for index, (name, shape) in enumerate(wanted):
            if index >= len(keys) or keys[index] not in saved:
                raise self.mismatch(f"{owner} has the {noun} {name}, and the capsule does not", owner)
            if (own := saved[keys[index]].shape) != tuple(shape):
                raise self.mismatch(f"{name} has the shape {list(shape)}, and {list(own)} in the capsule", owner)
        used = set(keys[: len(wanted)])
        if extra := next((name for name in saved if name not in used), None):
            raise self.mismatch(f"the capsule has the {noun} {extra}, and {owner} does not", owner)
        return [saved[key] for key in keys]

    def mismatch(self, difference: str, owner: str) -> ValueError:
        return ValueError(
            f"{self.path} does not fit: {difference}. Nothing was restored; build {owner} as it was in the run"
        )
