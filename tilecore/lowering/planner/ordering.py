"""Reorders each lowered loop: defers its last product into the next iteration, and finds how late releases may be."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import takewhile

from ... import ir
from ...strategy import Decline
from ..analysis.streams import as_iteration, views_sized_in
from ..build import descend_knowing, rewrite_knowing
from ..context import Context
from ..ordering.waits import interfere
from .deadlock import Order, Tiles, why_stuck
from .next_tile import with_next_tile_started
from .plan import Plan
from .steps import (
    is_product,
    is_release,
    is_signal,
    rescales,
    start_of_acquires,
    stays_in_registers,
    steps_of,
    synchronises,
)

_Cuts = tuple[int, int] | Decline | None

_LEAST_DEFERRED_TRIPS = 3  # with fewer, the remaining loop becomes a branch, and no product stays in flight over one


def _cuts(loop: ir.For, context: Context) -> _Cuts:
    """Cuts the body into head, middle and tail: gives the index after the first product, and the tail's first index.

    The tail, with the last product, is deferred until after the next iteration's head, so both products overlap the
    middle. In attention, `Q K; softmax; P V` becomes `Q K of this iteration; P V of the one before; softmax`.
    """
    body = loop.body
    issues = [n for n, stmt in enumerate(body) if is_product(stmt)]
    if not loop.stages or len(issues) < 2 or not context.options.allows("overlap"):
        return None
    end, start = issues[0] + 1, start_of_acquires(body, issues[-1])
    head, middle, tail = body[:end], body[end:start], body[start:]
    if all(is_signal(stmt) or (isinstance(stmt, ir.Block) and stmt.token) for stmt in middle):
        return None
    if any(map(synchronises, body)):
        return Decline("the loop holds a jump, a barrier or a wait")
    if not all(map(is_release, body[issues[-1] + 1 :])):
        return Decline("other work follows the last product")
    defined = {variable for stmt in (*head, *middle) for variable in ir.defined_by(stmt)}
    if interfere(ir.accesses(head), ir.accesses(tail)) or defined & ir.vars_used(tail):
        return Decline("the last product uses a tile or a value that the next iteration begins by replacing")
    if views_sized_in((loop,)):
        return Decline("the loop makes a view whose size it computes")
    if context.facts().bounds(loop.extent)[1] < _LEAST_DEFERRED_TRIPS:
        return Decline("the loop is too short")
    in_flight = {a.buffer for a in ir.accesses([head[-1], *tail]) if a.buffer.scope == "local"}
    if sum(buffer.size * buffer.dtype.bits for buffer in in_flight) // 32 > context.spare_registers:
        return Decline("the two products would not fit the registers together")
    return Decline("the assembler could not follow it") if context.falls_back("products_in_order") else (end, start)


def _with_rescale_in_tail(loop: ir.For, end: int, start: int, context: Context) -> tuple[ir.For, int]:
    """Moves the middle's last update of the accumulator to the tail, where it runs under the next first product.

    Also gives the tail's new first index.
    """
    body, product = loop.body, next(filter(is_product, loop.body[start:]))
    at = max((n for n in range(end, start) if rescales(body[n], product)), default=None)
    if at is None or ir.vars_used([body[at]]) & {variable for stmt in body for variable in ir.defined_by(stmt)}:
        return loop, start
    if interfere(ir.accesses([body[at]]), ir.accesses((*body[:end], *body[at + 1 : start]))):
        return loop, start
    context.note("schedule", "this update runs under the next iteration's first product", body[at].location)
    return replace(loop, body=(*body[:at], *body[at + 1 : start], body[at], *body[start:])), start - 1


def _deferred(loop: ir.For, end: int, start: int, releases: ir.Body, context: Context) -> ir.Body:
    """The loop with its tail deferred. Of the `releases` that follow it, those that can go before the last tail do."""

    def at(statements: ir.Body, index: ir.Expr | int) -> ir.Body:
        return ir.substitute_in(statements, {loop.var: index})

    head, middle, tail = loop.body[:end], loop.body[end:start], loop.body[start:]
    steady = replace(loop, extent=loop.extent - 1, body=(*at(head, loop.var + 1), *tail, *at(middle, loop.var + 1)))
    used = {buffer.root for buffer in ir.buffers_in(tail)}
    early = [stmt for stmt in releases if isinstance(stmt, ir.Block) and used.isdisjoint(stmt.releases)]
    late = [stmt for stmt in releases if stmt not in early]
    body = *as_iteration((*head, *middle), loop, 0), steady, *early, *at(tail, loop.extent - 1), *late
    return body if context.known.proves(loop.extent > 0) else (ir.If(loop.extent > 0, body, releases),)


def _with_late_releases(order: Order) -> tuple[Order, dict[Tiles, Tiles]]:
    """Moves each release as late as it can be without a deadlock. Also gives, for each acquire, the rings whose
    releases must come before it.

    A release follows the wait for its product, and `place_waits` will delay both by up to one iteration. With a
    single stage for v, that must not carry the release of v past the next acquire of k: see `why_stuck`.
    """
    needs: dict[Tiles, Tiles] = {}
    for tiles in [step.tiles for step in order.steps if step.kind == "release"]:
        at = next(n for n, step in enumerate(order.steps) if (step.kind, step.tiles) == ("release", tiles))
        release, rest = order.steps[at], replace(order, steps=order.steps[:at] + order.steps[at + 1 :])
        is_due = False
        for passed in range(at, at + len(rest.steps)):
            trips, position = divmod(passed, len(rest.steps))
            later, step = rest.with_step(position + 1, replace(release, lag=release.lag + trips)), rest.steps[position]
            # A release due before one acquire is due before the later ones too: the last trip omits the earlier ones.
            if step.kind == "acquire" and (is_due := is_due or why_stuck(later) is not None):
                needs[step.tiles] = needs.get(step.tiles, ()) + tiles
            if not is_due:
                order = later
    return order, needs


def _with_fences_shared(loop: ir.For, unordered: set[ir.Buffer]) -> ir.For:
    """Moves the release of a tile that threads read past a later product of a tile that they wrote.

    Each needs a proxy fence first, which stalls the warp, and so one fence serves both.
    """
    written = {root for root in ir.roots_written(loop.body) if root.scope == "shared"} & unordered
    products = {at: ir.roots_read([stmt]) for at, stmt in enumerate(loop.body) if is_product(stmt)}
    last = max((at for at, operands in products.items() if operands & written), default=0)
    multiplied = set[ir.Buffer]().union(*products.values())

    def may_wait(stmt: ir.Stmt) -> bool:
        tiles = stmt.releases if isinstance(stmt, ir.Block) else ()
        return bool(tiles) and tiles[0].static_shape[0] > 1 and multiplied.isdisjoint(tiles)

    moved = [stmt for stmt in loop.body[:last] if may_wait(stmt)]
    if not moved or any(map(synchronises, loop.body)):
        return loop
    body = *(stmt for stmt in loop.body[: last + 1] if stmt not in moved), *moved, *loop.body[last + 1 :]
    return loop if why_stuck(Order.of(list(steps_of(body, unordered)))) else replace(loop, body=body)


def _releases_after_loops(body: ir.Body) -> dict[ir.For, ir.Body]:
    """For each pipelined loop, the releases that follow the loop with only work on registers between."""
    found = {}
    for stmts in (body, *(inner for stmt in ir.walk(body) for inner in ir.bodies_of(stmt))):
        for n, loop in enumerate(stmts):
            if isinstance(loop, ir.For) and loop.stages:
                following = takewhile(lambda stmt: is_release(stmt) or stays_in_registers(stmt), stmts[n + 1 :])
                found[loop] = tuple(filter(is_release, following))
    return found


class _Orderer:
    def __init__(self, body: ir.Body, context: Context) -> None:
        self._context, self._releases_after = context, _releases_after_loops(body)
        rings = {tile for block in ir.find(body, ir.Block) for tile in block.acquires}
        self._unordered = {root for root in ir.roots_written(body) if root.scope != "local"} - rings
        self._deferred: set[ir.Var] = set()
        self._moved: set[ir.Stmt] = set()  # releases that a deferred loop has taken in
        self.orders: dict[ir.Var, Order] = {}
        self.tile_endings: set[ir.Var] = set()

    @property
    def _takes_turns(self) -> bool:
        """Whether ping-pong is likely. A warpgroup's own latencies then set the pace, and not the tensor cores."""
        producer = self._context.plan.producer if self._context.plan else None
        has_groups = producer is not None and 0 < producer.group <= self._context.threads // 2
        return has_groups and self._context.options.allows("ping_pong")

    def change(self, stmt: ir.Stmt, may_defer: bool = True) -> ir.Body | None:
        if stmt in self._moved:
            self._moved.remove(stmt)
            return ()
        if isinstance(stmt, ir.Block) and stmt.label:  # one tile operation, or one step of the producer's
            return (stmt,)
        return self._ordered(stmt, may_defer) if isinstance(stmt, ir.For) else None

    def _with_order(self, loop: ir.For, cuts: _Cuts) -> tuple[ir.For, _Cuts]:
        """Records the order of the loop's steps, and marks its acquires. Declines the cuts if they could deadlock."""
        has_rings = any(map(is_signal, ir.walk(loop.body)))
        order = Order.of(list(steps_of(loop.body, self._unordered)) if has_rings else [])
        if isinstance(cuts, tuple) and has_rings:
            parts = loop.body[: cuts[0]], loop.body[slice(*cuts)], loop.body[cuts[1] :]
            head, middle, tail = (steps_of(part, self._unordered) for part in parts)
            proposed = replace(order, steps=(*head, *(replace(step, lag=1) for step in tail), *middle))
            cuts, order = (why, order) if (why := why_stuck(proposed)) else (cuts, proposed)
        self.orders[loop.var], needs = _with_late_releases(order)
        body = (
            replace(stmt, needs=needs[stmt.acquires]) if isinstance(stmt, ir.Block) and stmt.acquires in needs else stmt
            for stmt in loop.body
        )
        return replace(loop, body=tuple(body)), cuts

    def _ordered(self, loop: ir.For, may_defer: bool) -> ir.Body:
        context, releases = self._context, self._releases_after.get(loop, ())
        if may_defer and context.options.allows("overlap"):
            loop = _with_fences_shared(loop, self._unordered)
        loop, cuts = self._with_order(loop, _cuts(loop, context) if may_defer else None)
        # The deadlock check of a deferred loop assumes that its inner loops are not reordered.
        inner = partial(self.change, may_defer=may_defer and not isinstance(cuts, tuple))
        loop = replace(loop, body=ir.bodies_of(descend_knowing(loop, context.known, inner))[0])
        if isinstance(cuts, Decline):
            context.note("schedule", f"overlap declined to put off the last product: {cuts.reason}", loop.location)
        elif cuts and loop.body:
            return self._defer(loop, *cuts, releases)
        has_deferred = any(isinstance(stmt, ir.For) and stmt.var in self._deferred for stmt in loop.body)
        return self._across_tiles(loop) if has_deferred and not loop.stages and self._takes_turns else (loop,)

    def _defer(self, loop: ir.For, end: int, start: int, releases: ir.Body) -> ir.Body:
        context = self._context
        context.note("schedule", "each iteration's last product is issued after the next one's first", loop.location)
        if self._takes_turns and context.options.allows("late_rescale"):
            loop, start = _with_rescale_in_tail(loop, end, start, context)
        self._deferred.add(loop.var)
        self._moved.update(releases)
        return _deferred(loop, end, start, releases, context)

    def _across_tiles(self, loop: ir.For) -> ir.Body:
        context, has_next = self._context, ir.var("has_next", "bool")
        if not context.options.allows("next_tile"):
            return (loop,)
        if isinstance(body := with_next_tile_started(loop, has_next, context), Decline):
            context.note("schedule", f"next_tile declined: {body.reason}", context.source.location)
            return (loop,)
        context.note("schedule", "the next tile's first product runs under the epilogue", context.source.location)
        self.tile_endings.add(has_next)
        return body


def order_loops(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if not any(block.token or block.acquires for block in ir.find(kernel.body, ir.Block)):
        return kernel
    orderer, context.known = _Orderer(kernel.body, context), context.facts(kernel)
    body = rewrite_knowing(kernel.body, context.known, orderer.change)
    orders = {var: order for var, order in orderer.orders.items() if order.steps}
    context.plan = replace(context.plan or Plan(), orders=orders, tile_endings=frozenset(orderer.tile_endings))
    return replace(kernel, body=body)
