"""Checks a run's report, as `report --json` gives it, and what became of the watched program."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from tests.generated.oracle.diary import Entry, bad_roles, kinds_in
from tests.generated.oracle.findings import Findings
from tests.generated.oracle.origins import Json, OriginCheck
from tests.generated.oracle.places import arrays_named
from tests.generated.oracle.sentences import Subject, check_sentences
from tests.generated.oracle.truth import Ending, Incident, Truth, leading


class ReportCheck:
    """The check of one report adds to `findings`."""

    def __init__(self, run: Json, truth: Truth, findings: Findings) -> None:
        self.run, self.truth, self.findings = run, truth, findings
        self.missed = {
            (attempt["attempt"], step)
            for attempt in run["attempts"]
            for first, last in attempt["missed"]
            for step in range(first, last + 1)
        }

    def check(self) -> None:
        self.findings.compare("the number of attempts", len(self.run["attempts"]), len(self.truth.program.attempts()))
        covered = [incident for reported in self.run["incidents"] for incident in self._check_incident(reported)]
        unseen = [incident for incident in self.truth.incidents if not any(incident is each for each in covered)]
        for incident in unseen:
            what = f"the incident at {incident.first.split} step {incident.first.step} is not reported"
            if self.findings.require(all(map(self._was_missed, incident.entries)), what):
                self.findings.missing.append(what)
        deciding = [each for each in self.truth.incidents if each.first.attempt == self.truth.deciding_attempt]
        self._check_status(deciding, [each for each in deciding if not all(map(self._was_missed, each.entries))])
        self._check_harmless()
        self._check_mentions()

    def _was_missed(self, entry: Entry) -> bool:
        return entry.split == "train" and (entry.attempt, entry.step) in self.missed

    def _incident_at(self, origin: Json) -> tuple[Incident, Entry] | None:
        earliest, step = origin["step_range"]
        for incident in self.truth.incidents:
            first = incident.first
            # A rollout takes no gradient, so it cannot be told from validation.
            is_split = origin["split"] == first.split or first.raised
            is_first = first.step <= step and all(self._was_missed(e) for e in incident.entries if e.step < earliest)
            is_first = is_first and incident.last.step >= earliest
            if first.attempt == origin["attempt"] and is_split and is_first and step == origin["step"]:
                return next(((incident, entry) for entry in incident.entries if entry.step == step), None)
        return None

    def _check_incident(self, reported: Json) -> list[Incident]:
        """Returns the true incidents that it covers."""
        origin, findings = reported["origin"], self.findings
        if _follows_missed_step(origin):
            findings.lacks("it is left open what harm a missed training step did")
            return [
                each for each in self.truth.incidents if origin["step_range"][0] <= each.first.step <= origin["step"]
            ]
        if (found := self._incident_at(origin)) is None:
            findings.false.append(f'no incident begins where "{reported["verdict"]}" says')
            return []
        whole, entry = found
        incident = whole
        has_passed = not any(bad_roles(each.left) for each in whole.entries if each.step < entry.step)
        if origin["step_range"][0] > whole.first.step or (
            entry is not whole.first and has_passed and entry.is_bad("x")
        ):
            findings.lacks("the first harmful step was missed")
            incident = replace(whole, entries=[each for each in whole.entries if each.step >= entry.step])
        if any(fact.startswith("nothing earlier was read") for fact in reported["facts"]):
            findings.lacks("whether the value was meant is left open", reported["facts"])
            return [whole, *self._recurrences(incident, reported)]
        series = [incident, *self._recurrences(incident, reported)]
        findings.compare(f"lasting (step {origin['step']})", reported["lasting"], series[-1].lasting)
        ends = [series[-1].last.step]
        ends += [ends[0] - 1] * self._was_missed(series[-1].last)
        ends += [ends[0] + 1] * (bool(incident.damaged) and self.truth.program.validates_after(ends[0] + 1))
        is_continued = any(_follows_missed_step(each["origin"]) for each in self.run["incidents"])
        ends += [entry.step] * (self._was_missed(entry) and is_continued)  # The rest is reported with its range.
        findings.compare("last_step", reported["last_step"], *ends)
        subject = Subject(OriginCheck(origin, incident, entry, findings), series)
        subject.check.run()
        reached = set(reported["reached"]) & {"weight", "slot", "state"}
        written = {role for each in series for entry in each.entries for role in bad_roles(entry.written)}
        findings.require(reached <= written, f"reached is {reported['reached']}, but the twin wrote {sorted(written)}")
        check_sentences([reported["verdict"], *reported["facts"]], subject)
        return [whole, *series[1:]]

    def _recurrences(self, incident: Incident, reported: Json) -> list[Incident]:
        """Those that pass, at the same place. One whose damage lasts is an incident of its own."""
        first, origin = incident.first, reported["origin"]
        later = [
            each
            for each in self.truth.incidents
            if (each.first.attempt, each.first.split) == (first.attempt, first.split)
            if first.step < each.first.step <= reported["last_step"] and not each.lasting
        ]
        between = range(incident.last.step + 1, later[0].first.step) if later else ()
        if between and all((first.attempt, step) in self.missed for step in between):
            self.findings.lacks("two incidents that only missed steps part are taken for one")
            return later
        elsewhere = [each for each in later if each.birth.site != incident.birth.site]
        # JAX reads no layers, so without a replay faults in different places show first in the same tensor.
        is_blind = self.truth.program.driver == "jax" and origin["replay"] != "reproduced"
        if elsewhere and is_blind and origin["phase"] in ("loss", "backward"):
            self.findings.lacks("a later birthplace is not named", origin["replay_reason"] or not first.program.replay)
            return later
        return [each for each in later if each.birth.site == incident.birth.site]

    def _check_status(self, incidents: list[Incident], seen: list[Incident]) -> None:
        run, findings = self.run, self.findings
        if run["status"] == "unknown":
            if findings.require(not seen, "status is unknown, though harmful steps were read"):
                findings.lacks("status is unknown", self.missed)
            return
        if run["origin"] and _follows_missed_step(run["origin"]):
            return
        if not incidents:
            findings.compare("status", run["status"], *self._harmless_statuses())
            findings.compare("origin", run["origin"] and run["verdict"], None)
            return
        main = leading(seen or incidents)
        findings.compare("status", run["status"], "failed" if main.lasting else "recovered")
        if not findings.require(run["origin"], "there is no origin"):
            return
        found = self._incident_at(run["origin"])
        findings.require(
            found is None or found[0] is main,
            f"the incident of step {run['origin']['step']} leads, but that of step {main.first.step} should",
        )
        own = next((each for each in run["incidents"] if each["origin"] == run["origin"]), None)
        findings.require(own and run["verdict"].startswith(own["verdict"]), "the verdict is not its incident's")

    def _harmless_statuses(self) -> list[str]:
        """Inputs, gradients and variables are always read. Layers are not in every framework."""
        entries = self.truth.entries_of(self.truth.deciding_attempt)
        read = [entry for entry in entries if not self._was_missed(entry)]
        if any(
            e.is_bad("x") or e.is_bad("y") or e.has_bad_gradient or any(map(kinds_in, e.left.values())) for e in read
        ):
            return ["benign"]
        is_anywhere = any(entry.is_bad(name) for entry in entries for values in entry.passes for name in values)
        return ["finite", "benign"] if is_anywhere else ["finite"]

    def _check_harmless(self) -> None:
        for value in self.run["harmless"]:
            entries = [e for e in self.truth.entries_of(self.truth.deciding_attempt) if e.step == value["first_step"]]
            arrays = [array for entry in entries for array in arrays_named(entry, value["tensor"], value["phase"])]
            kinds = {kind for array in arrays for kind in kinds_in(array)}
            self.findings.require(
                set(value["kinds"]) <= kinds,
                f"{value['tensor']} ({value['phase']}) held no harmless {value['kinds']} at step {value['first_step']}",
            )

    def _check_mentions(self) -> None:
        """What the run's own sentences repeat must be what its incidents say."""
        verdict, incidents = self.run["verdict"], self.run["incidents"]
        headlines = [incident["verdict"].partition(";")[0] for incident in incidents]
        for sentence in [verdict, *self.run["facts"]]:
            for mention in re.findall(r"first (?:NaN|[+-]Inf) [^;]*", sentence):
                self.findings.require(mention.startswith(tuple(headlines)), f'"{mention}" is no incident')
        if any(incident.first.attempt < self.truth.deciding_attempt for incident in self.truth.incidents):
            self.findings.require("attempt 1" in verdict, "the verdict does not mention the harm before the restart")
        if claim := re.search(r"over steps? (\d+)(?: to (\d+))?", self.run["verdict"]):
            last = self.truth.entries[-1]
            is_within = int(claim[2] or claim[1]) <= last.step
            self.findings.require(is_within, f'"{self.run["verdict"]}" covers steps that never ran')


