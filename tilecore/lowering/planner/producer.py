"""Plans what a producer warp makes possible: the tile scheduler, the epilogue, registers and extra stages."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ... import ir
from ...engines import BulkEngine, QueueEngine
from ..analysis.latency import ctas_for_an_sm, room_for_stages
from ..analysis.polling import may_wait_for_other_ctas
from ..context import Context, MemoryPressure
from .epilogue import choose_overlap, plan_warp_stores
from .main_loop import MainLoop
from .persistence import choose_scheduler, is_one_wave, likely_waves, likely_workers
from .plan import Channel, Epilogue, Plan, Producer, Stores
from .stream_k import with_stream_k

_RESERVED_BYTES = 2048  # for padding, and the scratch of reductions
_BARRIER_BYTES = 16  # the two mbarriers of each stage
_MOST_ADDED_STAGES = 2
_LONE_DEPTH = 8  # a CTA that has its SM to itself hides the loads' whole latency by stages
_FEW_CTAS = range(2, 5)  # for an SM. With more they hide it for each other, and stages only take from the L1 cache
_MOST_CACHES = 4  # the size of small inputs, in L2 caches
_LEAST_SM_THREADS = 512  # that added stages leave room for, in a grid of several waves


def _version_bytes(channel: Channel, context: Context) -> int:
    layouts = (context.shared_layout(stream.copy.dst.buffer) for stream in channel.loads)
    return sum(replace(layout, versions=1).bytes for layout in layouts)


def _shared_bytes(kernel: ir.Kernel, channels: Sequence[Channel], stores: Stores, context: Context) -> int:
    """Estimates the plan's shared memory, assuming that no two tiles share bytes."""
    streams = [stream for channel in channels for stream in channel.loads]
    gone = {*stores, *(stream.copy for stream in streams)}
    rest = ir.rewrite(kernel.body, lambda stmt: [] if stmt in gone else None)
    replaced = {stream.copy.dst.buffer.root for stream in streams} - ir.roots_written(rest)
    tiles = {buffer.root for buffer in ir.buffers_in(rest) if buffer.scope == "shared"} - replaced
    tiles |= {store.staging for store in stores.values() if store}
    rings = sum((_version_bytes(channel, context) + _BARRIER_BYTES) * channel.depth for channel in channels)
    return rings + sum(context.shared_layout(tile).bytes for tile in tiles)


def _choose_stores(
    kernel: ir.Kernel, channels: Sequence[Channel], depths: Sequence[int], engine: BulkEngine, context: Context
) -> Stores:
    """Plans the warp stores with the first of `depths` (staging buffers per warp) that fits, or else the last."""
    if not context.options.allows("warp_stores"):
        return {}
    if context.memory_pressure >= MemoryPressure.NO_EXTRAS:
        context.note("schedule", "warp_stores declined: shared memory is short", kernel.location)
        return {}
    for depth in depths:
        stores = plan_warp_stores(kernel, depth, engine, context)
        if _shared_bytes(kernel, channels, stores, context) + _RESERVED_BYTES <= context.target.shared_bytes:
            break
    return stores


def _deepened(
    channels: Sequence[Channel], free_bytes: int, has_next_tile: bool, context: Context, most: int = _MOST_ADDED_STAGES
) -> list[Channel]:
    """Adds stages in shared memory that no other CTA could use. They hide more of the loads' latency."""
    depths, free_bytes = {channel: channel.depth for channel in channels}, free_bytes - _RESERVED_BYTES
    facts = context.facts()

    def can_use_more(channel: Channel) -> bool:
        if channel.loop is None:
            return False
        loops = (stmt for stmt in channel.first.around if isinstance(stmt, ir.For))
        return has_next_tile or depths[channel] < math.prod(facts.bounds(loop.extent)[1] for loop in loops)

    for added in range(most + 1):
        # Round 0 double-buffers what is loaded once per tile, so that the next tile's load can start early.
        group = [each for each in channels if (can_use_more(each) if added else has_next_tile and not each.loop)]
        if (size := sum(_version_bytes(channel, context) for channel in group)) <= free_bytes:
            free_bytes -= size
            depths |= {channel: depths[channel] + 1 for channel in group}
    return [replace(channel, depth=depth) for channel, depth in depths.items()]


def _has_small_inputs(channels: Sequence[Channel], context: Context) -> bool:
    """Whether CTAs that registers limit to two an SM may each take half its shared memory for stages.

    On large inputs that is slower: 16384^3 with 128x128x32 tiles takes 30 ms with five stages, and 17 ms with three.
    """
    tensors = {stream.copy.src.buffer.root for channel in channels for stream in channel.loads}
    if any(tensor.dynamic_sizes for tensor in tensors):
        return False
    return sum(tensor.size * tensor.dtype.bits for tensor in tensors) // 8 <= _MOST_CACHES * context.target.cache_bytes


def _share_among_few(kernel: ir.Kernel, context: Context) -> int:
    """The shared memory that each CTA can take while all of a small grid still runs at once. 0 for other grids."""
    ctas = ctas_for_an_sm(kernel, context) or 0
    return context.target.shared_bytes // ctas if ctas in _FEW_CTAS and not may_wait_for_other_ctas(kernel) else 0


def _most_added_alone(channels: Sequence[Channel], context: Context) -> int:
    """The stages to add for a lone CTA. In a short loop, many would only put off the first one's arrival."""
    facts = context.facts()
    depths = [each.depth for each in channels if each.loop and facts.bounds(each.loop.extent)[1] >= 4 * _LONE_DEPTH]
    return max(_LONE_DEPTH - max(depths, default=_LONE_DEPTH), _MOST_ADDED_STAGES)


