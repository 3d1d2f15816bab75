"""The stock series as TensorBoard's data provider has them: a sample of their points, with the last among them."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterator
from typing import Any

from tensorboard.data.provider import DataProvider, RunTagFilter

from tb_nanplugin._records.stock.tracks import Point, StockLog, Track, edge_kinds, scalar_kinds

_ALL_POINTS = 10**9


def sampled_logs(provider: DataProvider, ask: Callable[..., Any], is_wanted: Callable[[str], bool]) -> list[StockLog]:
    """`ask` calls a method of the provider for the request at hand. `is_wanted` takes a directory's name."""
    runs = {*ask(provider.list_scalars, plugin_name="scalars"), *ask(provider.list_tensors, plugin_name="histograms")}
    names = {run: posixpath.normpath(run) for run in sorted(runs)}
    return [
        StockLog(name, None, dict(_tracks(provider, ask, run)), is_sampled=True)
        for run, name in names.items()
        if is_wanted(name)
    ]


def _tracks(provider: DataProvider, ask: Callable[..., Any], run: str) -> Iterator[tuple[str, list[Track]]]:
    """One run at a time, since the size of an answer is limited."""
    where = {"downsample": _ALL_POINTS, "run_tag_filter": RunTagFilter(runs=[run])}
    for tag, data in ask(provider.read_scalars, plugin_name="scalars", **where).get(run, {}).items():
        track = Track("scalar")
        for datum in data:
            track.add(Point(datum.step, datum.wall_time, scalar_kinds(datum.value)))
        yield from [(tag, [track])] * bool(track.stretches)
    for tag, data in ask(provider.read_tensors, plugin_name="histograms", **where).get(run, {}).items():
        track = Track("histogram")
        for datum in data:
            if (rows := datum.numpy).size and rows.shape[1:] == (3,):
                track.add(Point(datum.step, datum.wall_time, edge_kinds(rows[0, 0], rows[-1, 1])))
        yield from [(tag, [track])] * bool(track.stretches)
