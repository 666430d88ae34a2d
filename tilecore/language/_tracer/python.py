"""Python's statements and operators, as rewritten functions call them.

On compile-time values each does what Python does. On run-time values it records device code.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import BuiltinMethodType
from typing import Any, Literal

from ... import ir
from ...errors import ProgramError
from .._operations import scalar as _scalar
from .._operations.launch import Kernel
from .._operations.loops import Loop, serial
from .._operations.threads import device_assert
from .._values.build import choose, variable
from .._values.scalars import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    NotScalar,
    Value,
    as_value,
    condition,
    convert,
    is_run_time,
    logical_not,
    twin_kind,
)
from .._values.trace import Frame, active, clock, current, here, in_kernel, mistake
from .names import UNBOUND, adder, assign, assign_outer, bind, bind_item, container, item, read, unpacked
from .parameters import Guess, declare

__all__ = [
    "UNBOUND", "adder", "assign", "assign_outer", "bind", "bind_item", "container", "declare", "item", "read",
    "unpacked",
]  # fmt: skip

_MOST_ARMS, _ARMS_IN_RUN = 40, 8  # the longest elif chain that stays nested; the group size in longer ones

_UPDATES: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.iadd, "Sub": operator.isub, "Mult": operator.imul, "Div": operator.itruediv,
    "FloorDiv": operator.ifloordiv, "Mod": operator.imod, "Pow": operator.ipow, "MatMult": operator.imatmul,
    "BitAnd": operator.iand, "BitOr": operator.ior, "BitXor": operator.ixor,
    "LShift": operator.ilshift, "RShift": operator.irshift,
}  # fmt: skip


class _FailedAssertion(ProgramError, AssertionError):
    pass


def update(op: str, old: Any, operand: Any) -> Any:
    return _UPDATES[op](old, operand)


def control() -> Frame | None:
    return current().control


# Expressions


def with_members(thing: Any) -> Any:
    """Wrap an int in a Value, for `.value`, `.dtype` and `.astype`: TileLang's shapes and `T.ceildiv` have those."""
    return as_value(thing) if type(thing) in (int, Guess) else thing


def _truth(thing: Any) -> Any:
    """A run-time condition, or else a Python bool."""
    if isinstance(thing, NotScalar):
        raise thing.refusal()
    if not is_run_time(thing):
        return bool(thing)
    test = condition(thing)
    return test if test.constant is None else test.constant


def short_circuit(op: str, left: Any, right: Callable[[], Any]) -> Any:
    if not is_run_time(left):
        return right() if bool(left) == (op == "and") else left
    left = as_value(left)
    if left.kind != BOOL:
        left = left.named("left")
    same = (lambda: op == "or") if left.kind == BOOL else (lambda: left)
    result = choose(condition(left), right, same) if op == "and" else choose(condition(left), same, right)
    if result.kind == BOOL and ir.op_of(expr := result.use()) == "select":
        test, if_true, if_false = ir.operands(expr)
        return Value(ir.make(op, test, if_true if op == "and" else if_false), BOOL, [result])
    return result


def negate(operand: Any) -> Any:
    return logical_not(condition(operand)) if is_run_time(operand) else not operand


