"""Atomic operations on global and shared memory."""

from __future__ import annotations

from typing import Any

from ... import ir
from ...errors import ShapeError
from .._values.arrays import Element, Slice, Tile, as_element, as_slice, unchanged
from .._values.build import Outcome, counting, when
from .._values.scalars import NotScalar, Scalar, Value, convert
from .._values.trace import here, in_kernel, mistake
from .._values.vectors import Vector, lanes_of
from .copies import apart_from, paired, positions

_ORDERS: dict[str | None, Any] = {
    None: "relaxed", "relaxed": "relaxed", "consume": "acquire", "acquire": "acquire", "release": "release",
    "acq_rel": "acq_rel", "seq_cst": "seq_cst",
}  # fmt: skip
_IMPOSSIBLE_ORDERS = {"load": ("release", "acq_rel"), "store": ("acquire", "acq_rel")}


def _atomic(op: Any, place: Element, value: Any, memory_order: str | None) -> Value:
    operation = f"T.atomic_{op.removeprefix('bit')}"
    trace, buffer = in_kernel(operation), place.array.use()
    if op.startswith("bit") and buffer.dtype.is_float:
        raise mistake(f"{operation} takes integers, but {buffer.name} is {buffer.dtype}")
    if buffer.scope not in ("global", "shared"):
        raise mistake(
            f"{operation} needs global or shared memory, but {buffer.name} is {buffer.scope}; see T.alloc_reducer"
        )
    if buffer.dtype.bits < 8:
        raise mistake(f"{operation} needs elements of at least a byte, but {buffer.name} is {buffer.dtype}")
    if memory_order not in _ORDERS:
        raise mistake(f"memory_order is one of {', '.join(filter(None, _ORDERS))}, not {memory_order!r}")
    order = "seq_cst" if _ORDERS[memory_order] in _IMPOSSIBLE_ORDERS.get(op, ()) else _ORDERS[memory_order]
    operand = None if op == "load" else convert(value, buffer.dtype).use()
    trace.add(ir.Atomic(op, buffer, place.exprs(), operand, order=order, location=here()))  # type: ignore[arg-type]
    return Outcome("found", buffer.dtype)


def _is_corner(value: Any, dst: Any) -> bool:
    """Whether `value` is `A[i, j]` written in the call, and so a tile's origin. Once named, it is just a number."""
    if not isinstance(value, Value) or value.element is None or not value.element.indices or value.is_kept:
        return False
    return not value.is_outdated() or bool(as_slice(dst, "the destination").squeezed().shape)


def _update(op: str, dst: Any, value: Any, memory_order: str | None, return_prev: bool) -> Any:
    operation = f"T.atomic_{op.removeprefix('bit')}"
    if isinstance(dst, Value) and not isinstance(value, NotScalar):
        found = _atomic(op, as_element(dst, f"the destination of {operation}"), value, memory_order)
        return found if return_prev else None
    if return_prev:
        raise mistake(f"return_prev is for a single element, but {operation} is given a tile")
    if isinstance(value, NotScalar) or _is_corner(value, dst):
        source, target = paired(value, dst, operation, pads=op == "add")
        if source.is_static and source.array.buffer.root is target.array.buffer.root:
            source = apart_from(target, source)
        with positions(f"atomic {op} {source.name} to {target.name}", source, target) as (position, inside):
            with when(inside(source)):
                _atomic(op, target.at(position), source.at(position).load(), memory_order)
    else:
        target = as_slice(dst, f"the destination of {operation}").squeezed()
        with positions(f"atomic {op} to {target.name}", target) as (position, _):
            _atomic(op, target.at(position), value, memory_order)
    return None


def atomic_add(
    dst: Tile,
    value: Tile | Scalar,
    memory_order: str | None = None,
    return_prev: bool = False,
    use_tma: bool = False,
    annotations: Any = None,
) -> Any:
    """Atomically add `value` to `dst`, an element or a tile in global or shared memory.

    Tile extents are found as for `T.copy`. With `return_prev=True`, for a single element only, the call returns the
    element's previous value. `memory_order` is a C++ order such as "acquire", by default "relaxed". `use_tma` is
    ignored.
    """
    return _update("add", dst, value, memory_order, return_prev)


