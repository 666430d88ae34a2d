"""Warp specialisation: an added producer warp runs ahead of the user's threads, and feeds them tiles by TMA."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from tilecore import ir
from tilecore.plugin import Context, Decline, Stream, Thrift, call, find_streams, replay

from .dealing import choose_walk
from .epilogue import Stores, plan_warp_stores
from .product_loop import ProductLoop
from .registers import RegisterPlan
from .relay import Relay
from .ring import RESERVED_BYTES, Ring, bytes_of, deepened, rings_for
from .roles import CONSUMERS, by_one_lane
from .stagger import StaggeredFinish
from .tma import Transfer, plan_streams
from .trailing import TrailingStore
from .warp_store import FINISH

# CUDA that may read the block's size or use its barrier. Only the headers of number types and of C do neither.
_MAY_SEE_THE_BLOCK = re.compile(
    r"__syncthreads|__barrier_sync|blockDim|%ntid|\bbar(rier)?\.(cta|sync|red|arrive)"
    r"|#\s*include\s*(?!<(cuda_(fp|bf)\d+\.h|c?(std(int|io)|math|assert|float)(\.h)?)>)\S"
)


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
        if any(map(_MAY_SEE_THE_BLOCK.search, context.program.sources)):
            return Decline("the program's own CUDA may rely on the block's size or its barrier")
        plans = plan_streams(kernel, streams, context, 1)
        refused = [(stream, why) for stream, why in plans.items() if isinstance(why, Decline)]
        for stream, why in refused:
            context.note("copy", f"{stream.copy.label}: tma declined: {why.reason}", stream.copy.location)
        transfers = {stream: plan for stream, plan in plans.items() if isinstance(plan, Transfer)}
        if not any(stream.loop for stream in transfers):
            return Decline("TMA can load none of the pipelined tiles")
        return _specialized(kernel, transfers, context)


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


def _shared_bytes(kernel: ir.Kernel, rings: Sequence[Ring], stores: Stores, context: Context) -> int:
    consumer = _consumer(kernel.body, rings, dict.fromkeys(stores, ()))
    tiles = {each.root for each in ir.buffers_in(consumer) if each.scope == "shared"}
    return bytes_of(tiles | {store.staging for store in stores.values() if store}, context)


def _choose_stores(kernel: ir.Kernel, rings: Sequence[Ring], depths: Sequence[int], context: Context) -> Stores:
    """With the first of the depths that fits."""
    for depth in depths:
        stores = plan_warp_stores(kernel, depth, context)
        if _shared_bytes(kernel, rings, stores, context) + RESERVED_BYTES <= context.target.shared_bytes:
            break
    for store in filter(None, stores.values()):
        text = f"each warp {'adds' if store.adds else 'stores'} its own rows of {store.copy.src.buffer.name} by TMA"
        context.note("copy", text, store.copy.location)
    return stores


def _specialized(kernel: ir.Kernel, transfers: dict[Stream, Transfer], context: Context) -> ir.Kernel:
    rings = rings_for(list(transfers), context)
    walk, halves = choose_walk(kernel, rings, context)
    transfers |= halves
    pairs = dict.fromkeys(halves, walk.rank) if walk else {}
    product = ProductLoop.find(kernel, transfers) if walk else None
    adds_extras = context.thrift < Thrift.NO_EXTRAS
    has_next_tile = walk is not None and walk.likely_waves != 1
    # A block that ends with its tile has nothing to do under its last stores. Those that trail need no second piece.
    depths = [0] if not walk else [1] if product and has_next_tile else [2, 1]
    has_stores = adds_extras and context.options.allows("warp_stores")
    stores = _choose_stores(kernel, rings, depths, context) if has_stores else {}
    maps = [*transfers.values(), *(store.transfer for store in stores.values() if store)]
    for transfer in maps:
        transfer.rely_on_premises(context)

    shared_bytes = _shared_bytes(kernel, rings, stores, context)
    plan = RegisterPlan.of(kernel, shared_bytes, context)
    context.thread_registers = plan.consumer_registers
    if walk and adds_extras and plan.is_alone and context.options.allows("deepen"):
        rings = deepened(rings, context.target.shared_bytes - shared_bytes, context)
    instead = {stmt: store.lower(store.pieces, context) if store else () for stmt, store in stores.items()}
    relay, trailing, stagger = None, None, None
    if walk and product and plan.is_alone:  # where two blocks share a processor, each fills the other's gaps
        relay = Relay.plan(walk, product, rings, context)
        for stmt, store in [(stmt, store) for stmt in product.after if (store := stores.get(stmt))][-1:]:
            if not has_next_tile:
                stagger = StaggeredFinish.plan(product, rings, context)
            elif trailing := TrailingStore.plan(product, store, context):
                instead[stmt] = trailing.lower()
    for ring in rings:
        ring.blocks = 2 if pairs.keys() & ring.streams else 1
        context.note(
            "schedule", f"a producer warp loads {ring.name} by TMA, {ring.versions} deep", ring.streams[0].copy.location
        )

    # The producer loads in the order in which the consumers wait, so neither can wait for the other for ever.
    def loads_before(stmt: ir.Stmt) -> list[ir.Stmt]:
        return [ring.fill(transfers, pairs) for ring in rings if ring.first_reader is stmt]

    producer, consumer = replay(kernel.body, loads_before), _consumer(kernel.body, rings, instead)
    producer = _rolled(producer)
    if trailing:
        consumer = trailing.within(consumer)
    if stagger:
        consumer = stagger.within(consumer)
    if walk and product and walk.has_stand_ins:
        producer, consumer = (
            ProductLoop.around(product.loop, body).ending_if(walk.is_real) for body in (producer, consumer)
        )
    if relay:
        producer, consumer = relay.around(producer, holds_sums=False), relay.around(consumer, holds_sums=True)
    elif walk:
        producer, consumer = walk.around(producer), walk.around(consumer)
    if trailing:
        consumer = (trailing.start(), *consumer, trailing.finish())

    users = kernel.threads
    prefetches = [call("tma_prefetch_map", transfer.map) for transfer in maps]
    barriers = [*(stmt for ring in rings for stmt in ring.initialise_barriers()), call("mbarrier_init_fence")]
    starts = [stmt for ring in rings for stmt in ring.start_producer()]
    everyone = [call("cluster_sync")] if pairs else [ir.Barrier()]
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
        *(everyone if pairs else ()),  # a block must outlive its peer's signals to it
    )
    kernel = replace(kernel, body=body, threads=users + plan.producer_threads, min_blocks=plan.blocks)
    return relay.launched(kernel) if relay else walk.launched(kernel, walk.fewest_workers()) if walk else kernel
