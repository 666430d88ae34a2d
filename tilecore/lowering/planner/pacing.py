"""Makes consumer warpgroups wait for each other, so that one's softmax or stores overlap another's products.

*Ping-pong* is for a loop that issues two products together and then works on one's result. The warpgroups take turns to
issue. Otherwise all would want the tensor cores at once, and then all leave them idle at once.

A *staggered finish* is for a tile whose stores no next tile can hide. With four stages, and time running right:

    warpgroup 0    ... 3   4   5 6 7 stores
    warpgroup 1    ...   3   4       5 6 7 stores

Both run after `place_waits`, since no wait for a product may stand inside a turn.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import takewhile

from ... import ir
from ...engines import BulkEngine
from ...strategy import Decline
from ..build import when
from ..context import Context
from .deadlock import Order, Step, why_stuck
from .plan import Plan
from .steps import is_acquire, is_product, is_release, is_signal, rescales, stays_in_registers


@dataclass(frozen=True)
class _Groups:
    """The consumers, as `count` groups (warpgroups, on CUDA) of `size` threads that issue a product together."""

    size: int
    count: int
    engine: BulkEngine
    context: Context

    @property
    def warps(self) -> int:
        return self.size // self.context.target.warp_size

    def allow(self, technique: str, order: Order, loop: ir.For) -> bool:
        if why := why_stuck(order):
            self.context.note("schedule", f"{technique} declined: {why.reason}", loop.location)
        return why is None and self.context.options.allows(technique)


def _turn(loop: ir.For, rings: set[ir.Buffer]) -> tuple[int, int] | Decline | None:
    """The indices of the first and the last statement that a warpgroup would run in its ping-pong turn."""
    products = [n for n, stmt in enumerate(loop.body) if is_product(stmt)]
    work = [n for n, s in enumerate(loop.body) if isinstance(s, ir.Block) and not is_signal(s) and n not in products]
    if len(products) < 2 or not work:
        return None
    issues = [n for n in products if all(b.scope == "local" or b.root in rings for b in ir.buffers_in([loop.body[n]]))]
    if len(issues) != 2:
        return Decline("it takes two products whose shared operands all come from the producer")
    first, last = issues
    between = loop.body[first + 1 : last]
    if not all(is_acquire(stmt) or rescales(stmt, loop.body[last]) for stmt in between):
        return Decline("a wait or other work stands between the products")
    return (first, last) if max(work + products) > last else Decline("no work follows the products")


def _in_turns(order: Order, turn: ir.Body, groups: _Groups) -> Order:
    tokens = [stmt.token for stmt in turn if isinstance(stmt, ir.Block) and stmt.token]
    start, end = (n for n, step in enumerate(order.steps) if step.token in tokens)
    signals = tuple((n, (n + 1) % groups.count, int(n == groups.count - 1)) for n in range(groups.count))
    order = replace(order, groups=groups.count, signals=signals)
    return order.with_step(end + 1, Step("signal")).with_step(start, Step("wait"))


def _with_wait_placed(work: ir.Body, product: ir.Stmt, groups: _Groups) -> ir.Body:
    """Holds the wait for a turn's second product right after the first reduction of the work that follows.

    A warpgroup issues a product nearly as slowly as it runs, so by then little of it is left. Left to itself, the
    assembler often waits before the reduction, and idles. A later wait keeps it from mixing the conversion of the
    weights with the exponentials, which costs more.
    """
    assert isinstance(product, ir.Block)
    waits = [n for n, stmt in enumerate(work) if isinstance(stmt, ir.Wait) and stmt.token is product.token]
    reductions = [n for n, s in enumerate(work) if any(call.name == "shuffle_xor" for call in ir.find([s], ir.Call))]
    if not (waits and reductions and (fence := groups.engine.schedule_fence)):
        return work
    at, start = reductions[0] + 1, waits[0]
    if at >= start or not all(map(stays_in_registers, work[at:start])):
        return work
    if not groups.context.options.allows("placed_wait"):
        return work
    groups.context.note("schedule", "its wait is held after the first reduction that follows", product.location)
    landing = work[start], *takewhile(is_release, work[start + 1 :])
    return *work[:at], fence, *landing, *work[at:start], *work[start + len(landing) :]


def _ping_pong(body: ir.Body, plan: Plan, groups: _Groups) -> ir.Body:
    group, warp, ids = ir.var("group"), ir.var("warp"), ir.BarrierIds("turn", groups.count)
    rings = {tile for block in ir.find(body, ir.Block) for tile in block.acquires}
    await_turn = ir.Barrier(group, 2 * groups.size, ids)
    pass_turn = ir.Barrier(ir.make("select", group < groups.count - 1, group + 1, 0), 2 * groups.size, ids, waits=False)

    def change(loop: ir.Stmt) -> ir.Body | None:
        if not isinstance(loop, ir.For) or not loop.stages or loop.var not in plan.orders:
            return None
        if not isinstance(turn := _turn(loop, rings), tuple):
            if turn:
                groups.context.note("schedule", f"ping_pong declined: {turn.reason}", loop.location)
            return None
        first, end, old = turn[0], turn[1] + 1, loop.body
        if not groups.allow("ping_pong", _in_turns(plan.orders[loop.var], old[first:end], groups), loop):
            return None
        groups.context.note("schedule", "ping-pong: the warpgroups take turns to issue their products", loop.location)
        work = _with_wait_placed(old[end:], old[end - 1], groups)
        return (replace(loop, body=(*old[:first], await_turn, *old[first:end], pass_turn, *work)),)

    def end_in_turn(ending: ir.Stmt) -> ir.Body | None:
        """A tile's last product and the next tile's first make a turn too. It needs no release of a later turn."""
        if not isinstance(ending, ir.If) or not any(ending.condition.same_as(each) for each in plan.tile_endings):
            return None
        old, (first, last) = ending.then, (n for n, stmt in enumerate(ending.then) if is_product(stmt))
        if not all(map(is_acquire, old[first + 1 : last])):
            return None
        return (replace(ending, then=(*old[:first], await_turn, *old[first : last + 1], pass_turn, *old[last + 1 :])),)

    if (paced := ir.rewrite(body, change)) == body:
        return body
    paced = ir.rewrite(paced, end_in_turn)
    start = groups.engine.find_warp(warp), ir.Let(group, warp // groups.warps)
    return *start, *when([group >= groups.count - 1], [pass_turn]), *paced, *when([group < 1], [await_turn])


def _staggered(body: ir.Body, main: ir.For, lead: int, order: Order, groups: _Groups) -> ir.Body:
    """The second warpgroup pauses `lead` iterations from the end, until the first has issued its last product.

    The deadlock check models only steps that recur in every iteration, so it checks that stricter case.
    """
    order = replace(order, groups=2, signals=((0, 1, 1 - lead),))
    order = order.with_step(len(order.steps), Step("signal")).with_step(0, Step("wait"))
    warp, ids = ir.var("warp"), ir.BarrierIds("finish")

    def change(loop: ir.Stmt) -> ir.Body | None:
        if not isinstance(loop, ir.For) or loop.var is not main.var:
            return None

        def meet(label: str, group: ir.Expr, left: int, waits: bool) -> ir.Block:
            is_time = ir.make("eq", main.var, main.extent - left)
            return ir.Block(label, when([group, is_time], [ir.Barrier(0, 2 * groups.size, ids, waits)]))

        yields = meet("let the first warpgroup finish", warp >= groups.warps, lead, True)
        resumes = meet("let the second warpgroup go on", warp < groups.warps, 1, False)
        text = f"one warpgroup finishes {lead} iterations early, and stores under the other's products"
        groups.context.note("schedule", text, loop.location)
        return groups.engine.find_warp(warp), replace(loop, body=(yields, *loop.body, resumes))

    return ir.rewrite(body, change) if groups.allow("staggered_finish", order, main) else body


def pace_groups(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    plan = context.plan
    if plan is None or plan.producer is None or not (size := plan.producer.group):
        return kernel
    if context.threads % size or context.threads == size:
        return kernel
    groups = _Groups(size, context.threads // size, plan.producer.engine, context)

    def change(role: ir.Stmt) -> ir.Body | None:
        if not isinstance(role, ir.Role):
            return None
        if not any(map(is_product, ir.walk(role.body))):
            return (role,)
        body = _ping_pong(role.body, plan, groups)
        if plan.main_loop and plan.epilogue.lead:
            loop = plan.main_loop.loop
            if order := plan.orders.get(loop.var):
                body = _staggered(body, loop, plan.epilogue.lead, order, groups)
            else:
                context.note("schedule", "staggered_finish declined: CTAs share the loop's iterations", loop.location)
        return (replace(role, body=body),)

    return replace(kernel, body=ir.rewrite(kernel.body, change))
