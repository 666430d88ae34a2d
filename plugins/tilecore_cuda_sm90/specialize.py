"""Warp specialisation: an added producer warp runs ahead of the user's threads, and feeds them tiles by TMA."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from tilecore import ir
from tilecore.plugin import Context, Decline, Stream, call, find_streams, replay, rewrite_knowing, when

from .persistent import TileWalk, why_not_persistent
from .registers import RegisterPlan
from .ring import Ring
from .tma import Transfer, plan_transfer
from .wgmma import is_wgmma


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


def _rings(streams: Sequence[Stream], context: Context) -> list[Ring]:
    groups: dict[tuple[ir.Stmt, ir.Stmt], list[Stream]] = {}
    for stream in streams:
        groups.setdefault((stream.readers[0], stream.readers[-1]), []).append(stream)
    return [Ring(group, group[0].loop.stages if group[0].loop else 1, context) for group in groups.values()]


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


def _consumer(body: ir.Body, rings: Sequence[Ring]) -> ir.Body:
    copies = {stream.copy for ring in rings for stream in ring.streams}
    result: list[ir.Stmt] = []
    for stmt in body:
        if stmt not in copies:
            new = ir.map_bodies(stmt, lambda inner: _consumer(inner, rings))
            for ring in rings:
                new = ring.reading(stmt, new)
            result += [ring.acquire() for ring in rings if ring.first_reader is stmt]
            result += [new, *(ring.release() for ring in rings if ring.last_reader is stmt)]
    return tuple(result)


def _specialized(kernel: ir.Kernel, transfers: dict[Stream, Transfer], context: Context) -> ir.Kernel:
    rings = _rings(list(transfers), context)
    walk, common = _tile_walk(kernel, rings, context)
    transfers |= common
    for transfer in transfers.values():
        transfer.rely_on_premises(context)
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

    producer, consumer = replay(kernel.body, loads_before), _consumer(kernel.body, rings)
    if walk:
        producer, consumer = walk.around(producer), walk.around(consumer)

    tiles = {buffer.root for buffer in ir.buffers_in(consumer) if buffer.scope == "shared"}
    plan = RegisterPlan.of(kernel, sum(context.shared_layout(tile).bytes for tile in tiles), context)
    context.spare_registers = plan.consumer_registers - 56
    thread, users = kernel.thread_var, kernel.threads
    is_producer = [ir.make("eq", thread, users)]
    setup = [
        *(call("tma_prefetch_map", transfer.map) for transfer in transfers.values()),
        *(stmt for ring in rings for stmt in ring.initialise_barriers()),
        call("mbarrier_init_fence"),
    ]
    starts = [stmt for ring in rings for stmt in ring.start_producer()]
    everyone = [call("cluster_sync")] if common else [ir.Barrier()]
    body = (
        ir.Block("set up the barriers", when(is_producer, setup)),
        *everyone,
        ir.Role(
            "producer",
            users,
            plan.producer_threads,
            (*plan.shrink, ir.Block("", when(is_producer, (*starts, *producer)))),
        ),
        ir.Role("consumers", 0, users, (*plan.grow, *(s for ring in rings for s in ring.start_consumer()), *consumer)),
        *(everyone if common else ()),  # a block must outlive its peer's signals to it
    )
    kernel = replace(kernel, body=body, threads=users + plan.producer_threads, min_blocks=plan.blocks)
    return walk.launched(kernel) if walk else kernel
