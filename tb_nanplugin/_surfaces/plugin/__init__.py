"""The TensorBoard plugin. TensorBoard imports this unguarded, so whatever could fail is imported later."""

from __future__ import annotations

from typing import Any

from tensorboard.plugins import base_plugin


class NanLoader(base_plugin.TBLoader):
    def load(self, context: base_plugin.TBContext) -> Any:
        return None
