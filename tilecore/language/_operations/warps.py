"""Exchanging values among threads."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ... import ir
from .._values.arrays import Tile, as_element
from .._values.build import allocate, counting, instruction, variable, when
from .._values.integers import static_int
from .._values.keywords import described, formerly
from .._values.scalars import INT32, Integer, Scalar, Value, as_value, binary, condition, convert, exact, select, wrap
from .._values.trace import emit, here, launch, mistake, whole_block
from .launch import get_thread_bindings

WARP = 32
UINT32 = ir.dtype("uint32")

Combiner = Callable[[Value, Value], Any]


def _lanes() -> Value:
    """How many threads this warp has. Only the block's last can have fewer than 32."""
    state = launch()
    whole, rest = divmod(state.threads, WARP)
    return select(wrap(state.thread_var) < whole * WARP, WARP, rest) if whole and rest else as_value(rest or WARP)


def members() -> Value:
    """The mask of the lanes that this warp has."""
    return convert(-1, UINT32) >> convert(WARP - _lanes(), UINT32)


def shuffle(lanes: Any, value: Any, lane: Any, width: int = WARP) -> Value:
    value = as_value(value)
    args = convert(lanes, UINT32).use(), exact(value), convert(lane, INT32).use(), ir.const(width)
    return instruction("shuffle", args, (), value.kind)


def _butterfly(lanes: Any, value: Value, combine: Combiner, stride: int, count: int) -> Value:
    """All-reduce by XOR shuffles, in each group of `count` lanes that lie `stride` apart. Both are powers of two."""
    for step in reversed(range(count.bit_length() - 1)):
        value = value.named("partial")
        args = convert(lanes, UINT32).use(), exact(value), ir.const(stride << step)
        value = convert(combine(value, instruction("shuffle_xor", args, (), value.kind)), value.kind)
    return value.named("combined")


def _warp_reduce(op: str, v: Scalar) -> Value:
    whole_block(f"T.warp_reduce_{op}")
    value, lanes = as_value(v), _lanes()

    def combine(left: Value, right: Value) -> Value:
        return binary("add" if op == "sum" else op, left, right)

    if lanes.constant is not None and lanes.constant.bit_count() == 1:
        return _butterfly(members(), value, combine, 1, lanes.constant)
    lane = wrap(launch().thread_var) % WARP
    for distance in (16, 8, 4, 2, 1):
        value = value.named("partial")
        other = shuffle(members(), value, binary("min", lane + distance, lanes - 1))
        value = convert(select(lane + distance < lanes, combine(value, other), value), value.kind)
    return shuffle(members(), value, 0)


def _warp_reduction(op: str, what: str) -> Callable[..., Value]:
    def function(value: Scalar) -> Value:
        return _warp_reduce(op, value)

    doc = f"The {what} of `value` over the warp. Every lane gets the result."
    return formerly(v="value")(described(function, f"warp_reduce_{op}", doc))


warp_reduce_sum = _warp_reduction("sum", "sum")
warp_reduce_max = _warp_reduction("max", "maximum")
warp_reduce_min = _warp_reduction("min", "minimum")
warp_reduce_bitand = _warp_reduction("bitand", "bitwise AND")
warp_reduce_bitor = _warp_reduction("bitor", "bitwise OR")


@dataclass(frozen=True)
class comm_reducer:
    """The operator of a `T.tvm_thread_allreduce`: a commutative `combiner(a, b)`, and `[its identity]`."""

    combiner: Combiner
    identity: Sequence[Scalar]


_scoped: ContextVar[comm_reducer | None] = ContextVar("reducer", default=None)


@contextmanager
def attr(node: Any, attr_key: str, value: Any = None) -> Iterator[None]:
    """`with T.attr(reducer, "reduce_scope", null)` gives the `T.tvm_thread_allreduce` inside it its reducer."""
    if attr_key != "reduce_scope" or not isinstance(node, comm_reducer):
        raise mistake(f"T.attr supports only a T.comm_reducer with the key 'reduce_scope', not {attr_key!r}")
    token = _scoped.set(node)
    try:
        yield
    finally:
        _scoped.reset(token)


def tvm_thread_allreduce(
    count: Integer, value: Scalar, predicate: Scalar, dst: Tile, thread_index: Value, dtype: Any = "handle"
) -> None:
    """All-reduce `value` along the block axis whose index is `thread_index`. Each thread stores the result in `dst`.

    The operator comes from the enclosing `T.attr`. Every thread along the axis must make the call. To leave one out,
    give it a false `predicate`: it then contributes the identity.
    """
    whole_block("T.tvm_thread_allreduce")
    reducer, state = _scoped.get(), launch()
    if reducer is None:
        raise mistake("T.tvm_thread_allreduce must be inside `with T.attr(T.comm_reducer(...), 'reduce_scope', ...)`")
    if static_int(count, "count") != 1:
        raise mistake(f"T.tvm_thread_allreduce combines one value at a time, not {count}")
    given, indices = as_value(thread_index).use(), get_thread_bindings()
    axis = next((axis for axis, index in enumerate(indices) if ir.same(index.use(), given)), None)
    if axis is None:
        raise mistake(f"the last argument must be a thread index from T.get_thread_binding, not `{thread_index}`")
    place = as_element(dst, "the destination of T.tvm_thread_allreduce")
    kind, thread = place.array.buffer.dtype, wrap(state.thread_var)
    own = convert(select(condition(predicate), convert(value, kind), convert(reducer.identity[0], kind)), kind)
    stride, extent = math.prod(state.thread_shape[:axis]), state.thread_shape[axis]

    # Neighbours within a warp are combined by shuffles, and what remains through shared memory.
    near = math.gcd(extent, WARP // stride) if WARP % stride == 0 else 1
    own = _butterfly(members(), own, reducer.combiner, stride, near)
    if near == extent:
        place.store(own)
        return
    partials = allocate((state.threads,), kind, "shared", "partials")
    emit(ir.Barrier(location=here()))
    with when(as_value(near == 1) | (indices[axis] % near == 0)):
        partials.at(thread).store(own)
    emit(ir.Barrier(location=here()))
    first = thread - indices[axis] * stride
    total = variable("total", kind, partials.at(first).load())
    with counting(extent // near - 1, "part") as part:
        total.store(reducer.combiner(total.load(), partials.at(first + (part + 1) * (near * stride)).load()))
    place.store(total.load())
