"""Records to bytes and back: a header with a version and a checksum, then JSON, deflated if it is long."""

from __future__ import annotations

import base64
import binascii
import dataclasses
import functools
import json
import math
import struct
import types
import typing
import zlib
from collections.abc import Callable
from typing import Any, Literal, NoReturn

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
        ((name, fields),) = _DECODER.decode(text.decode()).items()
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
        raise DamagedRecordError(f"a record cannot be decompressed ({error})") from error
    if len(inflated) > limit:
        raise DamagedRecordError(f"a record inflates to more than its limit of {limit:,} bytes")
    return inflated


def _to_json(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    # Most fields keep their defaults, and a reader pays for each one that is written.
    kind: type = type(value)
    defaults = _defaults(kind)
    return {
        name: item
        for name, item in vars(value).items()
        if name not in defaults or type(item) is not type(defaults[name]) or item != defaults[name]
    }


@functools.cache
def _defaults(record_type: Any) -> dict[str, Any]:
    declared = dataclasses.fields(record_type)
    return {each.name: each.default for each in declared if each.default is not dataclasses.MISSING}


_ENCODER = json.JSONEncoder(default=_to_json, separators=(",", ":"), allow_nan=False)


@functools.lru_cache(4096)
def _parse_int(text: str) -> int | float:
    """One that NumPy could not hold becomes a float, which no field of integers takes."""
    return number if -(2**63) <= (number := int(text)) < 2**63 else float(text)


_DECODER = json.JSONDecoder(parse_int=_parse_int)


@functools.cache
def _parser(annotation: Any) -> Callable[[Any], Any]:
    """A function that checks parsed JSON against a type of `model.py` and builds it, unless it is plain."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return _record_parser(annotation)
    if origin in (typing.Union, types.UnionType):
        options = [_parser(option) for option in arguments if option is not type(None)]
        return functools.partial(_parse_union, options) if len(options) > 1 else options[0]
    if origin is Literal:
        return lambda value: value if value in arguments else _refuse(value)
    if origin is dict:
        parse_item, plain = _parser(arguments[1]), _plain_types(arguments[1])
        return lambda value: {key: item if type(item) in plain else parse_item(item) for key, item in value.items()}
    if origin is tuple and arguments[-1] is Ellipsis:
        return _sequence_parser(arguments[0])
    if origin is tuple:
        parts = [(_plain_types(hint), _parser(hint)) for hint in arguments]
        return lambda value: tuple(
            item if type(item) in plain else parse(item) for (plain, parse), item in zip(parts, value, strict=True)
        )
    if annotation is bytes:
        return binascii.a2b_base64
    if annotation is float:
        return lambda value: float(value) if type(value) in (int, float) and math.isfinite(value) else _refuse(value)
    return lambda value: value if type(value) is annotation else _refuse(value)


def _record_parser(record_type: Any) -> Callable[[Any], Any]:
    """Reading a large logdir is mostly this, so a plain value costs no call, and `__init__` is passed by."""
    hints = typing.get_type_hints(record_type)
    known = {name: (name, _plain_types(hint), _parser(hint)) for name, hint in hints.items()}
    required = hints.keys() - _defaults(record_type)
    new, assign = object.__new__, object.__setattr__

    def parse(given: Any) -> Any:
        fields = {}
        for key, item in given.items():
            if key in known:  # Unknown fields are passed over, so that adding one needs no new format.
                name, plain, parse_item = known[key]  # `key` is a new string in each record, and `name` is shared.
                fields[name] = item if type(item) in plain else parse_item(item)
        if not fields.keys() >= required:
            return record_type(**fields)  # It makes what has a factory, and refuses the rest.
        record = new(record_type)
        assign(record, "__dict__", fields)  # The defaults are attributes of the class.
        return record

    return parse


def _sequence_parser(item_type: Any) -> Callable[[Any], tuple[Any, ...]]:
    parse_item, plain = _parser(item_type), _plain_types(item_type)

    def parse(items: Any) -> tuple[Any, ...]:
        if type(items) is not list:
            _refuse(items)
        for item in items:
            if type(item) not in plain:
                return tuple([item if type(item) in plain else parse_item(item) for item in items])
        return tuple(items)

    return parse


def _plain_types(annotation: Any) -> set[type]:
    """Those that the annotation takes as JSON gives them."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return {str, int, bool, type(None)}.intersection(typing.get_args(annotation) if is_union else [annotation])


def _parse_union(options: list[Callable[[Any], Any]], value: Any) -> Any:
    for parse in options[:-1]:
        try:
            return parse(value)
        except TypeError:
            continue
    return options[-1](value)


def _refuse(value: Any) -> NoReturn:
    raise TypeError(f"unexpected {value!r:.40}")
