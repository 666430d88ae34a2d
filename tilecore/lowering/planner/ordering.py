"""Reorders each lowered loop: defers its last product into the next iteration, and finds how late releases may be."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ... import ir
from ...strategy import Decline
from ..build import when
from ..context import Context
from ..ordering.waits import interfere
from .deadlock import Order, Step, Tiles, why_stuck
from .plan import Plan

_LEAST_DEFERRED_TRIPS = 3  # with fewer, the remaining loop becomes a branch, and no product stays in flight over one


def is_product(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Block) and stmt.token is not None and stmt.token.chains and not stmt.token.by_hand


def is_signal(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Block) and bool(stmt.acquires or stmt.releases)


def _steps(body: ir.Body, unordered: set[ir.Buffer], is_nested: bool = False) -> Iterator[Step]:
    """The body's steps. Barriers are placed later, so one is assumed before each access to an `unordered` buffer."""
    for stmt in body:
        if isinstance(stmt, ir.Block) and is_signal(stmt):
            yield Step("acquire" if stmt.acquires else "release", stmt.acquires or stmt.releases, is_nested=is_nested)
            continue
        accesses = ir.accesses([stmt]) if isinstance(stmt, ir.Block) else ir.own_accesses(stmt)
        if isinstance(stmt, ir.Barrier) or any(access.buffer.root in unordered for access in accesses):
            yield Step("barrier")
        if isinstance(stmt, ir.Block):
            yield from [Step("issue", token=stmt.token)] * is_product(stmt)
        else:
            for inner in ir.bodies_of(stmt):
                yield from _steps(inner, unordered, is_nested or isinstance(stmt, ir.For))


def _synchronises(stmt: ir.Stmt) -> bool:
    """Whether `stmt` holds a jump or hand-written synchronisation. No product may be moved past those."""
    if is_signal(stmt):
        return False
    if isinstance(stmt, ir.Jump | ir.Barrier | ir.Arrive | ir.Await | ir.Wait | ir.Role):
        return True
    is_by_hand = isinstance(stmt, ir.Block) and stmt.token is not None and stmt.token.by_hand
    return is_by_hand or any(_synchronises(each) for body in ir.bodies_of(stmt) for each in body)


def _cuts(loop: ir.For, context: Context) -> tuple[int, int] | Decline | None:
    """Cuts the body into head, middle and tail: gives the index after the first product, and the tail's first index.

    The tail, with the last product, is deferred until after the next iteration's head, so both products overlap the
    middle. In attention, `Q K; softmax; P V` becomes `Q K of this iteration; P V of the one before; softmax`.
    """
    body = loop.body
    issues = [n for n, stmt in enumerate(body) if is_product(stmt)]
    if not loop.stages or len(issues) < 2 or not context.options.allows("overlap"):
        return None
    end, start = issues[0] + 1, issues[-1]
    while isinstance(before := body[start - 1], ir.Block) and before.acquires:
        start -= 1
    head, middle, tail = body[:end], body[end:start], body[start:]
    if all(is_signal(stmt) or (isinstance(stmt, ir.Block) and stmt.token) for stmt in middle):
        return None
    if any(map(_synchronises, body)):
        return Decline("the loop holds a jump, a barrier or a wait")
    if not all(isinstance(stmt, ir.Block) and stmt.releases for stmt in body[issues[-1] + 1 :]):
        return Decline("other work follows the last product")
    defined = {variable for stmt in (*head, *middle) for variable in ir.defined_by(stmt)}
    if interfere(ir.accesses(head), ir.accesses(tail)) or defined & ir.vars_used(tail):
        return Decline("the last product uses a tile or a value that the next iteration begins by replacing")
    if context.facts().bounds(loop.extent)[1] < _LEAST_DEFERRED_TRIPS:
        return Decline("the loop is too short")
    in_flight = {a.buffer for a in ir.accesses([head[-1], *tail]) if a.buffer.scope == "local"}
    if sum(buffer.size * buffer.dtype.bits for buffer in in_flight) // 32 > context.spare_registers:
        return Decline("the two products would not fit the registers together")
    return Decline("the assembler could not follow it") if context.falls_back("products_in_order") else (end, start)


def _deferred(loop: ir.For, end: int, start: int) -> ir.Body:
    def at(statements: ir.Body, index: ir.Expr | int) -> ir.Body:
        return ir.substitute_in(statements, {loop.var: index})

    head, middle, tail = loop.body[:end], loop.body[end:start], loop.body[start:]
    steady = replace(loop, extent=loop.extent - 1, body=(*at(head, loop.var + 1), *tail, *at(middle, loop.var + 1)))
    return when([loop.extent > 0], [*at((*head, *middle), 0), steady, *at(tail, loop.extent - 1)])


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
    if not moved or any(map(_synchronises, loop.body)):
        return loop
    body = *(stmt for stmt in loop.body[: last + 1] if stmt not in moved), *moved, *loop.body[last + 1 :]
    return loop if why_stuck(Order.of(list(_steps(body, unordered)))) else replace(loop, body=body)


def order_loops(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    blocks, orders = ir.find(kernel.body, ir.Block), {}
    if not any(block.token or block.acquires for block in blocks):
        return kernel
    rings = {tile for block in blocks for tile in block.acquires}
    unordered = {root for root in ir.roots_written(kernel.body) if root.scope != "local"} - rings

    def ordered(loop: ir.For, may_defer: bool) -> ir.Body:
        if may_defer and context.options.allows("overlap"):
            loop = _with_fences_shared(loop, unordered)
        cuts, has_rings = _cuts(loop, context) if may_defer else None, any(map(is_signal, ir.walk(loop.body)))
        order = Order.of(list(_steps(loop.body, unordered)) if has_rings else [])
        if isinstance(cuts, tuple) and has_rings:
            head, middle, tail = (
                _steps(part, unordered)
                for part in (loop.body[: cuts[0]], loop.body[slice(*cuts)], loop.body[cuts[1] :])
            )
            proposed = replace(order, steps=(*head, *(replace(step, lag=1) for step in tail), *middle))
            cuts, order = (why, order) if (why := why_stuck(proposed)) else (cuts, proposed)
        orders[loop.var], needs = _with_late_releases(order)
        body: list[ir.Stmt] = []
        for stmt in loop.body:
            if isinstance(stmt, ir.Block) and stmt.acquires in needs:
                body.append(replace(stmt, needs=needs[stmt.acquires]))
            else:  # the deadlock check above assumes that inner loops are not reordered
                body += visit((stmt,), may_defer and not isinstance(cuts, tuple))
        loop = replace(loop, body=tuple(body))
        if isinstance(cuts, Decline):
            context.note("schedule", f"overlap declined to put off the last product: {cuts.reason}", loop.location)
        elif cuts:
            context.note(
                "schedule", "each iteration's last product is issued after the next one's first", loop.location
            )
            return _deferred(loop, *cuts)
        return (loop,)

    def visit(body: ir.Body, may_defer: bool) -> ir.Body:
        def change(stmt: ir.Stmt) -> ir.Body | None:
            if isinstance(stmt, ir.Block) and stmt.label:  # one tile operation, or one step of the producer's
                return (stmt,)
            return ordered(stmt, may_defer) if isinstance(stmt, ir.For) else None

        return ir.rewrite(body, change)

    kernel = replace(kernel, body=visit(kernel.body, True))
    context.plan = replace(context.plan or Plan(), orders={var: order for var, order in orders.items() if order.steps})
    return kernel
