"""A tile that is read before anything is written to it draws a warning, and starts at zero."""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from ...errors import warn
from ...ir.expr import loads_with_certainty
from ...layout.sites import is_plain, position_vars
from ..analysis.signals import awaited
from ..build import repeat, store

_CLEARED = ("shared", "fragment", "local")


def _unwritten(kernel: ir.Kernel) -> dict[ir.Buffer, ir.Stmt | None]:
    """Maps each tile that may be read before it is written to the reader to warn of, or to None for no warning."""
    # Roles run concurrently, so one role's write to a shared tile may precede a read that is earlier in the text.
    branches = ir.find(kernel.body, ir.If)
    roles = (s for s in branches if kernel.thread_var in ir.free_vars(s.condition) or awaited([s]))
    seen = {root for stmt in ir.walk(roles) for root in _overwritten(stmt) if root.scope == "shared"}
    # So may a peer's write, or the hardware's to a tile that is reserved for it. Clearing would race with those.
    seen.update(ir.written_by_peers(kernel.body), (a.buffer.root for a in ir.accesses(kernel.body) if not a.mode))
    found: dict[ir.Buffer, ir.Stmt | None] = {}
    doubtful: set[ir.Buffer] = set()  # fragments that have been used only in loops which may have had no trips

    def visit(body: ir.Body, in_loops: set[ir.Buffer], earlier: set[ir.Buffer]) -> None:
        """Find the unwritten reads in a body.

        `in_loops` has the tiles that the enclosing loops overwrite. `earlier` has those that may already be overwritten
        when the body first runs, because a condition such as `k > 0` skips it in the first iterations.
        """
        for stmt in body:
            for access in ir.own_accesses(stmt):
                root = access.buffer.root
                may_clear = isinstance(stmt, ir.Gemm) and access.writes and ir.value_of(stmt.clear) is None
                by_address = access.indices is None and access.region is None
                if access.reads and root.scope in _CLEARED and root not in seen and not (may_clear or by_address):
                    if root not in (earlier if _surely_reads(stmt, access) else in_loops):
                        found[root] = stmt
                    elif root.scope != "shared":  # clearing a shared tile would stop its loads from being prefetched
                        found[root] = None
                if access.reads and root in doubtful and not may_clear:
                    found.setdefault(root, None)
                doubtful.discard(root)
                seen.add(root)
            is_loop = isinstance(stmt, ir.For | ir.While)
            is_sure = isinstance(stmt, ir.Parallel) or (isinstance(stmt, ir.For) and ir.value_of(stmt.extent))
            inside = in_loops.union(*map(_overwritten, ir.walk([stmt]))) if is_loop else in_loops
            fresh = {each.root for each in ir.buffers_in([stmt])} - seen if is_loop and not is_sure else set()
            fresh |= doubtful if not is_sure else set()  # a body that may be skipped settles no doubt
            for inner in ir.bodies_of(stmt):
                visit(inner, inside, earlier if is_sure else in_loops)
            doubtful.update(each for each in fresh if each.scope == "fragment")
            if isinstance(stmt, ir.If) and ir.contains([stmt], ir.Jump):
                earlier = in_loops

    visit(kernel.body, set(), set())
    return found


def _overwritten(stmt: ir.Stmt) -> set[ir.Buffer]:
    """The buffers that the statement writes without surely reading them: `acc[i] += x` does not overwrite `acc`."""
    accesses = ir.own_accesses(stmt)
    updated = {access.buffer.root for access in accesses if access.reads and _surely_reads(stmt, access)}
    return {access.buffer.root for access in accesses if access.mode == "w"} - updated


def _surely_reads(stmt: ir.Stmt, access: ir.Access) -> bool:
    if access.indices is None or access.atomic:
        return True
    loads = (load for expr in ir.exprs_of(stmt) for load, is_sure in loads_with_certainty(expr) if is_sure)
    return any(ir.buffer_of(load) is access.buffer for load in loads)


def _clear(tile: ir.Buffer) -> ir.Body:
    def nest(position: list[ir.Expr]) -> ir.Body:
        if len(position) == len(tile.shape):
            return (replace(store(tile, position, 0), location=tile.location),)
        return repeat("i", tile.static_shape[len(position)], lambda index: nest([*position, index]), "serial")

    if tile.scope == "local":
        return nest([])
    position = position_vars(len(tile.shape))
    return (ir.Parallel(position, tile.shape, nest([*position]), label=f"clear {tile.name}", location=tile.location),)


def _with_cleared(body: ir.Body, tile: ir.Buffer) -> ir.Body:
    """The body with the tile zeroed as late as possible, outside loops, at a point that a whole team reaches."""

    def uses(part: ir.Body) -> bool:
        return any(buffer.root is tile for buffer in ir.buffers_in(part))

    first, *others = (position for position, stmt in enumerate(body) if uses((stmt,)))
    stmt = body[first]
    if isinstance(stmt, ir.If) and not others and not uses((replace(stmt, then=(), otherwise=()),)):
        arms = [arm for arm in ir.bodies_of(stmt) if uses(arm)]
        if len(arms) == 1 and not all(map(is_plain, arms[0])):
            inside = ir.map_bodies(stmt, lambda arm: _with_cleared(arm, tile) if uses(arm) else arm)
            return *body[:first], inside, *body[first + 1 :]
    leaves = (at for at in range(first) if ir.contains([body[at]], ir.Jump))
    first = next(leaves, first)
    return *body[:first], *_clear(tile), *body[first:]


def clear_unwritten_tiles(kernel: ir.Kernel, warns: bool) -> ir.Kernel:
    body = kernel.body
    for tile, reader in _unwritten(kernel).items():
        if warns and reader:
            warn(f"{tile.name} is read before anything is written to it, so it starts at zero", reader.location)
        if tile.scope != "local":
            body = _with_cleared(body, tile)
        else:
            declared = (s for s in ir.find(body, ir.Declare) if s.buffer is tile)
            afresh: dict[ir.Stmt, ir.Body] = {stmt: (stmt, *_clear(tile)) for stmt in declared}
            body = ir.rewrite(body, afresh.get) if afresh else (*_clear(tile), *body)
    return replace(kernel, body=body)
