"""Control flow spelt as calls and `with` blocks, which also works in functions that are not traced."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from ... import ir
from ...errors import ProgramError
from .._values.scalars import Scalar, Value, describe, select
from .._values.scalars import condition as as_condition
from .._values.trace import Frame, MismatchError, here, in_kernel, mistake


@dataclass
class _Branch:
    around: Frame
    arms: list[Frame] = field(default_factory=list)


_innermost: ContextVar[_Branch | None] = ContextVar("branch", default=None)


@contextmanager
def If(condition: Scalar) -> Iterator[None]:
    """`with T.If(c):` is a run-time branch. Its body is `with T.Then():`, an optional `with T.Else():`, and no more."""
    trace, location = in_kernel("T.If"), here()
    test, branch = as_condition(condition), _Branch(trace.frame)
    expr, before, token = test.use(), len(trace.frame.statements), _innermost.set(branch)
    try:
        yield
    finally:
        _innermost.reset(token)
    if stray := branch.around.statements[before:]:
        raise ProgramError("a statement in `with T.If(...)` belongs under T.Then or T.Else", stray[0].location)
    if not branch.arms:
        raise ProgramError("`with T.If(...)` needs a `with T.Then():` inside it", location)
    then, otherwise, *_ = *(arm.body() for arm in branch.arms), ()
    if test.constant is None:
        trace.add(ir.If(expr, then, otherwise, location=location))
    else:
        for stmt in then if test.constant else otherwise:
            trace.add(stmt)


@contextmanager
def _arm(name: str, position: int, place: str) -> Iterator[None]:
    trace, branch = in_kernel(name), _innermost.get()
    if branch is None or branch.around is not trace.frame or len(branch.arms) != position:
        raise mistake(f"{name} must come once, directly inside `with T.If(...)`, {place}")
    frame = trace.open("branch")
    for earlier in branch.arms:
        earlier.alternative = frame
    branch.arms.append(frame)
    yield
    trace.close(frame)


def Then() -> AbstractContextManager[None]:
    """`with T.Then():` holds the statements that run when the condition of the enclosing `T.If` is true."""
    return _arm("T.Then", 0, "before any T.Else")


def Else() -> AbstractContextManager[None]:
    """`with T.Else():` holds the statements that run when the condition of the enclosing `T.If` is false."""
    return _arm("T.Else", 1, "after its T.Then")


def Select(condition: Scalar, true_value: Scalar, false_value: Scalar, span: None = None) -> Value:
    """Return `true_value` if `condition` holds, else `false_value`. Both are evaluated, unlike in `T.if_then_else`.

    Two typed values must have the same dtype if either is a float: use `T.cast`.
    """
    if isinstance(true_value, Value) and isinstance(false_value, Value) and true_value.kind != false_value.kind:
        if true_value.kind.is_float or false_value.kind.is_float:
            sides = f"{describe(true_value)} and {describe(false_value)}"
            raise mistake(f"T.Select takes two values of one dtype, not {sides}; use T.cast", MismatchError)
    return select(as_condition(condition), true_value, false_value)


def thread_return(span: None = None) -> None:
    """Exit the kernel, in the threads that reach this call. Unlike `return`, it exits from inside a macro too."""
    trace = in_kernel("T.thread_return")
    if trace.parallel is not None:
        raise mistake(f"T.thread_return cannot leave {trace.parallel}; put the rest of the body under an `if`")
    trace.add(ir.Jump("return", location=here()))


def _jump(name: str, kind: Literal["break", "continue"]) -> None:
    trace = in_kernel(name)
    loop = next((frame for frame in trace.frame.outward() if frame.kind in ("loop", "parallel")), None)
    if loop is None:
        raise mistake(f"{name} must be inside a run-time loop")
    if loop.kind == "parallel":
        raise mistake(f"{name} cannot leave {loop}; put the rest of the body under an `if`")
    trace.add(ir.Jump(kind, location=here()))


def loop_break(span: None = None) -> None:
    """Leave the innermost run-time loop, as `break` does."""
    _jump("T.loop_break", "break")


def continue_loop(span: None = None) -> None:
    """Skip to the next iteration of the innermost run-time loop, as `continue` does."""
    _jump("T.continue_loop", "continue")
