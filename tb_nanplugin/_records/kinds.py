"""The three kinds of non-finite value, as bits so that arrays of them can be OR-ed."""

from __future__ import annotations

from collections.abc import Iterable

NAN = 1
POSINF = 2
NEGINF = 4
INFINITE = POSINF | NEGINF
ANY = NAN | INFINITE

KIND_NAMES = {NAN: "nan", POSINF: "+inf", NEGINF: "-inf"}
_BITS = {name: bit for bit, name in KIND_NAMES.items()}


def kind_names(kinds: int) -> list[str]:
    return [name for bit, name in KIND_NAMES.items() if kinds & bit]


def parse_expected(expected: str | Iterable[str]) -> int:
    """The bits for a user's `expected=` argument."""
    names = list(expected) if isinstance(expected, Iterable) and not isinstance(expected, str) else [expected]
    kinds = 0
    for name in names:
        if not isinstance(name, str) or name.lower() not in _BITS:
            raise ValueError(f'expected= got {name!r}; give any of "nan", "+inf" and "-inf", as in expected=("-inf",)')
        kinds |= _BITS[name.lower()]
    return kinds
