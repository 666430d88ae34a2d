"""Views of fragments, fragments that cannot stay in registers, and the layouts of shared tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from .. import ir
from ..errors import ProgramError
from ..layout.fit import from_thread_map
from ..layout.fragment import Layout, element_numbers
from ..layout.infer import MOST_REPLICATED_ELEMENTS
from ..layout.shared import SharedLayout, flatten, unflatten
from ..layout.sites import is_plain, units
from .context import Context
from .divergence import Divergence

Place = tuple[ir.Buffer, Sequence[ir.Expr]]


def redirect(body: Iterable[ir.Stmt], new_place: Callable[[ir.Buffer, tuple[ir.Expr, ...]], Place | None]) -> ir.Body:
    """Send accesses to single elements elsewhere. If the dtype there differs, the bits are reinterpreted."""

    def as_type(value: ir.Expr, dtype: str) -> ir.Expr:
        return value if ir.dtype_of(value) == dtype else ir.call("reinterpret", dtype, value)

    def on_load(buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> ir.Expr | None:
        place = new_place(buffer, indices)
        return None if place is None else as_type(ir.load(*place), buffer.dtype)

    def change(stmt: ir.Stmt) -> ir.Stmt:
        stmt = ir.map_operands(stmt, lambda expr: ir.map_loads(expr, on_load))
        if isinstance(stmt, ir.Store | ir.Atomic) and (place := new_place(stmt.buffer, stmt.indices)):
            value = None if stmt.value is None else as_type(stmt.value, place[0].dtype)
            return replace(stmt, buffer=place[0], indices=tuple(map(ir.as_expr, place[1])), value=value)
        return ir.map_bodies(stmt, lambda inner: map(change, inner))

    return tuple(map(change, body))


def swap_buffers(body: Iterable[ir.Stmt], twins: dict[ir.Buffer, ir.Buffer]) -> ir.Body:
    """Replace buffers by others of the same shape, wherever they are named."""

    def on_load(buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> ir.Expr | None:
        return ir.load(twins[buffer], indices) if buffer in twins else None

    return ir.map_exprs(body, lambda expr: ir.map_loads(expr, on_load), lambda buffer: twins.get(buffer, buffer))


def place_fragments(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Decide which fragments every thread holds whole, and which must live in shared memory."""
    reasons: dict[ir.Buffer, str] = {}
    for access in ir.accesses(kernel.body):
        if access.buffer.scope == "fragment":
            if access.buffer.dtype.bits != access.buffer.root.dtype.bits:
                reasons[access.buffer.root] = "it is viewed with another element width"
            elif access.atomic or (access.indices is None and access.region is None):
                reasons[access.buffer.root] = "its address is taken"
    for fragment, stays in _written_plainly(kernel, context).items():
        if stays and fragment not in reasons:
            context.layouts[fragment] = Layout.replicated(fragment.static_shape, kernel.threads)
        else:
            reasons.setdefault(fragment, "single threads write its elements outside T.Parallel")

    twins = {root: replace(root, scope="shared") for root in reasons}
    for view in ir.buffers_in(kernel.body):
        if view.base in reasons:
            twins[view] = replace(view, scope="shared", base=twins[view.root])
    for root, reason in reasons.items():
        context.note("conversion", f"the fragment {root.name} is kept in shared memory: {reason}", root.location)
        context.movable.add(twins[root])

    for buffer, mapping in kernel.layouts.items():
        if isinstance(mapping, ir.ThreadMap) and buffer.base is None and buffer not in (*reasons, *context.layouts):
            layout = from_thread_map(mapping, buffer.static_shape)
            if layout and layout.threads <= kernel.threads:
                context.layouts[buffer] = layout
            else:
                context.note("conversion", f"the T.Fragment of {buffer.name} has no regular form; it is only a hint")
    return replace(kernel, body=swap_buffers(kernel.body, twins)) if twins else kernel


def _written_plainly(kernel: ir.Kernel, context: Context) -> dict[ir.Buffer, bool]:
    """Fragments that plain statements write, and whether it will do for each thread to write a copy of its own."""
    plain = [stmt for stmt, _ in units(kernel.body, {}) if is_plain(stmt)]
    found = {
        root: root.size <= MOST_REPLICATED_ELEMENTS for root in ir.roots_written(plain) if root.scope == "fragment"
    }
    if not found:
        return found
    divergence = Divergence(kernel, context.facts())
    for access in ir.accesses(plain):
        if access.writes and access.buffer.root in found and any(map(divergence.varies, access.indices or ())):
            found[access.buffer.root] = False
    for branch in divergence.statements.intersection(ir.walk(plain)):
        inner = set(ir.accesses([branch]))
        for root in ir.roots_written([branch]) & found.keys():
            if any(each.reads and each.buffer.root is root and each not in inner for each in ir.accesses(kernel.body)):
                found[root] = False
    return found


