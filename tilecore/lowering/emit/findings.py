"""Finds what memory accesses waste, for `explain()`: bank conflicts, narrow accesses and half-used sectors.

It looks at the addresses of the first warp in each loop's first iteration.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ... import ir
from ...errors import Location
from ...layout.choose import SECTOR_BYTES, SECTOR_CYCLES
from ...layout.sites import trips_of
from ..context import Context

_BANKS, _BANK_BYTES = 32, 4
_USUAL_SIZE = 4096  # of a dynamic size or stride


@dataclass(frozen=True)
class _Access:
    buffer: ir.Buffer
    writes: bool
    size: int  # the bytes that a lane moves at once
    addresses: np.ndarray  # of each lane, in bytes
    is_active: np.ndarray
    location: Location | None
    trips: int


def _own_accesses(stmt: ir.Stmt) -> Iterator[tuple[ir.Buffer, ir.Expr, int, bool]]:
    """Yields (buffer, offset, bytes per lane, writes). A shared Ref of unknown width is assumed to move 16 bytes."""
    for access in ir.own_accesses(stmt):
        if access.buffer.scope in ("shared", "global") and access.indices:
            yield access.buffer, access.indices[0], access.buffer.dtype.bytes, access.writes
    for ref in ir.operands_of(stmt):
        if not isinstance(ref, ir.Ref) or not ref.indices or ref.buffer.scope not in ("shared", "global"):
            continue
        if isinstance(stmt, ir.Move):
            yield ref.buffer, ref.indices[0], min(stmt.count * ref.buffer.dtype.bits // 8, 16), "w" in ref.mode
        elif isinstance(stmt, ir.Call) and stmt.name == "copy_async":
            yield ref.buffer, ref.indices[0], stmt.constants[0], "w" in ref.mode
        elif ref.buffer.scope == "shared":
            yield ref.buffer, ref.indices[0], 16, "w" in ref.mode


class _FirstWarp:
    def __init__(self, kernel: ir.Kernel, context: Context) -> None:
        self._thread, self.lanes = kernel.thread_var, np.arange(min(context.target.warp_size, kernel.threads))
        tensors = (each for each in context.program.parameters if isinstance(each, ir.Buffer))
        sizes = {size: _USUAL_SIZE for tensor in tensors for size in tensor.dynamic_sizes}
        self._values: dict[ir.Var, Any] = defaultdict(np.int64, {**sizes, self._thread: self.lanes})
        self.trips: dict[Location | None, int] = defaultdict(int)  # of each line's busiest statement
        self._addresses = ir.free_vars_of_all(context.raw_addresses.values())

    def _evaluate(self, expr: ir.Expr) -> Any:
        """The value in each lane, or None if it depends on data. A variable, such as a stage index, counts as 0."""
        expr = ir.map_loads(expr, lambda buffer, indices: None if indices else ir.const(0, buffer.dtype))
        if not ir.is_index_arithmetic(expr):
            return None
        with np.errstate(divide="ignore"):
            return np.broadcast_to(ir.evaluate(expr, self._values), self.lanes.shape)

    def accesses(self, body: ir.Body, is_active: np.ndarray, outer: Location | None, trips: int) -> Iterator[_Access]:
        for stmt in body:
            location = stmt.location or outer
            self.trips[location] = max(self.trips[location], trips)
            if isinstance(stmt, ir.Let) and (value := self._evaluate(stmt.value)) is not None:
                self._values[stmt.var] = value
            for buffer, index, size, writes in _own_accesses(stmt):
                if (offsets := self._evaluate(index)) is not None:
                    yield _Access(buffer, writes, size, offsets * buffer.dtype.bits // 8, is_active, location, trips)
            if isinstance(stmt, ir.Role):
                outer_threads = self._values[self._thread]
                own = self._values[self._thread] = self.lanes + stmt.first // len(self.lanes) * len(self.lanes)
                yield from self.accesses(stmt.body, np.isin(own, sorted(stmt.team.members)), location, trips)
                self._values[self._thread] = outer_threads
                continue
            taken = self._evaluate(stmt.condition) if isinstance(stmt, ir.If) else None
            for side, inner in enumerate(ir.bodies_of(stmt)):
                here = is_active if taken is None else is_active & (taken.astype(bool) ^ bool(side))
                if not (side and isinstance(stmt, ir.If) and self._has_fallback(stmt)):
                    yield from self.accesses(inner, here if here.any() else is_active, location, trips * trips_of(stmt))

    def _has_fallback(self, branch: ir.If) -> bool:
        """Whether its `else` is the scalar code for a tensor's edge, or for an address that is not aligned."""
        is_move = isinstance(next(iter(branch.then), None), ir.Move)
        return is_move or not self._addresses.isdisjoint(ir.free_vars(branch.condition))


def _ways(access: _Access) -> int:
    """The degree of the bank conflict. Lanes are served 128 bytes at a time, and one word is broadcast for free."""
    together = _BANKS * _BANK_BYTES // max(access.size, _BANK_BYTES)
    starts = range(0, len(access.addresses), together)
    phases = (access.addresses[at : at + together][access.is_active[at : at + together]] for at in starts)
    return max(int(np.bincount(np.unique(each // _BANK_BYTES) % _BANKS, minlength=1).max()) for each in phases)


def _sectors(access: _Access) -> tuple[int, int]:
    """How many 32-byte sectors a warp touches, and the fewest that could hold its bytes."""
    starts = np.unique(access.addresses[access.is_active])
    return len(np.unique(starts // SECTOR_BYTES)), -(-len(starts) * access.size // SECTOR_BYTES)


def _note_tensor(access: _Access, context: Context) -> None:
    touched, least = _sectors(access)
    spread = "coalesced" if touched <= least + 1 else f"a warp touches {touched} sectors where {least} would do"
    verb, unit = "written" if access.writes else "read", "byte" + "s" * (access.size > 1)
    text = f"{access.buffer.name} is {verb} {access.size} {unit} at a time, {spread}"
    if access.size < context.target.vector_bytes:
        why = context.narrow.get((access.buffer.root, access.location), "a thread takes no more neighbours than that")
        text += f"; no wider, since {why}"
    waste = max(touched - least - 1, 0) * SECTOR_CYCLES + ((access.buffer.root, access.location) in context.narrow)
    context.note("access", text, access.location, waste)


def note_findings(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Note bank conflicts and global access patterns, then multiply every note's `waste` by its line's trip count."""
    if context.target.warp_size == 1 or kernel.threads == 1:
        return kernel
    warp = _FirstWarp(kernel, context)
    worst: dict[tuple[Location | None, str], int] = defaultdict(int)
    busiest: dict[tuple[Location | None, ir.Buffer, bool], _Access] = {}
    for access in warp.accesses(kernel.body, np.ones(len(warp.lanes), bool), kernel.location, 1):
        if access.buffer.scope == "shared":
            worst[access.location, access.buffer.name] = max(worst[access.location, access.buffer.name], _ways(access))
        elif access.buffer.root not in context.workspaces:
            known = busiest.setdefault(key := (access.location, access.buffer, access.writes), access)
            busiest[key] = max(known, access, key=lambda each: each.trips * each.size)
    for (location, name), ways in worst.items():
        if ways > 1:
            context.note("banks", f"{ways}-way conflict in {name}", location, ways - 1)
    for access in busiest.values():
        _note_tensor(access, context)
    context.notes[:] = [replace(note, waste=note.waste * max(warp.trips[note.location], 1)) for note in context.notes]
    return kernel
