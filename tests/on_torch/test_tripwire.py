"""A step that is only a tripwire gives the verdict of one that is read in full, and costs the same for any model."""

import contextlib
import copy
import gc
import io
import math
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tb_nanplugin
from tb_nanplugin._watch.replay.policy import MAX_REPLAYS
from tests.on_torch.helpers import (
    DEVICE,
    INF,
    NAN,
    TRIGGER,
    Net,
    adam,
    assert_same,
    batches,
    leftovers,
    place,
    run_in,
    state_of,
    train,
    watched,
)
from tests.on_torch.test_device_asserts import OwnLoss
from tests.on_torch.test_loops import gan_loop, scaled_loop
from tests.on_torch.test_replay import Formula
from tests.on_torch.test_transparency import Transfers
from tests.on_torch.test_updates import LOOPS, run_loop

NEVER = 10**6
MINE = (3, "forward", "mine", "aten.log")


def planted(column, value, step=3):
    data = batches()
    data[step][column][2, 0] = value
    return data


def plain(make=Net, data=lambda: batches(mine_at=3), loss_of=F.mse_loss, loop=None):
    def program(watch):
        optimizer = adam(model := make())
        with watch(model, optimizer):
            (loop or train)(model, optimizer, data(), loss_of)
        return model

    return program


def validating(model, optimizer, data, loss_of):
    train(model, optimizer, batches(3))
    with torch.no_grad():
        for x, y in data:
            loss_of(model.eval()(x), y)


def accumulating(model, optimizer, data, loss_of):
    for index, (x, y) in enumerate(data):
        loss_of(model(x), y).backward()
        if index % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()


def giving_up(model, optimizer, data, loss_of):
    for x, y in data:
        optimizer.zero_grad()
        if (loss := loss_of(model(x), y)).isfinite():
            loss.backward()
            optimizer.step()


def scaling(model, optimizer, data, loss_of):
    scaled_loop(model, optimizer, data, torch.amp.GradScaler(DEVICE, init_scale=8.0))


def bad_epsilon(model, optimizer, data, loss_of):
    for index, batch in enumerate(data):
        optimizer.param_groups[0]["eps"] = math.nan if index == 3 else 1e-8
        train(model, optimizer, [batch])


def gan(watch):
    generator, critic = nn.Sequential(nn.Linear(4, 4)), Net()
    optimizers = [adam(critic), adam(generator)]
    data = [(real, noise) for (real, _), (noise, _) in zip(batches(mine_at=3), batches(seed=2), strict=True)]
    with watch([generator, critic], optimizers):
        gan_loop(generator, critic, optimizers, data)
    return critic


class Steep(Net):
    def forward(self, x):
        return self.head((self.first(x) * x[:, :1]).square().sqrt())


class Unnormed(Net):
    def forward(self, x):
        return self.head(self.mine(self.first(x), x[:, 0] == TRIGGER))


class Checkpointed(Net):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def surprise(out, y):
    return -torch.distributions.Normal(out, 1.0, validate_args=True).log_prob(y).mean()


PROGRAMS = {
    "input": (plain(data=lambda: planted(0, NAN)), (3, "input", "x", None)),
    "target": (plain(data=lambda: planted(1, INF)), (3, "input", "target", None)),
    "forward": (plain(lambda: Net(dropout=0.3)), MINE),
    "loss": (
        plain(data=lambda: planted(1, 0.0), loss_of=lambda out, y: (out / y).mean()),
        (3, "loss", "loss", "aten.div"),
    ),
    "backward": (plain(Steep, lambda: planted(0, 0.0)), (3, "backward", "Steep", "SqrtBackward0")),
    "state": (plain(data=lambda: planted(0, -1e25)), (3, "state", "norm.running_var", "aten.native_batch_norm")),
    "update": (plain(data=batches, loop=bad_epsilon), (3, "update", "first.weight", "aten.add_")),
    "validation": (plain(Unnormed, loop=validating), MINE),
    "predictions": (plain(Unnormed, loop=validating, loss_of=lambda out, y: out), MINE),
    "crash": (plain(loss_of=surprise), MINE),
    "accumulation": (plain(data=lambda: batches(15, mine_at=10), loop=accumulating), MINE),
    "given up": (plain(loop=giving_up), MINE),
    "loss scaler": (plain(loop=scaling), MINE),
    "checkpoint": (plain(Checkpointed), MINE),
    "GAN": (gan, (3, "forward", "Net.mine", "aten.log")),
}


