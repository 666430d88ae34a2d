"""Mistakes that can be proved from the traced kernel: limits exceeded, racing iterations, and endless loops."""

from __future__ import annotations

from collections.abc import Iterable

from ... import ir
from ...errors import ProgramError
from ..context import Context

_MOST_ELEMENTS = 1 << 22  # of a fragment, whose layout is checked by enumeration


def refuse_mistakes(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    target = context.target
    if not 1 <= kernel.threads <= target.max_threads:
        message = f"the kernel asks for {kernel.threads} threads; {target.name} allows 1 to {target.max_threads}"
        raise ProgramError(message, kernel.location)
    for axis, extent, limit in zip("xyz", kernel.grid, target.max_grid, strict=True):
        if (ir.value_of(extent) or 0) > limit:
            message = f"the grid has {ir.value_of(extent)} blocks along {axis}; {target.name} allows {limit}"
            raise ProgramError(message, kernel.location)
    for array in ir.buffers_in(kernel.body):
        holders = {"fragment": kernel.threads, "local": 1}.get(array.scope)
        most = min(_MOST_ELEMENTS, (holders or 1) * target.local_bytes // array.dtype.bytes)
        if holders and array.size > most:
            message = f"{array.name} has {array.size:,} elements, and with {kernel.threads} threads may have {most:,}"
            raise ProgramError(f"{message}; work on it a tile at a time", array.location or kernel.location)
    for stmt in ir.walk(kernel.body):
        if isinstance(stmt, ir.Parallel):
            _refuse_racing_updates(stmt)
        elif isinstance(stmt, ir.While):
            _refuse_plain_spin(stmt)
    return kernel


def _refuse_plain_spin(loop: ir.While) -> None:
    """Refuse `while flag[0] == 0: pass` and `while seen == 0: seen = flag[0]`. C++ may delete such a loop."""

    def polled(accesses: Iterable[ir.Access]) -> list[str]:
        return [each.buffer.name for each in accesses if each.buffer.scope in ("global", "shared")]

    def only_looks(stmt: ir.Stmt) -> bool:
        if isinstance(stmt, ir.Store):
            return stmt.buffer.scope == "local" and bool(polled(ir.own_accesses(stmt)))
        return isinstance(stmt, ir.Let | ir.If | ir.Assume)

    if (names := polled(ir.accesses([loop]))) and all(map(only_looks, ir.walk(loop.body))):
        if ir.roots_read(loop.body).isdisjoint(ir.roots_written(loop.body)):
            message = f"every trip of this loop does the same; to wait for {names[0]}, use T.atomic_load"
            raise ProgramError(message, loop.location)


def _refuse_racing_updates(loop: ir.Parallel) -> None:
    """Refuse a race such as `B[0] += A[i]`, in which different iterations read and write the same element."""
    for axis, extent in zip(loop.vars, loop.extents, strict=True):
        if ir.value_of(extent) != 1:
            _refuse_updates_along(loop.body, {axis}, set(), axis)


def _refuse_updates_along(body: ir.Body, moving: set[ir.Var], read: set[object], axis: ir.Var) -> None:
    def moves(expr: ir.Expr) -> bool:
        private = any(ir.buffer_of(load).scope == "local" for load in ir.loads_in(expr))
        return private or not moving.isdisjoint(ir.free_vars(expr))

    for stmt in body:
        exprs = list(ir.exprs_of(stmt))
        read |= {ir.key_of(load) for expr in exprs for load in ir.loads_in(expr)}
        if isinstance(stmt, ir.Store) and stmt.buffer.scope != "local" and not any(map(moves, stmt.indices)):
            if ir.key_of(ir.load(stmt.buffer, stmt.indices)) in read:
                raise ProgramError(
                    f"all values of {ir.name_of(axis)} in this T.Parallel update the same element of "
                    f"{stmt.buffer.name} at once, which is a race; use T.atomic_add, a reduction or a serial loop",
                    stmt.location,
                )
        elif any(map(moves, exprs)) or isinstance(stmt, ir.Call | ir.Atomic):
            moving |= set(ir.defined_by(stmt))  # and a branch that depends on the axis may pick a single iteration
        else:
            for inner in ir.bodies_of(stmt):
                _refuse_updates_along(inner, moving, set(read), axis)
