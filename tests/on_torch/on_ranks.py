"""Runs under torchrun: every scenario in turn, since starting the ranks takes longer than all of them."""

import json
import logging
import sys
import time
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn import functional as F

import tb_nanplugin
from tb_nanplugin._adapters.torch import votes
from tests.on_torch.helpers import NAN, Net, adam, batches, leftovers, train

CULPRIT = 1


class Edge(Net):
    """A row of zeros makes the derivative infinite, and leaves the loss finite."""

    def forward(self, x):
        return self.head(self.norm((self.first(x) * x[:, :1]).square().sqrt()))


def fsdp2(model):
    fully_shard(model.first)
    return fully_shard(model)


def fsdp1(model):
    policy = ModuleWrapPolicy([nn.Linear])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True)


WRAPPERS = {"ddp": nn.parallel.DistributedDataParallel, "fsdp2": fsdp2, "fsdp1": fsdp1}


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def attempt(logdir, model, optimizer, loop, on_nan, watched=None, watches=True, **options):
    ended = "normally"
    try:
        with (
            tb_nanplugin.watch(logdir, watched or model, optimizer, on_nan=on_nan, **options)
            if watches
            else nullcontext()
        ):
            loop()
    except tb_nanplugin.NonFiniteError as error:
        ended = f"raised: {error}"
    dist.barrier()
    weights = torch.cat([local(weight.detach()).flatten() for weight in model.parameters()])
    return {
        "ended": ended,
        "finite": bool(weights.isfinite().all()),
        "weights": weights.tolist(),
        "buffers": [buffer.tolist() for buffer in model.buffers()],
        "updates": max(int(state["step"]) for state in optimizer.state.values()),
    }


def scenario(logdir, wrapper, fault, on_nan, **options):
    rank = dist.get_rank()
    torch.manual_seed(0)
    inner = Edge() if fault == "backward" else Net()
    model = WRAPPERS[wrapper](inner)
    optimizer = adam(model)
    data = batches(seed=rank, mine_at=3 if (fault, rank) == ("forward", CULPRIT) else None)
    if (fault, rank) == ("backward", CULPRIT):
        data[3][0][2] = 0.0

    def loop():
        for step, batch in enumerate(data):
            if (fault, rank, step) == ("update", CULPRIT, 3):
                local(optimizer.state[inner.first.weight]["exp_avg_sq"]).fill_(-1e9)
            train(model, optimizer, [batch])

    watched = inner if fault == "backward" and wrapper == "ddp" else None
    return attempt(logdir, model, optimizer, loop, on_nan, watched, **options)


def accumulating(logdir, wrapper, fault, on_nan):
    """Three micro-batches a step, of which only the last is reduced. The first of step 1 is bad."""
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = WRAPPERS[wrapper](Edge() if fault == "backward" else Net())
    optimizer = adam(model)
    data = batches(9, seed=rank, mine_at=3 if (fault, rank) == ("forward", CULPRIT) else None)
    if (fault, rank) == ("backward", CULPRIT):
        data[3][0][2] = 0.0

    def loop():
        for number, (x, y) in enumerate(data):
            is_last = number % 3 == 2
            if wrapper == "fsdp2":
                model.set_requires_gradient_sync(is_last)
            with model.no_sync() if wrapper == "ddp" and not is_last else nullcontext():
                F.mse_loss(model(x), y).backward()
            if is_last:
                optimizer.step()
                optimizer.zero_grad()

    return attempt(logdir, model, optimizer, loop, on_nan, every=1000)


def tripwire(logdir, fault, on_nan):
    return scenario(logdir, "ddp", fault, on_nan, every=1000)


def unreplayed(logdir, fault):
    return scenario(logdir, "fsdp2", fault, "skip", replay=False)


def unwatched():
    torch.manual_seed(0)
    model = WRAPPERS["ddp"](Net())
    train(model, adam(model), batches(seed=dist.get_rank()))
    return {"weights": torch.cat([weight.detach().flatten() for weight in model.parameters()]).tolist()}


def out_of_step(logdir, case, on_nan):
    """Ranks that do not all come to each vote."""
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = WRAPPERS["ddp"](nn.Sequential(nn.Linear(4, 1)))
    optimizer, data = adam(model), batches(seed=rank)

    def loop():
        if case == "join":
            with model.join():
                train(model, optimizer, data[: 2 + 3 * rank])
            data[1][0][0] = NAN if rank == CULPRIT else 0
            train(model, optimizer, data[:3])
        elif case == "late":
            time.sleep(2 * votes.ROLL_CALL_SECONDS * rank)
            data[1][0][0] = NAN if rank == CULPRIT else 0
            train(model, optimizer, data[:3])
        elif case == "absent":  # One rank waits in a barrier that the other reaches only after its vote.
            for step, (x, y) in enumerate(data[:3]):
                F.mse_loss(model(x), y).backward()
                if (step, rank) == (1, 0):
                    dist.barrier()
                optimizer.step()
                if (step, rank) == (1, 1):
                    dist.barrier()
        else:
            train(model, optimizer, data[:3])

    with mock.patch.multiple(votes, ROLL_CALL_SECONDS=1.0, PATIENCE_SECONDS=2.0 if case == "absent" else 30.0):
        return attempt(logdir, model, optimizer, loop, on_nan, watches=case != "alone" or rank == 0)


def lightning_fit(logdir):
    import lightning

    from tb_nanplugin.lightning import NanCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch, index):
            calls.append(index)
            return F.mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return adam(self)

    calls = []
    data = batches(seed=dist.get_rank(), mine_at=3 if dist.get_rank() == CULPRIT else None)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=1,
        callbacks=NanCallback(logdir, on_nan="stop"),
        **quiet,
    )
    trainer.fit(Module(), iter(data))
    return {"calls": calls}


class Collector(logging.Handler):
    def __init__(self):
        super().__init__()
        self.said = []

    def emit(self, record):
        self.said.append(self.format(record))


def main(directory, names):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))  # So that a deadlock fails soon.
    rank, results, collector = dist.get_rank(), {"unwatched": unwatched()}, Collector()
    logging.getLogger("tb_nanplugin").addHandler(collector)
    for name in names:
        logdir = directory / name
        kind, *words = name.split("-")
        special = {"lightning": lightning_fit, "apart": out_of_step, "unreplayed": unreplayed}
        special |= {"tripwire": tripwire, "accumulating": accumulating}
        result = special[kind](logdir, *words) if kind in special else scenario(logdir, kind, *words)
        results[name] = result | {"said": collector.said, "leftovers": list(map(str, leftovers()))}
        collector.said = []
    (directory / f"rank{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
