"""The input to layout inference: one team's loops, reductions and fragments, gathered once for all proposals."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from .. import ir
from ..target import Target
from .choose import Traffic, Usage, best_run
from .sites import (
    SerialLoops,
    Use,
    counted_accesses,
    loop_of,
    replication_is_safe,
    serial_loops,
    tally_updates,
    trips_of,
    uses_in,
)


def memory_accesses(body: Sequence[ir.Stmt]) -> list[ir.Access]:
    return [access for access in ir.accesses(body) if is_in_memory(access)]


def is_in_memory(access: ir.Access) -> bool:
    """Whether it indexes global or shared memory. A reducer's tally does not count: it should end up in registers."""
    in_memory = access.buffer.scope in ("global", "shared") and not isinstance(access.buffer, ir.Tally)
    return in_memory and bool(access.indices)


def _step(index: ir.Expr, variable: ir.Var) -> int:
    """The stride of `index` in `variable`: 4 for j in `4 * j + k`, and 1 if it is not evident."""
    op, children = ir.op_of(index), ir.operands(index)
    moving = [child for child in children if variable in ir.free_vars(child)]
    if len(moving) != 1 or op not in ("add", "mul"):
        return 1
    factor = max(abs(ir.value_of(child) or 1) for child in children) if op == "mul" else 1
    return int(factor) * _step(moving[0], variable)


def weight_of(access: ir.Access, loop: ir.Parallel, trips: int = 1) -> float:
    """How much an access matters to a layout.

    A broadcast, as of `gate[i]` in a loop over i and j, matters as much as others only if the loop runs ten times.
    """
    spanning = {variable for variable, extent in zip(loop.vars, loop.extents, strict=True) if ir.value_of(extent) != 1}
    used = ir.free_vars_of_all(access.indices or ())
    is_broadcast = not spanning <= used and used.isdisjoint(ir.vars_defined(ir.find(loop.body, ir.Let)))
    return (4 if access.buffer.scope == "global" else 1) * (min(trips / 10, 1) if is_broadcast else 1)


