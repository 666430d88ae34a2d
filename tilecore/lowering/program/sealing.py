"""*Seals* divergent code: wraps it in Blocks, inside which no barrier is placed, as not all threads would arrive.

If such code needs barriers inside, its threads become a team of their own where they can. Else `lockstep.py` splits it.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial

from ... import ir
from ...errors import ProgramError
from ...layout.sites import is_tile_operation
from ..analysis.divergence import Divergence, escapes
from ..analysis.hazards import Hazards
from ..analysis.polling import as_scope, critical_section, polls_in
from ..analysis.signals import awaited, meetings
from ..context import Context
from .lockstep import Lockstep, Mask
from .teams import as_branches, fork_of, sides_of, within
from .variables import is_of_thread_alone


def _waits_for_others(body: ir.Body) -> bool:
    """Whether the body may wait for threads that run other code. In lockstep with them it would deadlock."""
    return bool(polls_in(body) or awaited(body))


def _is_team_barrier(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Barrier) and stmt.threads is None


class _Sealer:
    def __init__(self, kernel: ir.Kernel, context: Context) -> None:
        self._thread, self._context = kernel.thread_var, context
        self.divergence = Divergence(kernel, context.facts())
        self._kernel = kernel

    @cached_property
    def _hazards(self) -> Hazards:
        return Hazards(self._kernel, self.divergence.statements)

    def _has_hazards(self, body: ir.Body, team: ir.Team, mask: Mask = ()) -> bool:
        conditions = team.holds(self._thread), *mask
        return self._context.options.automatic_barriers and self._hazards.within(body, conditions)

    def with_teams(self, body: ir.Body, team: ir.Team) -> ir.Body:
        """Make roles of the outermost branches that need barriers and can have their own."""
        result: list[ir.Stmt] = []
        for position, stmt in enumerate(body):
            if stmt in self.divergence.exits and not isinstance(stmt, ir.Fork | ir.Role):
                return *result, *body[position:]
            if stmt in self.divergence.statements or is_tile_operation(stmt):
                result += self._as_roles(stmt, team) or (stmt,)
            else:
                own = stmt.team if isinstance(stmt, ir.Role) else team
                result.append(ir.map_bodies(stmt, partial(self.with_teams, team=own)))
        return tuple(result)

    def _as_roles(self, branch: ir.Stmt, team: ir.Team) -> ir.Body | None:
        if not isinstance(branch, ir.If) or not is_of_thread_alone(branch.condition, self._thread) or escapes(branch):
            return None
        arms = [*zip(sides_of(branch.condition, self._thread, team), ir.bodies_of(branch), strict=True)]
        if (
            any(buffer.scope == "fragment" for buffer in ir.buffers_in([branch]))  # which stay with the outer team
            or not all(self._context.has_barrier(own) for own, body in arms if body and own.size)
            or not self._has_hazards((branch,), team)
        ):
            return None
        return fork_of([(own, within(body, self._thread, own)) for own, body in arms if own.size], branch)

    def body(self, body: ir.Body, team: ir.Team, is_last: bool) -> ir.Body:
        """The body with its divergent statements sealed. `is_last` says that the kernel ends with this body."""
        result: list[ir.Stmt] = []
        for position, stmt in enumerate(body):
            rest = body[position + 1 :]
            if stmt in self.divergence.exits and (rest or not is_last or not isinstance(stmt, ir.Fork)):
                if not isinstance(stmt, ir.If) or stmt in self.divergence.statements:
                    return *result, *self._sealed(body[position:], team)
                # The rest of the body goes into both arms, so that it is sealed together with the return before it.
                then, otherwise = (self.body(arm + rest, team, is_last) for arm in ir.bodies_of(stmt))
                return *result, replace(stmt, then=then, otherwise=otherwise)
            if stmt in self.divergence.statements:
                if length := critical_section(body[position:]):
                    rest = body[position + length :]
                    before, section, after = as_scope(body[position : position + length], rest)
                    return *result, *before, *self._sealed(section, team), *after, *self.body(rest, team, is_last)
                result += self._sealed((stmt,), team)
            elif isinstance(stmt, ir.Fork):
                result += self._fork(stmt, team, is_last and not rest)
            elif isinstance(stmt, ir.Parallel | ir.Block):
                result.append(stmt)
            else:
                ends = is_last and not rest and isinstance(stmt, ir.If)
                result.append(ir.map_bodies(stmt, partial(self.body, team=team, is_last=ends)))
        return tuple(result)

    def _fork(self, fork: ir.Fork, team: ir.Team, is_last: bool) -> ir.Body:
        roles = [replace(r, body=self.body(r.body, r.team, is_last)) for r in fork.body if isinstance(r, ir.Role)]
        # In lockstep the whole team attends a role's meetings, which is right only if the other roles just exit.
        can_split = not _waits_for_others(fork.body) and sum(bool(meetings(role.body)) for role in roles) <= is_last
        split = [role for role in roles if can_split and not self._context.has_barrier(role.team)]
        kept = tuple(role for role in roles if role not in split)
        stepped = (new for role in split for new in self._in_step(role.body, team, [role.team.holds(self._thread)]))
        return *stepped, *([replace(fork, body=kept)] if kept else [])

    def _sealed(self, body: ir.Body, team: ir.Team) -> ir.Body:
        orders_itself = _waits_for_others(body)
        for stmt in ir.walk(body):
            if is_tile_operation(stmt) or (orders_itself and _is_team_barrier(stmt)):
                raise ProgramError(
                    "all threads of a team must reach a tile operation or a barrier together, but this one is under "
                    "a condition, in a loop or after a return that depends on more than the thread's index",
                    stmt.location,
                )
        body = as_branches(body, self._thread, lambda _: True)
        if not orders_itself and (any(map(_is_team_barrier, ir.walk(body))) or self._has_hazards(body, team)):
            return self._in_step(body, team, [])
        return (ir.Block("", body, location=body[0].location),)

    def _in_step(self, body: ir.Body, team: ir.Team, mask: Mask) -> ir.Body:
        def is_cut(stmt: ir.Stmt, mask: Mask) -> bool:
            holds_barriers = any(_is_team_barrier(s) or isinstance(s, ir.Fork | ir.Wait) for s in ir.walk([stmt]))
            return holds_barriers or bool(meetings([stmt])) or self._has_hazards((stmt,), team, mask)

        text = f"this is split, so that {team} can meet at barriers between its statements"
        self._context.note("teams", text, body[0].location)
        return Lockstep(team, self._context, is_cut, partial(self.divergence.varies, team=team)).run(body, mask)


def seal_divergent_code(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Afterwards all threads of a team take every branch and loop together, except inside a Block or a Parallel."""
    sealer = _Sealer(kernel, context)
    if not sealer.divergence.statements and not ir.contains(kernel.body, ir.Fork):
        return kernel
    if (body := sealer.with_teams(kernel.body, context.team)) != kernel.body:
        return seal_divergent_code(replace(kernel, body=body), context)
    return replace(kernel, body=sealer.body(kernel.body, context.team, True))
