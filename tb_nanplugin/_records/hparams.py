"""The settings that a user has logged for TensorBoard's HParams plugin."""

from __future__ import annotations

import math

from google.protobuf import struct_pb2
from google.protobuf.message import DecodeError
from tensorboard.plugins.hparams import plugin_data_pb2

from tb_nanplugin._records.model import Scalar

# The plugin's own `metadata` module has these too, but importing it imports TensorBoard's stand-in for TensorFlow.
HPARAMS_PLUGIN = "hparams"
HPARAMS_TAG = "_hparams_/session_start_info"


def decode_hparams(content: bytes) -> dict[str, Scalar]:
    """The values in the plugin content of `HPARAMS_TAG`. Empty if it does not parse: it is not ours to complain."""
    try:
        logged = plugin_data_pb2.HParamsPluginData.FromString(content).session_start_info.hparams
    except (DecodeError, UnicodeDecodeError):
        return {}
    return {name: _plain(logged[name]) for name in sorted(logged)}


def _plain(value: struct_pb2.Value) -> Scalar:
    kind = value.WhichOneof("kind")
    if kind == "number_value":  # Whole numbers are stored as floats too.
        number = value.number_value
        if not math.isfinite(number):
            return str(number)
        return int(number) if number.is_integer() and abs(number) < 2**53 else number
    return getattr(value, kind) if kind in ("string_value", "bool_value") else None
