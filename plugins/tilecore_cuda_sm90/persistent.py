"""A persistent grid: each block takes many tiles in turn, so one tile's end overlaps the loads of the next."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from tilecore import ir
from tilecore.plugin import Context, Decline, Thrift, call, name_coordinates, panel_coordinates

_PROCESSORS = 132  # of an H100 SXM or an H200


@dataclass(frozen=True, eq=False)
class TileWalk:
    """Deals the user's grid out to the blocks that the device holds at once.

    A worker is a cluster, and a unit what it takes at a time. The two blocks of a cluster take neighbouring tiles.
    Where the last has no neighbour, a stand-in takes the same tile, for the sake of its share of the loads.
    """

    kernel: ir.Kernel
    paired_axis: int | None
    uneven_axis: int | None  # along which a tile's work grows or shrinks
    most_blocks: int | None
    block: ir.Var = field(default_factory=lambda: ir.var("block"))
    resident: ir.Var = field(default_factory=lambda: ir.var("resident_blocks"))
    is_real: ir.Var = field(default_factory=lambda: ir.var("is_real", "bool"))  # and no stand-in

    @property
    def has_stand_ins(self) -> bool:
        return self.paired_axis is not None and ir.value_of(self.kernel.grid[self.paired_axis]) % 2 == 1

    @property
    def cluster(self) -> int:
        return 1 if self.paired_axis is None else 2

    @property
    def rank(self) -> ir.Expr:
        """This block's place in its cluster."""
        return self.block % self.cluster

    @property
    def worker(self) -> ir.Expr:
        return self.block // self.cluster

    def _grid_of_units(self) -> list[ir.Expr]:
        """A unit is a tile, a pair of neighbours, or a long one and a short one."""
        halved = self.paired_axis, self.uneven_axis
        return [(extent + 1) // 2 if axis in halved else extent for axis, extent in enumerate(self.kernel.grid)]

    @property
    def units(self) -> ir.Expr:
        return ir.as_expr(math.prod(self._grid_of_units()))

    @property
    def likely_workers(self) -> int:
        """If each block has a processor to itself. Only speed depends on this guess."""
        return max((self.most_blocks or _PROCESSORS) // self.cluster, 1)

    @property
    def likely_waves(self) -> int | None:
        units = ir.value_of(self.units)
        tiles_a_unit = 1 if self.uneven_axis is None else 2
        return -(-int(units) // self.likely_workers) * tiles_a_unit if units else None

    def most_workers(self) -> ir.Expr:
        blocks = ir.make("min", self.resident, self.most_blocks) if self.most_blocks else self.resident
        return ir.make("max", blocks // self.cluster, 1)

    def fewest_workers(self) -> ir.Expr:
        """As few as need no more waves. The last wave is then full, and the tiles of each start together."""
        most, units = self.most_workers(), ir.make("max", self.units, 1)
        waves = (units + most - 1) // most
        return ir.make("min", (units + waves - 1) // waves, self.units)

    def count_workers(self) -> tuple[ir.Body, ir.Expr]:
        """Code that finds how many were launched, and their number."""
        blocks = ir.var("blocks")
        return (call("launched_blocks", result=blocks), ir.Assume(blocks >= self.cluster)), blocks // self.cluster

    def bind(self, unit: ir.Expr, turn: ir.Expr) -> ir.Body:
        """Give the user's block indices their values in a unit."""
        kernel, units, number = self.kernel, self._grid_of_units(), ir.var("unit")
        panel = kernel.panel
        if panel and int(panel[1] == "row") == self.paired_axis:
            panel = (max(panel[0] // 2, 1), panel[1])
        plane = units[0] * units[1]
        coordinates = [*panel_coordinates(number % plane, units, panel), number // plane]
        reality: list[ir.Stmt] = []
        if (axis := self.paired_axis) is not None:
            coordinates[axis] = coordinates[axis] * 2 + self.rank
            if self.has_stand_ins:
                reality = [ir.Let(self.is_real, coordinates[axis] < kernel.grid[axis])]
                coordinates[axis] = ir.make("min", coordinates[axis], kernel.grid[axis] - 1)
        if (axis := self.uneven_axis) is not None:
            coordinates[axis] = ir.make(
                "select", ir.make("eq", turn % 2, 0), kernel.grid[axis] - 1 - coordinates[axis], coordinates[axis]
            )
        return (
            *name_coordinates([number], [unit], [self.units]),
            *reality,
            *name_coordinates(kernel.block_vars, coordinates, kernel.grid),
        )

    def around(self, body: ir.Body) -> ir.Body:
        turn, (counting, workers) = ir.var("turn"), self.count_workers()
        tiles_a_unit = 1 if self.uneven_axis is None else 2
        turns = (self.units - self.worker + workers - 1) // workers * tiles_a_unit
        bindings = self.bind(turn // tiles_a_unit * workers + self.worker, turn)
        return *counting, ir.For(turn, turns, (*bindings, *body), "rolled")

    def launched(self, kernel: ir.Kernel, workers: ir.Expr) -> ir.Kernel:
        return replace(
            kernel,
            grid=(workers * self.cluster, ir.const(1), ir.const(1)),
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