def resolve_fragment_views(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Index the fragment itself. A reshape is then one more index function for inference to pass layouts through."""
    if not any(buffer.scope == "fragment" and buffer.base for buffer in ir.buffers_in(kernel.body)):
        return kernel

    def in_root(buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> Place | None:
        if buffer.scope != "fragment" or buffer.base is None:
            return None
        return buffer.root, unflatten(flatten(indices, buffer.shape), buffer.root.shape)

    return replace(kernel, body=redirect(kernel.body, in_root))


def lay_out_memory(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Swizzle shared tiles, unless the user gave a layout or can see their addresses."""
    accesses = list(ir.accesses(kernel.body))
    exposed = {access.buffer.root for access in accesses if access.indices is None and access.region is None}
    multiplied = ir.roots_read(stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Gemm))
    for view, mapping in kernel.layouts.items():
        if not isinstance(mapping, ir.IndexMap) or view.scope not in ("shared", "global"):
            continue
        others = [a.buffer for a in accesses if a.buffer.root is view.root and a.buffer.dtype.bits != view.dtype.bits]
        if view.scope == "shared" and view.root not in exposed and (others or view.root in multiplied):
            context.note("memory", f"{view.name} keeps our own layout; the one annotated cannot change results")
        elif others:
            message = f"{view.name} has a T.Layout, so it cannot also be used with another element width"
            raise ProgramError(f"{message}, as {others[0].name} does", others[0].location or kernel.location)
        else:
            context.index_maps[view.root] = view, mapping, _mapped_shape(view, mapping, context)
    for root in dict.fromkeys(access.buffer.root for access in accesses if access.buffer.scope == "shared"):
        swizzled = context.conflict_free(root)
        is_tidy = swizzled.panel_bytes * 8 in (1024, swizzled.row_bits)
        if root in context.index_maps:
            context.shared_layouts[root] = SharedLayout(1, math.prod(context.index_maps[root][2]) * root.dtype.bits)
        elif root not in exposed and (is_tidy or root in multiplied):
            context.shared_layouts[root] = swizzled
    return kernel


def _mapped_shape(view: ir.Buffer, mapping: ir.IndexMap, context: Context) -> tuple[ir.Expr | int, ...]:
    """The shape of the array that a T.Layout stores to. It is checked to lose no element."""
    where = view.location or context.source.location
    if any(ir.value_of(extent) is None for extent in view.shape) or view.size > 1 << 22:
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
    values = dict(zip(mapping.indices, np.ix_(*map(np.arange, view.static_shape)), strict=True))
    position = [np.broadcast_to(ir.evaluate(part, values), view.static_shape) for part in mapping.position]
    shape = tuple(int(part.max()) + 1 for part in position)
    numbers = element_numbers(position, shape)
    if numbers.min() < 0 or len(np.unique(numbers)) < view.size:
        raise ProgramError(f"the T.Layout of {view.name} gives a negative position, or one to two elements", where)
    if view.scope == "global" and math.prod(shape) > view.size:
        message = f"the T.Layout of {view.name} needs {math.prod(shape)} elements, but the tensor has {view.size}"
        raise ProgramError(message, where)
    return shape


def _greatest(part: ir.Expr, last: dict[ir.Var, ir.Expr], facts: ir.Facts) -> ir.Expr:
    """The greatest value of a sum of digits, each of which grows with its index or wraps at a constant."""
    if ir.op_of(part) == "floormod" or not ir.free_vars(part) & last.keys():
        return ir.as_expr(facts.bounds(part)[1]) if ir.op_of(part) == "floormod" else part
    if ir.op_of(part) == "var":
        return ir.as_expr(last[part])
    if ir.op_of(part) not in ("add", "mul", "floordiv"):
        raise ProgramError("a T.Layout of a tensor with dynamic sizes may only use +, *, // and %")
    return ir.with_operands(part, [_greatest(child, last, facts) for child in ir.operands(part)])
