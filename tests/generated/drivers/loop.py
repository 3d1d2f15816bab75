"""The training loop that the plain drivers share, once for the twin and once under the watcher."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

import tb_nanplugin
from tests.generated.data import make_batch
from tests.generated.oracle.diary import Diary, Variables
from tests.generated.oracle.truth import Ending
from tests.generated.program import Program


class RolloutError(ValueError):
    """The program itself has refused a NaN."""


class Trainer(Protocol):
    """A trainer holds one attempt's model and optimizers. It is given a diary if it is the twin."""

    def __init__(self, program: Program, diary: Diary | None) -> None: ...

    def watch(self, logdir: str, **options: Any) -> contextlib.AbstractContextManager: ...

    def train(self, step: int, x: np.ndarray, y: np.ndarray) -> None: ...

    def validate(self, x: np.ndarray, y: np.ndarray) -> None: ...

    def variables(self) -> Variables: ...

    def save(self) -> Any: ...

    def restore(self, saved: Any) -> None: ...


@dataclass(frozen=True)
class PlainDriver:
    """The driver runs a program whose loop is the user's own."""

    trainer: type[Trainer]

    def run_twin(self, program: Program, diary: Diary) -> None:
        trainer = self.trainer(program, diary)
        for step in range(program.steps):
            saved, raised = trainer.save(), False
            diary.begin(step, "train")
            try:
                trainer.train(step, *make_batch(program, step))
            except RolloutError:
                raised = True
            if diary.end(trainer.variables(), raised):
                trainer.restore(saved)
                diary.put_back(trainer.variables())
            if not diary.must_halt and program.validates_after(step + 1):
                diary.begin(step + 1, "validation")
                trainer.validate(*make_batch(program, step + 1, "validation"))
                diary.end(trainer.variables())
            if diary.must_halt:
                return

    def run_watched(self, program: Program, logdir: str) -> Ending:
        trainer, steps, error = self.trainer(program, None), 0, None
        try:
            replay = "auto" if program.replay else False
            with trainer.watch(logdir, on_nan=program.on_nan, replay=replay, every=program.every):
                for steps in range(1, program.steps + 1):
                    trainer.train(steps - 1, *make_batch(program, steps - 1))
                    if program.validates_after(steps):
                        trainer.validate(*make_batch(program, steps, "validation"))
        except (tb_nanplugin.NonFiniteError, RolloutError) as caught:
            error = type(caught).__name__
        return Ending(trainer.variables(), steps, error)
