"""Lets a small load into a fragment run ahead, in a loop whose tiles the same threads load by a queue of copies.

Left in place, such a load stalls each iteration for a whole trip to memory, behind the tiles that were just started.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ... import ir
from ...engines import BulkEngine, QueueEngine
from ...layout.sites import loop_of
from ...strategy import Decline
from ..analysis.streams import Stream, in_iteration, is_foreseeable_within, survey_loads
from ..build import rewrite_knowing, when
from ..context import Context, from_plugins

WAIT = 50  # the cycles of a load's latency that other warps do not hide
_LEAST_RATIO = 16  # of a loop's tile to a staged load, which then hardly adds to the shared memory
_MOST_REGISTERS = 32  # of a thread, for all the loads of one loop


def fragment_loads(loop: ir.For, kernel: ir.Kernel) -> list[ir.Copy]:
    """The copies in the loop's own body that fill a whole fragment, and whose source is known an iteration early."""
    plain = (each for each in loop.body if isinstance(each, ir.Copy) and not each.strategy and each.var is None)
    whole = (each for each in plain if each.dst.is_whole and each.dst.buffer.base is None)
    loads = (each for each in whole if (each.src.buffer.scope, each.dst.buffer.scope) == ("global", "fragment"))
    return [each for each in loads if not kernel.starts_early and is_foreseeable_within(loop, each, kernel)]


def _bits(copy: ir.Copy) -> int:
    return math.prod(copy.src.shape) * copy.src.buffer.dtype.bits


def stage_fragment_loads(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Sends the load through a new shared tile, which the planner pipelines along with the loop's other tiles."""
    engines = from_plugins(context, "tilecore_load_engines")
    queue = next((each for each in engines if isinstance(each, QueueEngine)), None)
    loops = (stmt for stmt in ir.find(kernel.body, ir.For) if stmt.stages > 1)
    loads: dict[ir.Stmt, ir.For] = {copy: loop for loop in loops for copy in fragment_loads(loop, kernel)}
    if not queue or not loads or context.memory_pressure or context.queues_by_hand:
        return kernel
    if any(isinstance(each, BulkEngine) for each in engines) and context.options.allows("warp_specialization"):
        return kernel  # a producer may decline the new tile, which would then cost the loop two barriers
    if not all(map(context.options.allows, ("schedules", queue.name, "staged_fragments"))):
        return kernel
    streams = [each for each in survey_loads(kernel).values() if isinstance(each, Stream)]

    def change(copy: ir.Stmt) -> ir.Body | None:
        if copy not in loads or not isinstance(copy, ir.Copy):
            return None
        if not any(each.loop is loads[copy] and _bits(each.copy) >= _LEAST_RATIO * _bits(copy) for each in streams):
            return None
        name, dtype = f"{copy.dst.buffer.name}_staged", copy.src.buffer.dtype
        tile = ir.Region.whole(ir.Buffer(name, copy.src.shape, dtype, "shared", is_implicit=True))
        start = replace(copy, dst=tile, thread_map=None)
        return None if isinstance(queue.start(start, context), Decline) else (start, replace(copy, src=tile))

    context.known = context.facts(kernel)
    return replace(kernel, body=rewrite_knowing(kernel.body, context.known, change))


def _why_not_ahead(copy: ir.Copy, loop: ir.For, fits: bool, context: Context) -> str | None:
    if any(each.root is copy.dst.buffer for each in ir.buffers_in(loop.body[: loop.body.index(copy)])):
        return f"{copy.dst.buffer.name} is also used before the copy"
    if copy.src.buffer.dtype.bits < 32 and len(copy.src.origin) - 1 in copy.src.axes:
        return "the assembler would wait for its narrow elements at once, to unpack them"
    if not fits:
        return f"the loop's loads would take more than {_MOST_REGISTERS} registers of each thread"
    if not context.options.allows("fragments_ahead"):
        return "it is turned off"
    return "registers are short" if context.falls_back("fragments_in_place") else None


def load_fragments_ahead(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Starts each iteration with `f, next = next, x[k + 1]`, for the loads that the queue could not take."""
    channels = context.plan.channels if context.plan else ()
    queued = {each.loop.var for each in channels if each.loop and isinstance(each.engine, QueueEngine)}

    def change(loop: ir.Stmt) -> ir.Body | None:
        if not isinstance(loop, ir.For) or loop.var not in queued:
            return None
        loads: dict[ir.Stmt, ir.Body] = {}
        handovers: list[ir.Stmt] = []
        room = _MOST_REGISTERS
        for copy in fragment_loads(loop, kernel):
            fragment, dtype, layout = copy.dst.buffer, copy.src.buffer.dtype, context.layouts[copy.dst.buffer]
            size = layout.slots * max(dtype.bits // 32, 1)
            if why := _why_not_ahead(copy, loop, size <= room, context):
                context.note("schedule", f"{copy.label} does not run ahead: {why}", copy.location, WAIT)
                continue
            held = replace(copy.dst, buffer=replace(fragment, name=f"{fragment.name}_next", dtype=dtype))
            context.layouts[held.buffer], loads[copy], room = layout, (replace(copy, dst=held),), room - size
            handovers.append(replace(loop_of(ir.Copy(held, copy.dst, location=copy.location)), layout=layout))
            context.note("schedule", f"{copy.label} runs one iteration ahead, in registers", copy.location)
        if not loads:
            return None
        first = when([loop.extent > 0], in_iteration(loop, 0, loads))
        ahead = when([loop.var + 1 < loop.extent], in_iteration(loop, loop.var + 1, loads))
        rest = ir.rewrite((stmt for stmt in loop.body if stmt not in loads), change)
        return *first, replace(loop, body=(*handovers, *ahead, *rest))

    return replace(kernel, body=ir.rewrite(kernel.body, change))
