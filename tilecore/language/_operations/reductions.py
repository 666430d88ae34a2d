"""Reductions and scans of a tile along one axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, cast, get_args

from ... import ir
from ...errors import ShapeError
from .._values.arrays import Slice, Tile, as_slice, shape_text, unchanged
from .._values.build import allocate, counting, each, variable, when
from .._values.integers import static_int
from .._values.keywords import described, formerly
from .._values.scalars import BOOL, Value, apply, as_value, binary, condition, constant, convert
from .._values.trace import ChoiceError, here, in_kernel, launch, mistake
from .copies import apart_from, copy

Hints = Mapping[str, Any] | None

_MOST_HELD = 33  # elements of a scan's run that a thread holds in registers


def identity(op: str, kind: ir.DType) -> Value:
    if op in ("max", "min"):
        limits = (-math.inf, math.inf) if kind.is_float else (kind.smallest, kind.largest)
        return constant(limits[op == "min"], kind)
    return constant(-1 if op == "bitand" else 0, kind)


def combine(op: str, total: Value, item: Any, propagates_nan: bool = False) -> Value:
    """One step of a reduction, in the total's dtype."""
    if op.startswith("abs"):
        op, item = op.removeprefix("abs"), abs(convert(item, total.kind) if total.kind.is_signed else item)
    item = convert(item, total.kind)
    if propagates_nan and total.kind.is_float:
        return apply(f"{op}_nan", total, item)
    return convert(binary("add" if op == "sum" else op, total, item), total.kind)


def _axis(box: Slice, dim: Any, operation: str) -> int:
    rank, dim = len(box.shape), static_int(dim, "dim")
    if not -rank <= dim < rank:
        raise mistake(f"{operation} is given dim={dim}, but {box} has {rank} dimension(s)", ShapeError)
    return int(dim % rank)


def _reduce(op: ir.ReduceOp, src: Any, out: Any, dim: Any, clear: bool, propagates_nan: bool = False) -> None:
    operation = f"T.reduce_{op}"
    trace = in_kernel(operation)
    source, target = as_slice(src, f"the input of {operation}"), as_slice(out, f"the output of {operation}")
    shape, axis = source.as_region(operation).shape, _axis(source, dim, operation)
    removed, kept = (*shape[:axis], *shape[axis + 1 :]), (*shape[:axis], 1, *shape[axis + 1 :])
    if target.as_region(operation).shape not in (removed, kept):
        wanted = f"{shape_text(removed)} or {shape_text(kept)}" if removed else shape_text(kept)
        raise mistake(
            f"{operation} of {source} along dim {axis} gives {wanted}, but the output is {target}", ShapeError
        )
    if op.startswith("bit") and (source.kind.is_float or target.kind.is_float):
        raise mistake(f"{operation} takes integers, but {source.name} is {source.kind} and {target.name} {target.kind}")
    if source.space == "local" and target.space != "local" and trace.parallel is None:
        raise mistake(
            f"{source.name} is private to each thread, so {operation} cannot put it into {target.name}, which the "
            "block shares; use fragments for both, or locals for both"
        )
    dimension = source.axes[axis]
    source, target = source.squeezed(keep=dimension), target.squeezed()
    axis = source.axes.index(dimension)
    if trace.parallel is not None or source.space == "local":
        source = apart_from(target, source)
        with each(target.shape, operation, per_thread=True) as position:
            total = variable("total", target.kind, identity(op, target.kind) if clear else target.at(position).load())
            with counting(source.shape[axis], "k") as k:
                item = source.at([*position[:axis], k, *position[axis:]]).load()
                total.store(combine(op, total.load(), item, propagates_nan))
            target.at(position).store(total.load())
        return
    source, result = _on_chip(source, True), _on_chip(target, not clear)
    regions = source.as_region(operation), result.as_region(operation)
    trace.add(ir.Reduce(op, *regions, axis, bool(clear), propagates_nan and target.kind.is_float, location=here()))
    if result is not target:
        copy(result, target)


