"""Brings tile operations to the few forms that later passes handle.

Afterwards a Reduce goes from one whole fragment, never a view, to a new one that only it writes. Only Parallel loops
and plain statements index fragments, so only those two can need a layout conversion.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ... import ir
from ...layout.sites import is_plain, is_tile_operation, position_vars
from ..build import after_lets, completed, rewrite_knowing, tile_copy
from ..context import Context
from .extents import with_static_extents
from .reduce import combine


def drop_unlaunched_body(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Empties a kernel whose grid has no blocks, so that later passes may divide by the grid's constant extents."""
    is_empty = any((size := ir.value_of(extent)) is not None and size <= 0 for extent in kernel.grid)
    return replace(kernel, body=(), panel=None) if is_empty else kernel


def name_loaded_operands(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Hoists loads out of the operands of tile operations, and of the control flow around them, into Lets."""

    def change(stmt: ir.Stmt) -> Iterable[ir.Stmt] | None:
        if isinstance(stmt, ir.Declare) and stmt.address is not None and not ir.is_index_arithmetic(stmt.address):
            address = ir.var("address", "int64")  # named, so that accesses can test its alignment
            return [ir.Let(address, stmt.address, location=stmt.location), replace(stmt, address=address)]
        if is_plain(stmt) or (isinstance(stmt, ir.Copy) and stmt.var is not None):
            return [stmt]
        lets: list[ir.Stmt] = []

        def named(expr: ir.Expr) -> ir.Expr:
            if not ir.loads_in(expr):
                return expr
            if ir.op_of(expr) in ("add", "sub", "mul", "floordiv", "floormod"):
                return ir.with_operands(expr, [named(child) for child in ir.operands(expr)])
            variable = ir.var(ir.buffer_of(ir.loads_in(expr)[-1]).name, ir.dtype_of(expr))
            lets.append(ir.Let(variable, expr, location=stmt.location))
            return variable

        new = stmt if is_tile_operation(stmt) else ir.map_bodies(stmt, lambda body: ir.rewrite(body, change))
        new = ir.map_operands(new, named)
        return after_lets(lets, new)

    return replace(kernel, body=ir.rewrite(kernel.body, change))


def stage_tile_operations(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    facts = context.facts()

    def change(stmt: ir.Stmt) -> Iterable[ir.Stmt] | None:
        if isinstance(stmt, ir.Copy):
            return _staged_copy(stmt) if all(stmt.src.shape) else completed(stmt)
        if isinstance(stmt, ir.Reduce):
            return _staged_reduction(stmt)
        if isinstance(stmt, ir.Parallel):
            return with_static_extents(stmt, facts, context.movable)
        return None

    return replace(kernel, body=rewrite_knowing(kernel.body, facts, change))


def new_fragment(name: str, shape: tuple[int, ...], dtype: str, like: ir.Stmt) -> ir.Region:
    return ir.Region.whole(ir.Buffer(name, shape, ir.dtype(dtype), "fragment", location=like.location))


def _staged_copy(copy: ir.Copy) -> list[ir.Stmt]:
    if copy.src.buffer.root is not copy.dst.buffer.root:
        return [tile_copy(copy.src, copy.dst, copy)]
    # The two sides may overlap, so all is read before any is written.
    held = new_fragment(f"{copy.src.buffer.name}_held", copy.src.shape, copy.src.buffer.dtype, copy)
    return [tile_copy(copy.src, held, copy), tile_copy(held, copy.dst, copy)]


def _staged_reduction(reduction: ir.Reduce) -> list[ir.Stmt]:
    src, dst, before = reduction.src, reduction.dst, []
    if src.buffer.scope != "fragment" or src.buffer.base is not None or src.shape != src.buffer.shape:
        src = new_fragment(f"{src.buffer.name}_values", src.shape, src.buffer.dtype, reduction)
        before = [tile_copy(reduction.src, src, reduction)]
    result = new_fragment(f"{dst.buffer.name}_{reduction.op}", dst.shape, dst.buffer.dtype, reduction)
    position = position_vars(len(dst.shape))
    value = ir.load(result.buffer, position)
    if not reduction.clear:
        value = combine(reduction, ir.load(dst.buffer, dst.at(position)), value)
    keep = ir.Store(dst.buffer, dst.at(position), value, location=reduction.location)
    after = ir.Parallel(position, dst.shape, (keep,), label=f"update {dst.buffer.name}", location=reduction.location)
    return [*before, replace(reduction, src=src, dst=result, clear=True), after]
