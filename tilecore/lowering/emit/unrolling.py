"""Unrolls short serial loops that gain more from it than the assembler can tell.

- A loop whose counter indexes a local array. If it stayed a loop, the array would be on the stack.
- A small loop that only loads from tensors into registers, as in a dot product. Its loads are then in flight together.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ... import ir
from ..context import Context

# The most trips, and the most statements once unrolled, of each kind of loop.
_INDEXING_TRIPS, _INDEXING_SIZE = 16, 2048
_LOADING_TRIPS, _LOADING_SIZE = 32, 1280


def _size(stmt: ir.Stmt) -> float:
    """How many statements it has once its loops are unrolled."""
    trips = (ir.value_of(stmt.extent) or math.inf) if isinstance(stmt, ir.For) else 1
    return trips * max(sum(_size(inner) for body in ir.bodies_of(stmt) for inner in body), 1)


def _pays(loop: ir.For) -> bool:
    if not 0 < (trips := ir.value_of(loop.extent) or 0) <= _LOADING_TRIPS:
        return False
    accesses = list(ir.accesses(loop.body))
    indices = (index for each in accesses if each.buffer.scope == "local" for index in each.indices or ())
    if trips <= _INDEXING_TRIPS and any(ir.same(index, loop.var) for index in indices):
        return _size(loop) <= _INDEXING_SIZE
    beyond = {(each.buffer.scope, each.writes) for each in accesses if each.buffer.scope != "local"}
    return beyond == {("global", False)} and _size(loop) <= _LOADING_SIZE


def _unrolled(stmt: ir.Stmt) -> ir.Body | None:
    if isinstance(stmt, ir.For) and stmt.kind == "serial" and _pays(stmt):
        return (replace(stmt, kind="unroll", body=ir.rewrite(stmt.body, _unrolled)),)
    return None


def unroll_short_loops(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    is_gpu = context.target.warp_size > 1
    return replace(kernel, body=ir.rewrite(kernel.body, _unrolled)) if is_gpu else kernel
