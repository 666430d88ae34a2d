"""Running sums and maxima of a tile along one axis.

Each line along the axis is cut into *runs* of consecutive elements. A thread finds the total of its run. Then it scans
the run, and combines each element with the totals of the runs before. Each run so starts from the very value at which
the last one ended, and a running sum of positive floats never falls.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ... import ir
from ...errors import ShapeError
from .._values.arrays import Slice, Tile, as_slice
from .._values.build import allocate, counting, each, variable, when
from .._values.scalars import Value, as_value, binary
from .._values.trace import here, in_kernel, launch, mistake
from .copies import apart_from, copy
from .reductions import Hints, axis_of, combine, identity

_MOST_HELD = 20  # elements of a run that a thread holds in registers


@dataclass(frozen=True)
class _Runs:
    """A *position* has a line's indices, and a run's number on the scanned axis."""

    op: str
    kind: ir.DType
    axis: int
    reverse: bool
    length: int  # of a line
    size: int  # of a run
    width: int = 1  # of a vector; it divides the length and the size

    @property
    def count(self) -> int:
        return -(-self.length // self.size)

    def along(self, position: Sequence[Any], index: Any) -> list[Any]:
        return [*position[: self.axis], index, *position[self.axis + 1 :]]

    def _in_order(self, step: Value, count: int) -> Any:
        return count - 1 - step if self.reverse else step

    def _exists(self, index: Value) -> Value:
        return as_value(self.length % self.size == 0) | (index < self.length)

    def carry(self, position: list[Value], totals: Slice) -> Value:
        """What the runs before this one come to."""
        before = variable("before", self.kind, identity(self.op, self.kind))
        with counting(self.count - 1, "run") as step:
            theirs = totals.at(self.along(position, self._in_order(step, self.count))).load()
            with when(step < self._in_order(position[self.axis], self.count)):
                before.store(combine(self.op, before.load(), theirs))
        return before.load()

    def scan(self, position: list[Value], read: Slice, write: Slice | None = None, carry: Value | None = None) -> Value:
        """Returns the run's total. No load moves before a store to its tile, so each piece is loaded whole first."""
        most = _MOST_HELD if read.space == "shared" else self.width
        size = max(n for n in range(self.width, most + 1, self.width) if self.size % n == 0)
        total, width = variable("total", self.kind, identity(self.op, self.kind)), self.width
        with counting(self.size // size, "piece") as piece:
            start = position[self.axis] * self.size + self._in_order(piece, self.size // size) * size
            terms, sums = allocate((size,), read.kind, "local", "terms"), allocate((size,), self.kind, "local", "sums")
            with counting(size // width, "step", "unroll") as step, counting(width, "v", "vectorized") as lane:
                place = self.along(position, binary("min", start + step * width, self.length - width) + lane)
                terms.at(step * width + lane).store(read.at(place).load())
            with counting(size, "step", "unroll") as step:
                slot = self._in_order(step, size)
                with when(self._exists(start + slot // width * width)):
                    total.store(combine(self.op, total.load(), terms.at(slot).load()))
                sums.at(slot).store(total.load() if carry is None else combine(self.op, carry, total.load()))
            if write is not None:
                with counting(size // width, "step", "unroll") as step, when(self._exists(start + step * width)):
                    with counting(width, "v", "vectorized") as lane:
                        place = self.along(position, start + step * width + lane)
                        write.at(place).store(sums.at(step * width + lane).load())
        return total.load()


def _scan(op: str, src: Any, dst: Any, dim: Any, reverse: bool) -> None:
    operation = f"T.cum{op}"
    trace, source = in_kernel(operation), as_slice(src, f"the input of {operation}")
    target = source if dst is None else as_slice(dst, f"the output of {operation}")
    shape, axis = source.as_region(operation).shape, axis_of(source, dim, operation)
    if target.as_region(operation).shape != shape:
        raise mistake(f"{operation} needs sides of one shape, but is given {source} and {target}", ShapeError)
    length, kind, label = shape[axis], target.kind, f"cum{op} {source.name}"
    if trace.parallel is not None or "local" in (source.space, target.space):
        read = source if source is target else apart_from(target, source)
        runs = _Runs(op, kind, axis, bool(reverse), length, length)
        with each(runs.along(shape, 1), label, per_thread=True) as position:
            runs.scan(position, read, target)
        return
    width = math.gcd(length, 4, 16 // kind.bytes) if axis == len(shape) - 1 else 1
    # A thread takes two steps for each element of its run, and one for each run.
    vectors = max(math.isqrt(length // 2) // width, -(-math.prod(shape) // (launch().threads * width)))
    # Runs of an odd number of vectors avoid shared-memory bank conflicts between the threads.
    runs = _Runs(op, kind, axis, bool(reverse), length, min(length, (vectors | 1) * width), width)
    work = target if target.space == "shared" else allocate(shape, kind, "shared", f"{target.name}_scan").whole()
    if work is not source:
        copy(source, work)
        if work is target:  # the user's own tile, and the user may have turned automatic barriers off
            trace.add(ir.Barrier(for_team=True, location=here()))
    positions, totals = runs.along(shape, runs.count), None
    if runs.count > 1:
        totals = allocate(positions, kind, "shared", f"{target.name}_totals").whole()
        with each(positions, label) as position:
            totals.at(position).store(runs.scan(position, work))
    with each(positions, label) as position:
        runs.scan(position, work, work, None if totals is None else runs.carry(position, totals))
    if work is not target:
        copy(work, target)


def cumsum(src: Tile, dst: Tile | None = None, dim: int = 0, reverse: bool = False, annotations: Hints = None) -> None:
    """The inclusive running sum along `dim`, in place unless `dst` is given."""
    _scan("sum", src, dst, dim, reverse)


def cummax(src: Tile, dst: Tile | None = None, dim: int = 0, reverse: bool = False, annotations: Hints = None) -> None:
    """The inclusive running maximum along `dim`, in place unless `dst` is given. NaN is skipped."""
    _scan("max", src, dst, dim, reverse)
