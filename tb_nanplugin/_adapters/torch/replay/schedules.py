"""Finds the line that made a learning rate NaN or Inf. A schedule is plain Python, so no tracer of ops sees it."""

from __future__ import annotations

import ast
import contextlib
import copy
import dis
import gc
import inspect
import linecache
import sys
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from tb_nanplugin._adapters.torch.optimizers import Optimizer, groups_of, is_bad_rate
from tb_nanplugin._adapters.torch.replay.ambient import RandomState
from tb_nanplugin._adapters.torch.replay.tape import in_torch
from tb_nanplugin._watch.replay.source import Frame, is_ours, stack_between

_WRITES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR")


def schedule_frames(optimizer: Optimizer) -> list[Frame]:
    """From the inside out. Empty if neither a scheduler nor a single line that sets `lr` is found."""
    for scheduler in _schedulers_of(optimizer):
        if is_bad_rate(scheduler.get_last_lr()) and (frames := _first_bad_line(copy.copy(scheduler).get_lr)):
            return frames
    setters = {(code, line): frame for code, frame in _nearby_code(optimizer) for line in _lines_setting_rate(code)}
    if len(setters) != 1:
        return []
    (((code, line), frame),) = setters.items()
    return (frame and _in_called_schedule(frame, line)) or [Frame(code.co_filename, line, code.co_name)]


def _schedulers_of(optimizer: Optimizer) -> list[LRScheduler]:
    """Nothing leads from an optimizer to them. They may hold a wrapper, which shares the groups."""
    schedulers = [thing for thing in gc.get_objects() if issubclass(type(thing), LRScheduler)]
    return [each for each in schedulers if groups_of(vars(each).get("optimizer")) is groups_of(optimizer)]


def _first_bad_line(schedule: Callable[[], Any]) -> list[Frame]:
    """In the first function that returns a bad rate: the line that first binds one, or else that returns it."""
    found: list[Frame] = []
    base = sys._getframe()

    def enter(frame: FrameType, event: str, argument: Any) -> Any:
        given = {name for name, value in frame.f_locals.items() if is_bad_rate(value)}
        line, has_bound = frame.f_lineno, False

        def go_on(frame: FrameType, event: str, returned: Any) -> Any:
            nonlocal line, has_bound
            has_bound = has_bound or any(is_bad_rate(v) for name, v in frame.f_locals.items() if name not in given)
            line = line if has_bound else frame.f_lineno
            if event == "return" and not found and is_bad_rate(returned):
                found.append(Frame(frame.f_code.co_filename, line, frame.f_code.co_name))
                found.extend(stack_between(frame.f_back, base))
            return go_on

        return go_on

    before, random_state = sys.gettrace(), RandomState(())
    with warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        sys.settrace(enter)
        try:
            schedule()
        finally:
            sys.settrace(before)
            random_state.restore()
    return found


def _nearby_code(optimizer: Optimizer) -> Iterator[tuple[CodeType, FrameType | None]]:
    """The running functions, those that they name, and the methods of the objects that hold the optimizer."""
    frame: FrameType | None = sys._getframe()
    running = []
    while frame is not None:
        if not (is_ours(frame.f_code.co_filename) or in_torch(frame.f_code)):
            running.append(frame)
            for value in [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]:
                holds_it = any(held is optimizer for held in _attributes(value).values())
                for function in vars(type(value)).values() if holds_it else [value]:
                    if inspect.isfunction(function) and not in_torch(function.__code__):
                        yield function.__code__, None
        frame = frame.f_back
    yield from ((frame.f_code, frame) for frame in running)


def _attributes(value: Any) -> dict[str, Any]:
    """Without running a `__getattr__`. A module's would lead to all of a library."""
    with contextlib.suppress(AttributeError, TypeError):
        return {} if inspect.ismodule(value) else dict(object.__getattribute__(value, "__dict__"))
    return {}


def _lines_setting_rate(code: CodeType) -> list[int]:
    lines = {start: line for start, line in dis.findlinestarts(code) if line}
    found, line, previous = [], code.co_firstlineno, None
    for instruction in dis.get_instructions(code) if "lr" in code.co_consts else ():
        line = lines.get(instruction.offset, line)
        if instruction.opname == "STORE_SUBSCR" and previous == ("LOAD_CONST", "lr"):
            found.append(line)
        previous = (instruction.opname, instruction.argval)
    return found


def _in_called_schedule(frame: FrameType, line: int) -> list[Frame]:
    """For `group["lr"] = rate_at(step)`, also through a variable. Only a function that stores nothing is run again."""
    with contextlib.suppress(Exception):
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
        assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
        assignments = [node for node in assignments if frame.f_code.co_firstlineno <= node.lineno <= line]
        *earlier, last = sorted(assignments, key=lambda node: node.lineno)
        if isinstance(last.value, ast.Name):
            last = [node for node in earlier if ast.unparse(node.targets[0]) == last.value.id][-1]
        here = Frame(frame.f_code.co_filename, last.lineno, frame.f_code.co_name)
        names = frame.f_globals | dict(frame.f_locals)
        calls = [node.func for node in ast.walk(last.value) if isinstance(node, ast.Call)]
        if calls and all(isinstance(called, ast.Name) and _stores_nothing(names.get(called.id)) for called in calls):
            expression = compile(ast.Expression(last.value), here.file, "eval")
            return [*_first_bad_line(lambda: eval(expression, names))[:-1], here]
        return [here]
    return []


def _stores_nothing(function: Any) -> bool:
    return inspect.isfunction(function) and all(each.opname not in _WRITES for each in dis.get_instructions(function))
