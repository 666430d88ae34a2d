"""Writes a plan out as IR: roles, barrier objects, asynchronous copies and the tile loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from ... import ir
from ...engines import BulkEngine, QueueEngine
from ..analysis.streams import replay
from ..build import when
from ..context import Context
from .lookahead import Prefetch, Stages
from .main_loop import MainLoop
from .plan import Channel, Plan, Producer
from .ring import Ring
from .stream_k import Handover
from .tile_scheduler import cluster_of, count_launched, count_units, has_padding, is_shared_out, name_coordinates
from .trailing import TrailingStore


class _Expansion(Protocol):
    """How a channel changes the code that reads its tiles. `original` is a statement before any such change."""

    channel: Channel

    def instead(self, copy: ir.Stmt) -> ir.Body:
        """The statements that replace one of the channel's copies."""

    def before(self, original: ir.Stmt) -> ir.Body: ...

    def changed(self, original: ir.Stmt, stmt: ir.Stmt) -> ir.Stmt:
        """Rewrites `stmt`, which is `original` with the changes made so far."""

    def after(self, original: ir.Stmt) -> ir.Body: ...


def _expansion(channel: Channel, context: Context) -> _Expansion:
    if isinstance(channel.engine, BulkEngine):
        return Ring(channel, channel.engine, context)
    return Stages(channel, channel.engine, context) if isinstance(channel.engine, QueueEngine) else Prefetch(channel)


def _reading(body: ir.Body, expansions: Sequence[_Expansion], instead: Mapping[ir.Stmt, ir.Body]) -> ir.Body:
    """The consumers' code: the program, with waits and releases in place of the copies that run ahead."""
    replaced = {s.copy: each.instead(s.copy) for each in expansions for s in each.channel.loads} | dict(instead)

    def change(original: ir.Stmt) -> ir.Body:
        if original in replaced:
            return replaced[original]
        stmt = ir.map_bodies(original, lambda inner: ir.rewrite(inner, change))
        for each in expansions:
            stmt = each.changed(original, stmt)
        before = (new for each in expansions for new in each.before(original))
        return *before, stmt, *(new for each in expansions for new in each.after(original))

    return ir.rewrite(body, change)


def _rolled(body: ir.Body) -> ir.Body:
    """Keeps the producer's loops from being unrolled: the producer has time to spare, and few registers."""
    inner = (ir.map_bodies(stmt, _rolled) if not isinstance(stmt, ir.Block) else stmt for stmt in body)
    return tuple(replace(stmt, kind="rolled") if isinstance(stmt, ir.For) else stmt for stmt in inner)


def _guarded(body: ir.Body, plan: Plan) -> ir.Body:
    if plan.guard is None:
        return body
    is_wanted = ir.var("is_wanted", "bool")
    return ir.Let(is_wanted, plan.guard), ir.If(is_wanted, body)


class _PersistentGrid:
    def __init__(self, kernel: ir.Kernel, plan: Plan, engine: BulkEngine, context: Context) -> None:
        assert plan.scheduler is not None
        self._kernel, self._plan, self._scheduler, self._engine = kernel, plan, plan.scheduler, engine
        self._cta, self._cluster, self._handover = ir.var("cta"), cluster_of(plan.scheduler), None
        self._is_shared_out, self._sms = is_shared_out(plan.scheduler, kernel.grid), context.target.sm_count
        if plan.scheduler.policy == "stream_k":
            self._handover = Handover(plan, self._cta, self._is_shared_out, engine, context)
        self.rank = self._cta % self._cluster

    def around(self, body: ir.Body, *, holds_accumulator: bool) -> ir.Body:
        """Wraps a role's code for one tile in the loop over this CTA's tiles (or parts of tiles, under stream-K)."""
        kernel, main, ctas = self._kernel, self._plan.main_loop, ir.var("ctas")
        part = ir.var("first_iteration"), ir.var("iterations"), ir.var("only_begins", "bool"), ir.var("is_real", "bool")
        if main and has_padding(self._scheduler, kernel.grid):
            body = MainLoop.around(main.loop, body).ending_if(part[3])
        tiles = ir.TileLoop(self._scheduler, kernel.grid, self._cta, ctas, kernel.block_vars, body, part)
        if self._handover is None:
            return self._engine.count_ctas(ctas), replace(tiles, body=_guarded(body, self._plan))
        return self._engine.count_ctas(ctas), *self._under_stream_k(tiles, self._handover, holds_accumulator)

    def _under_stream_k(self, tiles: ir.TileLoop, handover: Handover, holds_accumulator: bool) -> ir.Body:
        """The tile loop with its ticket, and with a main loop that may run only some of a tile's iterations."""
        assert self._plan.main_loop and tiles.part
        (first, count, only_begins, _), whole, index = tiles.part, self._plan.main_loop.loop, ir.var("n")
        own = MainLoop.around(whole, tiles.body)
        numbered = name_coordinates([whole.var], [first + index], [whole.extent])
        loop = replace(own.loop, var=index, extent=count, body=(*numbered, *own.loop.body))
        start, wait, posted = handover.read_ticket()
        setup = ir.Assume(self._cta < self._plan.most_ctas), start
        if not holds_accumulator:  # with two full waves, the first tile is a whole one, and its loads can go first
            is_urgent = count_units(self._scheduler, tiles.grid) < tiles.ctas // self._cluster * 2
            body = _guarded(replace(own, loop=loop).ending_if(ir.make("not", only_begins)), self._plan)
            return *setup, *when([is_urgent], [wait]), replace(tiles, body=(*body, replace(wait)), ticket=posted)
        # The consumers draw the ticket, since they have nothing else to do until the first loads land.
        ticket = ir.var("ticket")
        named = name_coordinates([ticket], [posted], [ir.const(self._scheduler.workers)])
        take, give = when([first > 0], [handover.take(ticket)]), (handover.give(ticket),)
        body = _guarded((*own.before, *take, loop, ir.If(only_begins, give, own.after)), self._plan)
        return *setup, handover.draw_ticket(tiles.ctas), wait, *named, replace(tiles, body=body, ticket=ticket)

    def launched(self, kernel: ir.Kernel) -> ir.Kernel:
        resident = ir.var("resident_ctas")
        most = ir.make("min", resident, self._plan.most_ctas) if self._plan.most_ctas else resident
        if self._handover:
            zeroed_if = None if ir.value_of(self._is_shared_out) else self._is_shared_out
            flags, body = self._handover.arrived, (*kernel.body, *self._handover.return_ticket())
            kernel = replace(kernel, body=body, zeroed=(flags,), zeroed_if=zeroed_if, left_zeroed=flags)
        return replace(
            kernel,
            grid=(count_launched(self._scheduler, self._kernel.grid, most, self._sms), ir.const(1), ir.const(1)),
            block_vars=(self._cta, ir.var("block_y"), ir.var("block_z")),
            resident_blocks=resident,
            cluster=(self._cluster, 1, 1),
            panel=None,
        )


