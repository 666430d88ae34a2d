"""Recovers a grid with one axis per tile coordinate, for a GEMM whose blocks compute their own tile indices.

The tile scheduler can then see which tiles share their loads, and order, pair and split them as it finds best.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ... import ir
from ...strategy import Decline
from ..analysis.boxes import is_same
from ..analysis.names import with_names_written_out
from ..analysis.pressure import sees_its_threads
from ..context import Context, bulk_engines
from .numbering import MOST_TILES, Numbering
from .waves import why_dependent

_PANEL = 8  # rows of tiles; it stands in for the program's own order where the grid is not made persistent


def _main_loops(body: ir.Body) -> list[ir.For]:
    loops = (stmt for stmt in ir.find(body, ir.For) if stmt.stages)
    return [loop for loop in loops if any(isinstance(stmt, ir.Gemm) for stmt in loop.body)]


def _is_plain_product(kernel: ir.Kernel, context: Context) -> bool:
    """Whether the kernel is one GEMM whose tiles take equally long, and cannot tell which block runs a tile or when."""
    loops, statements = _main_loops(kernel.body), list(ir.walk(kernel.body))
    arguments = {each for each in context.program.parameters if not isinstance(each, ir.Buffer)}
    arguments.update(*(each.dynamic_sizes for each in context.program.parameters if isinstance(each, ir.Buffer)))
    if len(loops) != 1 or not ir.free_vars(loops[0].extent) <= arguments or sees_its_threads(kernel):
        return False
    if kernel.barriers or kernel.cooperative or kernel.cluster != (1, 1, 1) or kernel.starts_early:
        return False
    if context.program.sources or not context.options.automatic_barriers:
        return False
    return not any(
        isinstance(stmt, ir.While | ir.Jump | ir.Call | ir.Wait)
        or (isinstance(stmt, ir.Declare) and stmt.address is not None)
        or (isinstance(stmt, ir.Atomic) and (stmt.order != "relaxed" or stmt.result is not None))
        for stmt in statements
    )


def _with_grid(kernel: ir.Kernel, axes: Sequence[tuple[ir.Var, ir.Expr | int]], body: ir.Body) -> ir.Kernel:
    all_three = [*axes, *((ir.var("tile"), 1) for _ in range(3 - len(axes)))]
    (x, width), (y, height), (z, depth) = all_three
    grid = ir.as_expr(width), ir.as_expr(height), ir.as_expr(depth)
    return replace(kernel, grid=grid, block_vars=(x, y, z), body=body)


def _launched_axes(kernel: ir.Kernel) -> tuple[list[tuple[ir.Var, ir.Expr]], ir.Body]:
    """The grid axes whose extent is not 1, and the body with 0 for the other block indices."""
    axes = list(zip(kernel.block_vars, kernel.grid, strict=True))
    body = ir.substitute_in(kernel.body, {variable: 0 for variable, extent in axes if ir.value_of(extent) == 1})
    return [axis for axis in axes if ir.value_of(axis[1]) != 1], body


def _wave_loop(body: ir.Body) -> ir.For | None:
    match body:
        case (ir.For() as loop,) if loop not in _main_loops(body):
            return loop
    return None


def _from_persistent_loop(kernel: ir.Kernel) -> tuple[ir.Kernel, list[ir.Expr]] | None:
    """The grid of a T.Persistent loop over all the blocks, and the conditions under which it visits every tile."""
    axes, body = _launched_axes(kernel)
    *names, loop = body
    if not isinstance(loop, ir.For) or not 0 < len(loop.point) <= 3 or len(axes) != 1:
        return None
    rest = tuple(stmt for stmt in loop.body if set(loop.point).isdisjoint(ir.defined_by(stmt)))
    match with_names_written_out((*names, replace(loop, body=rest))):
        case (ir.For(share=(worker, workers, *domain), body=tile),):
            is_whole = ir.same(worker, axes[0][0]) and ir.same(workers, axes[0][1])
            if is_whole and ir.vars_used(tile).isdisjoint((worker, loop.var)):
                return _with_grid(kernel, [*zip(loop.point, domain, strict=True)][::-1], tile), [workers > 0]
    return None


def _replaced(body: ir.Body, meaning: Callable[[ir.Expr], ir.Expr | None]) -> ir.Body:
    def change(expr: ir.Expr) -> ir.Expr:
        found = meaning(expr)
        return ir.with_operands(expr, [change(child) for child in ir.operands(expr)]) if found is None else found

    return ir.map_exprs(body, change)


def _from_strides(kernel: ir.Kernel) -> ir.Kernel | None:
    """A flat grid, for blocks that take `range(block, total, blocks)`, or test `tile < total` in each wave."""
    axes, body = _launched_axes(kernel)
    loop, tile = _wave_loop(with_names_written_out(body)), ir.var("tile")
    if loop is None or len(axes) != 1 or ir.op_of(loop.extent) != "floordiv" or ir.dtype_of(loop.var) != "int32":
        return None
    (block, blocks), (rounded_up, divisor) = axes[0], ir.operands(loop.extent)
    if not ir.same(divisor, blocks) or (ir.value_of(blocks) or 0) <= 0 or ir.dtype_of(block) != "int32":
        return None

    def is_tile(expr: ir.Expr) -> bool:
        return ir.op_of(expr) == "add" and is_same(expr, block + loop.var * blocks)

    body, total = _replaced(loop.body, lambda expr: tile if is_tile(expr) else None), rounded_up - (blocks - 1)
    if block in ir.free_vars(total):
        total = ir.Facts().simplify(total + block)
    elif len(body) == 1 and isinstance(test := body[0], ir.If) and not test.otherwise:
        sides = ir.operands(test.condition)
        if ir.op_of(test.condition) != "lt" or not all(map(is_same, sides, (tile, total))):
            return None
        body, total = test.then, sides[1]
    else:
        return None
    is_flat = (ir.vars_used(body) | ir.free_vars(total)).isdisjoint((block, loop.var))
    return _with_grid(kernel, [(tile, total)], body) if is_flat else None


def _from_quotients(kernel: ir.Kernel) -> ir.Kernel | None:
    """The grid with its first axis split in two, if that has `m * n` blocks used only as `block % n`, `block // n`."""
    axes, body = _launched_axes(kernel)
    if not 0 < len(axes) < 3 or ir.op_of(axes[0][1]) != "mul":
        return None
    (block, total), body, x, y = axes[0], with_names_written_out(body), ir.var("tile_x"), ir.var("tile_y")

    def coordinate(width: ir.Expr, expr: ir.Expr) -> ir.Expr | None:
        found = {"floormod": x, "floordiv": y}.get(ir.op_of(expr))
        return found if found is not None and all(map(is_same, ir.operands(expr), (block, width))) else None

    for width, height in ir.operands(total), ir.operands(total)[::-1]:
        if block not in ir.vars_used(tile := _replaced(body, partial(coordinate, width))):
            return _with_grid(kernel, [(x, width), (y, height), *axes[1:]], tile)
    return None


def _from_numbering(kernel: ir.Kernel, context: Context) -> ir.Kernel | None:
    """The grid found by evaluating the program's index formulas for every tile. The sizes must be constants."""
    axes, body = _launched_axes(kernel)
    body, conditions = with_names_written_out(body), []
    if waves := _wave_loop(body):
        axes.append((waves.var, ir.const(min(context.facts(kernel).bounds(waves.extent)[1], MOST_TILES + 1))))
        body, conditions = waves.body, [waves.var < waves.extent]
    variables, extents = [variable for variable, _ in axes], [ir.value_of(extent) or 0 for _, extent in axes]
    if not axes or min(extents) <= 0 or math.prod(extents) > MOST_TILES:
        return None
    tiles = Numbering(variables, extents)
    if not all(map(tiles.keep, conditions)):
        return None
    while len(body) == 1 and isinstance(guard := body[0], ir.If) and not guard.otherwise:
        if not waves or not tiles.keep(guard.condition):
            break
        body = guard.then
    loop = _main_loops(body)[0].body
    groups = [[index for a in ir.accesses(part) for index in _place(a)] for part in (loop, body)]
    if not tiles.find_axes(groups) or (not waves and tiles.is_own_grid):
        return None
    if not ir.vars_used(body := ir.map_exprs(body, tiles.rewritten)).isdisjoint(variables):
        return None
    found = _with_grid(kernel, [*zip((variable for variable, _ in tiles.axes), tiles.grid, strict=True)], body)
    return found if tiles.is_in_order else replace(found, panel=kernel.panel or (_PANEL, "row"))


