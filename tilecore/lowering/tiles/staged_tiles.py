"""Lets a load run ahead though it converts, or the loop then updates its tile. It gets a tile that is only read:

T.copy(q[step * 64, 0], tile)               T.copy(q[step * 64, 0], tile_loaded)
for i, j in T.Parallel(64, 64):             for i, j in T.Parallel(64, 64):
    tile[i, j] *= scale                         tile[i, j] = tile_loaded[i, j]
                                                tile[i, j] *= scale

T.copy(wide[step * 64, 0], narrow)          T.copy(wide[step * 64, 0], narrow_loaded)
                                            T.copy(narrow_loaded, narrow)
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ... import ir
from ...strategy import Decline
from ..analysis.boxes import is_own_element
from ..analysis.streams import Stream, survey_loads
from ..build import rewrite_knowing
from ..context import Context, from_plugins, queue_engines

# For a copy: the new one, and the loop that updates its tile. There is no loop if the copy converts.
_Loads = dict[ir.Copy, tuple[ir.Copy, ir.Parallel | None]]


def _updates(loop: ir.Parallel, tile: ir.Buffer) -> bool:
    """Whether the loop writes the tile, and each iteration touches only its own element."""
    own = [access for access in ir.accesses([loop]) if access.buffer.root is tile]
    is_own = all(a.buffer is tile and a.indices is not None and is_own_element(tile, a.indices, loop) for a in own)
    return is_own and any(access.writes for access in own)


def _candidates(body: ir.Body) -> Iterator[tuple[ir.Copy, ir.Parallel | None]]:
    for at, copy in enumerate(body):
        if not isinstance(copy, ir.Copy) or copy.src.buffer.scope != "global" or copy.dst.buffer.scope != "shared":
            continue
        tile = copy.dst.buffer
        users = (stmt for stmt in body[at + 1 :] if any(each.root is tile for each in ir.buffers_in([stmt])))
        if not copy.dst.is_whole or tile.base is not None:
            continue
        if copy.src.buffer.dtype != tile.dtype:
            yield copy, None
        elif isinstance(first := next(users, None), ir.Parallel) and _updates(first, tile):
            yield copy, first


def _staged(kernel: ir.Kernel, loads: _Loads) -> ir.Kernel:
    instead: dict[ir.Stmt, ir.Body] = {}
    for old, (new, loop) in loads.items():
        if loop is None:
            instead[old] = new, ir.Copy(new.dst, old.dst, location=old.location)
            continue
        first = ir.Store(old.dst.buffer, loop.vars, ir.load(new.dst.buffer, loop.vars), location=loop.location)
        (body,) = ir.bodies_of(*instead.get(loop, (loop,)))
        instead |= {old: (new,), loop: (replace(loop, body=(first, *body)),)}
    return replace(kernel, body=ir.rewrite(kernel.body, instead.get))


def stage_loaded_tiles(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    loops = (each for each in ir.find(kernel.body, ir.For) if each.stages > 1)
    theirs = ir.written_by_peers(kernel.body)  # a peer's write may come between the load and what then fills the tile
    candidates = {copy: use for loop in loops for copy, use in _candidates(loop.body) if copy.dst.buffer not in theirs}
    engines = from_plugins(context, "tilecore_load_engines")
    # Under a hand schedule, other threads may read the tile between the copy and what then fills it.
    if not candidates or kernel.barriers or not context.options.automatic_barriers:
        return kernel
    if context.memory_pressure or not engines or not all(map(context.options.allows, ("schedules", "staged_updates"))):
        return kernel
    queues, has_roles = queue_engines(context), ir.contains(kernel.body, ir.Role)
    loads: _Loads = {}

    def consider(copy: ir.Stmt) -> None:
        if not isinstance(copy, ir.Copy) or copy not in candidates:
            return
        tile, update = copy.dst.buffer, candidates[copy]
        loaded = replace(tile, name=f"{tile.name}_loaded", dtype=copy.src.buffer.dtype, is_implicit=True)
        new = replace(copy, dst=replace(copy.dst, buffer=loaded))
        if update:
            is_staged = not has_roles  # another role may read the tile before the update
        else:  # a load through registers converts as it goes, so only a queue needs the second tile
            is_staged = any(not isinstance(each.start(new, context), Decline) for each in queues)
        if is_staged:
            loads[copy] = new, update

    context.known = context.facts(kernel)
    rewrite_knowing(kernel.body, context.known, consider)
    if not loads:
        return kernel
    found = survey_loads(_staged(kernel, loads))
    return _staged(kernel, {copy: load for copy, load in loads.items() if isinstance(found[load[0]], Stream)})
