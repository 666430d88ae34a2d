"""Layouts that a user fixes by hand."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .. import ir
from ..errors import ShapeError
from ._operations.memory import Shape, listed
from ._values.arrays import Array, Tile, as_slice, is_same, shape_text
from ._values.integers import as_index, static_int
from ._values.scalars import Scalar, convert, describe, wrap
from ._values.trace import current, launch, mistake

__all__ = [
    "Fragment", "Layout", "annotate_layout", "annotate_safe_value", "make_full_bank_swizzled_layout",
    "make_half_bank_swizzled_layout", "make_linear_layout", "make_quarter_bank_swizzled_layout", "make_swizzled_layout",
]  # fmt: skip

_MOST_ENUMERATED = 1 << 18


def _evaluated(function: Callable[..., Any], variables: Sequence[ir.Var], what: str) -> tuple[ir.Expr, ...]:
    try:
        inspect.signature(function).bind(*variables)
    except TypeError:
        raise mistake(f"the function of {what} must take {len(variables)} indices", ShapeError) from None
    values = [as_index(item, f"what {what} gives") for item in listed(function(*map(wrap, variables)))]
    for value in values:
        if not value.is_index:
            raise mistake(f"{what} must be integer arithmetic on its indices, not `{value}`")
    return tuple(value.use() for value in values)


def _tables(exprs: Sequence[ir.Expr], variables: Sequence[ir.Var], shape: Sequence[Any]) -> list[Any] | None:
    """Each expression's value at every index of `shape`, as a flat array. None if too large or not static."""
    if not all(isinstance(size, int) for size in shape) or not 0 < math.prod(shape) <= _MOST_ENUMERATED:
        return None
    if any(ir.free_vars(expr) - set(variables) for expr in exprs):
        return None
    grid = dict(zip(variables, np.indices(shape), strict=True))
    return [np.broadcast_to(ir.evaluate(expr, grid), shape).ravel() for expr in exprs]


