"""Small builders of IR that many passes and strategies need."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any, Literal

from .. import ir
from ..ir.arith import DIVISIONS
from ..ir.expr import widened
from ..layout.choose import vector_widths
from ..layout.fragment import Digit, weighted
from ..layout.sites import loop_of
from .analysis.names import is_short

LoopKind = Literal["serial", "unroll", "rolled", "vectorized"]

MOST_UNROLLED_SLOTS = 256  # more than this cannot be in registers anyway, so loops over them stay loops


def lane_mask(lanes: int, warp_size: int) -> ir.Expr:
    """The bit mask `lanes` as a shuffle's member mask. Its width tells the back end how many lanes it spans."""
    return ir.const(lanes, f"uint{warp_size}" if warp_size in (8, 16, 64) else "uint32")


def local(name: str, dtype: str, *shape: int) -> ir.Buffer:
    """A per-thread array or, with no shape, a variable."""
    return ir.Buffer(name, shape, ir.dtype(dtype), "local")


def store(buffer: ir.Buffer, indices: Sequence[ir.Expr | int], value: ir.Expr | int) -> ir.Store:
    value = ir.const(value, buffer.dtype) if isinstance(value, int) else ir.cast(value, buffer.dtype)
    return ir.Store(buffer, tuple(map(ir.as_expr, indices)), value)


def ref(buffer: ir.Buffer, indices: Sequence[ir.Expr | int], mode: ir.Mode) -> ir.Ref:
    return ir.Ref(buffer, tuple(map(ir.as_expr, indices)), mode)


def call(name: str, *args: Any, constants: Sequence[Any] = (), result: ir.Var | None = None) -> ir.Call:
    return ir.Call(name, tuple(map(ir.as_expr, args)), tuple(constants), result)


def when(conditions: Sequence[ir.Expr], body: Iterable[ir.Stmt]) -> ir.Body:
    """The body under an `If` on all the conditions. Constant true ones are dropped; if none is left, so is the `If`."""
    open_ones = [condition for condition in conditions if not ir.value_of(condition)]
    return (ir.If(ir.all_of(open_ones), tuple(body)),) if open_ones else tuple(body)


def select(condition: Any, chosen: Any, otherwise: Any) -> ir.Expr:
    """A choice between two values, made now if the condition is constant."""
    if (known := ir.value_of(condition)) is not None:
        return ir.as_expr(chosen if known else otherwise)
    return ir.make("select", condition, chosen, otherwise)


def wrapping(op: str, left: ir.Expr, right: ir.Expr) -> ir.Expr:
    """A sum or product of data. A signed one is done unsigned, since C++ assumes that it never overflows."""
    if (dtype := ir.dtype_of(left)) not in ("int32", "int64"):
        return ir.make(op, left, right)
    return ir.cast(ir.make(op, ir.cast(left, f"u{dtype}"), ir.cast(right, f"u{dtype}")), dtype)


def repeat(name: str, extent: int, body: Callable[[Any], Iterable[ir.Stmt]], kind: LoopKind = "unroll") -> ir.Body:
    """A loop whose body is made from its counter. With one iteration there is no loop, and the counter is 0."""
    if extent == 1:
        return tuple(body(0))
    counter = ir.var(name)
    return (ir.For(counter, ir.const(extent), tuple(body(counter)), kind),)


