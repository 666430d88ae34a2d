"""Computes the exponential in `exp(x) if mask else 0` for masked elements too.

In the arm of a select it is assembled to a branch for each element, and no two of them overlap.
"""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from ..analysis.masks import may_read_unmasked
from ..build import rewrite_knowing
from ..context import Context

_CHEAP = "exp", "exp2"  # cheaper than the branch that would skip them


def speculate_exponentials(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    facts = context.facts(kernel)

    def may_run(arm: ir.Expr) -> bool:
        nodes = list(ir.subexpressions(arm))
        calls = {ir.function_of(each) for each in nodes if ir.op_of(each) == "call"}
        if not calls or not calls.issubset(_CHEAP) or any(ir.op_of(each) == "div" for each in nodes):
            return False
        return all(may_read_unmasked(load, facts, context) for load in ir.loads_in(arm))

    def change(stmt: ir.Stmt) -> ir.Body | None:
        if not isinstance(stmt, ir.Store):
            return None
        lets: list[ir.Stmt] = []

        def named(arm: ir.Expr) -> ir.Expr:
            lets.append(let := ir.Let(ir.var("unmasked", ir.dtype_of(arm)), arm, location=stmt.location))
            return let.var

        def visit(expr: ir.Expr) -> ir.Expr:
            if ir.op_of(expr) == "select":
                condition, *arms = ir.operands(expr)
                if any(ir.dtype_of(each).is_float for each in ir.subexpressions(condition)):
                    return expr  # a test of the data may fail in whole warps, which the branch then spares
                return ir.make("select", condition, *(named(arm) if may_run(arm) else arm for arm in arms))
            is_sure = ir.op_of(expr) not in ("and", "or", "load")
            return ir.with_operands(expr, [visit(each) for each in ir.operands(expr)]) if is_sure else expr

        value = visit(stmt.value)
        return (ir.Block("", (*lets, replace(stmt, value=value))),) if lets else None

    body = rewrite_knowing(kernel.body, facts, change) if context.lanes > 1 else kernel.body
    return kernel if body == kernel.body or context.falls_back("masks_in_place") else replace(kernel, body=body)
