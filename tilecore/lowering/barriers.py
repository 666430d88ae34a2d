"""Places barriers and fences, so that statements take effect in program order across the block."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from .. import ir
from .context import Context
from .footprints import Clashes, Footprint, footprints, own_footprints

_MOST_OPEN = 64  # accesses that each new one is compared with; past that, a barrier is cheaper than the proof


@dataclass(frozen=True)
class _Open:
    """What some thread may have done that the others cannot yet rely on."""

    accesses: frozenset[Footprint] = frozenset()  # since the last barrier
    unfenced: frozenset[ir.Buffer] = frozenset()  # shared tiles with ordinary writes since the last fence

    def __or__(self, other: _Open) -> _Open:
        return _Open(self.accesses | other.accesses, self.unfenced | other.unfenced)


def _is_unit(stmt: ir.Stmt) -> bool:
    """Whether it needs no barrier inside. A vectorised loop of one store is one wide statement."""
    is_wide = isinstance(stmt, ir.For) and stmt.kind == "vectorized" and len(stmt.body) == 1
    return isinstance(stmt, ir.Block) or (is_wide and isinstance(ir.bodies_of(stmt)[0][0], ir.Store))


class _Placer:
    def __init__(self, kernel: ir.Kernel, context: Context) -> None:
        self._kernel, self._context = kernel, context
        self._clashes = Clashes.in_kernel(kernel, context.threads)
        self._issues = {stmt.token: stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Block) and stmt.token}
        self._chains: dict[ir.Access, object] = {
            access: token.queue
            for token, issue in self._issues.items()
            if token.chains
            for access in ir.accesses([issue])
        }
        self._self_ordered = {
            access
            for stmt in ir.walk(kernel.body)
            if isinstance(stmt, ir.Block) and stmt.orders
            for access in ir.accesses([stmt])
            if access.buffer.root in stmt.orders
        }
        self._written = ir.roots_written(kernel.body)
        self._loops: dict[tuple[ir.Stmt, _Open], tuple[ir.Stmt, _Open]] = {}  # or nested ones take exponential time
        self._footprints: dict[ir.Stmt, list[Footprint]] = {}
        self._verdicts: dict[tuple[Footprint, Footprint], bool] = {}
        self._jumped = _Open()  # what was open at the jumps out of the loop that we are in

    def _of(self, stmt: ir.Stmt, loops: Mapping[ir.Var, ir.Expr]) -> list[Footprint]:
        if stmt not in self._footprints:
            found = footprints([stmt], loops) if _is_unit(stmt) else own_footprints(stmt, loops)
            self._footprints[stmt] = [
                each for each in found if each.root.scope != "global" or each.root in self._written
            ]
        return self._footprints[stmt]

    def _share_bytes(self, first: ir.Buffer, second: ir.Buffer) -> bool:
        offsets, layout = self._kernel.offsets, self._context.shared_layout
        if first not in offsets or second not in offsets:
            return first is second
        return (
            offsets[first] < offsets[second] + layout(second).bytes
            and offsets[second] < offsets[first] + layout(first).bytes
        )

    def _need_order(self, earlier: Footprint, later: Footprint) -> bool:
        if earlier.root is not later.root:
            return (earlier.access.writes or later.access.writes) and self._share_bytes(earlier.root, later.root)
        if not earlier.conflicts_with(later) or not self._self_ordered.isdisjoint((earlier.access, later.access)):
            return False
        if self._chains.get(earlier.access, 0) == self._chains.get(later.access, 1):
            return False
        if (earlier, later) not in self._verdicts:
            self._verdicts[earlier, later] = self._clashes.between(earlier, later) is not False
        return self._verdicts[earlier, later]

    def _synchronise(
        self, stmts: Iterable[ir.Stmt], coming: list[Footprint], state: _Open, out: list[ir.Stmt]
    ) -> _Open:
        """Emit what must precede these statements, whose accesses are `coming`."""
        for block in stmts:
            if isinstance(block, ir.Block) and block.fence:
                tiles = {buffer.root for buffer in ir.buffers_in([block])}
                if any(self._share_bytes(tile, dirty) for tile in tiles for dirty in state.unfenced):
                    out += [block.fence, ir.Barrier(location=block.location)]
                    return _Open()
        if self._context.options.automatic_barriers:
            for later in coming:
                if any(self._need_order(earlier, later) for earlier in state.accesses):
                    out.append(ir.Barrier(location=later.location))
                    return _Open(unfenced=state.unfenced)
        return state

    @staticmethod
    def _left_open(stmt: ir.Stmt, own: list[Footprint]) -> _Open:
        is_ordinary = not (isinstance(stmt, ir.Block) and stmt.fence)
        dirty = {each.root for each in own if is_ordinary and each.access.writes and each.root.scope == "shared"}
        return _Open(frozenset(own), frozenset(dirty))

    def place(self, body: ir.Body, loops: Mapping[ir.Var, ir.Expr], state: _Open) -> tuple[ir.Body, _Open]:
        out: list[ir.Stmt] = []
        for stmt in body:
            if isinstance(stmt, ir.Wait):  # its accesses lasted until now, whatever barriers there were meanwhile
                out += stmt.token.wait(stmt.pending)
                issue = self._issues[stmt.token]
                state |= self._left_open(issue, self._of(issue, {}))
                continue
            own = self._of(stmt, loops)
            is_issue = isinstance(stmt, ir.Block) and stmt.token is not None  # a schedule may allow none before one
            is_loop = isinstance(stmt, ir.For | ir.While) and not _is_unit(stmt)
            if is_loop and (state.accesses or state.unfenced):
                # Better once before the loop than in each of its passes.
                state = self._synchronise(ir.walk([stmt]), list(footprints([stmt], loops)), state, out)
            if len(state.accesses) > _MOST_OPEN and own and not is_issue and self._context.options.automatic_barriers:
                out.append(ir.Barrier(location=stmt.location))
                state = _Open(unfenced=state.unfenced)
            state = self._synchronise([stmt], own, state, out)
            state |= self._left_open(stmt, own)
            if isinstance(stmt, ir.Barrier) and stmt.threads is None:
                state = _Open(unfenced=state.unfenced)
            elif isinstance(stmt, ir.Jump):
                self._jumped |= state
            elif isinstance(stmt, ir.If):
                (then, first), (otherwise, second) = (self.place(each, loops, state) for each in ir.bodies_of(stmt))
                stmt, state = replace(stmt, then=then, otherwise=otherwise), first | second
            elif is_loop:
                if (stmt, state) not in self._loops:
                    self._loops[stmt, state] = self._place_in_loop(stmt, loops, state)
                stmt, state = self._loops[stmt, state]
            elif isinstance(stmt, ir.Role):
                stmt = _with_own_barrier(replace(stmt, body=self.place(stmt.body, loops, state)[0]))
            out.append(stmt)
        return tuple(out), state

    def _place_in_loop(self, loop: Any, loops: Mapping[ir.Var, ir.Expr], state: _Open) -> tuple[ir.Stmt, _Open]:
        """Grow what is open at the top of a pass until the end of a pass adds nothing to it."""
        inner = {**loops, loop.var: loop.extent} if isinstance(loop, ir.For) else loops
        outer_jumps = self._jumped
        while True:
            self._jumped = _Open()
            body, after = self.place(loop.body, inner, state)
            after |= self._jumped
            if isinstance(loop, ir.While) and self._of(loop, loops):  # the condition reads memory in each pass
                tail: list[ir.Stmt] = []
                self._synchronise([], self._of(loop, loops), after, tail)
                body = ir.rewrite(body, partial(_before_continue, extra=tail)) + tuple(tail)
            if state | after == state:
                self._jumped = outer_jumps
                return replace(loop, body=body), state
            state |= after


def _before_continue(stmt: ir.Stmt, extra: list[ir.Stmt]) -> list[ir.Stmt] | None:
    if isinstance(stmt, ir.For | ir.While):
        return [stmt]
    return [*extra, stmt] if isinstance(stmt, ir.Jump) and stmt.kind == "continue" else None


def _with_own_barrier(role: ir.Role) -> ir.Role:
    """The user's threads meet at barrier 1. The whole block's would wait for ever for the other roles."""

    def change(stmt: ir.Stmt) -> list[ir.Stmt] | None:
        is_for_all = isinstance(stmt, ir.Barrier) and stmt.threads is None
        return [ir.Barrier(1, role.count, location=stmt.location)] if is_for_all else None

    return replace(role, body=ir.rewrite(role.body, change))


def place_barriers(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    return replace(kernel, body=_Placer(kernel, context).place(kernel.body, {}, _Open())[0])
