"""Orders the stores of a cluster's blocks, which may take turns at one place in a tensor by arriving at each other.

A fence takes a trip to L2, so it goes after the stores and not before each signal. A persistent product then pays once
for each tile, or not at all if its blocks are proved to store apart:

    for tile:
        for k: wait; multiply; arrive at the peers
        store; fence

The peer needs no fence, since its stores cannot start before its wait has returned. TMA's stores are waited for.
"""

from __future__ import annotations

from dataclasses import replace

from tilecore import ir
from tilecore.plugin import Context, call
from tilecore_cuda_common.tensor_map import TensorMap

FENCE = call("fence_cluster")
_MOST_NAMES = 4  # an index is followed through a chain of this many Lets


def order_stores(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    writes = _ordered_writes(context.source.body)
    tensors = dict.fromkeys(each.buffer.root for each in writes)
    shared = [t for t in tensors if not _are_apart([each for each in writes if each.buffer.root is t], context.source)]
    body = _fenced(kernel.body, set(shared), False)
    if fences := [each for each in ir.find(body, ir.Call) if each.name == FENCE.name]:
        text = f"stores end with a cluster fence, since blocks may take turns at {', '.join(t.name for t in shared)}"
        context.note("schedule", text, fences[0].location)
    return replace(kernel, body=body)


def _ordered_writes(body: ir.Body) -> list[ir.Access]:
    """The writes to tensors whose order matters."""
    return [
        each for each in ir.accesses(body) if each.buffer.scope == "global" and each.writes and not each.commutes_as
    ]


def _are_apart(writes: list[ir.Access], kernel: ir.Kernel) -> bool:
    """Whether the ranks' boxes alternate in the tensor, as those from row `(2 * anything + rank) * 128` on do."""
    boxes = [each.region for each in writes if each.region]
    if len(boxes) < len(writes) or len({(box.buffer, box.axes, box.shape) for box in boxes}) > 1:
        return False
    names, facts = {let.var: let.value for let in ir.find(kernel.body, ir.Let)}, ir.Facts()
    extents = dict(zip(boxes[0].axes, boxes[0].shape, strict=True))

    def starts_at(rank: int, box: ir.Region, axis: int, block: ir.Var, size: int) -> bool:
        start, extent = box.origin[axis], extents.get(axis, 1)
        for _ in range(_MOST_NAMES):
            start = ir.substitute(start, names)
        start = ir.substitute(start, {block: ir.var("cluster") * size + rank})
        return facts.greatest_factor(ir.make("sub", start, rank * extent)) % (size * extent) == 0

    return all(
        any(
            all(starts_at(rank, box, axis, block, size) for box in boxes for rank in range(size))
            for axis in range(len(boxes[0].origin))
        )
        for block, size in zip(kernel.block_vars, kernel.cluster, strict=True)
        if size > 1
    )


def _signals(stmt: ir.Stmt) -> bool:
    """Whether it may signal a peer, or another role, which may pass the signal on."""
    return any(
        isinstance(each, ir.Arrive)
        or (isinstance(each, ir.Barrier) and not each.for_team)
        or any(access.releases for access in ir.own_accesses(each))
        for each in ir.walk([stmt])
    )


def _fenced(body: ir.Body, tensors: set[ir.Buffer], is_followed: bool) -> ir.Body:
    """The body with a fence after each run of stores that a signal may follow, in it or (`is_followed`) after it."""
    last_signal = max((at for at, stmt in enumerate(body) if _signals(stmt)), default=-1)
    out: list[ir.Stmt] = []
    owed: ir.Body = ()
    for at, stmt in enumerate(body):
        follows, signals = is_followed or at < last_signal, _signals(stmt)
        if signals or ir.find_operands([stmt], TensorMap) or ir.contains([stmt], ir.Jump):
            again = signals and isinstance(stmt, ir.For | ir.While)
            out += *owed, _fenced_inside(stmt, tensors, follows or again)
            owed = ()
        else:
            out.append(stmt)
            if follows and any(each.buffer.root in tensors for each in _ordered_writes((stmt,))):
                owed = (replace(FENCE, location=stmt.location),)
    return *out, *owed


def _fenced_inside(stmt: ir.Stmt, tensors: set[ir.Buffer], is_followed: bool) -> ir.Stmt:
    if isinstance(stmt, ir.Fork):  # its roles do not follow one another
        return replace(stmt, body=tuple(_fenced_inside(role, tensors, is_followed) for role in stmt.body))
    return ir.map_bodies(stmt, lambda inner: _fenced(inner, tensors, is_followed))
