"""Operations that move elements: copy, fill, transpose and im2col. A *box* is a rectangular `Slice` of a buffer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ... import ir
from ...errors import ShapeError
from .._values import methods
from .._values.arrays import Array, Element, Packed, Slice, Tile, as_slice, check_inside, is_one, is_same, unchanged
from .._values.build import allocate, each, when
from .._values.integers import as_index, static_int
from .._values.scalars import Integer, Scalar, Value, as_value, convert, every, select
from .._values.trace import here, in_kernel, mistake
from .._values.vectors import Run, Vector
from ..layouts import Fragment

_MOST_STAGED = 64  # elements for each thread


def _box_at(corner: Element, other: Slice, operation: str) -> Slice:
    """The box whose origin is `corner`, and whose trailing dimensions have the extents of `other`."""
    array, extents = corner.array, list(other.extents)
    rank = len(array.shape)
    while len(extents) > rank and any(map(is_one, extents)):
        del extents[[is_one(extent) for extent in extents].index(True)]
    if len(extents) > rank:
        raise mistake(f"{operation} cannot lay {other} on {array}, which has fewer dimensions", ShapeError)
    lengths = (*[None] * (rank - len(extents)), *extents)
    origin = list(corner.indices)
    for axis, (length, written) in enumerate(zip(lengths, corner.written or origin, strict=True)):
        if written.constant is None and length is not None and not is_one(length):
            origin[axis] = written  # `A[b * 64 - 1]` starts a halo: never count it from the end, even if b is 0
        if array.buffer.scope != "global":
            check_inside(array, axis, origin[axis], length, array.shape[axis])
    return Slice(array, tuple(origin), lengths)


def paired(src: Any, dst: Any, operation: str, pads: bool = True) -> tuple[Slice, Slice]:
    """The source and the destination of a copy, as two boxes whose axes correspond one to one.

    With `pads`, a source that stops at its tensor's end goes on with zeros.
    """
    if isinstance(src, Packed) != isinstance(dst, Packed):  # in a buffer of vectors, a corner is the first lane
        src, dst = (side.element.load() if isinstance(side, Packed) and side.element else side for side in (src, dst))
    source, target = as_slice(src, f"the source of {operation}"), as_slice(dst, f"the destination of {operation}")
    if isinstance(src, Value) and src.element is not None and not isinstance(dst, Value):
        source = _box_at(unchanged(src, f"the source of {operation}").element, target, operation)
    elif isinstance(dst, Value) and dst.element is not None and not isinstance(src, Value):
        target = _box_at(dst.element, source, operation)
    mismatch = mistake(f"{operation} needs sides of one shape, but is given {source} and {target}", ShapeError)
    if not (isinstance(src, Array) and isinstance(dst, Array)):
        source, target = source.squeezed(), target.squeezed()
    if len(source.shape) != len(target.shape):
        raise mismatch
    for one, other in zip(source.shape, target.shape, strict=True):
        if isinstance(one, int) and isinstance(other, int) and one != other:
            raise mismatch
    source, target = _to_the_edge(source, target) if pads else source, _to_the_edge(target, source)
    return (source.squeezed(), target.squeezed()) if source.is_static and target.is_static else (source, target)


def _to_the_edge(box: Slice, other: Slice) -> Slice:
    """Give a run-time slice that runs to its tensor's end the static length of `other`. Bounds checks clip it."""
    lengths = list(box.lengths)
    for axis, wanted in zip(box.axes, other.shape, strict=True):
        if box.space == "global" and isinstance(wanted, int) and not isinstance(lengths[axis], int):
            if is_same(box.origin[axis] + lengths[axis], box.array.shape[axis]):
                lengths[axis] = wanted
    return replace(box, lengths=tuple(lengths))


def _static_bound(boxes: tuple[Slice, ...], position: int) -> int | None:
    """A compile-time loop extent for axis `position`: a box's static length, else an on-chip tile's size, or None."""
    lengths = [box.shape[position] for box in boxes]
    sizes = [box.array.shape[box.axes[position]] for box in boxes if box.space != "global"]
    return next((size for size in (*lengths, *sizes) if isinstance(size, int)), None)


