"""A fragment lives in the registers of one team. This picks the owner of a fragment that several teams use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from ... import ir
from ...errors import ProgramError
from ...layout.sites import is_tile_operation, teams_of_units
from ..analysis.boxes import stores_all
from ..analysis.carried import carries_any
from ..build import MOST_UNROLLED_SLOTS
from ..context import Context
from ..redirect import swap_buffers
from .teams import fork_of


def users_of_fragments(teams: Mapping[ir.Stmt, ir.Team]) -> dict[ir.Buffer, list[ir.Stmt]]:
    users = defaultdict(list)
    for stmt in teams:
        for root in dict.fromkeys(each.root for each in ir.buffers_in([stmt]) if each.scope == "fragment"):
            users[root].append(stmt)
    return users


def _can_move(stmt: ir.Stmt, thread: ir.Var) -> bool:
    """Whether a smaller team could run the statement with the same result."""
    if isinstance(stmt, ir.Store):
        return stmt.buffer.scope == "fragment" and thread not in ir.vars_used([stmt])
    return isinstance(stmt, ir.Reduce | ir.Copy) or (isinstance(stmt, ir.Parallel) and stmt.thread_map is None)


def _writes_all(stmt: ir.Stmt, fragment: ir.Buffer) -> bool:
    regions = (a.region for a in ir.own_accesses(stmt) if a.buffer.root is fragment and a.writes and a.region)
    return stores_all(stmt, fragment) or any(region.is_whole for region in regions)


def _with_private_fragments(fork: ir.Fork, users: Mapping[ir.Buffer, list[ir.Stmt]]) -> ir.Fork:
    """Give each role its own copy of a fragment that only this Fork uses, if each role begins by overwriting it."""
    inside = [set(ir.walk([role])) for role in fork.body]
    private = set()
    for fragment, stmts in users.items():
        by_arm = [own for arm in inside if (own := [stmt for stmt in stmts if stmt in arm])]
        if len(by_arm) < 2:
            continue
        if sum(map(len, by_arm)) == len(stmts) and not any(carries_any((role,), {fragment}) for role in fork.body):
            private.add(fragment)
        elif len(writers := [own for own in by_arm if any(_writes_all(stmt, fragment) for stmt in own)]) > 1:
            raise ProgramError(
                f"roles that run side by side both write all of {fragment.name}, which is one tile for the block; "
                "allocate one for each role",
                writers[1][0].location,
            )

    def with_twins(role: ir.Stmt) -> ir.Stmt:
        twins = {root: replace(root) for root in private}
        twins |= {view: replace(view, base=twins[view.root]) for view in ir.buffers_in([role]) if view.base in private}
        return swap_buffers([role], twins)[0]

    return replace(fork, body=(fork.body[0], *map(with_twins, fork.body[1:]))) if private else fork


def assign_fragments(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Move the block's work on a role's fragment, such as `T.clear(acc)` before the branch, into that role."""
    while forks := ir.find(kernel.body, ir.Fork):
        users = users_of_fragments(teams_of_units(kernel.body, context.team))
        changed = ((fork, _with_private_fragments(fork, users)) for fork in forks)
        instead: dict[ir.Stmt, ir.Body] = next(({old: (new,)} for old, new in changed if new is not old), {})
        if not instead:
            break
        kernel = replace(kernel, body=ir.rewrite(kernel.body, instead.get))
    if not forks:
        return kernel

    written = teams_of_units(kernel.body, context.team)
    teams, is_settled = dict(written), False
    while not is_settled:
        is_settled = True
        for fragment, stmts in users.items():
            owner = min((teams[stmt] for stmt in stmts), key=lambda team: team.size)
            outer = [stmt for stmt in stmts if teams[stmt] != owner]
            if (
                outer
                and fragment.size <= MOST_UNROLLED_SLOTS * owner.size
                and any(is_tile_operation(stmt) for stmt in stmts if stmt not in outer)
                and all(owner <= teams[stmt] and _can_move(stmt, kernel.thread_var) for stmt in outer)
            ):
                teams, is_settled = teams | dict.fromkeys(outer, owner), False

    def moved(stmt: ir.Stmt) -> ir.Body | None:
        if teams.get(stmt) == written.get(stmt):
            return None
        context.note("teams", f"this is left to {teams[stmt]}, which hold its fragments", stmt.location)
        return fork_of([(teams[stmt], (stmt,))], stmt)

    return replace(kernel, body=ir.rewrite(kernel.body, moved))