def summary(run):
    origin = run.origin
    details = (origin.split, origin.kind, origin.counts, origin.rows, origin.micro_batch, origin.watched_tensor)
    return run.status, place(origin), details, origin.replay, [each.last_step for each in run.incidents]


@pytest.mark.parametrize("on_nan", ["continue", "skip"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_verdict_and_the_training_do_not_depend_on_every(tmp_path, name, on_nan):
    def run(every):
        def watch(model, optimizer):
            stack = contextlib.ExitStack()
            stack.enter_context(pytest.raises(ValueError) if name == "crash" else contextlib.nullcontext())
            stack.enter_context(tb_nanplugin.watch(tmp_path / str(every), model, optimizer, on_nan=on_nan, every=every))
            return stack

        torch.manual_seed(0)
        return state_of(program(watch)), summary(run_in(tmp_path / str(every)))

    program, expected = PROGRAMS[name]
    (full_state, full), (thin_state, thin) = run(1), run(NEVER)
    assert (thin, thin[1]) == (full, expected)
    assert_same(thin_state, full_state)


@pytest.mark.parametrize("loop", LOOPS)
def test_every_way_to_update_is_followed_and_protected(tmp_path, loop):
    data = batches(8, mine_at=4)
    model = run_loop(loop, tmp_path, data, on_nan="skip", every=NEVER)
    assert_same(state_of(model), state_of(run_loop(loop, None, data, leave_out=4)))
    run = run_in(tmp_path)
    assert (run.status, place(run.origin), run.attempts[0].last_step) == ("recovered", (4, *MINE[1:]), 7)


def test_past_the_limit_on_replays_each_incident_still_has_its_module(tmp_path):
    count = MAX_REPLAYS + 2
    logs = [Formula(lambda x, column=column: x + x[:, column : column + 1].log() * 0) for column in range(count)]
    data = [(torch.ones(2, count), None) for _ in range(2 * count + 1)]
    for column in range(count):
        data[2 * column + 1][0][0, column] = -1.0
    run = watched(
        tmp_path, nn.Sequential(*logs), data, loss_of=lambda out, _: out.sum() * 0, on_nan="skip", every=NEVER
    )
    assert [each.origin.tensor for each in run.incidents] == list(map(str, range(count)))
    assert run.incidents[-1].origin.replay == "unavailable"


def test_after_a_fault_that_does_not_come_again_every_step_is_read_in_full(tmp_path):
    glitches = []
    model = nn.Sequential(nn.Linear(4, 1), Formula(lambda h: h + (glitches.pop() if glitches else 0.0)), nn.Identity())
    with tb_nanplugin.watch(tmp_path, model, optimizer := adam(model), on_nan="skip", every=NEVER):
        for step, batch in enumerate(batches(8)):
            glitches += [INF] * (step in (2, 5))
            train(model, optimizer, [batch])
    first, second = (incident.origin for incident in run_in(tmp_path).incidents)
    assert (first.step_range, first.tensor, first.replay) == ([2, 2], "Sequential", "differs")
    assert (second.step, second.tensor) == (5, "1")


@pytest.mark.parametrize("on_nan", ["continue", "skip"])
def test_the_python_calls_that_a_step_gains_do_not_grow_with_the_model(tmp_path, on_nan):
    def calls(blocks, is_watched):
        layers = (layer for _ in range(blocks) for layer in (nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU()))
        optimizer, counts = adam(model := nn.Sequential(*layers)), []

        def count(frame, event, argument):
            counts[-1] += event == "call"

        watching = tb_nanplugin.watch(tmp_path, model, optimizer, on_nan=on_nan, every=NEVER) if is_watched else None
        with watching or contextlib.nullcontext():
            for x, _ in batches(8):
                counts.append(0)
                sys.setprofile(count)
                optimizer.zero_grad()
                F.mse_loss(model(x), x).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                sys.setprofile(None)
        return min(counts[3:])

    small, large = (calls(blocks, True) - calls(blocks, False) for blocks in (2, 22))
    assert 0 < large < small + 20


@pytest.mark.parametrize("on_nan", ["continue", "skip"])
@pytest.mark.parametrize("loop", [train, accumulating])
def test_one_transfer_for_each_backward_pass(tmp_path, monkeypatch, as_on_cuda, on_nan, loop):
    optimizer = torch.optim.SGD((model := Net()).parameters(), 0.01, momentum=0.9)
    with tb_nanplugin.watch(tmp_path, model, optimizer, on_nan=on_nan, every=NEVER):
        loop(model, optimizer, batches(9), F.mse_loss)
        with Transfers(monkeypatch) as transfers:
            loop(model, optimizer, batches(6), F.mse_loss)
        assert transfers.count == 6


@pytest.mark.parametrize("kind", ["AdamW", "RMSprop", "Adagrad", "Adamax", "NAdam", "RAdam"])
def test_one_transfer_also_where_the_loop_looks_at_its_gradients(tmp_path, monkeypatch, as_on_cuda, kind):
    def loop(data):
        for x, y in data:
            optimizer.zero_grad()
            tb_nanplugin.probe("loss", F.mse_loss(model(x), y)).backward()  # So that it is no routine.
            model.head.weight.grad.norm(), (y > 0).float().mean()
            optimizer.step()

    optimizer = getattr(torch.optim, kind)((model := Net()).parameters(), 0.01)
    with tb_nanplugin.watch(tmp_path, model, optimizer, every=NEVER):
        loop(batches(3))
        with Transfers(monkeypatch) as watched_transfers:
            loop(batches(3))
        count = watched_transfers.count
    with Transfers(monkeypatch) as own:  # An optimizer reads its count of steps.
        loop(batches(3))
    assert count - own.count == 3


@pytest.mark.parametrize("options", [{"every": 1}, {"every": NEVER}, {"replay": False}], ids=str)
def test_accumulation_holds_one_micro_batch(tmp_path, options):
    class Remembering(Net):
        def forward(self, x):
            self.seen = x.new_zeros(17)
            return super().forward(x)

    def held(*shape):
        return sum(type(each) is torch.Tensor and each.shape == shape for each in gc.get_objects())

    gc.collect()
    optimizer = adam(model := Remembering())
    with tb_nanplugin.watch(tmp_path, model, optimizer, **options):
        train(model, optimizer, batches(2))
        for _ in range(6):
            model(torch.randn(13, 4)).mean().backward()
        assert (held(13, 4), held(17)) == (1, 1)


def test_a_criterion_inside_the_model_is_still_kept_from_the_device_s_assert(tmp_path, as_on_cuda):
    with pytest.raises(RuntimeError, match="in place of CUDA's device-side assert"):
        watched(tmp_path, OwnLoss(), batches(mine_at=3), loss_of=lambda out, y: out, every=NEVER)
    assert place(run_in(tmp_path).origin) == MINE


class Interrupted(Net):
    def forward(self, x):
        if x[0, 0] == -TRIGGER:
            raise KeyboardInterrupt
        return super().forward(x)


@pytest.mark.parametrize("goes_on", [True, False])
def test_ctrl_c_inside_forward(tmp_path, goes_on):
    optimizer, saved = adam(model := Interrupted()), io.BytesIO()
    with tb_nanplugin.watch(tmp_path, model, optimizer, every=NEVER):
        train(model, optimizer, batches(2))
        with pytest.raises(KeyboardInterrupt):
            model(torch.full((8, 4), -TRIGGER))
        torch.save(model, saved)
        copies = [copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)]
        train(model, optimizer, batches(3 * goes_on, mine_at=1 if goes_on else None))
    assert all(twin(torch.ones(2, 4)).isfinite().all() for twin in copies)
    assert not leftovers(model, optimizer)
    origin = run_in(tmp_path).origin
    assert (origin and place(origin)) == (MINE if goes_on else None)


def test_a_module_that_is_added_later_is_named(tmp_path):
    optimizer = adam(model := nn.Sequential(nn.Linear(4, 1)))
    with tb_nanplugin.watch(tmp_path, model, optimizer, every=NEVER):
        train(model, optimizer, batches(3))
        model.add_module("late", Formula(lambda h: h / 0))
        train(model, optimizer, batches(2))
    assert place(run_in(tmp_path).origin) == (3, "forward", "late", "aten.div")


def test_pytorch_s_own_functions_are_put_back(tmp_path):
    def functions():
        return torch.optim.Optimizer.zero_grad, nn.Module.zero_grad, nn.utils.clip_grad_norm_

    before = functions()
    first, second = (tb_nanplugin.watch(tmp_path / name, Net(), every=NEVER) for name in "ab")
    first.close()
    assert functions() != before
    second.close()
    assert functions() == before


@pytest.mark.parametrize(("on_nan", "status"), [("continue", "failed"), ("skip", "recovered")])
def test_a_gradient_that_the_loop_puts_in_place_is_not_taken_for_the_one_that_was_read(tmp_path, on_nan, status):
    model = Net()
    optimizer, foreign = adam(model), torch.full_like(model.head.weight, float("nan"))
    with tb_nanplugin.watch(tmp_path, model, optimizer, every=1000, on_nan=on_nan):
        for step, (x, y) in enumerate(batches()):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            if step == 3:
                model.head.weight.grad = foreign
            optimizer.step()
    run = run_in(tmp_path)
    assert (run.status, run.origin.step, bool(model.head.weight.isfinite().all())) == (status, 3, on_nan == "skip")


def through_numpy(model, name):
    views = {"weight": model.head.weight.detach(), "gradient": model.head.weight.grad}
    views[name].numpy()[0, 0] = NAN


MISHAPS = {
    "weight": lambda model: through_numpy(model, "weight"),
    "gradient": lambda model: through_numpy(model, "gradient"),
    "max_norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), NAN),
}


@pytest.mark.skipif(DEVICE != "cpu", reason="NumPy has no view of an accelerator's memory")
@pytest.mark.parametrize("steps", [7, 9])
@pytest.mark.parametrize("mishap", MISHAPS)
def test_an_update_that_seemed_sure_is_dated_like_any_other(tmp_path, mishap, steps):
    def run(every):
        optimizer = adam(model := Net())
        with tb_nanplugin.watch(tmp_path / str(every), model, optimizer, every=every) as watcher:
            for step, (x, y) in enumerate(batches(steps)):
                watcher.note(batch=step)
                optimizer.zero_grad()
                F.mse_loss(model(x), y).backward()
                if step == 6:
                    MISHAPS[mishap](model)
                optimizer.step()
        run = run_in(tmp_path / str(every))
        return run.status, run.origin.step_range, run.origin.phase, run.origin.notes, run.origin.tensor

    thin = run(NEVER)
    assert (thin, thin[:4]) == (run(1), ("failed", [6, 6], "update", {"batch": 6}))


def test_the_second_pass_holds_no_result_through_its_backward_pass(tmp_path):
    model, results, alive = Net(), [], []
    model.register_forward_hook(lambda module, args, result: results.append(weakref.ref(result)))

    def look_in_backward(module, args, hidden):
        hidden.register_hook(lambda _: alive.append(results[-1]() is not None))

    model.first.register_forward_hook(look_in_backward)
    run = watched(tmp_path, model, batches(4, mine_at=3), loss_of=lambda result, y: result.mean(), every=1000)
    assert (run.origin.step, alive[4:]) == (3, [False])