def _forked(
    kernel: ir.Kernel, plan: Plan, producer: Producer, expansions: Sequence[_Expansion], context: Context
) -> ir.Kernel:
    engine, resources, epilogue = producer.engine, producer.resources, plan.epilogue
    rings = [each for each in expansions if isinstance(each, Ring)]
    grid = _PersistentGrid(kernel, plan, engine, context) if plan.scheduler else None
    instead = {stmt: store.lower(store.pieces, context) if store else () for stmt, store in epilogue.stores.items()}
    trailing = None
    if plan.main_loop and epilogue.trailing and (store := epilogue.stores[epilogue.trailing]):
        trailing = TrailingStore(store, epilogue.trailing_pieces, plan.main_loop.loop, context)
        instead[epilogue.trailing] = trailing.lower()

    users, warp = kernel.threads, context.target.warp_size
    queue = next((channel.queue for channel in plan.channels if channel.queue), None)

    def by_one(code: ir.Body) -> ir.Body:
        return when([kernel.thread_var < users + warp], engine.by_one_lane(code)) if queue else code

    def fills_before(stmt: ir.Stmt) -> list[ir.Stmt]:
        """The producer fills the rings in the order in which the consumers wait for them, as `deadlock.py` assumes."""
        if engine.awaits_previous_kernel(stmt):
            return [stmt]
        return [ring.fill(grid.rank if grid else ir.const(0), by_one) for ring in rings if ring.first_reader is stmt]

    loading, reading = _rolled(replay(kernel.body, fills_before)), _reading(kernel.body, expansions, instead)
    if trailing:
        reading = trailing.within(reading)
    if grid:
        loading, reading = grid.around(loading, holds_accumulator=False), grid.around(reading, holds_accumulator=True)
    else:
        loading, reading = _guarded(loading, plan), _guarded(reading, plan)
    if trailing:
        reading = trailing.start(), *reading, trailing.finish()
    loading = *(stmt for ring in rings for stmt in ring.start_producer()), *loading
    reading = *(stmt for ring in rings for stmt in ring.start_consumer()), *reading
    if epilogue.stores:
        reading += engine.finish_stores()

    if queue:  # a thread must not exit while its asynchronous copies are in flight
        loading = (ir.Block("", (*loading, *queue.commit, *queue.wait(0))),)
    else:
        loading = (ir.Role("its first warp", users, warp, engine.by_one_lane(loading)),)
    if resources.producer_registers:
        loading = ir.Budget(resources.producer_registers), *loading
        reading = ir.Budget(resources.consumer_registers), *reading
    roles = ir.Role("producer", users, resources.producer_threads, loading), ir.Role("consumers", 0, users, reading)
    # With multicast, a CTA must not exit while its peer may still arrive on its mbarriers.
    ending = [engine.sync_cluster()] * any(channel.multicast for channel in plan.channels)
    kernel = replace(
        kernel,
        body=(ir.Fork(roles), *ending),
        threads=users + resources.producer_threads,
        min_blocks=resources.ctas,
        barriers={barrier: counts for ring in rings for barrier, counts in ring.barriers.items()},
    )
    return grid.launched(kernel) if grid else kernel


def expand(kernel: ir.Kernel, plan: Plan, context: Context) -> ir.Kernel:
    expansions = [_expansion(channel, context) for channel in plan.channels]
    if plan.producer:
        return _forked(kernel, plan, plan.producer, expansions, context)
    return replace(kernel, body=_guarded(_reading(kernel.body, expansions, {}) if expansions else kernel.body, plan))
