"""What a rerun looks for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tb_nanplugin._diagnosis.live.masks import Standing
from tb_nanplugin._records.model import Role, Spell
from tb_nanplugin._watch.replay.lineage import Lineage


@dataclass
class SpellInquiry:
    """The inquiry into one spell implements `Inquiry`."""

    spell: Spell
    standing: Callable[[str, Role, int], Standing]
    plumbing: Sequence[str] = ()
    make_lineage: Callable[..., Lineage] = Lineage

    @property
    def is_in_update(self) -> bool:
        return self.spell.tensor.role in ("weight", "slot")

    @property
    def is_in_variable(self) -> bool:
        """Whether a layer's state or a metric was the first to go bad."""
        return self.spell.tensor.role in ("state", "metric")

    def traces(self, role: Role) -> bool:
        if self.is_in_variable or self.spell.tensor.role == "learning_rate":
            return role == self.spell.tensor.role
        reached = set(self.spell.reached)
        if reached & {"weight", "slot"}:  # Beside harm to a buffer alone, a bad gradient is a scaler's overflow.
            reached.add("gradient")
        return role == "loss" if "loss" in reached else role in reached

    def lineage(self, plumbing: Sequence[str]) -> Lineage:
        self.plumbing = plumbing
        return self.make_lineage(plumbing, self.standing)
