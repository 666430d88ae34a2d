"""Infers layouts, and converts fragments for the accesses that registers cannot serve.

Shuffles serve a read within a warp. Anything else goes through shared memory. Where possible, one copy there lasts for
a whole serial loop. Otherwise each statement moves only the part of the fragment that it accesses.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ... import ir
from ...errors import warn
from ...layout.cost import Conflict, Costs
from ...layout.infer import Proposal
from ...layout.problem import Problem, Site
from ...layout.search import infer
from ...layout.sites import Use, is_plain, is_tile_operation, replication_is_safe, team_within, teams_of_units, units
from ..analysis.boxes import stores_all
from ..context import Context, MemoryPressure
from ..redirect import Place, key_of_place, redirect
from .reducers import Promotion
from .shuffles import fetched
from .traffic import traffic_with_fragments
from .windows import Window

_LEAST_COST_WARNED_OF = 10_000  # instructions of a thread, which take some tens of microseconds


def infer_layouts(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    body = kernel.body
    for team in dict.fromkeys(teams_of_units(body, context.team).values()):
        proposal, conflicts = infer(_problem(body, team, context), context.layouts)
        if any(isinstance(buffer, ir.Tally) for buffer in ir.buffers_in(proposal.problem.units)):
            body = _with_partials_in_registers(body, proposal, team, context)
            proposal, conflicts = infer(_problem(body, team, context), context.layouts)
        context.layouts = proposal.fragments
        converter = _Converter(proposal, conflicts, context)
        body = converter.body(body, {})
        _warn_if_dominant(proposal, converter.spent, context)
    return replace(kernel, body=body)


def _problem(body: ir.Body, team: ir.Team, context: Context) -> Problem:
    own = {unit: holders for unit, holders in units(body).items() if team_within(holders, context.team) == team}
    return Problem(own, team, context.source.thread_var, context.target, traffic_with_fragments(body, own, context))


def _with_partials_in_registers(body: ir.Body, proposal: Proposal, team: ir.Team, context: Context) -> ir.Body:
    """Moves reducers' partial sums to registers.

    The loops that update reducers keep their layouts, as do their fragments. Layouts that follow from a sum are left to
    be inferred again.
    """
    layouts = {site.unit: layout for site, layout in proposal.loops.items()}
    own = proposal.problem.units
    elsewhere = ir.buffers_in(stmt for stmt in units(body) if stmt not in own)
    promotion = Promotion(team, context.source.thread_var, elsewhere, selects=not context.target.prefers_one_thread)
    instead = promotion.replacements(own, layouts)
    context.layouts |= promotion.layouts
    for site in proposal.loops:
        if any(access.atomic and isinstance(access.buffer, ir.Tally) for access in ir.accesses([site.unit])):
            context.layouts |= {use.fragment: proposal.fragments[use.fragment] for use in site.uses}
    body = ir.rewrite(body, instead.get)
    for access in ir.accesses(new for stmts in instead.values() for new in stmts):
        if access.atomic and isinstance(tally := access.buffer, ir.Tally):
            text = f"{tally.name} is updated by atomics in shared memory: its index does not follow the loop's layout"
            context.note("conversion", text, tally.location)
    return body


def _warn_if_dominant(proposal: Proposal, spent: Mapping[Conflict, float], context: Context) -> None:
    cost = sum(spent.values())
    if cost < _LEAST_COST_WARNED_OF or not context.ordinary or context.memory_pressure:
        return
    costs, worst = Costs(proposal.problem), max(spent, key=spent.__getitem__)
    if (share := cost / (cost + costs.of_work(proposal) + costs.of_the_rest())) > 0.5:
        warn(
            f"this indexes elements of {worst.fragment.name} that other threads hold. Passing fragments between "
            f"threads is estimated to take {share:.0%} of the kernel's time; index each fragment alike in all its "
            f"loops, or allocate {worst.fragment.name} with T.alloc_shared",
            worst.site.unit.location,
        )


class _Converter:
    """Gives a team's loops their layouts, and resolves its conflicts."""

    def __init__(self, proposal: Proposal, conflicts: Sequence[Conflict], context: Context) -> None:
        self._context, self._problem = context, proposal.problem
        self._layouts = {site.unit: layout for site, layout in proposal.loops.items()}
        self._shuffled: dict[ir.Stmt, list[Conflict]] = defaultdict(list)
        self._stored: dict[ir.Stmt, dict[ir.Buffer, Conflict]] = defaultdict(dict)
        self.spent: dict[Conflict, float] = {}  # the cost of each conversion that is repeated whenever its site runs
        for conflict in conflicts:
            if conflict.by_shuffles <= conflict.by_memory:
                self.spent[conflict] = conflict.by_shuffles
                self._shuffled[conflict.site.unit].append(conflict)
            else:
                self._stored[conflict.site.unit][conflict.fragment] = conflict

    def body(self, body: ir.Body, copies: Mapping[ir.Buffer, ir.Buffer]) -> ir.Body:
        """Converts a body. `copies` maps fragments to shared copies that last throughout an enclosing loop."""
        result: list[ir.Stmt] = []
        for stmt in body:
            if is_tile_operation(stmt) or is_plain(stmt):
                result += self._unit(stmt, copies)
                continue
            new = {
                fragment: self._lasting_copy(fragment, stmt)
                for fragment in self._steady(stmt)
                if fragment not in copies
            }
            written = ir.roots_written([stmt]) if new else set()
            result += [Window.whole(f).move(f, copy, stmt, self._context) for f, copy in new.items()]
            result.append(ir.map_bodies(stmt, partial(self.body, copies={**copies, **new})))
            result += [Window.whole(f).move(copy, f, stmt, self._context) for f, copy in new.items() if f in written]
        return tuple(result)

    def _steady(self, loop: ir.Stmt) -> list[ir.Buffer]:
        """The fragments whose shared copy can last the whole loop: it only reads them, or only uses the copy."""
        if not self._stored or not isinstance(loop, ir.For | ir.While):
            return []
        inside = units(loop.body)
        if self._context.memory_pressure >= MemoryPressure.SHORT_LIVES or ir.contains(loop.body, ir.Role):
            return []
        if ir.contains(loop.body, ir.Wait):  # a product that the program started may be complete only after that
            return []

        def is_all_moved(stmt: ir.Stmt, fragment: ir.Buffer) -> bool:
            conflict = self._stored.get(stmt, {}).get(fragment)
            mentions = sum(access.buffer is fragment for access in ir.accesses([stmt]))
            return not mentions or (conflict is not None and len(_moved(conflict)) == mentions)

        written = ir.roots_written(loop.body)
        fragments = dict.fromkeys(fragment for stmt in inside for fragment in self._stored.get(stmt, ()))
        return [f for f in fragments if f not in written or all(is_all_moved(stmt, f) for stmt in inside)]

    def _lasting_copy(self, fragment: ir.Buffer, loop: ir.Stmt) -> ir.Buffer:
        copy = Window.whole(fragment).new_tile(loop, self._context)
        self._context.scratch.remove(copy)  # it lasts from one iteration to the next
        return copy

    def _unit(self, stmt: ir.Stmt, lasting: Mapping[ir.Buffer, ir.Buffer]) -> ir.Body:
        new = (
            replace(stmt, layout=self._layouts[stmt])
            if isinstance(stmt, ir.Parallel) and stmt in self._layouts
            else stmt
        )
        fetches: list[ir.Stmt] = []
        places: dict[Hashable, Place] = {}
        for conflict in self._shuffled.get(stmt, ()):
            self._context.note(
                "conversion", f"{conflict.fragment.name} is read from other lanes by shuffles", stmt.location
            )
            for key, use in {key_of_place(use.fragment, use.indices): use for use in conflict.uses}.items():
                fetch, places[key] = fetched(conflict, use, self._context)
                fetches.append(fetch)
        if places:
            (new,) = redirect([new], lambda buffer, indices: places.get(key_of_place(buffer, indices)))
        if not (conflicts := self._stored.get(stmt)):
            return *fetches, new
        moved = [use for conflict in conflicts.values() for use in _moved(conflict)]
        return *fetches, *self._through_memory(new, next(iter(conflicts.values())).site, moved, lasting)

    def _through_memory(
        self, stmt: ir.Stmt, site: Site, moved: list[Use], lasting: Mapping[ir.Buffer, ir.Buffer]
    ) -> list[ir.Stmt]:
        """Copy fragments out, run the statement on the copies, and copy back those that it writes."""
        context, written = self._context, {use.fragment for use in site.uses if use.writes}
        counters = {loop.var for loop in self._problem.around[site.unit] if isinstance(loop, ir.For)}
        windows = {
            fragment: Window.whole(fragment)
            if fragment in lasting
            else Window.reached([use for use in moved if use.fragment is fragment], stmt, counters)
            for fragment in dict.fromkeys(use.fragment for use in moved)
        }
        copies = {f: lasting.get(f) or window.new_tile(stmt, context) for f, window in windows.items()}
        keys = {key_of_place(use.fragment, use.indices) for use in moved}

        def new_place(buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> Place | None:
            holds_loads = any(map(ir.loads_in, indices))  # which may have been redirected already, changing the key
            is_moved = buffer in copies and (holds_loads or key_of_place(buffer, indices) in keys)
            return (copies[buffer], windows[buffer].inside(indices)) if is_moved else None

        (new,) = redirect([stmt], new_place)
        in_registers = written - copies.keys()
        if isinstance(new, ir.Parallel) and new.layout.replicas > 1 and in_registers and not replication_is_safe(new):
            # Move the other written fragments too. The loop then writes no register, so only its first replica runs.
            others = [use for use in site.uses if use.fragment in in_registers]
            return self._through_memory(stmt, site, [*moved, *others], lasting)

        before, after = [], []
        for fragment, window in windows.items():
            how = ", once for the loop around" if fragment in lasting else ""
            part = "" if window.is_whole else f"a {' x '.join(map(str, window.shape))} part of "
            text = f"{part}{fragment.name} passes through shared memory to change its layout{how}"
            context.note("conversion", text, stmt.location)
            if fragment in lasting:
                continue
            if conflict := self._stored[site.unit].get(fragment):
                share = math.prod(window.shape) / fragment.size
                self.spent[conflict] = self._problem.trips(site.unit) * conflict.copies(share)
            if not stores_all(stmt, fragment) or fragment in ir.roots_read([stmt]):
                before.append(window.move(fragment, copies[fragment], stmt, context))
            if fragment in written:
                after.append(window.move(copies[fragment], fragment, stmt, context))
        return [*before, new, *after]


def _moved(conflict: Conflict) -> Sequence[Use]:
    """The uses to redirect to the shared copy: all if the site writes the fragment, else only those that need it."""
    uses = (use for use in conflict.site.uses if use.fragment is conflict.fragment)
    return [use for use in uses if conflict.is_written or use in conflict.uses or any(map(ir.loads_in, use.indices))]
