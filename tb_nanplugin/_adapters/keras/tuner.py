"""Gives each trial of KerasTuner a run of its own, in the directories that it gives to Keras's `TensorBoard`."""

from __future__ import annotations

import re
import weakref
from typing import Any

from tb_nanplugin._adapters.keras.internals import Model

Trial = Any

_models_of: weakref.WeakKeyDictionary[Trial, list[weakref.ref[Model]]] = weakref.WeakKeyDictionary()
"""Each execution of a trial builds a model. They are counted here, since each also gets a new copy of the callback."""


def directory_of(trial: Trial, model: Model) -> str:
    models = _models_of.setdefault(trial, [])
    if not any(earlier() is model for earlier in models):
        models.append(weakref.ref(model))
    execution = next(number for number, earlier in enumerate(models) if earlier() is model)
    return f"{trial.trial_id}/execution{execution}"


def names_trial(logdir: str, trial: Trial) -> bool:
    """Whether the user has put the trial's id into one of the last two parts of the path."""
    return trial.trial_id in re.findall("[0-9]+", "/".join(logdir.split("/")[-2:]))
