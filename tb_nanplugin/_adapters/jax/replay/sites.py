"""Says of an op where it stands in the user's code, and in which phase of the step."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from tb_nanplugin._adapters.jax.internals import (
    JAX_DIRECTORY,
    call_site_of,
    jax_code_of,
    line_of,
    scopes_and_transforms,
    stack_of,
)
from tb_nanplugin._adapters.jax.observe.graph import Node, bodies
from tb_nanplugin._adapters.jax.observe.marks import LAYER_SCOPE, RATE_SCOPE
from tb_nanplugin._adapters.jax.observe.plan import Plan
from tb_nanplugin._adapters.jax.replay.updates import rate_values
from tb_nanplugin._records.model import LEARNING_RATE, Phase, Role
from tb_nanplugin._watch.replay.lineage import OpKind, Site
from tb_nanplugin._watch.replay.source import Frame, choose_frame

PLUMBING = ("/jax/_src/", "/keras/src/backend/", "/keras/src/ops/", "/keras/src/utils/")

_POINTWISE = frozenset(
    "abs acos acosh add add_any asin asinh atan atan2 atanh cbrt ceil clamp complex conj convert_element_type copy cos "  # noqa: SIM905
    "cosh digamma div erf erf_inv erfc exp exp2 expm1 floor igamma igammac imag integer_pow lgamma log log1p logistic "
    "max min mul name neg polygamma pow pvary real reduce_precision rem round rsqrt sharding_constraint sign sin sinh "
    "sqrt square stop_gradient sub tan tanh".split()
)
_LAYER_OPS = ("dot_general", "conv_general_dilated")
_LOSS_FUNCTION = re.compile(r"loss|entropy|objective|likelihood|(^|_)(nll|mse|mae|bce|kl|elbo)(_|$)", re.IGNORECASE)
_JAX_LIBRARIES = tuple(JAX_DIRECTORY + name for name in ("numpy", "nn", "scipy", "random"))


class Sites:
    """The sites of one step's ops."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._graph = plan, plan.graph
        self.of = functools.cache(self._describe)
        self.phase_of = functools.cache(self._phase)
        graph = plan.graph

        def leading_to(values: list[int]) -> set[int]:
            primal = [value for value in values if not graph.is_transposed(value)]
            return graph.ancestors(primal, lambda value: not graph.is_transposed(value))

        def tapped(*roles: Role) -> list[int]:
            return [tap.value for tap in plan.taps if tap.role in roles]

        # `grad` throws the loss away, but it is still in the jaxpr.
        dead_ends = [v for v in range(len(graph)) if graph.is_differentiated(v) and not plan.derivatives.is_used(v)]
        self._for_loss = leading_to([*plan.losses, *tapped("loss", "output")])
        self._purposes: list[tuple[Phase, set[int]]] = [
            ("state", leading_to(tapped("state"))),
            ("update", leading_to(tapped("weight", "slot"))),
            ("metric", leading_to(tapped("metric"))),
            ("forward", leading_to([*graph.outputs, *dead_ends])),
        ]
        self._rates = set() if plan.ports.has_layers else rate_values(plan)
        self._in_model = leading_to([value for value in range(len(graph)) if graph.op(value) in _LAYER_OPS])

    def _describe(self, node: Node) -> Site:
        places = list(_places(node))
        qualified = {
            Frame(code.co_filename, line_of(code, offset), code.co_name): code.co_qualname
            for place in places
            for code, offset in stack_of(place.eqn)
        }
        frames = list(qualified)
        frame = choose_frame(frames, PLUMBING)
        function = _spell(qualified[frame]) if frame else ""
        scopes = [scope for place in reversed(places) for scope in _scopes(place)]
        phase = self.phase_of(node)
        if self._plan.ports.has_layers:
            layers = [scope.removeprefix(LAYER_SCOPE) for scope in scopes if scope.startswith(LAYER_SCOPE)]
            phase = "loss" if phase == "forward" and not layers else phase
            name = layers[-1] if layers else "loss"
            name = name if phase in ("forward", "loss", "backward") else ""
            if RATE_SCOPE in scopes:
                name, phase = LEARNING_RATE, "update"
        elif not self._rates.isdisjoint(node.results):
            name, phase = LEARNING_RATE, "update"
        else:
            is_method = bool(frame and frame.function.startswith("__"))
            name = "/".join(scopes + [function] * bool(function and not (scopes and is_method)))
            own = re.split("[./]", name)[-1]
            # What a step computes for its loss beside the differentiated function, such as advantages, is no model.
            is_beside = bool(self._plan.derivatives.gradients) and not (node.differentiated or scopes)
            is_for_loss = _LOSS_FUNCTION.search(own) or (is_beside and not self._for_loss.isdisjoint(node.results))
            is_loss = is_for_loss and self._in_model.isdisjoint(node.results)
            phase = "loss" if phase == "forward" and is_loss else phase
            if phase in ("update", "state", "metric") and own == self._graph.jaxpr.jaxpr.debug_info.func_name:
                name = ""  # The variable's path says more than the step's own name.
        forward_op = self._forward_ops.get(node) if phase == "backward" else None
        forward_kind = _kind(forward_op) if forward_op else None
        if forward_kind == "select" and node.op != "select_n":  # It only makes the zeros that the select chooses from.
            forward_kind = "other"
        return Site(
            name, phase, node.op, frames, forward_op, _kind(node.op), forward_kind, composite=_composite(places[0])
        )

    def _phase(self, node: Node) -> Phase:
        derivatives = self._plan.derivatives
        if node.transposed:
            return "backward"
        is_update = not node.differentiated and not derivatives.learned.isdisjoint(node.results)
        if not is_update and not self._for_loss.isdisjoint(node.results):
            return "forward"
        for phase, values in self._purposes:
            if not values.isdisjoint(node.results):
                if phase == "update" and not derivatives.gradients:
                    return "forward"
                return "update" if is_update and phase in ("state", "forward") else phase
        return "update" if is_update else "backward"

    @functools.cached_property
    def _forward_ops(self) -> dict[Node, str]:
        """A derivative's ops bear the call site of the op that they come from, and come after it."""
        latest: dict[object, str] = {}
        found = {}
        for node in self._graph.nodes.values():
            if not bodies(node.eqn) and (site := call_site_of(node.eqn)):
                if self.phase_of(node) != "backward":
                    # The zeros that a derivative needs are made beside its op.
                    latest[site] = latest.get(site, node.op) if node.op == "broadcast_in_dim" else node.op
                elif site in latest:
                    found[node] = latest[site]
        return found


