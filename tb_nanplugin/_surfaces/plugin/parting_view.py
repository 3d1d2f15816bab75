"""Two runs side by side: which rows are the same place, and where their magnitudes part."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from tb_nanplugin._diagnosis.compare.parting import Parting, find_parting
from tb_nanplugin._diagnosis.compare.places import match_tensors
from tb_nanplugin._diagnosis.results import Run
from tb_nanplugin._diagnosis.wording import counted
from tb_nanplugin._records.model import Tensor
from tb_nanplugin._surfaces.plugin.query import Query
from tb_nanplugin._surfaces.plugin.run_views import opening_of
from tb_nanplugin._surfaces.plugin.scope import row_key
from tb_nanplugin._surfaces.plugin.wire import pages_of

_DEPARTURES_SHOWN = 12


def parting_view(query: Query) -> dict[str, Any]:
    runs = query.run(), query.run("other")
    openings = [opening for run in runs if (opening := opening_of(query, run))]
    if len(openings) < 2:
        return {"text": "One of the runs has no readable record.", "departures": [], "renamed": [], "scopes": None}
    # Like is compared with like: the training steps, on the device that went bad.
    device = next((run.origin.device for run in runs if run.origin), openings[0]["device"])
    scopes: list[dict[str, Any]] = [opening | {"split": "train", "device": device} for opening in openings]
    left, right = (
        query.scope_of(run, scope["attempt"], "train").table(device) for run, scope in zip(runs, scopes, strict=True)
    )
    matches = match_tensors(_on_one_device(left.tensors), _on_one_device(right.tensors))
    ours, theirs = [left.tensors[row] for row in matches], [right.tensors[row] for row in matches.values()]
    failed = min((run for run in runs if _failure_step(run) < math.inf), key=_failure_step, default=None)
    parting = find_parting(
        left.sheet.take(list(matches)),
        right.sheet.take(list(matches.values())),
        _failure_step(failed) if failed else math.inf,
        (left.partial[list(matches)], right.partial[list(matches.values())]),
    )
    text = _describe(parting, ours, failed)
    if parting.compared and (left.inner.any() or right.inner.any()):
        text += " The modules' outputs are compared only where both runs read them."
    keys = zip(map(row_key, ours), map(row_key, theirs), strict=True)
    renamed = [pair for pair in keys if pair[0] != pair[1]]
    return {
        "text": text,
        "departures": [
            {
                "key": row_key(ours[departure.row]),
                "steps": [departure.first_step, departure.last_step],
                "magnitudes": [departure.left, departure.right],
            }
            for departure in parting.departures[:_DEPARTURES_SHOWN]
        ],
        "renamed": renamed[pages_of(renamed)[0]],
        "scopes": scopes,
    }


def _on_one_device(tensors: list[Tensor]) -> list[Tensor]:
    return [replace(tensor, device="") for tensor in tensors]


def _failure_step(run: Run) -> float:
    return run.origin.step if run.origin and run.status == "failed" else math.inf


def _describe(parting: Parting, tensors: list[Tensor], failed: Run | None) -> str:
    if not tensors:
        return "The runs have no tensor in common."
    if parting.compared is None:
        until = f" before {failed.run} fails" if failed else ""
        return f"There is no step that both runs recorded{until}."
    bound = "5%" if parting.twins else "a lasting factor of 2"
    if not parting.departures:
        first, last = parting.compared
        ending = f" {failed.run} then fails at step {_failure_step(failed):,}." if failed else ""
        return (
            f"Over steps {first:,} to {last:,} none of {counted(len(tensors), 'shared tensor')} "
            f"differs by more than {bound}{'' if parting.twins else ' and its own noise'}.{ending}"
        )
    departure = parting.departures[0]
    first, last, tensor = departure.first_step, departure.last_step, tensors[departure.row]
    when = f"at step {first:,}" if first == last else f"between steps {first:,} and {last:,}"
    place = f"{tensor.name} ({tensor.phase})" if tensor.phase else tensor.name
    lead = f", {counted(int(_failure_step(failed)) - last, 'step')} before {failed.run} fails" if failed else ""
    rule = "They began alike, so 5% counts" if parting.twins else "They never ran alike, so only a lasting 2× counts"
    return f"They part {when} in {place}, {departure.left:.3g} against {departure.right:.3g}{lead}. {rule}."
