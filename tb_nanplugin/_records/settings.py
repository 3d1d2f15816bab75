"""How settings are spelt and which are secret. Writers and readers share it, so that old and new logs compare."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tb_nanplugin._records.model import Scalar

HIDDEN = "<hidden>"

_OPTIMIZERS = {name.lower(): name for name in ("Adam", "AdamW", "Adafactor", "Adagrad", "RMSprop", "SGD")}
_OPTIMIZERS["momentum"] = "SGD"

_SECRET_WORDS = frozenset(
    "apikey auth authorization bearer cookie credential credentials creds dsn passphrase passwd password passwords "  # noqa: SIM905
    "pwd secret secrets webhook".split()
)
_SECRET_ENDINGS = re.compile(r"(api|access|private|secret)(key|token)$|authtoken$|password$|secret$|connectionstring$")
# `token` and `key` are everyday words in a model's configuration too, as in `pad_token` and `sort_key`.
_WORDS_OF_TEXT = frozenset(
    "blank bos cls end eos eot image mask max min n num pad padding per sep special start stop unk video".split()  # noqa: SIM905
)
_WORDS_OF_DATA = frozenset(
    "batch cache data dict feature group id image index input label loss mask metric monitor obs output prng prompt "  # noqa: SIM905
    "random rng seed sort state target text value".split()
)
_PASSWORD_IN_URL = re.compile(r"(?<=://)([^/:@\s]*:)[^/@\s]+(?=@)")


def optimizer_name(spelling: str) -> str:
    return _OPTIMIZERS.get(spelling.lower(), spelling)


def rounded(value: Scalar) -> Scalar:
    """A learning rate that has been through a float32 variable is still the one that the user typed."""
    return float(f"{value:.6g}") if isinstance(value, float) and not value.is_integer() else value


def is_secret(name: str) -> bool:
    """Whether a setting, or any that it is nested in, is named like a credential."""
    return any(map(_names_secret, name.split("."))) or _names_secret(name)


def without_secrets(hparams: Mapping[str, Scalar]) -> dict[str, Scalar]:
    return {name: _shown(name, value) for name, value in hparams.items()}


def _shown(name: str, value: Scalar) -> Scalar:
    if value is None or isinstance(value, bool):  # Such as `use_auth_token=True`.
        return value
    if is_secret(name):
        return HIDDEN
    return _PASSWORD_IN_URL.sub(rf"\1{HIDDEN}", value) if isinstance(value, str) else value


def _names_secret(name: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    if not _SECRET_WORDS.isdisjoint(words) or _SECRET_ENDINGS.search("".join(words).removesuffix("id")):
        return True
    if words[-1:] == ["token"]:
        return _WORDS_OF_TEXT.isdisjoint(words[-2:])
    return words[-1:] == ["key"] and len(words) > 1 and words[-2] not in _WORDS_OF_DATA