def _on_chip(box: Slice, is_read: bool) -> Slice:
    """Return `box` if it is shared or a fragment, else a temporary fragment, loaded from `box` if `is_read`."""
    if box.space in ("shared", "fragment"):
        return box
    if box.space == "local" and is_read:
        raise mistake(f"clear=False needs an output that the block shares, but {box.name} is private to each thread")
    staged = allocate(box.shape or (1,), box.kind, "fragment", f"{box.name}_staged").whole()
    if is_read:
        copy(box, staged)
    return staged if box.shape else staged.squeezed()


def reduce_sum(
    buffer: Tile, out: Tile, dim: int = -1, clear: bool = True, batch: int = 1, annotations: Hints = None
) -> None:
    """Sum `buffer` along `dim` into `out`, accumulating in the dtype of `out`.

    `out` has the shape of `buffer` with `dim` removed or of size 1. With `clear=False`, the sum is added to `out`.
    """
    _reduce("sum", buffer, out, dim, clear)


def reduce_abssum(buffer: Tile, out: Tile, dim: int = -1, batch: int = 1, annotations: Hints = None) -> None:
    """Sum the absolute values of `buffer` along `dim` into `out`. The shapes are as for `T.reduce_sum`."""
    _reduce("abssum", buffer, out, dim, True)


def reduce_max(
    buffer: Tile,
    out: Tile,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: Hints = None,
) -> None:
    """Put the maximum of `buffer` along `dim` in `out`, whose shape has `dim` removed or of size 1.

    With `clear=False`, the old contents of `out` take part too. NaN is skipped, unless `nan_propagate` is set.
    """
    _reduce("max", buffer, out, dim, clear, nan_propagate)


def reduce_min(
    buffer: Tile,
    out: Tile,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: Hints = None,
) -> None:
    """Put the minimum of `buffer` along `dim` in `out`. The arguments are those of `T.reduce_max`."""
    _reduce("min", buffer, out, dim, clear, nan_propagate)


def reduce_absmax(
    buffer: Tile,
    out: Tile,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: Hints = None,
) -> None:
    """Put the largest absolute value along `dim` in `out`. The arguments are those of `T.reduce_max`."""
    _reduce("absmax", buffer, out, dim, clear, nan_propagate)


def _bitwise(op: ir.ReduceOp, what: str) -> Callable[..., None]:
    def function(
        buffer: Tile, out: Tile, dim: int = -1, clear: bool = True, batch: int = 1, annotations: Hints = None
    ) -> None:
        _reduce(op, buffer, out, dim, clear)

    doc = f"Put the bitwise {what} of integers along `dim` in `out`. The arguments are those of `T.reduce_sum`."
    return described(function, f"reduce_{op}", doc)


reduce_bitand = _bitwise("bitand", "AND")
reduce_bitor = _bitwise("bitor", "OR")
reduce_bitxor = _bitwise("bitxor", "XOR")


def reduce(
    buffer: Tile, out: Tile, reduce_type: str, dim: int, clear: bool, batch: int = 1, annotations: Hints = None
) -> None:
    """Call the reduction that `reduce_type` names: "sum" for `T.reduce_sum`, "absmax" for `T.reduce_absmax`, etc."""
    if reduce_type not in get_args(ir.ReduceOp):
        raise mistake(f"reduce_type is one of {', '.join(get_args(ir.ReduceOp))}, not {reduce_type!r}", ChoiceError)
    _reduce(cast(ir.ReduceOp, reduce_type), buffer, out, dim, clear)


