"""Masks, such as causal attention's: when one test shows that a tile has none, and what may be computed past one."""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from ...ir.expr import widened
from ..build import in_bounds
from ..context import Context
from .pressure import has_free_layouts

_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
_INT32 = ir.dtype("int32")
_INDEX_TYPES = ("int32", "int64", "bool")


def without_masks(loop: ir.Parallel, facts: ir.Facts) -> tuple[ir.Expr, ir.Parallel] | None:
    """A test under which the loop masks nothing, and the loop without its masks. None if there is no such test.

    A mask is a select with one constant arm, such as `x if column <= row else -inf`.
    """
    if not all(isinstance(extent, int) for extent in loop.extents):
        return None
    inner = ir.vars_defined(loop.body) | {facts.thread}
    meanings: dict[ir.Var, ir.Expr] = {}
    for stmt in loop.body:
        if isinstance(stmt, ir.Let) and not ir.loads_in(stmt.value) and ir.dtype_of(stmt.var) in _INDEX_TYPES:
            meanings[stmt.var] = ir.substitute(stmt.value, meanings)
    tests: list[ir.Expr] = []

    def unmasked(expr: ir.Expr) -> ir.Expr:
        children = ir.operands(expr)
        if ir.op_of(expr) == "select":
            fits: list[ir.Expr] = []
            condition = _unwrapped(ir.substitute(children[0], meanings), fits, facts)
            is_constant = [not ir.free_vars(side) and not ir.loads_in(side) for side in children[1:]]
            if is_constant[0] != is_constant[1] and ir.is_index_arithmetic(condition):
                wanted = ir.all_of([*fits, condition if is_constant[1] else ir.make("not", condition)])
                test = None if ir.free_vars(wanted) & inner else _throughout(wanted, True, loop, facts)
                if test is not None and ir.value_of(test) != 0:
                    tests.append(test)
                    return unmasked(children[1 if is_constant[1] else 2])
        return ir.with_operands(expr, [unmasked(child) for child in children])

    if not any(ir.op_of(e) == "select" for s in loop.body for x in ir.exprs_of(s) for e in ir.subexpressions(x)):
        return None
    body = tuple(ir.map_operands(stmt, unmasked) for stmt in loop.body)
    body = tuple(stmt for stmt in body if not _changes_nothing(stmt))
    is_empty = all(isinstance(stmt, ir.Let) for stmt in body)
    return (ir.all_of(tests), replace(loop, body=() if is_empty else body)) if tests else None


def may_read_unmasked(load: ir.Expr, facts: ir.Facts, context: Context) -> bool:
    """Whether a load from registers or shared memory may leave its select: it is within them, and races with nothing.

    Barriers are placed for all that a select's arms may read, but only between statements that all threads run.
    """
    buffer, indices, kernel = ir.buffer_of(load), ir.operands(load), context.source
    if buffer.scope not in ("shared", "local") or any(map(ir.loads_in, indices)) or in_bounds(buffer, indices, facts):
        return False
    if buffer.scope == "local":
        return True
    return buffer.root not in context.updated and kernel.cluster == (1, 1, 1) and has_free_layouts(kernel, context)


def holds_throughout(condition: ir.Expr, loop: ir.Parallel, facts: ir.Facts) -> ir.Expr | None:
    """A test, free of the loop's variables, that implies that the condition holds in every iteration."""
    fits: list[ir.Expr] = []
    condition = _unwrapped(condition, fits, facts)
    return _throughout(ir.all_of([*fits, condition]), True, loop, facts) if ir.is_index_arithmetic(condition) else None


def _unwrapped(condition: ir.Expr, fits: list[ir.Expr], facts: ir.Facts) -> ir.Expr:
    """The condition with its wrapping int32 sums done in int64. The two agree where the tests added to `fits` hold."""

    def exact(expr: ir.Expr) -> ir.Expr:
        op, children = ir.op_of(expr), ir.operands(expr)
        if op == "const":
            return ir.const(_INT32.convert(ir.value_of(expr)), "int64")
        if op == "cast" and ir.dtype_of(children[0]) == _INT32:
            return widened(children[0])
        return ir.make(op, *map(exact, children)) if op in ("add", "sub", "mul") else ir.cast(expr, "int64")

    def side(expr: ir.Expr) -> ir.Expr:
        if ir.op_of(expr) == "cast" and ir.dtype_of(inside := ir.operands(expr)[0]) == "uint32":
            if ir.is_index_arithmetic(value := exact(inside)) and max(map(abs, facts.bounds(value))) < 1 << 62:
                fits.extend((ir.make("ge", value, int(_INT32.smallest)), ir.make("le", value, int(_INT32.largest))))
                return value
        return widened(expr)

    op, sides = ir.op_of(condition), ir.operands(condition)
    if op in ("and", "or", "not"):
        return ir.make(op, *(_unwrapped(each, fits, facts) for each in sides))
    if op in _OPPOSITES and ir.dtype_of(sides[0]) == _INT32 and not ir.is_index_arithmetic(condition):
        return ir.make(op, *map(side, sides))
    return condition


def _changes_nothing(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Store) and ir.same(stmt.value, ir.load(stmt.buffer, stmt.indices))


def _throughout(condition: ir.Expr, wanted: bool, loop: ir.Parallel, facts: ir.Facts) -> ir.Expr | None:
    """A test, free of the loop's variables, that implies that the condition is `wanted` in every iteration."""
    op, sides = ir.op_of(condition), ir.operands(condition)
    if op == "not":
        return _throughout(sides[0], not wanted, loop, facts)
    if op == ("and" if wanted else "or"):
        tests = [_throughout(side, wanted, loop, facts) for side in sides]
        return None if any(test is None for test in tests) else ir.all_of(tests)
    if op not in _OPPOSITES:
        return None
    # If the difference is linear in the loop's variables, it is enough to test the worst corner of the loop.
    op, difference = op if wanted else _OPPOSITES[op], sides[0] - sides[1]
    corner: dict[ir.Var, ir.Expr | int] = {}
    for variable, extent in zip(loop.vars, loop.extents, strict=True):
        slope = ir.value_of(facts.simplify(ir.substitute(difference, {variable: variable + 1}) - difference))
        if slope is None:
            return None
        corner[variable] = extent - 1 if (slope > 0) == (op in ("lt", "le")) else 0
    return facts.simplify(ir.make(op, *(ir.substitute(side, corner) for side in sides)))
