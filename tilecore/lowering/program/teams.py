"""Finds a program's teams: a branch on the thread index that holds tile operations or barriers becomes Roles."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from ... import ir
from ...errors import ProgramError
from ...layout.sites import is_tile_operation
from ..analysis.boxes import split
from ..analysis.signals import awaited, have_one_in_common, meetings, signalled, waits_at_a_meeting
from ..context import Context
from .own_boxes import by_each_thread, is_tile_atomic, values_in
from .variables import is_of_thread_alone


def _needs_a_team(body: Sequence[ir.Stmt]) -> bool:
    kinds = ir.Barrier | ir.Arrive | ir.Await | ir.Wait | ir.Budget
    return any(is_tile_operation(stmt) or isinstance(stmt, kinds) for stmt in ir.walk(body)) or bool(meetings(body))


def is_update(stmt: ir.Stmt, is_one_warp: bool = False) -> bool:
    """Whether it is an update such as `total[0] += sums[0]` that a team makes once, if its members agree on it."""
    if not isinstance(stmt, ir.Store) or stmt.buffer.scope not in ("global", "shared"):
        return False
    read = ir.roots_read([stmt])
    return stmt.buffer.root in read and (is_one_warp or any(root.scope == "fragment" for root in read))


def sides_of(condition: ir.Expr, thread: ir.Var, team: ir.Team) -> tuple[ir.Team, ir.Team]:
    """The members for which a condition on the thread alone holds, and the others."""
    members, holds = values_in(team, condition, thread)
    return ir.Team.of(members[holds.astype(bool)]), ir.Team.of(members[~holds.astype(bool)])


def within(body: ir.Body, thread: ir.Var, team: ir.Team) -> ir.Body:
    """The body with thread expressions folded where the team agrees: in threads 128 to 255, `thread // 128` is 1."""

    def fold(expr: ir.Expr) -> ir.Expr:
        if thread not in ir.free_vars(expr):
            return expr
        if is_of_thread_alone(expr, thread) and len(found := np.unique(values_in(team, expr, thread)[1])) == 1:
            return ir.const(int(found[0]), ir.dtype_of(expr))
        return ir.with_operands(expr, [fold(child) for child in ir.operands(expr)])

    return ir.map_exprs(body, fold)


def fork_of(arms: Iterable[tuple[ir.Team, ir.Body]], like: ir.Stmt) -> ir.Body:
    """A Fork of the arms. `elif` chains are flattened: the assembler sets a role's registers only in a flat chain."""
    roles: list[ir.Stmt] = []
    for team, body in arms:
        if len(body) == 1 and isinstance(body[0], ir.Fork):
            roles += body[0].body
        elif body and team.size:
            roles.append(ir.Role.of(str(team), team, body, body[0].location or like.location))
    return (ir.Fork(tuple(roles), location=like.location),) if roles else ()


def may_see_its_threads(stmt: ir.Stmt) -> bool:
    """Whether it matters which members run this. `check_uniform_operands` sees to that, and only then to `for_team`."""
    return isinstance(stmt, ir.Parallel) and (stmt.thread_map is not None or is_tile_atomic(stmt))


