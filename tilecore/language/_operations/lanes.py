"""Lane, warp and warpgroup indices, and a warp's barrier and shuffles."""

from __future__ import annotations

from ... import ir
from .._values.build import instruction
from .._values.integers import as_index, static_int
from .._values.scalars import INT32, Integer, Scalar, Value, as_value, convert, exact, select, wrap
from .._values.trace import emit, here, launch, mistake
from .warps import UINT32, WARP, members, shuffle

ALL_LANES = 0xFFFFFFFF
_WARPS_PER_GROUP = 4


def _thread(what: str) -> Value:
    return wrap(launch(what).thread_var)


def _size(given: Integer | None, default: int, what: str) -> int:
    return default if given is None else static_int(given, what, 1)


def get_lane_idx(warp_size: Integer | None = None) -> Value:
    """This thread's lane: its linear index modulo 32."""
    return _thread("T.get_lane_idx") % _size(warp_size, WARP, "warp_size")


def get_warp_idx(warp_size: Integer | None = None) -> Value:
    """This thread's warp: its linear index divided by 32."""
    return _thread("T.get_warp_idx") // _size(warp_size, WARP, "warp_size")


get_warp_idx_sync = get_warp_idx


def get_warp_group_idx(warp_size: Integer | None = None, warps_per_group: Integer | None = None) -> Value:
    """This thread's warpgroup: its linear index divided by 128."""
    threads = _size(warp_size, WARP, "warp_size") * _size(warps_per_group, _WARPS_PER_GROUP, "warps_per_group")
    return _thread("T.get_warp_group_idx") // threads


def shuffle_elect(thread_extent: int) -> Value:
    """True in the first of every `thread_extent` threads. With 0, true in the block's first thread alone."""
    thread, extent = _thread("T.shuffle_elect"), static_int(thread_extent, "thread_extent", 0)
    return (thread % extent if extent else thread) == 0


def taking_part(mask: Integer | None) -> Value:
    """`mask` without the lanes that a partial last warp lacks. None means every lane of the warp."""
    if mask is None:
        return members()
    as_index(mask, "a mask of lanes")
    return convert(mask, UINT32) & members()


def sync_warp(mask: Integer | None = None) -> None:
    """Wait for the lanes of this warp that `mask` names, by default all, and order their memory accesses."""
    launch("T.sync_warp")
    emit(ir.Call("sync_warp", (taking_part(mask).use(),), location=here()))


def _width(width: Integer) -> int:
    if (lanes := static_int(width, "width")) not in (1, 2, 4, 8, 16, 32):
        raise mistake(f"width must be a power of two up to 32, not {width}")
    return lanes


def shfl_sync(value: Scalar, srcLane: Integer, width: Integer = WARP, mask: Integer = ALL_LANES) -> Value:
    """Return the `value` of lane `srcLane % width` in this thread's group of `width` lanes, as `__shfl_sync` does.

    `mask` has a bit for each lane that takes part in the call.
    """
    launch("T.shfl_sync")
    return shuffle(taking_part(mask), value, as_index(srcLane, "a lane"), _width(width))


def shfl_xor(value: Scalar, delta: Integer, width: Integer = WARP, mask: Integer = ALL_LANES) -> Value:
    """Return `value` from lane `lane ^ delta`, or this thread's own if that is in a later group of `width` lanes."""
    lane, lanes = _thread("T.shfl_xor") % WARP, _width(width)
    distance, value = _distance(delta), as_value(value)
    if lanes == WARP or (distance.constant is not None and distance.constant < lanes):
        return instruction("shuffle_xor", (taking_part(mask).use(), exact(value), distance.use()), (), value.kind)
    other = lane ^ distance
    return shuffle(taking_part(mask), value, select(other // lanes > lane // lanes, lane, other))


def _distance(delta: Integer) -> Value:
    """`delta` modulo 32, since the shuffle instruction reads only its low five bits."""
    return convert(as_index(delta, "delta"), INT32) & WARP - 1


def _shifted(what: str, value: Scalar, distance: Value, width: Integer, mask: Integer) -> Value:
    lanes = _width(width)
    lane = _thread(what) % lanes
    other = lane + distance
    return shuffle(taking_part(mask), value, select((other >= 0) & (other < lanes), other, lane), lanes)


def shfl_down(value: Scalar, delta: Integer, width: Integer = WARP, mask: Integer = ALL_LANES) -> Value:
    """Return `value` from lane `lane + delta`, or this thread's own if that is past its group of `width` lanes."""
    return _shifted("T.shfl_down", value, _distance(delta), width, mask)


def shfl_up(value: Scalar, delta: Integer, width: Integer = WARP, mask: Integer = ALL_LANES) -> Value:
    """Return `value` from lane `lane - delta`, or this thread's own if that is before its group of `width` lanes."""
    return _shifted("T.shfl_up", value, -_distance(delta), width, mask)


def tvm_warp_shuffle(mask: Integer, value: Scalar, warp_id: Integer, width: int = WARP, warp_size: int = WARP) -> Value:
    """`T.shfl_sync` in TVM's order of arguments. `warp_id` is a lane."""
    return shfl_sync(value, warp_id, width, mask)


def tvm_warp_shuffle_down(
    mask: Integer, value: Scalar, offset: Integer, width: int = WARP, warp_size: int = WARP
) -> Value:
    """`T.shfl_down` in TVM's order of arguments."""
    return shfl_down(value, offset, width, mask)


def tvm_warp_shuffle_up(
    mask: Integer, value: Scalar, offset: Integer, width: int = WARP, warp_size: int = WARP
) -> Value:
    """`T.shfl_up` in TVM's order of arguments."""
    return shfl_up(value, offset, width, mask)
