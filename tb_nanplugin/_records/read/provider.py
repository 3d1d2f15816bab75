"""Reads records through TensorBoard's data provider, which serves every form of logdir."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tensorboard.context import RequestContext
from tensorboard.data.provider import DataProvider, RunTagFilter, TensorDatum

from tb_nanplugin._records.history.files import FileAudit
from tb_nanplugin._records.hparams import HPARAMS_PLUGIN, HPARAMS_TAG, decode_hparams
from tb_nanplugin._records.read.logs import DirectoryLog, RunLog, StreamLog, assemble
from tb_nanplugin._records.series import BULK_PLUGIN, PLUGIN, READINGS_PLUGIN, Entry, stream_of

_CALLS_AT_ONCE = 64
"""A call to the fast loader takes 40 ms however small it is, nearly all of it spent waiting for a TCP timer."""
_HPARAMS = RunTagFilter(tags=[HPARAMS_TAG])
_READINGS_PER_STREAM = 25_000
_LEAST_READINGS_PER_TENSOR = 16


class ProviderSource:
    """For one request. Where `audit` finds that TensorBoard has lost records, they come from the files instead."""

    def __init__(self, provider: DataProvider, context: RequestContext, experiment: str, audit: FileAudit) -> None:
        self._provider = provider
        self._context = context
        self._experiment = experiment
        self._audit = audit

    @property
    def settled(self) -> bool:
        return self._audit.settled

    def runs(self) -> list[RunLog]:
        provider = self._provider
        with ThreadPoolExecutor(_CALLS_AT_ONCE) as pool:
            answers = [
                pool.submit(self._ask, provider.list_tensors, plugin_name=PLUGIN),
                pool.submit(self._ask, provider.read_tensors, plugin_name=PLUGIN, downsample=1),
                pool.submit(self._ask, provider.list_tensors, plugin_name=HPARAMS_PLUGIN, run_tag_filter=_HPARAMS),
            ]
        heads, points, hparams = (answer.result() for answer in answers)
        # The Python loader drops points when it meets a second `SessionLog.START`.
        purged = {run for run, tags in heads.items() if not all(points.get(run, {}).get(tag) for tag in tags)}
        reread = self._audit.reread(set(map(_name, heads)), set(map(_name, purged)))

        directories = {}
        for run in {*heads, *hparams}:
            series = [
                Entry(PLUGIN, tag, head.plugin_content, b"".join(map(_payload, points.get(run, {}).get(tag, ()))))
                for tag, head in heads.get(run, {}).items()
            ]
            described = hparams.get(run, {}).get(HPARAMS_TAG)
            values = decode_hparams(described.plugin_content) if described else {}
            directories[_name(run)] = DirectoryLog(_name(run), series, hparams=values)
        return assemble(directory for _, directory in sorted((directories | reread).items()))

    def bulk(self, stream: StreamLog, wanted: Callable[[bytes], bool]) -> Iterable[bytes]:
        if files := self._audit.substitute(stream.directory):
            return files.bulk(stream, wanted)
        provider, where = self._provider, {"plugin_name": BULK_PLUGIN, "run_tag_filter": _only(stream.directory)}
        with ThreadPoolExecutor(_CALLS_AT_ONCE) as pool:
            labels = pool.submit(self._ask, provider.list_blob_sequences, **where)
            sequences = self._ask(provider.read_blob_sequences, downsample=1, **where)
            keys = [
                reference.blob_key
                for run, tags in labels.result().items()
                for tag, series in tags.items()
                if stream_of(tag) == stream.id and wanted(series.plugin_content)
                for datum in sequences.get(run, {}).get(tag, ())
                for reference in datum.values
            ]
            return list(pool.map(lambda key: provider.read_blob(self._context, blob_key=key), keys))

    def readings(self, stream: StreamLog) -> Iterable[Sequence[bytes]]:
        if stream.start and stream.start.own_directory:
            return []
        if files := self._audit.substitute(stream.directory):
            return files.readings(stream)
        tensors = stream.progress.tensors if stream.progress else 1
        points = self._ask(
            self._provider.read_tensors,
            plugin_name=READINGS_PLUGIN,
            downsample=max(_READINGS_PER_STREAM // max(tensors, 1), _LEAST_READINGS_PER_TENSOR),
            run_tag_filter=_only(stream.directory),
        )
        return [
            [_payload(datum) for datum in data]
            for run in points.values()
            for tag, data in run.items()
            if stream_of(tag) == stream.id
        ]

    def _ask(self, method: Callable[..., Any], **arguments: Any) -> Any:
        return method(self._context, experiment_id=self._experiment, **arguments)


def _payload(datum: TensorDatum) -> bytes:
    value = datum.numpy.item() if datum.numpy.size == 1 else None
    return value if isinstance(value, bytes) else b"not ours"


def _name(run: str) -> str:
    """`--logdir_spec` calls the top directory of the group `a` "a/.", and what lies below it "a/nan"."""
    return posixpath.normpath(run)


def _only(directory: str) -> RunTagFilter:
    return RunTagFilter(runs=[directory, f"{directory}/."])
