"""Tells harmful from harmless as the steps come, and keeps the spells."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from tb_nanplugin._diagnosis.live.birthplace import find_birthplace
from tb_nanplugin._diagnosis.live.drafts import draft_spell
from tb_nanplugin._diagnosis.live.known import HABIT, KnownValues, Place, place_of
from tb_nanplugin._diagnosis.live.masks import looks_like_mask
from tb_nanplugin._diagnosis.live.spells import SpellBook
from tb_nanplugin._records.kinds import INFINITE, NEGINF
from tb_nanplugin._records.model import VARIABLE_ROLES, VITAL_ROLES, Harmless, Role, Spell, Split, Tensor
from tb_nanplugin._records.step import Layout, Step

SCALER_SKIP_LIMIT = 30
"""Skips in a row after which a loss scale has collapsed: it has fallen by a factor of a billion."""

_NAMED_HOLDS = 8
_NAMES_NONFINITE = re.compile(r"\b(nans?|infs?|infinite|infinity|finite)\b", re.IGNORECASE)
_NAMES_NEGINF = re.compile(r"-inf\b", re.IGNORECASE)

_Key = tuple[str, Role, str, int, Split | None]


@dataclass
class Judgement:
    """What one step came to."""

    harmless: list[Harmless] = field(default_factory=list)
    """Those seen for the first time."""
    spell: int | None = None
    """The spell that harmed more than a metric in this step."""
    births: dict[int, int] = field(default_factory=dict)
    """For each spell that was born in this step, its tensor's position."""


@dataclass
class _OpenSpell:
    """A spell that no healthy step has ended yet."""

    place: _Key
    split: Split
    holds: set[_Key] = field(default_factory=set)
    """Variables that are still bad, and keep the spell open."""
    last_step: int = 0


