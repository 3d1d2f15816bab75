"""The manual's examples for PyTorch."""

import lightning
import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional as F

import tb_nanplugin
from tests.manual import examples, run
from tests.on_torch.helpers import DEVICE, Net, adam, batches, place, run_in, train, watched
from tests.on_torch.test_trainers import tiny_gpt2

_, README_LOOP, _, _ = examples("README.md")
LOOP, GENERATE, CAPSULE, TRAINER, LIGHTNING = examples("pytorch.md")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("example", [README_LOOP, LOOP], ids=["README", "pytorch.md"])
def test_loop(example):
    optimizer = adam(model := Net())
    given = {"model": model, "optimizer": optimizer, "train": lambda: train(model, optimizer, batches(mine_at=3))}
    run(example, **given, tb_nanplugin=tb_nanplugin)
    assert place(run_in("logs").origin) == (3, "forward", "mine", "aten.log")


def test_generate():
    prompt = {"input_ids": torch.tensor([[1, 2]]), "max_new_tokens": 3, "min_new_tokens": 3}
    run(GENERATE, model=tiny_gpt2().eval(), prompt=prompt, tb_nanplugin=tb_nanplugin)
    assert ((found := run_in("logs")).status, found.attempts[0].calls) == ("finite", 3)


def test_a_capsule_reproduces_the_failure():
    watched("logs/run1", Net(), batches(mine_at=3), capsule=True)
    found = run(CAPSULE, model=(model := Net()), optimizer=adam(model), F=F, tb_nanplugin=tb_nanplugin)["found"]
    assert (found.origin.tensor, found.origin.op) == ("mine", "aten.log")


@pytest.mark.skipif(DEVICE != "cpu", reason="the Trainer's sampler fails where CUDA is the default tensor type")
def test_trainer():
    args = transformers.TrainingArguments("out", max_steps=2, report_to=[], dataloader_pin_memory=False)
    run(
        TRAINER,
        transformers=transformers,
        model=tiny_gpt2(),
        args=args,
        dataset=[dict.fromkeys(("input_ids", "labels"), (1, 2))],
    )
    assert ((found := run_in("logs")).status, found.attempts[0].last_step) == ("finite", 1)


def test_lightning():
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return F.mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return adam(self)

    run(LIGHTNING, lightning=lightning, module=Module(), loader=torch.utils.data.DataLoader(batches(mine_at=3), None))
    assert place(run_in("logs").origin) == (3, "forward", "net.mine", "aten.log")


def test_summary_writer():
    *_, example = examples("summary.md")
    run(example, logits=torch.tensor([1, np.nan]), mask=torch.tensor([0, -np.inf]), step=7)
    assert [(each.origin.step, each.origin.tensor) for each in run_in("logs").incidents] == [(7, "logits")]
