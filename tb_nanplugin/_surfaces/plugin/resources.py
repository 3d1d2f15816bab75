"""What the page asks for, as JSON. The routes and `report --html` both answer from here.

frontend/src/types.js describes the same shapes from the other side.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tb_nanplugin._surfaces.plugin.detail_views import devices_view, findings_view, grid_view
from tb_nanplugin._surfaces.plugin.parting_view import parting_view
from tb_nanplugin._surfaces.plugin.query import Query
from tb_nanplugin._surfaces.plugin.run_views import attempt_view, run_view, runs_view
from tb_nanplugin._surfaces.plugin.unwatched_view import unwatched_view

Resource = Callable[[Query], dict[str, Any]]

RESOURCES: dict[str, Resource] = {
    "runs": runs_view,
    "run": run_view,
    "attempt": attempt_view,
    "grid": grid_view,
    "devices": devices_view,
    "findings": findings_view,
    "parting": parting_view,
    "unwatched": unwatched_view,
}
