"""Decides whether divergent code needs barriers inside it for its memory accesses to happen in program order."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from ... import ir
from ...ir.effects import roots_changed
from .footprints import Clashes, Footprint, footprints, started_by_hand
from .polling import reached


def _places(
    body: ir.Body, around: tuple[tuple[ir.Stmt, int], ...] = ()
) -> Iterator[tuple[ir.Access, tuple[object, ...]]]:
    """Each access, with the statements that hold it and which of their bodies it is in."""
    for stmt in body:
        yield from ((access, (*around, (stmt, -1))) for access in ir.own_accesses(stmt))
        for side, inner in enumerate(ir.bodies_of(stmt)):
            yield from _places(inner, (*around, (stmt, side)))


class Hazards:
    def __init__(self, kernel: ir.Kernel, diverging: set[ir.Stmt]) -> None:
        self._clashes, self._diverging = Clashes(kernel, kernel.threads), diverging
        self._by_hand = started_by_hand(kernel.body)
        self._written, self._body = roots_changed(kernel.body), kernel.body

    @cached_property
    def _data(self) -> set[ir.Var | ir.Buffer]:
        """Memory, and the names and local arrays that hold anything computed from it."""
        return reached({each.root for each in ir.buffers_in(self._body) if each.scope != "local"}, self._body)

    def _are_steered_by_data(self, first: ir.Access, second: ir.Access) -> bool:
        """Whether they have different indices, of which one was computed from memory."""
        indices = (*(first.indices or ()), *(second.indices or ()))
        used = {*ir.free_vars_of_all(indices), *(ir.buffer_of(x).root for each in indices for x in ir.loads_in(each))}
        is_same = [*map(ir.key_of, first.indices or ())] == [*map(ir.key_of, second.indices or ())]
        return not is_same and not used.isdisjoint(self._data)

    def within(self, body: ir.Body, conditions: tuple[ir.Expr, ...]) -> bool:
        """Whether the body needs a barrier inside. `conditions` are known to hold for the threads that run it."""
        written = ir.roots_written(body)
        found = [f for f in footprints(body, {}, conditions) if f.access not in self._by_hand]
        has_fences = any(f.access.acquires or f.access.releases for f in found)
        found = [f for f in found if f.root in written or (has_fences and (f.access.atomic or f.root in self._written))]
        places = dict(_places(body)) if found else {}
        return any(
            (earlier.root is later.root or has_fences)
            and self._between(earlier, later, places[earlier.access], places[later.access])
            for position, later in enumerate(found)
            for earlier in found[: position + 1]
        )

    def _between(self, earlier: Footprint, later: Footprint, ours: Any, theirs: Any) -> bool:
        is_fenced = earlier.is_fenced_from(later) and not self._clashes.are_by_one_thread(earlier, later)
        if not is_fenced and not (earlier.root is later.root and earlier.conflicts_with(later)):
            return False
        common = [(a[0], a[1], b[1]) for a, b in zip(ours, theirs, strict=False) if a[0] is b[0]]
        if any(isinstance(s, ir.If) and {a, b} == {0, 1} and s in self._diverging for s, a, b in common):
            return False  # the two arms run side by side
        loops = [stmt for stmt, _, _ in common if isinstance(stmt, ir.For | ir.While) and not is_one_access(stmt)]
        if ours[-1] == theirs[-1] and not loops:
            return False
        if is_fenced:
            return True
        # A barrier in a loop whose trip count differs among threads costs a vote in each iteration. `out[i] = ...` in a
        # strided loop must not pay that just because no proof was found. So there, global accesses are ordered only if
        # they provably clash, or if their indices depend on loaded data.
        if (clash := self._clashes.between(earlier, later)) is not None:
            return clash
        if earlier is later or (later.root.scope == "global" and not self._diverging.isdisjoint(loops)):
            return self._are_steered_by_data(earlier.access, later.access)
        return True


def is_one_access(loop: ir.Stmt) -> bool:
    """Whether this is a vectorised loop of a single store, which counts as one wide access."""
    is_wide = isinstance(loop, ir.For) and loop.kind == "vectorized" and len(loop.body) == 1
    return is_wide and isinstance(ir.bodies_of(loop)[0][0], ir.Store)
