"""A manifest for a capsule that has none, as far as the names of its arrays tell."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from tb_nanplugin._watch.protocol import role_of_argument

_LACKS = "it has no manifest, so the call's structure is taken from its keys, and bfloat16 comes as float32"


def manifest_from_keys(keys: Iterable[str]) -> dict[str, Any]:
    batch: dict[str, Any] = {}
    for key in keys:
        if key.startswith("batch/"):
            *parents, leaf = key.split("/")[1:]
            node = batch
            for parent in parents:
                node = node.setdefault(parent, {})
            node[leaf] = key
    # A model's call leaves the labels to the loss. Those of a step, which lie inside its batch, stay there.
    targets = {name: item for name, item in batch.items() if role_of_argument(re.sub(r"#\d+$", "", name)) == "target"}
    return {
        "framework": None,
        "step": None,
        "lacks": _LACKS,
        "dtypes": {},
        "args": [_node(item) for name, item in batch.items() if name not in targets],
        "kwargs": _node({}),
        "targets": _node(targets),
        "ambient": _node({}),
    }


def _node(item: str | dict[str, Any]) -> Any:
    if isinstance(item, str):
        return {"tensor": item, "device": None, "requires_grad": False}
    if item and list(item) == [str(index) for index in range(len(item))]:
        return [_node(each) for each in item.values()]
    return {"dict": [[name, _node(each)] for name, each in item.items()]}
