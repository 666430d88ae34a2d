"""Reads a parallel loop's indices as a region: `x[row + i, column + j]` is the box at `(row, column)`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ... import ir


def split(expr: ir.Expr, *ops: str) -> list[ir.Expr]:
    """The operands of a chain of `ops`: with "add", `a + (b + c)` gives a, b and c."""
    return [part for child in ir.operands(expr) for part in split(child, *ops)] if ir.op_of(expr) in ops else [expr]


def uncast(value: ir.Expr) -> ir.Expr:
    return ir.operands(value)[0] if ir.op_of(value) == "cast" else value


def is_same(left: ir.Expr, right: ir.Expr) -> bool:
    """Whether two integers are written alike, or are index arithmetic that simplifies to the same."""
    if ir.same(left, right):
        return True
    are_indices = ir.is_index_arithmetic(left) and ir.is_index_arithmetic(right)
    return are_indices and ir.value_of(ir.Facts().simplify(left - right)) == 0


def start_of(index: ir.Expr, variable: ir.Var) -> ir.Expr | None:
    """The `start` of an index that is `start + variable`."""
    moving = [term for term in split(index, "add") if variable in ir.free_vars(term)]
    step, start = ir.cast(variable, ir.dtype_of(index)), ir.substitute(index, {variable: 0})
    if len(moving) == 1 and ir.same(moving[0], step):
        return start
    return start if is_same(index, start + step) else None


def box_of(buffer: ir.Buffer, indices: Sequence[ir.Expr], extents: dict[ir.Var, int]) -> ir.Region | None:
    """The region that `indices` cover, if each variable of `extents` steps by 1 along its own axis, in axis order."""
    origin, axes = list(indices), list[int]()
    for variable in extents:
        found = [axis for axis, index in enumerate(indices) if variable in ir.free_vars(index)]
        if len(found) != 1 or (axes and found[0] <= axes[-1]):
            return None
        if (start := start_of(indices[found[0]], variable)) is None:
            return None
        origin[found[0]] = start
        axes += found
    return ir.Region(buffer, tuple(origin), tuple(axes), tuple(extents.values()))


def is_own_element(buffer: ir.Buffer, indices: Sequence[ir.Expr], loop: ir.Parallel) -> bool:
    """Whether iterations and elements match one to one: `acc[i, j]` in a loop over exactly the shape of `acc`."""
    is_own = len(indices) == len(loop.vars) and all(map(ir.same, indices, loop.vars))
    return is_own and buffer.shape == tuple(map(ir.value_of, loop.extents))


def stores_all(loop: ir.Stmt, buffer: ir.Buffer) -> bool:
    """Whether this is a Parallel whose iterations each surely store their own element of the buffer."""
    return isinstance(loop, ir.Parallel) and any(
        isinstance(stmt, ir.Store) and stmt.buffer is buffer and is_own_element(buffer, stmt.indices, loop)
        for stmt in loop.body
    )


def has_whole_sectors(box: ir.Region) -> bool:
    """Whether each row is a multiple of 32 bytes, and the rows are a multiple of the 8 that a swizzle spans."""
    *rows, columns = box.shape or (1,)
    return math.prod(rows) % 8 == 0 and columns * box.buffer.dtype.bits % 256 == 0
