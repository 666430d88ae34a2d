"""Splits divergent code into predicated statements, so that barriers of the whole team can go between them.

    if x[t] > 0:                    taken = x[t] > 0
        a = s[t + 1]        ->      if taken: a = s[t + 1]
        s[t] = a                    if taken: s[t] = a

A *mask* is the list of conditions under which a thread runs a statement. All threads stay in a loop until the last one
is done with it, and a break, continue or return only marks its thread as halted. The grid's and the cluster's barriers
count such threads, so the whole team attends one if any member reaches it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ... import ir
from ...errors import ProgramError
from ..analysis.divergence import escapes
from ..analysis.signals import meetings
from ..build import divides_by_constants, local, store, when
from ..context import Context

_RUNNING = 0
_HALTED_BY = {"continue": 1, "break": 2, "return": 3}
_MOST_IDLE_TRIPS = 256  # a longer loop that threads may leave votes in each trip on whether all have
Mask = Sequence[ir.Expr]


def _is_harmless(expr: ir.Expr) -> bool:
    """Whether masked-off threads may evaluate it too: it is index arithmetic that cannot divide by zero."""
    return ir.is_index_arithmetic(expr) and divides_by_constants(expr)


class Lockstep:
    """`is_cut(stmt, mask)` tells if a statement needs barriers inside; `varies(expr)`, if threads may disagree."""

    def __init__(
        self,
        team: ir.Team,
        context: Context,
        is_cut: Callable[[ir.Stmt, Mask], bool],
        varies: Callable[[ir.Expr], bool],
    ) -> None:
        self._team, self._context, self._is_cut, self._varies = team, context, is_cut, varies
        self._halted = local("halted", "int32")
        self._may_halt = False
        self._masked: set[ir.Var] = set()  # variables whose values are meaningless in masked-off threads

    def run(self, body: ir.Body, mask: Mask = ()) -> ir.Body:
        for arm in (arm for s in ir.find(body, ir.If) if self._varies(s.condition) for arm in ir.bodies_of(s)):
            if (own := meetings(arm)) and own[-1] is not meetings(body)[-1]:
                message = "threads that skip this barrier would meet it at a later one; move it out of the branch"
                raise ProgramError(message, own[0].location)
        return store(self._halted, [], _RUNNING), *self._body(body, mask)

    def _is(self, state: int) -> ir.Expr:
        return ir.make("eq", ir.load(self._halted, []), state)

    def _live(self, mask: Mask) -> list[ir.Expr]:
        return [*mask, *[self._is(_RUNNING)] * self._may_halt]

    def _only(self, mask: Mask, body: Sequence[ir.Stmt]) -> ir.Block:
        return ir.Block("", when(mask, body), location=body[0].location)

    def _named(self, name: str, conditions: Mask, like: ir.Stmt) -> ir.Let:
        variable = ir.var(name, "bool")
        return ir.Let(variable, ir.all_of(conditions), location=like.location)

    def _body(self, body: ir.Body, mask: Mask) -> list[ir.Stmt]:
        return [new for stmt in body for new in self._statement(stmt, mask)]

    def _statement(self, stmt: ir.Stmt, mask: Mask) -> Iterable[ir.Stmt]:
        live = self._live(mask)
        if isinstance(stmt, ir.Assume):
            return ()
        if isinstance(stmt, ir.Barrier | ir.Wait) or (isinstance(stmt, ir.Declare) and stmt.address is None):
            return (stmt,)
        if isinstance(stmt, ir.Call) and meetings([stmt]):
            return self._vote(mask, stmt, (stmt,), ())
        if isinstance(stmt, ir.Declare):
            address = ir.var("address", "int64")
            return *self._statement(ir.Let(address, stmt.address), mask), replace(stmt, address=address)
        if isinstance(stmt, ir.Let | ir.Call | ir.Atomic) and ir.defined_by(stmt):
            return self._definition(stmt, live)
        if isinstance(stmt, ir.Jump):
            self._may_halt = True
            return (self._only(live, [store(self._halted, [], _HALTED_BY[stmt.kind])]),)
        if isinstance(stmt, ir.Fork):  # the mask is uniform within each role
            return (replace(stmt, body=tuple(ir.map_bodies(role, lambda own: when(live, own)) for role in stmt.body)),)
        if not (escapes(stmt) or self._is_cut(stmt, mask)) or not ir.bodies_of(stmt):
            return (self._only(live, [stmt]),)
        if isinstance(stmt, ir.If):
            if _is_harmless(stmt.condition):
                decide, taken = [], stmt.condition
            else:
                decide = [self._named("taken", [*live, stmt.condition], stmt)]
                taken = decide[0].var
            then = self._body(stmt.then, [*mask, taken])
            return *decide, *then, *self._body(stmt.otherwise, [*mask, ir.make("not", taken)])
        if isinstance(stmt, ir.For | ir.While):
            return self._loop(stmt, mask)
        return self._body(ir.bodies_of(stmt)[0], mask)

    def _definition(self, stmt: ir.Let | ir.Call | ir.Atomic, live: Mask) -> ir.Body:
        (variable,) = ir.defined_by(stmt)
        if isinstance(stmt, ir.Let) and _is_harmless(stmt.value):
            if not self._masked.isdisjoint(ir.free_vars(stmt.value)):
                self._masked.add(variable)
            return (stmt,)
        self._masked.add(variable)
        cell, inner = local(ir.name_of(variable), ir.dtype_of(variable)), ir.var("value", ir.dtype_of(variable))
        renamed = replace(stmt, var=inner) if isinstance(stmt, ir.Let) else replace(stmt, result=inner)
        kept = self._only(live, [renamed, store(cell, [], inner)])
        return store(cell, [], 0), kept, ir.Let(variable, ir.load(cell, []), location=stmt.location)

    def _loop(self, loop: ir.For | ir.While, mask: Mask) -> ir.Body:
        entered = self._named("entered", self._live(mask), loop)
        is_alike = isinstance(loop, ir.For) and _is_harmless(loop.extent) and not self._varies(loop.extent)
        is_alike = is_alike and self._masked.isdisjoint(set().union(*map(ir.free_vars, ir.exprs_of(loop))))
        if isinstance(loop, ir.For) and any(each.kind != "continue" for each in ir.find(loop.body, ir.Jump)):
            is_alike &= ir.value_of(loop.extent) in range(_MOST_IDLE_TRIPS + 1)
        self._may_halt |= not is_alike or ir.contains(loop.body, ir.Jump)

        def resume(kind: str) -> ir.Body:
            running = store(self._halted, [], _RUNNING)
            return (self._only([entered.var, self._is(_HALTED_BY[kind])], [running]),) * self._may_halt

        if isinstance(loop, ir.For) and not is_alike:
            self._masked.add(loop.var)
        body = (*self._body(loop.body, mask), *resume("continue"))
        if is_alike:
            return entered, replace(loop, body=body), *resume("break")
        start: ir.Body = ()
        if isinstance(loop, ir.For):
            counter = local(ir.name_of(loop.var), ir.dtype_of(loop.var))
            start, goes_on = (store(counter, [], 0),), loop.var < loop.extent
            step: ir.Body = ir.Let(loop.var, ir.load(counter, [])), store(counter, [], loop.var + 1)
        else:
            step, goes_on = (), loop.condition
        leaves = self._only(
            [*self._live(mask), ir.make("not", goes_on)], [store(self._halted, [], _HALTED_BY["break"])]
        )
        vote = self._vote(mask, loop, (), (ir.Jump("break"),))
        voting = ir.While(ir.const(True, "bool"), (*step, leaves, *vote, *body), location=loop.location)
        return entered, *start, voting, *resume("break")

    def _vote(self, mask: Mask, like: ir.Stmt, if_any: ir.Body, if_none: ir.Body) -> ir.Body:
        """A vote through shared memory on whether any thread is still active. The whole team then runs one body."""
        anyone, answer = self._context.new_scratch("anyone", (1,), "int32", like.location), ir.var("anyone")
        is_first = ir.make("eq", self._context.source.thread_var, self._team.first)
        return (
            self._only([is_first], [store(anyone, [0], 0)]),
            self._only(self._live(mask), [store(anyone, [0], 1)]),
            ir.Let(answer, ir.load(anyone, [0])),
            ir.If(ir.make("eq", answer, 0), if_none, if_any),
        )
