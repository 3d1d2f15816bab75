"""The usual remedy, where the evidence points to one."""

from __future__ import annotations

import json

from tb_nanplugin._diagnosis.results import Advice, Origin
from tb_nanplugin._diagnosis.verdict.causes import CAUSES
from tb_nanplugin._diagnosis.verdict.episodes import Outbreak
from tb_nanplugin._diagnosis.verdict.evidence import Evidence
from tb_nanplugin._records.kinds import kind_names
from tb_nanplugin._records.model import Replay, Scalar

_BROKEN_METRIC = Advice("broken_metric", "look at how this metric is computed")
_RUNNING_STATISTICS = Advice(
    "running_statistics",
    "running statistics never recover, and break inference even while the training loss looks fine. Restore them "
    "from an earlier checkpoint, and clip or remove the extreme values that enter this layer",
)


def advise(outbreak: Outbreak, origin: Origin, setting: dict[str, Scalar]) -> list[Advice]:
    """The first cause that fits, and what to do about state that was poisoned on the way."""
    first = outbreak.first
    evidence = Evidence(outbreak, origin, first.spell, first.replay or Replay("unavailable"), setting)
    advice = _first_that_fits(evidence)
    if advice and advice.cause in ("runaway_accumulator", "growing_state"):  # The variable is the cause, not a victim.
        return [advice]
    if origin.phase == "metric":
        advice = advice or _BROKEN_METRIC
        hint = f"If this value is intended, pass expected={_declaration(evidence)} to watch or the callback"
        advice = Advice(advice.cause, f"{advice.text}. {hint}")
    is_poisoned = "state" in outbreak.reached and not first.spell.inherited and outbreak.damage_step is not None
    return [*([advice] if advice else []), *[_RUNNING_STATISTICS] * is_poisoned]


def _first_that_fits(evidence: Evidence) -> Advice | None:
    for name, fits, remedy in CAUSES:
        if fits(evidence):
            return Advice(name, remedy if isinstance(remedy, str) else remedy(evidence))
    return None


def _declaration(evidence: Evidence) -> str:
    """For `expected=`: the metric, and whatever else of it went bad, such as its result beside its variable."""
    spell, kinds = evidence.spell, kind_names(evidence.spell.kinds)
    names = [spell.tensor.name, *spell.followers] if spell.tensor.role == "metric" else [evidence.origin.tensor]
    return json.dumps(dict.fromkeys(names, kinds[0] if len(kinds) == 1 else kinds), ensure_ascii=False)
