"""Writes out Lets, so that an index shows what it is made of: after `row = bx * 64 + i`, `x[row]` is a box of x."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from ... import ir

_MOST_NODES = 200  # writing out a chain of names that each use the last twice doubles it at every step


def is_short(value: ir.Expr, most_nodes: int = _MOST_NODES) -> bool:
    return next(islice(ir.subexpressions(value), most_nodes, None), None) is None


def with_names_written_out(body: ir.Body, most_nodes: int = _MOST_NODES) -> ir.Body:
    """The body with its Lets of index arithmetic inlined at any depth, but for those that would exceed `most_nodes`."""

    def visit(body: ir.Body, values: dict[ir.Var, ir.Expr]) -> list[ir.Stmt]:
        result = []
        for stmt in body:
            stmt = ir.map_operands(stmt, lambda expr: ir.substitute(expr, values))
            if isinstance(stmt, ir.Let) and ir.is_index_arithmetic(stmt.value) and is_short(stmt.value, most_nodes):
                values[stmt.var] = stmt.value
            else:
                result.append(ir.map_bodies(stmt, lambda inner: visit(inner, values)))
        return result

    return tuple(visit(body, {}))


class Names:
    """The Lets of a body whose values, loads included, can be worked out before the body runs."""

    def __init__(self, body: ir.Body) -> None:
        self.own, self._values = ir.vars_defined(body), dict[ir.Var, ir.Expr]()

    def written_out(self, expr: ir.Expr, loops: Sequence[ir.For]) -> ir.Expr | None:
        """The expression with no variable of the body's but the counters of `loops`, or None."""
        is_known = ir.free_vars(expr) & self.own <= {*self._values, *(each.var for each in loops)}
        return ir.substitute(expr, self._values) if is_known else None

    def bind(self, name: ir.Var, value: ir.Expr | None) -> None:
        self._values.pop(name, None)
        if value is not None and is_short(value):
            self._values[name] = value