@contextmanager
def positions(label: str, *boxes: Slice) -> Iterator[tuple[list[Value], Callable[[Slice], Value]]]:
    """Loop over the last box. Yields the position, and `inside(box)`, which tests that another box has it too."""
    target = boxes[-1]
    bounds = [_static_bound(boxes, position) for position in range(len(target.shape))]
    extents = [length if bound is None else bound for length, bound in zip(target.shape, bounds, strict=True)]
    with each(extents, label, per_thread=any(box.space == "local" for box in boxes)) as position:

        def inside(box: Slice) -> Value:
            spans = zip(position, box.shape, extents, strict=True)
            return every([index < length for index, length, extent in spans if not is_same(length, extent)])

        with when(inside(target)):
            yield position, inside


def may_overlap(one: Slice, other: Slice) -> bool:
    """Whether the boxes are in one buffer, or are small boxes of two tensors, which a call may make the same."""
    if one.array.buffer.root is other.array.buffer.root:
        return True
    trace = in_kernel()
    if trace.launch is None or trace.parallel is not None or {one.space, other.space} != {"global"}:
        return False
    return any(box.is_static and math.prod(box.shape) <= _MOST_STAGED * trace.launch.threads for box in (one, other))


def _stand_in(source: Slice, like: Slice) -> Slice | None:
    """A temporary buffer to stage `source` in, shaped as `like`. None if that shape has no compile-time bound."""
    bounds = [_static_bound((source, like), position) for position in range(len(like.shape))]
    if None in bounds:
        return None
    is_private = in_kernel().parallel is not None or source.space == "local"
    storage = allocate([bound or 1 for bound in bounds], source.kind, "local" if is_private else "fragment", "staged")
    return replace(storage.whole(), lengths=like.shape)


def apart_from(target: Slice, source: Slice) -> Slice:
    """Return `source`, whose shape is static, or a temporary copy of it if writing `target` could overwrite it."""
    if not may_overlap(source, target) or (staged := _stand_in(source, source)) is None:
        return source
    copy(source, staged)
    return staged


def _is_empty(box: Slice) -> bool:
    return any(isinstance(length, int) and length == 0 for length in box.shape)


def copy(
    src: Tile,
    dst: Tile,
    *,
    coalesced_width: int | None = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
    prefer_instruction: str | None = None,
    annotations: Mapping[str, Any] | None = None,
    loop_layout: Fragment | None = None,
) -> None:
    """Copy `src` to `dst`, between any two memory scopes, converting to the dtype of `dst`.

    Each side is a buffer, a slice, or an element. An element is the origin of a tile with the other side's shape: with
    a (64, 32) `tile`, `T.copy(A[i, j], tile)` reads `A[i:i + 64, j:j + 32]`. Out-of-bounds reads of a global tensor
    give 0, and out-of-bounds writes are dropped. Nothing outside a slice is touched. The sides may overlap, unless both
    are tensor slices of run-time length. `disable_tma` and `eviction_policy` are hints, which may also be given in
    `annotations`. The other keywords have no effect.
    """
    trace = in_kernel("T.copy")
    if eviction_policy not in (None, "evict_normal", "evict_first", "evict_last"):
        raise mistake(f"eviction_policy is 'evict_normal', 'evict_first' or 'evict_last', not {eviction_policy!r}")
    if isinstance(src, Value) and src.element is not None and isinstance(dst, Vector):
        src = Run.of(src.element, len(dst.values)).load()
    if isinstance(src, Packed) and isinstance(dst, Packed | Value) and dst.element is not None:
        return src.store_from(dst.element)
    if isinstance(src, Value) and (isinstance(dst, Value) or src.is_kept or src.is_outdated()):
        place = as_slice(dst, "the destination of T.copy").squeezed()
        if not place.shape:  # store the value as it was read, even if its element has been overwritten since
            return place.at([]).store(src) if isinstance(dst, Value) else fill(place, src)
    source, target = paired(src, dst, "T.copy")
    if _is_empty(target):
        return
    is_static = source.is_static and target.is_static
    if is_static and trace.parallel is None and "local" not in (source.space, target.space):
        given = {"coalesced_width": coalesced_width, "disable_tma": disable_tma, "eviction_policy": eviction_policy}
        given |= {"prefer_instruction": prefer_instruction}
        hints = {key: value for key, value in {**given, **(annotations or {})}.items() if value and key in given}
        trace.add(ir.Copy(source.as_region("T.copy"), target.as_region("T.copy"), hints, location=here()))
    elif may_overlap(source, target) and (staged := _stand_in(source, target)) is not None:
        copy(source, staged)
        copy(staged, target)
    else:
        with positions(f"copy {source.name} to {target.name}", source, target) as (position, inside):
            value = convert(source.at(position).load(), target.kind)
            target.at(position).store(select(inside(source), value, convert(0, target.kind)))


