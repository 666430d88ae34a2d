"""Finds the values that may differ among a team's threads, and the branches and loops that depend on them."""

from __future__ import annotations

from collections import defaultdict

from ... import ir


def escapes(stmt: ir.Stmt) -> bool:
    """Whether a break, continue or return inside the statement jumps out of it."""
    if isinstance(stmt, ir.For | ir.While):
        return any(each.kind == "return" for each in ir.find(stmt.body, ir.Jump))
    return isinstance(stmt, ir.Jump) or any(escapes(each) for body in ir.bodies_of(stmt) for each in body)


class Divergence:
    def __init__(self, kernel: ir.Kernel, facts: ir.Facts) -> None:
        self._facts, self._block = facts, ir.Team.span(0, kernel.threads)
        # For each variable, the teams that set it, and whether its value may then differ within that team.
        self._setters: dict[ir.Var | ir.Buffer, set[tuple[ir.Team, bool]]] = defaultdict(set)
        self._setters[kernel.thread_var].add((self._block, True))
        self.statements: set[ir.Stmt] = set()  # branches and loops that diverge within their team
        self.exits: set[ir.Stmt] = set()  # statements in which some threads may return while others go on
        if kernel.threads > 1:
            self._visit(kernel.body, self._block, False, False, False)

    def varies(self, expr: ir.Expr, team: ir.Team) -> bool:
        names = (*ir.free_vars(expr), *(ir.buffer_of(load).root for load in ir.loads_in(expr)))
        setters = (each for name in names for each in self._setters.get(name, ()))
        return team.size > 1 and any(
            not team.isdisjoint(setter) and (disagree or not team <= setter) for setter, disagree in setters
        )

    def _known(self) -> int:
        return sum(map(len, self._setters.values())) + len(self.statements)

    def _visit(self, body: ir.Body, team: ir.Team, diverged: bool, in_parallel: bool, in_loop: bool) -> dict[str, bool]:
        """Returns the kinds of jump that leave the body, and for each whether only some threads may take it.

        A later assignment affects an earlier statement only inside a loop. So a variable that each role advances
        separately still counts as uniform before the roles.
        """
        jumps: dict[str, bool] = {}
        for stmt in body:
            known = -1
            while isinstance(stmt, ir.For | ir.While) and not in_loop and known != (known := self._known()):
                self._visit((stmt,), team, diverged, in_parallel, True)
            varies = any(self.varies(expr, team) for expr in ir.exprs_of(stmt))
            if varies and isinstance(stmt, ir.If):
                varies = self.varies(self._facts.simplify(stmt.condition), team)  # `tx < 128` may hold for all
            varies |= isinstance(stmt, ir.Call | ir.Atomic | ir.Parallel)
            for variable in ir.defined_by(stmt) if varies else ():
                self._setters[variable].add((team, True))
            if isinstance(stmt, ir.Declare) and stmt.address is not None:  # a thread's own address, or its own shape
                if varies or any(self.varies(size, team) for size in stmt.buffer.dynamic_sizes):
                    self._setters[stmt.buffer].add((team, True))
            if varies or diverged or team != self._block:
                private = ("local",) if in_parallel else ("local", "fragment")
                for access in ir.own_accesses(stmt):
                    if access.writes and access.region is None and access.buffer.scope in private:
                        self._setters[access.buffer.root].add((team, varies or diverged))
            if varies and isinstance(stmt, ir.If | ir.For | ir.While):
                self.statements.add(stmt)

            is_parallel = isinstance(stmt, ir.Parallel)
            inside = diverged or is_parallel or stmt in self.statements
            taken: dict[str, bool] = {stmt.kind: diverged} if isinstance(stmt, ir.Jump) else {}
            for inner in ir.bodies_of(stmt):
                own = stmt.team if isinstance(stmt, ir.Role) else team
                repeats = in_loop or isinstance(stmt, ir.For | ir.While)
                for kind, by_some in self._visit(inner, own, inside, in_parallel or is_parallel, repeats).items():
                    taken[kind] = taken.get(kind, False) or by_some or own != team
            if isinstance(stmt, ir.For | ir.While):
                if any(taken.values()):
                    self.statements.add(stmt)
                taken = {kind: by_some for kind, by_some in taken.items() if kind == "return"}
            if taken.get("return") and not isinstance(stmt, ir.Jump):
                self.exits.add(stmt)
                diverged |= not isinstance(stmt, ir.Role)  # the next role has other threads
            for kind, by_some in taken.items():
                jumps[kind] = jumps.get(kind, False) or by_some
        return jumps