def over_digits(
    digits: Sequence[Digit],
    body: Callable[[list[Any]], Iterable[ir.Stmt]],
    *,
    vector_axis: int | None = None,
    vector: int = 1,
    unroll: bool = True,
) -> ir.Body:
    """A loop nest over the slot digits of a fragment's layout. `body` is called with the value of each digit.

    Up to `vector` consecutive elements along `vector_axis` become the innermost loop, to be vectorised.
    """
    loops: list[tuple[ir.Var, int, LoopKind]] = []
    innermost: list[tuple[ir.Var, int, LoopKind]] = []
    values = []
    kind: LoopKind = (
        "unroll" if unroll and math.prod(digit.size for digit in digits) <= MOST_UNROLLED_SLOTS else "rolled"
    )
    for digit in digits:
        width = vector_widths(digit.size, vector)[0] if (digit.axis, digit.stride) == (vector_axis, 1) else 1
        value: Any = 0
        if digit.size > width:
            counter = ir.var("ijklmn"[(digit.axis or 0) % 6])
            loops.append((counter, digit.size // width, kind))
            value = counter * width
        if width > 1:
            lane = ir.var("v")
            innermost.append((lane, width, "vectorized"))
            value = value + lane
        values.append(value)
    nest = tuple(body(values))
    for counter, extent, loop_kind in innermost + loops:
        nest = (ir.For(counter, ir.const(extent), nest, loop_kind),)
    return nest


def place_value(digits: Sequence[Digit], values: Sequence[Any]) -> ir.Expr:
    """The mixed-radix number whose digits have these `values`, the least significant first."""
    number: Any = 0
    for digit, value in zip(reversed(digits), reversed(values), strict=True):
        number = number * digit.size + value
    return ir.as_expr(number)


def digits_of(digits: Sequence[Digit], number: Any) -> list[Any]:
    """The reverse of `place_value`."""
    return [number // weight % digit.size for weight, digit in weighted(digits)]


def completed(stmt: ir.Copy | ir.Gemm) -> ir.Body:
    """The statements that must follow an operation that the program asked to be asynchronous, but that ran in place.

    With a token: the queue holds one operation fewer than the program counts, so a Wait drains it. Without: a team
    barrier, since the next thread to arrive at the operation's mbarrier signals that the whole team's part is done.
    """
    if stmt.token:
        return (ir.Wait(stmt.token, location=stmt.location),)
    return (ir.Barrier(location=stmt.location),) if stmt.strategy else ()


def tile_copy(src: ir.Region, dst: ir.Region, like: ir.Stmt) -> ir.Stmt:
    """A Copy where any layout will do (memory to memory, or between memory and a whole fragment), else a loop."""
    copy = replace(like, src=src, dst=dst) if isinstance(like, ir.Copy) else ir.Copy(src, dst, location=like.location)
    fragments = [side for side in (src, dst) if side.buffer.scope == "fragment"]
    simple = len(fragments) < 2 and all(side.is_whole and side.buffer.base is None for side in fragments)
    return copy if simple else loop_of(copy)


def in_bounds(
    buffer: ir.Buffer, indices: Sequence[ir.Expr], facts: ir.Facts, count: int = 1, *, is_short: bool = True
) -> list[ir.Expr]:
    """The bounds checks for `count` consecutive elements starting at `indices`, less those that `facts` proves.

    For a tensor, `is_short` is `context.has_short_offsets(buffer)`. If false, checks are in 64 bits, as addresses are.
    """
    conditions = []
    for axis, (index, extent) in enumerate(zip(indices, buffer.shape, strict=True)):
        if not is_short:
            index, extent = widened(index), widened(extent)
        index = facts.simplify(index if ir.dtype_of(index) in ("int32", "int64") else ir.cast(index, "int64"))
        is_whole = axis < len(indices) - 1 or (facts.is_multiple(index, count) and facts.is_multiple(extent, count))
        last = index if is_whole else index + (count - 1)
        conditions += [index >= 0] * (not facts.proves_below(-1, index))
        conditions += [last < extent] * (not facts.proves_below(last, extent))
    return conditions


def counters_of(stmt: ir.Stmt) -> list[tuple[ir.Var, ir.Expr | int]]:
    """Each variable of a For or a Parallel, with its extent. Any other statement has none."""
    if isinstance(stmt, ir.Parallel):
        return list(zip(stmt.vars, stmt.extents, strict=True))
    return [(stmt.var, stmt.extent)] if isinstance(stmt, ir.For) else []


def after_lets(lets: Sequence[ir.Stmt], stmt: ir.Stmt) -> ir.Body:
    """The statement after the Lets that its operands use. A While runs them again before each test."""
    if not isinstance(stmt, ir.While):
        return *lets, stmt
    leave = ir.If(ir.make("not", stmt.condition), (ir.Jump("break"),))
    return (replace(stmt, condition=ir.const(True, "bool"), body=(*lets, leave, *stmt.body)),)


def as_store(body: ir.Body) -> ir.Store | None:
    """The single store that a body amounts to, with its Lets inlined and an if/else turned into a select; or None."""
    match body:
        case (ir.Store() as only,):
            return only
        case (ir.Let() as let, *rest) if len(rest) < 8 and is_short(let.value):
            return as_store(ir.substitute_in(rest, {let.var: let.value}))
        case (ir.If() as branch,):
            first, second = map(as_store, ir.bodies_of(branch))
            if first and second and first.buffer is second.buffer and all(map(ir.same, first.indices, second.indices)):
                return replace(first, value=ir.make("select", branch.condition, first.value, second.value))
    return None


def nodes_in(body: ir.Body) -> list[ir.Expr]:
    """Every expression and subexpression in the body, at any depth."""
    return [node for stmt in ir.walk(body) for expr in ir.exprs_of(stmt) for node in ir.subexpressions(expr)]


def divisors_among(nodes: Iterable[ir.Expr]) -> list[ir.Expr]:
    return [ir.operands(each)[1] for each in nodes if ir.op_of(each) in DIVISIONS]


def divides_by_constants(expr: ir.Expr) -> bool:
    return all(map(ir.value_of, divisors_among(ir.subexpressions(expr))))


def rewrite_knowing(
    body: Iterable[ir.Stmt], facts: ir.Facts, change: Callable[[ir.Stmt], Iterable[ir.Stmt] | None]
) -> ir.Body:
    """`ir.rewrite`, with `facts` holding what is known at each statement when `change` sees it."""
    result: list[ir.Stmt] = []
    with ExitStack() as known:
        for stmt in body:
            replacement = change(stmt)
            result += [descend_knowing(stmt, facts, change)] if replacement is None else replacement
            if isinstance(stmt, ir.Assume):
                known.enter_context(facts.assuming(stmt.condition))
            elif isinstance(stmt, ir.Let):
                known.enter_context(facts.assuming(facts.describe(stmt.var, stmt.value)))
    return tuple(result)


def descend_knowing(stmt: ir.Stmt, facts: ir.Facts, change: Callable[[ir.Stmt], Iterable[ir.Stmt] | None]) -> ir.Stmt:
    """The statement with `rewrite_knowing` applied to its bodies."""
    if isinstance(stmt, ir.If):
        with facts.assuming(stmt.condition):
            then = rewrite_knowing(stmt.then, facts, change)
        with facts.assuming(ir.make("not", stmt.condition)) if stmt.otherwise else nullcontext():
            otherwise = rewrite_knowing(stmt.otherwise, facts, change)
        same = (then, otherwise) == (stmt.then, stmt.otherwise)
        return stmt if same else replace(stmt, then=then, otherwise=otherwise)
    if isinstance(stmt, ir.Role):  # rebind the thread's range: the analyzer proves less from an assumption
        thread, outer = facts.thread, facts.team
        # The analyzer would treat a one-value range as a constant for good, so a lone thread's index is only assumed.
        facts.bind_range(thread, max(stmt.count, 2), stmt.first)
        facts.team = stmt.team
        with facts.assuming(ir.make("eq", thread, stmt.first)) if stmt.count == 1 else nullcontext():
            role = ir.map_bodies(stmt, lambda inner: rewrite_knowing(inner, facts, change))
        facts.team = outer
        first, count = (outer.first, outer.end - outer.first) if outer else (0, facts.threads)
        facts.bind_range(thread, max(count, 2), first)
        return role
    if isinstance(stmt, ir.For):
        if facts.bounds(stmt.extent)[1] <= 0:
            return replace(stmt, extent=ir.const(0, ir.dtype_of(stmt.extent)), body=())
        with facts.counting(stmt.var, stmt.extent):
            return ir.map_bodies(stmt, lambda inner: rewrite_knowing(inner, facts, change))
    return ir.map_bodies(stmt, lambda inner: rewrite_knowing(inner, facts, change))
