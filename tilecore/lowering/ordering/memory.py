"""Assigns offsets in shared memory. Tiles whose live ranges do not overlap share their bytes."""

from __future__ import annotations

import math
from dataclasses import replace

from ... import ir
from ...errors import ProgramError
from ...layout.shared import flatten
from ..analysis.lives import Lives
from ..context import Context, MemoryPressure
from ..redirect import Place, redirect


class SharedMemoryExceeded(ProgramError):
    """Lowering catches this and retries at a higher `MemoryPressure`, until no level is left."""


def _allocate(kernel: ir.Kernel, context: Context) -> tuple[dict[ir.Buffer, int], int]:
    lives = Lives(kernel, context)
    order = {buffer.root: place for place, buffer in enumerate(ir.buffers_in(kernel.body))}
    sizes = {tile: context.shared_layout(tile).bytes for tile in lives.of}
    # Reuse costs barriers, so it is skipped for small totals, and for programs that place their own barriers.
    shares = context.options.automatic_barriers and sum(sizes.values()) > 4096
    offsets: dict[ir.Buffer, int] = {}
    # The tiles that the user's code is given go first, where their wide alignment needs no padding.
    for tile in sorted(lives.of, key=lambda tile: (not context.shared_layout(tile).is_lent, -sizes[tile], order[tile])):
        alignment, offset = context.shared_layout(tile).alignment, 0
        rivals = [other for other in offsets if not shares or lives.are_rivals(tile, other)]
        for other in sorted(rivals, key=offsets.__getitem__):
            if offset + sizes[tile] > offsets[other]:
                offset = max(offset, -(-(offsets[other] + sizes[other]) // alignment) * alignment)
        offsets[tile] = offset
    return offsets, max((offset + sizes[tile] for tile, offset in offsets.items()), default=0)


def plan_shared_memory(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    offsets, total = _allocate(kernel, context)
    while total > context.target.shared_bytes:
        by_size = sorted(offsets, key=lambda tile: -context.shared_layout(tile).bytes)
        addressed = {access.buffer.root for access in ir.accesses(kernel.body) if access.indices is None}
        movable = [tile for tile in by_size if tile in context.movable and tile not in addressed]
        if not (context.memory_pressure is MemoryPressure.EVICT and movable):
            own = [tile for tile in by_size if tile not in context.movable] or by_size
            sizes = ", ".join(f"{tile.name} {context.shared_layout(tile).bytes:,}" for tile in own[:6])
            raise SharedMemoryExceeded(
                f"the kernel needs {total:,} bytes of shared memory ({sizes}), but a block on {context.target.name} "
                f"can have {context.target.shared_bytes:,}; use smaller tiles",
                own[0].location or kernel.location,
            )
        kernel = _evicted(kernel, movable[0], context)
        offsets, total = _allocate(kernel, context)
    stored = {tile: context.shared_layout(tile).stored_bytes for tile in offsets}
    padded = {tile: size for tile, size in stored.items() if size * 8 > tile.size * tile.dtype.bits}
    return replace(kernel, offsets=offsets, padded=padded, shared_bytes=total)


def _evicted(kernel: ir.Kernel, tile: ir.Buffer, context: Context) -> ir.Kernel:
    """Move a tile that the compiler added to global memory, where each block gets a row of a workspace."""
    context.note("memory", f"{tile.name} does not fit shared memory, and is kept in global memory", tile.location)
    blocks, bits = math.prod(kernel.grid), -(-tile.size * tile.dtype.bits // 128) * 128
    blocks = blocks if ir.value_of(blocks) is None else ir.value_of(blocks)
    workspace = ir.Buffer(tile.name, (blocks, bits // tile.dtype.bits), tile.dtype, "global", location=tile.location)
    context.workspaces.append(workspace)
    views = {
        view: ir.Buffer(view.name, (blocks, bits // view.dtype.bits), view.dtype, "global", base=workspace)
        for view in ir.buffers_in(kernel.body)
        if view.base is tile
    }
    views[tile] = workspace
    block = flatten(kernel.block_vars[::-1], kernel.grid[::-1])

    def new_place(buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> Place | None:
        return (views[buffer], [block, flatten(indices, buffer.shape)]) if buffer in views else None

    # The workspace may be memory that the stream's previous kernel still uses, so this one must not start early.
    return replace(kernel, body=redirect(kernel.body, new_place), starts_early=False)
