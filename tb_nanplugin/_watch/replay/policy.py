"""When a step is run again, what the rerun looks for, and what its outcome means."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tb_nanplugin._diagnosis.live.masks import Standing
from tb_nanplugin._records.model import Replay, Role, Spell
from tb_nanplugin._watch.log import Voice, describe_error, logger
from tb_nanplugin._watch.options import Options
from tb_nanplugin._watch.protocol import CannotReplayError, Replayer, Rerun
from tb_nanplugin._watch.replay.capsule import save_capsule
from tb_nanplugin._watch.replay.lineage import FINITE_ON_CPU, Lineage, ReplayTimeoutError
from tb_nanplugin._watch.replay.source import choose_source
from tb_nanplugin._watch.replay.time_limit import time_limit

BUDGET_BYTES = 1 << 30
"""The largest copy of the weights, per device, that `replay="auto"` will hold."""
MAX_REPLAYS = 5
"""Of an attempt's grave incidents, and as many of its others, so that passing faults cannot use up a fatal one's."""

_BORN_IN_UPDATE = "the value was born in the update, which overwrites its own inputs"


@dataclass
class SpellInquiry:
    """The inquiry into one spell implements `Inquiry`."""

    spell: Spell
    standing: Callable[[str, Role, int], Standing]
    plumbing: Sequence[str] = ()

    @property
    def is_in_update(self) -> bool:
        return self.spell.tensor.role in ("weight", "slot")

    @property
    def is_in_variable(self) -> bool:
        """Whether a layer's state or a metric was the first to go bad."""
        return self.spell.tensor.role in ("state", "metric")

    def traces(self, role: Role) -> bool:
        if self.is_in_variable:
            return role == self.spell.tensor.role
        reached = set(self.spell.reached)
        if reached & {"weight", "slot"}:  # Beside harm to a buffer alone, a bad gradient is a scaler's overflow.
            reached.add("gradient")
        return role == "loss" if "loss" in reached else role in reached

    def lineage(self, plumbing: Sequence[str]) -> Lineage:
        self.plumbing = plumbing
        return Lineage(plumbing, self.standing)


class ReplayPolicy:
    """The policy implements `Replays`, and runs an attempt's replays."""

    def __init__(self, options: Options, voice: Voice) -> None:
        self.wanted = options.replay is not False
        self.saves_capsules = options.capsule
        self.budget_bytes = BUDGET_BYTES
        self._options, self._voice = options, voice
        self._spent: Counter[bool] = Counter()
        self._ahead: tuple[Spell, Replay, bool] | None = None

    def refusal(self, state_bytes: int, obstacle: str | None = None) -> str | None:
        if not self.wanted:
            return "replay=False turns it off"
        if obstacle is None and self._options.replay == "auto" and state_bytes > self.budget_bytes:
            obstacle = (
                f"a copy of the weights takes {state_bytes / 2**30:.1f} GiB, over the budget of "
                f"{self.budget_bytes / 2**30:g} GiB. Pass replay=True to spend it"
            )
        if obstacle:
            self._voice.warn_once(f"there will be no replay: {obstacle}")
        return obstacle

    def time_limit(self) -> contextlib.AbstractContextManager[None]:
        return time_limit()

    def has_room_for(self, spell: Spell) -> bool:
        return self._spent[spell.grave] < MAX_REPLAYS

    def replay_ahead(self, replayer: Replayer, inquiry: SpellInquiry) -> None:
        """It counts toward the limit only if its spell opens."""
        self._ahead = (inquiry.spell, *self._run(replayer, inquiry))

    def replay(self, replayer: Replayer, inquiry: SpellInquiry) -> Replay:
        spell, ahead, self._ahead = inquiry.spell, self._ahead, None
        if ahead and (ahead[0].step, ahead[0].tensor.name) == (spell.step, spell.tensor.name):
            _, result, has_run = ahead
        elif self.has_room_for(spell):
            result, has_run = self._run(replayer, inquiry)
        else:
            return Replay("unavailable", f"only the first {MAX_REPLAYS} incidents of an attempt are replayed", spell.id)
        self._spent[spell.grave] += has_run
        return replace(result, spell=spell.id)

    def _run(self, replayer: Replayer, inquiry: SpellInquiry) -> tuple[Replay, bool]:
        """With whether it has cost anything."""
        capsule = self._capsule(replayer, inquiry.spell)
        try:
            with time_limit():
                result = self._meaning(replayer.rerun(inquiry), inquiry)
        except CannotReplayError as obstacle:
            return Replay("unavailable", str(obstacle), capsule=capsule), False
        except ReplayTimeoutError as error:
            result = Replay("unavailable", str(error))
        except Exception as error:
            logger.debug("tb_nanplugin: the replay's fault in full", exc_info=True)
            result = Replay("unavailable", describe_error(error))
        return replace(result, capsule=capsule), True

    def _capsule(self, replayer: Replayer, spell: Spell) -> str | None:
        if self.saves_capsules:
            with self._voice.contained("the capsule could not be saved"), contextlib.suppress(CannotReplayError):
                return save_capsule(self._options.logdir, spell.step, replayer.contents(spell))
        return None

    def _meaning(self, rerun: Rerun, inquiry: SpellInquiry) -> Replay:
        if birth := rerun.birth:
            if inquiry.is_in_variable and birth.op and birth.phase != "backward":
                # The variable's name says more than that of the code around the op.
                birth = replace(birth, name=None, phase=None)
            elif inquiry.spell.metric and birth.op and birth.phase == "loss":  # It has reached no loss.
                birth = replace(birth, name=inquiry.spell.metric, phase="metric")
            if not inquiry.traces("gradient"):  # A select can hide a value only from the loss.
                birth = replace(birth, hidden_by_select=False)
            if birth.op and not rerun.doubt and rerun.is_finite_on_cpu and rerun.is_finite_on_cpu():
                return replace(birth, outcome="differs", reason=FINITE_ON_CPU)
            return birth
        if inquiry.is_in_update and not rerun.includes_update:
            return Replay("unavailable", _BORN_IN_UPDATE)
        if rerun.doubt:
            return Replay("unavailable", f"the step is finite when run again, but {rerun.doubt}")
        if not rerun.compiled:
            return Replay(
                "differs", "the same step, with the same batch, weights and random state, is finite when run again"
            )
        result = Replay("differs", "the step fails when compiled, but the same step is finite op by op")
        with self._voice.contained("the place where the compiled step fails could not be found"):
            if site := rerun.locate_compiled and rerun.locate_compiled():
                source = choose_source(site.frames, inquiry.plumbing)
                return replace(result, name=site.name or None, phase=site.phase, source=source)
        return result
