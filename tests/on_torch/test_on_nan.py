import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tb_nanplugin
from tb_nanplugin._watch.guard import MAX_DROPS_IN_A_ROW
from tests.on_torch.helpers import (
    DEVICE,
    NAN,
    Net,
    adam,
    assert_same,
    batches,
    leftovers,
    run_in,
    state_of,
    train,
    watched,
)
from tests.on_torch.test_loops import scaled_loop


def state_after(model, data):
    model = copy.deepcopy(model)
    train(model, optimizer := adam(model), data)
    return state_of(model, optimizer)


def test_raise_comes_at_once_over_good_state(tmp_path):
    model, data = Net(), batches(mine_at=3)
    optimizer, expected = adam(model), state_after(model, data[:3])
    with pytest.raises(tb_nanplugin.NonFiniteError, match=r"torch\.log") as caught:
        watched(tmp_path, model, data, optimizer, on_nan="raise")
    assert (caught.value.origin.step, caught.value.origin.tensor) == (3, "mine")
    assert_same(state_of(model, optimizer), expected)
    assert not leftovers(model, optimizer)
    assert run_in(tmp_path).attempts[0].ended == "raised"


def test_stop_leaves_the_block_normally(tmp_path):
    model, data = Net(), batches(mine_at=3)
    optimizer, expected = adam(model), state_after(model, data[:3])
    run = watched(tmp_path, model, data, optimizer, on_nan="stop")
    assert (run.attempts[0].ended, run.attempts[0].last_step) == ("stopped", 3)
    assert_same(state_of(model, optimizer), expected)


def test_skip_is_as_if_the_batch_had_not_come(tmp_path):
    model, data = Net(), batches(mine_at=3)
    optimizer, expected = adam(model), state_after(model, data[:3] + data[4:])
    run = watched(tmp_path, model, data, optimizer, on_nan="skip")
    assert (run.status, run.origin.op, run.incidents[0].reached) == ("recovered", "aten.log", ["loss"])
    assert_same(state_of(model, optimizer), expected)


def test_skip_gives_up(tmp_path):
    data = batches(MAX_DROPS_IN_A_ROW + 5, mine_at=slice(2, None))
    with pytest.raises(tb_nanplugin.NonFiniteError, match="gave up"):
        watched(tmp_path, Net(), data, on_nan="skip")
    assert run_in(tmp_path).attempts[0].last_step == 1 + MAX_DROPS_IN_A_ROW


@pytest.mark.parametrize("mended", [False, True])
def test_what_counts_is_the_gradient_that_the_optimizer_gets(tmp_path, mended):
    model = nn.Linear(4, 1)
    optimizer = adam(model)
    with tb_nanplugin.watch(tmp_path, model, optimizer, on_nan="stop"):
        (model(torch.ones(2, 4)).sum() + (model.bias * 0).sqrt() * mended).backward()
        model.bias.grad.nan_to_num_() if mended else model.weight.grad.fill_(NAN)
        optimizer.step()
    assert run_in(tmp_path).attempts[0].ended == ("closed" if mended else "stopped")
    assert model.weight.isfinite().all() and model.bias.isfinite().all()


def test_a_gradient_that_is_spoiled_after_the_backward_pass_is_named(tmp_path):
    model = nn.Linear(4, 1)
    optimizer = adam(model)
    with pytest.raises(tb_nanplugin.NonFiniteError) as caught:  # noqa: SIM117
        with tb_nanplugin.watch(tmp_path, model, optimizer, on_nan="raise"):
            model(torch.ones(2, 4)).sum().backward()
            model.weight.grad.div_(0)
            optimizer.step()
    assert (caught.value.origin.tensor, caught.value.origin.phase) == ("weight", "update")


def test_a_value_born_in_the_update_is_kept_out(tmp_path):
    model = nn.Embedding(4, 1).half()
    optimizer, before = adam(model), state_of(model)
    with pytest.raises(tb_nanplugin.NonFiniteError, match="did not reach the weights") as caught:
        watched(tmp_path, model, [(torch.tensor([0]), torch.ones(1, 1).half())], optimizer, on_nan="raise")
    assert (caught.value.origin.phase, caught.value.origin.counts.nan) == ("update", 3)
    assert_same(state_of(model, optimizer), before)


def test_buffers_are_restored_after_a_step_that_the_scaler_skips(tmp_path):
    model = Net()
    optimizer = adam(model)
    with tb_nanplugin.watch(tmp_path, model, optimizer, on_nan="skip"):
        scaled_loop(model, optimizer, batches(mine_at=3), torch.amp.GradScaler(DEVICE, init_scale=8.0))
    assert (run_in(tmp_path).status, model.norm.num_batches_tracked) == ("recovered", 5)
    assert model.norm.running_var.isfinite().all()


def test_a_buffer_that_alone_is_harmed_is_restored(tmp_path):
    model, data = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)), batches()
    data[3][0][0, 1] = 1e25
    run = watched(tmp_path, model, data, on_nan="skip")
    assert (run.status, run.origin.step) == ("recovered", 3)
    assert model[0].running_var.isfinite().all()


def test_raise_in_validation(tmp_path):
    model = Net().eval()
    with pytest.raises(tb_nanplugin.NonFiniteError) as caught:  # noqa: SIM117
        with tb_nanplugin.watch(tmp_path, model, adam(model), on_nan="raise"), torch.no_grad():
            F.mse_loss(model(torch.full((2, 4), NAN)), torch.ones(2, 1))
    assert caught.value.origin.split == "validation"


@pytest.mark.parametrize("step", [0, 2])
def test_the_gradients_of_a_second_optimizer_are_looked_at_too(tmp_path, step):
    model = nn.Linear(4, 1)
    optimizers = [torch.optim.SGD([weight], 0.1) for weight in (model.weight, model.bias)]
    with tb_nanplugin.watch(tmp_path, model, optimizers, on_nan="skip"):
        for index, (x, y) in enumerate(batches(4)):
            model.zero_grad()
            (F.mse_loss(model(x), y) + (model.bias.square() * (index != step)).sqrt()).backward()
            for optimizer in optimizers:
                optimizer.step()
    assert (run_in(tmp_path).origin.step, model.bias.isfinite().item()) == (step, True)


def test_buffers_of_any_layout_are_put_back(tmp_path):
    model = Net()
    odd = {"expanded": torch.ones(1).expand(4, 4), "sparse": torch.eye(3).to_sparse(), "empty": torch.ones(0)}
    for name, buffer in odd.items():
        model.register_buffer(name, buffer)
    run = watched(tmp_path, model, batches(mine_at=3), on_nan="skip")
    assert (run.status, run.attempts[0].last_step, model.norm.num_batches_tracked) == ("recovered", 5, 5)
    assert_same(model.expanded, torch.ones(4, 4))
