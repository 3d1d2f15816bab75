"""When a step is run again."""

from __future__ import annotations

import contextlib
from collections import Counter
from dataclasses import replace

from tb_nanplugin._records.model import Replay, Spell
from tb_nanplugin._watch.capsules.saving import save_capsule
from tb_nanplugin._watch.log import Voice, describe_error, logger
from tb_nanplugin._watch.options import Options
from tb_nanplugin._watch.protocol import CannotReplayError, Replayer
from tb_nanplugin._watch.replay.inquiry import SpellInquiry
from tb_nanplugin._watch.replay.lineage import ReplayTimeoutError
from tb_nanplugin._watch.replay.meaning import is_mask, meaning_of
from tb_nanplugin._watch.replay.time_limit import time_limit

BUDGET_BYTES = 1 << 30
"""The largest copy of the weights, per device, that `replay="auto"` will hold."""
MAX_REPLAYS = 5
"""Of an attempt's grave incidents, and as many of its others, so that passing faults cannot use up a fatal one's."""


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
                f"{self.budget_bytes / 2**30:g} GiB. Pass replay=True to allow it"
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

    def finds_mask(self, replayer: Replayer | None, inquiry: SpellInquiry, is_first_call: bool) -> bool:
        """Whether the -Inf that a result holds for the first time is meant."""
        if replayer and self.wanted:
            with contextlib.suppress(Exception), time_limit():  # If it is harm, its own replay says what went wrong.
                return is_mask(replayer.rerun(inquiry), is_first_call)
        return is_first_call

    def _run(self, replayer: Replayer, inquiry: SpellInquiry) -> tuple[Replay, bool]:
        """With whether it has cost anything."""
        capsule, lacks = self._capsule(replayer, inquiry.spell)
        try:
            with time_limit():
                result = meaning_of(replayer.rerun(inquiry), inquiry, self._voice)
        except CannotReplayError as obstacle:
            return Replay("unavailable", str(obstacle), capsule=capsule, capsule_lacks=lacks), False
        except ReplayTimeoutError as error:
            result = Replay("unavailable", str(error))
        except Exception as error:
            logger.debug("tb_nanplugin: the replay's fault in full", exc_info=True)
            result = Replay("unavailable", describe_error(error))
        return replace(result, capsule=capsule, capsule_lacks=lacks), True

    def _capsule(self, replayer: Replayer, spell: Spell) -> tuple[str | None, str | None]:
        """Its path, and what it lacks."""
        if self.saves_capsules:
            with self._voice.contained("the capsule could not be saved"), contextlib.suppress(CannotReplayError):
                return save_capsule(self._options.logdir, spell.step, replayer.contents(spell))
        return None, None
