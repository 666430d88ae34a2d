"""Warp specialisation: an added producer warp runs ahead of the user's threads, and feeds them tiles by TMA."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from tilecore import ir
from tilecore.plugin import Context, Decline, Stream, call, find_streams, replay, rewrite_knowing

from .epilogue import FINISH, plan_warp_stores
from .persistent import TileWalk, why_not_persistent
from .registers import RegisterPlan
from .ring import Ring
from .roles import CONSUMERS, by_one_lane
from .tma import Transfer, plan_transfer
from .wgmma import is_wgmma

_RESERVED_BYTES = 2048  # for barriers, padding, and the scratch of reductions


class WarpSpecialization:
    name = "warp_specialization"
    stage: Literal["tiles"] = "tiles"
    rank = 10

    def apply(self, kernel: ir.Kernel, context: Context) -> ir.Kernel | Decline | None:
        streams = find_streams(kernel)
        if not any(stream.loop for stream in streams):
            return None
        if kernel.threads % 32 or kernel.threads + 128 > context.target.max_threads:
            return Decline("it takes whole warps, and room for four more")
        if (
            kernel.cooperative
            or kernel.cluster != (1, 1, 1)
            or any(isinstance(s, ir.Barrier) and s.threads for s in ir.walk(kernel.body))
        ):
            return Decline("the program has its own grid, cluster or named barriers")
        plans = _plan_transfers(kernel, streams, context, 1)
        refused = [(stream, why) for stream, why in plans.items() if isinstance(why, Decline)]
        for stream, why in refused:
            context.note("copy", f"{stream.copy.label}: tma declined: {why.reason}", stream.copy.location)
        transfers = {stream: plan for stream, plan in plans.items() if isinstance(plan, Transfer)}
        if not any(stream.loop for stream in transfers):
            return Decline("TMA can load none of the pipelined tiles")
        return _specialized(kernel, transfers, context)


def _plan_transfers(
    kernel: ir.Kernel, streams: Sequence[Stream], context: Context, bands: int
) -> dict[Stream, Transfer | Decline]:
    by_copy = {stream.copy: stream for stream in streams}
    plans: dict[Stream, Transfer | Decline] = {}

    def visit(stmt: ir.Stmt) -> None:
        if isinstance(stmt, ir.Copy) and stmt in by_copy:
            plans[by_copy[stmt]] = plan_transfer(stmt, context, bands)

    context.known = context.facts(kernel)
    rewrite_knowing(kernel.body, context.known, visit)
    return plans


def _grouped(streams: Sequence[Stream]) -> list[list[Stream]]:
    """The streams that can share a ring."""
    groups: dict[tuple[ir.Stmt, ir.Stmt], list[Stream]] = {}
    for stream in streams:
        groups.setdefault((stream.readers[0], stream.readers[-1]), []).append(stream)
    return list(groups.values())


def _stages(group: Sequence[Stream]) -> int:
    return group[0].loop.stages if group[0].loop else 1


def _bytes_of(tiles: Iterable[ir.Buffer], context: Context) -> int:
    return sum(context.shared_layout(tile).bytes for tile in tiles)


def _deepened(rings: Sequence[Ring], free_bytes: int, context: Context) -> list[Ring]:
    """Shared memory that no other block could use goes to further stages, which hide more of the loads' latency."""
    versions, free_bytes = {ring: ring.versions for ring in rings}, free_bytes - _RESERVED_BYTES
    once_a_tile = [ring for ring in rings if not ring.streams[0].loop]  # the next tile's can then come early
    for group in (once_a_tile, *[[ring for ring in rings if ring.versions > 1]] * int(os.environ.get("K_EXTRA", 2))):
        if (size := sum(_bytes_of(ring.tiles, context) // ring.versions for ring in group)) <= free_bytes:
            free_bytes -= size
            versions |= {ring: versions[ring] + 1 for ring in group}
    return [Ring(ring.streams, count, context) for ring, count in versions.items()]


def _axes_behind(stmts: Sequence[ir.Stmt], kernel: ir.Kernel) -> set[int]:
    """The axes of the grid on which the statements' own operands depend."""
    used = {variable for stmt in stmts for expr in ir.exprs_of(stmt) for variable in ir.free_vars(expr)}
    for stmt in reversed(list(ir.walk(kernel.body))):
        if isinstance(stmt, ir.Let) and stmt.var in used:
            used |= ir.free_vars(stmt.value)
    return {axis for axis, variable in enumerate(kernel.block_vars) if variable in used}


def _pairing(kernel: ir.Kernel, rings: Sequence[Ring], context: Context) -> tuple[int | None, dict[Stream, Transfer]]:
    """The axis along which two blocks have most loads in common, and those loads, cut in halves."""
    streams = [stream for ring in rings if ring.by_warp for stream in ring.streams if stream.loop]
    steering = _axes_behind([stmt for ring in rings for stmt in ring.streams[0].around], kernel)
    halves = _plan_transfers(kernel, streams, context, 2)
    best: tuple[int | None, dict[Stream, Transfer]] = (None, {})
    for axis in (1, 0):
        if axis not in steering and (ir.value_of(kernel.grid[axis]) or 1) % 2 == 0:
            common = {
                s: t
                for s, t in halves.items()
                if isinstance(t, Transfer) and axis not in _axes_behind([s.copy], kernel)
            }
            if sum(each.bytes for each in common.values()) > sum(each.bytes for each in best[1].values()):
                best = axis, common
    return best


def _tile_walk(
    kernel: ir.Kernel, rings: Sequence[Ring], context: Context
) -> tuple[TileWalk | None, dict[Stream, Transfer]]:
    if not any(map(is_wgmma, ir.walk(kernel.body))):
        return None, {}
    control = [stmt for ring in rings for stmt in ring.streams[0].around]
    uneven = sorted(_axes_behind(control, kernel))
    # Blocks are dealt tiles in advance, so the tiles must be alike, or pair up: a long one with a short one.
    is_linear = all(isinstance(stmt, ir.For) and ir.is_index_arithmetic(stmt.extent) for stmt in control)
    is_linear &= not any(ir.free_vars(e) & _bound(kernel) for stmt in control for e in ir.exprs_of(stmt))
    if uneven and not (is_linear and len(uneven) == 1 and (ir.value_of(kernel.grid[uneven[0]]) or 1) % 2 == 0):
        why: Decline | None = Decline("the work differs from tile to tile")
    else:
        why = why_not_persistent(kernel, context)
    if why:
        context.note("schedule", f"persistent declined: {why.reason}", kernel.location)
        return None, {}
    axis, common = _pairing(kernel, rings, context) if context.options.allows("clusters") else (None, {})
    shared = f", in clusters of two that share {', '.join(s.copy.dst.buffer.name for s in common)}" if common else ""
    context.note("schedule", f"blocks are persistent{shared}", kernel.location)
    return TileWalk.of(kernel, axis, uneven[0] if uneven else None), common


def _bound(kernel: ir.Kernel) -> set[ir.Var]:
    return {stmt.var for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Let)}


def _consumer(body: ir.Body, rings: Sequence[Ring], instead: Mapping[ir.Stmt, ir.Body]) -> ir.Body:
    copies = {stream.copy for ring in rings for stream in ring.streams}
    result: list[ir.Stmt] = []
    for stmt in body:
        if stmt in instead:
            result += instead[stmt]
        elif stmt not in copies:
            new = ir.map_bodies(stmt, lambda inner: _consumer(inner, rings, instead))
            for ring in rings:
                new = ring.reading(stmt, new)
            result += [ring.acquire() for ring in rings if ring.first_reader is stmt]
            result += [new, *(ring.release() for ring in rings if ring.last_reader is stmt)]
    return tuple(result)


def _rolled(body: ir.Body) -> ir.Body:
    """The producer has time to spare, and few registers."""
    inner = (ir.map_bodies(stmt, _rolled) if not isinstance(stmt, ir.Block) else stmt for stmt in body)
    return tuple(replace(stmt, kind="rolled") if isinstance(stmt, ir.For) else stmt for stmt in inner)


def _specialized(kernel: ir.Kernel, transfers: dict[Stream, Transfer], context: Context) -> ir.Kernel:
    rings = [Ring(group, _stages(group), context) for group in _grouped(list(transfers))]
    walk, common = _tile_walk(kernel, rings, context)
    transfers |= common
    stores = plan_warp_stores(kernel, context) if walk and context.options.allows("warp_stores") else {}
    instead = {copy: (store.lower(context),) if store else () for copy, store in stores.items()}
    maps = [*transfers.values(), *(store.transfer for store in stores.values() if store)]
    for transfer in maps:
        transfer.rely_on_premises(context)
    for store in filter(None, stores.values()):
        context.note("copy", f"each warp stores its own rows of {store.copy.src.buffer.name} by TMA", store.copy.location)

    tiles = {each.root for each in ir.buffers_in(_consumer(kernel.body, rings, instead)) if each.scope == "shared"}
    plan = RegisterPlan.of(kernel, _bytes_of(tiles, context), context)
    context.spare_registers = plan.consumer_registers - 56
    if walk and plan.is_alone and context.options.allows("deepen"):
        rings = _deepened(rings, context.target.shared_bytes - _bytes_of(tiles, context), context)
    for ring in rings:
        ring.blocks = 2 if common.keys() & ring.streams else 1
        context.note(
            "schedule", f"a producer warp loads {ring.name} by TMA, {ring.versions} deep", ring.streams[0].copy.location
        )

    # The producer loads in the order in which the consumers wait, so neither can wait for the other for ever.
    def loads_before(stmt: ir.Stmt) -> list[ir.Stmt]:
        rank = walk.rank if walk else ir.const(0)
        due = [ring for ring in rings if ring.first_reader is stmt]
        return [
            ring.fill([transfers[s] for s in ring.streams], [s in common for s in ring.streams], rank) for ring in due
        ]

    producer, consumer = replay(kernel.body, loads_before), _consumer(kernel.body, rings, instead)
    producer = _rolled(producer)
    if walk:
        producer, consumer = walk.around(producer), walk.around(consumer)

    users = kernel.threads
    prefetches = [call("tma_prefetch_map", transfer.map) for transfer in maps]
    barriers = [*(stmt for ring in rings for stmt in ring.initialise_barriers()), call("mbarrier_init_fence")]
    starts = [stmt for ring in rings for stmt in ring.start_producer()]
    everyone = [call("cluster_sync")] if common else [ir.Barrier()]
    body = (
        ir.Role("set up the barriers", 0, 32, by_one_lane(barriers)),
        ir.Role("fetch the tensor maps", users, 32, by_one_lane(prefetches)),
        *everyone,
        ir.Role(
            "producer",
            users,
            plan.producer_threads,
            (*plan.shrink, ir.Role("its first warp", users, 32, by_one_lane((*starts, *producer)))),
        ),
        ir.Role(
            CONSUMERS,
            0,
            users,
            (*plan.grow, *(s for ring in rings for s in ring.start_consumer()), *consumer, *[FINISH] * bool(stores)),
        ),
        *(everyone if common else ()),  # a block must outlive its peer's signals to it
    )
    kernel = replace(kernel, body=body, threads=users + plan.producer_threads, min_blocks=plan.blocks)
    return walk.launched(kernel) if walk else kernel
