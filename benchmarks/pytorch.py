"""What watching costs in PyTorch, beside `detect_anomaly`: python benchmarks/pytorch.py [MODEL...]

Each contender trains in a process of its own, since `watch` hooks into every module of its process. They take turns.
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

from paired import print_row, ratio, restart_with_steady_malloc, take_turns

restart_with_steady_malloc()

import torch  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

import tb_nanplugin  # noqa: E402


def mlp():
    layers = [layer for _ in range(3) for layer in (nn.Linear(1024, 1024), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(1024, 10)), torch.randn(256, 1024), torch.randint(10, (256,))


def cnn():
    layers = []
    for before, after in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, 10))
    return model, torch.randn(32, 3, 32, 32), torch.randint(10, (32,))


def transformer():
    blocks = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(3)]
    model = nn.Sequential(nn.Embedding(1000, 256), *blocks, nn.Linear(256, 1000), nn.Flatten(0, 1))
    return model, torch.randint(1000, (16, 64)), torch.randint(1000, (16 * 64,))


def tiny():
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 10))
    return model, torch.randn(32, 8), torch.randint(10, (32,))


MODELS = {"mlp": mlp, "cnn": cnn, "transformer": transformer, "tiny": tiny}
STEPS_PER_TURN = {"mlp": 2, "cnn": 3, "transformer": 1, "tiny": 50}
CONTENDERS = ("plain", "twin", "watch", "watch, skip", "detect_anomaly")


def serve(name, contender, options, pipe):
    torch.set_num_threads(options.threads)
    if hasattr(os, "sched_setaffinity"):  # Or else each process keeps to a core of its own, and cores differ.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    warnings.simplefilter("ignore")
    logging.getLogger("tb_nanplugin").setLevel(logging.ERROR)
    torch.manual_seed(0)
    model, x, y = MODELS[name]()
    # So slow a rate that no gradient sinks into the denormals, which would change the time of a step.
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
    with contextlib.ExitStack() as stack:
        if contender.startswith("watch"):
            logdir = stack.enter_context(tempfile.TemporaryDirectory())
            on_nan = contender.partition(", ")[2] or "continue"
            stack.enter_context(tb_nanplugin.watch(logdir, model, optimizer, on_nan=on_nan))
        elif contender == "detect_anomaly":
            stack.enter_context(torch.autograd.detect_anomaly())
        while pipe.recv():
            for _ in range(STEPS_PER_TURN[name]):
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x), y)
                (loss * torch.nan if options.dead else loss).backward()
                optimizer.step()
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
    seconds = take_turns(turns, options.rounds, warm_up=20 if options.dead else 3)
    for pipe, worker in zip(pipes.values(), workers, strict=True):
        pipe.send(False)
        worker.join()
    plain = seconds.pop("plain")
    return 1000 * statistics.median(plain) / STEPS_PER_TURN[name], [ratio(times, plain) for times in seconds.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["mlp", "cnn", "transformer"], help=", ".join(MODELS))
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--dead", action="store_true", help="time a run that has gone NaN and continues")
    parser.add_argument("--alone", action="store_true", help="leave out skip and detect_anomaly")
    options = parser.parse_args()
    contenders = CONTENDERS[:3] if options.dead or options.alone else CONTENDERS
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
