"""Double-buffers a main loop that was written with one stage or none. Only streams run ahead, so no result changes."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

from ... import ir
from ..analysis.streams import Stream, survey_loads
from ..context import Context, queue_engines

_STAGES = 2
_MOST_SHORT_TRIPS = 4  # a loop this short gains a few percent at best, and may lose more in occupancy
_MOST_SHARE = 7 / 8  # of the shared memory; the rest is left for the epilogue's staging tiles and for scratch


def _is_main_loop(loop: ir.For, facts: ir.Facts) -> bool:
    is_long = facts.bounds(loop.extent)[1] > _MOST_SHORT_TRIPS
    has_inner = any(each.stages or ir.contains(each.body, ir.Copy) for each in ir.find(loop.body, ir.For))
    return loop.kind == "serial" and is_long and not has_inner and ir.contains(loop.body, ir.Gemm)


def _staged(body: ir.Body, counters: Set[ir.Var]) -> ir.Body:
    inner = (ir.map_bodies(stmt, lambda each: _staged(each, counters)) for stmt in body)
    return tuple(replace(s, stages=_STAGES) if isinstance(s, ir.For) and s.var in counters else s for s in inner)


def add_stages(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    is_by_hand = kernel.barriers or context.queues_by_hand or ir.contains(kernel.body, ir.Role, ir.Barrier)
    if is_by_hand or context.memory_pressure or not context.options.automatic_barriers or not queue_engines(context):
        return kernel
    loops, facts = ir.find(kernel.body, ir.For), context.facts(kernel)
    for loop in loops:
        facts.bind_range(loop.var, loop.extent)
    nested = {inner for loop in loops if loop.stages for inner in ir.find(loop.body, ir.For)}
    main = {each.var for each in loops if each.stages < _STAGES and each not in nested and _is_main_loop(each, facts)}
    if not main or not all(map(context.options.allows, ("schedules", "deepen"))):
        return kernel
    found = survey_loads(replace(kernel, body=_staged(kernel.body, main))).values()
    streams = [(each.loop, each.copy.dst.buffer.root) for each in found if isinstance(each, Stream) and each.loop]
    tiles = {each.root for each in ir.buffers_in(kernel.body) if each.scope == "shared"}
    bits = sum(tile.size * tile.dtype.bits for tile in tiles)
    bits += sum((loop.stages - 1) * tile.size * tile.dtype.bits for loop, tile in streams)
    if bits > 8 * context.target.shared_bytes * _MOST_SHARE:
        return kernel
    fed = {loop.var: loop for loop, _ in streams if loop.var in main}
    for loop in fed.values():
        context.note("schedule", "deepen gives the loop a second stage", loop.location)
    return replace(kernel, body=_staged(kernel.body, fed.keys()))
