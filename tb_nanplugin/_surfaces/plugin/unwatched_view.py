"""The runs that have only stock summaries. They have a route of their own, so that they delay no watched verdict."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tb_nanplugin._diagnosis.results import to_json
from tb_nanplugin._surfaces.plugin.query import Query
from tb_nanplugin._surfaces.plugin.wire import pages_of

_MAX_SERIES = 200


def unwatched_view(query: Query) -> dict[str, Any]:
    runs, settled = query.library.unwatched(query.source, refresh=query.parameters.get("page", "0") == "0")
    rows = [to_json(replace(run, series=run.series[:_MAX_SERIES])) | {"series_count": len(run.series)} for run in runs]
    pages = pages_of(rows)
    page = pages[query.number("page", range(len(pages)), default=0)]
    return {"pages": len(pages), "runs": rows[page], "settled": settled}
