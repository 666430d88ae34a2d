"""Deals tiles of different lengths to a persistent grid's workers, so that all end at about the same time.

The tiles along the uneven axis form a *line*, such as one head of causal attention. Most lines are taken in *pairs* of
a long tile and a short one, which all take equally long. A pair's tiles come from two lines, so that all the tiles of a
line run at about the same time, and find each other's keys in L2.

Where the last wave of pairs would leave workers idle, the last lines go out as *singles* instead: the longest tiles
first, to the workers in one order and then in the reverse. Here four workers take five lines, a to e, of tiles with the
lengths 4 to 1, and end at 13 where pairs alone would end at 15:

                pairs   singles
    worker 0    a4 b1   c3 d3 e1
    worker 1    a3 b2   e4 e3 d1
    worker 2    a2 b3   d4 c2 c1
    worker 3    a1 b4   c4 d2 e2
"""

from __future__ import annotations

from collections.abc import Sequence

from ... import ir
from ..build import select

_MOST_IDLE = 25  # pairs alone may leave one turn in this many idle


def _divisor(number: ir.Expr) -> ir.Expr:
    return select(number > 0, number, 1)


def _is_even(number: ir.Expr) -> ir.Expr:
    return ir.make("eq", number % 2, 0)


def _seat(lap: ir.Expr, worker: ir.Expr, workers: ir.Expr) -> ir.Expr:
    """A worker's position in a lap of singles. The last workers may have had fewer pairs, so they begin."""
    return select(_is_even(lap), workers - 1 - worker, worker)


class UnevenTiles:
    def __init__(self, scheduler: ir.TileScheduler, grid: Sequence[ir.Expr]) -> None:
        assert scheduler.uneven_axis is not None
        self._axis, self._shrinks = scheduler.uneven_axis, scheduler.starts_longest
        self._across, others = (extent for axis, extent in enumerate(grid) if axis != self._axis)
        lines, length, likely = self._across * others, grid[self._axis], max(scheduler.workers, 1)
        pairs = (lines * length + 1) // 2
        idle, full_waves = (0 - pairs) % likely, pairs // likely
        # Singles that replace only the last, partial wave would still end with a longest tile. So they replace two.
        paired = select(
            idle * _MOST_IDLE <= pairs + idle,
            lines,
            ir.make("max", full_waves - 1, 0) * (2 * likely) // _divisor(length),
        )
        facts = ir.Facts()
        paired = facts.simplify(paired - paired * length % 2)  # pairs take an even number of tiles
        self.has_singles = facts.simplify(paired < lines)
        self.names: ir.Body = ()  # these must precede what `turns` and `place` give
        self._length, self._paired_lines = self._named("line_tiles", _divisor(length)), self._named("paired", paired)
        self._single_lines = self._named("singles", facts.simplify(lines - self._paired_lines))

    def _named(self, name: str, value: ir.Expr) -> ir.Expr:
        """Written out at each of its uses, a value of a dynamic grid would take seconds to simplify."""
        if ir.value_of(value) is not None:
            return value
        variable = ir.var(name, ir.dtype_of(value))
        self.names += ir.Let(variable, value), ir.Assume(variable >= 0)
        return variable

    def _paired_turns(self, worker: ir.Expr, workers: ir.Expr) -> ir.Expr:
        if ir.value_of(self._paired_lines) == 0:
            return ir.const(0)
        return (self._paired_lines * self._length // 2 - worker + workers - 1) // workers * 2

    def turns(self, worker: ir.Expr, workers: ir.Expr) -> ir.Expr:
        """How many tiles a worker takes."""
        singles = self._single_lines * self._length
        laps = singles // workers
        last = ir.cast(_seat(laps, worker, workers) < singles % workers, "int32")
        return self._paired_turns(worker, workers) + select(self._single_lines > 0, laps + last, 0)

    def place(self, turn: ir.Expr, worker: ir.Expr, workers: ir.Expr) -> tuple[ir.Body, list[ir.Expr]]:
        """The coordinates of a worker's tile in one turn, and the statements that name what they use."""
        length, count, line, rank = self._length, ir.var("count"), ir.var("line"), ir.var("rank")  # rank 0 is longest
        paired_turns, width = self._paired_turns(worker, workers), _divisor(self._single_lines)
        lap = ir.make("max", turn - paired_turns, 0)
        is_single = select(self._single_lines > 0, select(self._paired_lines > 0, turn >= paired_turns, True), False)
        number = select(is_single, lap * workers + _seat(lap, worker, workers), turn // 2 * workers + worker)
        # With an odd number of lines, the last one's tiles pair with each other.
        paired_line = ir.make("min", count // length * 2 + turn % 2, self._paired_lines - 1)
        paired_rank = select(_is_even(turn), count % length, length - 1 - count % length)
        names = (
            ir.Let(count, number),
            ir.Assume(count >= 0),
            ir.Let(line, select(is_single, self._paired_lines + count % width, paired_line)),
            ir.Let(rank, select(is_single, count // width, paired_rank)),
            ir.Assume(line >= 0),
        )
        place = [line % self._across, line // self._across]
        place.insert(self._axis, rank if self._shrinks else length - 1 - rank)
        return names, place
