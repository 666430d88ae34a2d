"""`tilecore.tvm.tirx` and `tvm.tir`: what programs use of the TVM inside TileLang, in terms of the language."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import ir, language
from ..language._operations.memory import global_extents, listed
from ..language._values.arrays import Array, Slice
from ..language._values.scalars import Value, as_value, convert
from ..language.dtypes import stored
from .internals import internal
from .nodes import BufferLoad, FloatImm, IntImm, PrimExpr, SizeVar, Var

__all__ = [
    "Buffer", "BufferLoad", "BufferRegion", "FloatImm", "FloorDiv", "FloorMod", "IndexMap", "IntImm", "Max", "Min",
    "PrimExpr", "PrimFunc", "Select", "SizeVar", "Var", "all", "any", "const", "decl_buffer", "indexdiv", "indexmod",
]  # fmt: skip

Buffer, BufferRegion, PrimFunc = Array, Slice, ir.Program
Min, Max, FloorDiv, FloorMod = language.min, language.max, language.floordiv, language.floormod
indexdiv, indexmod = language.floordiv, language.floormod
Select, all, any = language.if_then_else, language.And, language.Or
__path__: list[str] = []  # modules lie below `tvm.tir`


def const(value: float, dtype: Any = None) -> Value:
    return as_value(value) if dtype is None else convert(value, stored(dtype))


def decl_buffer(shape: Any, dtype: Any = "float32", name: str = "buffer") -> Array:
    return Array(ir.Buffer(name, global_extents(shape, "a size"), stored(dtype), "global"), dtype)


class IndexMap:
    """A function from indices to indices."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @classmethod
    def from_func(cls, mapping_function: Callable[..., Any], *others: Any, **keywords: Any) -> IndexMap:
        return cls(mapping_function)

    def map_indices(self, indices: Any) -> list[Any]:
        return list(listed(self._function(*indices)))


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(language, name, None) or internal(f"tvm.tir.{name}")