class Layout:
    """Where each element is stored: `forward_fn` maps its indices to a list of physical indices.

    On a shared tile it is only a hint. On a global tensor it changes where the elements are.
    """

    def __init__(self, shape: Shape, forward_fn: Callable[..., Any]) -> None:
        self.shape = listed(shape)
        self._indices = tuple(ir.var(f"i{axis}") for axis in range(len(self.shape)))
        self._position = _evaluated(forward_fn, self._indices, "T.Layout")

    def _check_shape(self, shape: Sequence[Any], subject: str) -> None:
        if len(shape) != len(self.shape) or not all(map(is_same, shape, self.shape)):
            message = f"a layout of shape {shape_text(self.shape)} does not fit {subject} {shape_text(shape)}"
            raise mistake(message, ShapeError)

    def _for_array(self, array: Array) -> ir.IndexMap | ir.ThreadMap:
        if array.buffer.scope == "fragment":
            raise mistake(f"{array.name} is a fragment, so its layout must be a T.Fragment")
        self._check_shape(array.shape, array.name)
        if (tables := _tables(self._position, self._indices, array.shape)) is not None:
            if min(table.min() for table in tables) < 0:
                raise mistake(f"the layout of {array.name} gives a negative index")
            sizes = [int(table.max()) + 1 for table in tables]
            offsets = np.ravel_multi_index(tables, sizes)
            if np.unique(offsets).size != offsets.size:
                raise mistake(f"the layout of {array.name} puts two elements in one place")
            if array.buffer.scope == "global" and math.prod(sizes) > offsets.size:
                raise mistake(
                    f"the layout of {array} needs an array of {shape_text(sizes)}, which is larger", ShapeError
                )
        if (lanes := array.dtype.lanes) > 1:  # the buffer holds numbers, and each vector's stay together
            last = self._indices[-1]
            position = (ir.substitute(part, {last: last // lanes}) for part in self._position)
            return ir.IndexMap(self._indices, (*position, last % lanes))
        return ir.IndexMap(self._indices, self._position)


class Fragment(Layout):
    """A layout that says which thread holds each element of a fragment, or runs each iteration of a `T.Parallel`.

    `forward_fn` maps the indices to (thread, register slot), or `forward_thread_fn` maps them to the thread. Only the
    thread is used: the compiler chooses the slots. With `replicate` above 1, each element has that many copies, and the
    function takes the copy's number as its last argument.
    """

    def __init__(
        self,
        shape: Shape,
        forward_fn: Callable[..., Any] | None = None,
        forward_thread_fn: Callable[..., Any] | None = None,
        replicate: int = 1,
        forward_index_fn: Callable[..., Any] | None = None,
    ) -> None:
        function = forward_fn or forward_thread_fn
        if function is None:
            raise mistake("T.Fragment needs forward_fn or forward_thread_fn")
        self.shape = [static_int(size, "the size of a T.Fragment", 1) for size in listed(shape)]
        indices, replica = tuple(ir.var(f"i{axis}") for axis in range(len(self.shape))), ir.var("replica")
        replicas = static_int(replicate, "replicate", 1)
        thread = _evaluated(function, (*indices, replica) if replicas > 1 else indices, "T.Fragment")[0]
        if ir.free_vars(thread) - {*indices, replica}:
            raise mistake("the thread that T.Fragment gives must depend on its indices alone")
        self._map = ir.ThreadMap(indices, replica, replicas, thread)

    def for_shape(self, shape: Sequence[Any], subject: str) -> ir.ThreadMap:
        self._check_shape(shape, subject)
        found, threads = self._map, launch("a T.Fragment").threads
        tables = _tables([found.thread], (*found.indices, found.replica), (*self.shape, found.replicas))
        if tables is not None and not 0 <= tables[0].min() <= tables[0].max() < threads:
            span = f"{tables[0].min()} to {tables[0].max()}"
            raise mistake(f"the layout of {subject} uses threads {span}, but the block has {threads}", ShapeError)
        return found

    def for_box(self, shape: Sequence[int], subject: str) -> ir.ThreadMap:
        """As `for_shape`, for a shape from which the dimensions of size 1 have been dropped."""
        if [size for size in self.shape if size != 1] != list(shape):
            self._check_shape(shape, subject)
        found = self.for_shape(self.shape, subject)
        dropped = {index: 0 for index, size in zip(found.indices, self.shape, strict=True) if size == 1}
        kept = tuple(index for index in found.indices if index not in dropped)
        return replace(found, indices=kept, thread=ir.substitute(found.thread, dropped))

    def _for_array(self, array: Array) -> ir.ThreadMap:
        if array.buffer.scope != "fragment":
            raise mistake(f"{array.name} is {array.buffer.scope}, so its layout must be a T.Layout, not a T.Fragment")
        return self.for_shape(array.shape, array.name)


@dataclass(frozen=True)
class _Swizzled:
    """A request for the compiler's default swizzle, or for `exact` if `T.call_extern` gets an address in the tile."""

    exact: Layout | None = None


def make_swizzled_layout(buffer: Array, k_major: bool = True, allow_pad: bool = True) -> Any:
    """A shared layout free of bank conflicts. The compiler picks one for every tile, so this changes nothing."""
    return _Swizzled()


def make_linear_layout(buffer_or_load_or_region: Tile) -> Layout:
    """The row-major layout of a buffer, with no swizzle."""
    array = as_slice(buffer_or_load_or_region, "the operand of make_linear_layout").array
    return Layout(array.shape, lambda *indices: indices)


def bank_swizzled(buffer: Tile, panel_bytes: int) -> Any:
    """A layout of consecutive column panels, each `panel_bytes` wide. An XOR permutes the 16-byte chunks of a row."""
    array = as_slice(buffer, "the operand of a swizzled layout").array
    piece, panel = (8 * size // array.dtype.bits for size in (16, panel_bytes))
    if len(array.shape) < 2 or array.shape[-2] % 8 or array.shape[-1] % panel:
        message = f"a {panel_bytes}-byte swizzle needs multiples of 8 rows and {panel} columns, unlike {array}"
        raise mistake(message, ShapeError)

    def position(*indices: Any) -> list[Any]:
        *leading, row, column = indices
        return [*leading, column // panel, row, column % panel ^ row % 8 // (128 // panel_bytes) * piece]

    return _Swizzled(Layout(array.shape, position))


def make_full_bank_swizzled_layout(buffer: Tile) -> Any:
    """The 128-byte swizzle of TMA and WGMMA."""
    return bank_swizzled(buffer, 128)


def make_half_bank_swizzled_layout(buffer: Tile) -> Any:
    """The 64-byte swizzle of TMA and WGMMA."""
    return bank_swizzled(buffer, 64)


def make_quarter_bank_swizzled_layout(buffer: Tile) -> Any:
    """The 32-byte swizzle of TMA and WGMMA."""
    return bank_swizzled(buffer, 32)


def expose(array: Array) -> None:
    """Note that `T.call_extern` gets an address in `array`, which must then have exactly the swizzle requested."""
    notes = current().annotations
    notes.exposed.add(array.buffer.root)
    for buffer in [buffer for buffer in notes.swizzles if buffer.root is array.buffer.root]:
        notes.layouts[buffer] = notes.swizzles.pop(buffer)


def _arrays(mapping: Any, operation: str) -> Mapping[Array, Any]:
    if not isinstance(mapping, Mapping):
        raise mistake(f"{operation} takes a dict whose keys are buffers, not {describe(mapping)}")
    for key in mapping:
        if not isinstance(key, Array):
            raise mistake(f"the keys of {operation} must be whole buffers, not {describe(key)}")
    return mapping


def annotate_layout(layout_map: Mapping[Any, Any]) -> None:
    """Fix the layouts of buffers for this kernel: a `T.Fragment` for a fragment, else a `T.Layout` or its function."""
    notes = current("T.annotate_layout").annotations
    for array, layout in _arrays(layout_map, "T.annotate_layout").items():
        if isinstance(layout, _Swizzled):
            if array.buffer.scope == "global":
                raise mistake(f"a swizzled layout is for shared memory, but {array.name} is global")
            if layout.exact is not None:
                notes.swizzles[array.use()] = layout.exact._for_array(array)
                if array.buffer.root in notes.exposed:
                    expose(array)
            continue
        if callable(layout):
            layout = Layout(array.shape, layout)
        if not isinstance(layout, Layout):
            raise mistake(f"the layout of {array.name} must be a T.Layout or a T.Fragment, not {describe(layout)}")
        fixed = layout._for_array(array)
        if array.buffer.scope != "local":
            notes.layouts[array.use()] = fixed


def annotate_safe_value(safe_value_map: Mapping[Any, Scalar]) -> None:
    """Set what a read outside each of these global tensors gives in this kernel, in place of 0."""
    values = current("T.annotate_safe_value").annotations.safe_values
    for array, value in _arrays(safe_value_map, "T.annotate_safe_value").items():
        safe = convert(value, array.buffer.dtype)
        if safe.constant is None or array.buffer.scope != "global":
            raise mistake(f"a safe value is a constant for a global tensor, not {describe(value)} for {array.name}")
        values[array.use()] = safe.use()
