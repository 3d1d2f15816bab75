"""The package's logger, and the rule that a fault of ours never ends the user's training."""

from __future__ import annotations

import logging
import sys


class _FallbackHandler(logging.Handler):
    """Prints where the program has set up no logging: Python's own last resort would drop the opening line."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) == 1 and not logging.getLogger().handlers:
            print(self.format(record), file=sys.stderr)


logger = logging.getLogger("tb_nanplugin")
logger.addHandler(_FallbackHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def say(message: str, level: int = logging.WARNING) -> None:
    logger.log(level, "tb_nanplugin: %s", message)


def describe_error(error: BaseException) -> str:
    """One line of an exception, whose text may be a whole traceback."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    named = [line for line in lines if line.partition(":")[0].endswith("Error")]
    return named[-1][:300] if named else f"{type(error).__name__}: {' '.join(lines)[:300]}"
