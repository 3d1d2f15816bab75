"""What a summary op logs, apart from the value."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class LoggedPlace:
    """A logged tensor's name and device, and what the call says about it."""

    name: str
    device: str
    dtype: str
    expected: int
    description: str | None = None
