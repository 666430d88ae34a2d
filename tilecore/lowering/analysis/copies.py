"""Available copies: the shared tiles that still equal a fragment at a product, as one was copied from the other."""

from __future__ import annotations

from ... import ir

Copies = dict[ir.Buffer, ir.Region]  # for a fragment, the shared region that equals it


def _made_by(stmt: ir.Stmt) -> Copies:
    if not isinstance(stmt, ir.Copy) or stmt.strategy or stmt.src.buffer.dtype != stmt.dst.buffer.dtype:
        return {}
    return {
        held.buffer: tile
        for held, tile in ((stmt.src, stmt.dst), (stmt.dst, stmt.src))
        if (held.buffer.scope, tile.buffer.scope) == ("fragment", "shared")
        and held.shape == held.buffer.shape
        and all(map(ir.is_index_arithmetic, tile.origin))
    }


def available_copies(kernel: ir.Kernel) -> dict[ir.Stmt, Copies]:
    """The copies that hold at each product. None do where roles or barrier objects may hand a tile over."""
    found: dict[ir.Stmt, Copies] = {}

    def visit(body: ir.Body, known: Copies) -> None:
        for stmt in body:
            if known:
                # A call, such as a cluster's barrier, may let another CTA write the tile.
                written, calls = ir.roots_written([stmt]), ir.contains([stmt], ir.Call, ir.Atomic)
                known = {a: b for a, b in known.items() if not calls and written.isdisjoint((a.root, b.buffer.root))}
            if isinstance(stmt, ir.Gemm):
                found[stmt] = known
            for inner in ir.bodies_of(stmt):
                visit(inner, known)
            known = known | _made_by(stmt)

    if ir.contains(kernel.body, ir.Gemm) and not kernel.barriers and not ir.contains(kernel.body, ir.Role):
        visit(kernel.body, {})
    return found


def without_dead_copies(body: ir.Body, copies: dict[ir.Stmt, Copies]) -> ir.Body:
    """Drops the loads of those fragments that nothing reads any more."""
    if dead := {held.root for known in copies.values() for held in known}:
        dead -= ir.roots_read(body)
    return ir.rewrite(body, lambda s: [] if isinstance(s, ir.Copy) and _made_by(s) and s.dst.buffer in dead else None)
