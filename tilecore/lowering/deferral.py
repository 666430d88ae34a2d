"""Moves a staged loop's last product into the next iteration, where it overlaps other work."""

from __future__ import annotations

from dataclasses import replace

from .. import ir
from .build import when
from .context import Context
from .waits import blocks_in, interfere


def _defer_last_operation(loop: ir.For, context: Context) -> ir.Body | None:
    """Issue a pass's last operation in the next pass, right after that one's first, so both run under the rest.

    In attention, `Q K; softmax; P V` becomes `Q K of this pass; P V of the last; softmax`.
    """
    body = loop.body
    issues = [n for n, stmt in enumerate(body) if isinstance(stmt, ir.Block) and stmt.token and stmt.token.chains]
    if len(issues) < 2 or any(isinstance(stmt, ir.Jump | ir.Barrier) for stmt in ir.walk(body)):
        return None
    start = issues[-1]
    while isinstance(before := body[start - 1], ir.Block) and before.acquires:
        start -= 1
    head, middle, tail = body[: issues[0] + 1], body[issues[0] + 1 : start], body[start:]
    only_releases = all(isinstance(stmt, ir.Block) and stmt.releases for stmt in body[issues[-1] + 1 :])
    defined = {variable for stmt in (*head, *middle) for variable in ir.defined_by(stmt)}
    is_work = [not (isinstance(stmt, ir.Block) and (stmt.token or stmt.releases or stmt.acquires)) for stmt in middle]
    acquired = {tile for block in blocks_in(head) for tile in block.acquires}
    if (
        not only_releases
        or any(acquired.intersection(block.releases) for block in blocks_in(tail))  # it would wait for itself
        or not any(is_work)
        or interfere(ir.accesses(head), ir.accesses(tail))
        or defined & ir.vars_used(tail)
    ):
        return None
    in_flight = {a.buffer for a in ir.accesses([head[-1], *tail]) if a.buffer.scope == "local"}
    if sum(buffer.size * buffer.dtype.bits for buffer in in_flight) // 32 > context.spare_registers:
        context.note("schedule", "the two products do not overlap: both would not fit the registers", loop.location)
        return None
    context.note("schedule", "each pass's last product is issued after the next pass's first", loop.location)

    def at(statements: ir.Body, index: ir.Expr | int) -> ir.Body:
        return ir.substitute_in(statements, {loop.var: index})

    steady = replace(loop, extent=loop.extent - 1, body=(*at(head, loop.var + 1), *tail, *at(middle, loop.var + 1)))
    return when([loop.extent > 0], [*at((*head, *middle), 0), steady, *at(tail, loop.extent - 1)])


def defer_products(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    def defer(stmt: ir.Stmt) -> ir.Body | None:
        return _defer_last_operation(stmt, context) if isinstance(stmt, ir.For) and stmt.stages else None

    return replace(kernel, body=ir.rewrite(kernel.body, defer)) if context.options.allows("overlap") else kernel
