"""Lets a pipelined loop's load into a fragment run ahead, by giving it a shared tile.

Left in place, such a load stalls each iteration for a whole trip to memory, behind the tiles that were just started.
And in a product's layout, a thread would load only a few bytes at a time.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ... import ir
from ...strategy import Decline
from ..analysis.boxes import has_whole_sectors
from ..analysis.latency import stages_against_latency
from ..analysis.streams import Stream, is_foreseeable_within, is_unsynchronised, survey_loads
from ..build import rewrite_knowing
from ..context import Context, may_add_streams, may_have_producer, queue_engines
from ..redirect import swap_buffers

_LEAST_RATIO = 16  # of a loop's tile to a staged load, which then hardly adds to the shared memory


def _fragment_loads(loop: ir.For, kernel: ir.Kernel) -> list[ir.Copy]:
    """The copies in the loop's own body that fill a whole fragment, and whose source is known an iteration early."""
    plain = (each for each in loop.body if isinstance(each, ir.Copy) and not each.strategy and each.var is None)
    whole = (each for each in plain if each.dst.is_whole and each.dst.buffer.base is None)
    loads = (each for each in whole if (each.src.buffer.scope, each.dst.buffer.scope) == ("global", "fragment"))
    return [each for each in loads if not kernel.starts_early and is_foreseeable_within(loop, each, kernel)]


def _bits(copy: ir.Copy) -> int:
    return math.prod(copy.src.shape) * copy.src.buffer.dtype.bits


def _has_a_vector_a_thread(copy: ir.Copy, context: Context) -> bool:
    return _bits(copy) >= 8 * context.target.vector_bytes * context.threads


def _is_only_an_operand(copy: ir.Copy, loop: ir.For, kernel: ir.Kernel) -> bool:
    """Whether the copy's fragment has no other use than as A or B of the loop's products."""
    fragment = copy.dst.buffer
    products = {each for each in ir.find(loop.body, ir.Gemm) if each.c.buffer.root is not fragment}
    uses = [(s, a) for s in ir.walk(kernel.body) for a in ir.own_accesses(s) if a.buffer.root is fragment]
    return all(access.buffer is fragment and (stmt is copy or stmt in products) for stmt, access in uses)


def share_loaded_operands(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Keeps an operand in shared memory, if it is loaded into a fragment only to be multiplied."""
    loops = (each for each in ir.find(kernel.body, ir.For) if each.stages and is_unsynchronised(each.body))
    loads = [
        copy
        for loop in loops
        for copy in _fragment_loads(loop, kernel)
        if copy.src.buffer.dtype == copy.dst.buffer.dtype and copy.dst.buffer not in kernel.layouts
        if copy.thread_map is None and _is_only_an_operand(copy, loop, kernel)
    ]
    if not loads or not may_add_streams(context):
        return kernel
    if not all(map(context.options.allows, ("schedules", "staged_fragments"))):
        return kernel
    twins = {copy.dst.buffer: replace(copy.dst.buffer, scope="shared", is_implicit=True) for copy in loads}
    found = survey_loads(replace(kernel, body=swap_buffers(kernel.body, twins)))
    streamed = {copy.dst.buffer for copy, each in found.items() if isinstance(each, Stream)}
    twins = {fragment: tile for fragment, tile in twins.items() if tile in streamed}
    for fragment in twins:
        why = "it is only loaded and multiplied"
        context.note("memory", f"the fragment {fragment.name} is kept in shared memory: {why}", fragment.location)
    return replace(kernel, body=swap_buffers(kernel.body, twins))


def stage_fragment_loads(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Sends a load through a new shared tile, which the planner pipelines along with the loop's other tiles."""
    queue = next(iter(queue_engines(context)), None)
    loops = (stmt for stmt in ir.find(kernel.body, ir.For) if stmt.stages > 1)
    loads: dict[ir.Stmt, ir.For] = {copy: loop for loop in loops for copy in _fragment_loads(loop, kernel)}
    if not queue or not loads or context.memory_pressure or context.queues_by_hand:
        return kernel
    if not all(map(context.options.allows, ("schedules", queue.name, "staged_fragments"))):
        return kernel
    has_producer = may_have_producer(context)
    starved = {loop for loop in loads.values() if stages_against_latency(loop, kernel, context)}
    streams = [each for each in survey_loads(kernel).values() if isinstance(each, Stream)]

    def change(copy: ir.Stmt) -> ir.Body | None:
        if copy not in loads or not isinstance(copy, ir.Copy):
            return None
        name, dtype = f"{copy.dst.buffer.name}_staged", copy.src.buffer.dtype
        tile = ir.Region.whole(ir.Buffer(name, copy.src.shape, dtype, "shared", is_implicit=True))
        beside = [_bits(each.copy) for each in streams if each.loop is loads[copy]]
        is_a_tile = has_whole_sectors(copy.src) and _has_a_vector_a_thread(copy, context)
        if beside and is_a_tile and ir.contains(loads[copy].body, ir.Gemm):
            context.shared_layouts[tile.buffer] = context.conflict_free(tile.buffer)
        elif not (loads[copy] in starved and _has_a_vector_a_thread(copy, context)):
            if has_producer or max(beside, default=0) < _LEAST_RATIO * _bits(copy):
                return None  # a producer may decline a small tile, which would then cost the loop two barriers
        start = replace(copy, dst=tile, thread_map=None)
        return None if isinstance(queue.start(start, context), Decline) else (start, replace(copy, src=tile))

    context.known = context.facts(kernel)
    return replace(kernel, body=rewrite_knowing(kernel.body, context.known, change))
