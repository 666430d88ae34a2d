"""The order in which blocks take tiles, so that those which run together share what they load."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .. import ir
from .context import Context


def panel_coordinates(number: ir.Expr, grid: Sequence[ir.Expr], panel: tuple[int, str] | None) -> list[ir.Expr]:
    """The (x, y) of the tile that comes `number`-th, where x runs fastest unless there are panels.

    A "row" panel is so many values of y. It is walked with y fastest, and every other one backwards in x, so that
    its first tiles share their x with the last of the panel before.
    """
    if panel is None:
        return [number % grid[0], number // grid[0]]
    size, by_rows = panel[0], panel[1] == "row"
    along, across = grid[:2] if by_rows else grid[1::-1]
    size = min(size, ir.value_of(across) or size)
    index, within = number // (size * along), number % (size * along)
    is_even = ir.value_of(across) is not None and ir.value_of(across) % size == 0
    height = size if is_even else ir.make("min", across - index * size, size)
    step = within // height
    coordinates = [
        ir.make("select", ir.make("eq", index % 2, 0), step, along - 1 - step),
        index * size + within % height,
    ]
    return coordinates if by_rows else coordinates[::-1]


def name_coordinates(variables: Sequence[ir.Var], values: Sequence[ir.Expr], grid: Sequence[ir.Expr]) -> ir.Body:
    """Bind the user's block indices, keeping what is known of their ranges."""
    return tuple(
        stmt
        for variable, value, extent in zip(variables, values, grid, strict=True)
        for stmt in (
            ir.Let(variable, ir.cast(ir.as_expr(value), "int32")),
            ir.Assume(ir.make("and", variable >= 0, variable < extent)),
        )
    )


def order_tiles(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if kernel.panel is None or kernel.cluster != (1, 1, 1) or 1 in map(ir.value_of, kernel.grid[:2]):
        return kernel
    x, y = ir.var("block_x"), ir.var("block_y")
    coordinates = panel_coordinates(y * kernel.grid[0] + x, kernel.grid, kernel.panel)
    body = (*name_coordinates(kernel.block_vars[:2], coordinates, kernel.grid[:2]), *kernel.body)
    return replace(kernel, block_vars=(x, y, kernel.block_vars[2]), body=body, panel=None)
