"""`watch`, and the watcher that it returns."""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import os
import sys
import weakref
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any

from tb_nanplugin._records.kinds import parse_expected
from tb_nanplugin._records.measure import as_numeric, measure
from tb_nanplugin._watch.attach import attach_to_models, attach_to_step
from tb_nanplugin._watch.options import Every, Expected, OnNan, Options, ReplayOption, as_step
from tb_nanplugin._watch.probes import check_name
from tb_nanplugin._watch.protocol import Adapter, NonFiniteError, StepFunction
from tb_nanplugin._watch.session import Session, StopTraining

_originals: weakref.WeakKeyDictionary[StepFunction, StepFunction] = weakref.WeakKeyDictionary()
"""Of the wrapped steps, which come back when a notebook's cell is run again."""


def watch(
    logdir: str | os.PathLike[str],
    model: Any = None,
    optimizer: Any = None,
    *,
    on_nan: OnNan = "continue",
    initial_step: int | None = None,
    hparams: Mapping[Any, Any] | None = None,
    replay: ReplayOption = "auto",
    capsule: bool = False,
    every: Every = "auto",
    expected: Expected | None = None,
) -> Watcher:
    """Watches a training loop, or arrays that you record, until the `with` block ends, or else until `close` or exit.

    Args:
        logdir: the run's directory. The records go into a directory of their own below it.
        model: a Keras model, `tf.Module` or `torch.nn.Module`, or a sequence of them. None for JAX and for arrays.
        optimizer: its optimizer, or a sequence of them. With no model, the tensors that it updates are watched.
        on_nan: what a harmful step leads to: "continue", "stop", "raise" or "skip".
        initial_step: the number of the first step of a resumed run, where the framework does not know it.
        hparams: settings to compare runs by.
        replay: whether to run a failing step again to find the op and the line. In Keras and JAX, "auto" does so
            unless a copy of the trained weights would take more than 1 GiB.
        capsule: whether to save the failing batch and the weights from before it in the logdir.
        every: in PyTorch, the first and each Nth step is read in full, and the others only where harm must show.
            "auto" spends about 1% of the time on it. The verdict on harm does not depend on it.
        expected: the kinds that are harmless in the tensors whose names match a shell-style pattern, as in
            `{"episode_return": "nan"}`.
    """
    options = Options(logdir, on_nan, initial_step, hparams, replay, capsule, expected, every)
    return Watcher(options, _listed(model), _listed(optimizer))


