"""`summary.SummaryWriter`, and what `report` makes of the logs of PyTorch's own."""

import numpy as np
import pytest
import torch
from tensorboard.compat.proto import event_pb2
from torch.utils.tensorboard import SummaryWriter as StockWriter

import tb_nanplugin
from tb_nanplugin._records.framing import read_frames
from tb_nanplugin._records.masks import mask_cells
from tb_nanplugin._records.read.files import read_runs
from tb_nanplugin.summary import SummaryWriter
from tests.on_torch.helpers import INF, NAN, Net, adam, batches, place, run_in, train


def histograms(logdir):
    found = []
    for path in sorted(logdir.glob("*tfevents*")):
        with path.open("rb") as file:
            events = [event_pb2.Event.FromString(data) for data in read_frames(file, pytest.fail)]
        found += [(e.step, value.tag, value.histo) for e in events for value in e.summary.value if value.histo.bucket]
    return found


@pytest.mark.parametrize("options", [{}, {"bins": "auto"}, {"bins": 7, "max_bins": 3}, {"bins": [-1, 0, 1]}])
def test_the_histogram_is_the_stock_one_of_the_finite_values(tmp_path, options):
    finite = torch.randn(50, generator=torch.Generator().manual_seed(0), requires_grad=True)
    with StockWriter(tmp_path / "stock") as stock, SummaryWriter(tmp_path / "ours") as ours:
        for step, extra in enumerate([[], [NAN, INF, -INF]]):
            stock.add_histogram("w", finite, step, **options)
            ours.add_histogram("w", torch.cat([finite, torch.tensor(extra)]), step, **options)
    assert histograms(tmp_path / "ours") == histograms(tmp_path / "stock") != []


@pytest.mark.parametrize(
    "convert",
    [torch.Tensor.half, torch.Tensor.bfloat16, torch.Tensor.to_sparse, torch.Tensor.numpy, torch.Tensor.cfloat],
)
def test_counts_and_mask_are_on_disk_when_the_call_returns(tmp_path, convert):
    writer, values = SummaryWriter(tmp_path), torch.ones(3, 4)
    writer.add_histogram("w", convert(values), 6)
    values[1, 2], values[2, 0] = NAN, -INF
    writer.add_histogram("w", convert(values), torch.tensor(7))
    origin = run_in(tmp_path).origin
    writer.close()
    assert (origin.step, origin.tensor, origin.device, origin.first_index) == (7, "w", "CPU:0", [1, 2])
    assert (origin.counts.nan, origin.counts.neginf, origin.shape) == (1, 1, [3, 4])
    (spell,) = read_runs(str(tmp_path))[0].streams[0].spells.values()
    assert np.argwhere(mask_cells(spell.measurement.mask)).tolist() == [[1, 2], [2, 0]]


@pytest.mark.parametrize(
    ("values", "options", "drawn"),
    [
        (torch.full([4], NAN), {}, 0),
        (INF, {"bins": "auto"}, 0),
        (torch.tensor([5, NAN]), {"bins": [0, 1]}, 0),
        (torch.tensor([1e30, -1e30, INF]), {}, 2),
        (torch.tensor([1e6, NAN]).bfloat16(), {}, 1),
        (np.array([1e308, -1e308, NAN]), {"bins": 5}, 2),
    ],
)
def test_no_value_makes_it_raise_or_gives_an_edge_that_is_not_finite(tmp_path, values, options, drawn):
    with SummaryWriter(tmp_path) as writer:
        writer.add_histogram("w", values, **options)
    ((_, _, histogram),) = histograms(tmp_path)
    assert (sum(histogram.bucket), run_in(tmp_path).status) == (drawn, "failed")
    assert np.isfinite(np.float32([histogram.min, histogram.max, *histogram.bucket_limit])).all()


def test_what_holds_no_numbers_is_refused_by_name(tmp_path):
    with SummaryWriter(tmp_path) as writer, pytest.raises(TypeError, match=r"add_histogram\('w'\) got a str"):
        writer.add_histogram("w", "weights", 0)


def test_a_writer_that_is_used_after_close_goes_on_with_its_attempt(tmp_path):
    writer = SummaryWriter(tmp_path, purge_step=0)
    for step, value in enumerate([1, NAN, 1, 1]):
        writer.add_histogram("w", torch.tensor([value]), step)
        writer.close()
    run = run_in(tmp_path)
    assert (run.status, [attempt.last_step for attempt in run.attempts], run.damage) == ("recovered", [3], [])


def test_beside_a_watcher_it_changes_no_verdict(tmp_path):
    optimizer = adam(model := Net())
    with SummaryWriter(tmp_path) as writer, tb_nanplugin.watch(tmp_path, model, optimizer):
        for step, batch in enumerate(batches(mine_at=3)):
            train(model, optimizer, [batch])
            for name, weight in model.named_parameters():
                writer.add_histogram(name, weight, step)
                writer.add_histogram(f"{name}/grad", weight.grad, step)
    run = run_in(tmp_path)
    assert (place(run.origin), [each.last_step for each in run.attempts]) == ((3, "forward", "mine", "aten.log"), [5])
    assert {step for step, _, _ in histograms(tmp_path)} == set(range(6))


def test_the_stock_writers_logs_are_an_unwatched_run(tmp_path):
    with StockWriter(tmp_path) as writer:
        for step in range(9):
            writer.add_scalar("loss", NAN if step >= 5 else 1, step)
            writer.add_scalar("new", INF if step >= 6 else 1, step, new_style=True)
            writer.add_scalar("wide", -INF if step == 7 else 1e300, step, new_style=True, double_precision=True)
            for tag, value in {"nan": NAN, "+inf": INF, "-inf": -INF, "fine": 1e19}.items():
                writer.add_histogram(tag, torch.tensor([1, value if step >= 8 else 2]), step)
            if step % 2 == 0:
                torch.save({}, tmp_path / f"model-{step}.pt")
    (run,) = tb_nanplugin.report(tmp_path).unwatched
    scalars = [("loss", 5, "nan"), ("new", 6, "+inf"), ("wide", 7, "-inf")]
    assert [(s.tag, s.step, s.kind) for s in run.series] == [*scalars, *((k, 8, k) for k in ("nan", "+inf", "-inf"))]
    assert run.checkpoint == str(tmp_path / "model-4.pt")
