"""A long run writes and holds little, however it behaves."""

import numpy as np

from tb_nanplugin._records.kinds import NAN
from tb_nanplugin._records.measure import measure
from tb_nanplugin._records.model import Findings, Tensor
from tb_nanplugin._records.series import BULK_PLUGIN, PLUGIN
from tb_nanplugin._records.step import Layout, Step
from tb_nanplugin._watch.options import Options
from tb_nanplugin._watch.recording import sampler
from tb_nanplugin._watch.session import Session
from tests.core.helpers import bulk_records, event_files, only_run, series_counts, where

STEPS = 100_000
NOISY = measure(np.where(np.random.default_rng(0).random((128, 128)) < 0.5, np.nan, 1.0))


def observe(logdir, roles, is_bad):
    layout = Layout([Tensor(f"t{n}", role, None, "CPU:0", "float32", n) for n, role in enumerate(roles)])
    session, magnitudes, kinds = Session(Options(logdir)), np.ones(len(roles)), np.full(len(roles), NAN, np.uint8)
    for number in range(STEPS):
        session.observe(Step(number, layout, magnitudes, kinds if is_bad(number) else None, lambda position: NOISY))
    session.close()
    return only_run(logdir)


def mask_bytes(logdir):
    findings = [finding for record in bulk_records(logdir, Findings) for finding in record.findings]
    return sum(len(finding.measurement.mask.cells) for finding in findings if finding.measurement.mask)


def bytes_on_disk(logdir):
    return sum(file.stat().st_size for file in event_files(logdir))


def test_a_run_that_stays_nan(tmp_path):
    run = observe(tmp_path, ["output"] * 48 + ["loss", "weight"], lambda number: number >= 10)
    assert (where(run), run.incidents[0].last_step) == ((10, "t0", "CPU:0"), STEPS - 1)
    assert sampler.MASK_BUDGET_BYTES / 2 < mask_bytes(tmp_path) <= sampler.MASK_BUDGET_BYTES
    assert bytes_on_disk(tmp_path) < 4e6
    assert sum(series_counts(tmp_path).values()) < 300


def test_a_run_that_flaps(tmp_path):
    run = observe(tmp_path, ["output", "loss"], lambda number: number % 2)
    assert (run.status, where(run), len(run.incidents)) == ("failed", (1, "t0", "CPU:0"), 1)
    assert run.incidents[0].last_step == STEPS - 1
    counts = series_counts(tmp_path)
    assert (counts[PLUGIN] < 1100, counts[BULK_PLUGIN] < 400, bytes_on_disk(tmp_path) < 4e6) == (True, True, True)
