"""`load_capsule`, and the capsule that it returns."""

from __future__ import annotations

import functools
import io
import json
import os
import zipfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tb_nanplugin._diagnosis.verdict.runs import diagnose_runs
from tb_nanplugin._diagnosis.wording import listing
from tb_nanplugin._records.paths import as_logdir, is_remote, remote_store
from tb_nanplugin._records.read.files import read_runs
from tb_nanplugin._watch.capsules.contents import SavedStep
from tb_nanplugin._watch.capsules.manifest import MANIFEST_KEY, StructureReader
from tb_nanplugin._watch.capsules.unlabelled import manifest_from_keys
from tb_nanplugin._watch.frameworks import adapter_module, package_for
from tb_nanplugin._watch.protocol import Restorer


def load_capsule(path: str | os.PathLike[str]) -> Capsule:
    """Reads what `capsule=True` has saved of a failing step. No code in the file is run.

    Args:
        path: a capsule's file, or a run's directory for the capsule of its origin.

    Raises:
        FileNotFoundError: there is no such file, or the run has no capsule.
        ValueError: the file is no capsule.
    """
    file = as_logdir(path)
    if not (file.endswith(".npz") or os.path.isfile(file)):
        file = _capsule_of_run(file)
    return Capsule(file, _read_arrays(file))


class Capsule:
    """A failing step: its call, and the state from before it.

    Attributes:
        path: its file.
        step: the step's number, if the capsule has it.
        lacks: what it does not hold as it was before the step, or None.
    """

    def __init__(self, path: str, arrays: dict[str, np.ndarray]) -> None:
        manifest = json.loads(arrays[MANIFEST_KEY].tobytes()) if MANIFEST_KEY in arrays else manifest_from_keys(arrays)
        self.path, self._arrays, self._manifest = path, arrays, manifest
        self.step: int | None = manifest["step"]
        self.lacks: str | None = manifest["lacks"]
        self._package: str | None = manifest["framework"]
        self._states: Callable[[], Mapping[int | str, Any]] = dict

    @property
    def args(self) -> tuple[Any, ...]:
        """With `kwargs`, the failing call: of the model, or of the step if that was wrapped. New tensors each time."""
        return tuple(self._with_states(dict(enumerate(self._read("args")))).values())

    @property
    def kwargs(self) -> dict[str, Any]:
        return self._with_states(self._read("kwargs"))

    @property
    def targets(self) -> dict[str, Any]:
        """What else the loss was given, by name."""
        return self._read("targets")

    def restore(self, model: Any, optimizer: Any = None) -> Any:
        """Puts back the variables, the optimizer's slots, and the random and autocast state from before the step.

        Args:
            model: as it was built for the run, or a sequence of them. In JAX, a state of the step's structure.

        Returns:
            In JAX, the saved state in that structure, which `args` then has too. Otherwise None.

        Raises:
            ValueError: they do not fit the capsule. Nothing has been changed then.
        """
        self._package = self._package or package_for(model)
        if self._package is None:
            raise TypeError(f"restore got a {type(model).__name__}; give the model, or in JAX the step's state")
        folders: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for key, array in self._arrays.items():
            folder, _, name = key.partition("/")
            folders[folder][name] = array
        saved = SavedStep(self.path, dict(folders), self._read("ambient"), self._manifest["dtypes"])
        state = (restorer := _restorer(self._package)).restore(saved, model, optimizer)
        if state_arguments := getattr(restorer, "state_arguments", None):
            self._states = functools.partial(state_arguments, saved, model, optimizer)
        return state

    def __repr__(self) -> str:
        batch = [
            f"{key[6:]} {array.dtype}{list(array.shape)}" for key, array in self._arrays.items() if key[:6] == "batch/"
        ]
        return f"<capsule {self.path}: {listing(batch) or 'no batch'}{f'; {self.lacks}' if self.lacks else ''}>"

    def _with_states(self, arguments: dict[Any, Any]) -> dict[Any, Any]:
        """A file cannot hold the functions in a state of JAX, so they come from the one that `restore` was given."""
        return arguments | {place: state for place, state in self._states().items() if place in arguments}

    def _read(self, part: str) -> Any:
        """A capsule that names no framework gives NumPy arrays, unless `restore` or the imports tell which it is."""
        if package := self._package or package_for():
            reader = StructureReader(
                self._arrays, self._manifest["dtypes"], _restorer(package).tensor, _restorer(package).may_build
            )
        else:
            reader = StructureReader(self._arrays, {}, lambda stored: stored.value, lambda _: False)
        return reader.read(self._manifest[part])


@functools.cache
def _restorer(package: str) -> Restorer:
    return adapter_module(package, "capsules")


def _capsule_of_run(directory: str) -> str:
    runs = [run for run in diagnose_runs(read_runs(directory)) if run.origin]
    own = [run for run in runs if run.run == "."] or runs
    if len(own) > 1:
        raise ValueError(
            f"{directory} holds several failed runs ({listing([run.run for run in own])}); give one's directory"
        )
    if not own or (origin := own[0].origin) is None:
        raise FileNotFoundError(f"{directory} has no record of a harmful step, so it has no capsule; give a failed run")
    if origin.capsule is None:
        why = f" ({origin.replay_reason})" if origin.replay_reason else ""
        raise FileNotFoundError(
            f"the run in {directory} saved no capsule{why}. Give capsule=True to watch or the callback, and run again"
        )
    return f"{directory}/{origin.capsule}" if own[0].run == "." else f"{directory}/{own[0].run}/{origin.capsule}"


def _read_arrays(file: str) -> dict[str, np.ndarray]:
    if is_remote(file):
        store, key = remote_store(file)
        source: Any = io.BytesIO(store.cat_file(key))
    else:
        source = file
    try:
        with np.load(source, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{file} is not a complete .npz file; give one that capsule=True has saved in nan-capsules/"
        ) from error
    if not any(key == MANIFEST_KEY or key.startswith(("batch/", "weights/")) for key in arrays):
        raise ValueError(
            f"{file} has no batch and no weights; give a file that capsule=True has saved in nan-capsules/"
        )
    return arrays
