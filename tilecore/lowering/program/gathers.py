"""Binds the inner loads of `a[b[c[i]]]` to names. A bounds check repeats its index, so each level multiplies code."""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from ..build import after_lets
from ..context import Context

_MOST_DEPTH = 2  # `a[b[i]]` stays one statement, which the passes that look for copies can match


def _depth(expr: ir.Expr) -> int:
    is_guarded = ir.op_of(expr) == "load" and ir.buffer_of(expr).scope == "global"
    return is_guarded + max(map(_depth, ir.operands(expr)), default=0)


def _is_deep(expr: ir.Expr) -> bool:
    return len(ir.loads_in(expr)) > _MOST_DEPTH and _depth(expr) > _MOST_DEPTH


def _flattened(stmt: ir.Stmt) -> ir.Body | None:
    if not any(map(_is_deep, ir.exprs_of(stmt))):
        return None
    lets: list[ir.Stmt] = []

    def named(name: str, value: ir.Expr, when: ir.Expr | None) -> ir.Var:
        variable = ir.var(name, ir.dtype_of(value))
        value = value if when is None else ir.make("select", when, value, ir.const(0, ir.dtype_of(value)))
        lets.append(ir.Let(variable, value, location=stmt.location))
        return variable

    def visit(expr: ir.Expr, when: ir.Expr | None, is_index: bool) -> ir.Expr:
        """Bind the loads in the indices of `expr` to names. The program evaluates `expr` only if `when` holds."""
        op, children = ir.op_of(expr), ir.operands(expr)
        if not ir.loads_in(expr):
            return expr
        if op in ("select", "and", "or"):
            test = named("test", visit(children[0], when, is_index), when)
            failed = ir.make("not", test)
            sides = zip(children[1:], (failed if op == "or" else test, failed), strict=False)
            chosen = [visit(side, own if when is None else ir.all_of([when, own]), is_index) for side, own in sides]
            return ir.make(op, test, *chosen)
        expr = ir.with_operands(expr, [visit(child, when, is_index or op == "load") for child in children])
        return named(ir.buffer_of(expr).name, expr, when) if op == "load" and is_index else expr

    new = ir.map_bodies(stmt, lambda body: ir.rewrite(body, _flattened))
    new = ir.map_operands(new, lambda expr: visit(expr, None, False) if _is_deep(expr) else expr)
    return after_lets(lets, new)


def flatten_gathers(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    return replace(kernel, body=ir.rewrite(kernel.body, _flattened))