def _prefetching(channel: Channel, context: Context) -> Channel:
    """A load that comes once per tile, into one stage, waits for the last tile's end. Meanwhile it fills the cache."""
    if channel.loop or channel.depth > 1 or channel.queue or not context.options.allows("cache_prefetch"):
        return channel
    boxes = (stream for stream, load in channel.loads.items() if stream.copy.var is None and hasattr(load, "prefetch"))
    return replace(channel, prefetched=tuple(boxes))


def plan_without_producer(kernel: ir.Kernel, channels: Sequence[Channel], context: Context) -> Plan:
    has_queues = bool(channels) and all(isinstance(channel.engine, QueueEngine) for channel in channels)
    if not has_queues or context.memory_pressure >= MemoryPressure.NO_EXTRAS or not context.options.allows("deepen"):
        return Plan(tuple(channels))
    room, used = room_for_stages(kernel, context), _shared_bytes(kernel, channels, {}, context)
    if is_one_wave(kernel, context):
        # Six stages were often slower than four, likely since a queue finds its stage by a remainder. Eight are not.
        deepest = _deepened(channels, room - used, False, context, _most_added_alone(channels, context))
        is_full = all(channel.depth == _LONE_DEPTH for channel in deepest)
        channels = deepest if is_full else _deepened(channels, room - used, False, context)
    elif ir.contains(kernel.body, ir.Gemm):
        channels = _deepened(channels, min(_share_among_few(kernel, context), room) - used, False, context)
    else:
        # Memory limits such a loop, and two stages have only one load in flight. A third doubles that, and takes at
        # most a third of the SM's blocks.
        share = min(context.target.shared_bytes // -(-_LEAST_SM_THREADS // kernel.threads), room)
        if all(channel.depth == 2 for channel in channels):
            channels = _deepened(channels, share - used, False, context, most=1)
    return Plan(tuple(channels))


def plan_with_producer(
    kernel: ir.Kernel,
    engine: BulkEngine,
    channels: Sequence[Channel],
    others: Sequence[Channel],
    guard: ir.Expr | None,
    context: Context,
) -> Plan:
    """The producer fills `channels`, and the consumers fill the `others` for themselves."""
    main = MainLoop.find(kernel, [stream for channel in channels for stream in channel.loads])
    scheduler, channels = choose_scheduler(kernel, channels, main, guard, engine, context)
    main = main if scheduler else None
    has_next_tile = scheduler is not None and likely_waves(scheduler, kernel, context) != 1
    # Staging buffers per warp: none if the CTA exits after one tile (nothing to overlap); one if the stores trail.
    depths = [0] if not scheduler else [1] if main and has_next_tile else [2, 1]
    stores = _choose_stores(kernel, [*channels, *others], depths, engine, context)
    for load in (load for channel in channels for load in channel.bulk_loads.values()):
        load.rely_on_premises(context)
    for store in filter(None, stores.values()):
        store.rely_on_premises(context)

    shared_bytes = _shared_bytes(kernel, [*channels, *others], stores, context)
    one_wave = is_one_wave(kernel, context)  # no room need then be left for a second CTA
    resources = engine.resources(kernel, context.target.shared_bytes if one_wave else shared_bytes, context)
    if any(channel.queue for channel in channels):
        resources = replace(resources, producer_threads=engine.gathering_threads)
    context.thread_registers = resources.consumer_registers
    share = _share_among_few(kernel, context)
    if (scheduler or one_wave or share or resources.is_alone) and context.options.allows("deepen"):
        if resources.is_alone or (scheduler and resources.ctas > 1 and _has_small_inputs(channels, context)):
            share = max(share, context.target.shared_bytes // resources.ctas)
        share = min(share, room_for_stages(kernel, context))
        free_bytes = share - shared_bytes if context.memory_pressure < MemoryPressure.NO_EXTRAS else 0
        most = _most_added_alone(channels, context) if one_wave else _MOST_ADDED_STAGES
        deeper = _deepened(channels, free_bytes, has_next_tile, context, most)
        if [channel.depth for channel in deeper] == [channel.depth for channel in channels]:
            why = "no further stage fits, or would be used" if share else "a second CTA can use the shared memory"
            context.note("schedule", f"deepen declined: {why}", kernel.location)
        channels = deeper
    if has_next_tile:
        channels = [_prefetching(channel, context) for channel in channels]
    if scheduler and scheduler.uneven_axis is not None:
        ctas = 1 if resources.is_alone else max(resources.ctas, 2)
        scheduler = replace(scheduler, workers=likely_workers(scheduler, context, ctas))
    backgrounds = (stmt.offer.background for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Gemm))
    producer = Producer(engine, resources, max((each.group for each in backgrounds if each), default=0))
    plan = Plan((*channels, *others), producer, scheduler, context.options.persistent_blocks, main, Epilogue(stores))

    later = "stream_k, trailing_stores and staggered_finish declined"
    if main and resources.is_alone:
        return choose_overlap(with_stream_k(plan, kernel, context), has_next_tile, context)
    if main:
        context.note("schedule", f"{later}: two CTAs share an SM, and fill each other's gaps", main.loop.location)
    elif scheduler and producer.group:
        context.note("schedule", f"{later}: no loop holds only the producer's loads and products", kernel.location)
    return plan
