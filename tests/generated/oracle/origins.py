"""Checks each field of an origin against the incident that it claims to describe."""

from __future__ import annotations

import linecache
from typing import Any

import numpy as np

from tests.generated.data import ids_of
from tests.generated.oracle.diary import KINDS, Entry, kinds_in
from tests.generated.oracle.findings import Findings
from tests.generated.oracle.places import arrays_named, place_named, words_of
from tests.generated.oracle.truth import Incident
from tests.generated.program import HALF, HALFWAY, ROWS

Json = dict[str, Any]

_PHASES = {"target": "input"}
_PLACES = {"input": "x", "target": "y", "forward": "gate", "backward": "gate", "loss": "loss", "metric": "score"}
_OPS = {"sqrt": ("sqrt", "div", "mul"), "div": ("div", "reciprocal")}


class OriginCheck:
    """The check of one origin. `entry` is the step that it names, which is a later one if the first was missed."""

    def __init__(self, origin: Json, incident: Incident, entry: Entry, findings: Findings) -> None:
        self.origin, self.incident, self.entry, self.findings = origin, incident, entry, findings
        self.program, self.birth = entry.program, incident.birth
        self.is_split = self.program.loop == "replicas" or self.program.has_micro_batches
        self.holds_fault = entry is incident.first or any(
            {incident.first.step, entry.step} <= set(fault.steps) for fault in self.program.faults
        )
        """Whether the step that is named has the planted fault in its own batch."""
        self.rows = self.birth.rows if self.holds_fault else None
        """Those at fault, of the whole batch."""
        self.half = self.rows[0] // HALF if self.rows and self.is_split else None
        """The replica or the micro-batch that holds the rows at fault."""
        self.names_birth = self._names_birth()
        self.bad_elements: np.ndarray | None = None
        """Of the tensor that the origin describes, where the twin has it."""

    def run(self) -> None:
        origin, findings = self.origin, self.findings
        excuse = origin["replay_reason"] or not self.program.replay
        findings.require(origin["replay"] != "differs", "the replay differs, though the fault is in the program")
        if self.entry is not self.incident.first:
            findings.lacks("the first step is given as a range")
        elif not self.names_birth:
            blame = f"{origin['tensor']} ({origin['phase']}) is blamed for a fault in {self.birth.site}"
            if findings.require(not origin["op"] and origin["replay"] != "reproduced", blame):
                findings.lacks(blame, excuse)
        elif not origin["op"] and self.birth.site in ("forward", "loss", "backward"):
            findings.lacks("the op is not named", excuse)
        self._check_op()
        self._check_values()
        self._check_rows()
        self._check_devices()
        self._check_position()

    def _names_birth(self) -> bool:
        name, site = self.origin["tensor"], self.birth.site
        if self.origin["phase"] not in (_PHASES.get(site, site), None):
            return False
        if site == "update":  # The fault is a rate that is infinite. After a replay, JAX may name the function.
            return bool(name == "learning_rate" or self.origin["op"] or arrays_named(self.entry, name, "update"))
        if site == "state":
            return {"body", "level"} <= words_of(name)
        return place_named(name) == _PLACES[site]

    def _check_op(self) -> None:
        op, source, birth = self.origin["op"], self.origin["source"], self.birth
        if op:
            is_it = birth.op and any(word in op.lower() for word in _OPS.get(birth.op, (birth.op,)))
            self.findings.require(is_it, f"op is {op}, but should be {birth.op}")
        if source and op:
            line = linecache.getline(source["file"], source["line"]).strip()
            is_it = line.endswith(f"# {birth.site}:{birth.op}") and source["code"].strip() in line
            self.findings.require(is_it, f"the line is `{line}`, but should be that of {birth.site}:{birth.op}")

    def _check_values(self) -> None:
        origin, birth = self.origin, self.birth
        counts = origin["counts"]
        if origin["tensor"] == "learning_rate":
            self.findings.compare("the rate", (origin["kind"], origin["shape"]), ("+inf", []), ("+inf", None))
            return
        self.findings.compare("dtype", origin["dtype"], "float32")
        self.findings.require(
            not counts or counts[origin["kind"]], f"kind is {origin['kind']}, but counts are {counts}"
        )
        if origin["op"] and birth.result is None:
            # The twin cannot look inside a derivative or an update, but one value is born for each row at fault.
            if counts and birth.site == "backward" and self.names_birth:
                self.findings.compare("the number of bad values", sum(counts.values()), len(birth.rows))
            return
        arrays = arrays_named(self.entry, origin["tensor"], origin["phase"])
        if origin["phase"] == "update" and self.entry is not self.incident.first:  # As the missed step has left it.
            arrays += arrays_named(self.incident.first, origin["tensor"], "update")
        if origin["op"] and self.entry is self.incident.first:
            arrays = [birth.result, *(arrays if birth.site == "state" else [])]
        elif origin["op"]:
            arrays = [array for values in self.entry.passes for name, array in values.items() if ":" in name]
        elif origin["phase"] == "backward" and self.names_birth:
            return
        elif origin["watched_role"] == "output" and origin["tensor"] == "loss":  # The loop's own arithmetic.
            arrays = [array for values in self.entry.passes for name, array in values.items() if "loss:" in name]
        place = place_named(origin["tensor"]) if origin["phase"] in ("input", "forward") else None
        views = [view for array in arrays for view in self._views(array) if self.entry.harmful_part(place, view).any()]
        if self.findings.require(views, f"{origin['tensor']} ({origin['phase']}) held nothing harmful at that step"):
            view = min(views, key=lambda view: len(self._misdescriptions(view, place)))
            self.findings.false += self._misdescriptions(view, place)
            self.bad_elements = self.entry.harmful_part(place, view)

    def _views(self, array: np.ndarray) -> list[np.ndarray]:
        """A replica holds half of the rows. A step that makes its own micro-batches is given all of them."""
        if array.shape[:1] == (ROWS,) and self.program.loop == "replicas":
            return [array[:HALF], array[HALF:]]
        if self.program.has_micro_batches and self.program.framework != "torch" and self.origin["phase"] == "input":
            return [array, np.concatenate([values[place_named(self.origin["tensor"])] for values in self.entry.passes])]
        # In PyTorch the target is what enters the loss, which is the column of labels.
        return (
            [array, array[:, :1]] if self.program.driver == "torch" and self.origin["tensor"] == "target" else [array]
        )

    def _misdescriptions(self, array: np.ndarray, place: str | None) -> list[str]:
        origin, found = self.origin, Findings()
        harmful = self.entry.harmful_part(place, array)
        found.compare("kind", origin["kind"], *kinds_in(array[harmful]))
        found.compare("counts", origin["counts"], {kind: int(test(array).sum()) for kind, test in KINDS.items()})
        found.compare("shape", origin["shape"], list(array.shape))
        firsts = [np.argwhere(bad)[0].tolist() for bad in (harmful, ~np.isfinite(array))]
        found.compare("first_index", origin["first_index"], *firsts)
        return found.false

    def _check_rows(self) -> None:
        origin, findings, rows, ids = self.origin, self.findings, self.rows, self.ids
        # A tensor to which it has spread may be bad in every row, and that singles out none.
        if self.names_birth or len(origin["rows"] or ()) != (HALF if self.is_split else ROWS):
            local = rows and [row % HALF if self.is_split else row for row in rows]
            is_given_whole = self.program.has_micro_batches and self.program.framework != "torch"
            findings.compare("rows", origin["rows"], local, *([rows] if is_given_whole else []))
            findings.compare("batch_rows", origin["batch_rows"], rows)
            examples = origin["examples"] and sorted(origin["examples"])
            findings.compare("examples", examples, rows and sorted(ids[row] for row in rows))
        if self.names_birth and self.birth.site in ("input", "target", "forward") and not origin["rows"]:
            findings.lacks("the rows are not named", origin["replay_reason"] or not self.program.replay)

        passes = len(self.entry.passes)
        indices = [self.birth.pass_index] if self.names_birth and self.holds_fault else range(passes)
        # Where a step calls the model twice on one batch, nothing tells the passes from micro-batches.
        findings.compare(
            "micro_batch", origin["micro_batch"], *(index + 1 if passes > 1 else None for index in indices)
        )
        findings.compare("turn", origin["turn"], *(indices if self.program.has_micro_batches else [None]))
        findings.compare("member", origin["member"], None)
        if self.program.has_micro_batches and self.program.framework == "torch" and rows and self.names_birth:
            findings.compare("the note", origin["notes"].get("ids"), ids[self.half * HALF :][:HALF], ids)
        elif not self.program.has_micro_batches:
            findings.compare("the note", origin["notes"].get("ids"), ids)

    @property
    def ids(self) -> list[int]:
        """Of each row of the whole batch."""
        passes = self.entry.passes if self.program.has_micro_batches else self.entry.passes[:1]
        return [each for values in passes for each in ids_of(values["x"])]

    def _check_devices(self) -> None:
        devices = {"CPU:0"}
        if self.program.loop == "replicas":
            devices = {f"CPU:{self.half}"} if self.names_birth and self.half is not None else {"CPU:0", "CPU:1"}
        said = {self.origin["device"], *self.origin["devices"]}
        self.findings.require(said <= devices, f"devices are {sorted(said)}, but should be among {sorted(devices)}")

    def _check_position(self) -> None:
        if self.origin["split"] == "train":  # A rollout is a call, and calls are counted apart.
            length = HALFWAY if self.program.loop == "epochs" else self.program.steps
            self.findings.compare("epoch", self.origin["epoch"], self.entry.step // length + 1)
            self.findings.compare("batch", self.origin["batch"], self.entry.step % length + 1)
