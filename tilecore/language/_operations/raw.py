"""Loads and stores of raw bits, and hints for the caches."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from .. import dtypes
from .._values.arrays import Array, Element, Tile, as_element
from .._values.build import when
from .._values.keywords import described
from .._values.scalars import INT32, INT64, UINT32, Scalar, Value, as_value, condition, convert, every, select
from .._values.trace import in_kernel, mistake, without_effect
from .._values.vectors import Run, Vector, bits_as, repacked
from .memory import view


def _run(name: str, operand: Any, scope: str, bits: int, pred: Scalar | None) -> tuple[Run, Value | None]:
    """The elements that an access covers, and the condition under which it is made."""
    first = as_element(operand, f"the address of T.{name}")
    array, indices = first.array, first.indices
    if array.buffer.scope != scope:
        raise mistake(f"T.{name} is for {scope} memory, but {array.name} is {array.buffer.scope}")
    count, is_plain = bits // array.dtype.bits, array.buffer.strides is None
    if not count or (count > 1 and not is_plain and as_value(array.strides[-1]).constant != 1):
        raise mistake(f"T.{name} needs consecutive elements of at most {bits} bits, unlike those of {array.name}")
    tests = [] if pred is None else [condition(pred)]
    # The address is aligned, so the access can cross into the next row only if a row is not a multiple of its width.
    if is_plain and len(indices) > 1 and as_value(array.shape[-1] % count).constant != 0:
        kind = INT64 if scope == "global" else INT32
        offset = sum(convert(index, kind) * stride for index, stride in zip(indices, array.strides, strict=True))
        flat, inside = view(array, math.prod(convert(extent, kind) for extent in array.shape)), []
        for index, extent in zip(indices[1:], array.shape[1:], strict=True) if scope == "global" else ():
            inside += [index >= 0, index < extent]  # the flat view's guard covers only the first dimension
        safe_values = in_kernel(f"T.{name}").annotations.safe_values
        if inside and array.use() in safe_values:  # a failed test would give 0, so read outside the view instead
            safe_values[flat.use()] = safe_values[array.use()]
            offset, inside = select(every(inside), offset, -count), []
        first, tests = flat.at(offset), [*tests, *inside]
    return Run.of(first, count), every(tests) if tests else None


def _read(name: str, scope: str, bits: int, src: Tile, pred: Scalar | None = None) -> Any:
    run, test = _run(name, src, scope, bits, pred)
    words = bits_as(run.read(test), UINT32)
    return Vector(words) if bits > 32 else words[0]


def _write(name: str, scope: str, bits: int, dst: Tile, value: Any, pred: Scalar | None = None) -> None:
    run, test = _run(name, dst, scope, bits, pred)
    words = repacked(value, dtypes.uint32.with_lanes(bits // 32))
    values = bits_as(words.values if bits > 32 else [words], run.array.buffer.dtype)
    with when(condition(True if test is None else test)):
        run.write(values)


def _global(bits: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def load(src: Tile, pred: Scalar | None = None) -> Any:
        return _read(f"ldg{bits}", "global", bits, src, pred)

    def store(dst: Tile, value: Any, pred: Scalar | None = None) -> None:
        _write(f"stg{bits}", "global", bits, dst, value, pred)

    return (
        described(load, f"ldg{bits}", f"The {bits} bits of a tensor from an element on, as uint32; 0 unless `pred`."),
        described(store, f"stg{bits}", f"Store {bits} bits in a tensor from an element on, if `pred` holds."),
    )


def _shared(bits: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def load(src: Tile) -> Any:
        return _read(f"lds{bits}", "shared", bits, src)

    def store(dst: Tile, value: Any) -> None:
        _write(f"sts{bits}", "shared", bits, dst, value)

    return (
        described(load, f"lds{bits}", f"The {bits} bits of a shared tile from an element on, as uint32."),
        described(store, f"sts{bits}", f"Store {bits} bits in a shared tile from an element on."),
    )


(ldg32, stg32), (ldg64, stg64), (ldg128, stg128), (ldg256, stg256) = map(_global, (32, 64, 128, 256))
(lds32, sts32), (lds64, sts64), (lds128, sts128) = map(_shared, (32, 64, 128))


def __ldg(load_or_buf: Any, index: Any = None) -> Any:
    """Load an element of a global tensor: `T.__ldg(A[i])` or `T.__ldg(A, i)`. It is the same as `A[i]`.

    Every tensor that the kernel does not write is read through the read-only cache anyway.
    """
    found = load_or_buf[index] if isinstance(load_or_buf, Array) and index is not None else load_or_buf
    if not isinstance(found, Value | Vector) or not isinstance(found.element, Element):
        raise mistake("T.__ldg takes an element of a tensor, or a tensor and an index")
    return found


def prefetch_l1(addr: Tile) -> None:
    """A hint that is accepted, with no effect."""
    prefetch_l2(addr)


def prefetch_l2(addr: Tile, eviction_policy: str | None = None) -> None:
    """A hint that is accepted, with no effect."""
    in_kernel("a prefetch")
    without_effect("a prefetch; nothing is loaded before it is read")
