"""The `T.` operations for cp.async. On targets without it, the copies are synchronous."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tilecore import ir
from tilecore import operations as op
from tilecore.plugin import call, repeat

from .async_copy import BY_HAND, COMMIT, AsyncCopy
from .own_copies import copy_element

_FEATURE = "cp.async"


def _check_sides(name: str, src: ir.Buffer, dst: ir.Buffer) -> None:
    if (src.scope, dst.scope) != ("global", "shared") or src.dtype != dst.dtype:
        raise op.mistake(f"{name} copies from a tensor to a shared tile of its dtype, not from {src} to {dst}")


def async_copy(
    src: Any,
    dst: Any,
    *,
    coalesced_width: int | None = None,
    annotations: Mapping[str, Any] | None = None,
    loop_layout: Any = None,
) -> None:
    """Start a `T.copy` from a tensor to shared memory, as one group for `T.ptx_wait_group`.

    `loop_layout` says which thread copies each element. After a wait, a thread can read its own with no barrier.
    """
    copy = op.copy(src, dst, "T.async_copy", loop_layout)
    _check_sides("T.async_copy", copy.src.buffer, copy.dst.buffer)
    op.native("T.async_copy", _FEATURE, [replace(copy, strategy=AsyncCopy.name, token=BY_HAND)], [copy])


def ptx_cp_async(dst_access_ptr: Any, src_access_ptr: Any, num_elems: int, predicate: Any = None) -> None:
    """This thread starts to copy 4, 8 or 16 aligned bytes. It writes zeros if out of bounds or `predicate` is false."""
    name, count = "T.ptx_cp_async", op.static_int(num_elems, "num_elems", 1)
    dst = op.pointer(dst_access_ptr, "w", f"the destination of {name}")
    src = op.pointer(src_access_ptr, "r", f"the source of {name}")
    _check_sides(name, src.buffer, dst.buffer)
    if (bits := count * src.buffer.dtype.bits) not in (32, 64, 128):
        raise op.mistake(f"{name} copies 4, 8 or 16 bytes, not {count} elements of {src.buffer.dtype}")
    tests = [] if predicate is None else [op.condition(predicate)]
    for index, extent in zip(src.indices, src.buffer.shape, strict=True):
        wide = ir.cast(index, "int32" if ir.dtype_of(index) == "int32" else "int64")
        tests += [wide >= 0, wide < extent]
    exists = ir.all_of(tests)
    ends = replace(dst, span=count), replace(src, span=count)
    start = ir.Block("", (call("copy_async", *ends, exists, constants=[bits // 8]),), BY_HAND)
    op.native(name, _FEATURE, [start], repeat("v", count, partial(copy_element, *ends, exists), "vectorized"))


def ptx_commit_group() -> None:
    """Close a group of this thread's copies. It may be empty."""
    op.native("T.ptx_commit_group", _FEATURE, [COMMIT], [])


def ptx_wait_group(num: int) -> None:
    """Wait until at most the newest `num` groups are unfinished. The whole team then sees the older groups' data."""
    op.native("T.ptx_wait_group", _FEATURE, [ir.Wait(BY_HAND, op.static_int(num, "num", 0))], [])


OPERATIONS = async_copy, ptx_cp_async, ptx_commit_group, ptx_wait_group
