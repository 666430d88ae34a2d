"""Lets a load run ahead though the loop then updates its tile in place. The load gets a tile that is only read:

T.copy(q[step * 64, 0], tile)               T.copy(q[step * 64, 0], tile_loaded)
for i, j in T.Parallel(64, 64):             for i, j in T.Parallel(64, 64):
    tile[i, j] *= scale                         tile[i, j] = tile_loaded[i, j]
                                                tile[i, j] *= scale
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ... import ir
from ..analysis.boxes import is_own_element
from ..analysis.streams import Stream, survey_loads
from ..context import Context, from_plugins

_Loads = dict[ir.Copy, tuple[ir.Copy, ir.Parallel]]  # for a copy: the new one, and the loop that updates its tile


def _updates(loop: ir.Parallel, tile: ir.Buffer) -> bool:
    """Whether the loop writes the tile, and each iteration touches only its own element."""
    own = [access for access in ir.accesses([loop]) if access.buffer.root is tile]
    is_own = all(a.buffer is tile and a.indices is not None and is_own_element(tile, a.indices, loop) for a in own)
    return is_own and any(access.writes for access in own)


def _candidates(body: ir.Body) -> Iterator[tuple[ir.Copy, ir.Parallel]]:
    for at, copy in enumerate(body):
        if not isinstance(copy, ir.Copy) or copy.src.buffer.scope != "global" or copy.dst.buffer.scope != "shared":
            continue
        tile = copy.dst.buffer
        users = (stmt for stmt in body[at + 1 :] if any(each.root is tile for each in ir.buffers_in([stmt])))
        is_plain = copy.dst.is_whole and copy.src.buffer.dtype == tile.dtype
        if is_plain and isinstance(first := next(users, None), ir.Parallel) and _updates(first, tile):
            yield copy, first


def _staged(kernel: ir.Kernel, loads: _Loads) -> ir.Kernel:
    instead: dict[ir.Stmt, ir.Stmt] = {}
    for old, (new, loop) in loads.items():
        first = ir.Store(old.dst.buffer, loop.vars, ir.load(new.dst.buffer, loop.vars), location=loop.location)
        (body,) = ir.bodies_of(instead.get(loop, loop))
        instead |= {old: new, loop: replace(loop, body=(first, *body))}
    return replace(kernel, body=ir.rewrite(kernel.body, lambda stmt: [instead[stmt]] if stmt in instead else None))


def stage_updated_tiles(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    loads: _Loads = {}
    for loop in (each for each in ir.find(kernel.body, ir.For) if each.stages > 1):
        for copy, update in _candidates(loop.body):
            loaded = replace(copy.dst.buffer, name=f"{copy.dst.buffer.name}_loaded", is_implicit=True)
            loads[copy] = replace(copy, dst=replace(copy.dst, buffer=loaded)), update
    # Under a hand schedule, other threads may read the tile between the copy and the update.
    is_by_hand = kernel.barriers or ir.contains(kernel.body, ir.Role) or not context.options.automatic_barriers
    if not loads or is_by_hand or context.memory_pressure or not from_plugins(context, "tilecore_load_engines"):
        return kernel
    if not all(map(context.options.allows, ("schedules", "staged_updates"))):
        return kernel
    found = survey_loads(_staged(kernel, loads))
    return _staged(kernel, {copy: load for copy, load in loads.items() if isinstance(found[load[0]], Stream)})
