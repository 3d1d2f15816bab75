"""How records lie in TensorBoard summaries.

A series has a tag that nothing else ever uses. Its head record is in the summary's metadata, which TensorBoard
never samples, overwrites or purges. Its points update the head, and only the last one matters: that is the one
that sampling keeps. Bulk records are one-point blobs, which the plugin fetches only for the run on show.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass

from tensorboard.compat.proto import summary_pb2, types_pb2

from tb_nanplugin._records.model import Bulk, Findings

PLUGIN = "nan"
BULK_PLUGIN = "nan_bulk"
READINGS_PLUGIN = "nan_readings"

TAG_PREFIX = "_nan/"

Steps = tuple[int, int]
"""The first and the last of a range."""


@dataclass(slots=True)
class Entry:
    """One summary value."""

    plugin: str
    tag: str
    head: bytes = b""
    point: bytes = b""
    steps: Steps | None = None
    """Of routine history, which a sink in trouble may give up and report as a gap. It is not written."""


def make_tag(stream: str, number: int | str) -> str:
    return f"{TAG_PREFIX}{stream}/{number}"


def stream_of(tag: str) -> str:
    return tag.removeprefix(TAG_PREFIX).partition("/")[0]


def bulk_label(record: Bulk) -> bytes:
    """A bulk series' head: enough to tell whether it is worth fetching."""
    if isinstance(record, Findings):
        ids = [finding.tensor_id for finding in record.findings]
        return b"Findings %d %d" % (min(ids), max(ids))
    return type(record).__name__.encode()


def findings_range(label: bytes) -> range | None:
    """The tensor ids that a bulk series may hold findings of; None if it is of another type."""
    match = re.fullmatch(rb"Findings (\d{1,10}) (\d{1,10})", label)
    return range(int(match[1]), int(match[2]) + 1) if match else None


def to_summary(entries: list[Entry]) -> summary_pb2.Summary:
    summary = summary_pb2.Summary()
    for entry in entries:
        value = summary.value.add(tag=entry.tag)
        value.metadata.plugin_data.plugin_name = entry.plugin
        value.metadata.plugin_data.content = entry.head
        value.tensor.dtype = types_pb2.DT_STRING
        value.tensor.string_val.append(entry.point)
        if entry.plugin == BULK_PLUGIN:
            value.metadata.data_class = summary_pb2.DATA_CLASS_BLOB_SEQUENCE
            value.tensor.tensor_shape.dim.add(size=1)
        else:
            value.metadata.data_class = summary_pb2.DATA_CLASS_TENSOR
    return summary


def from_summary(
    summary: summary_pb2.Summary, plugins: Collection[str] = (PLUGIN, BULK_PLUGIN, READINGS_PLUGIN)
) -> list[Entry]:
    """Our entries among a summary's values."""
    return [
        Entry(
            value.metadata.plugin_data.plugin_name,
            value.tag,
            value.metadata.plugin_data.content,
            b"".join(value.tensor.string_val[:]),
        )
        for value in summary.value[:]
        if value.metadata.plugin_data.plugin_name in plugins
    ]