def fill(buffer: Tile, value: Scalar, annotations: Mapping[str, Any] | None = None) -> None:
    """Set every element of a buffer or slice to `value`, converted to its dtype."""
    in_kernel("T.fill")
    box = as_slice(buffer, "what is filled").squeezed()
    filler = convert(value, box.kind).named("filler")
    box.array.on_fill()
    if not _is_empty(box):
        with positions(f"fill {box.name}", box) as (position, _):
            box.at(position).store(filler)


def clear(buffer: Tile, annotations: Mapping[str, Any] | None = None) -> None:
    """Set every element of a buffer or slice to 0."""
    fill(buffer, 0)


def transpose(src: Tile, dst: Tile, annotations: Mapping[str, Any] | None = None) -> None:
    """Transpose a tile: `dst[j, i] = src[i, j]`. With more than two dimensions, the last two are swapped."""
    source, target = as_slice(src, "the source of T.transpose"), as_slice(dst, "the destination of T.transpose")
    shape = source.as_region("T.transpose").shape
    if len(shape) < 2 or target.as_region("T.transpose").shape != (*shape[:-2], shape[-1], shape[-2]):
        raise mistake(f"T.transpose cannot turn {source} into {target}", ShapeError)
    is_private = "local" in (source.space, target.space) or in_kernel().parallel is not None
    source = apart_from(target, source)
    with each(shape, f"transpose {source.name}", per_thread=is_private) as (*outer, row, column):
        target.at([*outer, column, row]).store(source.at([*outer, row, column]).load())


def im2col(
    img: Array,
    col: Tile,
    nhw_step: Integer,
    c_step: Integer,
    kernel: int,
    stride: int,
    dilation: int,
    pad: int,
    eviction_policy: str | None = None,
    annotations: Mapping[str, Any] | None = None,
) -> None:
    """Load tile (`nhw_step`, `c_step`) of the im2col matrix of an (N, H, W, C) image into the 2-D tile `col`.

    The matrix has a row for each output pixel (n, y, x), and a column for each (y, x, c) of the square filter window.
    """
    image, tile = as_slice(img, "the image"), as_slice(col, "the tile of T.im2col")
    if not isinstance(img, Array) or image.space != "global" or len(image.shape) != 4 or len(tile.shape) != 2:
        raise mistake(f"T.im2col takes a global (N, H, W, C) image and a 2-D tile, not {image} and {tile}", ShapeError)
    kernel, stride, dilation = (static_int(size, "a window's size or step", 1) for size in (kernel, stride, dilation))
    _, height, width, channels = image.shape
    out_height, out_width = ((side + 2 * pad - dilation * (kernel - 1) - 1) // stride + 1 for side in (height, width))
    if any(isinstance(side, int) and side < 1 for side in (out_height, out_width)):
        raise mistake(f"a window of {kernel}, dilated by {dilation}, does not fit {image} padded by {pad}", ShapeError)
    rows, columns = tile.as_region("T.im2col").shape
    first_row, first_column = as_index(nhw_step, "nhw_step") * rows, as_index(c_step, "c_step") * columns
    with each((rows, columns), f"im2col {image.name} to {tile.name}", per_thread=tile.space == "local") as (i, j):
        row, column = first_row + i, first_column + j
        y = row // out_width % out_height * stride + column // (channels * kernel) * dilation - pad
        x = row % out_width * stride + column // channels % kernel * dilation - pad
        pixel = img.at(row // (out_width * out_height), y, x, column % channels).load()
        is_in_window = as_value(column < kernel * kernel * channels)
        tile.at([i, j]).store(select(is_in_window, pixel, convert(0, image.kind)))


def _assign(target: Slice, value: Any) -> None:
    if isinstance(value, Array | Slice):
        copy(value, target)
    else:
        fill(target, value)


methods.assign = _assign