def _place(access: ir.Access) -> tuple[ir.Expr, ...]:
    return () if access.buffer.scope != "global" else access.region.origin if access.region else access.indices or ()


def _recovered(kernel: ir.Kernel, context: Context) -> ir.Kernel | Decline | None:
    has_waves = _wave_loop(with_names_written_out(kernel.body)) is not None
    found, conditions = _from_persistent_loop(kernel) or (None, [])
    if found:
        found, has_waves = replace(found, panel=kernel.panel or (_PANEL, "row")), True
    elif not (found := _from_numbering(kernel, context)) and (flat := _from_strides(kernel) if has_waves else kernel):
        found = _from_quotients(flat)
    if not found:
        return Decline("the loop around the product does not visit each tile of a grid once") if has_waves else None
    if any(ir.dtype_of(each) != "int32" for each in (*found.grid, *found.block_vars)):
        return Decline("the grid is reckoned in 64 bits")
    if has_waves and (why := why_dependent(found, context.facts(found))):
        return why
    conditions += [extent >= 0 for extent in found.grid]
    conditions += [extent <= most for extent, most in zip(found.grid, context.target.max_grid, strict=True)]
    conditions.append(math.prod(ir.cast(extent, "int64") for extent in found.grid) < 1 << 30)
    if not all(map(context.can_require, conditions)):
        return Decline("the grid may be too large")
    for condition in conditions:
        context.require(condition)
    return found


def _forget_share(stmt: ir.Stmt) -> list[ir.Stmt] | None:
    if isinstance(stmt, ir.For) and stmt.share:
        return [replace(stmt, share=(), point=(), body=ir.rewrite(stmt.body, _forget_share))]
    return None


def recover_grid(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    has_scheduler = bool(bulk_engines(context))
    if has_scheduler and _is_plain_product(kernel, context):
        is_allowed = all(map(context.options.allows, ("grid_recovery", "schedules", "persistent")))
        found = _recovered(kernel, context) if is_allowed else None
        if isinstance(found, Decline):
            context.note("schedule", f"grid_recovery declined: {found.reason}", kernel.location)
        elif found:
            sizes = " x ".join(ir.format_expr(extent) for extent in found.grid if ir.value_of(extent) != 1)
            context.note("schedule", f"the tiles form a grid of {sizes}, which the compiler orders", kernel.location)
            context.adopt(kernel := found)
    return replace(kernel, body=ir.rewrite(kernel.body, _forget_share))
