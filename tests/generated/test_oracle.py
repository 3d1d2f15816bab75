"""The oracle catches a verdict that was doctored, and owes nothing to the product."""

import copy
import re
from dataclasses import replace
from pathlib import Path

import pytest

from tests.generated.program import Fault, Program
from tests.generated.trial import run_trial

FALSE_FIELDS = {
    "step": {"step": 4, "step_range": [4, 4]},
    "split": {"split": "validation"},
    "phase": {"phase": "backward"},
    "tensor": {"tensor": "head"},
    "device": {"devices": ["CPU:0", "CPU:1"]},
    "kind": {"kind": "nan"},
    "counts": {"counts": {"nan": 0, "+inf": 0, "-inf": 2}},
    "first_index": {"first_index": [0, 0]},
    "rows": {"rows": [1]},
    "batch_rows": {"batch_rows": [1]},
    "examples": {"examples": [4]},
    "micro_batch": {"micro_batch": 2},
    "notes": {"notes": {"ids": [0, 1, 2, 3, 4, 5]}},
    "op": {"op": "exp"},
    "line": {"source": {"file": __file__, "line": 1, "code": ""}},
    "replay": {"replay": "differs"},
    "no op and no reason": {"op": None, "source": None, "counts": None, "shape": None, "first_index": None},
}
FALSE_SENTENCES = [
    "the step was dropped, so it did not reach the weights, the optimizer's slots or the layers' state",
    "it reached the layers' state",
    "it reached the weights, from step 5 on",
    "healthy again after step 7",
    "only a metric is broken",
    "the loss showed it at step 5",
    "the loss did not show it: it was still finite at step 7",
    "at fault: row 1 of the batch",
    "noted: ids=21 (at fault)",
    "in the same step it spread to stem and loss",
]


@pytest.fixture(scope="module")
def trial(framework):
    mode = "xla" if framework == "jax" else "eager"
    return run_trial(Program(framework, 0, mode=mode, faults=(Fault("forward", "-inf", (3,), (4,)),)))


@pytest.fixture
def doctored(trial):
    return replace(trial, run=copy.deepcopy(trial.run))


def test_the_true_verdict_is_right(trial):
    findings = trial.grade()
    assert (findings.grade, findings.false, findings.missing) == ("right", [], [])


@pytest.mark.parametrize("fields", FALSE_FIELDS.values(), ids=FALSE_FIELDS)
def test_a_false_field_is_wrong(doctored, fields):
    incident = doctored.run["incidents"][0]
    incident["facts"].clear()
    for origin in (doctored.run["origin"], incident["origin"]):
        origin.update(fields)
    assert doctored.grade().grade == "wrong"


@pytest.mark.parametrize("sentence", FALSE_SENTENCES)
def test_a_false_sentence_is_wrong(doctored, sentence):
    doctored.run["incidents"][0]["facts"].append(sentence)
    assert doctored.grade().false == [f'"{sentence}" is false']


@pytest.mark.parametrize("status", ["recovered", "benign", "finite", "unknown"])
def test_a_false_status_is_wrong(doctored, status):
    doctored.run["status"] = status
    assert doctored.grade().grade == "wrong"


def test_a_limit_excuses_silence_only_about_the_steps_that_were_missed(doctored):
    doctored.run.update(status="unknown", verdict="", facts=[], origin=None, incidents=[], limits=["steps were missed"])
    doctored.run["attempts"][0]["missed"] = [[3, 6]]
    assert doctored.grade().grade == "wrong"
    doctored.run["attempts"][0]["missed"] = [[3, 7]]
    assert doctored.grade().grade == "unknown"


def test_weights_that_differ_from_the_twins_are_wrong(trial):
    (ending,) = trial.endings
    zeros = {key: array.clip(0, 0) for key, array in trial.truth.entries[0].left.items()}
    assert replace(trial, endings=[replace(ending, variables=zeros)]).grade().grade == "wrong"


def test_the_oracle_imports_nothing_of_the_product():
    here = Path(__file__).parent
    paths = [*here.glob("oracle/*.py"), here / "program.py", here / "data.py"]
    imported = {name for path in paths for name in re.findall(r"^ *(?:from|import) (\S+)", path.read_text(), re.M)}
    ours = {name for name in imported if name.startswith(("tb_nanplugin", "tests"))}
    assert {name for name in ours if ".oracle." not in name} == {"tests.generated.program", "tests.generated.data"}
