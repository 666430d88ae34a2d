"""Finds the loops that wait for memory most of the time, since a small grid gives an SM too little to load at once."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ... import ir
from ..context import Context
from .polling import may_wait_for_other_ctas, waits_for_other_ctas
from .streams import is_foreseeable_within

_BYTES_IN_FLIGHT = 32 << 10  # what an SM must be loading at any time to get its share of the memory's bandwidth
_MOST_CTAS = 8
_DYNAMIC_CTAS = 4  # assumed of a grid's dynamic axes. The rings are then small enough to cost a large grid little
_LEAST_TRIPS, _MOST_UNROLLED_TRIPS = 8, 32
MOST_GIVEN_STAGES = 4


def ctas_a_wave(context: Context, ctas_an_sm: int = 1) -> int:
    return context.options.persistent_blocks or context.target.sm_count * ctas_an_sm


def room_for_stages(kernel: ir.Kernel, context: Context) -> int:
    """The shared memory up to which a CTA may be given stages, without costing it the residency that it counts on.

    A grid that waits for itself fails or hangs unless all of it is resident. Clusters may leave some SMs unused.
    """
    target, ctas = context.target, math.prod(ir.value_of(each) or math.inf for each in kernel.grid)
    if ctas <= target.sm_count and kernel.cluster == (1, 1, 1):
        return target.shared_bytes
    return 0 if waits_for_other_ctas(kernel) else target.shared_bytes // max(kernel.min_blocks, 1)


def room_for_tiles(kernel: ir.Kernel, context: Context) -> int:
    """The part of that for tiles and their stages. The rest is for the epilogue's staging, and scratch."""
    return room_for_stages(kernel, context) * 7 // 8


def bytes_of(tiles: Iterable[ir.Buffer]) -> int:
    return sum(each.size * each.dtype.bits // 8 for each in tiles)


def ctas_for_an_sm(kernel: ir.Kernel, context: Context) -> int | None:
    """How many of the program's CTAs the busiest SM is likely to get in all. None if the grid is dynamic."""
    extents = [ir.value_of(each) for each in kernel.grid]
    return None if None in extents else max(-(-math.prod(extents) // ctas_a_wave(context)), 1)


def _is_long(loop: ir.For, least: int, kernel: ir.Kernel, context: Context) -> bool:
    """Whether it may take that many trips. One whose length the kernel works out, as for a ragged block, is not."""
    own = {*kernel.block_vars, *ir.vars_defined(kernel.body)}
    is_given = ir.is_index_arithmetic(loop.extent) and own.isdisjoint(ir.free_vars(loop.extent))
    return is_given and context.facts(kernel).bounds(loop.extent)[1] >= least


def stages_against_latency(loop: ir.For, kernel: ir.Kernel, context: Context) -> int:
    """How many stages a long loop with no product needs to keep its SM's loads going. 0 if other CTAs see to that."""
    loads = [each for each in loop.body if isinstance(each, ir.Copy) and each.src.buffer.scope == "global"]
    size = sum(math.prod(each.src.shape) * each.src.buffer.dtype.bits for each in loads) // 8
    vectors = size / (context.target.vector_bytes * kernel.threads)
    ctas = ctas_for_an_sm(kernel, context) or _DYNAMIC_CTAS * math.prod(ir.value_of(each) or 1 for each in kernel.grid)
    if ctas > _MOST_CTAS or vectors < 1 or ctas * size > _BYTES_IN_FLIGHT or ir.contains(loop.body, ir.Gemm):
        return 0
    # A short loop of one vector a thread is unrolled, and its loads are then in flight together.
    if not _is_long(loop, _LEAST_TRIPS if vectors > 1 else _MOST_UNROLLED_TRIPS + 1, kernel, context):
        return 0
    fills_tiles = all(each.dst.is_whole and each.dst.buffer.scope != "global" for each in loads)
    if not fills_tiles or not all(is_foreseeable_within(loop, each, kernel) for each in loads):
        return 0
    if kernel.starts_early or kernel.min_blocks > 1 or may_wait_for_other_ctas(kernel):
        return 0
    tiles = {each.root for each in ir.buffers_in(kernel.body) if each.scope == "shared" and not each.is_implicit}
    room = room_for_tiles(kernel, context) // ctas - bytes_of(tiles)
    stages = min(2 * _BYTES_IN_FLIGHT // ctas, room) // size
    return min(stages, MOST_GIVEN_STAGES) if stages > 1 and context.options.allows("deepen") else 0
