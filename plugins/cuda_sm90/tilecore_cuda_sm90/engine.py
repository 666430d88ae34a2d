"""What the planner needs to know of TMA, to give its loads to a producer warp."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from tilecore import ir
from tilecore.plugin import BulkEngine, BulkLoad, Context, Decline, Resources, WarpStore, call
from tilecore_cuda_common import forced_includes

from .pages import offer_pages
from .registers import share_registers, why_no_room
from .roles import by_one_lane
from .tma import MOST_BOX_EXTENT, PAIR, TmaLoad, Transfer, plan_transfer
from .warp_store import FINISH, offer_warp_store
from .wgmma import ASYNC_PROXY_FENCE, WARPGROUP

# A hint on a load whose tiles follow each other from row 0 of the tensor: no result depends on rows from this one on.
# They are then not loaded. TMA takes several times as long to make up a row outside the tensor as to load one.
USED_ROWS = "used_rows"
# Matches user CUDA that may read the block size or use a block barrier, which added producer threads would break. Any
# #include matches too, except CUDA's number types and a few C headers.
_MAY_SEE_THE_BLOCK = re.compile(
    r"__syncthreads|__barrier_sync|blockDim|%ntid|\bbar(rier)?\.(cta|sync|red|arrive)"
    r"|#\s*include\s*(?!<(cuda_(fp|bf)\d+\.h|c?(std(int|io)|math|assert|float)(\.h)?)>)\S"
)


@dataclass(frozen=True, eq=False)
class _EdgeLoad(TmaLoad):
    """Loads only a tile's first rows."""

    edge: tuple[Transfer, ...]  # one for each CTA that takes part

    @property
    def bytes(self) -> int:
        return sum(each.bytes for each in self.edge)

    def start(self, barrier: ir.Ref, rank: ir.Expr | None, context: Context) -> ir.Body:
        first, *second = (each.load(barrier, self.eviction, context, 0 if rank is None else PAIR) for each in self.edge)
        return (ir.If(ir.make("eq", rank, 0), first, *second),) if second else first


@dataclass(frozen=True, eq=False)
class _RaggedLoad(TmaLoad):
    """Loads whole tiles, except that the last one is shorter."""

    is_last: ir.Expr
    last: _EdgeLoad

    @property
    def bytes_now(self) -> ir.Expr:
        return ir.make("select", self.is_last, self.last.bytes, self.bytes)

    def start(self, barrier: ir.Ref, rank: ir.Expr | None, context: Context) -> ir.Body:
        return (ir.If(self.is_last, self.last.start(barrier, rank, context), super().start(barrier, rank, context)),)


def _least(*numbers: Any) -> Any:
    return min(numbers) if all(isinstance(each, int) for each in numbers) else ir.make("min", *numbers)


def _edge(transfer: Transfer, used: Any, parts: int) -> tuple[Transfer, ...]:
    """The transfers of the last tile's rows, which end at row `used`. If that is dynamic, so are their boxes."""
    tensor = transfer.tensor
    count = (used - 1) % tensor.shape[0] + 1
    # A grid may have whole tiles past a dynamic end. Those load the last tile's rows too.
    back = 0 if isinstance(used, int) else used - count - tensor.origin[tensor.axes[0]]
    if parts == 1:
        return (transfer.rows("edge", count, back),)
    cut = (count + 15) // 16 * 8  # the second must start with the swizzle's pattern, of 8 rows
    # The second CTA loads a row even if none is left. Otherwise the first would not wait for it, and could run ahead.
    rest = _least(cut, count - 1)
    return transfer.rows("edge", _least(cut, count), back), transfer.rows("rest", count - rest, back + rest, cut)


class TmaEngine(BulkEngine):
    name = "TMA"
    fence = ASYNC_PROXY_FENCE
    schedule_fence = call("schedule_fence")
    gathering_threads = WARPGROUP

    def __init__(self, *, multicasts: bool, most_held: int = 0) -> None:
        self.multicasts, self.most_held = multicasts, most_held

    def why_no_producer(self, kernel: ir.Kernel, context: Context) -> Decline | None:
        if kernel.threads % 32 or kernel.threads + WARPGROUP > context.target.max_threads:
            return Decline("it takes whole warps, and room for four more")
        called = [str(each.constants[0]) for each in ir.find(kernel.body, ir.Call) if each.name == "extern"]
        is_unseen = called and forced_includes(context.options)
        if is_unseen or any(map(_MAY_SEE_THE_BLOCK.search, (*context.program.sources, *called))):
            return Decline("the program's own CUDA may rely on the block's size or its barrier")
        return why_no_room(kernel, context)

    def awaits_previous_kernel(self, stmt: ir.Stmt) -> bool:
        return isinstance(stmt, ir.Call) and stmt.name == "grid_dependency_wait"

    def resources(self, kernel: ir.Kernel, shared_bytes: int, context: Context) -> Resources:
        return share_registers(kernel, shared_bytes, context)

    def offer_load(self, copy: ir.Copy, parts: int, context: Context) -> BulkLoad | Decline:
        if copy.var is not None:
            return offer_pages(copy, context) if parts == 1 else Decline("gathered rows are not multicast")
        transfer = plan_transfer(copy, context, parts, in_ring=True)
        if isinstance(transfer, Decline):
            return transfer
        eviction, used, span = copy.hints.get("eviction_policy"), copy.hints.get(USED_ROWS, 0), copy.src.shape[0]
        is_constant = isinstance(used, int)
        if not 0 < (used % span if is_constant else span) <= MOST_BOX_EXTENT:
            return TmaLoad(transfer, eviction)
        last = _EdgeLoad(transfer, eviction, _edge(transfer, used, parts))
        if is_constant and used < span:
            return last
        return _RaggedLoad(transfer, eviction, copy.src.origin[copy.src.axes[0]] > used - span, last)

    def arrive_after_copies(self, barrier: ir.Ref) -> ir.Stmt:
        return ir.Arrive(barrier, instruction="copy_async_arrive")

    def offer_store(self, copy: ir.Copy, adds: bool, depth: int, context: Context) -> WarpStore | Decline:
        return offer_warp_store(copy, adds, depth, context)

    def finish_stores(self) -> ir.Body:
        return (FINISH,)

    def by_one_lane(self, body: ir.Body) -> ir.Body:
        return by_one_lane(body)

    def find_warp(self, result: ir.Var) -> ir.Stmt:
        return call("warp_index", result=result)

    def count_ctas(self, result: ir.Var) -> ir.Stmt:
        return call("launched_blocks", result=result)

    def sync_warp(self) -> ir.Stmt:
        return call("sync_warp")

    def sync_cluster(self) -> ir.Stmt:
        return call("cluster_sync")

    def move_accumulator(self, held: ir.Ref, stored: ir.Ref, pitch: int) -> ir.Stmt:
        name = "load_accumulator" if held.mode == "w" else "store_accumulator"
        return call(name, held, stored, constants=[held.buffer.dtype, held.buffer.size, pitch])
