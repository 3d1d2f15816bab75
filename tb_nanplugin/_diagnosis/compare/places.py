"""Which tensors of different runs are the same place in the model. A rebuilt `dense` is `dense_2`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from tb_nanplugin._diagnosis.results import Origin
from tb_nanplugin._records.model import Tensor

# Keras counts the layers of each type through the whole process, and appends the count to a default name.
_COUNTER = re.compile(r"_\d+(?=[/_]|$)")

_Name = tuple[str, str, int]


def group_origins(origins: Sequence[Origin]) -> list[list[int]]:
    """The indices of the origins that share an op, a phase, a split and a place or a name."""
    by_place: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for index, origin in enumerate(origins):
        # A logged tensor's name is the user's own, and its order says only what else was logged.
        place = (_stem(origin.tensor), origin.order, origin.layer_type) if origin.watched_phase else origin.tensor
        by_place[origin.op, origin.phase, origin.split, place].append(index)

    groups: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for key, members in by_place.items():
        names = {origins[index].tensor for index in members}
        # Where one place has borne several names, a name with a counter in it says nothing about the place.
        telling = names if len(names) == 1 else {name for name in names if name == _stem(name)}
        groups[(*key[:3], min(telling)) if telling else key] += members
    return [sorted(members) for members in groups.values()]


def match_tensors(left: Sequence[Tensor], right: Sequence[Tensor]) -> dict[int, int]:
    """For each position in `left` that has one, the position of the same place in `right`."""
    ours, theirs = _by_name(left), _by_name(right)
    our_kin, their_kin = _by_stem(ours), _by_stem(theirs)
    pairs: dict[_Name, _Name] = {}
    for stem, names in our_kin.items():
        others = their_kin.get(stem, [])
        if len(names) == len(others) and set(names) != set(others) and stem[1] != "logged":
            pairs.update(zip(names, others, strict=True))
        else:
            pairs.update((name, name) for name in names if name in theirs)

    taken = set(pairs.values())
    free = {_slot(right[min(devices.values())]): name for name, devices in theirs.items() if name not in taken}
    for name, devices in ours.items():
        tensor = left[min(devices.values())]
        if name not in pairs and tensor.layer_type and _slot(tensor) in free:
            pairs[name] = free.pop(_slot(tensor))

    matches: dict[int, int] = {}
    for name, other in pairs.items():
        if shared := ours[name].keys() & theirs[other].keys():
            matches.update((ours[name][device], theirs[other][device]) for device in shared)
        else:  # One run on CPUs and the other on GPUs.
            matches.update(zip(ours[name].values(), theirs[other].values(), strict=False))
    return dict(sorted(matches.items()))


def _stem(name: str) -> str:
    return _COUNTER.sub("", name)


def _slot(tensor: Tensor) -> tuple[object, ...]:
    return tensor.order, tensor.role, tensor.layer_type, tensor.occurrence


def _by_name(tensors: Sequence[Tensor]) -> dict[_Name, dict[str, int]]:
    """In execution order, each with its position on each device."""
    positions: dict[_Name, dict[str, int]] = defaultdict(dict)
    for position, tensor in sorted(enumerate(tensors), key=lambda pair: pair[1].order):
        positions[tensor.name, tensor.role, tensor.occurrence].setdefault(tensor.device, position)
    return dict(positions)


def _by_stem(positions: dict[_Name, dict[str, int]]) -> dict[_Name, list[_Name]]:
    kin = defaultdict(list)
    for name, role, occurrence in positions:
        kin[_stem(name), role, occurrence].append((name, role, occurrence))
    return kin
