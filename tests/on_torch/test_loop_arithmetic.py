"""Values that the loop makes without a gradient, and those that really come with the data."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import tb_nanplugin
from tests.on_torch.helpers import NAN, assert_same, causes, place, run_in, state_of

BAD_STEP, BAD_ROW = 2, 3
either_depth = pytest.mark.parametrize("every", [1, 1000])


def run_of(logdir, loss_of, planted=-1.0, **options):
    """Each batch is positive, but for one cell of `x` and of `y`."""
    model = nn.Sequential(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    xs, ys = torch.rand(4, 8, 4) + 0.1, torch.rand(4, 8, 1) + 0.1
    xs[BAD_STEP, BAD_ROW, 1] = ys[BAD_STEP, BAD_ROW] = planted
    with tb_nanplugin.watch(logdir, model, optimizer, **options):
        for x, y in zip(xs, ys, strict=True):
            optimizer.zero_grad()
            loss_of(model, x, y).backward()
            optimizer.step()
    return run_in(logdir)


def target_before_the_pass(model, x, y):
    target = 2 * y.log()  # born
    return F.mse_loss(model(torch.ones(8, 4)), target)


def weights_after_the_pass(model, x, y):
    prediction = model(x)
    weights = torch.acos(y - 0.5).clamp(max=2.0)  # born
    return (prediction * weights).mean()


def input_of_the_model(model, x, y):
    x = x.sqrt().to(torch.float32).view(8, 4)  # born
    return model(x).mean()


def column_in_place(model, x, y):
    x[:, 1] = torch.log(x[:, 1])  # born
    return model(x).mean()


def overwritten_in_place(model, x, y):
    y.sqrt_()  # born
    return F.mse_loss(model(x), y)


def shuffled_afterwards(model, x, y):
    target = y.log()  # born
    return F.mse_loss(model(x), target.flip(0).roll(-1, 0))


def advantages_from_a_rollout(model, x, y):
    with torch.no_grad():
        advantages = y - 0 * model(x)
    spread = advantages.sqrt()  # born
    return (model(x) * spread).mean()


@either_depth
@pytest.mark.parametrize(
    ("loss_of", "op"),
    [
        (target_before_the_pass, "log"),
        (weights_after_the_pass, "acos"),
        (input_of_the_model, "sqrt"),
        (column_in_place, "log"),
        (overwritten_in_place, "sqrt_"),
        (shuffled_afterwards, "log"),
        (advantages_from_a_rollout, "sqrt"),
    ],
)
def test_arithmetic_on_finite_data_gets_its_op_and_line(tmp_path, loss_of, op, every):
    run = run_of(tmp_path, loss_of, every=every)
    assert place(run.origin) == (BAD_STEP, "loss", "loss", f"aten.{op}")
    assert run.origin.source.code.endswith("# born")
    assert run.origin.rows == [BAD_ROW]
    assert "bad_input" not in causes(run)


@pytest.mark.parametrize("loss_of", [target_before_the_pass, input_of_the_model])
def test_without_a_replay_neither_the_data_nor_a_layer_is_blamed(tmp_path, loss_of):
    run = run_of(tmp_path, loss_of, replay=False)
    assert place(run.origin) == (BAD_STEP, "loss", "loss", None)
    assert "bad_input" not in causes(run)


def standardised(model, x, y):
    return model((x - x.mean(0)) / x.std(0)).mean()


@pytest.mark.parametrize(
    ("loss_of", "name"), [(standardised, "input"), (target_before_the_pass, "target"), (input_of_the_model, "input")]
)
@pytest.mark.parametrize("planted", [NAN, float("inf")])
def test_bad_data_stays_bad_data_and_keeps_its_row(tmp_path, loss_of, name, planted):
    run = run_of(tmp_path, loss_of, planted)
    assert place(run.origin) == (BAD_STEP, "input", name, None)
    assert (run.origin.rows, run.origin.counts.total) == ([BAD_ROW], 1)
    assert "bad_input" in causes(run)


def test_a_nan_that_the_loop_writes_down_is_data(tmp_path):
    def loss_of(model, x, y):
        x = 2 * x
        if x.min() < 0:
            x[BAD_ROW, 0] = NAN
        return model(x).mean()

    assert place(run_of(tmp_path, loss_of).origin) == (BAD_STEP, "input", "input", None)


def test_what_a_loader_yields_is_data(tmp_path):
    def loss_of(model, x, y):
        loader = DataLoader(list(x), batch_size=8, collate_fn=lambda rows: torch.stack([row.log() for row in rows]))
        return model(next(iter(loader))).mean()

    origin = run_of(tmp_path, loss_of).origin
    assert (place(origin), origin.rows) == ((BAD_STEP, "input", "input", None), [BAD_ROW])


@either_depth
@pytest.mark.parametrize("is_first", [True, False])
def test_the_layer_of_a_model_that_was_not_listed_is_named(tmp_path, is_first, every):
    reference = nn.Sequential(nn.Dropout(0.01), nn.Linear(4, 1), nn.BatchNorm1d(1)).half().requires_grad_(False)
    reference[1].weight.fill_(200)
    twin, seen = copy.deepcopy(reference), []

    def loss_of(model, x, y):
        prediction = None if is_first else model(x)
        seen.append((torch.get_rng_state(), x))
        with torch.no_grad():
            anchor = reference(x.half()).float()
        return F.mse_loss(model(x) if is_first else prediction, anchor)

    run = run_of(tmp_path, loss_of, planted=500.0, every=every)
    assert place(run.origin) == (BAD_STEP, "forward", "reference.1", "aten.addmm")
    assert run.origin.rows == [BAD_ROW]
    for state, x in seen:
        torch.set_rng_state(state)
        twin(x.half())
    assert_same(state_of(reference), state_of(twin))


def test_a_listed_teacher_that_returns_a_loss_of_its_own(tmp_path):
    class Teacher(nn.Linear):
        def forward(self, x):
            return x.mean(), x[:, 1:2].log()

    student, teacher = nn.Linear(4, 1), Teacher(1, 1).eval()
    optimizer = torch.optim.SGD(student.parameters(), 1e-3)
    with tb_nanplugin.watch(tmp_path, [student, teacher], optimizer):
        for sign in (1, 1, -1):
            x = sign * torch.ones(8, 4)
            with torch.no_grad():
                target = 2 * teacher(x)[1]
            F.mse_loss(student(x), target).backward()
            optimizer.step()
    assert place(run_in(tmp_path).origin) == (2, "forward", "Teacher", "aten.log")


@pytest.mark.parametrize("replay", [True, False])
def test_with_no_loss_it_bears_the_inputs_name(tmp_path, replay):
    with tb_nanplugin.watch(tmp_path, model := nn.Linear(4, 1).eval(), replay=replay), torch.no_grad():
        for sign in (1, 1, -1):
            model((sign * torch.ones(8, 4)).sqrt())
    assert place(run_in(tmp_path).origin)[1:] == ("forward", "input", "aten.sqrt" if replay else None)


def test_a_running_average_holds_no_earlier_batches(tmp_path):
    model = nn.Linear(512, 1)
    optimizer, average, batches = torch.optim.SGD(model.parameters(), 1e-3), torch.zeros(()), []
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        for _ in range(4):
            x = torch.rand(1024, 512)
            batches.append(weakref.ref(x.untyped_storage()))
            average = 0.9 * average + 0.1 * x.mean()
            model(x).mean().backward()
            optimizer.step()
        gc.collect()
        assert [batch() is not None for batch in batches] == [False, False, False, True]