def _kind(op: str) -> OpKind:
    return "select" if op == "select_n" else "pointwise" if op in _POINTWISE else "other"


def _composite(node: Node) -> str | None:
    """The public function of JAX that was called. `node` is the op, or the `jit` of that function."""
    names = [
        code.co_name
        for code in jax_code_of(node.eqn)
        if code.co_filename.startswith(_JAX_LIBRARIES) and not code.co_filename.endswith("array_methods.py")
        if code.co_name[0].isalpha()
    ]
    name = names[-1] if names else node.eqn.params["name"].lstrip("_") if node.op == "jit" else None
    return None if name == node.op else name


def _places(node: Node) -> Iterator[Node]:
    """The node and its callers, from the inside out.

    JAX traces its own functions once, and their insides bear the stack of whoever called them first.
    """
    chain = [node]
    while caller := chain[-1].caller:
        chain = [caller] if calls_library(caller) else [*chain, caller]
    return iter(chain)


def calls_library(node: Node) -> bool:
    """Whether it is the `jit` of one of JAX's own functions."""
    return node.op == "jit" and (bodies(node.eqn)[0].jaxpr.debug_info.func_filename or "").startswith(_JAX_LIBRARIES)


def _scopes(node: Node) -> list[str]:
    """Flax names them after its modules. `einsum` and `checkpoint` add some of their own."""
    scopes = scopes_and_transforms(node.eqn)[0]
    scopes = [scope for scope in scopes if scope != "rematted_computation" and not re.search("->|,", scope)]
    half = len(scopes) // 2
    return scopes[:half] if node.op == "remat2" and scopes[:half] == scopes[half:] else scopes


def _spell(qualified_name: str) -> str:
    """`loss.cell` for `loss.<locals>.cell`, and `Block` for `Block.__call__`."""
    return ".".join(part for part in qualified_name.split(".") if not part.startswith(("<", "__")))
