"""Says where each op of an eager rerun ran: in which layer and phase, and at which line."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

from tb_nanplugin._adapters.keras.nodes import stack_with_builders
from tb_nanplugin._adapters.tensorflow import internals
from tb_nanplugin._watch.replay.lineage import OpKind, Site
from tb_nanplugin._watch.replay.source import Frame

PLUMBING = (
    "/tensorflow/", "/keras/src/backend/", "/keras/src/ops/", "/keras/src/utils/", "/keras/src/tree/",
    "/keras/src/layers/layer.py", "/tf_keras/src/utils/", "/tf_keras/src/engine/base_layer",
)  # fmt: skip
_OP_LIBRARIES = ("/tensorflow/python/ops/", "/keras/src/backend/", "/keras/src/ops/")
_DISPATCHERS = ("/tensorflow/python/", "/keras/src/utils/")
_POINTWISE = {
    "Abs", "Acos", "Acosh", "Add", "AddN", "AddV2", "Asin", "Asinh", "Atan", "Atan2", "Atanh", "BiasAdd", "Cast",
    "ClipByValue", "Cos", "Cosh", "Div", "DivNoNan", "Elu", "Erf", "Erfc", "Erfinv", "Exp", "Expm1", "Identity", "Inv",
    "LeakyRelu", "Lgamma", "Log", "Log1p", "Maximum", "Minimum", "Mul", "MulNoNan", "Neg", "Pow", "RealDiv",
    "Reciprocal", "ReciprocalGrad", "Relu", "Relu6", "Rsqrt", "RsqrtGrad", "Selu", "Sigmoid", "SigmoidGrad", "Sin",
    "Sinh", "Softplus", "Sqrt", "SqrtGrad", "Square", "SquaredDifference", "StopGradient", "Sub", "Tan", "Tanh",
    "TanhGrad", "Xdivy", "Xlog1py", "Xlogy", "AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp",
}  # fmt: skip
_SELECTS = ("Select", "SelectV2")


def kind_of(op: str) -> OpKind:
    return "select" if op in _SELECTS else "pointwise" if op in _POINTWISE else "other"


class Sites:
    """These follow one rerun through its layers and backward passes."""

    def __init__(self, outside: Site) -> None:
        """`outside` has the name and the phase of the code outside every layer."""
        self.outermost: FrameType | None = None
        """The frame that calls the step."""
        self._open = [outside]
        self._differentiable: dict[int, tuple[Any, Site]] = {}
        """By the `id` of an op's attributes, which a tape hands to its derivative."""
        self._backward: Site | None = None
        self._custom: tuple[Site, FrameType] | None = None

    @property
    def name(self) -> str:
        return self._open[-1].name

    @property
    def is_in_layer(self) -> bool:
        return len(self._open) > 1

    @contextlib.contextmanager
    def inside(self, site: Site) -> Iterator[None]:
        self._open.append(site)
        try:
            yield
        finally:
            self._open.pop()

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        earlier, self._backward = self._backward, Site("", "backward")
        try:
            yield
        finally:
            self._backward = earlier

    def with_origin(self, derivative: Callable[..., Any]) -> Callable[..., Any]:
        """For a custom gradient whose forward call is ending. The ops of the result bear the name of this layer."""
        origin = replace(self._open[-1], frames=self._frames(self.outermost))

        def run(*gradients: Any) -> Any:
            earlier, self._custom = self._custom, (origin, sys._getframe())
            try:
                return derivative(*gradients)
            finally:
                self._custom = earlier

        return run

    def of_op(self, op: str, attrs: Any) -> Site:
        """Call it while the op's frames are live."""
        if self._backward is None:
            frames = self._frames(self.outermost)
            site = replace(self._open[-1], op=op, frames=frames, kind=kind_of(op), composite=composite_in(frames))
        else:
            site = replace(self._of_derivative(op, self._backward), op=op, kind=kind_of(op))
        if attrs:
            self._differentiable[id(attrs)] = (attrs, site)
        return site

    def _of_derivative(self, op: str, latest: Site) -> Site:
        attrs = internals.differentiated_attrs(sys._getframe())
        if forward := self._differentiable.get(id(attrs), (None, None))[1]:
            # That may be a derivative's op itself, which has the place of the op that the user wrote.
            written = forward.forward_op or forward.op
            self._backward = replace(forward, phase="backward", forward_op=written, forward_kind=None)
            return replace(self._backward, forward_kind=forward.kind)
        if self._custom:
            origin, frame = self._custom
            self._backward = Site(origin.name, "backward", frames=[*self._frames(frame), *origin.frames])
        elif op != "AddN":  # That sums the gradients just computed.
            self._backward = Site("", "backward", frames=self._frames(self.outermost))
        return self._backward or latest

    def _frames(self, outermost: FrameType | None) -> list[Frame]:
        return stack_with_builders(sys._getframe(), outermost)


def composite_in(frames: Sequence[Frame]) -> str | None:
    """The function of TensorFlow or of `keras.ops` that was called from outside them."""

    def is_in(frame: Frame, directories: Sequence[str]) -> bool:
        return any(directory in frame.file.replace(os.sep, "/") for directory in directories)

    inner = itertools.takewhile(lambda frame: is_in(frame, _OP_LIBRARIES + _DISPATCHERS), frames)
    names = [frame.function for frame in inner if is_in(frame, _OP_LIBRARIES) and "wrapper" not in frame.function]
    return next((name for name in reversed(names) if name[0].isalpha() and name != "call"), None)
