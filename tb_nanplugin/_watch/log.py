"""The package's logger, and the rule that a fault of ours never ends the user's training."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator

from tb_nanplugin._diagnosis.error import NonFiniteError
from tb_nanplugin._diagnosis.wording import printable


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


class Voice:
    """The voice of one attempt gives each warning once."""

    def __init__(self) -> None:
        self.is_excused = False
        """One warning has explained all faults to come."""
        self._topics: set[str] = set()

    def warn_once(self, message: str, topic: str | None = None) -> bool:
        """Returns whether it was new."""
        if is_new := (topic or message) not in self._topics:
            self._topics.add(topic or message)
            say(printable(message))
        return is_new

    @contextlib.contextmanager
    def contained(
        self, consequence: str, on_fault: Callable[[], None] = lambda: None, risk: str = ""
    ) -> Iterator[None]:
        """Turns a fault in the block into one warning that says what is missing because of it."""
        try:
            yield
        except NonFiniteError:
            raise
        except Exception as error:
            logger.debug("tb_nanplugin: the fault in full", exc_info=True)
            if not self.is_excused:
                self.warn_once(f"{consequence}, and training goes on ({describe_error(error)}){risk}", consequence)
            on_fault()


def describe_error(error: BaseException) -> str:
    """One line of an exception, whose text may be a whole traceback."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    named = [line for line in lines if line.partition(":")[0].endswith("Error")]
    return named[-1][:300] if named else f"{type(error).__name__}: {' '.join(lines)[:300]}"
