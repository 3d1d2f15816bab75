"""Which steps `on_nan` keeps from the variables, and when `skip` gives up."""

from __future__ import annotations

from collections import defaultdict

from tb_nanplugin._records.kinds import ANY
from tb_nanplugin._records.model import VITAL_ROLES, Role
from tb_nanplugin._records.step import Step
from tb_nanplugin._watch.options import Options

MAX_DROPS_IN_A_ROW = 20


class GuardRule:
    """The rule implements `Guard`: the loss and the rate must be finite, and no variable may gain a new kind."""

    def __init__(self, options: Options) -> None:
        self.is_on = options.on_nan != "continue"
        self.halts = options.on_nan in ("stop", "raise")
        self.lost_in_a_row = 0
        self.last_was_dropped = False
        self._options = options
        self._at_start: dict[tuple[str, Role], int] = defaultdict(int)

    def forbidden(self, name: str, role: Role) -> int:
        if role not in VITAL_ROLES:
            return 0
        return ANY & ~self._options.expected_in(name) & ~self._at_start.get((name, role), 0)

    def note_initial(self, step: Step) -> None:
        """Dropping a step could not mend what was there before it."""
        for position, kinds in step.bad_positions().items():
            tensor = step.layout.tensors[position]
            self._at_start[tensor.name, tensor.role] |= kinds

    def note_step(self, step: Step, is_harmful: bool) -> None:
        if step.split == "train":
            self.last_was_dropped = step.update == "dropped"
            lost = self.last_was_dropped or (step.update == "scaler_skipped" and is_harmful)
            self.lost_in_a_row = self.lost_in_a_row + 1 if lost else 0

    @property
    def gives_up(self) -> bool:
        return self.lost_in_a_row >= MAX_DROPS_IN_A_ROW
