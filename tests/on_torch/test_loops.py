"""Steps are counted rightly in loops of every usual shape."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tb_nanplugin
from tests.on_torch.helpers import DEVICE, NAN, TRIGGER, Net, adam, batches, causes, place, run_in, train, watched

MINE = ("forward", "mine", "aten.log")


def steps_of(run):
    return [incident.origin.step for incident in run.incidents], run.attempts[-1].last_step


def test_micro_batches_are_one_step_and_share_their_rows(tmp_path):
    model = Net()
    optimizer = adam(model)
    with tb_nanplugin.watch(tmp_path / "three", model, optimizer):
        for index, (x, y) in enumerate(batches(12, mine_at=7)):
            (F.mse_loss(model(x), y) / 3).backward()
            if index % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
    run = run_in(tmp_path / "three")
    assert (place(run.origin), run.attempts[0].last_step) == ((2, *MINE), 3)
    assert run.attempts[0].tensors == watched(tmp_path / "one", Net(), batches()).attempts[0].tensors


@pytest.mark.parametrize(
    "is_bad",
    [
        lambda loss: not torch.isfinite(loss),
        lambda loss: loss.isnan().any(),
        lambda loss: math.isnan(loss.item()),
        lambda loss: loss != loss,
    ],
    ids=["isfinite", "isnan", "item", "ne"],
)
def test_a_loop_that_continues_past_a_bad_loss(tmp_path, is_bad):
    model, data = nn.Linear(4, 1), batches(8)
    data[2][0][0, 0] = data[3][0][0, 0] = data[5][1][0, 0] = NAN
    optimizer = adam(model)
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        for x, y in data:
            loss = F.mse_loss(model(x), y)
            if is_bad(loss):
                continue
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    run = run_in(tmp_path)
    assert (run.status, steps_of(run), run.origin.replay) == ("recovered", ([2, 5], 7), "reproduced")


def test_a_loop_that_breaks_at_a_bad_loss(tmp_path):
    model = Net()
    optimizer = adam(model)
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        for x, y in batches(mine_at=3):
            if (loss := F.mse_loss(model(x), y)).isnan():
                break
            loss.backward()
            optimizer.step()
    assert place(run_in(tmp_path).origin) == (3, *MINE)


@pytest.mark.parametrize("zeroes_first", [True, False])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_loop_that_continues_past_a_bad_gradient_norm(tmp_path, zeroes_first, set_to_none):
    model, data = nn.Linear(4, 1), batches(8)
    data[2][0][0, 0] = data[5][1][0, 0] = NAN
    optimizer = adam(model)
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        for x, y in data:
            if zeroes_first:
                optimizer.zero_grad(set_to_none)
            loss = F.mse_loss(model(x), y)
            if not zeroes_first:
                optimizer.zero_grad(set_to_none)
            loss.backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                optimizer.step()
    assert steps_of(run_in(tmp_path)) == ([2, 5], 7)


def test_two_passes_and_discarded_sound_gradients_are_still_one_step(tmp_path):
    model = Net()
    optimizer = adam(model)
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        for x, y in batches():
            x = x.clone().requires_grad_()
            F.mse_loss(model(x), y).backward()
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            assert loss.isfinite()
            (loss + F.mse_loss(model(x + 0.1 * x.grad.sign()), y)).backward()
            optimizer.step()
    assert steps_of(run_in(tmp_path)) == ([], 5)


def scaled_loop(model, optimizer, data, scaler):
    for x, y in data:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = F.mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("on_nan", ["continue", "raise"])
def test_steps_that_the_scaler_skips_are_benign_and_count(tmp_path, fused, on_nan):
    model, scaler = Net(), torch.amp.GradScaler(DEVICE, init_scale=2.0**22)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with tb_nanplugin.watch(tmp_path, model, optimizer, on_nan=on_nan):
        scaled_loop(model, optimizer, batches(12), scaler)
    run = run_in(tmp_path)
    assert scaler.get_scale() < 2.0**20
    assert (run.status, run.attempts[0].last_step, run.setting["dtype_policy"]) == ("benign", 11, "mixed_float16")
    assert {value.reason for value in run.harmless} == {"loss_scale"}


def test_a_loss_scale_that_collapses_is_a_failure(tmp_path):
    class Stuck(nn.Linear):
        def forward(self, x):
            return super().forward(x) + (self.bias * 0).sqrt()

    model = Stuck(4, 1)
    optimizer = adam(model)
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        scaled_loop(model, optimizer, batches(40), torch.amp.GradScaler(DEVICE, init_scale=16.0))
    run = run_in(tmp_path)
    assert (run.status, place(run.origin)) == ("failed", (0, "backward", "Stuck", "SqrtBackward0"))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(("edge", "phase", "op"), [(-1.0, "forward", "aten.sqrt"), (0.0, "backward", "SqrtBackward0")])
def test_activation_checkpointing(tmp_path, reentrant, edge, phase, op):
    class Root(nn.Module):
        def forward(self, h, x):
            return (h.square() * x).sqrt()

    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.root, self.head = nn.Linear(4, 4), Root(), nn.Linear(4, 1)

        def forward(self, x):
            return self.head(checkpoint(self.root, self.stem(x), x, use_reentrant=reentrant))

    data = [(x.abs(), y) for x, y in batches()]
    data[3][0][1, 1] = edge
    assert place(watched(tmp_path, Checkpointed(), data).origin) == (3, phase, "root", op)


def gan_loop(generator, critic, optimizers, data):
    for real, noise in data:
        fake = generator(noise)
        optimizers[0].zero_grad()
        F.softplus(-critic(real)).mean().backward()
        F.softplus(critic(fake.detach())).mean().backward()
        optimizers[0].step()
        optimizers[1].zero_grad()
        (F.softplus(-critic(fake)).mean() + (fake / noise[:, :1]).square().mean()).backward()
        optimizers[1].step()


@pytest.mark.parametrize(
    ("column", "value", "expected"),
    [(0, TRIGGER, ("forward", "Net.mine", "aten.log")), (1, 0.0, ("loss", "loss", "aten.div"))],
    ids=["critic", "generator"],
)
def test_two_models_and_two_optimizers(tmp_path, column, value, expected):
    generator, critic = nn.Linear(4, 4), Net()
    optimizers = [adam(critic), adam(generator)]
    data = [(real, noise) for (real, _), (noise, _) in zip(batches(), batches(seed=2), strict=True)]
    data[4][column][2, 0] = value
    with tb_nanplugin.watch(tmp_path, [generator, critic], optimizers):
        gan_loop(generator, critic, optimizers, data)
    run = run_in(tmp_path)
    assert (place(run.origin), run.attempts[0].last_step) == ((4, *expected), 5)


def test_a_gradient_penalty(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1))
    optimizer, data = adam(model), [torch.ones(2, 4), torch.full((2, 4), -100.0)]
    model[0].weight.data.abs_()
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        for x in data:
            (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
            slope.square().sum(1).sqrt().mean().backward()
            optimizer.step()
    assert place(run_in(tmp_path).origin) == (1, "backward", "loss", "SqrtBackward0")


def test_an_optimizer_with_a_closure(tmp_path):
    model = Net()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        for x, y in batches(3, mine_at=2):

            def closure(x=x, y=y):
                optimizer.zero_grad()
                (loss := F.mse_loss(model(x), y)).backward()
                return loss

            optimizer.step(closure)
    assert place(run_in(tmp_path).origin) == (2, *MINE)


def test_an_optimizer_whose_step_calls_its_parent_s(tmp_path):
    class Wrapped(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    model = Net()
    torch.optim.SGD(model.parameters())  # PyTorch adds hooks to a class when it is first used.
    assert watched(tmp_path, model, batches(mine_at=3), Wrapped(model.parameters())).origin.step == 3


def test_a_loop_that_calls_the_parts_of_the_model(tmp_path):
    model = nn.ModuleDict({"encoder": nn.Linear(4, 4), "decoder": nn.Linear(4, 1)})
    optimizer, data = adam(model), batches()
    data[3][0][0] = 1e4
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        train(lambda x: model["decoder"](model["encoder"](x).exp()), optimizer, data)
    assert place(run_in(tmp_path).origin) == (3, "forward", "loss", "aten.exp")


def test_a_teacher_is_part_of_the_step(tmp_path):
    teacher, student = Net().eval().requires_grad_(False), nn.Linear(4, 1)
    teacher.norm.weight.neg_()
    optimizer = adam(student)
    with tb_nanplugin.watch(tmp_path, [student, teacher], optimizer):
        for x, _ in batches(mine_at=3):
            with torch.no_grad():
                wanted = teacher(x)
            F.mse_loss(student(x), wanted).backward()
            optimizer.step()
    run = run_in(tmp_path)
    assert (place(run.origin), run.origin.split) == ((3, "forward", "Net.mine", "aten.log"), "train")
    assert len(run.incidents) == 1


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("score", [F.mse_loss, lambda out, y: out], ids=["loss", "predictions"])
def test_evaluation_is_validation_at_the_number_of_steps_done(tmp_path, context, score):
    model, held_out = Net(), batches(3, seed=5)
    optimizer = adam(model)
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        for epoch in range(3):
            train(model.train(), optimizer, batches(4))
            held_out[1][0][6, 1] = NAN if epoch == 1 else 0.0
            with context():
                total = sum(score(model.eval()(x), y) for x, y in held_out)
            assert total.isnan().any() == (epoch == 1)
    run = run_in(tmp_path)
    assert (run.status, steps_of(run), run.origin.split) == ("recovered", ([8], 11), "validation")
    assert (run.origin.tensor, run.origin.rows, run.origin.replay) == ("x", [6], "reproduced")


def test_fine_tuning_in_eval_mode_is_training(tmp_path):
    model, data = Net().eval(), batches()
    data[3][0][0, 0] = NAN
    origin = watched(tmp_path, model, data).origin
    assert (origin.step, origin.split) == (3, "train")


def test_without_an_optimizer_each_backward_pass_is_a_step(tmp_path):
    model = Net()
    with tb_nanplugin.watch(tmp_path, model):
        train(model, adam(model), batches(mine_at=3))
    run = run_in(tmp_path)
    assert (run.origin.step, run.origin.tensor, run.attempts[0].last_step) == (3, "mine", 5)


def test_a_resumed_run_counts_on(tmp_path):
    model = Net()
    train(model, optimizer := adam(model), batches(5))
    assert watched(tmp_path / "known", model, batches(mine_at=3), optimizer).origin.step == 8
    assert watched(tmp_path / "told", Net(), batches(mine_at=3), initial_step=100).origin.step == 103


def test_notes_name_the_rows_at_fault(tmp_path):
    model = Net()
    optimizer = adam(model)
    with tb_nanplugin.watch(tmp_path, model, optimizer) as watcher:
        for index, batch in enumerate(batches(mine_at=3)):
            watcher.note(ids=torch.arange(8) + 100 * index)
            train(model, optimizer, [batch])
    assert "noted: ids=302 (at fault)" in run_in(tmp_path).facts


def test_steady_growth_is_forecast(tmp_path):
    class Tally(nn.Linear):
        def forward(self, x):
            self.total.mul_(8)
            return super().forward(x)

    model = Tally(4, 1)
    model.register_buffer("total", torch.ones(()))
    run = watched(tmp_path, model, batches(45))
    (forecast,) = run.forecasts
    assert (forecast.tensor, forecast.overflow_step, run.origin.step) == ("total", 42, 42)
    assert forecast.step <= 22
    assert causes(run) == ["runaway_accumulator"]


@pytest.mark.parametrize("inside", [True, False])
def test_a_nan_that_makes_pytorch_raise_is_still_traced(tmp_path, inside):
    def surprise(out, y):
        return -torch.distributions.Normal(out, 1.0, validate_args=True).log_prob(y).mean()

    class Policy(Net):
        def forward(self, x):
            out = super().forward(x)
            return surprise(out, x) if inside else out

    with pytest.raises(ValueError, match="invalid values"):
        watched(tmp_path, Policy(), batches(mine_at=3), loss_of=(lambda out, y: out) if inside else surprise)
    run = run_in(tmp_path)
    assert (run.status, place(run.origin)) == ("failed", (3, *MINE))


def test_slots_are_found_at_their_exact_step_though_they_are_not_read_at_every_one(tmp_path):
    model = Net()
    optimizer = adam(model)
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        train(model, optimizer, batches(5))
        optimizer.state[model.head.bias]["exp_avg_sq"].fill_(math.inf)
        train(model, optimizer, batches(2))
    assert place(run_in(tmp_path).origin) == (5, "update", "head.bias.exp_avg_sq", None)


def test_a_gradient_that_the_loop_inflates_overflows_a_slot_at_that_step(tmp_path):
    model = Net()
    optimizer = adam(model)
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        for step, (x, y) in enumerate(batches(8)):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            if step == 5:
                model.head.bias.grad.fill_(1e25)
            optimizer.step()
    assert place(run_in(tmp_path).origin) == (5, "update", "head.bias.exp_avg_sq", "aten.addcmul_")


def test_a_write_that_pytorch_does_not_count_is_given_a_range(tmp_path):
    model = Net()
    optimizer = adam(model)
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        train(model, optimizer, batches(5))
        optimizer.state[model.head.bias]["exp_avg_sq"].data[:] = math.inf
        train(model, optimizer, batches(15))
    assert run_in(tmp_path).origin.step_range == [2, 15]


def test_evaluation_in_train_mode_is_validation_too(tmp_path):
    model = Net()
    optimizer = adam(model)
    with tb_nanplugin.watch(tmp_path, model, optimizer):
        train(model, optimizer, batches(3))
        with torch.no_grad():
            for x, y in batches(2, mine_at=1):
                F.mse_loss(model(x), y).item()
    assert (place(origin := run_in(tmp_path).origin), origin.split) == ((3, *MINE), "validation")
