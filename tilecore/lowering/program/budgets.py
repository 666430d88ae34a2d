"""Checks register budgets (`setmaxnreg`). A raise blocks until other warps free registers, so a wrong one hangs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ... import ir
from ...target import Target
from ..context import Context

_WARPS = 4  # a warpgroup, whose warps change their budget together


def registers_at_launch(kernel: ir.Kernel, target: Target) -> int:
    group = _WARPS * target.warp_size
    return target.block_registers // (max(kernel.min_blocks, 1) * -(-kernel.threads // group) * group) // 8 * 8


def _opening(body: ir.Body) -> Iterator[tuple[ir.Team, ir.Budget]]:
    """The budgets directly inside the last Fork's roles. No later Fork's code can run under those budgets."""
    for fork in [stmt for stmt in body if ir.contains([stmt], ir.Fork)][-1:]:
        for role in fork.body if isinstance(fork, ir.Fork) else ():
            assert isinstance(role, ir.Role)
            yield from ((role.team, stmt) for stmt in role.body if isinstance(stmt, ir.Budget))
            yield from _opening(role.body)
        for arm in ir.bodies_of(fork) if isinstance(fork, ir.If) else ():
            yield from _opening(arm)


def _why_not(kernel: ir.Kernel, budgets: list[tuple[ir.Team, ir.Budget]], context: Context) -> str | None:
    group, start = _WARPS * context.target.warp_size, registers_at_launch(kernel, context.target)
    members = [thread for team, _ in budgets for thread in team.members]
    if not context.options.allows("setmaxnreg"):
        return "they are turned off"
    if len(budgets) < len(ir.find(kernel.body, ir.Budget)):
        return "each must stand directly in a role of the kernel's last branch on the thread"
    if kernel.threads % group or not all(team.is_made_of(group) for team, _ in budgets):
        return f"only whole groups of {group} threads can have one"
    if len(set(members)) < len(members):
        return "some threads set theirs twice"
    if max(budget.registers for _, budget in budgets) <= start:
        return f"each thread can have {min(start, context.target.thread_registers)} registers without them"
    if (excess := sum((budget.registers - start) * team.size for team, budget in budgets)) > 0:
        return f"they come to {excess:,} registers more than the block has"
    return None


def check_budgets(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Keep the program's register budgets if they are valid together; otherwise drop them all, with a note."""
    asked = ir.find(kernel.body, ir.Budget)
    if not asked:
        return kernel
    budgets = list(_opening(kernel.body))
    if why := _why_not(kernel, budgets, context):
        context.note("teams", f"the register budgets have no effect: {why}", asked[0].location)
        return replace(kernel, body=ir.rewrite(kernel.body, lambda stmt: [] if stmt in asked else None))
    context.budgets |= {team: budget.registers for team, budget in budgets}
    return replace(kernel, min_blocks=max(kernel.min_blocks, 1))  # the assembler needs to know the count at launch
