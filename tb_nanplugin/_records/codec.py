"""Records to bytes and back: a header with a version and a checksum, then JSON, deflated if it is long."""

from __future__ import annotations

import base64
import dataclasses
import functools
import json
import math
import struct
import types
import typing
import zlib
from collections.abc import Callable
from typing import Any, Literal

import google_crc32c
import numpy as np

from tb_nanplugin._records.model import Record

FORMAT = 1
MAX_RECORD_BYTES = 64 << 20

_MAGIC = b"NaN"
_HEADER = struct.Struct("<3sBI")
_DEFLATE_ABOVE = 1024
_RECORD_TYPES = {record_type.__name__: record_type for record_type in typing.get_args(Record)}


class DamagedRecordError(ValueError):
    """Bytes that are no record of a format that this release reads."""


def encode(record: Record) -> bytes:
    body = _ENCODER.encode({type(record).__name__: record}).encode()
    return _seal(zlib.compress(body, 3) if len(body) > _DEFLATE_ABOVE else body)


def encode_reading(step: int, tensor_id: int, magnitude: float | None, kinds: int) -> bytes:
    """`encode(Reading(...))`, but quicker: the summary op pays for one in every call."""
    size = repr(float(magnitude)) if magnitude is not None and math.isfinite(magnitude) else "null"
    return _seal(f'{{"Reading":{{"step":{step},"tensor_id":{tensor_id},"magnitude":{size},"kinds":{kinds}}}}}'.encode())


def encode_progress(time: float, first_step: int, last_step: int, tensors: int) -> bytes:
    """Likewise for a `Progress` whose other fields have their defaults."""
    fields = f'"time":{time!r},"first_step":{first_step},"last_step":{last_step},"tensors":{tensors}'
    return _seal(f'{{"Progress":{{{fields}}}}}'.encode())


def _seal(body: bytes) -> bytes:
    return _HEADER.pack(_MAGIC, FORMAT, google_crc32c.value(body)) + body


def decode(data: bytes) -> Record:
    if len(data) <= _HEADER.size or not data.startswith(_MAGIC):
        raise DamagedRecordError("a record has no valid header")
    _, version, checksum = _HEADER.unpack_from(data)
    if version > FORMAT:
        raise DamagedRecordError(
            f"a record is in format {version}, and this release reads up to {FORMAT}: upgrade tb_nanplugin"
        )
    body = data[_HEADER.size :]
    # TensorBoard's fast loader serves a record whose own checksum is wrong, as long as it parses.
    if google_crc32c.value(body) != checksum:
        raise DamagedRecordError("a record fails its checksum")
    if len(body) > MAX_RECORD_BYTES:
        raise DamagedRecordError(f"a record is larger than its limit of {MAX_RECORD_BYTES:,} bytes")
    text = body if body.startswith(b"{") else inflate(body, MAX_RECORD_BYTES)
    try:
        ((name, fields),) = json.loads(text).items()
        if name in _RECORD_TYPES:
            return _parser(_RECORD_TYPES[name])(fields)
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise DamagedRecordError(f"a record is malformed ({type(error).__name__}: {error})") from error
    raise DamagedRecordError(f"a record is of the type {name!r:.40}, which this release lacks: upgrade tb_nanplugin")


def inflate(data: bytes, limit: int) -> bytes:
    """`zlib.decompress` that refuses to make more than `limit` bytes."""
    try:
        inflated = zlib.decompressobj().decompress(data, limit + 1)
    except zlib.error as error:
        raise DamagedRecordError(f"a record does not inflate ({error})") from error
    if len(inflated) > limit:
        raise DamagedRecordError(f"a record inflates to more than its limit of {limit:,} bytes")
    return inflated


def _to_json(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return base64.b64encode(value).decode() if isinstance(value, bytes) else vars(value)


_ENCODER = json.JSONEncoder(default=_to_json, separators=(",", ":"), allow_nan=False)


@functools.cache
def _parser(annotation: Any) -> Callable[[Any], Any]:
    """A function that checks parsed JSON against a type of `model.py` and builds it."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        fields = {name: _parser(hint) for name, hint in typing.get_type_hints(annotation).items()}
        # Unknown fields are passed over, so that adding one needs no new format.
        return lambda value: annotation(**{key: fields[key](item) for key, item in value.items() if key in fields})
    if origin in (typing.Union, types.UnionType):
        return functools.partial(_parse_union, [_parser(option) for option in arguments], type(None) in arguments)
    if origin is Literal:
        return lambda value: _require(value, value in arguments)
    if origin is dict:
        parse_item = _parser(arguments[1])
        return lambda value: {key: parse_item(item) for key, item in value.items()}
    if origin is tuple and arguments[-1] is Ellipsis:
        parse_item = _parser(arguments[0])
        return lambda value: tuple(map(parse_item, _require(value, isinstance(value, list))))
    if origin is tuple:
        return lambda value: tuple(_parser(hint)(item) for hint, item in zip(arguments, value, strict=True))
    if annotation is bytes:
        return base64.b64decode
    if annotation is float:
        return lambda value: float(_require(value, type(value) in (int, float) and math.isfinite(value)))
    if annotation is int:
        return lambda value: _require(value, type(value) is int and -(2**63) <= value < 2**63)
    return lambda value: _require(value, type(value) is annotation)


def _parse_union(options: list[Callable[[Any], Any]], optional: bool, value: Any) -> Any:
    if value is None and optional:
        return None
    for parse in options[:-1]:
        try:
            return parse(value)
        except TypeError:
            continue
    return options[-1](value)


def _require(value: Any, valid: bool) -> Any:
    if not valid:
        raise TypeError(f"unexpected {value!r:.40}")
    return value
