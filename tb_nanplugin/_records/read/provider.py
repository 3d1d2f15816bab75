"""Reads records through TensorBoard's data provider, which serves every form of logdir."""

from __future__ import annotations

import itertools
import os
import posixpath
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from tensorboard.context import RequestContext
from tensorboard.data.provider import DataProvider, RunTagFilter, TensorDatum

from tb_nanplugin._records.history.files import FileAudit, FileSource
from tb_nanplugin._records.hparams import HPARAMS_PLUGIN, HPARAMS_TAG, decode_hparams
from tb_nanplugin._records.read.logs import DirectoryLog, RunLog, StreamLog, assemble, run_name
from tb_nanplugin._records.series import BULK_PLUGIN, PLUGIN, READINGS_PLUGIN, Entry, stream_of
from tb_nanplugin._records.stock.sample import sampled_logs
from tb_nanplugin._records.stock.sources import StockFollower
from tb_nanplugin._records.stock.tracks import StockLog

_CALLS_AT_ONCE = 64
"""A call to the fast loader takes 40 ms however small it is, nearly all of it spent waiting for a TCP timer."""
_MOST_STREAMS_BY_CALLS = 16
"""Each bulk record takes a call of its own, so those of more streams come from the files if they are local."""
_HPARAMS = RunTagFilter(tags=[HPARAMS_TAG])
_READINGS_PER_STREAM = 25_000
_LEAST_READINGS_PER_TENSOR = 16
_STREAMS_OF_READINGS_AT_ONCE = 16

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class ProviderSource:
    """For one request. Where `audit` finds that TensorBoard has lost records, they come from the files instead."""

    def __init__(
        self,
        provider: DataProvider,
        context: RequestContext,
        experiment: str,
        audit: FileAudit,
        follower: StockFollower,
    ) -> None:
        self._provider = provider
        self._context = context
        self._experiment = experiment
        self._audit = audit
        self._follower = follower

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

    def location(self, run: str) -> str | None:
        files = self._audit.local(run)
        return os.path.abspath(path) if files and (path := files.path_of(run)) else None

    def stock(self, watched: Collection[str]) -> tuple[list[StockLog], bool]:
        """TensorBoard's sample stands in for the files that are out of reach, or are still being read."""
        logs, settled = self._follower.logs(watched)
        read = {log.name for log in logs}
        sampled = sampled_logs(
            self._provider, self._ask, lambda name: name not in read and run_name(name) not in watched
        )
        return logs + sampled, settled

    def bulk(self, streams: Sequence[StreamLog], wanted: Callable[[bytes], bool]) -> Iterator[Sequence[bytes]]:
        sources = [self._files_of(stream, len(streams)) for stream in streams]
        served = [stream for stream, files in zip(streams, sources, strict=True) if not files]
        keys = self._blob_keys(served, wanted) if served else {}
        blobs = _ahead(
            lambda key: self._provider.read_blob(self._context, blob_key=key),
            (key for stream in served for key in keys[stream.directory, stream.id]),
            _CALLS_AT_ONCE,
        )
        for stream, files in zip(streams, sources, strict=True):
            if files:
                yield from files.bulk([stream], wanted)
            else:
                yield list(itertools.islice(blobs, len(keys[stream.directory, stream.id])))

    def readings(self, streams: Sequence[StreamLog]) -> Iterator[Sequence[Sequence[bytes]]]:
        found = _ahead(self._readings, (each for each in streams if each.has_readings), _STREAMS_OF_READINGS_AT_ONCE)
        return (next(found) if stream.has_readings else () for stream in streams)

    def _files_of(self, stream: StreamLog, streams: int) -> FileSource | None:
        is_quicker = streams > _MOST_STREAMS_BY_CALLS and not stream.has_readings  # The user's files may be huge.
        return self._audit.local(stream.directory) if is_quicker else self._audit.substitute(stream.directory)

    def _blob_keys(self, streams: list[StreamLog], wanted: Callable[[bytes], bool]) -> dict[tuple[str, str], list[str]]:
        """By directory and stream."""
        provider = self._provider
        where = {"plugin_name": BULK_PLUGIN, "run_tag_filter": _only({stream.directory for stream in streams})}
        with ThreadPoolExecutor(1) as pool:
            labels = pool.submit(self._ask, provider.list_blob_sequences, **where)
            sequences = self._ask(provider.read_blob_sequences, downsample=1, **where)
        keys: dict[tuple[str, str], list[str]] = defaultdict(list)
        for run, tags in labels.result().items():
            for tag, series in tags.items():
                for datum in sequences.get(run, {}).get(tag, ()) if wanted(series.plugin_content) else ():
                    keys[_name(run), stream_of(tag)] += [reference.blob_key for reference in datum.values]
        return keys

    def _readings(self, stream: StreamLog) -> Sequence[Sequence[bytes]]:
        if files := self._audit.substitute(stream.directory):
            return next(files.readings([stream]))
        tensors = stream.progress.tensors if stream.progress else 1
        points = self._ask(
            self._provider.read_tensors,
            plugin_name=READINGS_PLUGIN,
            downsample=max(_READINGS_PER_STREAM // max(tensors, 1), _LEAST_READINGS_PER_TENSOR),
            run_tag_filter=_only([stream.directory]),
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


def _only(directories: Iterable[str]) -> RunTagFilter:
    return RunTagFilter(runs=[name for directory in directories for name in (directory, f"{directory}/.")])


def _ahead(call: Callable[[_Item], _Result], items: Iterable[_Item], at_once: int) -> Iterator[_Result]:
    """`map` in threads, which holds no more than `at_once` results that have not been asked for."""
    waiting: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(at_once) as pool:
        for item in items:
            waiting.append(pool.submit(call, item))
            if len(waiting) == at_once:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
