"""The plugin's HTTP routes. docs/dashboard.md lists them."""

from __future__ import annotations

import functools
import json
import logging
from collections.abc import Callable
from typing import Any

from tensorboard import plugin_util
from tensorboard.backend import http_util
from tensorboard.plugins import base_plugin
from werkzeug import wrappers

from tb_nanplugin._diagnosis.wording import printable
from tb_nanplugin._records.history.files import FileAudit
from tb_nanplugin._records.read.provider import ProviderSource
from tb_nanplugin._records.series import PLUGIN
from tb_nanplugin._records.stock.files import STOCK_PLUGINS
from tb_nanplugin._records.stock.sources import StockFollower
from tb_nanplugin._surfaces.plugin.assets import mime_type, read_assets
from tb_nanplugin._surfaces.plugin.library import Library
from tb_nanplugin._surfaces.plugin.query import ParameterError, Query
from tb_nanplugin._surfaces.plugin.resources import RESOURCES, Resource

_logger = logging.getLogger("tb_nanplugin")


class NanPlugin(base_plugin.TBPlugin):
    """The plugin, which serves the page and the resources that it asks for."""

    plugin_name = PLUGIN

    def __init__(self, context: base_plugin.TBContext) -> None:
        self._provider = context.data_provider
        self._audit = FileAudit(context.logdir or "", getattr(context.flags, "logdir_spec", None) or "")
        self._follower = StockFollower(self._audit.roots)
        self._library = Library()
        self._assets = read_assets()

    def frontend_metadata(self) -> base_plugin.FrontendMetadata:
        return base_plugin.FrontendMetadata(es_module_path="/static/index.js", tab_name="NaN")

    def data_plugin_names(self) -> tuple[str, ...]:
        """Data of any of these makes the tab active."""
        return PLUGIN, *STOCK_PLUGINS

    def is_active(self) -> bool:
        """TensorBoard asks only when it holds none of those. The page then shows how to log some."""
        return False

    def get_plugin_apps(self) -> dict[str, Callable[..., Any]]:
        # One exact route for each file, so that no path from a request ever reaches the file system.
        handlers = {f"/static/{path}": functools.partial(self._serve_asset, path) for path in self._assets}
        handlers |= {f"/{name}": functools.partial(self._serve, resource) for name, resource in RESOURCES.items()}
        return {route: wrappers.Request.application(handler) for route, handler in handlers.items()}

    def _serve_asset(self, path: str, request: wrappers.Request) -> wrappers.Response:
        return http_util.Respond(request, self._assets[path], mime_type(path))

    def _serve(self, resource: Resource, request: wrappers.Request) -> wrappers.Response:
        context, experiment = plugin_util.context(request.environ), plugin_util.experiment_id(request.environ)
        source = ProviderSource(self._provider, context, experiment, self._audit, self._follower)
        try:
            answer = resource(Query(self._library, source, request.args))
        except ParameterError as error:
            return http_util.Respond(request, printable(str(error)), "text/plain", code=400)
        except Exception as error:
            _logger.exception("tb_nanplugin: a request failed")
            return http_util.Respond(request, printable(f"{type(error).__name__}: {error}"), "text/plain", code=500)
        body = json.dumps(answer, separators=(",", ":"))
        # Cells are deflated already, and gzip would only take time.
        return http_util.Respond(request, body, "application/json", content_encoding=answer.get("cells") and "identity")
