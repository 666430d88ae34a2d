"""Finds the grid behind a program's own numbering of its tiles, by working out every tile's coordinates.

tile = 132 * wave + block              Here `row` takes 40 values and `col` 20, and each pair of them comes once.
row = tile // 8 % 40                   So the program runs a 20 x 40 grid, however its formulas put that.
col = tile % 8 + tile // 320 * 8
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ir
from ...ir.arith import DIVISIONS

MOST_TILES = 1 << 16


class Numbering:
    """Enumerates the block indices and the wave counter: each has an array of values, with one entry per tile."""

    def __init__(self, variables: Sequence[ir.Var], extents: Sequence[int]) -> None:
        """The first variable runs fastest."""
        self._values = dict(zip(variables[::-1], np.indices(extents[::-1]).reshape(len(extents), -1), strict=True))
        self.axes: list[tuple[ir.Var, Any]] = []  # the coordinates that were found, with their values

    @property
    def count(self) -> int:
        return len(next(iter(self._values.values())))

    def _of(self, expr: ir.Expr) -> Any:
        """The value of `expr` for each tile. None if it uses other variables, divides by 0 or may overflow int32."""
        if not ir.is_index_arithmetic(expr) or not ir.free_vars(expr) <= self._values.keys():
            return None
        for node in ir.subexpressions(expr):
            op, children = ir.op_of(node), ir.operands(node)
            if op in ("shl", "shr") and ir.value_of(children[1]) not in range(31):
                return None
            if op in DIVISIONS and not np.all(ir.evaluate(children[1], self._values)):
                return None
            if np.max(np.abs(found := np.asarray(ir.evaluate(node, self._values), np.int64))) >= 1 << 31:
                return None
        return np.broadcast_to(found, self.count)

    def keep(self, condition: ir.Expr) -> bool:
        """Drops the tiles where `condition` is false. Returns False instead if it is unknown, or would drop all."""
        if (holds := self._of(condition)) is None or not holds.any():
            return False
        self._values = {variable: values[holds != 0] for variable, values in self._values.items()}
        return True

    def _parts(self, expr: ir.Expr) -> list[Any]:
        """The values of the largest subexpressions that depend on the tile alone."""
        if self._values.keys().isdisjoint(ir.free_vars(expr)):
            return []
        values = self._of(expr)
        return [part for child in ir.operands(expr) for part in self._parts(child)] if values is None else [values]

    def find_axes(self, origins: Sequence[Sequence[ir.Expr]]) -> bool:
        """Picks grid axes from the indices in `origins`, earlier groups first. True if the tiles fill that grid."""
        number, count = np.zeros(self.count, np.int64), 1
        for group in origins:
            parts = [part for index in group for part in self._parts(index)]
            for values in sorted(parts, key=lambda each: -len(np.unique(each))):
                steps = values - values.min()
                steps //= np.gcd.reduce(steps) or 1
                extent = int(steps.max()) + 1
                if 1 < extent <= self.count and len(np.unique(longer := number * extent + steps)) == count * extent:
                    self.axes.append((ir.var(f"tile_{len(self.axes)}"), steps))
                    number, count = longer, count * extent
        self.axes.sort(key=lambda axis: np.argmax(axis[1] != axis[1][0]))  # the fastest-changing axis comes first
        return count == self.count and 0 < len(self.axes) <= 3

    @property
    def grid(self) -> list[int]:
        return [int(steps.max()) + 1 for _, steps in self.axes]

    @property
    def is_own_grid(self) -> bool:
        """Whether the axes that were found are just the program's own variables, so that nothing is gained."""
        return all(any((steps == own).all() for own in self._values.values()) for _, steps in self.axes)

    @property
    def is_in_order(self) -> bool:
        """Whether the program takes the tiles in the order of the new grid."""
        numbers = np.ravel_multi_index([steps for _, steps in self.axes[::-1]], self.grid[::-1])
        return bool((numbers == np.arange(self.count)).all())

    def rewritten(self, expr: ir.Expr) -> ir.Expr:
        """`expr` with its parts that are linear in the new coordinates rewritten. Other parts keep old variables."""
        if self._values.keys().isdisjoint(ir.free_vars(expr)):
            return expr
        if (values := self._of(expr)) is not None and (form := self._linear(values)) is not None:
            if ir.dtype_of(expr) != "bool":
                return ir.cast(form, ir.dtype_of(expr))
            if ir.value_of(form) is not None:
                return ir.const(bool(ir.value_of(form)), "bool")
        return ir.with_operands(expr, [self.rewritten(child) for child in ir.operands(expr)])

    def _linear(self, values: Any) -> ir.Expr | None:
        distance = sum(steps for _, steps in self.axes)  # from the grid's corner
        base = int(values[np.argmin(distance)])
        slopes = [int(values[np.argmax((distance == 1) & (steps == 1))]) - base for _, steps in self.axes]
        if (values != base + sum(slope * steps for slope, (_, steps) in zip(slopes, self.axes, strict=True))).any():
            return None
        if abs(base) + sum(abs(slope) * extent for slope, extent in zip(slopes, self.grid, strict=True)) >= 1 << 31:
            return None
        return ir.as_expr(sum(axis * slope for slope, (axis, _) in zip(slopes, self.axes, strict=True) if slope) + base)
