"""An outbreak's origin, as the report gives it."""

from __future__ import annotations

import contextlib

import numpy as np

from tb_nanplugin._diagnosis.results import Origin, to_json
from tb_nanplugin._diagnosis.verdict.axes import find_columns, find_position
from tb_nanplugin._diagnosis.verdict.episodes import Episode, Outbreak
from tb_nanplugin._diagnosis.verdict.rows import find_samples, spared_kinds
from tb_nanplugin._records.codec import DamagedRecordError
from tb_nanplugin._records.kinds import kind_names
from tb_nanplugin._records.masks import mask_cells
from tb_nanplugin._records.model import Measurement, Notes, Replay


def describe_origin(outbreak: Outbreak, attempt: int) -> Origin:
    episode = outbreak.first
    spell, tensor, start = episode.spell, episode.spell.tensor, episode.stream.start
    replay = episode.replay or Replay("unavailable")
    measurement = episode.measurement
    kinds = replay.measurement.counts.kinds & ~replay.spared if replay.measurement else spell.kinds
    first_index = _first_index(measurement, spared_kinds(episode))
    notes, samples = notes_of(episode), find_samples(episode)
    devices = [episode.stream.device_label(device) for device in replay.devices] or outbreak.devices
    clean_step = None if replay.op else spell.clean_step  # An op that made it from finite values did so in this step.
    return Origin(
        attempt=attempt,
        step=spell.step,
        step_range=[spell.step if clean_step is None else min(clean_step + 1, spell.step), spell.step],
        split=episode.split,
        phase=replay.phase or tensor.phase,
        tensor=replay.name or tensor.name,
        device=devices[0] if devices else episode.stream.device_label(tensor.device),
        devices=devices,
        kind=(kind_names(kinds) or ["nan"])[0],
        counts=measurement.counts if measurement else None,
        dtype=replay.dtype or tensor.dtype,
        shape=list(measurement.shape) if measurement else None,
        first_index=None if first_index is None else list(first_index),
        op=replay.op,
        source=replay.source,
        replay=episode.replay.outcome if episode.replay else None,
        replay_reason=replay.reason,
        operands=[operand.value for operand in replay.operands],
        watched_tensor=tensor.name,
        watched_phase=tensor.phase,
        order=tensor.order,
        layer_type=tensor.layer_type,
        epoch=spell.epoch,
        batch=spell.batch,
        rows=samples.rows,
        notes=to_json(notes.values) if notes else {},
        host=start.host if start else None,
        rank=start.rank if start else None,
        capsule=replay.capsule,
        batch_rows=samples.batch_rows,
        examples=samples.examples,
        micro_batch=samples.part.micro_batch,
        member=samples.member,
        turn=samples.turn,
        watched_role=tensor.role,
        stack=list(replay.stack),
        library_source=replay.library_source,
        caller=replay.caller,
        columns=find_columns(episode),
        position=find_position(episode),
        inference=episode.is_inference,
    )


def notes_of(episode: Episode) -> Notes | None:
    """Those of its step, unless they were chosen for another micro-batch."""
    spell = episode.spell
    notes = episode.stream.notes.get((spell.step, None if spell.split == "train" else spell.batch or 0))
    return notes if notes and notes.micro_batch == (spell.part and spell.part.micro_batch) else None


def _first_index(measurement: Measurement | None, spared: int) -> tuple[int, ...] | None:
    """Passes over the kinds that are spared, where the mask is exact."""
    if measurement and spared and (mask := measurement.mask) and set(mask.pool) == {1}:
        with contextlib.suppress(DamagedRecordError, IndexError):
            return tuple(np.argwhere(mask_cells(mask) & np.uint8(~spared & 0xFF))[0].tolist())
    return measurement.first_index if measurement else None
