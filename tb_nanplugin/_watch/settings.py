"""A run's setting, in the words that all frameworks share. docs/compare.md lists the keys."""

from __future__ import annotations

import dataclasses

from tb_nanplugin._records.model import Scalar
from tb_nanplugin._records.settings import optimizer_name, rounded
from tb_nanplugin._watch.plain import plain_scalar
from tb_nanplugin._watch.protocol import TrainingSetting


def setting_values(setting: TrainingSetting) -> dict[str, Scalar]:
    values = dataclasses.asdict(setting)
    rows = values.pop("rows_per_replica")
    values["batch_size"] = rows and rows * (setting.replicas or 1)
    values["optimizer"] = setting.optimizer and optimizer_name(setting.optimizer)
    return {key: rounded(plain_scalar(value)) for key, value in values.items() if value is not None}
