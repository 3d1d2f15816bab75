"""How values travel to the page."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Sequence
from typing import Any

from tb_nanplugin._diagnosis.results import to_json
from tb_nanplugin._records.codec import DamagedRecordError
from tb_nanplugin._records.masks import mask_cells
from tb_nanplugin._records.model import Measurement

PAGE_BYTES = 1_700_000
"""What a page's items may take, which leaves room for the rest of a response below 2 MB."""


def deflated(data: bytes) -> str:
    # Looking only for runs of one byte is several times faster, and here finds nearly as much.
    deflater = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return base64.b64encode(deflater.compress(data) + deflater.flush()).decode()


def pages_of(items: Sequence[object], bytes_beside_each: int = 0) -> list[slice]:
    """Cuts a list into pages that stay under `PAGE_BYTES`. An empty list has one page."""
    starts, room = [0], PAGE_BYTES
    for index, item in enumerate(items):
        size = len(json.dumps(item)) + bytes_beside_each
        if size > room and index > starts[-1]:
            starts.append(index)
            room = PAGE_BYTES
        room -= size
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], len(items)], strict=True)]


def measurement_json(measurement: Measurement) -> dict[str, Any]:
    mask = None
    if measurement.mask and len(measurement.mask.shape) == len(measurement.shape):
        try:
            cells = mask_cells(measurement.mask)
            mask = {"shape": cells.shape, "pool": measurement.mask.pool, "cells": deflated(cells.tobytes())}
        except DamagedRecordError:
            pass  # The page says that there is no mask; the counts still stand.
    return {
        "counts": to_json(measurement.counts),
        "shape": measurement.shape,
        "first_index": measurement.first_index,
        "mask": mask,
    }
