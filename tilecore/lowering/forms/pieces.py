"""Cuts the rows of a loop's load into pieces that are contiguous, where its indices divide the column.

A convolution reads `image[.., c // 96, c % 96]` at the column `c = k * 64 + j`. No multiple of 96 falls inside an
aligned run of 32 columns. So a 128x64 tile is 256 pieces of 32, each of which is one row of a gather.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ... import ir
from ...layout.sites import position_vars
from ..analysis.boxes import is_own_element, start_of

_DIVISIONS = "floordiv", "floormod"


def _bound(node: ir.Expr, column: ir.Var) -> int | None:
    """The `n` of `x // n`, `x % n` or `x < n`, if it is a positive constant and `x` steps by 1 with the column."""
    if ir.op_of(node) not in (*_DIVISIONS, "lt") or not ir.is_index_arithmetic(node):
        return None
    left, right = ir.operands(node)
    bound = ir.value_of(right)
    return bound if isinstance(bound, int) and bound > 0 and start_of(left, column) is not None else None


def in_pieces(loop: ir.Parallel, store: ir.Store, facts: ir.Facts) -> tuple[ir.Parallel, ir.Store] | None:
    """The same loop with a row for each piece, and its store. None if it divides no column, or fills no whole tile."""
    tile = store.buffer
    if len(loop.vars) != 2 or not is_own_element(tile, store.indices, loop):
        return None
    (row, column), (rows, columns) = loop.vars, tile.static_shape
    cuts = [(node, bound) for node in ir.subexpressions(store.value) if (bound := _bound(node, column))]
    if not any(ir.op_of(node) in _DIVISIONS for node, _ in cuts):
        return None
    width = math.gcd(columns, *(bound for _, bound in cuts))
    if width * tile.dtype.bits % 32:  # no asynchronous copy moves less
        return None
    count = columns // width
    piece, within = position = position_vars(2)

    def pulled_out(node: ir.Expr) -> ir.Expr:
        """With `start` and `n` multiples of the width, `(start + within) % n` is `start % n + within`, and so on."""
        if within not in ir.free_vars(node):
            return node
        node = ir.with_operands(node, [pulled_out(child) for child in ir.operands(node)])
        if (bound := _bound(node, within)) is None or bound % width:
            return node
        first = ir.substitute(node, {within: 0})
        if not facts.is_multiple(ir.substitute(ir.operands(node)[0], {within: 0}), width):
            return node
        return first + ir.cast(within, ir.dtype_of(node)) if ir.op_of(node) == "floormod" else first

    value = pulled_out(ir.substitute(store.value, {row: piece // count, column: piece % count * width + within}))
    pieces = tile if count == 1 else replace(tile, shape=(rows * count, width), base=tile.root)
    step = replace(store, buffer=pieces, indices=position, value=value)
    return ir.Parallel(position, pieces.shape, (step,), location=loop.location), step
