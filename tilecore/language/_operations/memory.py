"""Allocations and views."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from ... import ir
from ...errors import ShapeError
from ...ir.expr import widened
from .. import dtypes
from .._values.arrays import UNNAMED, Array, Slice, Storage, Variable, is_same, shape_text, simplified
from .._values.build import allocate
from .._values.integers import as_index, static_int
from .._values.scalars import INT64, Integer, Scalar, Value, as_value, convert, describe, wrap
from .._values.trace import current, here, mistake
from .._values.vectors import VectorArray, of_vectors

Shape: TypeAlias = "Integer | Sequence[Integer]"

_SCOPES = {
    "shared": "shared", "shared.dyn": "shared", "local.fragment": "fragment", "local": "local", "local.var": "local",
    "global": "global",
}  # fmt: skip


def listed(shape: Any) -> list[Any]:
    return list(shape) if isinstance(shape, tuple | list) else [shape]


def global_extents(shape: Any, what: str) -> tuple[int | ir.Expr, ...]:
    """A shape or strides in global memory: each an int, or arithmetic that holds no load."""
    values = [as_index(extent, what).held() for extent in listed(shape)]
    for value in values:
        if value.constant is not None and value.constant < 0:
            raise mistake(f"{what} cannot be negative, but one is {value}", ShapeError)
        if not value.is_index:
            raise mistake(
                f"{what} must be integer arithmetic on sizes and scalar parameters, not `{value}`", ShapeError
            )
    return tuple(value.use() if value.constant is None else value.constant for value in values)


def tile_shape(shape: Any) -> tuple[int, ...]:
    return tuple(static_int(extent, "the size of a tile", 1) for extent in listed(shape))


def alloc_buffer(shape: Shape, dtype: Any = "float32", scope: str = "global", annotations: Any = None) -> Array:
    """A buffer in any scope: "global", "shared", "shared.dyn", "local.fragment" or "local"."""
    if scope not in _SCOPES:
        raise mistake(f"unknown scope {scope!r}; the scopes are {', '.join(_SCOPES)}")
    if isinstance(shape, str):
        raise mistake(f"the shape comes first and then the dtype, but the shape is given as {shape!r}")
    if dtypes.dtype(dtype).lanes > 1:
        return of_vectors(listed(shape), dtype, partial(alloc_buffer, scope=scope))
    if scope != "global":
        return allocate(tile_shape(shape), dtypes.stored(dtype), _SCOPES[scope], declared=dtype)
    trace = current("T.alloc_global")
    if trace.launch is not None:
        raise mistake("a global workspace is allocated outside T.Kernel; inside, use T.alloc_shared or T.alloc_local")
    buffer = ir.Buffer(UNNAMED, global_extents(shape, "a size"), dtypes.stored(dtype), "global", location=here())
    trace.workspaces.append(buffer)
    return Array(buffer, dtype, trace.root)


def alloc_shared(shape: Shape, dtype: Any, scope: str = "shared.dyn") -> Array:
    """Allocate a tile in the block's shared memory. It is not initialised."""
    return alloc_buffer(shape, dtype, scope)


def alloc_fragment(shape: Shape, dtype: Any, scope: str = "local.fragment") -> Array:
    """Allocate a fragment: one tile for the block, whose elements are spread over its threads' registers.

    Index it as a whole tile, usually in `T.Parallel`; the compiler infers which thread holds what. It is not
    initialised.
    """
    return alloc_buffer(shape, dtype, scope)


def alloc_local(shape: Shape, dtype: Any, scope: str = "local") -> Array:
    """Allocate an array that is private to each thread. It is not initialised."""
    return alloc_buffer(shape, dtype, scope)


def alloc_global(shape: Shape, dtype: Any, scope: str = "global") -> Array:
    """Allocate a workspace in global memory, shared by all the launches of one call. Use it outside `T.Kernel`."""
    return alloc_buffer(shape, dtype, scope)


def alloc_var(dtype: Any, init: Scalar | str | None = None, scope: str = "local.var") -> Any:
    """Allocate a mutable scalar, private to each thread, which starts at `init` or else 0.

    After `v = T.alloc_var(...)`, `v = x` stores to it. Unlike a plain name, it carries a value out of a loop or branch.
    """
    place = alloc_buffer((), dtype, "local").at()
    place.assign(0 if init is None or isinstance(init, str) else init)
    return Variable(place)


def _as_array(source: Any, operation: str) -> Array:
    if isinstance(source, Array):
        return source.numbers if isinstance(source, VectorArray) else source
    if not (ir.is_expr(source) and hasattr(source, "data")):
        raise mistake(f"{operation} takes a whole buffer, not {describe(source)}")
    shape = global_extents(list(source.shape), "a size")  # a buffer made by TVM's `decl_buffer`
    array = Array(ir.Buffer(str(source.name), shape, dtypes.stored(source.dtype), "global"))
    array.data = Storage(source)
    return array


