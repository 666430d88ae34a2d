"""Keeps a shared tile in registers, if no thread needs another's elements of it.

    for k in range(n):
        T.copy(keys[k, 0], key)                         # now a load straight into registers
        for i, j in T.Parallel(4, 128):
            products[i, j] = query[i, j] * key[j]       # no barrier before or after
        T.reduce_sum(products, scores)

A fragment means the same as a shared tile, so this changes no result but for the order of a reduction.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace

from ... import ir
from ...layout.sites import loop_of
from ..analysis.pressure import has_free_layouts
from ..context import Context
from ..redirect import swap_buffers

# The registers of a thread that all the fragments together may take. A kernel of products has low occupancy anyway.
_BESIDE_PRODUCTS, _ELSEWHERE = 224, 64


def _follows_the_loop(access: ir.Access, loop: ir.Parallel) -> bool:
    """Whether each index is a whole axis of the loop, in order. A read may leave axes out, as `key[j]` does."""
    extents = [ir.value_of(each) for each in loop.extents]
    if access.indices is None or access.atomic or None in extents:
        return False
    if access.writes and math.prod(extents) != access.buffer.size:
        return False
    axes = zip(loop.vars, extents, strict=True)  # an iterator: each index is looked for after the previous one's axis
    used = (pair for pair in zip(access.indices, access.buffer.static_shape, strict=True) if pair[1] > 1)
    return all(any(ir.same(index, var) and size == extent for var, extent in axes) for index, size in used)


def _is_a_stalling_load(stmt: ir.Stmt, loop: ir.For | None, context: Context) -> bool:
    """Whether this loads at most a vector a thread, in a loop with no pipeline and no product to hide its barriers."""
    if not (isinstance(stmt, ir.Copy) and stmt.src.buffer.scope == "global" and stmt.var is None and loop):
        return False
    bits = math.prod(stmt.dst.shape) * stmt.dst.buffer.dtype.bits
    is_small = bits <= 8 * context.target.vector_bytes * context.threads
    return is_small and loop.stages <= 1 and not ir.contains(loop.body, ir.Gemm)


def _better_shared(body: ir.Body, loop: ir.For | None, context: Context) -> Iterator[ir.Buffer]:
    """The tiles that threads exchange, or that give a tensor wider accesses than a fragment's layout might."""
    for stmt in body:
        if ir.bodies_of(stmt) and not isinstance(stmt, ir.Parallel):
            yield from (access.buffer.root for access in ir.own_accesses(stmt))
            around = stmt if isinstance(stmt, ir.For) and not (loop and loop.stages > 1) else loop
            for inner in ir.bodies_of(stmt):
                yield from _better_shared(inner, around, context)
            continue
        accesses = list(ir.accesses([stmt]))
        is_staging = any(a.buffer.scope == "global" for a in accesses) and not _is_a_stalling_load(stmt, loop, context)
        for access in (each for each in accesses if each.buffer.scope == "shared"):
            if isinstance(stmt, ir.Parallel):
                is_private = _follows_the_loop(access, stmt)
            else:
                is_private = isinstance(stmt, ir.Copy | ir.Reduce) and bool(access.region and access.region.is_whole)
            if is_staging or not is_private:
                yield access.buffer.root


def _crossed(body: ir.Body, held: set[ir.Buffer]) -> set[ir.Buffer]:
    """Those of `held` with an axis that loops and reductions tie to both the rows and the columns of one loop.

    `g` in `p[i, j] = g[i] - g[j]` is one. In registers, it would have to pass between threads.
    """
    tied: dict[Hashable, set[Hashable]] = {}  # the axes of buffers, and loop variables, that must be laid out alike

    def tie(*nodes: Hashable) -> None:
        merged = set(nodes).union(*(tied.get(each, ()) for each in nodes))
        tied.update(dict.fromkeys(merged, merged))

    loops = [*ir.find(body, ir.Parallel), *map(loop_of, ir.find(body, ir.Copy))]
    for loop in loops:
        for access in (each for each in ir.accesses(loop.body) if each.buffer in held):
            for axis, index in enumerate(access.indices or ()):
                tie((access.buffer, axis), *(each for each in loop.vars if ir.same(index, each)))
    for reduction in ir.find(body, ir.Reduce):
        kept = [axis for at, axis in enumerate(reduction.src.axes) if at != reduction.axis]
        for ours, theirs in zip(kept, reduction.dst.axes, strict=False):
            tie((reduction.src.buffer, ours), (reduction.dst.buffer, theirs))
    twice = [each for loop in loops for each in loop.vars if len(tied.get(each, set()) & set(loop.vars)) > 1]
    return {node[0] for each in twice for node in tied[each] if isinstance(node, tuple)}


def _repeated(body: ir.Body) -> set[ir.Buffer]:
    """The tiles that serial loops work out, and larger parallel loops read. Each replica would repeat those loops."""
    loops = [each for each in ir.find(body, ir.Parallel) if all(isinstance(n, int) for n in each.extents)]
    costly = ir.roots_written(inner for each in loops for inner in ir.find(each.body, ir.For, ir.While))
    read = ((root, math.prod(each.extents)) for each in loops for root in ir.roots_read(each.body) & costly)
    return {root for root, iterations in read if root.scope == "shared" and root.size < iterations}


def keep_tiles_in_registers(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    buffers = ir.buffers_in(kernel.body)
    stay = {*_better_shared(kernel.body, None, context), *kernel.layouts, *(each.root for each in buffers if each.base)}
    stay |= _repeated(kernel.body)
    tiles = [each for each in buffers if each.scope == "shared" and each.root not in stay]
    if not tiles or not has_free_layouts(kernel, context):
        return kernel
    fragments = {each.root for each in buffers if each.scope == "fragment"}
    crossed = _crossed(kernel.body, {*tiles, *fragments})
    if not (tiles := [each for each in tiles if each not in crossed]):
        return kernel
    held = {*tiles, *fragments}
    registers = _BESIDE_PRODUCTS if ir.contains(kernel.body, ir.Gemm) else _ELSEWHERE
    room = min(registers * kernel.threads, context.target.block_registers * 7 // 8 // max(kernel.min_blocks, 1))
    if sum(each.size * each.dtype.bits for each in held) > 32 * room or not context.options.allows("private_tiles"):
        return kernel
    if context.falls_back("tiles_in_shared"):
        return kernel
    for tile in tiles:
        why = "no thread needs another's elements"
        context.note("memory", f"the shared tile {tile.name} is kept in registers: {why}", tile.location)
    return replace(kernel, body=swap_buffers(kernel.body, {tile: replace(tile, scope="fragment") for tile in tiles}))
