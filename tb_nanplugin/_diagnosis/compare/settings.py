"""A run's settings as one flat table, and how two runs differ in it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tb_nanplugin._diagnosis.results import Run
from tb_nanplugin._records.model import Scalar
from tb_nanplugin._records.settings import optimizer_name, rounded


@dataclass(frozen=True)
class Difference:
    """A setting in which two runs differ. None also stands for one that is not recorded."""

    key: str
    left: Scalar
    right: Scalar


def settings_of(run: Run) -> dict[str, Scalar]:
    """The user's hparams, then what the adapter saw, then the host. An hparam gets a prefix if its key is taken."""
    observed: dict[str, Scalar] = {key: value for key, value in run.setting.items() if value is not None}
    numbered = [attempt for attempt in run.attempts if run.origin is None or attempt.attempt == run.origin.attempt]
    if numbered and not numbered[-1].revision:
        observed |= _respelt(observed)
    if numbered and numbered[-1].hosts:
        observed["host"] = ", ".join(numbered[-1].hosts)
    given = {f"hparams.{key}" if key in observed else key: value for key, value in run.hparams.items()}
    return {key: rounded(value) for key, value in (given | observed).items()}


def _respelt(setting: Mapping[str, Scalar]) -> dict[str, Scalar]:
    """What the first writers recorded in each framework's own way, as it is recorded today."""
    respelt: dict[str, Scalar] = {}
    if isinstance(optimizer := setting.get("optimizer"), str):
        respelt["optimizer"] = optimizer_name(optimizer)
    rows, replicas = setting.get("batch_size"), setting.get("replicas")
    if setting.get("framework") == "torch" and isinstance(rows, int) and isinstance(replicas, int):
        respelt["batch_size"] = rows * replicas
    return respelt


def varying_settings(runs: Sequence[Run]) -> dict[str, dict[str, Scalar]]:
    """By the run's name, less those that are the same wherever they are recorded: most of a large configuration."""
    settings = {run.run: settings_of(run) for run in runs}
    values = Counter(key for key, _ in {item for table in settings.values() for item in table.items()})
    return {name: {key: table[key] for key in table if values[key] > 1} for name, table in settings.items()}


def setting_differences(left: Run, right: Run) -> list[Difference]:
    ours, theirs = settings_of(left), settings_of(right)
    return [
        Difference(key, ours.get(key), theirs.get(key)) for key in ours | theirs if ours.get(key) != theirs.get(key)
    ]
