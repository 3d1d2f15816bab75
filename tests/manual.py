"""The examples in the README and the docs, for the tests that run them."""

import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]


def page(name):
    return (CHECKOUT / ("" if name == "README.md" else "docs") / name).read_text(encoding="utf-8")


def examples(name, language="python"):
    """Unpack them all, so that a new one cannot go untested."""
    return re.findall(rf"^```{language}\n(.*?)^```", page(name), re.DOTALL | re.MULTILINE)


def run(source, **names):
    """Returns the example's variables."""
    exec(compile(source, "example.py", "exec"), names)
    return names
