"""Checks the sentences about an incident. Each pattern stands with what must be true wherever it matches."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.generated.oracle.diary import bad_roles
from tests.generated.oracle.origins import OriginCheck
from tests.generated.oracle.places import was_bad
from tests.generated.oracle.truth import Incident
from tests.generated.program import HALF, ROWS

_KINDS = {"NaN": "nan", "+Inf": "+inf", "-Inf": "-inf"}
_NOUNS = {"weights": "weight", "slots": "slot", "state": "state"}
_LIST = r"\d+(?:(?:, | and )\d+)*"


@dataclass
class Subject:
    """The subject of a sentence is a checked origin, with the true incidents that its report covers."""

    check: OriginCheck
    series: list[Incident]
    """The incident, and its passing recurrences."""

    @property
    def loss_steps(self) -> list[int]:
        return [entry.step for each in self.series for entry in each.entries if entry.is_bad("loss")]

    @property
    def damaged(self) -> set[str]:
        return {role for each in self.series for role in each.damaged}


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _roles(text: str) -> set[str]:
    return {role for noun, role in _NOUNS.items() if noun in text}


def _headline(subject: Subject, kind: str, steps: str, place: str) -> bool:
    origin = subject.check.origin
    is_step = sorted(set(origin["step_range"])) == _numbers(steps)
    return _KINDS[kind] == origin["kind"] and is_step and origin["tensor"] in place and origin["device"] in place


def _headline_of_call(subject: Subject, kind: str, call: str, place: str) -> bool:
    origin = subject.check.origin
    is_call = origin["inference"] and int(call) == origin["batch"]
    return _KINDS[kind] == origin["kind"] and is_call and origin["tensor"] in place and origin["device"] in place


def _rows(subject: Subject, sentence: str) -> bool:
    """Rows are those of the whole batch, unless the sentence says of which part."""
    true = subject.check.rows or []
    said = re.findall(rf"rows? ({_LIST}) (of micro-batch|of turn|of the part|on CPU)?", sentence)
    is_split = subject.check.is_split
    return all(_numbers(rows) == [row % HALF if part and is_split else row for row in true] for rows, part in said)


def _noted(subject: Subject, ids: str) -> bool:
    return _numbers(ids) == [subject.check.ids[row] for row in subject.check.rows or []]


def _examples(subject: Subject, examples: str) -> bool:
    return sorted(_numbers(examples)) == sorted(subject.check.ids[row] for row in subject.check.rows or [])


def _spread(subject: Subject, names: str) -> bool:
    labels = [label for label in re.split(r", | and ", names) if not re.fullmatch(r"\d+ more", label)]
    return all(was_bad(subject.check.entry, label) for label in labels)


def _made(subject: Subject, kind: str, operand: str | None) -> bool:
    operands = {"log": {"NaN": -1, "-Inf": 0}, "exp": {"+Inf": 200}}.get(subject.check.birth.op or "")
    return _KINDS[kind] == subject.check.origin["kind"] and (
        not operands or operand is None or operands.get(kind) == float(operand)
    )


def _among(subject: Subject, counts: str, size: str) -> bool:
    origin = subject.check.origin
    said = {_KINDS[kind]: int(number) for number, kind in re.findall(r"(\d+) (NaN|[+-]Inf)", counts)}
    return said == {kind: n for kind, n in origin["counts"].items() if n} and int(size) == math.prod(origin["shape"])


def _all_lie(subject: Subject, index: str, axis: str = "-1") -> bool:
    if (bad := subject.check.bad_elements) is None:
        return subject.check.origin["first_index"][int(axis)] == int(index)
    return set(bad.nonzero()[int(axis)]) == {int(index)}


def _columns(subject: Subject, columns: str) -> bool:
    if (bad := subject.check.bad_elements) is None:
        return subject.check.origin["first_index"][-1] in _numbers(columns)
    return set(bad.nonzero()[-1]) == set(_numbers(columns))


def _reached(subject: Subject, nouns: str, step: str | None) -> bool:
    entries = [entry for each in subject.series for entry in each.entries if bad_roles(entry.left)]
    return _roles(nouns) <= subject.damaged and (step is None or int(step) == entries[0].step)


def _last_was_dropped(subject: Subject, step: str) -> bool:
    last = subject.series[-1]
    return last.last.dropped and last.last.step == int(step) and not last.healed


def _healthy_again(subject: Subject, step: str | None) -> bool:
    last = subject.series[-1]
    return last.healed and (step is None or int(step) == last.last.step)


def _only_a_metric(subject: Subject) -> bool:
    incident = subject.series[0]
    return incident.only_metric and not bad_roles(incident.first.left)


def _came_back(subject: Subject, at_least: str | None, times: str | None, step: str) -> bool:
    true, said = len(subject.series) - 1, int(times or len(subject.series) - 1)
    if at_least:
        return said <= true and any(int(step) == entry.step for each in subject.series for entry in each.entries)
    return int(step) == subject.series[-1].first.step and said == true


def _is_masked_out(subject: Subject) -> bool:
    """Whether a row at fault has no label, so that a `where` keeps it from the loss."""
    check = subject.check
    labels = check.entry.passes[check.birth.pass_index]["y"][:, 0]
    return any(math.isnan(labels[row % len(labels)]) for row in check.rows or ())


def _surely_bad_losses(subject: Subject) -> list[int]:
    """The twin finishes a step before it drops it. The watcher keeps the harm from the step's later passes too."""
    return [
        entry.step
        for each in subject.series
        for entry in each.entries
        for values in (entry.passes[:1] if entry.dropped and not entry.program.has_micro_batches else entry.passes)
        if "loss" in values and not np.isfinite(values["loss"]).all()
    ]