def atomic_max(
    dst: Tile, value: Tile | Scalar, memory_order: str | None = None, return_prev: bool = False, annotations: Any = None
) -> Any:
    """Atomically set `dst = max(dst, value)`. The arguments are those of `T.atomic_add`."""
    return _update("max", dst, value, memory_order, return_prev)


def atomic_min(
    dst: Tile, value: Tile | Scalar, memory_order: str | None = None, return_prev: bool = False, annotations: Any = None
) -> Any:
    """Atomically set `dst = min(dst, value)`. The arguments are those of `T.atomic_add`."""
    return _update("min", dst, value, memory_order, return_prev)


def atomic_or(dst: Tile, value: Tile | Scalar, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """Atomically do `dst |= value` on integers. The arguments are those of `T.atomic_add`."""
    return _update("bitor", dst, value, memory_order, return_prev)


def atomic_and(dst: Tile, value: Tile | Scalar, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """Atomically do `dst &= value` on integers. The arguments are those of `T.atomic_add`."""
    return _update("bitand", dst, value, memory_order, return_prev)


def atomic_xor(dst: Tile, value: Tile | Scalar, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """Atomically do `dst ^= value` on integers. The arguments are those of `T.atomic_add`."""
    return _update("bitxor", dst, value, memory_order, return_prev)


def _add_run(count: int, dst: Any, value: Any, return_prev: bool) -> Any:
    operation = f"T.atomic_addx{count}"
    for side in (each for each in (dst, value) if isinstance(each, Slice)):
        if side.squeezed().shape and isinstance(side.extents[-1], int) and side.extents[-1] < count:
            raise mistake(f"{operation} takes {count} consecutive elements of a row, not {side}", ShapeError)
    target = as_element(dst, f"the destination of {operation}")
    what = f"the value of {operation}"
    source = None if isinstance(value, Vector) else as_element(unchanged(value, what), what)
    if not target.indices or (source is not None and not source.indices):
        raise mistake(f"{operation} takes the first of {count} consecutive elements on each side, not a variable")

    def after(first: Element, offset: Any) -> Element:
        return as_element(first.array[(*first.indices[:-1], first.indices[-1] + offset)], operation)

    if source is not None and not return_prev:  # as a loop, which may become one instruction
        with counting(count, "lane", "vectorized") as lane:
            _atomic("add", after(target, lane), after(source, lane).load(), None)
        return None
    terms = lanes_of(value, count) if source is None else (after(source, offset).load() for offset in range(count))
    found = [_atomic("add", after(target, offset), term, None) for offset, term in enumerate(terms)]
    return found if return_prev else None


def atomic_addx2(dst: Tile, value: Tile, return_prev: bool = False) -> Any:
    """As `T.atomic_addx4`, for two elements."""
    return _add_run(2, dst, value, return_prev)


def atomic_addx4(dst: Tile, value: Tile, return_prev: bool = False) -> Any:
    """Add the four consecutive elements that start at `value` to the four that start at `dst`, each atomically.

    `value` may also be a vector. With `return_prev=True`, the call returns a list of the previous values.
    """
    return _add_run(4, dst, value, return_prev)


def _one_number(thing: Tile, what: str) -> Element:
    if isinstance(thing, Vector):
        raise mistake(f"{what} must be one number, not {thing}; use a T.view with an integer as wide as the vector")
    return as_element(thing, what)


def atomic_load(src: Tile, memory_order: str = "seq_cst") -> Value:
    """Read an element atomically."""
    found = _atomic("load", _one_number(src, "the source of T.atomic_load"), None, memory_order)
    found.use()
    return found


def atomic_store(dst: Tile, src: Scalar, memory_order: str = "seq_cst") -> None:
    """Write an element atomically."""
    _atomic("store", _one_number(dst, "the destination of T.atomic_store"), src, memory_order)
