"""Layout inference: anchors spread to their neighbours, and what is left is chosen for fast access to memory.

It never fails. Where the layouts that it finds cannot serve an access, lowering sends that access through memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from .. import ir
from ..target import Target
from .choose import Usage, free_layout, spread_replicas
from .fit import from_thread_map, pull_back, push_forward
from .fragment import Layout
from .sites import SerialLoops, Use, loop_of, replication_is_safe, uses_in

MOST_REPLICATED_ELEMENTS = 32  # a fragment that plain statements index is kept whole in each thread up to this size


@dataclass(frozen=True, eq=False)
class _Loop:
    stmt: ir.Parallel
    extents: tuple[int, ...]
    uses: tuple[Use, ...]
    is_copy: bool  # between memory and a whole fragment, which it serves in any layout

    @property
    def size(self) -> int:
        return math.prod(self.extents)


def memory_accesses(body: Sequence[ir.Stmt]) -> list[ir.Access]:
    return [access for access in ir.accesses(body) if access.buffer.scope in ("global", "shared") and access.indices]


def usage_of(loop: ir.Parallel, target: Target) -> Usage:
    """Which axis of a loop runs along memory, global memory counting most, and how wide its accesses can be."""
    accesses = memory_accesses(loop.body)
    votes = [0.0] * len(loop.vars)
    for access in accesses:
        assert access.indices is not None
        moving = [axis for axis, variable in enumerate(loop.vars) if variable in ir.free_vars(access.indices[-1])]
        moving = [axis for axis in moving if ir.value_of(loop.extents[axis]) != 1]
        if moving:
            votes[moving[-1]] += (4 if access.buffer.scope == "global" else 1) * (1.1 if access.writes else 1)
    axis = max(range(len(votes)), key=lambda axis: (votes[axis], ir.value_of(loop.extents[axis]) != 1, axis), default=0)
    bits = min((access.buffer.dtype.bits for access in accesses), default=32)
    return Usage(axis, bits, max(1, target.vector_bytes * 8 // bits))


class Inference:
    """Finds `fragments` and `loops`: for a team, the layout of each fragment and of each Parallel that uses one."""

    def __init__(
        self,
        units: Mapping[ir.Stmt, SerialLoops],
        team: ir.Team,
        thread: ir.Var,
        anchors: dict[ir.Buffer, Layout],
        target: Target,
    ) -> None:
        self.fragments = dict(anchors)
        self.loops: dict[ir.Parallel, Layout] = {}
        self._threads, self._target, rank = team.size, target, team.rank(thread)
        self._reductions: list[ir.Reduce] = []
        self._open: list[_Loop] = []
        self._read_plainly: list[ir.Buffer] = []
        for stmt, serial in units.items():
            if isinstance(stmt, ir.Reduce):
                self._reductions.append(stmt)
            elif isinstance(stmt, ir.Parallel | ir.Copy):
                loop = loop_of(stmt) if isinstance(stmt, ir.Copy) else stmt
                if uses := tuple(uses_in(loop.body, loop.vars, rank, serial)):
                    self._open.append(_Loop(loop, tuple(map(int, loop.extents)), uses, loop is not stmt))
            elif not isinstance(stmt, ir.Gemm):
                self._read_plainly += [use.fragment for use in uses_in([stmt], (), rank, serial)]
        self._open.sort(key=lambda loop: -loop.size)
        self._all_loops = list(self._open)
        self._results = {reduction.dst.buffer for reduction in self._reductions}
        self._all_fragments = [buffer for buffer in ir.buffers_in(units) if buffer.scope == "fragment"]
        self._run()

    def _run(self) -> None:
        for loop in list(self._open):
            asked = loop.stmt.thread_map and from_thread_map(loop.stmt.thread_map, loop.extents)
            if asked and self._may_run_as(loop, asked):
                self._settle(loop, asked)
        while self._project_reductions() or self._follow_a_fragment() or self._choose_freely():
            pass

    def _project_reductions(self) -> bool:
        ready = [each for each in self._reductions if each.src.buffer in self.fragments]
        for reduction in ready:
            self._reductions.remove(reduction)
            self.fragments[reduction.dst.buffer] = self.fragments[reduction.src.buffer].without_axis(reduction.axis)
        return bool(ready)

    def _follow_a_fragment(self) -> bool:
        """Give the largest loop that we can the layout of a fragment that it walks in full."""
        for loop in self._open:
            if not loop.is_copy and (layouts := list(self._pulled_back(loop, in_full=True))):
                self._settle(loop, min(layouts, key=lambda layout: self._price(loop, layout)))
                return True
        return False

    def _pulled_back(self, loop: _Loop, in_full: bool) -> Iterator[Layout]:
        for use in loop.uses:
            if use.fragment not in self.fragments or not use.function.is_enumerable:
                continue
            unused = [
                axis for axis, extent in enumerate(loop.extents) if extent > 1 and not use.function.uses_axis(axis)
            ]
            if bool(unused) == in_full:
                continue
            layout = pull_back(self.fragments[use.fragment], use.function, loop.extents)
            for axis in reversed(unused):
                layout = layout and spread_replicas(layout, axis, usage_of(loop.stmt, self._target).vector)
            if layout and self._may_run_as(loop, layout) and use.is_served(layout, self.fragments[use.fragment]):
                yield layout

    def _may_run_as(self, loop: _Loop, layout: Layout) -> bool:
        if layout.threads > self._threads:  # padding can round a fitted digit up
            return False
        return layout.replicas == 1 or not any(use.writes for use in loop.uses) or replication_is_safe(loop.stmt)

    def _price(self, loop: _Loop, layout: Layout) -> float:
        """The iterations that each thread runs, and the elements that it would move to and from memory."""
        known = [(use, self.fragments[use.fragment]) for use in loop.uses if use.fragment in self.fragments]
        unserved = {use.fragment: held for use, held in known if not use.is_served(layout, held)}
        return layout.slots + sum(30 + 4 * held.slots for held in unserved.values())

    def _choose_freely(self) -> bool:
        """Start afresh from the largest thing that is still open."""

        def is_open(fragment: ir.Buffer) -> bool:
            return fragment not in self.fragments and fragment not in self._results

        def waits(loop: _Loop) -> bool:
            return any(use.fragment in self._results and use.fragment not in self.fragments for use in loop.uses)

        self._open = [loop for loop in self._open if not loop.is_copy or is_open(loop.uses[0].fragment)]
        loop = max(self._open, key=lambda loop: (not waits(loop), loop.size, self._moves(loop)), default=None)
        fragment = max(filter(is_open, self._all_fragments), key=lambda buffer: buffer.size, default=None)
        wanted = [each for each in self._read_plainly if is_open(each) and each.size <= MOST_REPLICATED_ELEMENTS]
        if wanted and (loop is None or loop.size <= wanted[0].size):
            self.fragments[wanted[0]] = Layout.replicated(wanted[0].static_shape, self._threads)
        elif fragment is not None and (loop is None or fragment.size > loop.size or waits(loop)):
            last = max(len(fragment.shape) - 1, 0)
            self.fragments[fragment] = self._free(fragment.static_shape, Usage(last, 32, 4))
        elif loop is not None:
            free = self._free(loop.extents, usage_of(loop.stmt, self._target))
            layouts = [free, *self._pulled_back(loop, in_full=False)]
            self._settle(loop, min(layouts, key=lambda layout: self._price(loop, layout)))
        return loop is not None or fragment is not None

    @staticmethod
    def _moves(loop: _Loop) -> int:
        return max((1 + (access.buffer.scope == "global") for access in memory_accesses(loop.stmt.body)), default=0)

    def _free(self, shape: tuple[int, ...], usage: Usage) -> Layout:
        """The layout is likely to spread to everything of its size, so it is chosen to suit all of that."""
        alike = [usage_of(loop.stmt, self._target) for loop in self._all_loops if loop.size == math.prod(shape)]
        narrowest = max([usage, *alike], key=lambda each: each.vector)
        spanned = [axis for axis, extent in enumerate(shape) if extent > 1]
        reduced = {
            spanned[sum(extent > 1 for extent in each.src.shape[: each.axis])]
            for each in self._reductions
            if [extent for extent in each.src.shape if extent > 1] == [shape[axis] for axis in spanned]
            and each.src.shape[each.axis] > 1
        }
        usage = Usage(usage.axis, narrowest.element_bits, narrowest.vector, tuple(sorted(reduced)))
        return free_layout(shape, self._threads, self._target.warp_size, usage)

    def _settle(self, loop: _Loop, layout: Layout) -> None:
        self._open.remove(loop)
        if not loop.is_copy:
            self.loops[loop.stmt] = layout
        for use in loop.uses:
            if use.fragment in self.fragments or use.fragment in self._results:
                continue
            found = push_forward(layout, use.function, use.fragment.static_shape)
            if found and found.threads <= self._threads and use.is_served(layout, found):
                if not self._is_wasteful(found, layout):
                    self.fragments[use.fragment] = found

    def _is_wasteful(self, fragment: Layout, loop: Layout) -> bool:
        """A loop over a small part of a fragment must not leave the rest of it to a few threads."""
        even_share = -(-math.prod(fragment.shape) // self._threads)
        return fragment.slots > max(2 * loop.slots, 4 * even_share, 16)