def _may_be_unread(subject: Subject) -> bool:
    """Only a tripwire whose second pass has failed leaves them unread."""
    program = subject.check.program
    return program.every != 1 and program.injection is not None and subject.check.origin["op"] is None


def _never(subject: Subject) -> bool:
    """No generated program does this."""
    return False


RULES: list[tuple[str, Callable[..., bool]]] = [
    (r"^first (NaN|[+-]Inf) (at step \d+|between steps \d+ and \d+) in ([^;]*)", _headline),
    (r"^first (NaN|[+-]Inf) at call (\d+) in ([^;]*)", _headline_of_call),
    (r"^in batch (\d+)$", lambda s, number: int(number) == s.check.origin["batch"]),
    (r"healthy again(?: after step (\d+))?", _healthy_again),
    (r"only a metric", _only_a_metric),
    (r"made (NaN|[+-]Inf)(?: from (-?[\d.]+)$)?", _made),
    (r"made its first bad value", lambda s: sum(map(bool, s.check.origin["counts"].values())) > 1),
    (r"^(.*) among the (\d+) values of", _among),
    (r"^all of .* is bad", lambda s: sum(s.check.origin["counts"].values()) == math.prod(s.check.origin["shape"])),
    (r"are all in one channel \((\d+)\)", _all_lie),
    (r"are all at index (\d+) of axis (\d+)", _all_lie),
    (r"^at fault: (.*)", _rows),
    (rf"\bexamples? ({_LIST})", _examples),
    (rf"\bcolumns? ({_LIST}) of", _columns),
    (r"^every row of", lambda s: len(s.check.origin["rows"] or ()) in (HALF, ROWS)),
    (r"^step (\d+) is batch (\d+)", lambda s, *at: [*map(int, at)] == [s.check.origin[k] for k in ("step", "batch")]),
    (r"micro-batch (\d+)", lambda s, number: int(number) == s.check.origin["micro_batch"]),
    (r"turn (\d+)", lambda s, number: int(number) == s.check.origin["turn"]),
    (r"step (\d+) was dropped, and no step has run since", _last_was_dropped),
    (r"batch (\d+) of epoch (\d+)", lambda s, *at: [*map(int, at)] == [s.check.origin[k] for k in ("batch", "epoch")]),
    (rf"ids=({_LIST}) \(at fault\)", _noted),
    (r"ids=\[(.*)\]", lambda s, ids: set(_numbers(ids)) <= set(s.check.ids)),
    (r"in the same (?:step|call) it spread to (.*)", _spread),
    (r"the loss showed it in the same (?:step|call)", lambda s: s.check.entry.step in s.loss_steps),
    (
        r"the loss showed it at step (\d+)",
        lambda s, step: int(step) in s.loss_steps[: 1 + bool(s.check.program.injection)] + _surely_bad_losses(s)[:1],
    ),
    (r"the loss did not show it", lambda s: not _surely_bad_losses(s)),
    (r"(?:step|update) was (?:dropped|undone)", lambda s: s.check.entry.dropped),
    (r"did not reach (.*)", lambda s, nouns: not _roles(nouns) & s.damaged),
    (r"\bit reached ([^:;]*?)(?:, from step (\d+) on)?(?:[:;]|$)", _reached),
    (r"born in the update|the learning rate is", lambda s: s.check.birth.site == "update"),
    (r"the loss scaler skipped the update", lambda s: s.check.program.loop == "scaled" and "weight" not in s.damaged),
    (r"it came back(?: (at least )?(\d+) times?)?, last at step (\d+)", _came_back),
    (r"is still there", lambda s: s.series[-1].lasting),
    (r"ended in an exception", lambda s: any(entry.raised for entry in s.series[-1].entries)),
    (r"there before the first watched step", _never),
    (r"the modules' outputs were not read in this step", _may_be_unread),
    (r"the replay differs", _never),
    (r"another worker|other workers|of the vmap", _never),
    (r"or more steps in a row", _never),
    (r"a `where` kept the forward pass finite", _is_masked_out),
    (r"a row that holds only -Inf", _never),
]

NO_CLAIM = re.compile(
    r"magnitude of|^before that .* grew|first among the watched|is unknown|not known|shuffled|capsule"
)
"""Sentences on what is unknown, and on finite magnitudes, which the twin does not follow."""


def check_sentences(sentences: list[str], subject: Subject) -> None:
    findings = subject.check.findings
    for sentence in sentences:
        matches = [(match, rule) for pattern, rule in RULES if (match := re.search(pattern, sentence))]
        findings.require(all(rule(subject, *match.groups()) for match, rule in matches), f'"{sentence}" is false')
        if not matches and not NO_CLAIM.search(sentence):
            findings.unchecked.append(sentence)
