"""Pipelines a long loop that was written with one stage or none. Only streams run ahead, so no result changes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from ... import ir
from ..analysis.latency import MOST_GIVEN_STAGES, bytes_of, ctas_for_an_sm, room_for_tiles, stages_against_latency
from ..analysis.streams import Stream, survey_loads
from ..context import Context, may_add_streams, may_have_producer

_MOST_SHORT_TRIPS = 4  # a loop this short gains a few percent at best, and may lose more in occupancy
_LEAST_WARPS = 4  # beside fewer, a producer warp costs more than it gains
_FEW_CTAS = 8  # unless an SM has no more than these, and so waits for each load
_RING_BYTES = 48 << 10  # small tiles take more than two stages to hide a load's latency


def _long_loops(kernel: ir.Kernel, context: Context) -> list[ir.For]:
    """The long loops that have fewer than two stages, and no pipelined loop around or within them."""
    loops, facts = ir.find(kernel.body, ir.For), context.facts(kernel)
    for loop in loops:
        facts.bind_range(loop.var, loop.extent)
    nested = {inner for loop in loops if loop.stages for inner in ir.find(loop.body, ir.For)}
    return [
        loop
        for loop in loops
        if loop.kind == "serial" and loop.stages < 2 and loop not in nested
        if facts.bounds(loop.extent)[1] > _MOST_SHORT_TRIPS
        if not any(inner.stages or ir.contains(inner.body, ir.Copy) for inner in ir.find(loop.body, ir.For))
    ]


def _staged(body: ir.Body, stages: Mapping[ir.Var, int]) -> ir.Body:
    inner = (ir.map_bodies(stmt, lambda each: _staged(each, stages)) for stmt in body)
    return tuple(replace(s, stages=stages[s.var]) if isinstance(s, ir.For) and s.var in stages else s for s in inner)


def _stages_for_products(
    main: list[ir.For], streams: list[Stream], sizes: Mapping[ir.Var, int], context: Context
) -> dict[ir.For, int]:
    # A producer warp overlaps the loads of one stage already, and the planner deepens its rings where that pays.
    if main and may_have_producer(context):
        without_producer = {each.loop.var for each in streams if each.loop and each.why_not_from_the_start}
        main = [loop for loop in main if not loop.stages or loop.var in without_producer]
    return {loop: min(max(_RING_BYTES // sizes[loop.var], 2), MOST_GIVEN_STAGES) for loop in main if sizes[loop.var]}


def add_stages(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if kernel.barriers or context.queues_by_hand or ir.contains(kernel.body, ir.Role, ir.Barrier):
        return kernel  # its author has scheduled it
    if not may_add_streams(context):
        return kernel
    loops, has_warps = _long_loops(kernel, context), kernel.threads >= _LEAST_WARPS * context.target.warp_size
    is_small = (ctas_for_an_sm(kernel, context) or math.inf) <= _FEW_CTAS
    main = [loop for loop in loops if (has_warps or is_small) and ir.contains(loop.body, ir.Gemm)]
    starved = {loop: count for loop in loops if (count := stages_against_latency(loop, kernel, context))}
    if not (main or starved) or not all(map(context.options.allows, ("schedules", "deepen"))):
        return kernel
    found = survey_loads(replace(kernel, body=_staged(kernel.body, {loop.var: 2 for loop in (*main, *starved)})))
    streams, sizes = [each for each in found.values() if isinstance(each, Stream)], Counter[ir.Var]()
    for stream in streams:
        if stream.loop:
            sizes[stream.loop.var] += bytes_of([stream.copy.dst.buffer.root])
    added = _stages_for_products(main, streams, sizes, context) | starved
    body = _staged(kernel.body, {loop.var: count for loop, count in added.items()})
    used = bytes_of({each.root for each in ir.buffers_in(body) if each.scope == "shared"})
    used += sum((loop.stages - 1) * sizes[loop.var] for loop in ir.find(body, ir.For))
    if not added or used > room_for_tiles(kernel, context):
        return kernel
    for loop, count in added.items():
        context.note("schedule", f"deepen gives the loop {count} stages", loop.location)
    return replace(kernel, body=body)
