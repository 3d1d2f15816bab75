"""Describes the first step of a spell."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from tb_nanplugin._diagnosis.wording import tensor_label
from tb_nanplugin._records.model import Spell
from tb_nanplugin._records.step import Step

_FOLLOWERS = 3


def draft_spell(
    step: Step, suspects: Mapping[int, int], ties: Sequence[int], harmed: Collection[int], clean_step: int | None
) -> Spell:
    """With no id yet, and nothing that must be fetched from a device. `ties` are the birthplace's positions."""
    tensors = step.layout.tensors
    tensor = tensors[ties[0]]
    later = sorted((tensors[p] for p in suspects if tensors[p].order > tensor.order), key=lambda t: t.order)
    followers = tuple(dict.fromkeys(tensor_label(t) for t in later if tensor_label(t) != tensor_label(tensor)))
    if tensor.role == "slot" and step.slots_clean_at is not None:
        clean_step = step.slots_clean_at
    return Spell(
        id=0,
        step=step.number,
        split=step.split,
        tensor=tensor,
        kinds=suspects[ties[0]],
        devices=tuple(dict.fromkeys(tensors[position].device for position in ties)),
        reached=tuple(dict.fromkeys(tensors[position].role for position in harmed)),
        clean_step=clean_step,
        update=step.update,
        epoch=step.epoch,
        batch=step.batch,
        batch_size=step.batch_size,
        followers=followers[:_FOLLOWERS],
        bad_tensors=1 + len(followers),
        raised=step.raised,
        in_full=step.in_full,
        received=step.received,
        has_loss=any(each.role == "loss" for each in tensors),
        metric=tensors[min(harmed)].name if all(tensors[position].role == "metric" for position in harmed) else None,
    )


def is_unplaced(spell: Spell) -> bool:
    """Whether it may have been born in an inner output that was not read."""
    return not spell.in_full and not spell.received and spell.tensor.role in ("output", "loss", "gradient", "state")
