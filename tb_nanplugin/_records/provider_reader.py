"""Reads records through TensorBoard's data provider, which serves every form of logdir."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence

from tensorboard.context import RequestContext
from tensorboard.data.provider import DataProvider, RunTagFilter, TensorDatum

from tb_nanplugin._records.detail_files import FileAudit
from tb_nanplugin._records.file_names import is_writer_directory
from tb_nanplugin._records.hparams import HPARAMS_PLUGIN, HPARAMS_TAG, decode_hparams
from tb_nanplugin._records.logs import DirectoryLog, RunLog, StreamLog, assemble
from tb_nanplugin._records.series import BULK_PLUGIN, PLUGIN, READINGS_PLUGIN, Entry, stream_of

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
        provider, context, experiment = self._provider, self._context, self._experiment
        heads = provider.list_tensors(context, experiment_id=experiment, plugin_name=PLUGIN)
        points = provider.read_tensors(context, experiment_id=experiment, plugin_name=PLUGIN, downsample=1)
        hparams = provider.list_tensors(
            context,
            experiment_id=experiment,
            plugin_name=HPARAMS_PLUGIN,
            run_tag_filter=RunTagFilter(tags=[HPARAMS_TAG]),
        )
        # A writer's file that is damaged from its first record on leaves nothing but a name.
        listed = (run.run_name for run in provider.list_runs(context, experiment_id=experiment))
        ours = {*heads, *filter(is_writer_directory, listed)}
        # The Python loader drops points when it meets a second `SessionLog.START`.
        purged = {run for run, tags in heads.items() if not all(points.get(run, {}).get(tag) for tag in tags)}
        reread = self._audit.reread({_name(run) for run in ours}, {_name(run) for run in purged})

        directories = []
        for run in sorted({*ours, *hparams}):
            series = [
                Entry(PLUGIN, tag, head.plugin_content, b"".join(map(_payload, points.get(run, {}).get(tag, ()))))
                for tag, head in heads.get(run, {}).items()
            ]
            described = hparams.get(run, {}).get(HPARAMS_TAG)
            values = decode_hparams(described.plugin_content) if described else {}
            directories.append(reread.get(_name(run)) or DirectoryLog(_name(run), series, hparams=values))
        return assemble(directories)

    def bulk(self, stream: StreamLog, wanted: Callable[[bytes], bool]) -> Iterator[bytes]:
        if files := self._audit.substitute(stream.directory):
            yield from files.bulk(stream, wanted)
            return
        provider, context, runs = self._provider, self._context, _spellings(stream.directory)
        labels = provider.list_blob_sequences(
            context, experiment_id=self._experiment, plugin_name=BULK_PLUGIN, run_tag_filter=RunTagFilter(runs=runs)
        )
        tags = [
            tag
            for run in labels.values()
            for tag, series in run.items()
            if stream_of(tag) == stream.id and wanted(series.plugin_content)
        ]
        if not tags:
            return
        sequences = provider.read_blob_sequences(
            context,
            experiment_id=self._experiment,
            plugin_name=BULK_PLUGIN,
            downsample=1,
            run_tag_filter=RunTagFilter(runs=runs, tags=tags),
        )
        for data in (data for run in sequences.values() for data in run.values()):
            for reference in (reference for datum in data for reference in datum.values):
                yield provider.read_blob(context, blob_key=reference.blob_key)

    def readings(self, stream: StreamLog) -> Iterable[Sequence[bytes]]:
        if stream.start and stream.start.own_directory:
            return []
        if files := self._audit.substitute(stream.directory):
            return files.readings(stream)
        tensors = stream.progress.tensors if stream.progress else 1
        points = self._provider.read_tensors(
            self._context,
            experiment_id=self._experiment,
            plugin_name=READINGS_PLUGIN,
            downsample=max(_READINGS_PER_STREAM // max(tensors, 1), _LEAST_READINGS_PER_TENSOR),
            run_tag_filter=RunTagFilter(runs=_spellings(stream.directory)),
        )
        return [
            [_payload(datum) for datum in data]
            for run in points.values()
            for tag, data in run.items()
            if stream_of(tag) == stream.id
        ]


def _payload(datum: TensorDatum) -> bytes:
    value = datum.numpy.item() if datum.numpy.size == 1 else None
    return value if isinstance(value, bytes) else b"not ours"


def _name(run: str) -> str:
    """`--logdir_spec` calls the top directory of the group `a` "a/.", and what lies below it "a/nan"."""
    return posixpath.normpath(run)


def _spellings(directory: str) -> list[str]:
    return [directory, f"{directory}/."]
