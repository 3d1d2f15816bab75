"""Looks for the value that made a program raise, where no watched tensor shows it."""

from __future__ import annotations

import traceback
from types import FrameType

import torch

from tb_nanplugin._adapters.torch.names import Inventory, unwrap
from tb_nanplugin._adapters.torch.observe.round import Round
from tb_nanplugin._adapters.torch.observe.round_parts import Crash
from tb_nanplugin._adapters.torch.replay.tape import in_torch
from tb_nanplugin._adapters.torch.screen.reduction import Place
from tb_nanplugin._adapters.torch.tensors import is_ordinary
from tb_nanplugin._watch.protocol import describe_error

_FRAMES = 4


def note_crash(round_: Round, error: BaseException, inventory: Inventory, outside: Place) -> None:
    """`torch.distributions` refuses a value that may have been made after the last module's output.

    `outside` stands for the code that is in no module.
    """
    round_.screen.fetch()
    last = round_.ledger.stretches[-1][-1:]
    if round_.passes and not (last and last[0].kinds):
        module = inventory.outputs.get(unwrap(round_.passes[-1]))
        for frame in reversed([frame for frame, _ in traceback.walk_tb(error.__traceback__)][-_FRAMES:]):
            for tensor in _tensors_of(frame):
                result = round_.tape.result_of(tensor)
                where = outside if result else module if _is_distribution(frame) else None
                if where and (reading := round_.screen.read(where, tensor, stays=True)):
                    round_.screen.fetch()
                    if reading.kinds:
                        round_.ledger.add(reading)
                        round_.end_in(Crash(describe_error(error), result))
                        return


def _tensors_of(frame: FrameType) -> list[torch.Tensor]:
    """In PyTorch's frames all of them, and in ours the arguments of the op that raised."""
    values = frame.f_locals.values() if in_torch(frame.f_code) else ()
    if frame.f_globals.get("__name__", "").startswith(__package__):
        values = frame.f_locals.get("args", ())
    return [value for value in values if isinstance(value, torch.Tensor) and is_ordinary(value)]


def _is_distribution(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("torch.distributions")
