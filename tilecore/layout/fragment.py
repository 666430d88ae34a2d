"""How a tile, or the iterations of a parallel loop, are spread over threads.

A layout means a table: (thread, slot) -> element, or nothing. A *slot* is an index into the thread's own array of
registers. The thread and slot indices are mixed-radix numbers, and each of their digits is also a digit of one
coordinate of the element. A warp's 16x8 accumulator, in which lane l holds rows l/4 and l/4 + 8 at columns 2(l%4) and
2(l%4) + 1, is

    thread: (4 on axis 1, stride 2), (8 on axis 0, stride 1)
    slot:   (2 on axis 1, stride 1), (2 on axis 0, stride 8)

A thread digit on no axis makes *replicas*: threads that hold the same elements. Positions past the shape are padding
and hold nothing, so any size has a layout. Threads past the last digit hold nothing either.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from .. import ir
from ..errors import InternalError


@dataclass(frozen=True)
class Digit:
    """`size` values, each `stride` further along `axis`. With no axis, all its values hold the same elements."""

    size: int
    axis: int | None = None
    stride: int = 0


def weighted(digits: Sequence[Digit]) -> Iterator[tuple[int, Digit]]:
    """Each digit with its place value in the thread or slot index."""
    weight = 1
    for digit in digits:
        yield weight, digit
        weight *= digit.size


def _merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    """The shortest way to write these digits, so that equal layouts compare equal."""
    result: list[Digit] = []
    for digit in digits:
        last = result[-1] if result else None
        if last and last.axis == digit.axis and last.stride * last.size == digit.stride:
            result[-1] = Digit(last.size * digit.size, last.axis, last.stride)
        elif digit.size > 1:
            result.append(digit)
    return tuple(result)


@dataclass(frozen=True, init=False)
class Layout:
    """Digits are listed from the least significant. Those of an axis must make one whole mixed-radix number."""

    shape: tuple[int, ...]
    thread: tuple[Digit, ...]
    slot: tuple[Digit, ...]

    def __init__(self, shape: Sequence[int], thread: Iterable[Digit], slot: Iterable[Digit]) -> None:
        object.__setattr__(self, "shape", tuple(shape))
        object.__setattr__(self, "thread", _merged(thread))
        object.__setattr__(self, "slot", _merged(slot))
        for axis, extent in enumerate(self.shape):
            covered = 1
            for digit in sorted(self.digits_on(axis), key=lambda digit: digit.stride):
                covered = covered * digit.size if digit.stride == covered else 0
            if covered < extent:
                raise InternalError(f"the digits of axis {axis} overlap or leave a gap in {self}")
        if any(digit.axis is None for digit in self.slot):
            raise InternalError(f"a slot digit has no axis in {self}")

    @classmethod
    def from_threads(cls, shape: Sequence[int], thread: Sequence[Digit]) -> Layout | None:
        """Completes thread digits to a layout, with the rest in row-major slots. None if they overlap or misalign."""
        slot = []
        for axis in reversed(range(len(shape))):
            covered = 1
            for digit in sorted((d for d in thread if d.axis == axis and d.size > 1), key=lambda d: d.stride):
                if digit.stride < covered or digit.stride % covered:
                    return None
                slot.append(Digit(digit.stride // covered, axis, covered))
                covered = digit.stride * digit.size
            slot.append(Digit(-(-shape[axis] // covered), axis, covered))
        return cls(shape, thread, slot)

    @classmethod
    def replicated(cls, shape: Sequence[int], threads: int) -> Layout:
        """Every thread holds everything."""
        layout = cls.from_threads(shape, [Digit(threads)])
        assert layout is not None
        return layout

    @property
    def threads(self) -> int:
        """How many threads, from the first, take part."""
        return math.prod(digit.size for digit in self.thread)

    @property
    def slots(self) -> int:
        return math.prod(digit.size for digit in self.slot)

    @property
    def replicas(self) -> int:
        return math.prod(digit.size for digit in self.thread if digit.axis is None)

    def digits_on(self, axis: int) -> list[Digit]:
        return [digit for digit in self.thread + self.slot if digit.axis == axis]

    def spreads(self, axis: int) -> bool:
        """Whether elements along this axis are spread over different threads."""
        return any(digit.axis == axis for digit in self.thread)

    def padded_extent(self, axis: int) -> int:
        return math.prod(digit.size for digit in self.digits_on(axis))

    def is_padded(self, axis: int) -> bool:
        return self.padded_extent(axis) > self.shape[axis]

    @property
    def has_padding(self) -> bool:
        return any(map(self.is_padded, range(len(self.shape))))

    def transposed(self) -> Layout:
        """A matrix's layout with its two axes exchanged."""

        def swapped(digit: Digit) -> Digit:
            return digit if digit.axis is None else Digit(digit.size, 1 - digit.axis, digit.stride)

        return Layout(self.shape[::-1], map(swapped, self.thread), map(swapped, self.slot))

    def without_axis(self, axis: int) -> Layout:
        """The layout of the result of a reduction along `axis`: every thread that contributes to a result holds it."""

        def moved(digit: Digit) -> Digit:
            if digit.axis is None or digit.axis == axis:
                return Digit(digit.size)
            return Digit(digit.size, digit.axis - (digit.axis > axis), digit.stride)

        slot = [moved(digit) for digit in self.slot if digit.axis != axis]
        return Layout(self.shape[:axis] + self.shape[axis + 1 :], map(moved, self.thread), slot)

    # The methods below take ints, NumPy arrays or IR expressions alike.

    def thread_digits(self, thread: Any) -> list[Any]:
        """The value of each thread digit, for a thread that takes part."""
        last = len(self.thread) - 1
        return [
            thread // weight if place == last else thread // weight % digit.size
            for place, (weight, digit) in enumerate(weighted(self.thread))
        ]

    def coordinates(self, thread: Any, slot_digits: Sequence[Any]) -> list[Any]:
        """The element in a thread's slot, given the value of each slot digit."""
        position: list[Any] = [0] * len(self.shape)
        for digit, value in zip(self.thread + self.slot, [*self.thread_digits(thread), *slot_digits], strict=True):
            if digit.axis is not None:
                position[digit.axis] = position[digit.axis] + value * digit.stride
        return position

    def slot_of(self, element: Sequence[Any]) -> Any:
        """The slot in which an element's holders keep it."""
        return _place_of(self.slot, element)

    def first_holder(self, element: Sequence[Any]) -> Any:
        """The lowest thread that holds an element."""
        return _place_of(self.thread, element)

    def exists(self, position: Sequence[Any]) -> list[ir.Expr]:
        """The conditions under which a position from `coordinates` is an element, and not padding."""
        return [ir.as_expr(position[axis] < extent) for axis, extent in enumerate(self.shape) if self.is_padded(axis)]

    def is_first_replica(self, thread: ir.Expr) -> list[ir.Expr]:
        """The conditions under which a thread is the lowest of those that hold its elements."""
        values = zip(self.thread, self.thread_digits(thread), strict=True)
        return [ir.make("eq", value, 0) for digit, value in values if digit.axis is None]

    def __str__(self) -> str:
        def text(digits: Sequence[Digit]) -> str:
            words = [f"{d.size} replicas" if d.axis is None else f"{d.size}x{d.stride}@{d.axis}" for d in digits]
            return ", ".join(words) or "none"

        return f"layout of {self.shape} (thread digits: {text(self.thread)}; slot digits: {text(self.slot)})"


def _place_of(digits: Sequence[Digit], element: Sequence[Any]) -> Any:
    return sum(element[d.axis] // d.stride % d.size * weight for weight, d in weighted(digits) if d.axis is not None)


@lru_cache(maxsize=128)
def element_table(layout: Layout) -> np.ndarray:
    """The layout's meaning: [thread, slot] is the row-major number of the element held there, or -1."""
    thread, slot = np.arange(layout.threads)[:, None], np.arange(layout.slots)[None, :]
    position = layout.coordinates(thread, [slot // weight % digit.size for weight, digit in weighted(layout.slot)])
    return np.broadcast_to(element_numbers(position, layout.shape), (layout.threads, layout.slots))


def element_numbers(position: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    """Row-major numbers, and -1 outside the shape."""
    number: Any = 0
    inside: Any = True
    for index, extent in zip(position, shape, strict=True):
        number = number * extent + index
        inside = inside & (index >= 0) & (index < extent)
    return np.where(inside, number, -1)
