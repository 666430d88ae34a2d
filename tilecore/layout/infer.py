"""Proposes layouts for a team's fragments and loops.

*Anchors* are layouts that are already fixed, such as a product's operands. They propagate to the loops that use those
fragments, and on to those loops' other fragments. The rest is chosen for fast access to memory. This never fails: where
the layouts cannot serve an access, lowering converts the fragment.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from .. import ir
from .choose import Usage, free_layout, spread_replicas
from .fit import from_thread_map, pull_back, push_forward
from .fragment import Layout
from .problem import Problem, Site, memory_accesses, weight_of

MOST_REPLICATED_ELEMENTS = 32  # a fragment that plain statements index is kept whole in each thread up to this size
MOST_SEEDED_SLOTS = 128  # a seed may give a fragment this many slots a thread, even if an even share is less

Seed = tuple[Site | ir.Buffer, Layout]  # a layout that the search imposes before any other choice, but after anchors


class Proposal:
    """Finds `fragments` and `loops`: for a team, the layout of each fragment and of each Parallel that uses one.

    The largest loops are settled first or, with `in_order`, the earliest, so that layouts follow the data flow.
    """

    def __init__(
        self, problem: Problem, anchors: Mapping[ir.Buffer, Layout], seeds: Sequence[Seed] = (), in_order: bool = False
    ) -> None:
        self.problem, self.seeds, self.in_order = problem, seeds, in_order
        self.fragments = dict(anchors)
        self.loops: dict[Site, Layout] = {}
        self.free_choices: list[tuple[Site | ir.Buffer, Usage]] = []
        self._reductions = list(problem.reductions)
        self._open = sorted(problem.loops, key=lambda loop: 0 if in_order else -loop.size)
        for loop in problem.loops:
            asked = from_thread_map(loop.stmt.thread_map, loop.extents) if loop.stmt.thread_map else None
            if loop.stmt.layout:
                self._settle(loop, loop.stmt.layout)
            elif asked and self._may_run_as(loop, asked):
                self._settle(loop, asked)
        for subject, layout in seeds:
            if isinstance(subject, ir.Buffer):
                self.fragments.setdefault(subject, layout)
            elif subject in self._open and self._may_run_as(subject, layout):
                self._settle(subject, layout)
        while self._project_reductions() or self._follow_a_fragment() or self._choose_freely():
            pass

    def _project_reductions(self) -> bool:
        ready = [each for each in self._reductions if each.src.buffer in self.fragments]
        for reduction in ready:
            self._reductions.remove(reduction)
            self.fragments[reduction.dst.buffer] = self.fragments[reduction.src.buffer].without_axis(reduction.axis)
        return bool(ready)

    def _follow_a_fragment(self) -> bool:
        """Settles the first open loop that can take the layout of a fragment which it indexes with all its axes."""
        for loop in self._open:
            if not loop.is_copy and (layouts := list(self.pulled_back(loop, in_full=True))):
                self._settle(loop, min(layouts, key=lambda layout: self._price(loop, layout)))
                return True
        return False

    def pulled_back(self, loop: Site, in_full: bool) -> Iterator[Layout]:
        """Layouts that run each iteration where a fragment holds its element. `in_full`: the use has all loop axes."""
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
                layout = layout and spread_replicas(layout, axis, loop.usage.vector)
            if layout and self._may_run_as(loop, layout) and use.is_served(layout, self.fragments[use.fragment]):
                yield layout

    def _may_run_as(self, loop: Site, layout: Layout) -> bool:
        # Padding can round a fitted digit up.
        return layout.threads <= self.problem.threads and (layout.replicas == 1 or loop.may_be_replicated)

    def _price(self, loop: Site, layout: Layout) -> float:
        """The iterations that each thread runs, and the elements that it would move to and from memory."""
        known = [(use, self.fragments[use.fragment]) for use in loop.uses if use.fragment in self.fragments]
        unserved = {use.fragment: held for use, held in known if not use.is_served(layout, held)}
        return layout.slots + sum(30 + 4 * held.slots for held in unserved.values())

    def _choose_freely(self) -> bool:
        """Chooses a layout for the largest loop or fragment that has none. Returns False if none is left."""
        problem = self.problem

        def is_open(fragment: ir.Buffer) -> bool:
            return fragment not in self.fragments and fragment not in problem.results

        def waits(loop: Site) -> bool:
            return any(use.fragment in problem.results and use.fragment not in self.fragments for use in loop.uses)

        self._open = [loop for loop in self._open if not loop.is_copy or is_open(loop.uses[0].fragment)]
        loop = max(self._open, key=lambda loop: (not waits(loop), loop.size, self._moves(loop)), default=None)
        fragment = max(filter(is_open, problem.fragments), key=lambda buffer: buffer.size, default=None)
        read_plainly = (use.fragment for site in problem.plain for use in site.uses)
        wanted = [each for each in read_plainly if is_open(each) and each.size <= MOST_REPLICATED_ELEMENTS]
        if wanted and (loop is None or loop.size <= wanted[0].size):
            self.fragments[wanted[0]] = Layout.replicated(wanted[0].static_shape, problem.threads)
        elif fragment is not None and (loop is None or fragment.size > loop.size or waits(loop)):
            last = max(len(fragment.shape) - 1, 0)
            self.fragments[fragment] = self._free(fragment, fragment.static_shape, Usage(last, 32, 4))
        elif loop is not None:
            layouts = [self._free(loop, loop.extents, loop.usage), *self.pulled_back(loop, in_full=False)]
            self._settle(loop, min(layouts, key=lambda layout: self._price(loop, layout)))
        return loop is not None or fragment is not None

    def _moves(self, loop: Site) -> float:
        trips = self.problem.trips(loop.unit)
        return max((weight_of(access, loop.stmt, trips) for access in memory_accesses(loop.stmt.body)), default=0)

    def _free(self, subject: Site | ir.Buffer, shape: tuple[int, ...], usage: Usage) -> Layout:
        usage = self.problem.usage_for(shape, usage)
        self.free_choices.append((subject, usage))
        return free_layout(shape, self.problem.threads, self.problem.target.warp_size, usage)

    def _settle(self, loop: Site, layout: Layout) -> None:
        self._open.remove(loop)
        if not loop.is_copy:
            self.loops[loop] = layout
        is_seed = any(subject is loop for subject, _ in self.seeds)
        for use in loop.uses:
            if use.fragment in self.fragments or use.fragment in self.problem.results:
                continue
            found = push_forward(layout, use.function, use.fragment.static_shape)
            # A loop over a small part of a fragment must not leave the rest of it to a few threads.
            most = max(2 * layout.slots, 4 * self.problem.even_share(use.fragment.static_shape), 16)
            most = max(most, MOST_SEEDED_SLOTS * is_seed)
            if found and found.threads <= self.problem.threads and found.slots <= most and use.is_served(layout, found):
                self.fragments[use.fragment] = found
