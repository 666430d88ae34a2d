"""The `T.` operations for clusters: block ranks, the cluster barrier, multicast, and copies between blocks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilecore import ir
from tilecore import operations as op
from tilecore.plugin import call, flatten, ref, store, when

from ..tma_copies import TmaCopy
from ..wgmma import ASYNC_PROXY_FENCE
from .barriers import alloc_barrier
from .copies import load_hints

_FEATURE = "clusters"
_COPY = "T.copy_cluster"
_WHOLE_BLOCK = ir.BarrierIds("the cluster's barrier", by_hand=True)


def _rank() -> ir.Expr:
    """The block's rank in its cluster. It comes from block indices, not %cluster_ctarank, so it is provably uniform."""
    dims = op.cluster_dims()
    digits = [index % size if size > 1 else 0 for index, size in zip(op.block_indices(), dims, strict=True)]
    return ir.Facts().simplify(flatten(digits[::-1], dims[::-1]))


def block_rank_in_cluster() -> Any:
    """This block's linear index in its cluster, with x fastest."""
    return op.value(_rank())


def alloc_cluster_barrier(arrive_count: int | Sequence[int]) -> Any:
    """The same as `T.alloc_barrier`. Each block has its own barriers, which other blocks may signal from the start."""
    return alloc_barrier(arrive_count)


def _arrive(name: str, relaxed: bool) -> None:
    if op.cluster_size() > 1:
        # After this barrier, another block's multicast may overwrite what this thread has read: hence the proxy fence.
        op.native(name, _FEATURE, [*[ASYNC_PROXY_FENCE] * (not relaxed), call("cluster_arrive", constants=[relaxed])])


def _wait(name: str) -> None:
    if op.cluster_size() > 1:
        op.native(name, _FEATURE, [call("cluster_wait")])
    else:  # the hardware's cluster barrier would also wait for threads that the compiler adds, such as a producer's
        op.native(name, "named_barriers", [ir.Barrier(0, op.block_threads(), _WHOLE_BLOCK)], [ir.Barrier()])


def cluster_sync() -> None:
    """Wait for every thread of the cluster, and see what they have written."""
    _arrive("T.cluster_sync", False)
    _wait("T.cluster_sync")


def cluster_arrive() -> None:
    """The first half of `T.cluster_sync`: arrive and release this thread's memory accesses, without waiting."""
    _arrive("T.cluster_arrive", False)


def cluster_arrive_relaxed() -> None:
    """`T.cluster_arrive` without memory ordering: other threads may not see this thread's earlier accesses."""
    _arrive("T.cluster_arrive_relaxed", True)


def cluster_wait() -> None:
    """The second half of `T.cluster_sync`: wait until every thread of the cluster has arrived."""
    _wait("T.cluster_wait")


def copy_cluster(
    src: Any,
    dst: Any,
    *,
    dst_block: Any = None,
    cluster_mask: int | None = None,
    remote_barrier: Any = None,
    eviction_policy: str | None = None,
    coalesced_width: int | None = None,
    loop_layout: Any = None,
    annotations: Mapping[str, Any] | None = None,
) -> None:
    """Copy from a tensor to the ranks in `cluster_mask`, or from a shared tile to `dst` in the rank `dst_block`.

    With `cluster_mask`, every block must call it, and the tile is loaded on return. With `dst_block`, `src` may be
    overwritten on return. The receiver waits for one arrival on its `remote_barrier`, or else for a later signal.
    """
    copy = op.copy(src, dst, _COPY)
    if (dst_block is None) == (cluster_mask is None) or (dst_block is None and remote_barrier is not None):
        raise op.mistake(f"{_COPY} takes either cluster_mask, or dst_block with or without remote_barrier")
    source, target = copy.src.buffer, copy.dst.buffer
    scope = "global" if dst_block is None else "shared"
    if (source.scope, target.scope) != (scope, "shared") or source.dtype != target.dtype:
        form = "cluster_mask copies from a tensor" if dst_block is None else "dst_block copies from a shared tile"
        raise op.mistake(f"{_COPY} with {form} to a shared tile of its dtype, not from {source} to {target}")
    if dst_block is None:
        _multicast(replace(copy, hints=load_hints(eviction_policy, cluster_mask), strategy=TmaCopy.name))
    else:
        _send(copy, dst_block, None if remote_barrier is None else op.barrier(remote_barrier, _COPY))


