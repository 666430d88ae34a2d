"""Lays out shared tiles, and the tensors that have a `T.Layout`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ... import ir
from ...errors import ProgramError
from ...ir.expr import widened
from ...layout.fragment import element_numbers
from ...layout.shared import SharedLayout, flatten
from ..analysis.boxes import is_same
from ..context import Context
from ..redirect import key_of_place


def lay_out_memory(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Swizzle shared tiles, unless the user gave a layout or can see their addresses."""
    accesses = list(ir.accesses(kernel.body))
    # A GPU faults on an element that is not aligned, so a view of wider elements binds even an irregular call.
    for view in (each.buffer for each in accesses if each.indices is not None or each.region is not None):
        is_wider = view.dtype.bytes > view.root.dtype.bytes and context.target.warp_size > 1
        if is_wider and any(view.root is each for each in context.program.parameters):
            context.align(view, view.dtype.bytes)
    exposed = {access.buffer.root for access in accesses if access.indices is None and access.region is None}
    multiplied = ir.roots_read(ir.find(kernel.body, ir.Gemm))
    refs = ir.find_operands(ir.find(kernel.body, ir.Call), ir.Ref)
    multiplied |= {ref.buffer.root for ref in refs if ref.span and ref.mode == "r"}
    # A swizzle repeats every 8 rows, and a copy engine that the program asks for can only copy whole repeats.
    started = (stmt for stmt in ir.find(kernel.body, ir.Copy) if stmt.strategy)
    sides = (side for copy in started for side in (copy.src, copy.dst))
    exposed |= {side.buffer.root for side in sides if math.prod(side.shape[:-1]) % 8} - multiplied
    for view, mapping in kernel.layouts.items():
        if not isinstance(mapping, ir.IndexMap) or view.scope not in ("shared", "global"):
            continue
        others = [a.buffer for a in accesses if a.buffer.root is view.root and a.buffer.dtype.bits != view.dtype.bits]
        if view.scope == "shared" and view.root not in exposed and (others or view.root in multiplied):
            context.note("memory", f"{view.name} keeps our own layout; the one annotated cannot change results")
        elif others:
            message = f"{view.name} has a T.Layout, so it cannot also be used with another element width"
            raise ProgramError(f"{message}, as {others[0].name} does", others[0].location or kernel.location)
        elif view.scope == "shared" and key_of_place(view, mapping.indices) == key_of_place(view, mapping.position):
            exposed.add(view.root)  # row-major
        else:
            shape = _mapped_shape(view, mapping, context)
            if view.scope == "global":
                _check_tensor(view, shape, {a.buffer for a in accesses if a.buffer.root is view.root}, context)
                first, other, _ = context.index_maps.get(view.root, (view, mapping, shape))
                if _key(first, other) != _key(view, mapping):
                    raise ProgramError(f"{first.name} and {view.name} share memory, but not a T.Layout", view.location)
            context.index_maps[view.root] = view, mapping, shape
    for root in dict.fromkeys(access.buffer.root for access in accesses if access.buffer.scope == "shared"):
        swizzled = context.conflict_free(root)
        is_tidy = swizzled.panel_bytes * 8 in (1024, swizzled.row_bits)
        if root in context.index_maps:
            view, _, shape = context.index_maps[root]
            context.shared_layouts[root] = SharedLayout(1, math.prod(shape) * view.dtype.bits)
        elif root not in exposed and (is_tidy or root in multiplied):
            context.shared_layouts[root] = swizzled
    for lent in ir.find_operands((each for each in ir.find(kernel.body, ir.Call) if each.name == "extern"), ir.Ref):
        if lent.buffer.scope == "shared":
            context.shared_layouts[lent.buffer.root] = replace(context.shared_layout(lent.buffer), is_lent=True)
    return kernel


