"""The few names of TVM that TileLang programs use, as `from tilecore import tvm`."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from . import ir, language
from .language._arrays import Array
from .language._memory import global_extents
from .language._values import Value, as_value, convert
from .language.dtypes import stored

__all__ = ["DataType", "tir", "tirx"]

DataType = language.dtype


def _const(value: float, dtype: Any = None) -> Value:
    return as_value(value) if dtype is None else convert(value, stored(dtype))


def _decl_buffer(shape: Any, dtype: Any = "float32", name: str = "buffer") -> Array:
    return Array(ir.Buffer(name, global_extents(shape, "a size"), stored(dtype), "global"), dtype)


tirx = tir = SimpleNamespace(
    PrimExpr=Value,
    const=_const,
    decl_buffer=_decl_buffer,
    reinterpret=language.reinterpret,
    Cast=language.Cast,
    Select=language.if_then_else,
    if_then_else=language.if_then_else,
)
