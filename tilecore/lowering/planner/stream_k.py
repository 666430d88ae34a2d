"""Stream-K for the last wave: when it pays, and how one CTA hands its accumulator to the next.

`tile_scheduler.py` shows how the iterations are shared. The CTA that finishes a tile starts from the accumulator of the
one that began it. So a tile's iterations run in their usual order, and every bit of the result is the same.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ... import ir
from ...engines import BulkEngine
from ...strategy import Decline
from ..build import call, local, ref, store, when
from ..context import Context
from .deadlock import why_unanswered
from .main_loop import MainLoop
from .persistence import likely_workers
from .plan import Plan
from .tile_scheduler import cluster_of, count_units

# As measured, stream-K costs about 8 us. And it gains only as far as the last wave leaves more than a third of the SMs
# idle, since idle SMs save power, and CTAs at different places in K share few loads.
_LEAST_IDLE_CYCLES, _HARMLESS_IDLE_SHARE = 12_000, 1 / 3
_MOST_UNPAIRED_BYTES = 512 << 20  # that a wave loads


def _why_not(
    plan: Plan, scheduler: ir.TileScheduler, main: MainLoop, units: int | None, context: Context
) -> Decline | None:
    iterations, workers = scheduler.iterations, scheduler.workers
    if iterations <= 0 or scheduler.uneven_axis is not None:
        return Decline("it takes a constant number of iterations")
    if not context.options.allows("stream_k"):
        return Decline("it is turned off")
    if context.variant:
        return Decline("every call would have to allocate its workspaces")
    if context.source.starts_early:
        return Decline("the kernel might start before its flags are cleared")
    if units is not None and units < workers:
        return Decline("there are fewer tiles than SMs")
    if (workers - 1 if units is None else -units % workers) < scheduler.least_idle:
        return Decline("the last wave leaves too little idle")
    # CTAs at different places in K share few loads. Without multicast, 1147x5120x13824 took a quarter longer for it.
    tiles = [stream.copy.dst.buffer for channel in plan.channels for stream in channel.loads if stream.loop]
    wave_bytes = workers * iterations * sum(tile.size * tile.dtype.bits for tile in tiles) // 8
    if cluster_of(scheduler) == 1 and wave_bytes > _MOST_UNPAIRED_BYTES:
        return Decline("the tiles are long, and their loads are not multicast")
    if workers * workers * iterations >= 1 << 31:
        return Decline("the loop is too long")
    if len(main.products) > 1:  # with a second accumulator to load, the assembler runs the products one at a time
        return Decline("the loop has several products")
    fed = [channel for channel in plan.channels if isinstance(channel.engine, BulkEngine)]
    return main.why_not_repeatable() or why_unanswered(fed, main, peer_goes_on=False)


def with_stream_k(plan: Plan, kernel: ir.Kernel, context: Context) -> Plan:
    scheduler, main = plan.scheduler, plan.main_loop
    assert scheduler and main
    iterations, workers = ir.value_of(main.loop.extent) or 0, likely_workers(scheduler, context)
    least_idle = math.ceil(_LEAST_IDLE_CYCLES * workers / max(main.cycles, 1)) + int(_HARMLESS_IDLE_SHARE * workers)
    scheduler = replace(scheduler, policy="stream_k", iterations=iterations, workers=workers, least_idle=least_idle)
    if why := _why_not(plan, scheduler, main, ir.value_of(count_units(scheduler, kernel.grid)), context):
        context.note("schedule", f"stream_k declined: {why.reason}", main.loop.location)
        return plan
    return replace(plan, scheduler=scheduler, most_ctas=workers * cluster_of(scheduler))


class Handover:
    """Passes an accumulator from one CTA to the next through two workspaces in global memory.

    `_handed` is indexed [receiving CTA, 16-byte vector, thread, element]. `arrived` has a flag for each [receiving CTA,
    warp], then a row for the ticket counter, then a row for each CTA's ticket (see `number`). Whoever is last to use an
    element sets it back to 0, so that the next launch needs no fill.
    """

    def __init__(self, main: MainLoop, ctas: int, engine: BulkEngine, context: Context) -> None:
        fragment, self._lanes = main.products[0].c.buffer, context.target.warp_size
        self._held, self._engine, self._context = context.registers(fragment), engine, context
        vector = 16 // self._held.dtype.bytes
        shape = ctas, self._held.size // vector, context.layouts[fragment].threads, vector
        self._handed = ir.Buffer(f"{fragment.name}_handed", shape, self._held.dtype, "global")
        self.arrived = ir.Buffer("arrived", (2 * ctas + 1, context.threads // self._lanes), ir.dtype("int32"), "global")
        self._location = main.loop.location
        context.workspaces += self._handed, self.arrived
        size = self._handed.size * self._held.dtype.bytes
        context.note("memory", f"CTAs hand accumulators on through a workspace of {size:,} bytes", self._location)

    def number(self, launched: ir.Var, cluster: int, is_used: ir.Expr, result: ir.Var) -> ir.Body:
        """Numbers the CTAs in starting order, by an atomic ticket. CUDA does not promise that order for `launched`."""
        ctas, drawn, count, zero = self._handed.static_shape[0], ir.var("ticket"), ir.var("ctas"), ir.const(0)
        counter, kept, rank = (ir.const(ctas), zero), [ctas + 1 + launched, zero], launched % cluster
        draw = (
            ir.Atomic("add", self.arrived, counter, ir.const(1), drawn),
            *(store(self.arrived, [kept[0] + peer, zero], drawn) for peer in range(cluster)),
            self._engine.count_ctas(count),
            *when([ir.make("eq", drawn, count // cluster - 1)], [ir.Atomic("store", self.arrived, counter, zero)]),
        )
        first = [ir.make("eq", self._context.thread, 0), ir.make("eq", rank, 0)]
        number = local("number", "int32")
        meet = (call("cluster_arrive", constants=[False]), call("cluster_wait")) if cluster > 1 else (ir.Barrier(),)
        steps = *when(first, draw), *meet, store(number, [], ir.load(self.arrived, kept) * cluster + rank)
        steps += ir.Barrier(), *when(first[:1], [store(self.arrived, kept, 0)])
        body = ir.Assume(launched < ctas), store(number, [], launched), *when([is_used], steps)
        named = ir.Let(result, ir.load(number, [])), ir.Assume(ir.make("and", result >= 0, result < ctas))
        return self._block("take a ticket", body), *named

    def _moves(self, receiver: ir.Expr, inwards: bool) -> ir.Body:
        ctas, _, threads, _ = self._handed.static_shape
        held = ref(self._held, [0], "w" if inwards else "r")
        stored = ref(self._handed, [receiver, 0, self._context.thread, 0], "r" if inwards else "w")
        move = self._engine.move_accumulator(held, stored, threads * 16)
        return ir.Assume(receiver < ctas), *when(self._context.among_first(threads), [move])

    def give(self, receiver: ir.Expr) -> ir.Block:
        warp, lane = self._context.thread // self._lanes, self._context.thread % self._lanes
        signal = ir.Atomic("store", self.arrived, (receiver, warp), ir.const(1), order="release")
        body = *self._moves(receiver, False), self._engine.sync_warp(), *when([ir.make("eq", lane, 0)], [signal])
        return self._block("hand the accumulator on to the next CTA", body)

    def take(self, receiver: ir.Expr) -> ir.Block:
        seen, flag = local("seen", "int32"), ir.var("flag")
        own, lane = (receiver, self._context.thread // self._lanes), self._context.thread % self._lanes
        poll = ir.Atomic("load", self.arrived, own, None, flag, "acquire")
        clear = when([ir.make("eq", lane, 0)], [ir.Atomic("store", self.arrived, own, ir.const(0))])
        waiting = store(seen, [], 0), ir.While(ir.make("eq", ir.load(seen, []), 0), (poll, store(seen, [], flag)))
        body = *waiting, self._engine.sync_warp(), *self._moves(receiver, True), *clear
        return self._block("take over the accumulator of the CTA before", body)

    def _block(self, label: str, body: ir.Body) -> ir.Block:
        return ir.Block(label, body, orders=(self._handed, self.arrived), location=self._location)
