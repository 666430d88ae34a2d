"""Reductions of a tile along one axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, cast, get_args

from ... import ir
from ...errors import ShapeError
from .._values.arrays import Slice, Tile, as_slice, shape_text, unchanged
from .._values.build import allocate, counting, each, variable
from .._values.integers import static_int
from .._values.keywords import described, formerly
from .._values.scalars import BOOL, Value, apply, binary, condition, constant, convert
from .._values.trace import ChoiceError, here, in_kernel, mistake
from .copies import apart_from, copy

Hints = Mapping[str, Any] | None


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


def axis_of(box: Slice, dim: Any, operation: str) -> int:
    rank, dim = len(box.shape), static_int(dim, "dim")
    if not -rank <= dim < rank:
        raise mistake(f"{operation} is given dim={dim}, but {box} has {rank} dimension(s)", ShapeError)
    return int(dim % rank)


def _reduce(op: ir.ReduceOp, src: Any, out: Any, dim: Any, clear: bool, propagates_nan: bool = False) -> None:
    operation = f"T.reduce_{op}"
    trace = in_kernel(operation)
    source, target = as_slice(src, f"the input of {operation}"), as_slice(out, f"the output of {operation}")
    shape, axis = source.as_region(operation).shape, axis_of(source, dim, operation)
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
