"""Rewriting statements to use other storage."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from .. import ir

Place = tuple[ir.Buffer, Sequence[ir.Expr]]


def key_of_place(buffer: ir.Buffer, indices: Iterable[ir.Expr]) -> Hashable:
    return buffer, *map(ir.key_of, indices)


def redirect(body: Iterable[ir.Stmt], new_place: Callable[[ir.Buffer, tuple[ir.Expr, ...]], Place | None]) -> ir.Body:
    """Redirect element accesses to where `new_place` says. If the dtype there differs, the bits are reinterpreted."""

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
