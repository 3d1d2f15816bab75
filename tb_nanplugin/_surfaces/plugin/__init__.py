"""The TensorBoard plugin. TensorBoard imports this module unguarded, so whatever could fail is imported later."""

from __future__ import annotations

import argparse

from tensorboard.plugins import base_plugin

# Spelled out, since importing the records could fail; a test holds the names to `series.py`.
SAMPLES = {"nan": 1, "nan_readings": 500}


class NanLoader(base_plugin.TBLoader):
    """The entry point through which TensorBoard finds the plugin."""

    def fix_flags(self, flags: argparse.Namespace) -> None:
        """No verdict depends on this: it saves memory, and keeps more of the summary op's latest steps."""
        flags.samples_per_plugin = SAMPLES | (getattr(flags, "samples_per_plugin", None) or {})

    def load(self, context: base_plugin.TBContext) -> base_plugin.TBPlugin:
        """TensorBoard logs a fault in here, and starts without the plugin."""
        from tb_nanplugin._surfaces.plugin.routes import NanPlugin

        return NanPlugin(context)
