"""What counts of a dropped step, whose variables were read before they were put back and again afterwards."""

from __future__ import annotations

from dataclasses import replace

from tb_nanplugin._records.model import VARIABLE_ROLES
from tb_nanplugin._records.step import Step


def as_left(step: Step) -> Step:
    """Without the values that were undone, unless nothing else shows why the step was dropped."""
    if step.left_kinds is None or step.kinds is None:
        return step
    kinds, bad = step.left_kinds.copy(), step.bad_positions()
    roles = {position: step.layout.tensors[position].role for position in bad}
    if not {"loss", "gradient", "learning_rate"} & set(roles.values()):
        for position, role in roles.items():
            if role in VARIABLE_ROLES:
                kinds[position] |= bad[position]
    return replace(step, kinds=kinds if kinds.any() else None)
