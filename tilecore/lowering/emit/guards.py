"""Rids a loop's trips of branches on the thread index. An assembler overlaps loads only with no branch between them.

- `for k: if tx < 32: ...` becomes `if tx < 32: for k: ...`.
- In 8 trips of 128 threads, `k * 128 + tx < 1000` becomes `k < 7 or ...`, which is constant once the loop is unrolled.
"""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from ..build import descend_knowing, rewrite_knowing
from ..context import Context
from ..program.variables import is_of_thread_alone

_MOST_TRIPS = 32  # of a loop that may be unrolled


def _guard_of(stmt: ir.Stmt, thread: ir.Var) -> ir.If | None:
    """The statement as a single outer `If`, if all its work is under the same condition on the thread. Else None."""
    if isinstance(stmt, ir.If):
        return stmt if not stmt.otherwise and is_of_thread_alone(stmt.condition, thread) else None
    if not isinstance(stmt, ir.Block | ir.For) or not stmt.body:
        return None
    guards = [guard for each in stmt.body if (guard := _guard_of(each, thread))]
    if len(guards) < len(stmt.body) or not all(ir.same(each.condition, guards[0].condition) for each in guards):
        return None
    inner = tuple(ir.Block("", each.then, location=each.location) for each in guards)
    return replace(guards[0], then=(replace(stmt, body=inner),))


def hoist_guards(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    def change(stmt: ir.Stmt) -> ir.Body | None:
        is_the_programs = isinstance(stmt, ir.For) and all(isinstance(each, ir.Block) for each in stmt.body)
        return (guard,) if is_the_programs and (guard := _guard_of(stmt, kernel.thread_var)) else None

    return replace(kernel, body=ir.rewrite(kernel.body, change))


def guard_last_trips(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    facts = context.facts(kernel)

    def relaxed(expr: ir.Expr, is_early: ir.Expr) -> ir.Expr:
        if ir.op_of(expr) in ("lt", "le") and {kernel.thread_var, *ir.free_vars(is_early)} <= ir.free_vars(expr):
            with facts.assuming(is_early):
                return ir.make("or", is_early, expr) if facts.proves(expr) else expr
        return ir.with_operands(expr, [relaxed(each, is_early) for each in ir.operands(expr)])

    def change(loop: ir.Stmt) -> ir.Body | None:
        if not isinstance(loop, ir.For) or not 1 < (trips := ir.value_of(loop.extent) or 0) <= _MOST_TRIPS:
            return None
        if all(root.scope != "global" for root in ir.roots_read(loop.body)):
            return (loop,)
        with facts.counting(loop.var, loop.extent):
            body = ir.map_exprs(loop.body, lambda expr: relaxed(expr, loop.var < trips - 1))
        return (descend_knowing(replace(loop, body=body), facts, change),)

    return replace(kernel, body=rewrite_knowing(kernel.body, facts, change)) if context.lanes > 1 else kernel