class Watcher:
    """What `watch` returns. Use it as a context manager, or call `close`. Entered again, it begins a new attempt."""

    def __init__(self, options: Options, models: list[Any], optimizers: list[Any]) -> None:
        self._options, self._models, self._optimizers = options, models, optimizers
        self._open()

    def _open(self) -> None:
        self._session = Session(self._options)
        self._recorded: set[tuple[str, str]] = set()
        self._early_notes: dict[str, Any] | None = None
        self._adapter: Adapter | None = None
        if self._models or self._optimizers:
            try:
                self._adapter = attach_to_models(self._session, self._models, self._optimizers)
            except BaseException:
                self._session.close(interrupted=True)
                raise
        self._pid = os.getpid()
        atexit.register(self._close_at_exit)

    def wrap(self, step: StepFunction, *, state: tuple[int, int] | None = None) -> StepFunction:
        """Returns the step function with the watching built in. Each call of it is one step.

        Args:
            step: a TensorFlow or JAX step function, compiled or not.
            state: in JAX, the index of the argument and of the output that carry the state from step to step.
        """
        self._require_open("wrap")
        if not callable(step):
            raise TypeError(f"wrap got a {type(step).__name__}; give the step function itself, without calling it")
        if state is not None and (self._models or self._optimizers):
            raise ValueError(
                "wrap got state=, which is for a JAX step; a model keeps its state in variables, so leave it out"
            )
        step = _originals.get(step, step) if inspect.isfunction(step) else step
        session, watched = self._session, self._watched(step, state)
        if watched is step:
            return step

        @functools.wraps(watched)
        def watched_while_open(*args: Any, **kwargs: Any) -> Any:
            nonlocal session, watched
            if self._session.closed:
                return step(*args, **kwargs)
            if session is not self._session:
                session, watched = self._session, self._watched(step, state)
            return watched(*args, **kwargs)

        _originals[watched_while_open] = step
        return watched_while_open

    def record(
        self,
        name: str,
        data: Any,
        step: int | None = None,
        device: str | None = None,
        *,
        expected: str | Iterable[str] = (),
    ) -> None:
        """Records an array's counts, magnitude and mask. A first offender is on disk when this returns.

        Args:
            name: what the verdict and the dashboard call it.
            data: a NumPy array, or anything that converts to one.
            step: by default the current one. With no model, a step ends when a name comes again on one device.
            device: where it was computed, in your own words. By default "CPU:0".
            expected: kinds that are harmless here, of "nan", "+inf" and "-inf".
        """
        self._require_open("record")
        check_name(name, "record")
        kinds = parse_expected(expected)
        array, dtype = as_numeric(data, f"record({name!r})")
        device = "CPU:0" if device is None else str(device)
        number = None if step is None else as_step(step, f"record({name!r}): step=")
        session = self._session
        if self._adapter is None:
            self._advance(number, (name, device))
        if session.observe_logged(
            name, device, dtype, kinds, session.steps.current if number is None else number, measure(array)
        ):
            session.leave_loop()

    def note(self, **notes: Any) -> None:
        """Remembers what identifies this step's data, such as a shard or row ids.

        In a training loop call it before the step; beside `record`, always before or always after.
        The notes are written only if the step turns out bad. Of a sequence as long as the batch, the report picks
        the rows at fault.
        """
        self._require_open("note")
        if self._adapter is None and (self._early_notes is not None or not self._recorded):
            # A loop that notes before its first record does so at every step, whose number only the record gives.
            self._early_notes = (self._early_notes or {}) | notes
        else:
            self._session.note(notes)

    def close(self) -> None:
        """Writes what is left, and leaves the model as it was."""
        self._close(None)

    def __enter__(self) -> Watcher:
        if self._session.closed:
            self._open()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        try:
            self._close(error)
        except StopTraining as stop:  # The last steps may be judged only now.
            if stop.session is not self._session:
                raise
        return isinstance(error, StopTraining) and error.session is self._session

    def _watched(self, step: StepFunction, state: tuple[int, int] | None) -> StepFunction:
        self._adapter = self._adapter or attach_to_step(self._session, step)
        self._session.note(self._early_notes or {})
        return self._adapter.wrap(step, state)

    def _close_at_exit(self) -> None:
        """With no `with` block. The last steps are judged, and the exception that has ended the program is too."""
        if os.getpid() == self._pid:
            with contextlib.suppress(NonFiniteError):  # Its verdict is in the log, and nothing is left to end.
                self._close(getattr(sys, "last_value", None))

    def _close(self, error: BaseException | None) -> None:
        atexit.unregister(self._close_at_exit)
        try:
            if self._adapter:
                self._adapter.close(error)
        finally:
            self._session.close(interrupted=error is not None)

    def _advance(self, number: int | None, tensor: tuple[str, str]) -> None:
        """With no training loop to follow, the records themselves say which step it is."""
        if number is None:
            number = self._session.steps.current + (tensor in self._recorded)
        if number != self._session.steps.current:
            self._recorded.clear()
        self._recorded.add(tensor)
        self._session.steps.move_to(number)
        if self._early_notes:
            self._session.note(self._early_notes)
            self._early_notes = {}

    def _require_open(self, method: str) -> None:
        if self._session.closed:
            raise ValueError(f"{method} was called on a watcher that is closed; call it inside the `with` block")


def _listed(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]
