"""Adds the cluster barriers and the fences that a kernel needs if it writes to or signals other blocks ("peers")."""

from __future__ import annotations

from dataclasses import replace

from tilecore import ir
from tilecore.plugin import Context, call, ref
from tilecore_cuda_common.tensor_map import TensorMap

from .wgmma import ASYNC_PROXY_FENCE

_MEET, _FENCE = call("cluster_sync"), call("fence_cluster")


class Peers:
    scope = "cluster"

    def place(self, kernel: ir.Kernel, context: Context) -> ir.Kernel:
        """A remote arrival overtakes earlier stores. If it may pass data, it and its wait get a fence."""
        arrivals = remote_arrivals(kernel)
        if not arrivals or not _passes_data(kernel.body):
            return kernel
        signalled = {each.barrier.buffer for each in arrivals}

        def fenced(stmt: ir.Stmt) -> ir.Body | None:
            fence = replace(_FENCE, location=stmt.location)
            if isinstance(stmt, ir.Await) and stmt.barrier.buffer in signalled:
                return stmt, fence
            return (fence, stmt) if stmt in arrivals else None

        return replace(kernel, body=ir.rewrite(kernel.body, fenced))

    def allocate(self, kernel: ir.Kernel, context: Context) -> ir.Kernel:
        if context.source.cluster == (1, 1, 1):
            return kernel
        body, stores = context.source.body, _remote_stores(context.source)
        tiles = ir.written_by_peers(body)
        if not tiles and not remote_arrivals(context.source):
            return kernel
        barriers = {signal.buffer for store in stores for signal in _refs(store)[2:]}
        is_fenced = any(stmt.name == _FENCE.name for stmt in ir.find(kernel.body, ir.Call))
        if not is_fenced and remote_arrivals(context.source):
            kernel = replace(kernel, body=_with_stores_fenced(kernel.body))
        has_unsignalled = any(len(_refs(store)) == 2 for store in stores)

        def change(stmt: ir.Stmt) -> ir.Body | None:
            if isinstance(stmt, ir.Jump) and stmt.kind == "return":
                return _MEET, stmt
            # A peer's stores use the generic proxy. Barrier placement cannot see them in this block's code, so fence
            # here.
            if isinstance(stmt, ir.Await) and stmt.barrier.buffer in barriers:
                return stmt, ASYNC_PROXY_FENCE
            return (stmt, ASYNC_PROXY_FENCE) if has_unsignalled and _acquires(stmt) else None

        # A peer may write a tile at any time, so the tile must not share its bytes. A block must also be running while
        # peers access it, so the cluster synchronises at the start and before every exit.
        reserved = (call("reserve_tile", ref(tile, [0] * len(tile.shape), "")) for tile in tiles)
        has_met = any(isinstance(stmt, ir.Call) and stmt.name == _MEET.name for stmt in kernel.body)
        return replace(kernel, body=(*reserved, *[_MEET] * (not has_met), *ir.rewrite(kernel.body, change), _MEET))


def remote_arrivals(kernel: ir.Kernel) -> list[ir.Arrive]:
    return [each for each in ir.find(kernel.body, ir.Arrive) if each.block is not None]


def _passes_data(body: ir.Body) -> bool:
    """Whether it stores to a peer's tile with no `remote_barrier`, or accesses a tensor that it writes in two ways."""
    if any(each.name == "store_remote" and not each.constants[1] for each in ir.find(body, ir.Call)):
        return True
    tensors = {root for root in ir.roots_written(body) if root.scope == "global"}
    uses = {(a.buffer.root, a.mode, a.commutes_as) for a in ir.accesses(body) if a.buffer.root in tensors}
    return len(uses) > len(tensors)


def _signals(stmt: ir.Stmt) -> bool:
    """Whether it may signal a peer, or another role, which may pass the signal on."""
    return any(
        isinstance(each, ir.Arrive)
        or (isinstance(each, ir.Barrier) and not each.for_team)
        or any(access.releases for access in ir.own_accesses(each))
        for each in ir.walk([stmt])
    )


def _stores(stmt: ir.Stmt) -> bool:
    """Whether it writes a tensor in a way whose order matters."""
    return any(each.buffer.scope == "global" and each.writes and not each.commutes_as for each in ir.accesses([stmt]))


def _with_stores_fenced(body: ir.Body, is_followed: bool = False) -> ir.Body:
    """Puts a fence after stores that a signal may follow, since a peer may then store to the same place.

    A fence takes a trip to L2, so it goes with the stores and not with the signals. A persistent product then pays
    once for each tile:

        for tile:
            for k: wait; multiply; arrive at the peers
            store; fence

    The peer needs none, since its stores cannot start before its wait has returned. Nor do TMA's stores, which are
    waited for.
    """
    last_signal = max((at for at, stmt in enumerate(body) if _signals(stmt)), default=-1)
    out: list[ir.Stmt] = []
    owed: ir.Body = ()
    for at, stmt in enumerate(body):
        follows, signals = is_followed or at < last_signal, _signals(stmt)
        if signals or ir.find_operands([stmt], TensorMap) or ir.contains([stmt], ir.Jump):
            again = signals and isinstance(stmt, ir.For | ir.While)
            out += *owed, _fenced_inside(stmt, follows or again)
            owed = ()
        else:
            out.append(stmt)
            owed = (replace(_FENCE, location=stmt.location),) if follows and _stores(stmt) else owed
    return (*out, *owed)


def _fenced_inside(stmt: ir.Stmt, is_followed: bool) -> ir.Stmt:
    if isinstance(stmt, ir.Fork):  # its roles do not follow one another
        return replace(stmt, body=tuple(_fenced_inside(role, is_followed) for role in stmt.body))
    return ir.map_bodies(stmt, lambda inner: _with_stores_fenced(inner, is_followed))


def _acquires(stmt: ir.Stmt) -> bool:
    """Whether it may make a peer's stores visible. The wait for a remote arrival is followed by a cluster fence."""
    if isinstance(stmt, ir.Call):
        return stmt.name in ("cluster_wait", "sync_grid", "fence_cluster")
    return any(access.acquires for access in ir.own_accesses(stmt))


def _remote_stores(kernel: ir.Kernel) -> list[ir.Call]:
    return [stmt for stmt in ir.find(kernel.body, ir.Call) if stmt.name == "store_remote"]


def _refs(store: ir.Call) -> list[ir.Ref]:
    """The Refs of a remote store: destination, source and, if it has one, barrier."""
    return ir.find_operands([store], ir.Ref)
