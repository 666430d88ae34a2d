"""Computes both arms of a choice, where it would be assembled to a branch for each element, and no two would overlap.

- In `exp(x) if mask else 0`, masked elements get their exponential too.
- In `x - t if x > t else x + t if x < -t else 0`, or the same with `elif`, all three values are computed.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ... import ir
from ...ir.arith import DIVISIONS
from ..analysis.boxes import uncast
from ..analysis.masks import may_read_unmasked
from ..analysis.names import is_short
from ..build import as_store, rewrite_knowing
from ..context import Context

_CHEAP = "exp", "exp2"  # cheaper than the branch that would skip them
_TRIVIAL = "neg", "abs", "floor", "ceil", "isnan", "isinf"
_MOST_NODES = 64  # of a nest of choices, all of which each element then pays for


def _is_a_nest(expr: ir.Expr) -> bool:
    arms = ir.operands(expr)[1:] if ir.op_of(expr) == "select" else ()
    return any(ir.op_of(uncast(arm)) == "select" for arm in arms) and is_short(expr, _MOST_NODES)


def flatten_choices(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    facts = context.facts(kernel)

    def is_trivial(expr: ir.Expr) -> bool:
        """Whether it is a few instructions on floats in registers. Integers might overflow outside their arm."""
        op, children = ir.op_of(expr), ir.operands(expr)
        if op == "load":
            return ir.buffer_of(expr).scope == "local" and may_read_unmasked(expr, facts, context)
        if op in DIVISIONS and math.frexp(ir.value_of(children[1]) or 0)[0] != 0.5:
            return False
        if (op == "call" and ir.function_of(expr) not in _TRIVIAL) or (children and ir.dtype_of(expr).is_integer):
            return False
        return all(map(is_trivial, children))

    def change(stmt: ir.Stmt) -> ir.Body | None:
        store = as_store((stmt,)) if isinstance(stmt, ir.If | ir.Store) else None
        if store is None or not all(map(ir.is_index_arithmetic, store.indices)):
            return None
        lets: list[ir.Stmt] = []

        def flat(expr: ir.Expr, is_inside: bool) -> ir.Expr:
            if not (is_inside := is_inside or (_is_a_nest(expr) and is_trivial(expr))):
                is_sure = ir.op_of(expr) not in ("and", "or", "load", "select")
                return ir.with_operands(expr, [flat(each, False) for each in ir.operands(expr)]) if is_sure else expr
            if ir.op_of(expr) != "select":
                return ir.with_operands(expr, [flat(each, True) for each in ir.operands(expr)])
            parts = [ir.Let(ir.var("arm", ir.dtype_of(each)), flat(each, True)) for each in ir.operands(expr)[1:]]
            lets.extend(parts)
            return ir.make("select", ir.operands(expr)[0], *(each.var for each in parts))

        value = flat(store.value, False)
        return (ir.Block("", (*lets, replace(store, value=value))),) if lets else None

    return replace(kernel, body=rewrite_knowing(kernel.body, facts, change)) if context.lanes > 1 else kernel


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
