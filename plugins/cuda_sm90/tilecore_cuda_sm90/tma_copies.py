"""The TMA copy strategy: for stores to global memory where TMA is faster, and for every `T.tma_copy`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from tilecore import ir
from tilecore.errors import ProgramError
from tilecore.plugin import Context, CopyOffer, Decline, call, plain_copy_cycles, ref, store, unflatten, when

from .peers import remote_arrivals
from .roles import by_one_lane
from .tma import Transfer, plan_transfer, signals_others
from .wgmma import ASYNC_PROXY_FENCE

_QUEUE = "tma"
_GLOBAL_FENCE = call("fence_proxy_async", constants=["all"])
_ON_A_BARRIER = ir.Token("loads", ir.WaitCode(()), "barrier", by_hand=True)


def _wait(read_only: bool) -> ir.Call:
    return call("tma_store_wait", constants=[ir.PENDING, read_only])


@cache
def stores_by_hand(read_only: bool) -> ir.Token:
    return ir.Token("stores", ir.WaitCode((_wait(read_only),)), _QUEUE, by_hand=True)


class TmaCopy:
    """One thread starts the copy. A store is not waited for until its source tile is about to be overwritten."""

    name = "tma"

    def offer(self, copy: ir.Copy, context: Context) -> CopyOffer | Decline | None:
        if not copy.strategy:
            if (copy.src.buffer.scope, copy.dst.buffer.scope) != ("shared", "global"):
                return None
            has_peers = context.source.cluster != (1, 1, 1) and copy.dst.buffer.root in ir.roots_read(
                context.source.body
            )
            if has_peers or signals_others(context.source):
                return Decline("the kernel may signal that its stores have landed")
        transfer = plan_transfer(copy, context, any_origin=True)
        if not isinstance(transfer, Decline):
            return CopyOffer(60 + plain_copy_cycles(copy) / 4, Started(copy, transfer, context))
        if copy.hints.keys() & {"cluster_mask", "leader_scope_threads"}:  # a per-thread copy would not honour these
            raise ProgramError(f"TMA cannot {copy.label}: {transfer.reason}", copy.location)
        return transfer


@dataclass(frozen=True)
class Started:
    copy: ir.Copy
    transfer: Transfer
    context: Context

    def __call__(self) -> ir.Body:
        self.transfer.rely_on_premises(self.context)
        token, body = (_ON_A_BARRIER, self._load(self.copy.barrier)) if self.copy.barrier else self._store()
        return (
            ir.Block(
                self.copy.label, body, token, ASYNC_PROXY_FENCE, global_fence=_GLOBAL_FENCE, location=self.copy.location
            ),
        )

    def _leads(self, count: int) -> list[ir.Expr]:
        """The predicate for the first `count` threads of the team, or of each group of `leader_scope_threads`."""
        scope, rank = self.copy.hints.get("leader_scope_threads", self.context.threads), self.context.thread
        rank = rank % scope if scope < self.context.threads else rank
        return (
            []
            if min(scope, self.context.threads) == count
            else [ir.make("eq", rank, 0) if count == 1 else rank < count]
        )

    def _by_the_leader(self, body: Iterable[ir.Stmt]) -> ir.Body:
        if self.context.team.is_made_of(32):
            return when(self._leads(32), by_one_lane(body))
        return when(self._leads(1), body)

    def _load(self, barrier: ir.Ref) -> ir.Body:
        transfer, eviction = self.transfer, self.copy.hints.get("eviction_policy")
        loads = transfer.load(barrier, eviction, self.context)
        if (mask := self.copy.hints.get("cluster_mask", 0)) & mask - 1:
            rank, lowest = ir.var("rank"), (mask & -mask).bit_length() - 1
            is_outside = ir.make("eq", ir.make("shr", mask, rank) % 2, 0)
            for_all = transfer.load(barrier, eviction, self.context, mask)
            loads = (
                call("cluster_rank", result=rank),
                ir.If(ir.make("eq", rank, lowest), for_all, when([is_outside], loads)),
            )
        return self._by_the_leader((call("mbarrier_expect_bytes", barrier, transfer.bytes), *loads))

    def _store(self) -> tuple[ir.Token, ir.Body]:
        copy, transfer, context, is_first = self.copy, self.transfer, self.context, self._leads(1)
        tensor, body = copy.dst.buffer.root, context.source.body
        is_alone = sum(access.buffer.root is tensor or access.releases for access in ir.accesses(body)) == 1
        is_alone &= not remote_arrivals(context.source)

        def issue(in_tile: list[ir.Expr], coordinates: list[ir.Expr]) -> ir.Stmt:
            return call(
                "tma_store", ref(transfer.tile, in_tile, "r"), transfer.map, *coordinates, constants=[len(coordinates)]
            )

        stores = transfer.each_box(issue)
        if transfer.guard:
            stores = (ir.If(ir.all_of(transfer.guard), stores, (*self._element_by_element(), _GLOBAL_FENCE)),)
        started = when(is_first, (*stores, call("tma_store_commit")))
        # If this is the tensor's only access, runs once and meets no release or peer, nothing waits for its writes.
        repeats = any(isinstance(s, ir.For | ir.While) and tensor in ir.roots_written([s]) for s in ir.walk(body))
        lands = () if is_alone and not repeats else ir.WaitCode(when(is_first, [_wait(False)]))(0)
        return copy.token or ir.Token(
            copy.label, ir.WaitCode(when(is_first, [_wait(True)])), _QUEUE, lands=lands
        ), started

    def _element_by_element(self) -> ir.Body:
        """The fallback for a tile at a negative coordinate, which TMA cannot store. It is rare, so short but slow."""
        src, dst, number = self.copy.src, self.copy.dst, ir.var("element")
        position = unflatten(number, src.shape)
        element = store(dst.buffer, dst.at(position), ir.load(src.buffer, src.at(position)))
        return (ir.For(number, ir.const(math.prod(src.shape)), (element,), "rolled"),)
