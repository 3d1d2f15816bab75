"""The front end's files."""

from __future__ import annotations

import importlib.resources
import posixpath
from collections.abc import Iterator
from typing import Any

MIME_TYPES = {".js": "text/javascript", ".css": "text/css"}


def read_assets() -> dict[str, str]:
    """Each file's text, by its path below `frontend/src`."""
    return dict(sorted(_walk(importlib.resources.files("tb_nanplugin._static"), "")))


def mime_type(path: str) -> str:
    return MIME_TYPES[posixpath.splitext(path)[1]]


def _walk(directory: Any, prefix: str) -> Iterator[tuple[str, str]]:
    for entry in directory.iterdir():
        if entry.is_dir():
            yield from _walk(entry, f"{prefix}{entry.name}/")
        elif entry.name.endswith(tuple(MIME_TYPES)):
            yield prefix + entry.name, entry.read_text(encoding="utf-8")
