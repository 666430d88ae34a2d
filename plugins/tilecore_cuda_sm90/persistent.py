"""A persistent grid: each block takes many tiles in turn, so one tile's end overlaps the loads of the next."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tilecore import ir
from tilecore.plugin import Context, Decline, Thrift, call, name_coordinates, panel_coordinates


@dataclass(frozen=True, eq=False)
class TileWalk:
    """Deals the user's grid out to the blocks that the device holds at once.

    The blocks of a cluster take neighbouring tiles: bit i of a block's rank picks one of two along `paired_axes[i]`.
    """

    kernel: ir.Kernel
    paired_axes: tuple[int, ...]
    uneven_axis: int | None  # along which a tile's work grows or shrinks
    block: ir.Var
    resident: ir.Var

    @classmethod
    def of(cls, kernel: ir.Kernel, paired_axes: tuple[int, ...], uneven_axis: int | None) -> TileWalk:
        return cls(kernel, paired_axes, uneven_axis, ir.var("block"), ir.var("resident_blocks"))

    @property
    def cluster(self) -> int:
        return 1 << len(self.paired_axes)

    def pair(self, axis: int) -> tuple[ir.Expr, ir.Expr]:
        """Which of the two along an axis this block is, and the mask of both within the cluster."""
        distance, rank = 1 << self.paired_axes.index(axis), self.block % self.cluster
        which = rank // distance % 2
        return which, ir.make("shl", 1 | 1 << distance, rank - which * distance)

    def _units(self) -> list[ir.Expr]:
        """The grid of what one cluster takes at a time: a pair of tiles, or a long tile and a short one."""
        halved = (*self.paired_axes, self.uneven_axis)
        return [extent // 2 if axis in halved else extent for axis, extent in enumerate(self.kernel.grid)]

    def _workers(self) -> ir.Expr:
        """As few as need no more waves. The last wave is then full, and the tiles of each start together."""
        most, units = ir.make("max", self.resident // self.cluster, 1), ir.make("max", math.prod(self._units()), 1)
        waves = (units + most - 1) // most
        return (units + waves - 1) // waves

    def around(self, body: ir.Body) -> ir.Body:
        kernel, units, turn = self.kernel, self._units(), ir.var("turn")
        blocks, worker = ir.var("blocks"), self.block // self.cluster
        workers = blocks // self.cluster
        tiles_a_unit = 1 if self.uneven_axis is None else 2
        number = ir.var("unit")
        panel = kernel.panel
        if panel and int(panel[1] == "row") in self.paired_axes:
            panel = (max(panel[0] // 2, 1), panel[1])
        plane = units[0] * units[1]
        coordinates = [*panel_coordinates(number % plane, units, panel), number // plane]
        for paired in self.paired_axes:
            coordinates[paired] = coordinates[paired] * 2 + self.pair(paired)[0]
        if (axis := self.uneven_axis) is not None:
            coordinates[axis] = ir.make(
                "select", ir.make("eq", turn % 2, 0), kernel.grid[axis] - 1 - coordinates[axis], coordinates[axis]
            )
        bindings = (
            *name_coordinates([number], [turn // tiles_a_unit * workers + worker], [math.prod(units)]),
            *name_coordinates(kernel.block_vars, coordinates, kernel.grid),
        )
        turns = (math.prod(units) - worker + workers - 1) // workers * tiles_a_unit
        return (
            call("launched_blocks", result=blocks),
            ir.Assume(blocks >= self.cluster),
            ir.For(turn, turns, (*bindings, *body), "rolled"),
        )

    def launched(self, kernel: ir.Kernel) -> ir.Kernel:
        blocks = ir.make("min", self._workers(), math.prod(self._units())) * self.cluster
        return replace(
            kernel,
            grid=(blocks, ir.const(1), ir.const(1)),
            block_vars=(self.block, ir.var("block_y"), ir.var("block_z")),
            resident_blocks=self.resident,
            cluster=(self.cluster, 1, 1),
            panel=None,
        )


def why_not_persistent(kernel: ir.Kernel, context: Context) -> Decline | None:
    if not context.options.allows("persistent"):
        return Decline("it is turned off")
    if context.thrift >= Thrift.SHORT_LIVES:
        return Decline("shared memory is short")
    statements = list(ir.walk(kernel.body))
    if any(isinstance(stmt, ir.While) or (isinstance(stmt, ir.Atomic) and stmt.op == "load") for stmt in statements):
        return Decline("blocks may be waiting for each other")
    if (
        any(isinstance(stmt, ir.Call) and stmt.name == "extern" for stmt in statements)
        or not context.options.automatic_barriers
    ):
        return Decline("the program's own code or barriers may rely on one tile to a block")
    if any(ir.dtype_of(extent) != "int32" for extent in kernel.grid):
        return Decline("the grid is reckoned in 64 bits")
    count = math.prod(ir.cast(extent, "int64") for extent in kernel.grid)
    conditions = [count < 1 << 30, *(extent >= 0 for extent in kernel.grid)]
    if not all(map(context.can_require, conditions)):
        return Decline("the grid may be too large")
    for condition in conditions:
        context.require(condition)
    return None