def _follows_missed_step(origin: Json) -> bool:
    """What a validation pass or a running metric shows after one may be that step's doing, and the range says so."""
    return origin["step_range"][0] < origin["step"] and (origin["split"] == "validation" or origin["phase"] == "metric")


def check_ending(ending: Ending, truth: Truth, attempt: int, findings: Findings) -> None:
    """The watcher must have changed nothing, but for what `on_nan` promises."""
    program, entries = truth.program, truth.entries_of(attempt)
    last = entries[-1]
    errors = ["NonFiniteError" if program.on_nan == "raise" and last.is_harmful else None]
    if last.raised:
        errors = ["RolloutError", *(errors if program.on_nan in ("stop", "raise") else [])]
    findings.require(ending.error in errors, f"the program ended with {ending.error}, but should with {errors[0]}")
    # A watcher may learn that a step has ended only when the next begins, and JAX's reads its results later still.
    steps = sum(entry.split == "train" for entry in entries)
    is_on_time = steps <= ending.steps and (ending.steps <= steps + 1 or program.driver == "jax")
    findings.require(is_on_time, f"the program began {ending.steps} steps, but should {steps}")
    is_exact = program.mode == "eager"
    differing = [
        name
        for (role, name), array in last.left.items()
        if role != "slot" and not _agree(ending.variables[role, name], array, is_exact)
    ]
    findings.require(not differing, f"the watched run's {', '.join(differing)} differ from the twin's")
    findings.require(
        differing or bad_roles(ending.variables) <= bad_roles(last.left),
        "the watched run's slots are bad, unlike the twin's",
    )


def _agree(watched: np.ndarray, twin: np.ndarray, is_exact: bool) -> bool:
    if is_exact:
        return np.array_equal(watched, twin, equal_nan=True)
    finite = np.isfinite(twin)
    return np.array_equal(np.isfinite(watched), finite) and np.allclose(watched[finite], twin[finite], 1e-3, 1e-4)
