"""What watching costs in PyTorch, beside `detect_anomaly`: python benchmarks/pytorch.py [MODEL...]

Each contender trains in a process of its own, since `watch` hooks into every module of its process. They take turns.
`ppo` needs stable-baselines3, and its step is one rollout of CartPole with the training on it. A step of `greedy`
and of `sampled` is one `generate` of 16 tokens with distilgpt2 in float16, which is downloaded.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import logging
import multiprocessing
import os
import statistics
import tempfile
import warnings

from paired import print_row, restart_with_steady_malloc, take_turns

restart_with_steady_malloc()

import pytorch_models  # noqa: E402
import torch  # noqa: E402
from torch.nn import functional as F  # noqa: E402

import tb_nanplugin  # noqa: E402

STEPS_PER_TURN = {
    "mlp": 2,
    "cnn": 3,
    "transformer": 1,
    "tiny": 50,
    "launch_bound": 8,
    "ppo": 1,
    "greedy": 1,
    "sampled": 1,
    "resnet50": 3,
    "gpt2": 3,
    "llama": 2,
}
CONTENDERS = ("plain", "twin", "watch", "watch, skip", "watch, every=1", "detect_anomaly")
OPTIONS = {"watch": {}, "watch, skip": {"on_nan": "skip"}, "watch, every=1": {"every": 1}}
PRETRAINED = "distilbert/distilgpt2"
WARM_UP_STEPS = 32
"""Past the dense reads at the start, which a real run pays once."""


def supervised(name, options):
    with torch.device(options.device):
        model, x, y = getattr(pytorch_models, name)()
    on_gpu = options.device != "cpu"
    # So slow a rate that no gradient sinks into the denormals, which would change the time of a step.
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6, fused=on_gpu or None)

    def step():
        optimizer.zero_grad()
        with torch.autocast(options.device, torch.bfloat16) if on_gpu else contextlib.nullcontext():
            loss = F.cross_entropy(model(x), y)
        (loss * torch.nan if options.dead else loss).backward()
        optimizer.step()

    return model, optimizer, step


def reinforcement(name, options):
    from stable_baselines3 import PPO

    agent = PPO("MlpPolicy", "CartPole-v1", n_steps=512, seed=0, device=options.device)
    return agent.policy, agent.policy.optimizer, lambda: agent.learn(512, reset_num_timesteps=False)


def generation(name, options):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float16).to(options.device)
    prompt = transformers.AutoTokenizer.from_pretrained(PRETRAINED)("The cat sat", return_tensors="pt").to(model.device)
    settings = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": name == "sampled", "pad_token_id": 0}
    return model, None, lambda: model.generate(**prompt, **settings)


LONG_STEPS = {"ppo": reinforcement, "greedy": generation, "sampled": generation}


def serve(name, contender, options, pipe):
    torch.set_num_threads(options.threads)
    if hasattr(os, "sched_setaffinity"):  # Or else each process keeps to a core of its own, and cores differ.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    warnings.simplefilter("ignore")
    logging.getLogger("tb_nanplugin").setLevel(logging.ERROR)
    torch.manual_seed(0)
    model, optimizer, step = LONG_STEPS.get(name, supervised)(name, options)
    with contextlib.ExitStack() as stack:
        if contender.startswith("watch"):
            logdir = stack.enter_context(tempfile.TemporaryDirectory())
            stack.enter_context(tb_nanplugin.watch(logdir, model, optimizer, **OPTIONS[contender]))
        elif contender == "detect_anomaly":
            stack.enter_context(torch.autograd.detect_anomaly())
        while pipe.recv():
            for _ in range(STEPS_PER_TURN[name]):
                step()
            torch.get_device_module(options.device).synchronize()
            pipe.send(None)


def take_turn(pipe):
    pipe.send(True)
    pipe.recv()


def compare(name, contenders, options):
    """Milliseconds of a plain step, and each other contender's ratio to it."""
    context = multiprocessing.get_context("fork")
    pipes, workers = {}, []
    for contender in contenders:
        pipes[contender], theirs = context.Pipe()
        workers.append(context.Process(target=serve, args=(name, contender, options, theirs), daemon=True))
        workers[-1].start()
        theirs.close()
    turns = {contender: functools.partial(take_turn, pipe) for contender, pipe in pipes.items()}
    seconds = take_turns(
        turns, options.rounds, warm_up=1 if name in LONG_STEPS else max(3, WARM_UP_STEPS // STEPS_PER_TURN[name])
    )
    for pipe, worker in zip(pipes.values(), workers, strict=True):
        pipe.send(False)
        worker.join()
    plain = seconds.pop("plain")
    # Of the sums, since a median would leave out the steps that are read in full.
    return 1000 * statistics.mean(plain) / STEPS_PER_TURN[name], [sum(times) / sum(plain) for times in seconds.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["mlp", "cnn", "transformer"], help=", ".join(STEPS_PER_TURN))
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", default="cpu", help="cuda also turns on bfloat16 autocast and the fused Adam")
    parser.add_argument("--dead", action="store_true", help="time a run that has gone NaN and continues")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS[1:], default=CONTENDERS[1:])
    options = parser.parse_args()
    if "watch, skip" in options.only and {"greedy", "sampled"} & set(options.models):
        parser.error('on_nan="skip" needs an optimizer, so give `--only twin watch` for greedy and sampled')
    contenders = CONTENDERS[:3] if options.dead else ("plain", *options.only)
    print_row("model", "ms a step", *contenders[1:])
    print_row(*["---"] * (len(contenders) + 1))
    rows = []
    for name in options.models:
        milliseconds, ratios = compare(name, contenders, options)
        rows.append(ratios)
        print_row(name, milliseconds, *(f"{value:.3f}" for value in ratios))
    print_row("geometric mean", "", *(f"{statistics.geometric_mean(column):.3f}" for column in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
