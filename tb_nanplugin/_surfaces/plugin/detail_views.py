"""The heat map, and one of its rows on each device."""

from __future__ import annotations

import json
import zlib
from typing import Any

import numpy as np

from tb_nanplugin._records.history.sheet import Sheet
from tb_nanplugin._records.history.windows import CODE_OF_ONE, CODES_PER_OCTAVE
from tb_nanplugin._records.measure import dtype_limit
from tb_nanplugin._records.model import Tensor
from tb_nanplugin._records.read.collector import collector_paused
from tb_nanplugin._surfaces.plugin.harmless import HARMLESS
from tb_nanplugin._surfaces.plugin.query import Query
from tb_nanplugin._surfaces.plugin.scope import natural_order, row_key
from tb_nanplugin._surfaces.plugin.time_line import inference_calls
from tb_nanplugin._surfaces.plugin.wire import PAGE_BYTES, deflated, measurement_json, pages_of

_BYTES_PER_CELL = 4
"""Three in base64, should they not deflate at all."""
_BEST_DEFLATION = 4
_SPANS_PER_RESPONSE = 30_000
_TENSOR = 'a row of the grid, as in "dense/kernel@weight"'


def grid_view(query: Query) -> dict[str, Any]:
    scope = query.scope()
    table = scope.table(query.parameters.get("device", ""))
    windows, rows = table.sheet.windows, list(map(_row_json, table.tensors, table.inner.tolist(), table.on_device))
    # Most tables deflate to one page, which saves a round trip. The others are cut as if they did not deflate.
    pages = pages_of(rows, _BYTES_PER_CELL * len(windows))
    whole = _cells(table.sheet, slice(None)) if len(pages) <= _BEST_DEFLATION else None
    if whole and len(whole) + len(json.dumps(rows)) <= PAGE_BYTES:
        pages = [slice(None)]
    page = pages[query.number("page", range(len(pages)), default=0)]
    return {
        "pages": len(pages),
        "version": zlib.crc32(windows.last.tobytes(), len(rows)),
        "first": windows.first.tolist(),
        "last": windows.last.tolist(),
        "missed": np.flatnonzero(table.coverage.missed).tolist(),
        "in_full": table.coverage.least_in_full.tolist() if table.inner.any() else None,
        "calls": inference_calls(scope.run.attempts[scope.attempt - 1], scope.run.incidents),
        "worker": table.worker,
        "rows": rows[page],
        "cells": whole if whole and len(pages) == 1 else _cells(table.sheet, page),
        "code_of_one": CODE_OF_ONE,
        "codes_per_octave": CODES_PER_OCTAVE,
        "damage": table.damage[:20],
    }


@collector_paused()
def devices_view(query: Query) -> dict[str, Any]:
    scope = query.scope()
    histories = [
        (copy.device, copy.stream.start.host if copy.stream.start else None, scope.history_of(copy))
        for copy in scope.copies(query.text("tensor", _TENSOR))
    ]
    if not histories:
        query.refuse("tensor", _TENSOR)
    devices = [
        {"device": device, "host": host, **_course(history, _SPANS_PER_RESPONSE // len(histories))}
        for device, host, history in sorted(histories, key=lambda entry: natural_order(entry[0]))
        if history.recorded.any()
    ]
    return {"devices": devices}


def findings_view(query: Query) -> dict[str, Any]:
    scope, key, wanted = query.scope(), query.text("tensor", _TENSOR), "a device that has this tensor"
    copies = list(scope.copies(key, query.text("device", wanted) or query.refuse("device", wanted)))
    if not copies:
        query.refuse(*(("device", wanted) if any(scope.copies(key)) else ("tensor", _TENSOR)))
    measurements = {step: seen for copy in copies for step, seen in scope.measurements_of(copy).items()}
    findings = [{"step": step, **measurement_json(measurements[step])} for step in sorted(measurements)]
    return {"findings": findings[pages_of(findings)[0]]}


def _cells(sheet: Sheet, rows: slice) -> str:
    """As three planes, since like bytes deflate better side by side: high bytes, low bytes, and kinds."""
    codes = sheet.codes[rows]
    return deflated(np.stack([(codes >> 8).astype(np.uint8), codes.astype(np.uint8), sheet.kinds[rows]]).tobytes())


def _row_json(tensor: Tensor, inner: bool, on_device: bool) -> dict[str, Any]:
    return {
        "key": row_key(tensor),
        "name": tensor.name,
        "role": tensor.role,
        "phase": tensor.phase,
        "occurrence": tensor.occurrence,
        "dtype": tensor.dtype,
        "limit": dtype_limit(tensor.dtype),
        "magnitude": tensor.magnitude,
        "inner": inner,
        "on_device": on_device,
    }


def _course(history: Sheet, most: int) -> dict[str, Any]:
    """One row as spans of steps with the same kinds. Steps that are in no span were not recorded, or did not fit."""
    windows, kinds = history.windows, history.kinds[0]
    states = np.where(history.recorded[0], kinds.astype(np.int16), -1)
    changes = (states[1:] != states[:-1]).nonzero()[0]
    starts, stops = np.concatenate([[0], changes + 1]), np.concatenate([changes, [len(states) - 1]])
    spans = np.array([windows.first[starts], windows.last[stops], states[starts]]).T
    spans = spans[spans[:, 2] >= 0]
    harmful = ((kinds > 0) & (kinds & HARMLESS == 0)).nonzero()[0][:1]
    first_bad = next(([int(windows.first[i]), int(windows.last[i]), int(kinds[i])] for i in harmful), None)
    # Of too many, as in a row that was read in few steps, those around the first harm matter most.
    most = max(most, 1)
    middle = int(spans[:, 0].searchsorted(first_bad[0])) if first_bad else 0
    start = max(min(middle - most // 2, len(spans) - most), 0)
    return {"spans": spans[start : start + most].tolist(), "first_bad": first_bad}