def usage_of(loop: ir.Parallel, target: Target) -> Usage:
    """Which axis of a loop runs along memory, global memory counting most, and how wide its accesses can be."""
    accesses = memory_accesses(loop.body)
    votes = [0.0] * len(loop.vars)
    steps: list[list[int]] = [[] for _ in loop.vars]
    stored: list[list[int]] = [[] for _ in loop.vars]
    for access, repeats in (each for each in counted_accesses(loop.body) if is_in_memory(each[0])):
        assert access.indices is not None
        moving = [axis for axis, variable in enumerate(loop.vars) if variable in ir.free_vars(access.indices[-1])]
        moving = [axis for axis in moving if ir.value_of(loop.extents[axis]) != 1]
        if moving:
            votes[moving[-1]] += weight_of(access, loop) * repeats * (1.1 if access.writes else 1)
            steps[moving[-1]].append(_step(access.indices[-1], loop.vars[moving[-1]]))
            if access.writes and access.buffer.scope == "global":
                stored[moving[-1]].append(max(1, target.vector_bytes * 8 // access.buffer.dtype.bits))
    axis = max(range(len(votes)), key=lambda axis: (votes[axis], ir.value_of(loop.extents[axis]) != 1, axis), default=0)
    # An iteration that takes four neighbours counts as one element of four times the width.
    bits = min((access.buffer.dtype.bits for access in accesses), default=32)
    bits *= math.gcd(*steps[axis], max(1, target.vector_bytes * 8 // bits)) if steps and steps[axis] else 1
    stored_vector = min(stored[axis], default=None) if stored else None
    return Usage(axis, bits, max(1, target.vector_bytes * 8 // bits), stored_vector=stored_vector)


@dataclass(frozen=True, eq=False)
class Site:
    """A parallel loop or copy that needs a layout. A plain statement counts as a loop of no axes in every thread."""

    unit: ir.Stmt
    stmt: ir.Parallel
    uses: tuple[Use, ...]
    serial: SerialLoops
    target: Target

    @cached_property
    def extents(self) -> tuple[int, ...]:
        return tuple(map(int, self.stmt.extents))

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    @property
    def is_copy(self) -> bool:
        """Whether the site copies between memory and a whole fragment, which works in any layout."""
        return isinstance(self.unit, ir.Copy)

    @cached_property
    def usage(self) -> Usage:
        return usage_of(self.stmt, self.target)

    @cached_property
    def moved_axis(self) -> int | None:
        """The axis of its fragment that runs along memory, if the loop moves a whole tile to or from there."""
        spanning = {var for var, extent in zip(self.stmt.vars, self.extents, strict=True) if extent > 1}
        if not any(spanning <= ir.free_vars_of_all(a.indices or ()) for a in memory_accesses(self.stmt.body)):
            return None
        along, whole = self.stmt.vars[self.usage.axis], (use for use in self.uses if use.fragment.size == self.size)
        return next((at for use in whole for at, index in enumerate(use.indices) if ir.same(index, along)), None)

    @cached_property
    def tallied_axes(self) -> set[int]:
        """The axes that the loop sums over into reducers. A sum over all axes costs the same in any layout: ignored."""
        kept = [ir.free_vars_of_all(update.indices) for update, _ in tally_updates(self.stmt.body, {})]
        kept = [used for used in kept if not used.isdisjoint(self.stmt.vars)]
        return {axis for axis, variable in enumerate(self.stmt.vars) for used in kept if variable not in used}

    @cached_property
    def may_be_replicated(self) -> bool:
        return not any(use.writes for use in self.uses) or replication_is_safe(self.stmt)


class Problem:
    def __init__(
        self,
        around: Mapping[ir.Stmt, tuple[ir.Stmt, ...]],
        team: ir.Team,
        thread: ir.Var,
        target: Target,
        traffic: Mapping[ir.Stmt, Sequence[Traffic]],
    ) -> None:
        """`around` has the team's `units`, and `traffic` their accesses to memory."""
        self.around, self.threads, self.target, self._traffic = around, team.size, target, traffic
        self.units = units = {unit: serial_loops(holders) for unit, holders in around.items()}
        # How many threads can shuffle together.
        self.warp = target.warp_size if team.is_made_of(target.warp_size) else 1
        self.reductions = [stmt for stmt in units if isinstance(stmt, ir.Reduce)]
        self.results = {reduction.dst.buffer for reduction in self.reductions}
        self.fragments = [buffer for buffer in ir.buffers_in(units) if buffer.scope == "fragment"]
        self.loops: list[Site] = []
        self.plain: list[Site] = []
        self._written_in = cache(lambda loop: ir.roots_written([loop]))
        for unit, serial in units.items():
            if isinstance(unit, ir.Reduce | ir.Gemm):
                continue
            is_loop = isinstance(unit, ir.Parallel | ir.Copy)
            loop = loop_of(unit) if isinstance(unit, ir.Copy) else unit
            if not isinstance(loop, ir.Parallel):
                loop = ir.Parallel((), (), (unit,), location=unit.location)
            if not all(isinstance(extent, int) for extent in loop.extents):
                continue  # its only fragments are a reducer's partial sums, which serve any thread
            uses = tuple(uses_in(loop.body, loop.vars, team.rank(thread), serial))
            if uses or any(tally_updates(loop.body, {})):
                (self.loops if is_loop else self.plain).append(Site(unit, loop, uses, serial, target))

    def trips(self, unit: ir.Stmt) -> int:
        return math.prod(map(trips_of, self.around[unit]))

    def changes(self, unit: ir.Stmt, fragment: ir.Buffer) -> int:
        """How often `unit` may see new values in the fragment: the trips of the enclosing loops that write it."""
        return math.prod(trips_of(loop) for loop in self.around[unit] if fragment in self._written_in(loop))

    def usage_for(self, shape: tuple[int, ...], usage: Usage) -> Usage:
        """Merges `usage` with that of all loops and reductions of this size, to which the layout will likely spread."""
        alike = [loop for loop in self.loops if loop.size == math.prod(shape)]
        narrowest = max([usage, *(loop.usage for loop in alike)], key=lambda each: each.vector)
        spanned = [axis for axis, extent in enumerate(shape) if extent > 1]
        sums = [(each.src.shape, each.axis, self.trips(each)) for each in self.reductions]
        sums += [(loop.extents, axis, self.trips(loop.unit)) for loop in alike for axis in loop.tallied_axes]
        reduced = [
            (spanned[sum(extent > 1 for extent in source[:axis])], trips)
            for source, axis, trips in sums
            if [extent for extent in source if extent > 1] == [shape[axis] for axis in spanned] and source[axis] > 1
        ]
        busiest = max((self.trips(loop.unit) for loop in alike), default=1)
        passes = max(busiest // max((trips for _, trips in reduced), default=busiest), 1)
        stored = min(filter(None, (loop.usage.stored_vector for loop in alike)), default=None)
        units = [loop.unit for loop in alike]
        traffic = [replace(each, repeats=self.trips(unit)) for unit in units for each in self._traffic.get(unit, ())]
        longest = replace(narrowest, stored_vector=stored).run
        vector = best_run(traffic, longest, narrowest.element_bits, self.target.warp_size)
        axes = tuple(sorted({axis for axis, _ in reduced}))
        moved = {loop.moved_axis for loop in alike if len(loop.extents) == len(shape) == 2}
        across = narrowest.vector if moved >= {0, 1} else 1
        return replace(narrowest, axis=usage.axis, vector=vector, reduced_axes=axes, passes=passes, across=across)

    def even_share(self, shape: Sequence[int]) -> int:
        return -(-math.prod(shape) // self.threads)
