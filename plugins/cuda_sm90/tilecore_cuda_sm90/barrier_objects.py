"""Initialises the program's and the planner's mbarriers, and fences those that pass data between blocks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from tilecore import ir
from tilecore.plugin import Context, call, ref, when
from tilecore_cuda_common.tensor_map import TensorMap

from .roles import by_one_lane


def _only_names_a_value(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Assume) or (isinstance(stmt, ir.Call) and stmt.name == "shuffle")


def _signalled_remotely(stmt: ir.Stmt) -> ir.Buffer | None:
    if isinstance(stmt, ir.Call) and stmt.name == "mbarrier_expect_remote":
        return ir.buffers_in([stmt])[0]
    return stmt.barrier.buffer if isinstance(stmt, ir.Arrive) and stmt.block is not None else None


def _stored(body: ir.Body) -> set[ir.Buffer]:
    return {each.buffer.root for each in ir.accesses(body) if each.buffer.scope == "global" and each.mode == "w"}


def _stored_beside(body: ir.Body, signals: set[ir.Stmt], step: int) -> Iterator[ir.Buffer]:
    """The tensors with a plain store that follows (`step` 1) or precedes (-1) a signal, but not in another role."""
    for at, stmt in enumerate(body[::step]):
        if not signals.isdisjoint(ir.walk([stmt])):
            yield from () if isinstance(stmt, ir.Role) else _stored(body[::step][at + 1 :])
            yield from (each for inner in ir.bodies_of(stmt) for each in _stored_beside(inner, signals, step))


def _stores_in_turns(body: ir.Body, arrivals: set[ir.Stmt], waits: set[ir.Stmt]) -> bool:
    """Whether the innermost loop around an arrival and a wait stores too: after one trip's wait, before an arrival.

    A loop further out is one over tiles, around a ring of buffers. Its stores do not count.
    """
    loops = (each for each in ir.find(body, ir.For, ir.While) if not ir.contains([each], ir.Role))
    inside = {loop: set(ir.walk([loop])) for loop in loops}
    with_both = {loop for loop, own in inside.items() if own & arrivals and own & waits}
    return any(_stored((loop,)) for loop in with_both if inside[loop] & with_both == {loop})


def _passes_data(kernel: ir.Kernel, arrivals: set[ir.Stmt], waits: set[ir.Stmt]) -> bool:
    """Whether it stores to a peer's tile with no `remote_barrier`, or may order peers' accesses to a tensor.

    Else a remote arrival only hands a tile back, and needs no fence, which would cost a trip to L2. Indices prove
    nothing here, since two blocks may take turns at the same place.
    """
    if any(each.name == "store_remote" and not each.constants[1] for each in ir.find(kernel.body, ir.Call)):
        return True
    tensors = {root for root in ir.roots_written(kernel.body) if root.scope == "global"}
    uses = {(a.buffer.root, a.mode, a.commutes_as) for a in ir.accesses(kernel.body) if a.buffer.root in tensors}
    twice = set(_stored_beside(kernel.body, arrivals, -1)) & set(_stored_beside(kernel.body, waits, 1))
    return len(uses) > len(tensors) or bool(twice) or _stores_in_turns(kernel.body, arrivals, waits)


class BarrierObjects:
    scope = "barrier"

    def place(self, kernel: ir.Kernel, context: Context) -> ir.Kernel:
        """An arrival at another block's barrier overtakes earlier stores, unless a fence lies between."""
        arrivals = set(filter(_signalled_remotely, ir.walk(kernel.body)))
        signalled = set(map(_signalled_remotely, arrivals))
        waits: set[ir.Stmt] = {each for each in ir.find(kernel.body, ir.Await) if each.barrier.buffer in signalled}
        if not arrivals or not _passes_data(kernel, arrivals, waits):
            return kernel

        def fenced(stmt: ir.Stmt) -> ir.Body | None:
            fence = replace(call("fence_cluster"), location=stmt.location)
            return (stmt, fence) if stmt in waits else (fence, stmt) if stmt in arrivals else None

        return replace(kernel, body=ir.rewrite(kernel.body, fenced))

    def allocate(self, kernel: ir.Kernel, context: Context) -> ir.Kernel:
        """One thread initialises the mbarriers, while another warp prefetches the tensor maps."""
        used = set(ir.buffers_in(kernel.body)) if kernel.barriers else set()
        barriers = [
            replace(call("mbarrier_init", ref(array, [n], ""), count), location=array.location)
            for array, counts in kernel.barriers.items()
            if array in used
            for n, count in enumerate(counts)
        ]
        if not barriers:
            return kernel
        set_up = (*barriers, call("mbarrier_init_fence"))
        maps = dict.fromkeys(ir.find_operands(kernel.body, TensorMap))
        # Prefetching a tensor map does not access the tensor's data, so `orders` asks for no barrier after it.
        fetches = [ir.Block("", (call("tma_prefetch_map", each),), orders=(each.tensor.root,)) for each in maps]
        if kernel.threads < 64:
            start: ir.Stmt = ir.Block(
                "set up the barriers", when([ir.make("eq", context.thread, 0)], (*set_up, *fetches))
            )
        else:
            other = min(max(context.threads // 32, 1), kernel.threads // 32 - 1) * 32
            roles = [ir.Role("set up the barriers", 0, 32, by_one_lane(set_up))]
            roles += [ir.Role("fetch the tensor maps", other, 32, by_one_lane(fetches))] * bool(fetches)
            start = ir.Fork(tuple(roles))
        everyone = ir.Barrier() if kernel.cluster == (1, 1, 1) else call("cluster_sync")
        named = tuple(itertools.takewhile(_only_names_a_value, kernel.body))  # their latency overlaps the set-up
        return replace(kernel, body=(*named, start, everyone, *kernel.body[len(named) :]))