def for_team(stmt: ir.Stmt, team: ir.Team, context: Context) -> ir.Body:
    """A tile operation may need barriers, so if the team can have none, its largest part that can runs it instead."""
    if context.has_barrier(team):
        return (stmt,)
    warp = context.target.warp_size
    warps = [ir.Team.of(m for m in team.members if m // warp == n) for n in range(-(-team.end // warp))]
    whole = ir.Team.of(member for each in warps if each.size == warp for member in each.members)
    parts = [whole, *warps, ir.Team.span(team.first, 1)]
    part = max((each for each in parts if each.size and context.has_barrier(each)), key=lambda t: t.size)
    context.note("teams", f"{team} can have no barrier of their own, so {part} do this", stmt.location)
    return fork_of([(part, (stmt,))], stmt)


def _only_loops(stmt: ir.Stmt) -> ir.Body | None:
    if isinstance(stmt, ir.For | ir.While):
        return (stmt,)
    return None if ir.bodies_of(stmt) else ()


def _feed_each_other(first: ir.Stmt, second: ir.Stmt) -> bool:
    """Whether two Forks on disjoint threads must run concurrently: a loop or meeting in one waits for the next."""
    if not (isinstance(first, ir.Fork) and isinstance(second, ir.Fork)):
        return False
    teams = [role.team for role in (*first.body, *second.body) if isinstance(role, ir.Role)]
    if len(frozenset().union(*(team.members for team in teams))) < sum(team.size for team in teams):
        return False
    loops = ir.rewrite(first.body, _only_loops)
    must_meet = waits_at_a_meeting(first.body) and bool(meetings(second.body))
    return must_meet or have_one_in_common(awaited(loops), signalled(second.body))


def _last_jump(arm: ir.Body) -> ir.Body:
    return tuple(stmt for stmt in arm[-1:] if isinstance(stmt, ir.Jump))


def _comes_first(branch: ir.If) -> bool:
    """Whether a branch that ends in a jump must finish before what follows. One that waits is a concurrent role."""
    is_role = awaited([branch]) or waits_at_a_meeting([branch]) or ir.contains([branch], ir.Budget)
    jumps, ends = ir.find([branch], ir.Jump), [*_last_jump(branch.then), *_last_jump(branch.otherwise)]
    return not is_role and jumps == ends and any(buffer.scope != "local" for buffer in ir.buffers_in([branch]))


class _Finder:
    def __init__(self, kernel: ir.Kernel, context: Context) -> None:
        self._thread, self._context, self._block = kernel.thread_var, context, ir.Team.span(0, kernel.threads)

    def _is_static(self, term: ir.Expr) -> bool:
        return is_of_thread_alone(term, self._thread)

    def body(self, body: ir.Body, team: ir.Team) -> ir.Body:
        result: list[ir.Stmt] = []
        for position, stmt in enumerate(body):
            rest = body[position + 1 :]
            if isinstance(stmt, ir.If) and self._is_static(stmt.condition) and rest and _needs_a_team(rest):
                # After `if tx >= 128: return`, the rest is the other arm.
                if any(map(_last_jump, ir.bodies_of(stmt))) and _comes_first(stmt):
                    work = ir.map_bodies(stmt, lambda arm: arm[:-1] if _last_jump(arm) else arm)
                    return *result, *self.body((work, ir.map_bodies(stmt, _last_jump), *rest), team)
                if any(map(_last_jump, ir.bodies_of(stmt))):
                    then, otherwise = (arm if _last_jump(arm) else arm + rest for arm in ir.bodies_of(stmt))
                    return *result, *self._statement(replace(stmt, then=then, otherwise=otherwise), team)
            for new in self._statement(stmt, team):
                while result and _feed_each_other(result[-1], new):
                    new = ir.Fork((*ir.bodies_of(result.pop())[0], *ir.bodies_of(new)[0]), location=new.location)
                result.append(new)
        return tuple(result)

    def _statement(self, stmt: ir.Stmt, team: ir.Team) -> ir.Body:
        if isinstance(stmt, ir.Barrier):
            return (self._barrier(stmt, team),)
        if is_tile_operation(stmt):
            if own := by_each_thread(stmt, self._thread, team):
                return own
            return (stmt,) if may_see_its_threads(stmt) else for_team(stmt, team, self._context)
        if not ir.bodies_of(stmt):
            return (stmt,)
        needs_one = _needs_a_team([stmt])
        if not needs_one and not any(map(is_update, ir.walk([stmt]))):
            return (stmt,)
        if isinstance(stmt, ir.If) and any(map(self._is_static, terms := split(stmt.condition, "and", "bitand"))):
            return self._branch(stmt, terms, team, needs_one)
        return (ir.map_bodies(stmt, lambda inner: self.body(inner, team)),)

    def _branch(self, branch: ir.If, terms: list[ir.Expr], team: ir.Team, needs_a_team: bool) -> ir.Body:
        static, others = [*filter(self._is_static, terms)], [term for term in terms if not self._is_static(term)]
        inside, outside = sides_of(ir.all_of(static), self._thread, team)
        if not needs_a_team and inside.size <= 1:  # it only holds an update, which a lone thread makes once anyway
            return (branch,)
        taken = (replace(branch, condition=ir.all_of(others)),) if others else branch.then
        if not inside.size or not outside.size:
            return self.body(taken if inside.size else branch.otherwise, team)

        def arm(members: ir.Team, body: ir.Body) -> tuple[ir.Team, ir.Body]:
            return members, self.body(within(body, self._thread, members), members)

        if not others:
            return fork_of([arm(inside, taken), arm(outside, branch.otherwise)], branch)
        if not arm(inside, branch.otherwise)[1]:  # as in `if tx < 32 and flag: ... elif tx >= 32: ...`
            guarded = (replace(branch, condition=ir.all_of(others), otherwise=()),)
            return fork_of([arm(inside, guarded), arm(outside, branch.otherwise)], branch)
        # Test the uniform terms first: where they fail, the whole team takes the `else` arm.
        inner = replace(branch, condition=ir.all_of(static))
        return self.body((replace(branch, condition=ir.all_of(others), then=(inner,)),), team)

    def _barrier(self, barrier: ir.Barrier, team: ir.Team) -> ir.Barrier:
        everyone, context = self._block.size, self._context
        if team == self._block and barrier.waits and barrier.threads in (None, everyone):
            return ir.Barrier(location=barrier.location)
        is_bare = barrier.threads is None and ir.value_of(barrier.number) == 0
        if is_bare and (context.options.automatic_barriers or barrier.for_team):
            return barrier
        threads = barrier.threads or everyone
        is_plain = barrier.waits and isinstance(barrier.number, int) and threads <= team.size
        if not is_plain and "named_barriers" not in context.target.features:
            message = f"this barrier needs roles to run side by side, which they do not on {context.target.name}"
            raise ProgramError(message, barrier.location)
        if "named_barriers" not in context.target.features and context.target.warp_size > 1 and threads == team.size:
            return ir.Barrier(for_team=True, location=barrier.location)  # the whole block's barrier will stand in
        return replace(barrier, threads=threads)


def _refuse_partial_grid_barrier(body: ir.Body, block: ir.Team) -> None:
    """Refuse a T.sync_grid in a role, if other threads neither have one nor return. Thread 0 signals for its block."""
    own = [(r.team, s) for r in ir.find(body, ir.Role) for s in ir.walk(ir.rewrite(r.body, _without_roles))]
    calls = {stmt: team for team, stmt in own if isinstance(stmt, ir.Call) and stmt.name == "sync_grid"}
    gone = (team.members - {0} for team, stmt in own if isinstance(stmt, ir.Jump) and stmt.kind == "return")
    if calls and (absent := block.members.difference(*gone, *(team.members for team in calls.values()))):
        message = f"every thread of the block must call T.sync_grid, but no call is made by {ir.Team.of(absent)}"
        raise ProgramError(f"{message}; move it out of the role, or call it in each role", next(iter(calls)).location)


def _without_roles(stmt: ir.Stmt) -> ir.Body | None:
    return () if isinstance(stmt, ir.Fork) else None


def find_teams(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    body = _Finder(kernel, context).body(kernel.body, context.team)
    _refuse_partial_grid_barrier(body, context.team)
    return replace(kernel, body=body)


def as_branches(body: Iterable[ir.Stmt], thread: ir.Var, where: Callable[[ir.Role], bool]) -> ir.Body:
    """The body with a plain `if` for each role that `where` accepts, and a Block for each Fork."""

    def change(stmt: ir.Stmt) -> ir.Body | None:
        if isinstance(stmt, ir.Fork):
            return (ir.Block("", ir.rewrite(stmt.body, change), location=stmt.location),)
        if isinstance(stmt, ir.Role) and where(stmt):
            return (ir.If(stmt.team.holds(thread), ir.rewrite(stmt.body, change), location=stmt.location),)
        return None

    return ir.rewrite(body, change)
