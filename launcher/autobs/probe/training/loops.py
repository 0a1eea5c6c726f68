"""Reads the loops that the script is running: the step limits in their source, and the moment they end."""

import ast
import contextlib
import functools
import linecache
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from autobs.probe.server import libraries

# An expression of these parts only looks values up, so evaluating it again changes nothing.
_PLAIN = ast.Name | ast.Attribute | ast.Subscript | ast.Constant | ast.BinOp | ast.operator | ast.Load


@contextlib.contextmanager
def if_training_ends(callback: Callable[[], None]) -> Iterator[None]:
    """Like `when_training_ends`, but only for the steps that the script takes inside the block."""
    was_watched = sys.gettrace() is not None
    if not was_watched:
        when_training_ends(callback)
    yield
    if not was_watched:
        sys.settrace(None)
        for frame, _ in running():
            frame.f_trace = None


def when_training_ends(callback: Callable[[], None]) -> None:
    """Call `callback` when the script leaves the outermost loop that it is in, before it exports or uploads a model."""
    if not (loops := list(running())):
        return
    frame, loop = loops[-1]
    is_raising = False

    def trace(frame: FrameType, event: str, details: Any) -> Any:
        nonlocal is_raising
        if event == "exception":
            is_raising = not issubclass(details[0], StopIteration)
        elif event == "line" and _holds(loop, frame.f_lineno):
            is_raising = False
        elif not is_raising:
            callback()
        return trace

    sys.settrace(lambda *_: None)  # A frame's own trace function runs only while there is a global one.
    frame.f_trace, frame.f_trace_lines = trace, True


def limits(counts: set[int]) -> set[tuple[int, int]]:
    """The numbers at which the user's loops stop a counter that now stands at one of `counts`, each with that count."""
    found = set()
    for frame, loop in running():
        if not libraries.is_library(frame.f_code.co_filename):
            for counter, limit in _bounds(loop, frame):
                near = [
                    count for count in counts if counter is None or (type(counter) is int and abs(counter - count) <= 1)
                ]
                if near and type(limit) in (int, float) and max(near) + 1 < limit < 1e15:
                    found.add((int(limit), max(near)))
    return found


def outermost_range() -> tuple[int, int, int] | None:
    """The line, the counter and the end of the outermost running loop, if it is `for counter in range(...)`."""
    frame, loop = [(None, None), *running()][-1]
    if not (frame and isinstance(loop, ast.For)):
        return None
    call = (
        loop.iter.args[0]
        if isinstance(loop.iter, ast.Call) and _calls(loop.iter, "tqdm") and loop.iter.args
        else loop.iter
    )
    if not (isinstance(call, ast.Call) and (_calls(call, "range") or _calls(call, "trange")) and call.args):
        return None
    counter, end = value(frame, loop.target), value(frame, call.args[:2][-1])
    return (loop.lineno, counter, end) if type(counter) is type(end) is int else None


def _bounds(node: ast.AST, frame: FrameType) -> Iterator[tuple[Any, Any]]:
    """Each counter and its limit in `node`. The counter is None where the limit counts the batches of a loader."""
    if isinstance(node, ast.If) and value(frame, node.test) is False:
        return
    if isinstance(node, ast.For):
        is_zipped = any(_calls(each, "zip") for each in ast.walk(node.iter))
        for call in (each for each in ast.walk(node.iter) if isinstance(each, ast.Call) and each.args):
            limit = value(frame, call.args[:2][-1])
            if _calls(call, "islice") or (_calls(call, "range") and is_zipped):
                yield None, limit
            elif _calls(call, "range") or _calls(call, "trange"):
                yield value(frame, node.target) or 0, limit
    elif isinstance(node, ast.While | ast.If) and _may_end_a_loop(node) and not is_switched_off(frame, node.test):
        for test in (each for each in ast.walk(node.test) if isinstance(each, ast.Compare)):
            left, right = value(frame, test.left) or 0, value(frame, test.comparators[0]) or 0
            yield from ((left, right), (right, left))
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield from _bounds(child, frame)


def _may_end_a_loop(node: ast.While | ast.If) -> bool:
    return isinstance(node, ast.While) or any(map(_leaves, node.body))


def _leaves(statement: ast.stmt) -> bool:
    is_exit = isinstance(statement, ast.Expr) and _calls(statement.value, "exit")
    return is_exit or isinstance(statement, ast.Break | ast.Return | ast.Raise)


def _calls(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and name in (getattr(node.func, "id", None), getattr(node.func, "attr", None))


def is_switched_off(frame: FrameType, test: ast.expr) -> bool:
    """Whether the condition needs a setting that is False."""
    parts = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
    return any(value(frame, part) is False for part in parts)


def value(frame: FrameType, node: ast.expr) -> Any:
    """None if it is not plain, or has no value yet."""
    expression = ast.parse(ast.unparse(node), mode="eval")  # This turns a loop's target into a name to read.
    if all(isinstance(part, _PLAIN) for part in ast.walk(expression.body)):
        with contextlib.suppress(Exception):
            found = eval(compile(expression, "<loop>", "eval"), frame.f_globals, frame.f_locals)
            return found if isinstance(found, int | float) else None
    return None


def calling_frames() -> Iterator[FrameType]:
    """Those of the script and its libraries, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not frame.f_code.co_filename.endswith("probe/rank/run_script.py"):
        if not frame.f_code.co_filename.startswith(libraries.OUR_FOLDER):
            yield frame
        frame = frame.f_back


def running() -> Iterator[tuple[FrameType, ast.For | ast.While]]:
    """Each calling frame that is inside a loop, with the outermost such loop."""
    for frame in calling_frames():
        inside = [loop for loop in _loops_in(frame.f_code.co_filename) if loop.lineno >= frame.f_code.co_firstlineno]
        if around := [loop for loop in inside if _holds(loop, frame.f_lineno)]:
            yield frame, min(around, key=lambda loop: loop.lineno)


def _holds(loop: ast.For | ast.While, line: int) -> bool:
    return loop.lineno <= line <= (loop.end_lineno or 0)


@functools.cache
def _loops_in(path: str) -> list[ast.For | ast.While]:
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While)]