def keeps_runs(buffer: ir.Buffer, count: int, context: Context) -> bool:
    """Whether each aligned run of `count` elements is known to stay whole and aligned under the buffer's T.Layout."""
    if buffer.root not in context.index_maps:
        return True
    view, mapping, shape = context.index_maps[buffer.root]
    if not _is_enumerable(view):
        return False
    offsets = _on_every_element(flatten(mapping.position, shape), view, mapping)
    runs = offsets.ravel()[: view.size // count * count].reshape(-1, count)
    return bool((runs == runs[:, :1] // count * count + np.arange(count)).all())


def _is_enumerable(view: ir.Buffer) -> bool:
    return all(ir.value_of(extent) is not None for extent in view.shape) and view.size <= 1 << 22


def _on_every_element(expr: ir.Expr, view: ir.Buffer, mapping: ir.IndexMap) -> np.ndarray:
    values = dict(zip(mapping.indices, np.ix_(*map(np.arange, view.static_shape)), strict=True))
    return np.broadcast_to(ir.evaluate(expr, values), view.static_shape)


def _key(view: ir.Buffer, mapping: ir.IndexMap) -> str:
    """The layout as text. Every T.Layout has indices of the same names."""
    return str([ir.format_expr(ir.as_expr(each)) for each in (*view.shape, *mapping.position)])


def _check_tensor(view: ir.Buffer, mapped: Sequence[Any], used: set[ir.Buffer], context: Context) -> None:
    """A tensor's T.Layout is applied to every view of its memory, so it must rearrange all of that, and no more."""
    size, whole, needed = (math.prod(map(widened, shape)) for shape in (view.shape, view.root.shape, mapped))
    where, name = view.location or context.source.location, view.name
    strided = (zip(b.element_strides, ir.row_major_strides(b.shape), strict=True) for b in (view, *used))
    is_contiguous = all(is_same(*map(widened, pair)) for strides in strided for pair in strides)
    if not is_contiguous or not is_same(size * view.dtype.bits, whole * view.root.dtype.bits):
        raise ProgramError(f"a T.Layout is for a whole, contiguous tensor, unlike {name}", where)
    fits = context.facts().simplify(needed <= size)
    if ir.value_of(fits) == 0:
        raise ProgramError(f"the T.Layout of {name} needs {needed} elements, but the tensor has {size}", where)
    if ir.value_of(fits) is None and any(
        view.root is each for each in (*context.program.parameters, *context.program.workspaces)
    ):
        context.requires.append(fits)  # even of an irregular call, which is refused if it fails


def _mapped_shape(view: ir.Buffer, mapping: ir.IndexMap, context: Context) -> tuple[ir.Expr | int, ...]:
    """The shape of the array into which a T.Layout maps. A small static one is checked for colliding elements."""
    where = view.location or context.source.location
    if not _is_enumerable(view):
        facts = context.facts()
        last = {index: extent - 1 for index, extent in zip(mapping.indices, view.shape, strict=True)}
        for index, extent in zip(mapping.indices, view.shape, strict=True):
            facts.bind_range(index, extent)
        dynamic = {index for index, extent in last.items() if ir.value_of(extent) is None}
        return tuple(
            facts.bounds(part)[1] + 1 if dynamic.isdisjoint(ir.free_vars(part)) else _greatest(part, last, facts) + 1
            for part in mapping.position
        )
    if not all(
        ir.is_index_arithmetic(part) and ir.free_vars(part) <= set(mapping.indices) for part in mapping.position
    ):
        raise ProgramError(f"the T.Layout of {view.name} must be integer arithmetic on its indices alone", where)
    position = [_on_every_element(part, view, mapping) for part in mapping.position]
    shape = tuple(int(part.max()) + 1 for part in position)
    numbers = np.sort(element_numbers(position, shape), axis=None)  # far faster than np.unique on millions
    if numbers[0] < 0 or np.count_nonzero(np.diff(numbers)) + 1 < view.size:
        raise ProgramError(f"the T.Layout of {view.name} gives a negative position, or one to two elements", where)
    return shape


def _greatest(part: ir.Expr, last: dict[ir.Var, ir.Expr], facts: ir.Facts) -> ir.Expr:
    """The maximum of `part`, whose terms each grow with an index (greatest at `last`) or wrap by `%` at a constant."""
    if ir.op_of(part) == "floormod":
        return ir.as_expr(facts.bounds(part)[1])
    if not ir.free_vars(part) & last.keys():
        return part
    if ir.op_of(part) == "var":
        return ir.as_expr(last[part])
    if ir.op_of(part) not in ("add", "mul", "floordiv"):
        raise ProgramError("a T.Layout of a tensor with dynamic sizes may only use +, *, // and %")
    return ir.with_operands(part, [_greatest(child, last, facts) for child in ir.operands(part)])