def _scan(op: str, src: Any, dst: Any, dim: Any, reverse: bool) -> None:
    """Record a scan in three steps, with each line along `dim` cut into *runs* of consecutive elements.

    One thread scans each run. Then the runs' totals are scanned, and each element is combined with the earlier runs'.
    """
    operation = f"T.cum{op}"
    trace, source = in_kernel(operation), as_slice(src, f"the input of {operation}")
    target = source if dst is None else as_slice(dst, f"the output of {operation}")
    shape, axis = source.as_region(operation).shape, _axis(source, dim, operation)
    if target.as_region(operation).shape != shape:
        raise mistake(f"{operation} needs sides of one shape, but is given {source} and {target}", ShapeError)
    length, lines, kind = shape[axis], (*shape[:axis], *shape[axis + 1 :]), target.kind
    label = f"cum{op} {source.name}"

    def at(box: Slice, line: list[Value], step: Any) -> Any:
        return box.at([*line[:axis], length - 1 - step if reverse else step, *line[axis:]])

    def scan_run(start: Any, count: int, line: list[Value], read: Slice, write: Slice) -> Value:
        total = variable("total", kind, identity(op, kind))
        # A load is not moved before a store to the same tile, so a short run is loaded whole first.
        held = allocate((count,), kind, "local", "run") if read.space == "shared" and count <= _MOST_HELD else None
        if held is not None:
            with counting(count, "step", "unroll") as step:
                place = binary("min", start + step, length - 1) if length % count else start + step
                held.at(step).store(at(read, line, place).load())
        with (
            counting(count, "step", "serial" if held is None else "unroll") as step,
            when(as_value(length % count == 0) | (start + step < length)),
        ):
            term = at(read, line, start + step) if held is None else held.at(step)
            total.store(combine(op, total.load(), term.load()))
            at(write, line, start + step).store(total.load())
        return total.load()

    if trace.parallel is not None or "local" in (source.space, target.space):
        read = source if source is target else apart_from(target, source)
        with each(lines, label, per_thread=True) as line:
            scan_run(0, length, line, read, target)
        return
    # An odd run length avoids shared-memory bank conflicts between the threads.
    run = min(length, max(math.isqrt(length), -(-length * math.prod(lines) // launch().threads)) | 1)
    runs = -(-length // run)
    work = target if target.space == "shared" else allocate(shape, kind, "shared", f"{target.name}_scan").whole()
    if work is not source:
        copy(source, work)
        if work is target:  # the user's own tile, and the user may have turned automatic barriers off
            trace.add(ir.Barrier(for_team=True, location=here()))
    totals = allocate((*lines, runs), kind, "shared", f"{target.name}_totals") if runs > 1 else None
    with each((*lines, runs), label) as (*line, number):
        last = scan_run(number * run, run, line, work, work)
        if totals is not None:
            totals.at(*line, number).store(last)
    if totals is None:
        if work is not target:
            copy(work, target)
        return
    with each(lines, label) as line:
        before = variable("before", kind, identity(op, kind))
        with counting(runs, "run") as number:
            own = totals.at(*line, number).load()
            totals.at(*line, number).store(before.load())
            before.store(combine(op, before.load(), own))
    with each(shape, label) as position:
        step = length - 1 - position[axis] if reverse else position[axis]
        carried = totals.at(*position[:axis], *position[axis + 1 :], step // run).load()
        target.at(position).store(combine(op, carried, work.at(position).load()))


def cumsum(src: Tile, dst: Tile | None = None, dim: int = 0, reverse: bool = False, annotations: Hints = None) -> None:
    """The inclusive running sum along `dim`, in place unless `dst` is given."""
    _scan("sum", src, dst, dim, reverse)


def cummax(src: Tile, dst: Tile | None = None, dim: int = 0, reverse: bool = False, annotations: Hints = None) -> None:
    """The inclusive running maximum along `dim`, in place unless `dst` is given. NaN is skipped."""
    _scan("max", src, dst, dim, reverse)


def _quantify(operation: str, x: Any, is_all: bool) -> Value:
    in_kernel(operation)
    box = as_slice(unchanged(x, what := f"the operand of {operation}"), what)
    answer = variable("all" if is_all else "any", BOOL, is_all)
    with each(box.shape, operation, per_thread=True) as position:
        item = condition(box.at(position).load())
        answer.store(answer.load() & item if is_all else answer.load() | item)
    return answer.load()


@formerly(x="buffer")
def any_of(buffer: Tile) -> Value:
    """Whether any element of a buffer or slice is nonzero. Each thread reads them all."""
    return _quantify("T.any_of", buffer, False)


@formerly(x="buffer")
def all_of(buffer: Tile) -> Value:
    """Whether every element of a buffer or slice is nonzero. Each thread reads them all."""
    return _quantify("T.all_of", buffer, True)
