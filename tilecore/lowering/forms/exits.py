"""Turns an early exit into a branch around what it skips. A producer warp can follow a branch, but not a jump."""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from ..analysis.pressure import sees_its_threads
from ..context import Context

_MOST_NESTED = 8


def _is_pipelined(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.For) and stmt.stages > 0


def _without_exits(body: ir.Body, jump: str, is_staged: bool, room: int) -> ir.Body:
    """`jump` is the kind of jump that only ends `body`. `is_staged`: in a pipelined loop. `room`: nesting left."""

    def exits(arm: ir.Body) -> bool:
        return bool(arm) and isinstance(last := arm[-1], ir.Jump) and last.kind == jump

    result: list[ir.Stmt] = []
    for position, stmt in enumerate(body):
        if isinstance(stmt, ir.If) and room and exits(stmt.then) != exits(stmt.otherwise):
            leaves, stays = ir.bodies_of(stmt)[:: 1 if exits(stmt.then) else -1]
            rest = *stays, *body[position + 1 :]
            if any(isinstance(s, ir.Copy) if is_staged else _is_pipelined(s) for s in ir.walk(rest)):
                condition = ir.make("not", stmt.condition) if exits(stmt.then) else stmt.condition
                rest = _without_exits(rest, jump, is_staged, room - 1)
                return *result, replace(stmt, condition=condition, then=rest, otherwise=leaves[:-1])
        if isinstance(stmt, ir.For):
            inner = _without_exits(stmt.body, "continue", is_staged or _is_pipelined(stmt), room)
            stmt = stmt if inner == stmt.body else replace(stmt, body=inner)
        elif isinstance(stmt, ir.If):
            own = jump if position == len(body) - 1 else ""
            stmt = ir.map_bodies(stmt, lambda arm: _without_exits(arm, own, is_staged, room))  # noqa: B023
        result.append(stmt)
    return tuple(result)


def exits_to_branches(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if not any(map(_is_pipelined, ir.walk(kernel.body))) or not ir.contains(kernel.body, ir.Jump):
        return kernel
    if sees_its_threads(kernel) or not context.options.allows("exit_branches"):
        return kernel
    return replace(kernel, body=_without_exits(kernel.body, "return", False, _MOST_NESTED))
