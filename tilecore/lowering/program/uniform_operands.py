"""Checks the operands of what is shared out among a team: any member may do a part, so all must give the same."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ... import ir
from ...errors import ProgramError
from ...layout.fit import from_thread_map
from ...layout.sites import carries_locals, outer_locals_written, reads_before_writing, units
from ..analysis.divergence import Divergence
from ..context import Context
from .own_boxes import is_fill_of_memory, where_it_may_differ
from .teams import for_team, may_see_its_threads


def _operands(loop: ir.Parallel, atomic: ir.Atomic, is_single: bool) -> list[ir.Expr]:
    """The values from outside the loop that decide the atomic's operand and, for a single element, its address."""
    if not is_single and loop.label != f"atomic {atomic.op} to {atomic.buffer.name}":
        return []
    exprs = [expr for stmt in ir.walk([loop]) for expr in ir.exprs_of(stmt)] if is_single else [atomic.value]
    private = [load for expr in exprs for load in ir.loads_in(expr) if ir.buffer_of(load).scope == "local"]
    return [*(ir.free_vars_of_all(exprs) - ir.vars_defined([loop])), *private]


def _after(loop: ir.Stmt, body: ir.Body) -> ir.Body | None:
    """What may run after the loop, in order; None if the body does not hold it."""
    for at, stmt in enumerate(body):
        if stmt is loop:
            return body[at + 1 :]
        if found := [rest for inner in ir.bodies_of(stmt) if (rest := _after(loop, inner)) is not None]:
            again = [ir.If(ir.var("repeats", "bool"), (stmt,))] * isinstance(stmt, ir.For | ir.While)
            return *found[0], *again, *body[at + 1 :]
    return None


def _is_read_later(written: set[ir.Buffer], rest: ir.Body) -> bool:
    scalars = {root for root in written if root.size == 1}  # a store to an array may leave its other elements
    return reads_before_writing(rest, set(scalars)) or any(
        reads_before_writing((s,), written - scalars) for s in units(rest)
    )


def _check_loop_layout(loop: ir.Parallel, team: ir.Team, varies: Callable[..., bool], kernel: ir.Kernel) -> None:
    """A `loop_layout` that cannot be followed is dropped, which is right only if any thread would do the same.

    Of its replicas, all but the first only update fragments.
    """
    assert loop.thread_map
    shape = tuple(ir.value_of(extent) for extent in loop.extents)
    layout = from_thread_map(loop.thread_map, shape) if None not in shape else None
    is_followed = layout is not None and layout.threads <= team.size
    if layout and is_followed and layout.replicas == 1:
        return
    others, written = [each for each in units(kernel.body) if each is not loop], set(outer_locals_written(loop))
    arrays = {root for root in written & ir.roots_written(others) if root.size > 1}  # may keep some earlier elements
    outer = {each for each in ir.roots_read(loop.body) - ir.roots_written(loop.body) if each.scope == "local"} | arrays
    private = [ir.load(root, [0] * len(root.shape)) for root in outer]
    given = (*(ir.vars_used([loop]) - ir.vars_defined([loop])), *private)
    only_fills = is_followed and all(root.scope in ("fragment", "local") for root in ir.roots_written(loop.body))
    exchanges = any(call.name.startswith(("shuffle", "ballot", "match_any")) for call in ir.find(loop.body, ir.Call))
    leaves_values = carries_locals(loop) or _is_read_later(written, _after(loop, kernel.body) or ())
    if exchanges or leaves_values or (any(map(varies, given)) and not only_fills):
        raise ProgramError(
            f"this loop depends on which thread runs it, but its loop_layout cannot be followed by {team}. That takes "
            "constant extents, no replicas, and a thread that is a sum of digits of the indices, such as "
            "`i % 4 * 32 + j // 8`",
            loop.location,
        )


def check_uniform_operands(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Refuse a tile atomic whose operand may differ among the threads, and a needed, unusable `loop_layout`.

    The exception is an atomic other than `add`, such as a max or min, on a single element: each thread then does its
    own. So does each fill its own box, if the boxes may differ.
    """
    if not any(may_see_its_threads(stmt) or is_fill_of_memory(stmt) for stmt in ir.walk(kernel.body)):
        return kernel
    divergence = Divergence(kernel, context.facts())

    def change(stmt: ir.Stmt, team: ir.Team) -> ir.Body | None:
        if isinstance(stmt, ir.Role):
            return (replace(stmt, body=ir.rewrite(stmt.body, partial(change, team=stmt.team))),)
        if is_fill_of_memory(stmt) and (own := where_it_may_differ(stmt, partial(divergence.varies, team=team))):
            context.note("teams", "each thread does this fill for itself, since their boxes may differ", stmt.location)
            return own
        if not (isinstance(stmt, ir.Parallel) and may_see_its_threads(stmt)):
            return (stmt,) if stmt in divergence.statements else None
        if stmt.thread_map:
            placed = for_team(stmt, team, context)
            runners = next((role.team for role in ir.find(placed, ir.Role)), team)
            _check_loop_layout(stmt, runners, partial(divergence.varies, team=team), kernel)
            return placed
        atomic, is_single = ir.find(stmt.body, ir.Atomic)[0], all(ir.value_of(extent) == 1 for extent in stmt.extents)
        if not any(divergence.varies(operand, team) for operand in _operands(stmt, atomic, is_single)):
            return for_team(stmt, team, context)
        if is_single and atomic.op != "add":
            return ir.substitute_in(stmt.body, dict.fromkeys(stmt.vars, 0))
        name = atomic.buffer.name
        raise ProgramError(
            f"T.atomic_{atomic.op} on a tile of {name} is made once for all threads, but they may differ in "
            f"what it is given; for each thread to make its own, name an element, as in `{name}[0]`",
            stmt.location,
        )

    return replace(kernel, body=ir.rewrite(kernel.body, partial(change, team=context.team)))
