"""Programs that know nothing of the watcher. Each runs in a fork of one process, which spares it the imports."""

import copy
import gc
import importlib
import os
import sys
import threading
from pathlib import Path

import pytorch_lightning
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import tb_nanplugin
from tests.on_torch.helpers import NAN, Net, adam, batches, train

BAD = batches(mine_at=3)


def plain():
    model, unrelated = Net(), nn.Linear(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    average = copy.deepcopy(model)
    train(model, optimizer, BAD)
    print("went on", len([unrelated, average]))


def first_step_by_name():
    model = Net()
    train(model.forward, adam(model), batches(mine_at=0))


def called_before_the_optimizer():
    model = Net()
    with torch.no_grad():
        model.eval()(BAD[0][0])
    train(model.train(), adam(model), BAD)


def by_hand():
    model = Net()
    for x, y in batches(mine_at=0):
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.01 * weight.grad


def in_a_thread():
    model = Net()
    thread = threading.Thread(target=train, args=(model, adam(model), BAD))
    thread.start()
    thread.join()


def compiled_step():
    model = Net()
    train(torch.compile(lambda x: model(x), backend="eager", fullgraph=True), adam(model), BAD)


def two_models():
    class Other(Net):
        pass

    models = Net(), Other()
    optimizers = [adam(model) for model in models]
    for pair in zip(batches(), BAD, strict=True):
        for model, optimizer, batch in zip(models, optimizers, pair, strict=True):
            train(model, optimizer, [batch])


def folds():
    for data in (batches(2), BAD):
        model = Net()
        train(model, adam(model), data)


def probes_in_between():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, batch in enumerate(BAD):
        train(model, optimizer, [batch])
        if step < 3:
            probe = nn.Linear(4, 1)
            train(probe, adam(probe), batches(2))


def no_module():
    weight = torch.ones(4, 1, requires_grad=True)
    train(lambda x: (5 - x).log() @ weight, torch.optim.SGD([weight], lr=0.01), BAD)


def crashing():
    model = Net()
    train(model, adam(model), BAD, lambda out, y: -torch.distributions.Normal(out, 1.0).log_prob(y).mean())


def spawning():
    torch.multiprocessing.start_processes(lambda rank: plain(), start_method="fork")


def inference():
    model = Net().eval()
    with torch.no_grad():
        for x, _ in BAD:
            model(x.index_fill(0, torch.tensor([1]), NAN) if x is BAD[2][0] else x)


def watching_by_itself():
    model = Net()
    optimizer = adam(model)
    with tb_nanplugin.watch("logs", model, optimizer):
        train(model, optimizer, BAD)


def watching_without_with():
    model = Net()
    optimizer = adam(model)
    tb_nanplugin.watch("logs", model, optimizer)
    train(model, optimizer, BAD, lambda out, y: -torch.distributions.Normal(out, 1.0).log_prob(y).mean())


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, x, labels):
        return {"loss": F.mse_loss(self.net(x[0]), labels[0])}


def hugging_face(callbacks=()):
    data = [{"x": x, "labels": y} for x, y in batches(mine_at=slice(None))]
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=1, max_steps=2, save_strategy="no", use_cpu=True, report_to=[]
    )
    trainer = transformers.Trainer(Regressor(), arguments, train_dataset=data, callbacks=list(callbacks))
    before = list(trainer.callback_handler.callbacks)
    trainer.train()
    assert trainer.callback_handler.callbacks == before


def hugging_face_by_itself():
    import tb_nanplugin.huggingface

    hugging_face([tb_nanplugin.huggingface.NanCallback("logs")])


class Module(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return adam(self)


def lightning():
    trainer = pytorch_lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True, num_sanity_val_steps=0)
    loader = torch.utils.data.DataLoader(BAD, batch_size=None)
    trainer.fit(module := Module(), loader)
    trainer.validate(module, loader)


def keras_model():
    import keras

    model = keras.Sequential([keras.Input([4]), keras.layers.Lambda(lambda x: keras.ops.log(9 - x), name="log")])
    model.add(keras.layers.Dense(1))
    model.compile("sgd", "mse")
    return model


def keras_fit():
    x, y = (torch.cat(part).numpy() for part in zip(*BAD, strict=True))
    model = keras_model()
    model.fit(x, y, 8, 1, 0, [], shuffle=False)
    model.predict(x, verbose=0)


def keras_batches():
    model = keras_model()
    for x, y in BAD:
        model.train_on_batch(x.numpy(), y.numpy())


if __name__ == "__main__":
    for module in ("transformers.trainer", "tb_nanplugin._run.torch_models"):
        importlib.import_module(module)
    for name in sys.argv[1:]:
        if name.startswith("keras"):
            import keras  # noqa: F401
        gc.freeze()
        if not (child := os.fork()):
            for stream in (sys.stdout, sys.stderr):
                os.dup2(os.open(f"{name}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream.fileno())
            globals()[name]()
            break
        Path(f"{name}.code").write_text(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
        if os.path.exists("logs"):
            os.rename("logs", name)
