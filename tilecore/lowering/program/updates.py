"""Runs a team-uniform update of memory, such as `total[0] += sums[0]`, once instead of once per thread.

That applies in two cases: the update reads a fragment, which is one tile for the team; or it is in a role within one
warp, where programs count on all lanes loading before any stores. Anywhere else each thread runs it, and they race.
"""

from __future__ import annotations

from collections.abc import Iterator, Set
from dataclasses import replace
from functools import partial

from ... import ir
from ..analysis.divergence import Divergence
from ..context import Context
from .teams import for_team, is_update

_WARP = 32


def _updates(body: ir.Body, fragments: Set[ir.Buffer], is_one_warp: bool = False) -> Iterator[ir.Stmt]:
    for stmt in body:
        if is_update(stmt, is_one_warp or (isinstance(stmt, ir.Store) and stmt.buffer.root in fragments)):
            yield stmt
        elif isinstance(stmt, ir.Role):
            yield from _updates(stmt.body, fragments, stmt.team.size > 1 and stmt.team.is_within(_WARP))
        elif not isinstance(stmt, ir.Parallel):
            yield from (each for inner in ir.bodies_of(stmt) for each in _updates(inner, fragments, is_one_warp))


def update_once(kernel: ir.Kernel, context: Context, fragments: Set[ir.Buffer] = frozenset()) -> ir.Kernel:
    """`fragments` are the shared tiles that the program declared as fragments."""
    if not (updates := set(_updates(kernel.body, fragments))):
        return kernel
    divergence = Divergence(kernel, context.facts())

    def visit(body: ir.Body, team: ir.Team) -> ir.Body:
        result: list[ir.Stmt] = []
        for position, stmt in enumerate(body):
            if stmt in updates and not any(divergence.varies(expr, team) for expr in ir.exprs_of(stmt)):
                once = ir.Parallel((ir.var("i"),), (1,), (stmt,), label="one update", location=stmt.location)
                result += for_team(once, team, context)
            elif isinstance(stmt, ir.Parallel) or stmt in divergence.statements:
                result.append(stmt)
            else:
                own = stmt.team if isinstance(stmt, ir.Role) else team
                result.append(ir.map_bodies(stmt, partial(visit, team=own)))
            if stmt in divergence.exits and not isinstance(stmt, ir.Role):
                return *result, *body[position + 1 :]
        return tuple(result)

    return replace(kernel, body=visit(kernel.body, context.team))
