"""Unrolls short serial loops that gain more from it than the assembler can tell.

- A loop whose counter indexes a local array. If it stayed a loop, the array would be on the stack.
- A small loop that only loads from tensors into registers, as in a dot product. Its loads are then in flight together.
"""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from ..context import Context

_MOST_INDEXING_TRIPS = 16
_MOST_LOADING_TRIPS, _MOST_STATEMENTS = 32, 40  # the second counts those of one trip


def _size(body: ir.Body) -> float:
    """How many statements the body has once its loops are unrolled."""

    def repeats(stmt: ir.Stmt) -> float:
        return ir.value_of(stmt.extent) or float("inf") if isinstance(stmt, ir.For) else 1

    return sum(repeats(stmt) * sum(map(_size, ir.bodies_of(stmt))) or 1 for stmt in body)


def _pays(loop: ir.For) -> bool:
    trips, accesses = ir.value_of(loop.extent) or 0, list(ir.accesses(loop.body))
    indices = (index for each in accesses if each.buffer.scope == "local" for index in each.indices or ())
    if 0 < trips <= _MOST_INDEXING_TRIPS and any(ir.same(index, loop.var) for index in indices):
        return True
    beyond = {(each.buffer.scope, each.writes) for each in accesses if each.buffer.scope != "local"}
    return 0 < trips <= _MOST_LOADING_TRIPS and beyond == {("global", False)} and _size(loop.body) <= _MOST_STATEMENTS


def _unrolled(stmt: ir.Stmt) -> ir.Body | None:
    if isinstance(stmt, ir.For) and stmt.kind == "serial" and _pays(stmt):
        return (replace(stmt, kind="unroll", body=ir.rewrite(stmt.body, _unrolled)),)
    return None


def unroll_short_loops(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    is_gpu = context.target.warp_size > 1
    return replace(kernel, body=ir.rewrite(kernel.body, _unrolled)) if is_gpu else kernel
