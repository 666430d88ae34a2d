"""Control flow that differs among a block's threads. No barrier can stand inside it, so it is sealed in Blocks."""

from __future__ import annotations

from dataclasses import replace

from .. import ir
from ..errors import ProgramError, warn
from ..layout.sites import is_tile_operation
from .context import Context
from .footprints import Clashes, Footprint, footprints, own_footprints


class Divergence:
    """Finds the values that may differ among threads, and the branches and loops that depend on them."""

    def __init__(self, kernel: ir.Kernel, facts: ir.Facts) -> None:
        self._facts = facts
        self._varying: set[ir.Var | ir.Buffer] = {kernel.thread_var} if kernel.threads > 1 else set()
        self.statements: set[ir.Stmt] = set()  # that threads go through differently
        self.exits: set[ir.Stmt] = set()  # in which only some threads may return
        known = -1
        while kernel.threads > 1 and known != (known := len(self._varying) + len(self.statements)):
            self._visit(kernel.body, False, False)

    def varies(self, expr: ir.Expr) -> bool:
        loaded = (ir.buffer_of(load).root for load in ir.loads_in(expr))
        return not (self._varying.isdisjoint(ir.free_vars(expr)) and self._varying.isdisjoint(loaded))

    def _visit(self, body: ir.Body, diverged: bool, in_parallel: bool) -> set[str]:
        """Returns the kinds of jump that only some threads may take."""
        jumps: set[str] = set()
        for stmt in body:
            exprs = list(ir.exprs_of(stmt))
            varies = any(map(self.varies, exprs))
            if varies and isinstance(stmt, ir.If):
                varies = self.varies(self._facts.simplify(stmt.condition))  # `tx < 128` may hold for all
            varies |= isinstance(stmt, ir.Call | ir.Atomic | ir.Parallel)
            if varies:
                self._varying.update(ir.defined_by(stmt))
            if varies or diverged:
                private = ("local",) if in_parallel else ("local", "fragment")
                written = [access for access in ir.own_accesses(stmt) if access.writes and access.region is None]
                self._varying.update(access.buffer.root for access in written if access.buffer.scope in private)
            if isinstance(stmt, ir.Jump) and diverged:
                jumps.add(stmt.kind)
            if varies and isinstance(stmt, ir.If | ir.For | ir.While):
                self.statements.add(stmt)
            is_parallel = isinstance(stmt, ir.Parallel)
            inside = diverged or is_parallel or stmt in self.statements
            taken = set().union(
                *(self._visit(inner, inside, in_parallel or is_parallel) for inner in ir.bodies_of(stmt))
            )
            if taken and isinstance(stmt, ir.For | ir.While):
                self.statements.add(stmt)
                taken &= {"return"}
            if "return" in taken:
                self.exits.add(stmt)
                diverged = True
            jumps |= taken
        return jumps


def seal_divergent_code(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Afterwards all threads take every branch and loop together, but for those inside a Block or a Parallel."""
    divergence = Divergence(kernel, context.facts())
    clashes = Clashes.in_kernel(kernel, kernel.threads)

    def sealed(body: ir.Body) -> ir.Block:
        for stmt in ir.walk(body):
            if is_tile_operation(stmt) or (isinstance(stmt, ir.Barrier) and stmt.threads is None):
                raise ProgramError(
                    "all threads must reach a tile operation or a barrier together, but this one is under a "
                    "condition, in a loop or after a return that depends on the thread",
                    stmt.location,
                )
        is_own_barrier = (isinstance(stmt, ir.Barrier) for stmt in ir.walk(body))
        if context.options.automatic_barriers and not any(is_own_barrier):
            _refuse_hazards(body, clashes)
        return ir.Block("", body, location=body[0].location)

    def visit(body: ir.Body) -> ir.Body:
        result: list[ir.Stmt] = []
        for position, stmt in enumerate(body):
            if stmt in divergence.statements and stmt in divergence.exits:
                return (*result, sealed(body[position:]))
            if isinstance(stmt, ir.If) and stmt in divergence.exits:
                # What follows goes into both sides, so that it is sealed together with the return that precedes it.
                rest = body[position + 1 :]
                return (*result, replace(stmt, then=visit(stmt.then + rest), otherwise=visit(stmt.otherwise + rest)))
            if stmt in divergence.statements:
                result.append(sealed((stmt,)))
            else:
                result.append(stmt if isinstance(stmt, ir.Parallel) else ir.map_bodies(stmt, visit))
        return tuple(result)

    return replace(kernel, body=visit(kernel.body)) if divergence.statements else kernel


def _refuse_hazards(body: ir.Body, clashes: Clashes) -> None:
    """Refuse code in which one statement uses shared memory that another touches from a different thread."""
    certain = not any(isinstance(stmt, ir.Jump) for stmt in ir.walk(body))
    owner = {f.access: stmt for stmt in ir.walk(body) for f in own_footprints(stmt, {})}
    found = [each for each in footprints(body, {}, certain=certain) if each.root.scope == "shared"]
    exclusive = [stmt for stmt in ir.walk(body) if isinstance(stmt, ir.If) and stmt.otherwise]

    def are_alternatives(first: Footprint, second: Footprint) -> bool:
        """The two sides of a branch have no order among themselves, so no barrier is owed."""
        return any(
            owner[first.access] in ir.walk(branch.then) and owner[second.access] in ir.walk(branch.otherwise)
            for branch in exclusive
        )

    for position, later in enumerate(found):
        for earlier in found[:position]:
            if earlier.root is not later.root or earlier.access.writes == later.access.writes:
                continue
            if owner[earlier.access] is owner[later.access] or are_alternatives(earlier, later):
                continue
            clash = clashes.between(earlier, later)
            where = f"at line {earlier.location.line}" if earlier.location else "earlier"
            message = (
                f"{later.root.name} {'is' if clash else 'may be'} used here and, by another thread, {where}. "
                "That needs a barrier, which cannot stand under a condition that depends on the thread; "
                "split the branch or loop in two"
            )
            if clash:
                raise ProgramError(message, later.location)
            if clash is None and not any(map(ir.same, earlier.access.indices or (), later.access.indices or ())):
                warn(message, later.location)
