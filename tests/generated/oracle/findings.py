"""What the check of one verdict found."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Findings:
    """The findings sort a verdict's statements into the false, the missing and those that no rule knows."""

    excuses: list[str] = field(default_factory=list)
    """The watcher's warnings and stated limits."""
    false: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    @property
    def grade(self) -> str:
        return "wrong" if self.false else "unknown" if self.missing else "right"

    def require(self, holds: object, complaint: str) -> bool:
        if not holds:
            self.false.append(complaint)
        return bool(holds)

    def compare(self, what: str, said: object, *true: object) -> None:
        """What is absent is not false."""
        self.require(said is None or said in true, f"{what} is {said}, but should be {' or '.join(map(str, true))}")

    def lacks(self, what: str, excuse: object = None) -> None:
        """An answer may be incomplete only if the watcher said why."""
        if self.require(excuse or self.excuses, f"{what}, and no warning or limit says why"):
            self.missing.append(what)
