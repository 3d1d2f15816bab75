"""The headline of a verdict, and the phrases that all messages share."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tb_nanplugin._diagnosis.results import Advice, Origin
from tb_nanplugin._records.model import Role, Tensor

KIND_LABELS = {"nan": "NaN", "+inf": "+Inf", "-inf": "-Inf"}

_NUMBERED = re.compile(r"[0-9]+(\.[0-9]+)*")
# Control characters, line separators, and the marks that reorder text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def headline(origin: Origin) -> str:
    is_validation = origin.split == "validation" and not origin.inference
    marks = [mark for mark in (origin.phase, "validation" * is_validation) if mark]
    is_watched = (origin.tensor, origin.phase) == (origin.watched_tensor, origin.watched_phase)
    name = label(origin.tensor, origin.watched_role if is_watched else "output")
    place = f"{name} ({', '.join(marks)})" if marks else name
    return f"first {KIND_LABELS[origin.kind]}{_when(origin)} in {place} on {listing(origin.devices or [origin.device])}"


def _when(origin: Origin) -> str:
    if origin.inference:
        return "" if origin.batch is None else f" at call {origin.batch:,}"
    earliest, step = origin.step_range
    return f" at step {step:,}" if earliest == step else f" between steps {earliest:,} and {step:,}"


def occasion(origin: Origin) -> str:
    return "call" if origin.inference else "step"


def tensor_label(tensor: Tensor) -> str:
    return label(tensor.name, tensor.role)


def label(name: str, role: Role) -> str:
    """A gradient has its weight's name, so running text must say which of the two it means."""
    if role == "output" and _NUMBERED.fullmatch(name):  # In an `nn.Sequential`; alone it would read as a number.
        return f"layer {name}"
    return f"the gradient of {name}" if role == "gradient" else name


def step_span(first: int, last: int) -> str:
    return f"step {first:,}" if first >= last else f"steps {first:,} to {last:,}"


def listing(items: Sequence[object], most: int = 4) -> str:
    """`a`, `a and b`, or `a, b, c and 5 more`."""
    words = [str(item) for item in items]
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """A user's text made safe for a terminal or a log: it cannot move the cursor or forge a line."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def explanation_lines(origin: Origin | None, facts: Sequence[str], advice: Sequence[Advice]) -> list[str]:
    """What stands below a verdict in plain text: the source lines, then facts, then advice."""
    lines = []
    for source in filter(None, (origin.caller, origin.source, origin.library_source) if origin else ()):
        lines += [f"--> {source.file}:{source.line} in {source.function}", f"    {source.code}"]
    lines += [f"note: {fact}" for fact in facts]
    lines += [f"help: {item.text}" for item in advice]
    return [f"  {printable(line)}" for line in lines]
