"""Loops. In the IR each one counts from 0, and the user's index is `start + counter * step`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from ... import ir
from ...errors import ShapeError
from .._values.arrays import simplified
from .._values.build import LoopKind, counting, when
from .._values.integers import as_index, bounds, static_int
from .._values.scalars import (
    Integer,
    SoleIndex,
    Value,
    as_value,
    binary,
    convert,
    describe,
    plain,
    promoted,
    select,
    wrap,
)
from .._values.trace import current, here, in_kernel, mistake, without_effect
from ..layouts import Fragment
from .launch import (
    Names,
    get_block_binding,
    get_block_extent,
    get_thread_binding,
    get_thread_extent,
    index_names,
    packed,
)
from .reducers import with_updates_combined
from .scalar import ceildiv, index_to_coordinates

Hints = Mapping[str, Any] | None


class Loop:
    """A loop such as `T.serial(n)`. A `for` statement in a traced function records it as a loop on the device."""

    def passes(self, names: Names) -> Iterator[Any]:
        """Opens the loop, yields its indices once, and closes it."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        raise mistake(
            "a device loop must stand directly in a `for` statement of a @T.prim_func or @T.macro, "
            "not in a plain function, a comprehension, zip or enumerate"
        )


def trip_count(start: Value, stop: Value, step: Value) -> Any:
    """`len(range(start, stop, step))`, computed without overflow. For an empty range it may be negative."""
    if None not in (known := [bound.constant for bound in (start, stop, step)]):
        return len(range(*known))
    kind, _ = promoted(start, stop, step)
    start, stop, step = (convert(bound, kind) for bound in (start, stop, step))
    least, most = bounds(step)
    if least > 0:
        return _steps(start, stop, step)
    if most < 0:
        return _steps(stop, start, step)
    is_up = step > 0
    trips = _steps(select(is_up, start, stop), select(is_up, stop, start), select(step == 0, 1, step))
    return select(step == 0, 0, trips)


def _steps(low: Value, high: Value, step: Value) -> Any:
    """`ceil((high - low) / abs(step))`, computed without overflow. It is at most 0 if `high <= low`."""
    kind, (least_low, most_low), (least_high, most_high) = low.kind, bounds(low), bounds(high)
    if bounds(step)[0] > kind.smallest:
        size = step if bounds(step)[0] > 0 else -step if bounds(step)[1] < 0 else abs(step)
        span = high if low.constant == 0 else simplified(high - low)
        if isinstance(span, int) or (kind.smallest <= least_high - most_low and most_high - least_low <= kind.largest):
            return ceildiv(span, size)
        if least_low >= 0:
            return ceildiv(binary("max", high, 0) - low, size)
    # The distance may not fit the type, but it fits the unsigned one, and so does the size of the most negative step.
    unsigned = ir.dtype(f"u{kind}")
    low, high = low.named("low"), high.named("high")
    distance = convert(high, unsigned) - convert(low, unsigned)
    size = convert(select(step < 0, -step, step), unsigned)
    trips = distance if size.constant == 1 else (distance - 1) // size + 1
    return select(low < high, convert(binary("min", trips, kind.largest), kind), 0)


class _Counted(Loop):
    def __init__(self, start: Any, stop: Any, step: Any, kind: LoopKind, stages: int = 0) -> None:
        if stop is None:
            start, stop = 0, start
        given = (start, stop, 1 if step is None else step)
        self.start, self.stop, self.step = (as_index(bound, "a loop's bound") for bound in given)
        if self.step.constant == 0:
            raise mistake("a loop's step cannot be 0")
        self.kind, self.stages = kind, stages

    def passes(self, names: Names) -> Iterator[Any]:
        (name,) = index_names(names, "i", "this loop")
        known = [bound.constant for bound in (self.start, self.stop, self.step)]
        if current().launch is None and None not in known:
            yield from range(*known)  # a loop around launches
            return
        in_kernel("a run-time loop")
        start, stop, step = self.start.held(), self.stop.held(), self.step.held()
        trips = as_value(trip_count(start, stop, step))
        is_unbounded = bounds(start) == (start.kind.smallest, start.kind.largest) and trips.constant is None
        with counting(trips, name, self.kind, self.stages) as counter:
            index = start + convert(counter, promoted(start, stop, step, counter)[0]) * step
            if is_unbounded and self.kind != "vectorized" and not self.stages:
                # Range analysis cannot see that this sum fits, and would guard each use of it in 64 bits.
                named = ir.var(name, index.kind)
                current().add(ir.Let(named, index.use(), location=here()))
                index = wrap(named)
            yield packed([index])


