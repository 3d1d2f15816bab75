"""Summary ops for TF1-style graphs, for `merge_all` and `tf.compat.v1.summary.FileWriter`.

Such an op knows neither its step nor its writer. So the first call of one extends `FileWriter` to turn what
these ops measured into records; all other summaries pass through it untouched.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tb_nanplugin.summary._loading import load, unconverted

__all__ = ["histogram", "nonfinite"]


@unconverted
def nonfinite(
    name: str,
    values: Any,
    collections: Iterable[str] | None = None,
    family: str | None = None,
    *,
    expected: str | Iterable[str] = (),
) -> Any:
    """A summary of a tensor's NaN, +Inf and -Inf counts, magnitude and mask.

    Args:
        name: what the verdict and the dashboard call it, after `family` and any active name scopes.
        values: numbers of any dtype and shape.
        collections: the graph collections that it joins; by default the one that `merge_all` merges.
        family: a prefix for the name.
        expected: kinds that are harmless here, of "nan", "+inf" and "-inf".

    Returns:
        A string tensor, whose value goes to `FileWriter.add_summary` with the step.
    """
    return load("v1").nonfinite(name, values, collections, family, expected)


@unconverted
def histogram(
    name: str,
    values: Any,
    collections: Iterable[str] | None = None,
    family: str | None = None,
    *,
    expected: str | Iterable[str] = (),
) -> Any:
    """A drop-in for `tf.compat.v1.summary.histogram`: `nonfinite`, and a histogram of the finite values."""
    return load("v1").histogram(name, values, collections, family, expected)
