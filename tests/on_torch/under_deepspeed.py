"""The Trainer under ZeRO-2 on two ranks, started by `torchrun -m tb_nanplugin run`. Rank 1 makes the value.

The first scenario is left to `run`, and the others bring their own callback.
"""

import json
import os
import sys
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import transformers
from accelerate.state import AcceleratorState
from torch import nn

import tb_nanplugin
import tb_nanplugin.huggingface
from tests.on_torch.helpers import leftovers

RANK = int(os.environ["RANK"])
BAD_STEP, MICRO_BATCHES, STEPS = 2, 2, 4
DTYPES = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True, "check_grad_overflow": False}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 4}},
}


class Model(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.hidden, self.head, self.fault = nn.Linear(4, 8), nn.Linear(8, 1), fault

    def forward(self, x, step, labels):
        h = self.hidden(x.to(self.hidden.weight.dtype))
        one = 1 - ((step == BAD_STEP) & (RANK == 1))[:, None].to(h.dtype)
        h = h + {"none": lambda: 0, "forward": one.log, "backward": lambda: (h * 0 + one).sqrt()}[self.fault]()
        return {"loss": (self.head(h).float() - labels).square().mean()}


class InOrder(transformers.Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, batch_size=2)


def train(directory, scenario):
    dtype, fault, on_nan = scenario.split("-")
    torch.manual_seed(0)
    steps = torch.arange(STEPS).repeat_interleave(2 * MICRO_BATCHES)
    data = [{"x": torch.randn(4), "step": step, "labels": torch.randn(1)} for step in steps]
    config = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    config |= {"zero_optimization": {"stage": 2, "reduce_bucket_size": 100, "allgather_bucket_size": 100}}
    AcceleratorState._reset_state()
    arguments = transformers.TrainingArguments(
        str(directory / "out"),
        deepspeed=config,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=MICRO_BATCHES,
        max_steps=STEPS,
        optim="adamw_torch",
        save_strategy="no",
        report_to=[],
    )
    # The Trainer refuses the narrow types where there is no GPU, but DeepSpeed has them on the CPU.
    arguments.hf_deepspeed_config.config |= DTYPES[dtype]
    own = [] if on_nan == "run" else [tb_nanplugin.huggingface.NanCallback(directory / scenario, on_nan=on_nan)]
    trainer = InOrder(Model(fault), arguments, train_dataset=data, callbacks=own)
    try:
        trainer.train()
        ending = "returned"
    except tb_nanplugin.NonFiniteError:
        ending = "raised"
    zero = trainer.model_wrapped.optimizer
    slots = [slot for state in zero.optimizer.state.values() for slot in state.values()]
    variables = [*trainer.model.parameters(), *zero.single_partition_of_fp32_groups, *slots]
    return {
        "ending": ending,
        "updates": int(max(state["step"] for state in zero.optimizer.state.values())),
        "is_finite": all(variable.isfinite().all() for variable in variables),
        "is_hooked": "step" in vars(zero) or "_global_forward_hooks" in leftovers(),
    }


if __name__ == "__main__":
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled first.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # It asks for instructions that not every CPU has.
    directory = Path(sys.argv[1])
    (directory / f"{RANK}.json").write_text(json.dumps({name: train(directory, name) for name in sys.argv[2:]}))
    torch.distributed.destroy_process_group()
