"""Works out which modules a user would have given to `watch`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from tb_nanplugin._adapters.torch.deepspeed import is_engine
from tb_nanplugin._adapters.torch.names import unwrap
from tb_nanplugin._adapters.torch.optimizers import Optimizer, share_weights, updated_by
from tb_nanplugin._run.standing import alive
from tb_nanplugin._watch.frameworks import package_of

Found = tuple[list[nn.Module], list[Any]]
"""Models and optimizers."""


def trained_by(optimizers: Sequence[Optimizer], called: nn.Module | None = None) -> Found:
    """The fewest outermost modules that hold the optimizers' weights."""
    roots = _roots(called)
    if engines := [root for root in roots if is_engine(root) and root.optimizer is not None]:
        return [unwrap(engine) for engine in engines], [engine.optimizer for engine in engines]
    # One that shares weights with a later one has been replaced by it, or is the wrapper that has made it.
    kept = [one for at, one in enumerate(optimizers) if not any(share_weights(one, o) for o in optimizers[at + 1 :])]
    owned = {root: set(map(id, root.parameters())) for root in roots}
    models: list[nn.Module] = []
    for optimizer in kept:
        left = set(map(id, updated_by(optimizer))).difference(*(owned[model] for model in models))
        while owned and left & owned[best := max(owned, key=lambda root: (len(left & owned[root]), root is called))]:
            models.append(best)
            left -= owned[best]
    return models, kept


def in_use(called: nn.Module) -> list[nn.Module]:
    """With no optimizer to go by: each outermost module that has weights, with the called one's in front."""
    models, covered = [], set[int]()
    for root in sorted(_roots(called), key=lambda root: (root is not called, called not in root.modules())):
        if package_of(root) == "torch" and not (weights := set(map(id, root.parameters()))) <= covered:
            models.append(root)
            covered |= weights
    return models


def weights_of(models: Sequence[nn.Module], optimizers: Sequence[Any]) -> set[int]:
    weights = [*(w for model in models for w in model.parameters()), *(w for o in optimizers for w in updated_by(o))]
    return set(map(id, weights))


def _roots(called: nn.Module | None) -> list[nn.Module]:
    """The collector does not list what `gc.freeze` has put aside, and a module may not be initialised yet."""
    modules = [module for module in (*alive(nn.Module), called) if module is not None and "training" in vars(module)]
    inner = {id(child) for module in modules for child in module.children()}
    return list({id(module): module for module in modules if id(module) not in inner}.values())