def serial(
    start: Integer, stop: Integer | None = None, step: Integer | None = None, *, annotations: Hints = None
) -> Loop:
    """A loop that each thread runs in order. The arguments are those of `range`, and may be run-time values."""
    return _Counted(start, stop, step, "serial")


def unroll(
    start: Integer,
    stop: Integer | None = None,
    step: Integer | None = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: Hints = None,
) -> Loop:
    """A serial loop with a hint to unroll it. An `unroll_factor` of 1 asks that it stay a loop."""
    return _Counted(start, stop, step, "rolled" if unroll_factor == 1 else "unroll")


def vectorized(start: Integer, stop: Integer | None = None, *, annotations: Hints = None) -> Loop:
    """A serial loop with a hint to use vector loads and stores."""
    return _Counted(start, stop, 1, "vectorized")


def Pipelined(
    start: Integer,
    stop: Integer | None = None,
    num_stages: int = 0,
    order: Sequence[int] | None = None,
    stage: Sequence[int] | None = None,
    sync: Any = None,
    group: Any = None,
    annotations: Hints = None,
) -> Loop:
    """A software-pipelined serial loop: copies into shared memory are issued ahead, for later iterations.

    `num_stages` is the number of buffers for each copied tile; 0 means no pipelining. It never changes the results. The
    compiler may use fewer stages if they do not fit, or up to two more from sm_80 on. It also makes its own
    schedule, so TileLang's `order`, `stage`, `sync` and `group` have no effect, except that `max(stage) + 1` is the
    number of stages if `num_stages` is 0.
    """
    stages = static_int(num_stages, "num_stages", 0)
    lists = {"order": order, "stage": stage, "group": group}
    lengths = {name: len(entries) for name, entries in lists.items() if entries}
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise mistake(f"the lists of T.Pipelined need one entry for each statement or group, but {found}")
    if given := [*lengths, *["sync"] * bool(sync)]:
        without_effect(f"{', '.join(given)} of T.Pipelined; the compiler orders the loop's statements itself")
    last = max((static_int(each, "a stage", -1) for each in stage or ()), default=-1)
    return _Counted(start, stop, 1, "serial", stages or last + 1)


class _Grid(Loop):
    def __init__(self, extents: Sequence[Any]) -> None:
        if not extents:
            raise mistake("T.grid needs at least one extent")
        self.extents = [as_index(extent, "an extent of T.grid") for extent in extents]

    def passes(self, names: Names) -> Iterator[Any]:
        labels = index_names(names, [f"i{axis}" for axis in range(len(self.extents))], "T.grid")
        extents = [extent.held() for extent in self.extents]
        with ExitStack() as loops:
            yield packed([loops.enter_context(counting(*each)) for each in zip(extents, labels, strict=True)])


def grid(*extents: Integer) -> Loop:
    """Nested serial loops, one for each extent: `for i, j in T.grid(M, N)`. The last is the innermost."""
    return _Grid(extents)


