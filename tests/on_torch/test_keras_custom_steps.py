"""Steps of the user's own on Keras's torch backend, which may train anything in any way."""

import keras
import numpy as np
import pytest
import torch

import tb_nanplugin
from tests.on_torch.helpers import NAN, leftovers, place, run_in


def batches(bad_step=None, steps=4):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.rand(steps, 8, 4, generator=generator), torch.rand(steps, 8, 1, generator=generator)
    if bad_step is not None:
        x[bad_step, 2, 0] = NAN
    return x, y


class Custom(keras.Sequential):
    """Its step also trains a factor that it does not hold, and it has a torch module with buffers."""

    def __init__(self, make_update):
        keras.utils.set_random_seed(0)
        super().__init__([keras.Input((4,)), keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(4))])
        self.add(keras.layers.Dense(1))
        self.compile()
        factor = torch.ones((), requires_grad=True)
        update, self.slots = make_update(self, factor)
        self.outside = lambda: (factor, update)

    def train_step(self, batch):
        factor, update = self.outside()
        self.zero_grad()
        factor.grad = None
        (loss := (self(batch[0], training=True) * factor - batch[1]).square().mean()).backward()
        with torch.no_grad():
            update()
        return {"objective": loss}

    def everything(self):
        tensors = [*self.parameters(), *self.buffers(), self.outside()[0], *self.slots()]
        return [tensor.detach().numpy() for tensor in tensors]


def by_torch(model, factor):
    optimizer = torch.optim.Adam([*model.parameters(), factor], 0.1)
    return optimizer.step, lambda: [slot for state in optimizer.state.values() for slot in state.values()]


def by_hand(model, factor):
    return lambda: [weight.sub_(0.1 * weight.grad) for weight in (*model.parameters(), factor)], list


def by_another_keras_optimizer(model, factor):
    optimizer, weights = keras.optimizers.Adagrad(0.1), model.trainable_weights
    return (
        lambda: optimizer.apply([weight.value.grad for weight in weights], weights),
        lambda: [variable.value for variable in optimizer.variables],
    )


@pytest.mark.parametrize("make_update", [by_torch, by_hand, by_another_keras_optimizer])
@pytest.mark.parametrize("step", [0, 2])
def test_whatever_updates_the_weights_is_undone(tmp_path, make_update, step, said):
    def fit(model, x, y, callbacks):
        return model.fit(x.flatten(0, 1), y.flatten(0, 1), 8, shuffle=False, verbose=0, callbacks=callbacks)

    (x, y), kept = batches(step), torch.arange(4) != step
    fit(plain := Custom(make_update), x[kept], y[kept], [])
    history = fit(model := Custom(make_update), x, y, [tb_nanplugin.NanCallback(tmp_path, on_nan="skip")])
    run = run_in(tmp_path)
    assert (run.status, place(run.origin), run.origin.replay) == ("recovered", (step, "input", "x", None), "reproduced")
    for mine, theirs in zip(model.everything(), plain.everything(), strict=True):
        np.testing.assert_array_equal(mine, theirs)
    assert np.isfinite(history.history["objective"]).all() and not leftovers() and not said("could not")


def test_a_slot_of_a_torch_optimizer_is_watched(tmp_path):
    x, y = batches()
    y[2] = 1e17  # The loss is finite, and so is the gradient, but its square is not.

    def steep(model, factor):
        factor.register_hook(lambda gradient: gradient * 1e6)
        return by_torch(model, factor)

    with tb_nanplugin.watch(tmp_path, model := Custom(steep)):
        for batch in zip(x, y, strict=True):
            model.train_on_batch(*batch)
    run = run_in(tmp_path)
    assert (run.status, place(run.origin)) == ("failed", (2, "update", "parameter#1/exp_avg_sq", "aten.addcmul_"))
    assert run.setting["optimizer"] == "Adam"


def test_an_optimizer_with_no_model(tmp_path):
    sigma, optimizer = keras.Variable(0.3, name="sigma"), keras.optimizers.SGD(0.05)

    def step():
        sigma.value.grad = None
        sigma.value.log().backward()
        with torch.no_grad():
            optimizer.apply([sigma.value.grad], [sigma])

    with tb_nanplugin.watch(tmp_path, optimizer=optimizer, on_nan="stop") as watcher:
        step = watcher.wrap(step)
        for _ in range(5):
            step()
    assert (place(run_in(tmp_path).origin), int(optimizer.iterations.numpy())) == ((2, "loss", "loss", "aten.log"), 2)


def test_a_wrapped_step_that_gives_up_on_a_bad_loss_is_still_training(tmp_path):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])

    def step(features, labels):
        loss = (model(features) - labels).square().mean()
        if loss.isfinite():
            loss.backward()
        return loss.item()

    with tb_nanplugin.watch(tmp_path, model) as watcher:
        step = watcher.wrap(step)
        for batch in zip(*batches(2), strict=True):
            step(*batch)
    run = run_in(tmp_path)
    assert (run.origin.split, place(run.origin), run.attempts[0].last_step) == (
        "train",
        (2, "input", "features", None),
        3,
    )


def test_state_that_is_made_in_a_harmful_step_is_said_to_be_unprotected(tmp_path, said):
    model = keras.Sequential([keras.layers.BatchNormalization(), keras.layers.Dense(1)])
    with tb_nanplugin.watch(tmp_path, model, on_nan="stop") as watcher:
        step = watcher.wrap(lambda x, y: (model(x, training=True) - y).square().mean().backward())
        step(*(part[0] for part in batches(0)))
    assert run_in(tmp_path).status == "failed" and said("could not put back")


def test_a_replay_goes_past_the_first_of_two_updates(tmp_path):
    first, second = (keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]) for _ in range(2))
    optimizers = [keras.optimizers.Adam(), keras.optimizers.Adam()]

    def step(x, y):
        for model, optimizer, target in zip((first, second), optimizers, (y, y.log()), strict=True):
            model.zero_grad()
            (model(x) - target).square().mean().backward()
            with torch.no_grad():
                optimizer.apply([weight.value.grad for weight in model.weights], model.weights)

    x, y = batches()
    y[2, 5] = 0
    with tb_nanplugin.watch(tmp_path, [first, second]) as watcher:
        step = watcher.wrap(step)
        for batch in zip(x, y, strict=True):
            step(*batch)
    assert place(run_in(tmp_path).origin) == (2, "loss", "loss", "aten.log")


def test_a_layer_that_is_thawed_only_within_the_step_is_protected(tmp_path):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.trainable, optimizer = False, keras.optimizers.SGD()

    def step(x, y):
        model.trainable = True
        model.zero_grad()
        (model(x) * y).square().sqrt().mean().backward()
        with torch.no_grad():
            optimizer.apply([weight.value.grad for weight in model.weights], model.weights)
        model.trainable = False

    x, y = batches()
    y[2, 5] = 0
    with tb_nanplugin.watch(tmp_path, model, on_nan="skip") as watcher:
        step = watcher.wrap(step)
        for batch in zip(x, y, strict=True):
            step(*batch)
    run = run_in(tmp_path)
    assert (run.status, place(run.origin)) == ("recovered", (2, "backward", "loss", "SqrtBackward0"))
    assert int(optimizer.iterations.numpy()) == 3
    assert not any(weight.value.requires_grad for weight in model.weights)