class HarmJudge:
    """The judge of watched steps, whose tensors have roles."""

    def __init__(self, book: SpellBook) -> None:
        self.known = KnownValues()
        self._book = book
        self._open: dict[int, _OpenSpell] = {}
        self._unproven: dict[Place, Spell] = {}
        """Variables that began with a NaN. Each is a constant, unless a step writes it or its layer fails at once."""
        self._tainted_metrics: set[_Key] = set()
        self._unbroken: dict[Split, int | None] = {}
        """The spell that has harmed every step since the last healthy one."""
        self._clean_step: int | None = None
        self._has_missed = False
        self._validation_step: int | None = None
        self._skips = 0
        self.steps = self._steps_in_full = 0
        self._pattern: tuple[object, ...] = ()
        self._repeats = 0
        self._first_skip: Spell | None = None
        self._keys: dict[tuple[Layout, Split], list[_Key]] = {}

    def judge_initial(self, step: Step) -> Judgement:
        """Takes the variables as they are before the first step."""
        judgement, inherited = Judgement(), {}
        for position, kinds in self._unexcused(step, judgement).items():
            tensor = step.layout.tensors[position]
            if tensor.role == "metric" or looks_like_mask(tensor.role, kinds):
                self.known.initial[place_of(tensor)] = kinds & INFINITE
                judgement.harmless.append(Harmless(step.number, step.split, tensor, kinds, "initial"))
            elif (is_constant := step.is_constant(position)) or tensor.role == "state":
                self.known.initial[place_of(tensor)] = kinds
                self._unproven[place_of(tensor)] = draft_spell(step, {position: kinds}, [position], [position], None)
                judgement.harmless += [Harmless(step.number, step.split, tensor, kinds, "initial")] * is_constant
            else:
                inherited[position] = kinds
        if inherited:
            draft = draft_spell(step, inherited, [min(inherited)], inherited, None)
            spell = self._inherit(draft, [step.layout.tensors[position] for position in inherited], step)
            judgement.births[spell] = min(inherited)
        return judgement

    def judge(self, step: Step) -> Judgement:
        judgement = Judgement()
        if self._validation_step is not None and (step.split == "train" or step.number != self._validation_step):
            self.end_validation()
        if step.split == "train":
            self._skips = self._skips + 1 if step.update == "scaler_skipped" else 0
            self._first_skip = self._first_skip if self._skips > 1 else None
        if self._is_routine(step):
            judgement.spell = self._unbroken.get("train")
            for spell, state in self._open.items():
                if state.split == "train":
                    state.last_step = step.number
                    self._book.extend(spell, step.number, (), self._book.courses[spell].holds)
        elif step.kinds is not None or self._open or self._tainted_metrics:
            self._judge_suspicious(step, judgement)
        self.steps += 1
        self._steps_in_full += step.in_full
        if step.split == "train":
            self._unbroken["train"], self._clean_step, self._has_missed = judgement.spell, step.number, False
        else:
            self._validation_step = step.number
            if judgement.spell is not None:
                self._unbroken["validation"] = judgement.spell
        return judgement

    def foresee(self, step: Step) -> Spell | None:
        """The spell that a step will open if its update is applied, from its readings so far. It changes nothing."""
        tensors, keys = step.layout.tensors, self._keys_of(step)
        held = self._tainted_metrics.union(*(state.holds for state in self._open.values()))
        if self._unbroken.get(step.split) in self._open or any(key[1] == "weight" for key in held):
            return None
        unexcused = {p: self.known.unexcused(tensors[p], kinds) for p, kinds in step.bad_positions().items()}
        fresh = {position: kinds for position, kinds in unexcused.items() if kinds and keys[position] not in held}
        harmed = [position for position in fresh if tensors[position].role in VITAL_ROLES]
        if step.update != "scaler_skipped":
            harmed += [position for position in self._suspects(step, fresh, []) if tensors[position].role == "gradient"]
        if not harmed:
            return None
        suspects = self._suspects(step, fresh, harmed)
        draft = draft_spell(step, suspects, find_birthplace(step, suspects, harmed), harmed, self._last_clean(step))
        return replace(draft, id=len(self._book.spells), grave=draft.reached != ("loss",))

    def untried_mask(self, step: Step) -> Spell | None:
        """The spell that a call would open, if all that is wrong with its results is a -Inf that is new there."""
        tensors, bad = step.layout.tensors, step.bad_positions()
        new = {p: kinds for p in step.results if (kinds := self.known.unmasked(tensors[p], bad.get(p, 0)))}
        if set(new.values()) != {NEGINF} or self._unbroken.get(step.split) in self._open:
            return None
        return draft_spell(step, new, [min(new)], new, None)

    def accept_mask(self, step: Step) -> None:
        bad = step.bad_positions()
        self.known.masks.update(place_of(step.layout.tensors[p]) for p in step.results if bad.get(p, 0) & NEGINF)

    @property
    def is_quiet(self) -> bool:
        """Whether new harm is sure to open a spell of its own."""
        return not (self._open or self._unproven) and self._book.has_room

    def open_foreseen(self, draft: Spell) -> None:
        """Its step could not be read to the end."""
        spell = self._unbroken["train"] = self._book.open(draft)
        self._open[spell] = _OpenSpell(_key(draft.tensor, "train"), "train", last_step=draft.step)
        self._book.extend(spell, draft.step)

    def leap_to(self, number: int) -> None:
        """A trainer may count more than one for a step. Then no step lies between the last and this."""
        if self._clean_step is not None and not self._has_missed:
            self._clean_step = number - 1

    def miss(self, number: int) -> None:
        """A training step could not be read, so harm that shows in the next may have begun in it."""
        self._has_missed, self._pattern = True, ()
        self._clean_step = number - 1 if self._clean_step is None else min(self._clean_step, number - 1)

    def end_validation(self) -> None:
        """Only a whole pass without harm shows that validation is healthy again."""
        for spell, state in list(self._open.items()):
            passed = self._validation_step
            if state.split == "validation" and passed is not None and state.last_step < passed and not state.holds:
                self._close(spell, passed)
        self._validation_step = None

    def end_after_drop(self, step: int) -> None:
        """The run's last step was dropped. If the variables were finite afterwards, its harm has not lasted."""
        for spell, state in list(self._open.items()):
            if state.split == "train" and not state.holds:
                self._close(spell, step, untested=True)

    def held_before(self, spell: int, name: str, role: Role) -> bool:
        """Whether a variable is bad through an earlier spell than this one."""
        return any(key[:2] == (name, role) for s, state in self._open.items() if s != spell for key in state.holds)

    def _last_clean(self, step: Step) -> int | None:
        """Harm in validation is its own, unless the training step before it was missed."""
        return self._clean_step if step.split == "train" or self._has_missed else None

    def _is_routine(self, step: Step) -> bool:
        """Whether it is as bad as the last few steps, whose judgement has settled: a dead run must stay cheap."""
        if step.kinds is None or step.split != "train" or step.raised:
            self._pattern = ()
            return False
        left = None if step.left_kinds is None else step.left_kinds.tobytes()
        pattern = (step.layout, step.kinds.tobytes(), left, step.update, min(self._skips, SCALER_SKIP_LIMIT))
        self._pattern, self._repeats = pattern, self._repeats + 1 if pattern == self._pattern else 0
        return self._repeats >= HABIT

    def _judge_suspicious(self, step: Step, judgement: Judgement) -> None:
        tensors, keys = step.layout.tensors, self._keys_of(step)
        if self._unproven and step.split == "train":
            self._settle_unproven(step, judgement)
        bad = self._unexcused(step, judgement)
        healed = set(keys) - {keys[position] for position in bad}
        self._tainted_metrics -= healed
        for state in self._open.values():
            state.holds -= healed
        held = self._tainted_metrics.union(*(state.holds for state in self._open.values()))
        fresh = {position: kinds for position, kinds in bad.items() if keys[position] not in held}

        harmed = self._harmed(step, fresh)
        metrics = [position for position in fresh if tensors[position].role == "metric"]
        blamed = None
        if harmed:
            blamed = judgement.spell = self._blame(step, fresh, harmed, judgement)
            # Running means stay NaN until they are reset, which is no harm of its own.
            self._tainted_metrics.update(keys[position] for position in metrics)
        elif metrics:
            blamed = self._blame(step, fresh, metrics, judgement)
        elif not any(key[1] == "weight" for key in held):
            self._excuse(step, fresh, judgement)

        for spell, state in list(self._open.items()):
            if spell == blamed:
                self._extend(spell, step, [tensors[position].role for position in harmed + metrics])
                if step.split == "validation":
                    self._book.count_call(spell)
            elif state.holds:
                if state.split == step.split:
                    self._extend(spell, step, [])
            elif state.split == step.split == "train":
                self._close(spell, step.number)

    def _harmed(self, step: Step, fresh: dict[int, int]) -> list[int]:
        """The positions at which this step did more harm than to a metric."""
        tensors = step.layout.tensors
        if harmed := [position for position in fresh if tensors[position].role in VITAL_ROLES]:
            return [position for position in harmed if self._is_left(step, position)] or harmed
        if results := [p for p in step.results if self.known.unmasked(tensors[p], fresh.get(p, 0))]:
            return results
        if step.raised and (fatal := self._cause_of_exception(step, fresh)):
            return fatal
        if step.update == "dropped" or self._skips >= SCALER_SKIP_LIMIT:
            return [position for position in fresh if tensors[position].role == "gradient"]
        return []

    def _is_left(self, step: Step, position: int) -> bool:
        """Whether a bad value is still there after the step, which may have been undone."""
        left = step.left_kinds
        return left is None or bool(self.known.unexcused(step.layout.tensors[position], int(left[position])))

    def _cause_of_exception(self, step: Step, fresh: dict[int, int]) -> list[int]:
        """The last bad value, if nothing finite was computed after it or the exception speaks of such values."""
        tensors = step.layout.tensors
        computed = [p for p, tensor in enumerate(tensors) if tensor.role in ("input", "target", "output", "gradient")]
        suspects = self._suspects(step, fresh, [])
        spares_masks = not _NAMES_NEGINF.search(step.raised or "")
        bad = [p for p in computed if p in suspects]
        bad = [p for p in bad if not (spares_masks and looks_like_mask(tensors[p].role, suspects[p]))]
        if not bad or self._skips:
            return []
        last = max(bad, key=lambda position: tensors[position].order)
        is_last = all(tensors[position].order <= tensors[last].order for position in computed)
        return [last] if is_last or _NAMES_NONFINITE.search(step.raised or "") else []

    def _settle_unproven(self, step: Step, judgement: Judgement) -> None:
        for position, kinds in step.bad_positions().items():
            tensor = step.layout.tensors[position]
            if (draft := self._unproven.get(place_of(tensor))) is None:
                continue
            if step.is_constant(position):
                judgement.harmless += self.known.note(Harmless(draft.step, draft.split, tensor, kinds, "initial"))
            elif (spell := next((s for s in self._open if self._book.spells[s].inherited), None)) is not None:
                self._adopt(spell, [tensor])
            else:
                judgement.births[self._inherit(draft, [tensor], step)] = position

    def _inherit(self, draft: Spell, variables: list[Tensor], step: Step) -> int:
        spell = self._book.open(replace(draft, inherited=True, grave=True))
        self._open[spell] = _OpenSpell(_key(draft.tensor, None), "train")
        self._adopt(spell, variables)
        self._extend(spell, step, [variable.role for variable in variables])
        return spell

    def _adopt(self, spell: int, variables: list[Tensor]) -> None:
        for variable in variables:
            self._unproven.pop(place_of(variable), None)
            self.known.initial.pop(place_of(variable), None)
            self._open[spell].holds.add(_key(variable, None))

    def _unexcused(self, step: Step, judgement: Judgement) -> dict[int, int]:
        bad = {}
        for position, kinds in step.bad_positions().items():
            tensor = step.layout.tensors[position]
            if kinds & tensor.expected:
                judgement.harmless += self.known.note(Harmless(step.number, step.split, tensor, kinds, "expected"))
            if kinds := self.known.unexcused(tensor, kinds):
                bad[position] = kinds
        return bad

    def _excuse(self, step: Step, fresh: dict[int, int], judgement: Judgement) -> None:
        """Nothing was harmed, so whatever is bad in this step is harmless."""
        tensors = step.layout.tensors
        gradients = [position for position in fresh if tensors[position].role == "gradient"]
        if gradients and self._skips and self._first_skip is None:
            ties = find_birthplace(step, self._suspects(step, fresh, gradients), gradients)
            self._first_skip = draft_spell(step, fresh, ties, gradients, self._last_clean(step))
        for position, kinds in fresh.items():
            tensor = tensors[position]
            self.known.note_absorbed(tensor)
            sight = Harmless(step.number, step.split, tensor, kinds, "absorbed")
            if self._skips and tensor.role == "gradient":
                sight = replace(sight, reason="loss_scale")
            elif kinds == NEGINF and step.results:
                sight = replace(sight, reason="mask")
            judgement.harmless += self.known.note(sight)

    def _suspects(self, step: Step, fresh: dict[int, int], harmed: list[int]) -> dict[int, int]:
        """All but the kinds that an input or a layer has held before without doing harm."""
        suspects = {position: fresh[position] for position in harmed}
        for position, kinds in fresh.items():
            if new := kinds & ~self.known.habitual(step.layout.tensors[position], self.steps, self._steps_in_full):
                suspects.setdefault(position, new)
        return suspects

    def _blame(self, step: Step, fresh: dict[int, int], harmed: list[int], judgement: Judgement) -> int:
        """The spell that the harm belongs to, opened if it is new."""
        tensors, keys = step.layout.tensors, self._keys_of(step)
        is_metric = tensors[harmed[0]].role == "metric"
        left = {
            keys[position]
            for position in harmed
            if tensors[position].role in (*VARIABLE_ROLES, "metric")
            if self._is_left(step, position)
        }
        spell = next((s for s, state in self._open.items() if any(key[1] == "weight" for key in state.holds)), None)
        if spell is None and not is_metric and self._unbroken.get(step.split) in self._open:
            spell = self._unbroken[step.split]
        if spell is None:
            suspects = self._suspects(step, fresh, harmed)
            ties = find_birthplace(step, suspects, harmed)
            spell = self._spell_at(tensors[ties[0]], step, judgement)
        if spell is None:
            draft = draft_spell(step, suspects, ties, harmed, self._last_clean(step))
            is_collapse = self._first_skip is not None and draft.reached == ("gradient",)
            draft = self._first_skip if self._first_skip and is_collapse else draft
            spell = self._book.open(replace(draft, grave=bool(step.raised or (left and not is_metric))))
            self._open[spell] = _OpenSpell(keys[ties[0]], step.split)
            judgement.births |= {} if is_collapse else {spell: ties[0]}
        self._open[spell].holds |= left
        return spell

    def _spell_at(self, birthplace: Tensor, step: Step, judgement: Judgement) -> int | None:
        """The spell that was born here, or whose bad variable belongs to this layer, weight or metric."""
        names = (birthplace.name, _owner(birthplace.name) if birthplace.role in ("state", "metric") else None)
        for spell, state in self._open.items():
            if state.split == step.split and state.place[:2] == (birthplace.name, birthplace.role):
                return spell
            if self._skips >= SCALER_SKIP_LIMIT and self._book.spells[spell].update == "scaler_skipped":
                return spell
            if any(_owner(key[0]) in names and key[4] in (None, step.split) for key in state.holds):
                return spell
        if not self.steps and birthplace.role == "output":
            for draft in list(self._unproven.values()):
                if _owner(draft.tensor.name) == birthplace.name:
                    spell, places = self._inherit(draft, [draft.tensor], step), list(map(place_of, step.layout.tensors))
                    if place_of(draft.tensor) in places:
                        judgement.births[spell] = places.index(place_of(draft.tensor))
                    return spell
        return None

    def _extend(self, spell: int, step: Step, reached: Iterable[Role]) -> None:
        state = self._open[spell]
        state.last_step = step.number
        holds = tuple(sorted({key[0] for key in state.holds})[:_NAMED_HOLDS])
        is_damaged = any(key[1] in VARIABLE_ROLES for key in state.holds)
        self._book.extend(spell, step.number, reached, holds, is_damaged)

    def _close(self, spell: int, step: int, untested: bool = False) -> None:
        del self._open[spell]
        self._book.close(spell, step, untested)

    def _keys_of(self, step: Step) -> list[_Key]:
        if (step.layout, step.split) not in self._keys:
            if len(self._keys) > 64:  # An eager model may make a new layout at every step.
                self._keys.clear()
            self._keys[step.layout, step.split] = [_key(tensor, step.split) for tensor in step.layout.tensors]
        return self._keys[step.layout, step.split]


def _key(tensor: Tensor, split: Split | None) -> _Key:
    # Training and validation share a metric's variables, but reset them in turn.
    return *place_of(tensor), split if tensor.role == "metric" else None


def _owner(name: str) -> str:
    """`bn` for `bn/moving_mean`, and `acc` for `acc`."""
    return re.sub(r"[./][^./]*$", "", name)
