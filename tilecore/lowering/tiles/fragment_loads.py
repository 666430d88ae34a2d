"""Lets a small load into a fragment run ahead, in a loop whose tiles the same threads load by a queue of copies.

Left in place, such a load stalls each iteration for a whole trip to memory, behind the tiles that were just started.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ... import ir
from ...engines import BulkEngine
from ...strategy import Decline
from ..analysis.streams import Stream, is_foreseeable_within, survey_loads
from ..build import rewrite_knowing
from ..context import Context, from_plugins, queue_engines

_LEAST_RATIO = 16  # of a loop's tile to a staged load, which then hardly adds to the shared memory


def _fragment_loads(loop: ir.For, kernel: ir.Kernel) -> list[ir.Copy]:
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
    queue = next(iter(queue_engines(context)), None)
    loops = (stmt for stmt in ir.find(kernel.body, ir.For) if stmt.stages > 1)
    loads: dict[ir.Stmt, ir.For] = {copy: loop for loop in loops for copy in _fragment_loads(loop, kernel)}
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
