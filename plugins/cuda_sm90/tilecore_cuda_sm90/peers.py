"""Adds the cluster barriers and the fences that a kernel needs if it writes to or signals other blocks ("peers")."""

from __future__ import annotations

from dataclasses import replace

from tilecore import ir
from tilecore.plugin import Context, call, ref

from .store_order import FENCE, order_stores
from .wgmma import ASYNC_PROXY_FENCE

_MEET = call("cluster_sync")


class Peers:
    scope = "cluster"

    def place(self, kernel: ir.Kernel, context: Context) -> ir.Kernel:
        """A remote arrival overtakes earlier stores. If it may pass data, it and its wait get a fence."""
        arrivals = remote_arrivals(kernel)
        if not arrivals or not _passes_data(kernel.body):
            return kernel
        signalled = {each.barrier.buffer for each in arrivals}

        def fenced(stmt: ir.Stmt) -> ir.Body | None:
            fence = replace(FENCE, location=stmt.location)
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
        is_fenced = any(stmt.name == FENCE.name for stmt in ir.find(kernel.body, ir.Call))
        if not is_fenced and remote_arrivals(context.source):
            kernel = order_stores(kernel, context)
        has_unsignalled = any(len(_refs(store)) == 2 for store in stores)
        free_to_leave = _returns_that_leave_threads(kernel)

        def change(stmt: ir.Stmt) -> ir.Body | None:
            if isinstance(stmt, ir.Jump) and stmt.kind == "return" and stmt not in free_to_leave:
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


def _returns_that_leave_threads(kernel: ir.Kernel) -> set[ir.Jump]:
    """The returns in roles, if some threads have none. Those keep the block running, and may need the barrier first."""
    teams = {jump: role.team for role in ir.find(kernel.body, ir.Role) for jump in ir.find(role.body, ir.Jump)}
    returns = {jump: team.members for jump, team in teams.items() if jump.kind == "return"}  # of the innermost role
    return set(returns) if len(set().union(*returns.values())) < kernel.threads else set()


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