class _Parallel(Loop):
    def __init__(
        self, extents: Sequence[Any], layout: Fragment | None = None, start: Integer = 0, hints: Hints = None
    ) -> None:
        if not extents:
            raise mistake("T.Parallel needs at least one extent")
        if layout is not None and not isinstance(layout, Fragment):
            raise mistake(f"loop_layout must be a T.Fragment, not {describe(layout)}")
        self.extents = [as_index(extent, "an extent of T.Parallel") for extent in extents]
        self.layout, self.start = layout, start
        self.hints = {key: value for key, value in (hints or {}).items() if isinstance(value, bool | int | str)}

    def passes(self, names: Names) -> Iterator[Any]:
        trace = in_kernel("T.Parallel")
        rank = len(self.extents)
        labels = index_names(names, "ijk"[:rank] if rank <= 3 else [f"i{axis}" for axis in range(rank)], "T.Parallel")
        extents = [
            extent.held().use() if extent.constant is None else max(extent.constant, 0) for extent in self.extents
        ]
        counters = [trace.counter(name, extent) for name, extent in zip(labels, extents, strict=True)]
        is_inner = trace.parallel is not None
        frame = trace.open("parallel")
        yield packed([wrap(counter) + self.start for counter in counters])
        body = trace.close(frame)
        if is_inner:
            for counter, extent in reversed(list(zip(counters, extents, strict=True))):
                body = (ir.For(counter, ir.as_expr(extent), body, location=frame.location),)
                trace.mergeable.add(body[0])
            trace.add(body[0])
            return
        while len(body) == 1 and isinstance(inner := body[0], ir.For) and inner in trace.mergeable:
            if ir.free_vars(inner.extent) & set(counters) or (self.layout and len(self.layout.shape) == len(counters)):
                break
            counters.append(inner.var)
            extents.append(inner.extent if ir.value_of(inner.extent) is None else ir.value_of(inner.extent))
            body = inner.body
        if any(isinstance(extent, int) and extent == 0 for extent in extents):
            return
        shape = [plain(wrap(extent)) for extent in extents]
        thread_map = None if self.layout is None else self.layout.for_shape(shape, "the loop")
        with_updates_combined(
            ir.Parallel(tuple(counters), tuple(extents), body, thread_map, hints=self.hints, location=frame.location)
        )


def Parallel(
    *extents: Integer,
    coalesced_width: int | None = None,
    loop_layout: Fragment | None = None,
    prefer_async: bool | None = None,
    annotations: Hints = None,
) -> Loop:
    """`for i, j in T.Parallel(M, N)`: independent iterations, which the compiler divides among the block's threads.

    `loop_layout`, a `T.Fragment`, fixes which thread runs each iteration. One that cannot be followed, or has replicas,
    is refused if the body shuffles, leaves a variable for later code or iterations, or uses an earlier value that
    differs among the threads; else it is a hint. `annotations` holds hints.
    `coalesced_width` and `prefer_async` are ignored.
    """
    return _Parallel(extents, loop_layout, hints=annotations)


def parallel(start: Integer, stop: Integer | None = None, *, annotations: Hints = None) -> Loop:
    """A one-dimensional `T.Parallel` from `start` to `stop`."""
    if stop is None:
        return _Parallel([start])
    first, end = (as_index(bound, "a loop's bound").held() for bound in (start, stop))
    return _Parallel([trip_count(first, end, as_value(1))], start=first)


def in_strips(
    position: Value, rows: Integer, columns: Integer, strip: int, may_overrun: bool = False
) -> tuple[Value, Value]:
    """The (row, column) at `position`, when strips of `strip` columns are visited in turn, each row by row.

        0 1 | 4 5 | 8      rows=2, columns=5, strip=2
        2 3 | 6 7 | 9      The last strip is narrower, since 2 does not divide 5.

    With `may_overrun`, a position past the end gives an arbitrary result, and never a division by zero.
    """
    area = binary("max", rows * strip, 1) if may_overrun else rows * strip
    first, within = position // area * strip, position % area
    if strip == 1 or as_value(columns % strip).constant == 0:
        return within // strip, first + within % strip
    width = binary("min", columns - first, strip)
    width = binary("max", width, 1) if may_overrun else width
    return within // width, first + within % width