def _alias(operation: str, source: Any, shape: Any, dtype: Any, strides: Any) -> Array:
    array = _as_array(source, operation)
    old, dtype = array.use(), dtypes.dtype(source.dtype if dtype is None else dtype)
    if dtype.lanes > 1:
        if shape is None:
            shape = (*array.shape[:-1], array.shape[-1] * old.dtype.bits // (dtype.bits * dtype.lanes))
        return of_vectors(listed(shape), dtype, lambda sizes, kind: _alias(operation, array, sizes, kind, None))
    if old.strides is not None:
        raise mistake(f"{operation} needs a contiguous buffer, but {array.name} has strides of its own")
    old_bits = math.prod(array.shape) * old.dtype.bits
    sizes = list(array.shape) if shape is None else listed(shape)
    if shape is None and sizes and dtype.bits != old.dtype.bits:
        sizes[-1] = sizes[-1] * old.dtype.bits // dtype.bits
    extents = global_extents(sizes, "a size") if old.scope == "global" else tile_shape(sizes)
    view = Array(
        ir.Buffer(f"{array.name}_view", extents, dtypes.stored(dtype), old.scope, None, old.root, here()), dtype
    )
    new_bits = math.prod(view.shape) * dtype.bits
    if not (is_same(old_bits, new_bits) or is_same(*(wrap(widened(as_value(n).use())) for n in (old_bits, new_bits)))):
        unit = ("elements", old.dtype.bits) if dtype.bits == old.dtype.bits else ("bits", 1)
        raise mistake(
            f"{operation} cannot make {array} of {array.dtype}, {old_bits // unit[1]} {unit[0]}, "
            f"into {shape_text(view.shape)} of {dtype}, {new_bits // unit[1]} {unit[0]}",
            ShapeError,
        )
    if strides is not None and not (len(strides) == len(extents) and all(map(is_same, strides, view.strides))):
        raise mistake(f"a view of {array.name} is row-major, with strides {view.strides}, not {shape_text(strides)}")
    view.frame, view.data, view.is_named = array.frame, array.data, False
    return view


def overlay(array: Array, shape: Sequence[Any], dtype: dtypes.dtype, strides: Sequence[Any] | None) -> Array | Slice:
    """A buffer at the same address as `array`. Unlike a view, it may be smaller and, if global, have strides."""
    old, kind = array.use(), dtypes.stored(dtype)
    extents = global_extents(shape, "a size")
    made = Array(ir.Buffer(f"{array.name}_view", extents, kind, old.scope, None, old.root, here()), dtype, array.frame)
    if strides is not None and not all(map(is_same, strides, made.strides)):
        if old.scope != "global":
            raise mistake(f"a buffer over {array.name} is row-major, with strides {made.strides}; take a slice of it")
        made = Array(replace(made.buffer, strides=global_extents(strides, "a stride")), dtype, array.frame)
    have, need = _bits_spanned(array), _bits_spanned(made)
    if isinstance(spare := simplified(have - need), int) and spare < 0:
        raise mistake(f"{shape_text(shape)} of {dtype} does not fit in {array} of {array.dtype}", ShapeError)
    if old.scope == "global":
        if not isinstance(spare, int):
            message = f"{shape_text(shape)} of {dtype} does not fit in {array.name}"
            current().add(ir.Call("assert", ((need <= have).use(),), (message,), location=here()))
        made.data, made.is_named = array.data, False
        return made
    rows, *rest = tile_shape(shape) or (1,)
    all_rows, left = divmod(have.constant, need.constant // rows)
    if left:
        raise mistake(f"rows of {shape_text(rest)} of {dtype} do not fill {array} of {array.dtype}", ShapeError)
    whole = view(array, (all_rows, *rest) if spare else shape, dtype)
    return whole[:rows] if spare else whole


def _bits_spanned(array: Array) -> Value:
    sizes = [convert(extent, INT64) for extent in array.shape]
    if array.buffer.strides is None:
        return convert(math.prod(sizes), INT64) * array.dtype.bits
    last = sum((size - 1) * stride for size, stride in zip(sizes, array.strides, strict=True))
    return convert(last + 1, INT64) * array.dtype.bits


def reshape(src: Array, shape: Shape) -> Array:
    """View `src` with another shape, in row-major order. Nothing is copied."""
    return _alias("T.reshape", src, shape, None, None)


def view(src: Array, shape: Shape | None = None, dtype: Any = None, strides: Sequence[Integer] | None = None) -> Array:
    """View the bits of `src` with another shape or dtype. With no `shape`, the last dimension is rescaled to fit."""
    return _alias("T.view", src, shape, dtype, strides)
