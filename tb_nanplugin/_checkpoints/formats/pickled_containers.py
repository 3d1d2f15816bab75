"""Inert stand-ins for the plain Python objects in a pickle that `weights_only` refuses.

Settings and bookkeeping bring them into checkpoints. A container gives up its items, and a mere value is dropped.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


class PickledNamespace:
    """This stands in for an object that is nothing but its attributes."""


class PickledValue:
    """This stands in for an object that holds no tensor."""

    def __new__(cls, *_: object) -> Any:
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        pass


class _Mapping:
    """`weights_only` fills nothing but a true dict."""

    def __new__(cls, *_: object) -> Any:
        return {}


def _sequence(items: Iterable[Any] = (), *_: object) -> list[Any]:
    return list(items)


_PATHS = ("Path", "PosixPath", "WindowsPath", "PurePath", "PurePosixPath", "PureWindowsPath")
_BY_STAND_IN: dict[Any, list[str]] = {
    PickledNamespace: [
        *("argparse.Namespace", "jsonargparse._namespace.Namespace", "types.SimpleNamespace"),
        *("collections.UserDict", "collections.UserList", "collections.ChainMap"),
    ],
    _Mapping: [
        "collections.defaultdict",
        *(f"{package}.utilities.data.AttributeDict" for package in ("lightning.fabric", "lightning_fabric")),
        *(f"{package}.utilities.parsing.AttributeDict" for package in ("lightning.pytorch", "pytorch_lightning")),
    ],
    _sequence: ["collections.deque", "builtins.frozenset"],
    PickledValue: [
        *(f"{module}.{name}" for module in ("pathlib", "pathlib._local") for name in _PATHS),
        *(f"builtins.{name}" for name in ("range", "slice", "dict", "list", "tuple", "int", "float", "str", "bool")),
        *(f"datetime.{name}" for name in ("datetime", "date", "time", "timedelta", "timezone")),
        *("decimal.Decimal", "fractions.Fraction", "uuid.UUID", "torch.torch_version.TorchVersion", "typing.Any"),
        *("omegaconf.dictconfig.DictConfig", "omegaconf.listconfig.ListConfig"),
        *("omegaconf.base.ContainerMetadata", "omegaconf.base.Metadata"),
        *(f"omegaconf.nodes.{name}Node" for name in ("Any", "String", "Integer", "Float", "Boolean", "Path")),
    ],
}
STAND_INS = [(stand_in, name) for stand_in, names in _BY_STAND_IN.items() for name in names]
"""For `torch.serialization.safe_globals`."""
