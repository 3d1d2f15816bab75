"""A quick sample of the generated programs. docs/accuracy.md says how to run more."""

import os

import pytest

from tests.generated.program import draw
from tests.generated.trial import run_trial

SAMPLE_SIZES = {"torch": 100, "jax": 10, "tensorflow": 10}


@pytest.mark.parametrize("seed", range(SAMPLE_SIZES.get(os.environ.get("FRAMEWORK"), 1)))
def test_every_statement_is_true(framework, seed):
    program = draw(framework, seed)
    findings = run_trial(program).grade()
    assert not findings.false, program
    assert not findings.unchecked, "give each of these sentences a rule in oracle/sentences.py"
