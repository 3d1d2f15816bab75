"""Peak memory of watched and unwatched PyTorch steps, on a CPU under Linux: python benchmarks/pytorch_memory.py"""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import re
import tempfile
from pathlib import Path

import torch
from paired import print_row
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tb_nanplugin

HEALTHY_STEPS = 20
"""Past the dense reads at the start, so that the failing step is a tripwire's."""


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = x + checkpoint(block, x, use_reentrant=False)
        return x


def large_logits(dtype):
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 50_000)).to(dtype), torch.randn(512, 8, dtype=dtype)


def checkpointed_blocks():
    blocks = (nn.Sequential(nn.Linear(8, 2048), nn.ReLU(), nn.Linear(2048, 8)) for _ in range(4))
    return Checkpointed(*blocks), torch.randn(8192, 8)


WORKLOADS = {
    "512 × 50,000 logits": lambda: large_logits(torch.float32),
    "the same in bfloat16": lambda: large_logits(torch.bfloat16),
    "checkpointed blocks": checkpointed_blocks,
}


def mebibytes(key):
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peaks(workload, is_watched):
    """Of the healthy steps and of the failing one, above what the process held before."""
    logging.getLogger("tb_nanplugin").setLevel(logging.ERROR)
    model, x = WORKLOADS[workload]()
    optimizer, labels = torch.optim.SGD(model.parameters(), 1e-3), torch.zeros(len(x), dtype=torch.long)
    found = []
    with tempfile.TemporaryDirectory() as logdir, contextlib.ExitStack() as stack:
        if is_watched:
            stack.enter_context(tb_nanplugin.watch(logdir, model, optimizer))
        before = mebibytes("VmRSS")
        for batches in ([x] * HEALTHY_STEPS, [x.index_fill(0, labels[:1], torch.nan)]):
            Path("/proc/self/clear_refs").write_text("5")
            for batch in batches:
                optimizer.zero_grad()
                F.cross_entropy(model(batch), labels).backward()
                optimizer.step()
            found.append(mebibytes("VmHWM") - before)
    return found


if __name__ == "__main__":
    print_row("workload", "unwatched, MiB", "healthy steps", "the failing step")
    print_row(*["---"] * 4)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in WORKLOADS:
            plain, watched = (pool.apply(peaks, (name, is_watched)) for is_watched in (False, True))
            print_row(name, f"{plain[0]:.0f}", *(mine / theirs for mine, theirs in zip(watched, plain, strict=True)))
