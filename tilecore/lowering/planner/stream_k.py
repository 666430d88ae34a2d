"""Stream-K for the last wave: when it pays, and how one CTA hands its accumulator to the next.

`tile_scheduler.py` shows how the iterations are shared. The CTA that finishes a tile starts from the accumulator of the
one that began it. So a tile's iterations run in their usual order, and every bit of the result is the same.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Literal

from ... import ir
from ...engines import BulkEngine
from ...strategy import Decline
from ..build import local, ref, select, store, when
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


def _await_nonzero(
    seen: ir.Buffer, flags: ir.Buffer, at: tuple[ir.Expr, ...], order: Literal["relaxed", "acquire"]
) -> ir.Stmt:
    flag = ir.var("flag")
    poll = ir.Atomic("load", flags, at, None, flag, order)
    return ir.While(ir.make("eq", ir.load(seen, []), 0), (poll, store(seen, [], flag)))


class Handover:
    """Passes an accumulator from one CTA to the next through two workspaces in global memory.

    "Next" goes by tickets, which the clusters draw as they start, since CUDA promises no order for block indices. Only
    the last tiles need the ticket, so the first loads do not wait for it.

    `_handed` is indexed [receiving CTA, 16-byte vector, thread, element]. `arrived` has a flag for each [receiving CTA,
    warp], then a row for the ticket counter, then a row for each cluster's ticket plus 1. Whoever is last to use an
    element sets it back to 0, so that the next launch needs no fill.
    """

    def __init__(self, plan: Plan, cta: ir.Var, is_used: ir.Expr, engine: BulkEngine, context: Context) -> None:
        main, ctas = plan.main_loop, plan.most_ctas
        assert main and ctas and plan.scheduler
        fragment, self._lanes = main.products[0].c.buffer, context.target.warp_size
        self._held, self._engine, self._context = context.registers(fragment), engine, context
        self._cta, self._cluster, self._is_used = cta, cluster_of(plan.scheduler), is_used
        vector = 16 // self._held.dtype.bytes
        shape = ctas, self._held.size // vector, context.layouts[fragment].threads, vector
        self._handed = ir.Buffer(f"{fragment.name}_handed", shape, self._held.dtype, "global")
        self.arrived = ir.Buffer("arrived", (2 * ctas + 1, context.threads // self._lanes), ir.dtype("int32"), "global")
        self._counter, self._posted = (ir.const(ctas), ir.const(0)), (ctas + 1 + cta // self._cluster, ir.const(0))
        self._location = main.loop.location
        context.workspaces += self._handed, self.arrived
        size = self._handed.size * self._held.dtype.bytes
        context.note("memory", f"CTAs hand accumulators on through a workspace of {size:,} bytes", self._location)

    def _by_one(self, label: str, body: ir.Body) -> ir.Block:
        is_first = [self._is_used, ir.make("eq", self._context.thread, 0), ir.make("eq", self._cta % self._cluster, 0)]
        return self._block(label, when(is_first, body))

    def draw_ticket(self, ctas: ir.Expr) -> ir.Block:
        drawn = ir.var("drawn")
        reset = ir.Atomic("store", self.arrived, self._counter, ir.const(0))
        body = (
            ir.Atomic("add", self.arrived, self._counter, ir.const(1), drawn),
            ir.Atomic("store", self.arrived, self._posted, drawn + 1),
            *when([ir.make("eq", drawn + 1, ctas // self._cluster)], [reset]),
        )
        return self._by_one("draw a ticket", body)

    def read_ticket(self) -> tuple[ir.Stmt, ir.Block, ir.Expr]:
        """For one role: its set-up, a wait that may be repeated, and the ticket, which is 0 until that wait.

        In a launch that splits no tiles, the cluster's own number serves as the ticket.
        """
        posted = local("ticket_posted", "int32")
        start = store(posted, [], select(self._is_used, 0, self._cta // self._cluster + 1))
        wait = self._block("read the ticket", (_await_nonzero(posted, self.arrived, self._posted, "relaxed"),))
        return start, wait, ir.make("max", ir.load(posted, []) - 1, 0)

    def return_ticket(self) -> ir.Body:
        """Ends the kernel. A cluster of two has already met at a barrier."""
        clear = self._by_one("return the ticket", (ir.Atomic("store", self.arrived, self._posted, ir.const(0)),))
        return *[ir.Barrier()] * (self._cluster == 1), clear

    def _receiver(self, ticket: ir.Expr) -> ir.Expr:
        return ticket * self._cluster + self._cta % self._cluster

    def _moves(self, receiver: ir.Expr, inwards: bool) -> ir.Body:
        ctas, _, threads, _ = self._handed.static_shape
        held = ref(self._held, [0], "w" if inwards else "r")
        stored = ref(self._handed, [receiver, 0, self._context.thread, 0], "r" if inwards else "w")
        move = self._engine.move_accumulator(held, stored, threads * 16)
        return ir.Assume(receiver < ctas), *when(self._context.among_first(threads), [move])

    def give(self, ticket: ir.Expr) -> ir.Block:
        warp, lane = self._context.thread // self._lanes, self._context.thread % self._lanes
        receiver = self._receiver(ticket + 1)
        signal = ir.Atomic("store", self.arrived, (receiver, warp), ir.const(1), order="release")
        body = *self._moves(receiver, False), self._engine.sync_warp(), *when([ir.make("eq", lane, 0)], [signal])
        return self._block("hand the accumulator on to the next CTA", body)

    def take(self, ticket: ir.Expr) -> ir.Block:
        seen, receiver = local("seen", "int32"), self._receiver(ticket)
        own, lane = (receiver, self._context.thread // self._lanes), self._context.thread % self._lanes
        clear = when([ir.make("eq", lane, 0)], [ir.Atomic("store", self.arrived, own, ir.const(0))])
        waiting = store(seen, [], 0), _await_nonzero(seen, self.arrived, own, "acquire")
        body = *waiting, self._engine.sync_warp(), *self._moves(receiver, True), *clear
        return self._block("take over the accumulator of the CTA before", body)

    def _block(self, label: str, body: ir.Body) -> ir.Block:
        return ir.Block(label, body, orders=(self._handed, self.arrived), location=self._location)