def _once(*body: ir.Stmt) -> ir.Parallel:
    """Runs the body on one thread. It is a one-iteration Parallel, since the team is not known while tracing."""
    return ir.Parallel((ir.var("i"),), (1,), body, label=f"signal for {_COPY}")


def _multicast(copy: ir.Copy) -> None:
    """The mask's lowest rank loads the tile into all its blocks, after each has signalled that its copy is free."""
    mask, rank, tile = copy.hints["cluster_mask"], _rank(), copy.dst.buffer.name
    lowest = (mask & -mask).bit_length() - 1
    free = ref(op.new_barriers([mask.bit_count()], _COPY, f"{tile}_free").buffer, [0], "")
    full = ref(op.new_barriers([1], _COPY, f"{tile}_full").buffer, [0], "")
    phase = op.variable(f"{tile}_phase", 0)
    parity, is_inside = ir.load(phase, []), ir.make("eq", ir.make("shr", mask, rank) % 2, 1)
    handshake = [
        *when([is_inside], [_once(ir.Arrive(free, block=ir.const(lowest)))]),
        *when([ir.make("eq", rank, lowest)], [ir.Await(free, parity)]),
    ]
    body = [
        ASYNC_PROXY_FENCE,
        ir.Barrier(for_team=True),
        *handshake * (mask.bit_count() > 1),
        replace(copy, barrier=full),
    ]
    body += [ir.Barrier(for_team=True), _once(ir.Arrive(full)), ir.Await(full, parity), store(phase, [], 1 - parity)]
    op.native(_COPY, _FEATURE, body)


def _send(copy: ir.Copy, dst_block: Any, barrier: ir.Ref | None) -> None:
    """Copies to another block with per-thread stores, so the two tiles may have any shapes and swizzles."""
    rank, bits = op.index(dst_block, "dst_block"), copy.src.buffer.dtype.bits
    if op.cluster_size() == 1:
        raise op.mistake(f"{_COPY} with dst_block needs a T.ClusterKernel whose clusters have two blocks or more")
    if (ir.value_of(rank) or 0) not in range(op.cluster_size()):
        raise op.mistake(f"a cluster of {op.cluster_size()} blocks has no rank {dst_block}")
    counts = (width // bits for width in (128, 64, 32) if width >= bits)
    count = next((n for n in counts if _lies_in_runs(copy.src, n) and _lies_in_runs(copy.dst, n)), None)
    if count is None:
        names = f"{copy.src.buffer.name} and {copy.dst.buffer.name}"
        raise op.mistake(f"{_COPY} needs rows that start and end at multiples of 4 bytes, in both {names}")
    shape = copy.src.shape or (1,)
    counters = [ir.var("ijklmn"[axis % 6]) for axis in range(len(shape))]
    position = [*counters[:-1], counters[-1] * count][: len(copy.src.shape)]
    dst, src = (
        ir.Ref(copy.dst.buffer, copy.dst.at(position), "w", count),
        ir.Ref(copy.src.buffer, copy.src.at(position), "r", count),
    )
    counter = [barrier] if barrier else []
    piece = call("store_remote", dst, src, rank, *counter, constants=[count * bits // 8, bool(barrier)])
    body: list[ir.Stmt] = [ir.Parallel(tuple(counters), (*shape[:-1], shape[-1] // count), (piece,), label=copy.label)]
    if barrier:  # the signal also tells the receiver that the team has finished all that it did before
        signal = ir.Arrive(barrier, ir.const(math.prod(shape) * bits // 8), rank, "mbarrier_expect_remote")
        body += ir.Barrier(for_team=True), _once(signal)
    op.native(_COPY, _FEATURE, body)


def _lies_in_runs(region: ir.Region, count: int) -> bool:
    """Whether the region's rows split into aligned runs of `count` contiguous elements."""
    if count == 1:
        return True
    if region.axes[-1:] != (len(region.origin) - 1,):
        return False
    return all(op.is_multiple(each, count) for each in (region.origin[-1], region.shape[-1], region.buffer.shape[-1]))


OPERATIONS = (
    block_rank_in_cluster, alloc_cluster_barrier, cluster_sync, cluster_arrive, cluster_arrive_relaxed, cluster_wait,
    copy_cluster,
)  # fmt: skip
