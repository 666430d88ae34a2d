"""TVM's spellings of what the language also has as operators and statements."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from ... import ir
from .. import dtypes
from .._values.arrays import Array
from .._values.keywords import described
from .._values.scalars import Scalar, Value, as_value, convert, promoted, wrap
from .._values.scalars import condition as _condition
from .._values.trace import in_kernel, mistake
from . import scalar as _scalar

Thing = TypeVar("Thing")


def _node(name: str, function: Callable[[Any, Any], Any], meaning: str) -> Callable[..., Any]:
    def node(a: Scalar, b: Scalar, span: None = None) -> Any:
        return function(a, b if isinstance(a, Value) else as_value(b))

    return described(node, name, meaning)


def _as_in_c(of_floats: Callable[[Any, Any], Any], of_integers: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: (of_floats if promoted(a, b)[0].is_float else of_integers)(a, b)


Add, Sub = _node("Add", operator.add, "`a + b`."), _node("Sub", operator.sub, "`a - b`.")
Mul = _node("Mul", operator.mul, "`a * b`.")
Div = _node("Div", _as_in_c(operator.truediv, _scalar.truncdiv), "C's `a / b`, which truncates integers.")
Mod = _node("Mod", _as_in_c(_scalar.fmod, _scalar.truncmod), "The remainder with the sign of `a`.")
FloorDiv, FloorMod = _node("FloorDiv", operator.floordiv, "`a // b`."), _node("FloorMod", operator.mod, "`a % b`.")
Min, Max = _node("Min", _scalar.min, "The lesser."), _node("Max", _scalar.max, "The greater.")
EQ, NE = _node("EQ", operator.eq, "`a == b`."), _node("NE", operator.ne, "`a != b`.")
LT, LE = _node("LT", operator.lt, "`a < b`."), _node("LE", operator.le, "`a <= b`.")
GT, GE = _node("GT", operator.gt, "`a > b`."), _node("GE", operator.ge, "`a >= b`.")


def IntImm(dtype: Any, value: float, span: None = None) -> Value:
    """A constant of that dtype."""
    return convert(value, dtypes.stored(dtype))


def Var(name: str, dtype: Any, span: None = None) -> Value:
    """A new dynamic size, like one from `T.dynamic`."""
    return wrap(ir.var(name, dtypes.stored(dtype)))


def var(dtype: Any, name: str = "") -> Value:
    """`T.Var` with the dtype first."""
    return Var(name or "size", dtype)


def BufferLoad(buffer: Array, indices: Sequence[Any], predicate: None = None, span: None = None) -> Any:
    """`buffer[indices]`."""
    if predicate is not None:
        raise mistake("T.BufferLoad takes no predicate here; use T.if_then_else")
    return buffer[indices]


def buffer_store(buffer: Array, value: Any, indices: Sequence[Any], predicate: None = None) -> None:
    """`buffer[indices] = value`."""
    if predicate is not None:
        raise mistake("T.buffer_store takes no predicate here; put it under T.If")
    buffer[indices] = value


def bind(value: Scalar, type_annotation: Any = None) -> Value:
    """A snapshot of `value` at this point of the program, as `x = value` takes one."""
    return as_value(value if type_annotation is None else _scalar.cast(value, type_annotation)).named("bound", True)


def likely(cond: Thing, span: None = None) -> Thing:
    """Return `cond` unchanged. The branch hint is ignored."""
    return cond


def meta_var(value: Thing) -> Thing:
    """Return `value` unchanged. It is not needed: a traced function can assign any Python object to a name."""
    return value


def meta_class(cls: Thing) -> Thing:
    """Return `cls` unchanged. It is not needed: a traced function can use objects of any class."""
    return cls


@contextmanager
def While(condition: Scalar) -> Iterator[None]:
    """`with T.While(v < n):` is a run-time `while`, which also works in a function that is not traced."""
    trace, test = in_kernel("T.While"), _condition(condition)
    expr = test.use()
    if not ir.loads_in(expr):
        raise mistake("the condition of T.While reads nothing that could change; test a T.alloc_var in the call itself")
    frame = trace.open("loop")
    yield
    trace.add(ir.While(expr, trace.close(frame), location=frame.location))


def call_intrin(dtype: Any, func_name: Any, *args: Any, annotations: None = None, span: None = None) -> Any:
    """Call a function of `T` by its TVM name: `T.call_intrin("float32", "tir.exp2", x)` calls `T.exp2(x)`."""
    from ... import language

    name = str(getattr(func_name, "name", func_name)).rpartition(".")[2]
    if name == "reinterpret":
        return _scalar.reinterpret(args[0], dtype)
    result = getattr(language, name)(*args)
    return _scalar.cast(result, dtype) if isinstance(result, Value) and dtype not in ("handle", "void", "") else result
