"""Names the function that an aten op is a part of. PyTorch takes one such as `logdet` apart before a tracer sees it.

A function mode would hear of it, but turns off the fast paths of attention, which changes results. So the name is
read from the line that calls it.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import linecache
from types import CodeType, FrameType

import torch

from tb_nanplugin._adapters.torch import internals
from tb_nanplugin._watch.replay.source import is_ours

_HOMES = (torch, torch.linalg, torch.special, torch.nn.functional)


def called_function(frame: FrameType | None, base: FrameType | None) -> str | None:
    """That of PyTorch's which the innermost frame is calling. Python 3.10 does not tell where in a line a call is."""
    while frame is not None and frame is not base:
        if not (is_ours(frame.f_code.co_filename) or internals.wraps_dispatch(frame)):
            return _called_at(frame.f_code, frame.f_lasti) if hasattr(frame.f_code, "co_positions") else None
        frame = frame.f_back
    return None


@functools.lru_cache(maxsize=4096)
def _called_at(code: CodeType, instruction: int) -> str | None:
    with contextlib.suppress(SyntaxError, ValueError, TypeError, IndexError):  # There may be no source.
        first, last, start, end = next(itertools.islice(code.co_positions(), instruction // 2, None))
        lines = [line.encode() for line in linecache.getlines(code.co_filename)[(first or 0) - 1 : last]]
        lines[-1] = lines[-1][:end]
        call = ast.parse(b"(%s)" % b"".join(lines)[start:], mode="eval").body
        if isinstance(call, ast.Call):
            name = call.func.attr if isinstance(call.func, ast.Attribute) else ast.unparse(call.func)
            return name if any(name in vars(home) for home in _HOMES) else None
    return None
