"""What a generated program consists of, and how a seed chooses one."""

from __future__ import annotations

import random
from dataclasses import dataclass, replace

FRAMEWORKS = ("torch", "tensorflow", "jax")
STEPS = 8
HALFWAY = STEPS // 2
ROWS = 6
HALF = ROWS // 2

MODELS = ("mlp", "batch_norm", "attention", "ema", "recurrent", "masked_labels", "nan_buffer")
STATEFUL_MODELS = ("batch_norm", "ema", "recurrent")

_SHARED_LOOPS = "plain accumulation two_optimizers two_reversed by_hand skipping scaled validation restart"
LOOPS = {
    "torch": f"{_SHARED_LOOPS} skipping alternating rebuilt sam lookahead closure lbfgs clipped rollout".split(),
    "tensorflow": f"{_SHARED_LOOPS} replicas".split(),
    "jax": f"{_SHARED_LOOPS} donated replicas replicas".split(),
    "keras": ["plain", "epochs", "shuffled", "accumulation", "clipped", "scaled", "validation", "restart"],
}
# Tracing and compiling take most of a campaign's time, so the cheap modes come more often.
_KERAS_SHARE = {"torch": 0.15, "tensorflow": 0.4, "jax": 0.25}
_MODES = {"torch": ["eager"], "tensorflow": ["eager"] * 18 + ["graph"] * 5 + ["xla"], "jax": ["xla"]}


@dataclass(frozen=True)
class Fault:
    """A fault is planted at one site, in some rows of one or two batches."""

    site: str
    kind: str
    steps: tuple[int, ...]
    rows: tuple[int, ...]
    split: str = "train"

    def __str__(self) -> str:
        rows = f" rows {list(self.rows)}" * (self.site != "update")
        return f"{self.kind} in {self.site} at {self.split} {list(self.steps)}{rows}"


@dataclass(frozen=True)
class Injection:
    """An injection makes one part of the watcher raise: at a step, or else whenever it is used."""

    part: str
    step: int | None = None

    def __str__(self) -> str:
        return f"the watcher's {self.part} fails" + f" at {self.step}" * (self.step is not None)


@dataclass(frozen=True)
class Program:
    """A program is a small training script, given as the choices that it is made of."""

    framework: str
    seed: int
    keras: bool = False
    mode: str = "eager"
    model: str = "mlp"
    loop: str = "plain"
    optimizer: str = "adam"
    on_nan: str = "continue"
    replay: bool = True
    every: int = 1
    faults: tuple[Fault, ...] = ()
    injection: Injection | None = None
    steps: int = STEPS
    restart_steps: int = 0

    def __str__(self) -> str:
        driver = f"{self.driver} ({self.mode})"
        loop = self.loop + f" for {self.restart_steps}" * bool(self.restart_steps)
        options = (
            f"on_nan={self.on_nan}" + ", replay=False" * (not self.replay) + f", every={self.every}" * (self.every > 1)
        )
        faults = "; ".join(map(str, filter(None, [*(self.faults or ["no fault"]), self.injection])))
        return f"{driver} #{self.seed}: {self.model}, {self.optimizer}, {loop}, {options}; {faults}"

    @property
    def driver(self) -> str:
        return f"keras on {self.framework}" if self.keras else self.framework

    @property
    def has_micro_batches(self) -> bool:
        """In Keras's own accumulation each batch is a step."""
        return self.loop == "accumulation" and not self.keras

    @property
    def update_fault(self) -> Fault | None:
        return next((fault for fault in self.faults if fault.site == "update"), None)

    @property
    def has_idle_optimizer(self) -> bool:
        """Whether a loop that updates by hand shows the watcher an optimizer all the same. `skip` demands one."""
        return self.loop == "by_hand" and (self.on_nan == "skip" or self.seed % 2 == 1)

    def attempts(self) -> list[Program]:
        """A restart begins anew, with the fault mended."""
        return [self, replace(self, faults=(), steps=self.restart_steps)] if self.restart_steps else [self]

    def validates_after(self, steps: int) -> bool:
        return self.loop == "validation" and steps in ((STEPS,) if self.keras else (HALFWAY, STEPS))


