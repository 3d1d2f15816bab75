"""A request's parameters, checked against the runs that there are."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn, get_args

from tb_nanplugin._diagnosis.results import Run
from tb_nanplugin._records.history.detail import RecordSource
from tb_nanplugin._records.model import Split
from tb_nanplugin._records.read.logs import StreamLog
from tb_nanplugin._surfaces.plugin.library import Library, Snapshot
from tb_nanplugin._surfaces.plugin.scope import Scope


class ParameterError(ValueError):
    """Its message names the parameter."""


@dataclass(frozen=True)
class Query:
    """One request: its parameters, and where its answer comes from."""

    library: Library
    source: RecordSource
    parameters: Mapping[str, str]

    @property
    def snapshot(self) -> Snapshot:
        return self.library.snapshot(self.source)

    def text(self, name: str, wanted: str) -> str:
        if name not in self.parameters:
            raise ParameterError(f"the parameter {name} is missing; give {wanted}")
        return self.parameters[name]

    def refuse(self, name: str, wanted: str) -> NoReturn:
        raise ParameterError(f"the parameter {name} got {self.parameters[name][:200]!r}; give {wanted}")

    def number(self, name: str, allowed: range, default: int | None = None) -> int:
        if default is not None and name not in self.parameters:
            return default
        wanted = f"a whole number from {allowed.start} to {allowed.stop - 1}"
        text = self.text(name, wanted)
        if not (text.isascii() and text.isdecimal() and len(text) < 20 and int(text) in allowed):
            self.refuse(name, wanted)
        return int(text)

    def run(self, name: str = "run") -> Run:
        wanted = "the name of a run that has NaN records"
        run = self.text(name, wanted)
        # A script may ask for a new run without asking for the list first.
        runs = self.library.snapshot(self.source, refresh=run not in self.snapshot.runs).runs
        return runs.get(run) or self.refuse(name, wanted)

    def attempt(self, run: Run) -> int:
        if not run.attempts:
            self.refuse("run", "a run of which some record can be read")
        return self.number("attempt", range(1, len(run.attempts) + 1))

    def scope(self) -> Scope:
        """From `run`, `attempt` and `split`."""
        run = self.run()
        attempt, wanted = self.attempt(run), '"train" or "validation"'
        given = self.text("split", wanted)
        split = next((split for split in get_args(Split) if split == given), None) or self.refuse("split", wanted)
        return self.scope_of(run, attempt, split)

    def scope_of(self, run: Run, attempt: int, split: Split) -> Scope:
        return Scope(self.library, self.source, run, attempt, split, self.streams_of(run, attempt))

    def streams_of(self, run: Run, attempt: int) -> list[StreamLog]:
        """In the order of their directories."""
        by_id, writers = self.snapshot.streams[run.run], dict.fromkeys(run.attempts[attempt - 1].writers)
        return sorted((stream for writer in writers for stream in by_id[writer]), key=lambda stream: stream.directory)