class _Persistent(Loop):
    def __init__(self, domain: Sequence[Any], workers: Any, worker: Any, strip: Any, stages: int) -> None:
        if not isinstance(domain, tuple | list) or not domain:
            raise mistake(f"the domain of T.Persistent must be a list of extents, not {describe(domain)}")
        self.domain = [as_index(extent, "an extent of T.Persistent") for extent in domain]
        self.workers, self.worker = as_index(workers, "wave_size"), as_index(worker, "index")
        self.strip, self.stages = static_int(strip, "group_size", 1), stages

    def passes(self, names: Names) -> Iterator[Any]:
        labels = index_names(names, "i" * len(self.domain), "T.Persistent")
        domain = [extent.held() for extent in self.domain]
        if sum(bounds(extent)[0] < 0 for extent in domain) > 1:  # two negative extents have a positive product
            domain = [extent if bounds(extent)[0] >= 0 else binary("max", extent, 0) for extent in domain]
        *leading, columns = domain
        rows = math.prod(leading, start=as_value(1))
        workers, worker = self.workers.held(), self.worker.held()
        with counting(ceildiv(rows * columns - worker, workers), "wave", stages=self.stages) as wave:
            position = worker + wave * workers
            if not leading or rows.constant == 0 or columns.constant == 0:
                yield packed([position] * len(self.domain))
                return
            row, column = in_strips(position, rows, columns, self.strip)
            trace, share, point = current(), (worker, workers, *domain), []
            is_inside = all(bounds(each)[0] >= 0 for each in share)
            for label, index, extent in zip(labels, [*index_to_coordinates(row, leading), column], domain, strict=True):
                value = as_value(index).use()
                is_bounded = is_inside and ir.dtype_of(value) == extent.kind
                point.append(trace.counter(label, extent.use()) if is_bounded else ir.var(label, ir.dtype_of(value)))
                trace.add(ir.Let(point[-1], value, location=here()))
            yield list(map(wrap, point))
        loop = trace.frame.statements[-1]
        assert isinstance(loop, ir.For)
        trace.frame.statements[-1] = replace(loop, share=tuple(each.use() for each in share), point=tuple(point))


def Persistent(
    domain: Sequence[Integer],
    wave_size: Integer,
    index: Integer,
    group_size: int = 8,
    num_stages: int = 0,
    *,
    annotations: Hints = None,
) -> Loop:
    """A persistent kernel's loop over tiles: `for m, n in T.Persistent([tiles_m, tiles_n], num_blocks, block)`.

    The points of `domain` are numbered, and worker `index` of `wave_size` visits numbers `index`, `index + wave_size`
    and so on. The numbering cuts the last axis into strips `group_size` wide, and goes row by row through each strip.
    """
    return _Persistent(domain, wave_size, index, group_size, static_int(num_stages, "num_stages", 0))


class _HardwareIndex(Loop, SoleIndex):
    """What `T.thread_binding` returns. It works both as the index and as a `for` loop of one iteration."""

    inside: Value

    def passes(self, names: Names) -> Iterator[Any]:
        with when(self.inside):
            yield self


def thread_binding(
    start: Integer, stop: Integer | None = None, thread: str | None = None, *, annotations: Hints = None
) -> Any:
    """A hardware index such as `thread="threadIdx.x"`. Use it as a value, or as a `for` loop of one iteration."""
    if isinstance(stop, str):
        stop, thread = None, stop
    family, _, letter = str(thread).partition(".")
    if family not in ("threadIdx", "blockIdx") or letter not in ("x", "y", "z"):
        raise mistake(f"thread must be 'threadIdx.x', 'blockIdx.y' or the like, not {thread!r}")
    axis, start, stop = "xyz".index(letter), 0 if stop is None else start, start if stop is None else stop
    if family == "threadIdx":
        index, available = get_thread_binding(axis), get_thread_extent(axis)
    else:
        index, available = get_block_binding(axis), get_block_extent(axis)
    spare = simplified(as_value(available) - (as_index(stop, "stop") - start))
    if isinstance(spare, int) and spare < 0:
        raise mistake(f"{thread} has only {available} values in this kernel, not {as_value(stop) - start}", ShapeError)
    result = _HardwareIndex.of(index + start)
    result.inside = as_value(True) if isinstance(spare, int) and spare == 0 else result < stop
    return result
