"""An update such as `total[0] += sums[0]`, of memory by a fragment's element, is made once for the team.

A fragment is one tile for all its threads. So if they agree on the place too, this is a tile operation of one element,
and not a race.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from .. import ir
from .context import Context
from .divergence import Divergence
from .teams import for_team


def _is_update(stmt: ir.Stmt) -> bool:
    if not isinstance(stmt, ir.Store) or stmt.buffer.scope not in ("global", "shared"):
        return False
    read = ir.roots_read([stmt])
    return stmt.buffer.root in read and any(root.scope == "fragment" for root in read)


def update_once(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    outside_loops = ir.rewrite(kernel.body, lambda stmt: () if isinstance(stmt, ir.Parallel) else None)
    if not any(map(_is_update, ir.walk(outside_loops))):
        return kernel
    divergence = Divergence(kernel, context.facts())

    def visit(body: ir.Body, team: ir.Team) -> ir.Body:
        result: list[ir.Stmt] = []
        for position, stmt in enumerate(body):
            if _is_update(stmt) and not any(divergence.varies(expr, team) for expr in ir.exprs_of(stmt)):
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
