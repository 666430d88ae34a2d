"""Pipelines a main loop that was written with one stage or none. Only streams run ahead, so no result changes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from ... import ir
from ..analysis.streams import Stream, survey_loads
from ..context import Context, may_have_producer, queue_engines

_MOST_SHORT_TRIPS = 4  # a loop this short gains a few percent at best, and may lose more in occupancy
_LEAST_WARPS = 4  # beside fewer, a producer warp costs more than it gains
_RING_BYTES, _MOST_STAGES = 48 << 10, 4  # small tiles take more than two stages to hide a load's latency
_MOST_SHARE = 7 / 8  # of the shared memory; the rest is left for the epilogue's staging tiles and for scratch


def _bytes(tile: ir.Buffer) -> int:
    return tile.size * tile.dtype.bits // 8


def _main_loops(kernel: ir.Kernel, context: Context) -> list[ir.For]:
    """The long loops of products that have fewer than two stages, and no pipelined loop around or within them."""
    loops, facts = ir.find(kernel.body, ir.For), context.facts(kernel)
    for loop in loops:
        facts.bind_range(loop.var, loop.extent)
    nested = {inner for loop in loops if loop.stages for inner in ir.find(loop.body, ir.For)}
    return [
        loop
        for loop in loops
        if loop.kind == "serial" and loop.stages < 2 and loop not in nested and ir.contains(loop.body, ir.Gemm)
        if facts.bounds(loop.extent)[1] > _MOST_SHORT_TRIPS
        if not any(inner.stages or ir.contains(inner.body, ir.Copy) for inner in ir.find(loop.body, ir.For))
    ]


def _staged(body: ir.Body, stages: Mapping[ir.Var, int]) -> ir.Body:
    inner = (ir.map_bodies(stmt, lambda each: _staged(each, stages)) for stmt in body)
    return tuple(replace(s, stages=stages[s.var]) if isinstance(s, ir.For) and s.var in stages else s for s in inner)


def add_stages(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if kernel.barriers or context.queues_by_hand or ir.contains(kernel.body, ir.Role, ir.Barrier):
        return kernel  # its author has scheduled it
    if context.memory_pressure or not context.options.automatic_barriers or not queue_engines(context):
        return kernel
    if kernel.threads < _LEAST_WARPS * context.target.warp_size or not ir.contains(kernel.body, ir.Gemm):
        return kernel
    main = _main_loops(kernel, context)
    if not main or not all(map(context.options.allows, ("schedules", "deepen"))):
        return kernel
    found = survey_loads(replace(kernel, body=_staged(kernel.body, {loop.var: 2 for loop in main}))).values()
    stage_bytes, without_producer = Counter[ir.Var](), set[ir.Var]()
    for stream in found:
        if isinstance(stream, Stream) and stream.loop:
            stage_bytes[stream.loop.var] += _bytes(stream.copy.dst.buffer.root)
            without_producer |= {stream.loop.var} if stream.why_not_from_the_start else set()
    # A producer warp overlaps the loads of one stage already, and the planner deepens its rings where that pays.
    if may_have_producer(context):
        main = [loop for loop in main if not loop.stages or loop.var in without_producer]
    main = [loop for loop in main if stage_bytes[loop.var]]
    stages = {loop.var: min(max(_RING_BYTES // stage_bytes[loop.var], 2), _MOST_STAGES) for loop in main}
    body = _staged(kernel.body, stages)
    used = sum(map(_bytes, {each.root for each in ir.buffers_in(body) if each.scope == "shared"}))
    used += sum((loop.stages - 1) * stage_bytes[loop.var] for loop in ir.find(body, ir.For))
    if not main or used > context.target.shared_bytes * _MOST_SHARE:
        return kernel
    for loop in main:
        context.note("schedule", f"deepen gives the loop {stages[loop.var]} stages", loop.location)
    return replace(kernel, body=body)
