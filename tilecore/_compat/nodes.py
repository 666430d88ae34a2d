"""Stand-ins for TVM's scalar node classes. Calling one makes a `Value`, and `isinstance` works on `Value`s.

This module is imported during TVM's own import, so it imports the language lazily.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tilecore

from .internals import internal

__all__ = ["BufferLoad", "FloatImm", "IntImm", "PrimExpr", "SizeVar", "Var"]


class _Node(type):
    holds: Callable[[Any], bool]
    make: Callable[..., Any]

    def __instancecheck__(cls, thing: Any) -> bool:
        from .. import ir
        from ..language._values.scalars import Value

        return cls.holds(thing) if isinstance(thing, Value) else ir.is_expr(thing) and cls is PrimExpr

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.make(*args, **kwargs)


def _node(name: str, holds: Callable[[Any], bool], make: Callable[..., Any] | None = None) -> Any:
    return _Node(name, (), {"holds": holds, "make": make or internal(f"tvm.tir.{name}")})


def _immediate(dtype: Any, value: float) -> Any:
    return tilecore.language.dtype(dtype)(value)


def _variable(name: str, dtype: Any = "int32") -> Any:
    return tilecore.language.dynamic(name, dtype)


PrimExpr = _node("PrimExpr", lambda _: True)
IntImm = _node("IntImm", lambda value: isinstance(value.constant, int), _immediate)
FloatImm = _node("FloatImm", lambda value: isinstance(value.constant, float), _immediate)
BufferLoad = _node("BufferLoad", lambda value: value.element is not None)
Var = SizeVar = _node("Var", lambda value: value.nodes == 1 and value.constant is None and not value.element, _variable)
