"""The framework that this process serves, and all that may differ between the drivers. Everything else must agree."""

import importlib.util
import os

_FRAMEWORKS = ("tensorflow", "torch", "jax")

FRAMEWORK = os.environ.get("FRAMEWORK") or next(filter(importlib.util.find_spec, _FRAMEWORKS), None)
if FRAMEWORK not in _FRAMEWORKS:
    raise ValueError(f"FRAMEWORK is {FRAMEWORK!r}; install one of {_FRAMEWORKS}, and give its name")
DRIVERS = (f"keras-{FRAMEWORK}", FRAMEWORK)

_KERAS = {f"keras-{framework}" for framework in _FRAMEWORKS}
_ALL = _KERAS | set(_FRAMEWORKS)

_LACKING = {
    # A PyTorch loop's metrics are Python code that nothing marks as such.
    "metrics": {"torch"},
    # A jitted function cannot raise because of a value.
    "assertions": {"jax", "keras-jax"},
    # `fit` leaves the update to its optimizer, and is the only loop that shuffles for the user.
    "update by hand": _KERAS,
    "shuffling": _ALL - _KERAS,
    # Only a JAX step takes its variables as an argument.
    "state in variables": {"jax"},
    # Only Keras takes its weights back by their order.
    "weights in a list": {"torch", "jax"},
    # PyTorch's replicas are processes: see tests/on_torch/test_ranks.py.
    "replicas": {"torch", "keras-torch"},
    # Elsewhere each call of the step counts, whether it updates or not.
    "micro-batches": _ALL - {"torch"},
    # JAX replays a jaxpr, when the Python that made it has long returned.
    "live frames": {"jax", "keras-jax"},
    # On JAX, Keras itself forgets a stateful RNN's state after each batch.
    "recurrent state": {"keras-jax"},
    "vmap and scan": _ALL - {"jax"},
}

# The scenarios use the names on the left. `{layer}` and `{loss}` are the names of the program's functions.
_SPELLINGS = {
    # tensors: in Keras and TensorFlow, in a PyTorch loop, in a JAX loop
    "y": ("y", "target", "y"),
    "middle": ("middle", "middle", "middle/{layer}"),
    "loss": ("loss", "loss", "{loss}"),
    "hidden/kernel": ("hidden/kernel", "hidden.kernel", "state/params/hidden/kernel"),
    "head/kernel": ("head/kernel", "head.kernel", "state/params/head/kernel"),
    "hidden/kernel/velocity": ("hidden/kernel/velocity", "hidden.kernel.exp_avg_sq", "state/slots/0/nu/hidden/kernel"),
    "weighted_mean": ("weighted_mean/total", None, "weighted_mean"),
    "middle/memory": ("middle/memory", "middle.memory", "state/buffers/middle/memory"),
    "norm/moving_variance": ("norm/moving_variance", "norm.running_var", "state/buffers/norm/variance"),
}
_OPS = {
    # in TensorFlow, PyTorch and JAX, with or without Keras
    "log": ("Log", "aten.log", "log"),
    "exp": ("Exp", "aten.exp", "exp"),
    "divide": ("RealDiv", "aten.div", "div"),
    "softmax": ("Softmax", "aten._softmax", "sub"),
    "derivative of sqrt": ("SqrtGrad", "SqrtBackward0", "div"),
}


def lacks(driver, feature):
    return driver in _LACKING[feature]


def tensor_name(driver, name, program):
    if driver in _KERAS and program.has_mask:  # `fit` takes its inputs as one argument.
        name = {"x": "x/0", "mask": "x/1"}.get(name, name)
    spelling = _SPELLINGS.get(name, [name] * 3)[_FRAMEWORKS.index(driver) if driver in _FRAMEWORKS else 0]
    return spelling.format(layer=program.layer.__name__, loss=program.loss.__name__)


def op_name(name):
    return _OPS[name][_FRAMEWORKS.index(FRAMEWORK)]
