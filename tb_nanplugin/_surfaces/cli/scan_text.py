"""A scan as text for a terminal."""

from __future__ import annotations

import os
from collections import Counter, defaultdict

from tb_nanplugin._checkpoints.results import BadTensor, Checkpoint, Scan, Series
from tb_nanplugin._diagnosis.wording import KIND_LABELS, counted, printable

_USUAL_GROWTH, _ALARMING_GROWTH = 10, 100


def render_scan(scan: Scan) -> str:
    lines = []
    for checkpoint in scan.checkpoints:
        lines.append(f"{checkpoint.path} [{checkpoint.status}]: {_headline(checkpoint)}")
        lines += [
            f"  {_describe(tensor)}" for tensor in sorted(checkpoint.bad_tensors, key=lambda bad: not bad.harmful)
        ]
    magnitudes = _magnitudes(scan.checkpoints)
    for series in scan.series:
        lines += ["", *_series_lines(series, magnitudes)]
    tally = Counter(checkpoint.status for checkpoint in scan.checkpoints)
    statuses = ", ".join(f"{number:,} {status}" for status, number in tally.items())
    return "\n".join(map(printable, [*lines, "", f"{counted(len(scan.checkpoints), 'checkpoint')}: {statuses}"]))


def _headline(checkpoint: Checkpoint) -> str:
    tensors, harmful = counted(checkpoint.tensors, "tensor"), sum(bad.harmful for bad in checkpoint.bad_tensors)
    if not checkpoint.tensors:
        return "could not be read"
    if harmful:
        parts = [f"NaN or Inf in {harmful:,} of {tensors}"]
    elif checkpoint.errors:
        parts = [f"nothing harmful in {tensors}"]
    else:
        parts = [
            f"{tensors}, finite except for values that are there on purpose" if checkpoint.bad_tensors else tensors
        ]
    if checkpoint.errors:
        parts.append("the rest could not be read")
    if checkpoint.largest_magnitude is not None:
        parts.append(f"largest magnitude {checkpoint.largest_magnitude:.4g} in {checkpoint.largest_tensor}")
    return "; ".join(parts)


def _describe(bad: BadTensor) -> str:
    numbers = (bad.counts.nan, bad.counts.posinf, bad.counts.neginf)
    counts = ", ".join(
        f"{number:,} {label}" for number, label in zip(numbers, KIND_LABELS.values(), strict=True) if number
    )
    name = f"{bad.tensor} ({bad.alias})" if bad.alias else bad.tensor
    place = f", first at {list(bad.first_index)}" if bad.shape else ""
    excuse = "" if bad.harmful else f" (harmless: {bad.reason})"
    return f"{name} {bad.dtype}{list(bad.shape)}: {counts}{place}{excuse}"


def _series_lines(series: Series, magnitudes: dict[str, float]) -> list[str]:
    span = f"{series.checkpoints[0]} to {os.path.basename(series.checkpoints[-1])}"
    if series.last_finite is None:
        return [f"no checkpoint is known to be finite among {span}"]
    last = magnitudes[series.last_finite]
    lines = [f"last finite: {series.last_finite}{f' (largest magnitude {last:.4g})' if last else ''}"]
    if series.first_failed:
        lines.append(f"first failed: {series.first_failed}")
    earlier = [path for path in series.checkpoints[: series.checkpoints.index(series.last_finite)] if magnitudes[path]]
    if earlier and last >= _ALARMING_GROWTH * (first := magnitudes[earlier[0]]):
        calm = [path for path in earlier if magnitudes[path] <= _USUAL_GROWTH * first][-1]
        lines.append(
            f"warning: finite does not mean healthy: its largest magnitude is {last / magnitudes[calm]:.3g}× that of "
            f"{calm}, the last before it grew"
        )
    return lines


def _magnitudes(checkpoints: list[Checkpoint]) -> dict[str, float]:
    """By path, and by directory, since a member of a series may be a directory of several files."""
    largest: dict[str, float] = defaultdict(float)
    for checkpoint in checkpoints:
        for path in (checkpoint.path, os.path.dirname(checkpoint.path)):
            largest[path] = max(largest[path], checkpoint.largest_magnitude or 0.0)
    return largest
