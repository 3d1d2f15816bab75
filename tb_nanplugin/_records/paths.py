"""Logdirs as people give them."""

from __future__ import annotations

import os
from typing import Any


def as_logdir(logdir: Any) -> str:
    """An absolute path, so that a later change of the working directory moves nothing."""
    if not isinstance(logdir, str | os.PathLike):
        raise TypeError(f'the logdir is a {type(logdir).__name__}; give a path, as in "logs/run1"')
    path = os.fsdecode(logdir)
    if not path:
        raise ValueError('the logdir is empty; give a path, as in "logs/run1"')
    return os.path.abspath(os.path.expanduser(path))
