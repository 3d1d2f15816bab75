"""Tells harmful from harmless as the steps come, and keeps the spells."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from tb_nanplugin._diagnosis.live.birthplace import find_birthplace
from tb_nanplugin._diagnosis.live.spells import SpellBook
from tb_nanplugin._diagnosis.wording import tensor_label
from tb_nanplugin._records.kinds import INFINITE, NEGINF
from tb_nanplugin._records.model import Harmless, Role, Spell, Split, Tensor
from tb_nanplugin._records.step import Layout, Step

SCALER_SKIP_LIMIT = 30
"""Skips in a row after which a loss scale has collapsed: it has fallen by a factor of a billion."""

_LASTING_ROLES: tuple[Role, ...] = ("weight", "slot", "state")
_HARMED_ROLES = ("loss", *_LASTING_ROLES)
_FOLLOWERS = 3
_NAMED_HOLDS = 8
_HABIT = 3
"""How often a thing must have happened before it is expected to happen again."""

_Key = tuple[str, Role, str, int, Split | None]


@dataclass
class Judgement:
    harmless: list[Harmless] = field(default_factory=list)
    """Those seen for the first time."""
    spell: int | None = None
    """The spell that harmed more than a metric in this step."""


@dataclass
class _OpenSpell:
    place: _Key
    split: Split
    holds: set[_Key] = field(default_factory=set)
    """Variables that are still bad, and keep the spell open."""
    last_step: int = 0


class HarmJudge:
    """For watched steps, whose tensors have roles."""

    def __init__(self, book: SpellBook) -> None:
        self._book = book
        self._open: dict[int, _OpenSpell] = {}
        self._harmless: dict[_Key, int] = defaultdict(int)
        self._initial: dict[_Key, int] = defaultdict(int)
        self._tainted_metrics: set[_Key] = set()
        self._previous_training_step: int | None = None
        self._validation_step: int | None = None
        self._skips = 0
        self._absorbed: Counter[_Key] = Counter()
        self._steps = 0
        self._pattern: tuple[object, ...] = ()
        self._repeats = 0
        self._last_spell: int | None = None
        self._first_skip: Spell | None = None
        self._keys: dict[tuple[Layout, Split], list[_Key]] = {}

    def judge_initial(self, step: Step) -> Judgement:
        """Takes the variables as they are before the first step."""
        judgement, inherited = Judgement(), {}
        keys = self._keys_of(step)
        for position, kinds in _bad_positions(step).items():
            tensor = step.layout.tensors[position]
            if tensor.role == "metric" or (not kinds & ~INFINITE and tensor.role != "slot"):
                self._initial[_key(tensor, None)] = kinds & INFINITE
                judgement.harmless.append(Harmless(step.number, step.split, tensor, kinds, "initial"))
            else:
                inherited[position] = kinds
        if inherited:
            draft = replace(self._draft(step, inherited, [min(inherited)], inherited), inherited=True)
            spell = self._book.open(draft)
            self._open[spell] = _OpenSpell(keys[min(inherited)], step.split, {keys[p] for p in inherited})
            self._extend(spell, step, inherited)
        return judgement

    def judge(self, step: Step) -> Judgement:
        judgement = Judgement()
        if self._validation_step is not None and (step.split == "train" or step.number != self._validation_step):
            self.end_validation()
        if step.split == "train":
            self._skips = self._skips + 1 if step.update == "scaler_skipped" else 0
            self._first_skip = self._first_skip if self._skips > 1 else None
        if self._is_routine(step):
            judgement.spell = self._last_spell
            for spell, state in self._open.items():
                if state.split == "train":
                    state.last_step = step.number
                    self._book.extend(spell, step.number, (), self._book.courses[spell].holds)
        elif step.kinds is not None or self._open or self._tainted_metrics:
            self._judge_suspicious(step, judgement)
        self._last_spell = judgement.spell
        self._steps += 1
        if step.split == "train":
            self._previous_training_step = step.number
        else:
            self._validation_step = step.number
        return judgement

    def end_validation(self) -> None:
        """Only a whole pass without harm shows that validation is healthy again."""
        for spell, state in list(self._open.items()):
            passed = self._validation_step
            if state.split == "validation" and passed is not None and state.last_step < passed and not state.holds:
                self._close(spell, passed)
        self._validation_step = None

    def end_after_drop(self, step: int) -> None:
        """The run's last step was dropped, so its harm has not lasted."""
        for spell, state in list(self._open.items()):
            if state.split == "train" and not state.holds:
                self._close(spell, step)

    def _is_routine(self, step: Step) -> bool:
        """Whether it is as bad as the last few steps, whose judgement has settled: a dead run must stay cheap."""
        if step.kinds is None or step.split != "train":
            self._pattern = ()
            return False
        pattern = (step.layout, step.kinds.tobytes(), step.update, min(self._skips, SCALER_SKIP_LIMIT))
        self._pattern, self._repeats = pattern, self._repeats + 1 if pattern == self._pattern else 0
        return self._repeats >= _HABIT

    def _judge_suspicious(self, step: Step, judgement: Judgement) -> None:
        tensors, keys = step.layout.tensors, self._keys_of(step)
        bad = self._unexcused(step, judgement)
        healed = set(keys) - {keys[position] for position in bad}
        self._tainted_metrics -= healed
        for state in self._open.values():
            state.holds -= healed
        held = self._tainted_metrics.union(*(state.holds for state in self._open.values()))
        fresh = {position: kinds for position, kinds in bad.items() if keys[position] not in held}

        harmed = [position for position in fresh if tensors[position].role in _HARMED_ROLES]
        if not harmed and (step.update == "dropped" or self._skips >= SCALER_SKIP_LIMIT):
            harmed = [position for position in fresh if tensors[position].role == "gradient"]
        metrics = [position for position in fresh if tensors[position].role == "metric"]
        blamed = None
        if harmed:
            blamed = judgement.spell = self._blame(
                step, fresh, harmed, () if step.update == "dropped" else _LASTING_ROLES
            )
            # Running means stay NaN until they are reset, which is no harm of its own.
            self._tainted_metrics.update(keys[position] for position in metrics)
        elif metrics:
            blamed = self._blame(step, fresh, metrics, ("metric",))
        elif not any(key[1] == "weight" for key in held):
            self._excuse(step, fresh, judgement)

        for spell, state in list(self._open.items()):
            if spell == blamed:
                self._extend(spell, step, harmed + metrics)
            elif state.holds:
                if state.split == step.split:
                    self._extend(spell, step, [])
            elif state.split == step.split == "train":
                self._close(spell, step.number)

    def _unexcused(self, step: Step, judgement: Judgement) -> dict[int, int]:
        bad = {}
        for position, kinds in _bad_positions(step).items():
            tensor = step.layout.tensors[position]
            if kinds & tensor.expected:
                self._note_harmless(Harmless(step.number, step.split, tensor, kinds, "expected"), judgement)
            if kinds := kinds & ~tensor.expected & ~self._initial.get(_key(tensor, None), 0):
                bad[position] = kinds
        return bad

    def _excuse(self, step: Step, fresh: dict[int, int], judgement: Judgement) -> None:
        """Nothing was harmed, so whatever is bad in this step is harmless."""
        tensors = step.layout.tensors
        gradients = [position for position in fresh if tensors[position].role == "gradient"]
        if gradients and self._skips and self._first_skip is None:
            ties = find_birthplace(step.layout, self._suspects(step, fresh, gradients), gradients)
            self._first_skip = self._draft(step, fresh, ties, gradients)
        self._absorbed.update(_key(tensors[position], None) for position in fresh)
        for position, kinds in fresh.items():
            if not (self._skips and position in gradients[1:]):  # One overflow reaches every gradient after it.
                scaled = self._skips and tensors[position].role == "gradient"
                sight = Harmless(
                    step.number, step.split, tensors[position], kinds, "loss_scale" if scaled else "absorbed"
                )
                self._note_harmless(sight, judgement)

    def _note_harmless(self, sight: Harmless, judgement: Judgement) -> None:
        key = _key(sight.tensor, None)
        kinds = sight.kinds & sight.tensor.expected if sight.reason == "expected" else sight.kinds
        if kinds & ~self._harmless[key]:
            self._harmless[key] |= kinds
            judgement.harmless.append(replace(sight, kinds=kinds))

    def _suspects(self, step: Step, fresh: dict[int, int], harmed: list[int]) -> dict[int, int]:
        """All but the kinds that an input or a layer has held before without doing harm."""
        suspects = {position: fresh[position] for position in harmed}
        for position, kinds in fresh.items():
            tensor = step.layout.tensors[position]
            known = 0 if tensor.role == "gradient" else self._harmless.get(_key(tensor, None), 0)
            if tensor.role != "target" and self._absorbed[_key(tensor, None)] < min(_HABIT, self._steps):
                known &= NEGINF  # A stray NaN that once did no harm may well do it now.
            if kinds & ~known and position not in suspects:
                suspects[position] = kinds & ~known
        return suspects

    def _blame(self, step: Step, fresh: dict[int, int], harmed: list[int], lasting: tuple[Role, ...]) -> int:
        """The spell that the harm belongs to, opened if it is new."""
        tensors, keys = step.layout.tensors, self._keys_of(step)
        spell = next((s for s, state in self._open.items() if any(key[1] == "weight" for key in state.holds)), None)
        if spell is None:
            suspects = self._suspects(step, fresh, harmed)
            ties = find_birthplace(step.layout, suspects, harmed)
            spell = self._spell_at(tensors[ties[0]], step.split)
        if spell is None:
            draft = self._draft(step, suspects, ties, harmed)
            if self._first_skip and draft.reached == ("gradient",):
                draft = self._first_skip
            spell = self._book.open(draft)
            self._open[spell] = _OpenSpell(keys[ties[0]], step.split)
        self._open[spell].holds.update(keys[position] for position in harmed if tensors[position].role in lasting)
        return spell

    def _spell_at(self, birthplace: Tensor, split: Split) -> int | None:
        """The open spell that was born here, or whose bad variable belongs to this layer, weight or metric."""
        names = (birthplace.name, _owner(birthplace.name) if birthplace.role in ("state", "metric") else None)
        for spell, state in self._open.items():
            if state.split == split and state.place[:2] == (birthplace.name, birthplace.role):
                return spell
            if self._skips >= SCALER_SKIP_LIMIT and self._book.spells[spell].update == "scaler_skipped":
                return spell
            if any(_owner(key[0]) in names and key[4] in (None, split) for key in state.holds):
                return spell
        return None

    def _draft(self, step: Step, suspects: dict[int, int], ties: list[int], harmed: Iterable[int]) -> Spell:
        tensors = step.layout.tensors
        tensor = tensors[ties[0]]
        later = sorted((tensors[p] for p in suspects if tensors[p].order > tensor.order), key=lambda t: t.order)
        followers = tuple(dict.fromkeys(tensor_label(t) for t in later if tensor_label(t) != tensor_label(tensor)))
        sampled = tensor.role == "slot" and step.slots_clean_at is not None
        clean_step = step.slots_clean_at if sampled else self._previous_training_step
        return Spell(
            id=0,
            step=step.number,
            split=step.split,
            tensor=tensor,
            kinds=suspects[ties[0]],
            devices=tuple(dict.fromkeys(tensors[position].device for position in ties)),
            reached=tuple(dict.fromkeys(tensors[position].role for position in harmed)),
            measurement=step.measure(ties[0]),
            clean_step=clean_step if step.split == "train" else None,
            update=step.update,
            epoch=step.epoch,
            batch=step.batch,
            batch_size=step.batch_size,
            followers=followers[:_FOLLOWERS],
            bad_tensors=1 + len(followers),
        )

    def _extend(self, spell: int, step: Step, harmed: Iterable[int]) -> None:
        state = self._open[spell]
        state.last_step = step.number
        holds = tuple(sorted({key[0] for key in state.holds})[:_NAMED_HOLDS])
        self._book.extend(spell, step.number, (step.layout.tensors[position].role for position in harmed), holds)

    def _close(self, spell: int, step: int) -> None:
        del self._open[spell]
        self._book.close(spell, step)

    def _keys_of(self, step: Step) -> list[_Key]:
        if (step.layout, step.split) not in self._keys:
            if len(self._keys) > 64:  # An eager model may make a new layout at every step.
                self._keys.clear()
            self._keys[step.layout, step.split] = [_key(tensor, step.split) for tensor in step.layout.tensors]
        return self._keys[step.layout, step.split]


def _bad_positions(step: Step) -> dict[int, int]:
    if step.kinds is None:
        return {}
    positions = np.flatnonzero(step.kinds)
    return dict(zip(positions.tolist(), step.kinds[positions].tolist(), strict=True))


def _key(tensor: Tensor, split: Split | None) -> _Key:
    # Training and validation share a metric's variables, but reset them in turn.
    return tensor.name, tensor.role, tensor.device, tensor.occurrence, split if tensor.role == "metric" else None


def _owner(name: str) -> str:
    """`bn` for `bn/moving_mean`, and `acc` for `acc`."""
    return re.sub(r"[./][^./]*$", "", name)