def conditional(test: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    if is_run_time(test):
        return choose(condition(test), if_true, if_false)
    return if_true() if test else if_false()


def call_lazily(function: Any, test: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """A call to something named `if_then_else`, whose sides have not been evaluated yet."""
    if function is not _scalar.if_then_else:
        return function(test, if_true(), if_false())
    if is_run_time(test):
        return choose(condition(test), if_true, if_false)
    chosen, other = (if_true, if_false) if test else (if_false, if_true)
    value, trace = chosen(), active.get()
    if trace is None:
        return function(True, value, other())
    # The other side counts only for its dtype, and may well index outside a buffer.
    frame = trace.open("branch")
    unused: Any
    try:
        found = other()
        unused = 0.0 if twin_kind(as_value(found).kind, [found]) == FLOAT64 else convert(0, as_value(found).kind)
    except ProgramError:
        unused = value
    trace.frame = frame
    trace.close(frame)
    return function(True, value, unused)


def _has_run_time_part(key: Any) -> bool:
    return any(map(_has_run_time_part, key)) if isinstance(key, tuple) else is_run_time(key)


def _equals(key: Any, other: Any) -> Any:
    if isinstance(key, tuple):
        return isinstance(other, tuple) and len(key) == len(other) and _all(map(_equals, key, other))
    return key == other


def _contains(sought: Any, items: Any) -> Any:
    return _any(_equals(sought, one) for one in items) if _has_run_time_part(sought) else sought in items


def getter(method: Any) -> Any:
    """A method named `get`. A dict's refuses a run-time key that it lacks, since that may equal one of its numbers."""
    if not isinstance(method, BuiltinMethodType) or not isinstance(table := method.__self__, dict):
        return method

    def get(key: Any, *default: Any) -> Any:
        numbers = (each for each in table if isinstance(each, int | float | tuple) and not _has_run_time_part(each))
        if _has_run_time_part(key) and key not in table and list(numbers):
            raise mistake(
                f"`{key}` is known only at run time, so it cannot be looked up in a dict; use `if` or a tensor"
            )
        return method(key, *default)

    return get


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Lt": operator.lt, "LtE": operator.le, "Gt": operator.gt, "GtE": operator.ge, "Eq": operator.eq,
    "NotEq": operator.ne, "Is": operator.is_, "IsNot": operator.is_not,
    "In": _contains, "NotIn": lambda sought, items: negate(_contains(sought, items)),
}  # fmt: skip


def compare(ops: tuple[str, ...], left: Any, right: Any, *later: Callable[[], Any]) -> Any:
    result = _COMPARISONS[ops[0]](left, right)
    return short_circuit("and", result, lambda: compare(ops[1:], right, later[0](), *later[1:])) if later else result


def _quantifier(op: str) -> Callable[[Any], Any]:
    def over(items: Any) -> Any:
        result: Any = op == "and"
        for one in items:
            result = short_circuit(op, result, functools.partial(_truth, one))
            if result is (op == "or"):
                break
        return result

    return over


_all, _any = _quantifier("and"), _quantifier("or")


def _extreme(python: Callable[..., Any], ours: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def over(*arguments: Any, **keywords: Any) -> Any:
        items = list(arguments[0]) if len(arguments) == 1 else arguments
        if keywords or not any(map(is_run_time, items)):
            return python(items, **keywords)
        return functools.reduce(ours, items)

    return over


def _conversion(python: Callable[..., Any], ours: Callable[[Value], Value]) -> Callable[..., Any]:
    def of(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 1 and not keywords and is_run_time(arguments[0]):
            result = ours(as_value(arguments[0]))
            result.is_kept = True
            return result
        return python(*arguments, **keywords)

    return of


_BUILTINS: list[tuple[Any, Any]] = [
    (range, lambda *bounds: serial(*bounds)),
    (max, _extreme(max, _scalar.max)),
    (min, _extreme(min, _scalar.min)),
    (all, _all),
    (any, _any),
    (int, _conversion(int, lambda value: value if value.kind.is_integer else convert(value, INT32))),
    (float, _conversion(float, lambda value: value if value.kind == "float64" else convert(value, FLOAT32))),
    (bool, _conversion(bool, condition)),
    (round, _conversion(round, lambda value: convert(_scalar.round(value), INT32) if value.kind.is_float else value)),
]


def builtin(function: Any) -> Any:
    """If `function` is a builtin such as `max` or `range`, a version that takes run-time values too. Else itself."""
    return next((ours for python, ours in _BUILTINS if python is function), function)


# Statements


@dataclass
class _Arm:
    """An `if` or an `elif` on a run-time condition."""

    test: ir.Expr
    then: Frame
    otherwise: Frame | None = None


class If:
    """An `if` with its `elif`s. `then` is called for each condition, and `otherwise` before each but the first."""

    def __init__(self) -> None:
        self.arms: list[_Arm] = []
        self.is_decided = False  # a condition was true at compile time

    def then(self, test: Any) -> bool:
        test = _truth(test) if is_run_time(test) else bool(test)
        if isinstance(test, bool):
            self.is_decided = test
            return test
        self.trace = in_kernel("an `if` on a run-time value")
        self.arms.append(_Arm(test.use(), self.trace.open("branch")))
        return True

    def otherwise(self) -> bool:
        if self.arms and (arm := self.arms[-1]).otherwise is None:
            self.trace.close(arm.then)
            arm.otherwise = arm.then.alternative = self.trace.open("branch")
        return not self.is_decided

    def before_raise(self) -> None:
        if self.arms:
            raise mistake("this condition is known only at run time, where nothing can be raised; use T.device_assert")

    def end(self) -> None:
        if len(self.arms) > _MOST_ARMS:
            return self._end_long_chain()
        for arm in reversed(self.arms):
            rest = self.trace.close(arm.otherwise or arm.then)
            self.trace.add(ir.If(arm.test, arm.then.body(), rest if arm.otherwise else (), location=arm.then.location))

    def _end_long_chain(self) -> None:
        """Record a long elif chain with little nesting: the tests set an arm number, and a binary search runs it."""
        trace, count, location = self.trace, len(self.arms), self.arms[0].then.location
        while trace.frame is not self.arms[0].then.parent:
            trace.close(trace.frame)
        bodies = [*(arm.then.body() for arm in self.arms), last.body() if (last := self.arms[-1].otherwise) else ()]
        taken = variable("arm", INT32, count)
        buffer, number = taken.array.buffer, taken.load().use()
        for first in range(0, count, _ARMS_IN_RUN):
            run: ir.Body = ()
            for position in reversed(range(first, min(first + _ARMS_IN_RUN, count))):
                arm, before = self.arms[position], self.arms[position - 1].otherwise if position else None
                pick = ir.Store(buffer, (), ir.const(position), location=arm.then.location)
                run = (*(before.body() if before else ()), ir.If(arm.test, (pick,), run, location=arm.then.location))
            trace.add(ir.If(ir.make("eq", number, count), run, location=location))

        def bisected(low: int, high: int) -> ir.Body:
            if high - low == 1:
                return bodies[low]
            middle = (low + high) // 2
            sides = bisected(low, middle), bisected(middle, high)
            return (ir.If(ir.make("lt", number, middle), *sides, location=location),)

        trace.add(*bisected(0, count + 1))


class _Repetition:
    """The base of `For` and `While`: the state that `break` and `continue` need about their loop."""

    def __init__(self) -> None:
        self.trace = current()
        self.around = self.trace.frame
        self.frame: Frame | None = None  # None if Python itself repeats the body

    def is_python(self, kind: str) -> bool:
        if self.frame is None and self.trace.frame is not self.around and self.trace.control is not None:
            raise mistake(
                f"`{kind}` is under {self.trace.frame}, but its loop is expanded while tracing; loop over range(...)"
            )
        return self.frame is None

    def jump(self, kind: Literal["break", "continue"]) -> bool:
        """Whether Python is to skip the rest of the body."""
        if self.is_python(kind):
            return True
        if self.frame is self.trace.parallel:
            raise mistake(f"`{kind}` cannot leave an iteration of T.Parallel; put the rest of the body under an `if`")
        self.trace.add(ir.Jump(kind, location=here()))
        for frame in self.trace.frame.outward():
            frame.left_at = next(clock)
            if frame is self.frame:
                break
        return self.trace.frame is self.frame


class For(_Repetition):
    def __init__(self, iterable: Any, names: tuple[str, ...] | str | None, has_else: bool) -> None:
        super().__init__()
        if isinstance(iterable, range):
            iterable = serial(iterable.start, iterable.stop, iterable.step)
        if has_else and isinstance(iterable, Loop):
            raise mistake("`for ... else` is not supported on a run-time loop; keep a flag in a T.alloc_var")
        self.iterable, self.names = iterable, names

    def __iter__(self) -> Iterator[Any]:
        if not isinstance(self.iterable, Loop):
            yield from self.iterable
            return
        for indices in self.iterable.passes(self.names):
            frame = self.trace.frame
            self.frame = frame if frame.kind in ("loop", "parallel") and frame is not self.around else None
            yield indices


class While(_Repetition):
    def begin(self) -> bool:
        """Opens the loop before its condition is evaluated. The second time, closes it."""
        if self.frame is None:
            self.frame = self.trace.open("loop")
            return True
        self.trace.add(ir.While(self.expr, self.trace.close(self.frame), location=self.frame.location))
        return False

    def test(self, thing: Any) -> bool:
        assert self.frame is not None
        test = _truth(thing)
        if test is True:
            raise mistake("this condition is true at compile time, so the loop would never end; test a T.alloc_var")
        if test is False:
            for stmt in self.trace.close(self.frame):
                self.trace.add(stmt)
            return False
        in_kernel("a `while` loop")
        self.expr = test.use()
        if self.frame.body():  # the condition has statements of its own
            leave = ir.Jump("break", location=here())
            self.trace.add(ir.If(ir.make("not", self.expr), (leave,), location=here()))
            self.expr = ir.const(True, "bool")
        return True


def leave(value: Any, entry: Frame | None) -> bool:
    """Handle `return`. True if Python should return now; False if a run-time return was recorded instead."""
    trace = current()
    if trace.control is entry:
        return True
    if trace.macro_depth or value is not None:
        what = "a macro" if trace.macro_depth else "a value"
        raise mistake(f"{what} cannot return from inside {trace.control}; assign to a T.alloc_var and return after it")
    if trace.parallel is not None:
        raise mistake(f"`return` cannot leave {trace.parallel}; put the rest of the body under an `if`")
    trace.add(ir.Jump("return", location=here()))
    return False


def entering(context: Any, names: tuple[str, ...] | str | None) -> Any:
    if isinstance(context, Kernel):
        context.names = names
    elif isinstance(context, Loop):
        raise mistake("a loop is written with `for`, not `with`")
    return context


def check(test: Any, text: str, message: Callable[[], Any]) -> None:
    if is_run_time(test):
        device_assert(test, str(message() or text))
    elif not test:
        raise mistake(str(message() or f"assertion failed: {text}"), _FailedAssertion)
