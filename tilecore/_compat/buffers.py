"""Questions about a buffer, a slice or an element, which a library's own macros ask."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from .. import ir
from ..language._values.arrays import Array, Tile, as_slice

__all__ = [
    "array_reduce", "get_buffer_elems", "get_prim_func_name", "is_fragment", "is_global", "is_local", "is_local_var",
    "is_shared", "is_shared_dynamic", "is_tensor_memory", "retrieve_dtype", "retrieve_shape", "retrieve_stride",
]  # fmt: skip


def _array(buffer: Tile) -> Array:
    return as_slice(buffer, "the operand").array


def _is_in(scope: str) -> Callable[[Tile], bool]:
    return lambda buffer: _array(buffer).scope() == scope


is_global, is_fragment = _is_in("global"), _is_in("local.fragment")
is_shared_dynamic, is_tensor_memory = _is_in("shared.dyn"), _is_in("shared.tmem")


def is_shared(buffer: Tile, allow_dynamic: bool = True) -> bool:
    return allow_dynamic and is_shared_dynamic(buffer)


def is_local(buffer: Tile) -> bool:
    return _array(buffer).scope() == "local" and not is_local_var(buffer)


def is_local_var(buffer: Tile) -> bool:
    return _array(buffer).scope().startswith("local") and not _array(buffer).shape


def array_reduce(array: Sequence[Any]) -> Any:
    """The product of the items."""
    return math.prod(array)


def get_buffer_elems(buffer: Tile) -> Any:
    return math.prod(_array(buffer).shape)


def retrieve_shape(obj: Tile) -> list[Any]:
    return [each.extent for each in as_slice(obj, "the operand").region]


def retrieve_stride(obj: Tile) -> list[Any]:
    return list(_array(obj).strides)


def retrieve_dtype(obj: Tile) -> Any:
    return _array(obj).dtype


def get_prim_func_name(func: ir.Program | None, default: str | None = None) -> str | None:
    return default if func is None else func.name
