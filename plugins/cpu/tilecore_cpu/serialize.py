"""Turns a block's threads into loops, so that one host thread runs them all.

The code between two barriers becomes a loop over the threads, and whatever a thread keeps across a barrier becomes an
array. Where a branch or a loop holds a barrier, a shuffle or a jump, a mask says which threads are in it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tilecore import ir
from tilecore.plugin import local, store, when

_RUNNING, _WARP = 0, 32
_VOTES = ("ballot", "match_any", "active_lanes")
_HALTED_BY = {"continue": 1, "break": 2, "return": 3}


def _is_shuffle(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Call) and stmt.name in ("shuffle", "shuffle_xor", *_VOTES)


def _is_barrier(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Barrier) or (isinstance(stmt, ir.Call) and stmt.name == "sync_warp")


class _Serializer:
    def __init__(self, kernel: ir.Kernel) -> None:
        self._threads, self._thread = kernel.threads, kernel.thread_var
        self._jumps = any(isinstance(stmt, ir.Jump) for stmt in ir.walk(kernel.body))
        self._halted = local("halted", "int32")
        self._kept: dict[ir.Var, ir.Expr] = {}  # the variables that outlive a loop over the threads

    def run(self, body: ir.Body) -> ir.Body:
        return (*self._each([], [store(self._halted, [], _RUNNING)] * self._jumps), *self._body(body, []))

    def _is_plain(self, stmt: ir.Stmt) -> bool:
        waits = self._threads > 1
        return not any(
            isinstance(each, ir.Jump)
            or _is_shuffle(each)
            or (_is_barrier(each) and (waits or isinstance(each, ir.Call)))
            for each in ir.walk([stmt])
        )

    def _each(self, mask: Sequence[ir.Expr], body: Iterable[ir.Stmt]) -> ir.Body:
        if not (body := tuple(body)):
            return ()
        own = ir.vars_defined(body)  # a copy of a loop in another branch has the same variables, and may keep them
        kept = {variable: value for variable, value in self._kept.items() if variable not in own}
        return (ir.For(self._thread, ir.const(self._threads), ir.substitute_in(when(mask, body), kept)),)

    def _is(self, state: int) -> ir.Expr:
        return ir.make("eq", ir.load(self._halted, []), state)

    def _live(self, mask: Sequence[ir.Expr]) -> list[ir.Expr]:
        return [*mask, *[self._is(_RUNNING)] * self._jumps]

    def _keep(self, variable: ir.Var, value: ir.Expr | int) -> ir.Stmt:
        cell = local(ir.name_of(variable), ir.dtype_of(variable))
        self._kept[variable] = ir.load(cell, [])
        return store(cell, [], value)

    def _keeping_results(self, stmts: Iterable[ir.Stmt]) -> Iterable[ir.Stmt]:
        for stmt in stmts:
            if isinstance(stmt, ir.Let):
                yield self._keep(stmt.var, stmt.value)
            elif isinstance(stmt, ir.Call | ir.Atomic) and stmt.result is not None:
                result = ir.var("result", ir.dtype_of(stmt.result))
                yield from (replace(stmt, result=result), self._keep(stmt.result, result))
            elif isinstance(stmt, ir.Declare) and stmt.address is not None:
                address = ir.var("address", "int64")
                yield from (self._keep(address, stmt.address), replace(stmt, address=address))
            else:
                yield stmt

    def _body(self, body: ir.Body, mask: list[ir.Expr]) -> list[ir.Stmt]:
        result: list[ir.Stmt] = []
        for is_plain, run in itertools.groupby(body, self._is_plain):
            if is_plain:
                result += self._each(self._live(mask), list(self._keeping_results(run)))
            else:
                result += [each for stmt in run for each in self._compound(stmt, mask)]
        return result

    def _flag(self, name: str, conditions: Sequence[ir.Expr]) -> tuple[ir.Expr, ir.Body]:
        cell = local(name, "bool")
        return ir.load(cell, []), self._each([], [store(cell, [], ir.all_of(conditions))])

    def _compound(self, stmt: ir.Stmt, mask: list[ir.Expr]) -> Sequence[ir.Stmt]:
        live = self._live(mask)
        if _is_barrier(stmt):
            return ()
        if isinstance(stmt, ir.Jump):
            return self._each(live, [store(self._halted, [], _HALTED_BY[stmt.kind])])
        if isinstance(stmt, ir.Block):
            return self._body(stmt.body, mask)
        if isinstance(stmt, ir.If):
            taken, decide = self._flag("taken", [*live, stmt.condition])
            otherwise = [*mask, ir.make("not", taken)]
            return (*decide, *self._body(stmt.then, [taken]), *self._body(stmt.otherwise, otherwise))
        if isinstance(stmt, ir.For | ir.While):
            return self._loop(stmt, live)
        assert isinstance(stmt, ir.Call) and stmt.result is not None
        if stmt.name in _VOTES:
            return self._vote(stmt, live)
        offered, (_, value, lane, *width) = local("offered", ir.dtype_of(stmt.result)), map(ir.as_expr, stmt.args)
        source = (
            self._thread // width[0] * width[0] + lane % width[0] if width else ir.make("bitxor", self._thread, lane)
        )
        fetched = ir.load(offered, [ir.make("min", source, self._threads - 1), 0])
        return (*self._each(live, [store(offered, [], value)]), *self._each(live, [self._keep(stmt.result, fetched)]))

    def _vote(self, vote: ir.Call, live: list[ir.Expr]) -> ir.Body:
        """Lowers a warp vote: all live threads store their values, and then each reads those of its warp's lanes."""
        members, value = (*vote.args, ir.const(-1, "uint32"), ir.const(True, "bool"))[:2]
        is_there, arrive = self._flag("is_there", live)
        offered, lane = local("offered", ir.dtype_of(value)), ir.var("lane")
        first, bit = self._thread // _WARP * _WARP, ir.make("shl", ir.const(1, "uint32"), ir.cast(lane, "uint32"))
        counts = ir.load(offered, [first + lane, 0])
        if vote.name == "match_any":
            counts = ir.make("eq", counts, ir.load(offered, []))
        start, found = self._keep(vote.result, 0), self._kept[vote.result]
        note = store(ir.buffer_of(found), [], ir.make("bitor", found, ir.make("bitand", bit, members)))
        look = when([ir.load(ir.buffer_of(is_there), [first + lane, 0]), counts], [note])
        count = ir.For(lane, ir.make("min", self._threads - first, _WARP), look)
        return (*arrive, *self._each(live, [store(offered, [], value)]), *self._each(live, [start, count]))

    def _loop(self, loop: ir.For | ir.While, live: list[ir.Expr]) -> ir.Body:
        """Lowers a loop that holds a barrier, shuffle or jump. It repeats, under a mask, while any thread is in it."""
        entered, start = self._flag("entered", live)
        advance: list[ir.Stmt] = []
        if isinstance(loop, ir.For):
            first = self._keep(loop.var, 0)
            assert isinstance(first, ir.Store)
            start, advance = (*start, *self._each([], [first])), [store(first.buffer, [], loop.var + 1)]
        condition = loop.var < loop.extent if isinstance(loop, ir.For) else loop.condition
        inside, decide = self._flag("inside", [entered, *self._live([]), condition])
        anyone = ir.Buffer("anyone", (), ir.dtype("bool"), "block")
        # A thread that has left the loop stays out, even if its condition later becomes true again.
        leaves = self._each(self._live([ir.make("not", inside)]), [store(ir.buffer_of(entered), [], 0)])
        poll = (store(anyone, [], 0), *decide, *leaves, *self._each([inside], [store(anyone, [], 1)]))

        def resume(kind: str) -> ir.Body:
            return when([self._is(_HALTED_BY[kind])], [store(self._halted, [], _RUNNING)]) if self._jumps else ()

        body = (*self._body(loop.body, [inside]), *self._each([inside], (*resume("continue"), *advance)), *poll)
        return (*start, *poll, ir.While(ir.load(anyone, []), body), *self._each([entered], resume("break")))


def serialized(kernel: ir.Kernel) -> ir.Body:
    """The kernel's body with no barrier, shuffle or jump. A "local" buffer is per thread; a "block" one is shared.

    A load of a local with two indices reads another thread's copy: the first index is that thread.
    """
    return _Serializer(kernel).run(kernel.body)