def draw(framework: str, seed: int) -> Program:
    rng = random.Random(f"{framework} {seed}")
    keras = rng.random() < _KERAS_SHARE[framework]
    loop = rng.choice(LOOPS["keras" if keras else framework] + ["replicas"] * (keras and framework == "tensorflow"))
    # A rollout would write the state, and each replica would keep statistics of its own.
    models = [model for model in MODELS if loop not in ("rollout", "replicas") or model not in STATEFUL_MODELS]
    program = Program(
        framework,
        seed,
        keras,
        mode="graph" if (framework, loop) == ("tensorflow", "replicas") else rng.choice(_MODES[framework]),
        model=rng.choice(models),
        loop=loop,
        optimizer={"by_hand": "sgd", "lbfgs": "lbfgs"}.get(loop) or rng.choice(["adam", "momentum", "sgd"]),
        on_nan=rng.choice(["continue", "continue", "continue", "skip", "skip", "stop", "raise"]),
        replay=rng.random() > 0.08,
        restart_steps=rng.choice([1, STEPS]) if loop == "restart" else 0,
    )
    program = replace(program, faults=_draw_faults(rng, program))
    program = replace(program, injection=_draw_injection(rng, program))
    return replace(program, every=rng.choice([1, 3, 1000, 1000]) if program.driver == "torch" else 1)


def _draw_faults(rng: random.Random, program: Program) -> tuple[Fault, ...]:
    if rng.random() < 0.12:
        return ()
    last = HALFWAY - 1 if program.loop == "epochs" else STEPS - 2
    first = _draw_fault(rng, program, range(1 if program.restart_steps else 0, last + 1), may_be_minor=True)
    # A step between them tells a broken metric, or a validation batch, from the harm that follows.
    later = range(first.steps[-1] + 1 + (first.site == "metric" or first.split == "validation"), last + 1)
    if not later or not _passes(first, program) or program.loop == "shuffled" or rng.random() < 0.3:
        return (first,)
    return first, _draw_fault(rng, program, later, may_be_minor=False)


def _draw_fault(rng: random.Random, program: Program, steps: range, may_be_minor: bool) -> Fault:
    sites = ["input", "input", "target", "forward", "forward", "loss"]
    in_validation = may_be_minor and program.loop == "validation" and rng.random() < 0.6
    if not in_validation:
        sites += ["backward", "backward"]
        sites += ["update"] * (program.loop != "lbfgs" and not (program.keras and program.loop == "accumulation"))
        sites += ["state"] * 4 * (program.model in ("ema", "recurrent"))
        sites += ["metric"] * (may_be_minor and (program.keras or program.framework == "jax"))
    site = rng.choice(sites)
    kind = rng.choice(_kinds(site, program))
    half = rng.choice([0, HALF])
    rows = tuple(
        sorted(rng.sample(range(half, half + HALF), 1 if program.loop == "shuffled" else rng.choice([1, 1, 2])))
    )
    if in_validation:
        step = rng.choice([number for number in range(STEPS + 1) if program.validates_after(number)])
        return Fault(site, kind, (step,), rows, "validation")
    step = rng.choice(steps)
    twice = step + 1 in steps and site != "update" and program.loop != "shuffled" and rng.random() < 0.2
    return Fault(site, kind, (step, step + 1) if twice else (step,), rows)


def _kinds(site: str, program: Program) -> list[str]:
    if site in ("backward", "update"):
        return ["+inf"]
    if site == "target" and program.model == "masked_labels":
        return ["+inf", "-inf"]
    if site in ("input", "forward") and program.loop == "rollout":
        return ["nan"]
    return ["nan", "nan", "+inf", "-inf"]


def _passes(fault: Fault, program: Program) -> bool:
    """Whether the model is likely to survive it. Only the twin can tell for certain."""
    if fault.site == "metric" or (fault.split == "validation" and program.on_nan in ("continue", "skip")):
        return True
    if program.on_nan == "skip":
        return fault.site != "update"
    spoils_state = fault.site == "state" or (fault.site == "input" and program.model in STATEFUL_MODELS)
    return program.loop in ("skipping", "scaled") and fault.site != "update" and not spoils_state


def _draw_injection(rng: random.Random, program: Program) -> Injection | None:
    if rng.random() > 0.2 or program.restart_steps:
        return None
    part = rng.choice(["counting", "replay", "reading", "reading", "writing"])
    if part in ("counting", "replay"):
        return Injection(part)
    planted = [fault.steps[0] for fault in program.faults if fault.split == "train"]
    return Injection(part, rng.choice(planted) if planted and rng.random() < 0.7 else rng.randrange(STEPS))
