"""Lowers a schedule's statements (Arrive, Await, Budget, Fork) to instructions, once no analysis needs them."""

from __future__ import annotations

import itertools
from dataclasses import replace

from ... import ir
from ..build import call
from ..context import Context
from ..program.budgets import registers_at_launch
from ..program.teams import as_branches


def in_forks(body: ir.Body) -> ir.Body:
    """The body with each run of consecutive Roles, as a plugin's schedule may leave them, wrapped in a Fork."""
    result: list[ir.Stmt] = []
    for are_roles, run in itertools.groupby(body, lambda stmt: isinstance(stmt, ir.Role)):
        stmts = tuple(map(_with_inner_forks, run))
        result += [ir.Fork(stmts)] if are_roles else stmts
    return tuple(result)


def _with_inner_forks(stmt: ir.Stmt) -> ir.Stmt:
    return ir.map_bodies(stmt, (lambda roles: map(_with_inner_forks, roles)) if isinstance(stmt, ir.Fork) else in_forks)


def _instruction(stmt: ir.Stmt, kernel: ir.Kernel, context: Context) -> ir.Call | None:
    match stmt:
        case ir.Arrive(barrier) if stmt.instruction:
            return call(stmt.instruction, barrier, *(each for each in (stmt.block, stmt.bytes) if each is not None))
        case ir.Arrive(barrier, bytes=None, block=None):
            return call("barrier_arrive", barrier)
        case ir.Arrive(barrier, block=None):
            return call("barrier_arrive_expect", barrier, stmt.bytes)
        case ir.Arrive(barrier):
            return call("barrier_arrive_remote", barrier, stmt.block)
        case ir.Await(barrier, parity):
            return call("barrier_wait", barrier, parity)
        case ir.Budget(count):
            return call("set_max_registers", constants=[count, count >= registers_at_launch(kernel, context.target)])
    return None


def lower_signals(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    def change(stmt: ir.Stmt) -> ir.Body | None:
        return (replace(new, location=stmt.location),) if (new := _instruction(stmt, kernel, context)) else None

    return replace(kernel, body=ir.rewrite(kernel.body, change))


def lower_forks(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Forks become Blocks, and Roles `if`s. A Role stays if its threads are consecutive and named barriers exist."""
    has_roles = "named_barriers" in context.target.features
    body = as_branches(kernel.body, kernel.thread_var, lambda role: bool(role.scattered) or not has_roles)
    return replace(kernel, body=body)
