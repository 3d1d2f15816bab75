"""Readings of a report and of a driver that several scenarios compare."""

import numpy as np


def place(run):
    assert run.origin, run.verdict
    return run.origin.step, run.origin.tensor, run.origin.phase


def causes(run):
    return [advice.cause for advice in run.advice]


def says(run, phrase):
    """Whether the verdict or a fact holds the phrase."""
    return any(phrase in sentence for sentence in [run.verdict, *run.facts])


def assert_same_variables(trained, twin):
    """Closely, and not to the bit: a compiler may fuse the watched step in another way."""
    ours, theirs = ([*each.weights().values(), *each.slots()] for each in (trained, twin))
    for value, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(value, expected, rtol=1e-4, atol=1e-7, equal_nan=False)
