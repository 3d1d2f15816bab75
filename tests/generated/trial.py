"""Runs one program, watched and as its twin, and grades the verdict."""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import logging
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

import tb_nanplugin
from tests.generated.injection import injected
from tests.generated.oracle.check import ReportCheck, check_ending
from tests.generated.oracle.diary import Diary, bad_roles
from tests.generated.oracle.findings import Findings
from tests.generated.oracle.origins import Json
from tests.generated.oracle.truth import Ending, Truth
from tests.generated.program import Program
from tests.quick_xla import quick_xla_flags

_ANNOUNCEMENT = re.compile(r"tb_nanplugin: (first |.*\n  note: )")


def set_up(framework: str) -> None:
    """Frameworks fix their devices and backends at import, so a process serves only one."""
    os.environ["KERAS_BACKEND"] = framework
    if framework == "torch":
        importlib.import_module("torch").set_num_threads(1)
    elif framework == "jax":
        os.environ["JAX_PLATFORMS"] = "cpu"
        os.environ.setdefault("XLA_FLAGS", quick_xla_flags())
        importlib.import_module("jax").config.update("jax_num_cpu_devices", 2)
    else:
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        config = importlib.import_module("tensorflow").config
        cpu = config.list_physical_devices("CPU")[0]
        config.set_logical_device_configuration(cpu, [config.LogicalDeviceConfiguration()] * 2)


@dataclass(frozen=True)
class Trial:
    """A trial holds what the watcher said about a program, and what is true of it."""

    truth: Truth
    run: Json
    endings: list[Ending]
    warnings: list[str]

    def grade(self) -> Findings:
        findings = self._check(self.truth)
        for attempt, ending in enumerate(self.endings, 1):
            check_ending(ending, self.truth, attempt, findings)
        is_unprotected = any(bad_roles(ending.variables) for ending in self.endings)
        if findings.false and findings.excuses and is_unprotected and self.truth.program.on_nan != "continue":
            return self._grade_as_unprotected()
        return findings

    def _check(self, truth: Truth) -> Findings:
        findings = Findings(excuses=[*self.warnings, *self.run["limits"]])
        ReportCheck(self.run, truth, findings).check()
        return findings

    def _grade_as_unprotected(self) -> Findings:
        """A watcher that has said that it cannot keep a step out is held to the truth of a run that nothing guards."""
        program = self.truth.program
        truth = run_twin(replace(program, on_nan="continue"))
        last = self.run["attempts"][0]["last_step"] if program.on_nan != "skip" else program.steps
        truth = replace(truth, entries=[entry for entry in truth.entries if entry.attempt > 1 or entry.step <= last])
        findings = self._check(truth)
        findings.lacks("on_nan did not keep the step out")
        return findings


def run_trial(program: Program) -> Trial:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        truth = run_twin(program)
        with tempfile.TemporaryDirectory() as logdir:
            with _warnings_of_watcher() as said, injected(program.injection):
                endings = [_driver(program).run_watched(attempt, logdir) for attempt in program.attempts()]
            run = _report(logdir)
    gc.freeze()  # Freeing a model's graphs takes TensorFlow longer than running them.
    return Trial(truth, run, endings, [message for message in said if not _ANNOUNCEMENT.match(message)])


def run_twin(program: Program) -> Truth:
    diary = Diary(program)
    for diary.attempt, attempt in enumerate(program.attempts(), 1):
        _driver(program).run_twin(attempt, diary)
    return Truth(program, diary.entries)


def _driver(program: Program):
    return importlib.import_module(
        f"tests.generated.drivers.on_{'keras' if program.keras else program.framework}"
    ).DRIVER


def _report(logdir: str) -> Json:
    (run,) = tb_nanplugin.report(logdir).runs
    report = json.loads(json.dumps(asdict(run)))
    for origin in filter(None, [report["origin"], *(incident["origin"] for incident in report["incidents"])]):
        if counts := origin["counts"]:
            origin["counts"] = {"nan": counts["nan"], "+inf": counts["posinf"], "-inf": counts["neginf"]}
    return report


@contextlib.contextmanager
def _warnings_of_watcher() -> Iterator[list[str]]:
    said: list[str] = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    logger = logging.getLogger("tb_nanplugin")
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield said
    finally:
        logger.propagate = True
        logger.removeHandler(handler)
