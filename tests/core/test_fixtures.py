"""Logdirs that earlier releases wrote must open whole. tests/fixtures/make.py says what was planted in them."""

from pathlib import Path

import numpy as np
import pytest

import tb_nanplugin
from tb_nanplugin._records.codec import FORMAT, decode
from tb_nanplugin._records.history.windows import unpack
from tb_nanplugin._records.masks import mask_cells
from tb_nanplugin._records.model import Catalogue, Findings, History, Reading
from tb_nanplugin._records.read.files import read_entries
from tb_nanplugin._records.series import READINGS_PLUGIN
from tests.core.helpers import bulk_records, where
from tests.dashboard.servers import eventually, tensorboard

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMAT_1 = FIXTURES / "format1"
STATUSES = {"torch": "failed", "keras": "failed", "summary": "failed", "restarted": "finite"}


@pytest.fixture(scope="module")
def runs():
    return {run.run: run for run in tb_nanplugin.report(FORMAT_1).runs}


def test_every_format_has_fixtures():
    assert all((FIXTURES / f"format{number}").is_dir() for number in range(1, FORMAT + 1))


def test_no_record_is_damaged(runs):
    assert {name: run.status for name, run in runs.items()} == STATUSES
    assert [fault for run in runs.values() for fault in run.damage] == []


def test_keras(runs):
    run, origin = runs["keras"], runs["keras"].origin
    assert (where(run), origin.phase, origin.kind) == ((3, "surprise", "CPU:0"), "forward", "-inf")
    assert (origin.op, origin.source.line, origin.operands) == ("Log", 4, ["0.0"])
    assert (origin.rows, origin.epoch, origin.batch) == ([1], 1, 4)
    assert (run.setting["optimizer"], run.hparams) == ("SGD", {"units": 1})


def test_torch(runs):
    origin = runs["torch"].origin
    assert (where(runs["torch"]), origin.phase, origin.op) == ((2, "1", "CPU:0"), "backward", "SqrtBackward0")
    assert (origin.source.code, origin.notes) == ("return torch.sqrt(x)", {"shard": 2})


def test_the_summary_op(runs):
    run = runs["summary"]
    assert (where(run), run.incidents[0].last_step, run.hparams) == ((4, "logits", "CPU:0"), 5, {"lr": 0.5})
    assert [(value.tensor, value.reason) for value in run.harmless] == [("mask", "expected")]
    entries = read_entries(str(FORMAT_1), "summary")
    readings = [decode(entry.point) for entry in entries if entry.plugin == READINGS_PLUGIN]
    assert (len(readings), readings[-1]) == (12, Reading(step=5, tensor_id=1, magnitude=1.0, kinds=2))


def test_attempts(runs):
    (incident,) = runs["restarted"].incidents
    assert (where(incident), incident.abandoned) == ((39, "pressure", "node3"), True)
    assert [(attempt.status, attempt.last_step) for attempt in runs["restarted"].attempts] == [
        ("failed", 44),
        ("finite", 44),
    ]


def test_history():
    grids = [unpack(record) for record in bulk_records(FORMAT_1, History, "restarted/nan")]
    lead_up = next(grid for grid in grids if grid.first_steps.tolist() == list(range(40)))
    np.testing.assert_allclose(lead_up.magnitudes[0, 1:39], 10.0 ** np.arange(1, 39) / np.sqrt(2), rtol=0.02)
    assert lead_up.kinds[0].tolist() == [0] * 39 + [2]


def test_masks():
    tensors = [tensor for record in bulk_records(FORMAT_1, Catalogue, "keras/nan") for tensor in record.tensors]
    findings = [finding for record in bulk_records(FORMAT_1, Findings, "keras/nan") for finding in record.findings]
    first = next(finding for finding in findings if tensors[finding.tensor_id].name == "surprise")
    assert (first.step, np.argwhere(mask_cells(first.measurement.mask)).tolist()) == (3, [[1, 2]])


@pytest.mark.parametrize("fast", ["true", "false"])
def test_tensorboard_opens_them(fast):
    with tensorboard(f"--logdir={FORMAT_1}", f"--load_fast={fast}") as board:
        assert eventually(lambda: {name: row["status"] for name, row in board.runs().items()} == STATUSES)
