"""Choosing a layout where nothing dictates one: wide, coalesced accesses, little padding and cheap reductions."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from .fragment import Digit, Layout, weighted

_LINE_BYTES = 128  # what one memory transaction, or one pass over the banks of shared memory, carries
SECTOR_BYTES, SECTOR_CYCLES = 32, 2  # a sector occupies the memory system this long, however little of it is used
_IDLE_COST = 10  # of threads that take no part in a reduction: its result must reach them through shared memory
_LEAST_GAIN = 1.3  # for which a run is shortened


@dataclass(frozen=True)
class Usage:
    """How a tile or a loop accesses memory, and along which axes it is reduced."""

    axis: int  # the axis along which memory is contiguous
    element_bits: int  # of the narrowest type that is moved
    vector: int  # the most elements that one access can move
    reduced_axes: tuple[int, ...] = ()
    stored_vector: int | None = None  # the most elements that one store to global memory can move
    passes: int = 1  # how often loops go over the tile for each time that it is reduced
    across: int = 1  # the most elements that one access can move along another axis, if the tile is also transposed

    @property
    def run(self) -> int:
        """How many consecutive elements a thread should take: the vector width, limited by the width of a store.

        A thread that widened 16 bytes of fp8 to float32 would store four vectors, each filling only part of a sector.
        """
        return min(self.vector, max(self.stored_vector or self.vector, 32 // self.element_bits))


@dataclass(frozen=True)
class Traffic:
    """One access of a loop to memory, as it is when each thread takes the longest run of iterations. In bytes."""

    is_global: bool
    writes: bool
    size: float  # moved in an iteration
    step: float  # from one iteration's address to the next one's
    width: float  # moved by one instruction
    repeats: int = 1  # how often the loop runs

    def cycles(self, run: int, warp: int, least: int) -> float:
        """Roughly a warp's cycles, if each thread takes `run` consecutive iterations. A tensor takes `least` or more.

        A store of 2 bytes that cannot be vectorised touches 16 sectors in a run of 8, and 2 in a run of 1.
        """
        width = min(self.width, self.size * run)
        unit, each = (SECTOR_BYTES, SECTOR_CYCLES) if self.is_global and self.writes else (_LINE_BYTES, 1)
        touched = warp * min(max(self.step * run, width), unit) / unit
        return self.repeats * self.size / width * max(touched * each, least if self.is_global else 1)


def best_run(traffic: Sequence[Traffic], longest: int, element_bits: int, warp: int) -> int:
    """The longest run of iterations for a thread, unless a shorter one clearly costs less. It takes whole bytes."""
    runs = [run for run in vector_widths(longest, longest) if run == longest or run * element_bits >= 8]
    # Loads that touch four lines still keep up with the memory, so they are no reason to give up a wide vector.
    least = 4 if any(each.is_global and each.width >= 8 for each in traffic) else 2
    costs = {run: sum(each.cycles(run, warp, least) for each in traffic) for run in runs}
    best = min(runs, key=costs.__getitem__)
    return best if costs[longest] > _LEAST_GAIN * costs[best] else longest


def vector_widths(extent: int, widest: int) -> list[int]:
    """The powers of two that divide an extent, widest first."""
    return [1 << power for power in reversed(range(widest.bit_length())) if extent % (1 << power) == 0]


@lru_cache(maxsize=1024)
def free_layout(shape: tuple[int, ...], threads: int, warp: int, usage: Usage) -> Layout:
    if not shape:
        return Layout.replicated(shape, 1)
    return min(_candidates(shape, threads, usage), key=lambda layout: _cost(layout, threads, warp, usage))


def other_layouts(shape: tuple[int, ...], threads: int, warp: int, usage: Usage) -> list[Layout]:
    """Alternatives to `free_layout` that keep more within each thread, for accesses that reach along an axis.

    Some keep whole axes in each thread, as `x[k, j]` needs in a serial loop over k. Others give a thread matching
    elements of both halves of an axis, for `x[j] + x[(j + n // 2) % n]`. Idle threads may hold replicas.
    """
    spanned = [axis for axis, extent in enumerate(shape) if extent > 1]
    kept = [(), *([axis] for axis in spanned), *([other for other in spanned if other != axis] for axis in spanned)]
    parts = [tuple(1 if axis in axes else extent for axis, extent in enumerate(shape)) for axes in [*kept, spanned]]
    parts += [(*shape[:axis], shape[axis] // 2, *shape[axis + 1 :]) for axis in spanned if shape[axis] % 2 == 0]
    found = []
    for part in dict.fromkeys(parts):
        digits = free_layout(part, threads, warp, usage).thread
        idle = threads // math.prod(digit.size for digit in digits)
        found += [Layout.from_threads(shape, digits), Layout.from_threads(shape, [*digits, Digit(idle)])]
    return [layout for layout in dict.fromkeys(found) if layout]


def _splits(extent: int, threads: int) -> list[int]:
    """Thread counts worth trying along an axis, largest first."""
    counts = {1 << power for power in range(threads.bit_length())}
    counts |= {count for count in range(1, threads + 1) if threads % count == 0 or extent % count == 0}
    return sorted((count for count in counts if count < 2 * extent), reverse=True)


def _candidates(shape: tuple[int, ...], threads: int, usage: Usage) -> Iterator[Layout]:
    others = [axis for axis in reversed(range(len(shape))) if axis != usage.axis]
    for vector in vector_widths(shape[usage.axis], usage.vector):
        for along in _splits(shape[usage.axis] // vector, threads):
            rest = _spread(tuple(shape[axis] for axis in others), threads // along)
            digits = [Digit(along, usage.axis, vector)]
            for count, axis in zip(rest, others, strict=True):
                digits.append(Digit(count, axis, vector_widths(-(-shape[axis] // count), usage.across)[0]))
            if layout := Layout.from_threads(shape, digits):
                yield layout


@lru_cache(maxsize=4096)
def _spread(extents: tuple[int, ...], threads: int) -> tuple[int, ...]:
    """The thread count for each extent that leaves the fewest slots."""
    if len(extents) <= 1:
        return tuple(min(extent, threads) for extent in extents)
    options = [(count, *_spread(extents[1:], threads // count)) for count in _splits(extents[0], threads)]
    return min(options, key=lambda counts: math.prod(-(-e // c) for e, c in zip(extents, counts, strict=True)))


def access_cost(layout: Layout, warp: int, usage: Usage) -> float:
    """Roughly the instructions that a thread needs to move its elements, scaled up where they are not coalesced."""
    if not layout.shape:
        return 6
    along = next((digit for digit in layout.thread if digit.axis == usage.axis), None)
    extent = layout.shape[usage.axis]
    vector = vector_widths(along.stride if along else extent, usage.vector)[0]
    run = along.size * along.stride if along else vector
    line = min(extent, _LINE_BYTES * 8 // usage.element_bits, vector * warp)
    cost = 6 * layout.slots / vector * max(1, line / run)
    if vector * usage.element_bits < 8:
        cost += 20 * layout.slots  # half a byte is stored by an atomic operation
    return cost


def _cost(layout: Layout, threads: int, warp: int, usage: Usage) -> float:
    cost = layout.slots + access_cost(layout, warp, usage)
    for axis in usage.reduced_axes:
        cost += layout.without_axis(axis).slots * exchange_cost(layout.thread, axis, warp) / usage.passes
    if usage.reduced_axes and warp < layout.threads < threads:
        cost += _IDLE_COST
    return cost * (1.05 if layout.has_padding else 1)


def shuffled_size(weight: int, digit: Digit, warp: int) -> int:
    """How many of a thread digit's values differ only in bits of the lane number, and so can meet by shuffles."""
    return math.gcd(digit.size, warp // weight) if warp % weight == 0 else 1


def exchange_cost(thread: Sequence[Digit], axis: int, warp: int) -> float:
    """The cost of reducing one value across the threads along an axis: by shuffles, then through shared memory."""
    spread = [(weight, digit) for weight, digit in weighted(thread) if digit.axis == axis]
    shuffled = math.prod(shuffled_size(weight, digit, warp) for weight, digit in spread)
    through_memory = math.prod(digit.size for _, digit in spread) // shuffled
    return 3 * math.log2(shuffled) + (10 + 2 * through_memory if through_memory > 1 else 0)


def spread_replicas(layout: Layout, axis: int, vector: int) -> Layout | None:
    """Spreads `axis`, which lies within each thread, over threads that held replicas. None if no layout results."""
    extent = layout.shape[axis]
    stride = next(width for width in vector_widths(extent, vector) if width == 1 or width * layout.replicas <= extent)
    digits = []
    for digit in layout.thread:
        enough = (n for n in range(1, digit.size) if digit.size % n == 0 and n * stride >= extent)
        used = next(enough, digit.size) if digit.axis is None else 1
        digits += [Digit(used, axis, stride), Digit(digit.size // used, digit.axis, digit.stride)]
        stride *= used
    return Layout.from_threads(layout.shape, digits)
