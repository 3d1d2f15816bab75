"""Keeps the spells of tensors that are logged outside a watched step."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from tb_nanplugin._diagnosis.live.harm import Judgement
from tb_nanplugin._diagnosis.live.spells import SpellBook
from tb_nanplugin._records.model import Harmless, Spell
from tb_nanplugin._records.step import Step


class LoggedJudge:
    """For tensors logged one by one: with no roles to go by, every unexpected value is harmful."""

    def __init__(self, book: SpellBook) -> None:
        self._book = book
        self._open: dict[tuple[str, str], set[int]] = defaultdict(set)
        self._clean: dict[tuple[str, str], int] = {}
        self._expected: set[tuple[str, str]] = set()

    def judge(self, step: Step, order: int) -> Judgement:
        """`order` is the position of the step's one tensor among those logged at its step."""
        (tensor,) = step.layout.tensors
        key, judgement = (tensor.name, tensor.device), Judgement()
        kinds = 0 if step.kinds is None else int(step.kinds[0])
        if kinds & tensor.expected and key not in self._expected:
            self._expected.add(key)
            judgement.harmless.append(Harmless(step.number, step.split, tensor, kinds & tensor.expected, "expected"))
        spells = self._open[key]
        if kinds := kinds & ~tensor.expected:
            spell = next((spell for spell in spells if self._book.courses[spell].since <= step.number), None)
            if spell is None:
                clean = self._clean.get(key, step.number)
                draft = Spell(
                    id=0,
                    step=step.number,
                    split=step.split,
                    tensor=replace(tensor, order=order),
                    kinds=kinds,
                    devices=(tensor.device,),
                    reached=("logged",),
                    clean_step=clean if clean < step.number else None,
                )
                spells.add(spell := self._book.open(draft))
                judgement.births[spell] = 0
            self._book.extend(spell, step.number)
            judgement.spell = spell
            if (healthy_at := self._clean.get(key, step.number)) > self._book.courses[spell].last_step:
                spells.remove(spell)  # It was logged late, after a later step that is finite.
                self._book.close(spell, healthy_at)
        else:
            self._clean[key] = max(step.number, self._clean.get(key, step.number))
            for spell in [spell for spell in spells if self._book.courses[spell].last_step < step.number]:
                spells.remove(spell)
                self._book.close(spell, step.number)
        return judgement
