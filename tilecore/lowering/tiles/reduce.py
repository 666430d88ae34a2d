"""Lowers a reduction: within each thread, then by shuffles, then through shared memory, as far as its layout needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ... import ir
from ...layout.choose import shuffled_size, vector_widths
from ...layout.fragment import Digit, weighted
from ...layout.shared import BANK_LINE_BYTES, flatten
from ..build import MOST_UNROLLED_SLOTS, call, lane_mask, local, over_digits, place_value, repeat, store, when, wrapping
from ..context import Context

_NODES = {"sum": "add", "abssum": "add", "absmax": "max"}
_BOOL_NODES = {"add": "or", "max": "or", "bitor": "or", "min": "and", "bitand": "and", "bitxor": "ne"}
_INDEPENDENT_CHAINS = 8  # partial results per thread, so that an operation need not wait for the one before


def combine(reduction: ir.Reduce, left: ir.Expr, right: ir.Expr) -> ir.Expr:
    node, dtype = _NODES.get(reduction.op, reduction.op), ir.dtype_of(left)
    if reduction.propagates_nan and dtype.is_float and node in ("max", "min"):
        return ir.call(f"{node}_nan", dtype, left, right)
    node = _BOOL_NODES[node] if dtype == "bool" else node
    return wrapping(node, left, right) if node == "add" else ir.make(node, left, right)


def identity(op: ir.ReduceOp, dtype: ir.DType) -> ir.Expr:
    lowest, highest = (-math.inf, math.inf) if dtype.is_float else (dtype.smallest, dtype.largest)
    return ir.const({"max": lowest, "min": highest, "bitand": -1}.get(op, 0), dtype)


def _in_order(bits: ir.Expr) -> ir.Expr:
    """Maps a float's bits to an int32 that sorts alike, and back, by flipping the low 31 bits of a negative one."""
    return ir.make("bitxor", bits, ir.make("bitand", ir.make("shr", bits, 31), 0x7FFFFFFF))


class Reduction:
    """The steps of one reduction, each as per-thread code."""

    def __init__(self, reduction: ir.Reduce, context: Context) -> None:
        self.stmt, self.context = reduction, context
        self.layout = context.layouts[reduction.src.buffer]
        self.result_layout = context.layouts[reduction.dst.buffer]
        self.results = context.registers(reduction.dst.buffer)
        self.unroll = self.layout.slots * max(1, reduction.src.buffer.dtype.bits // 32) <= MOST_UNROLLED_SLOTS
        # Each thread digit on the axis is split into a part that shuffles reach, and the rest.
        self.spread = [
            (weight, digit.size, shuffled_size(weight, digit, context.lanes))
            for weight, digit in weighted(self.layout.thread)
            if digit.axis == reduction.axis
        ]

    @property
    def is_spread(self) -> bool:
        """Whether several threads hold parts of each result."""
        return any(size > 1 for _, size, _ in self.spread)

    def block(self, label: str, body: ir.Body) -> ir.Block:
        takes_part = self.context.among_first(self.layout.threads)
        return ir.Block(label, when(takes_part, body), location=self.stmt.location)

    def across_threads(self, label: str, first: ir.Body = ()) -> ir.Body:
        """The blocks that join the threads' parts. `first` runs at the start of the first one."""
        steps = (*first, *self.by_shuffles()), *self.through_memory()
        return tuple(map(self.block, (label, f"{label}: share the parts", f"{label}: join the parts"), steps))

    def in_first_thread(self) -> ir.Body:
        """Leaves each result to the first of the threads that share it, and gives the others the identity."""
        is_first = ir.all_of([ir.make("eq", self.context.thread // w % size, 0) for w, size, _ in self.spread])
        nothing = identity(self.stmt.op, self.results.dtype)
        return self.for_each_result(
            lambda r: [store(self.results, [r], ir.make("select", is_first, ir.load(self.results, [r]), nothing))]
        )

    def for_each_result(self, body: Callable[[Any], Iterable[ir.Stmt]]) -> ir.Body:
        return repeat("r", self.result_layout.slots, body, "unroll" if self.unroll else "rolled")

    def fold_into(self, buffer: ir.Buffer, index: Any, value: ir.Expr) -> ir.Stmt:
        return store(buffer, [index], combine(self.stmt, ir.load(buffer, [index]), value))

    def within_threads(self) -> ir.Body:
        layout, axis, dtype = self.layout, self.stmt.axis, self.results.dtype
        along = [digit for digit in layout.slot if digit.axis == axis]
        kept = [digit for digit in layout.slot if digit.axis != axis]
        count = math.prod(digit.size for digit in along)
        wanted = _INDEPENDENT_CHAINS // self.result_layout.slots if self.unroll and count >= 16 else 1
        chains = vector_widths(count, max(1, min(wanted, 4)))[0]
        partial = (
            local(f"{self.results.name}_parts", dtype, self.result_layout.slots * chains)
            if chains > 1
            else self.results
        )

        def element(values: Sequence[Any]) -> ir.Body:
            value = ir.load(self.context.registers(self.stmt.src.buffer), [place_value(layout.slot, values)])
            signed = dtype if dtype.is_signed else ir.dtype_of(value)
            if self.stmt.op.startswith("abs") and signed.is_signed:
                signed = ir.dtype("int32") if signed.is_integer and signed != dtype and signed.bits < 32 else signed
                value = ir.call("abs", signed, ir.cast(value, signed))
            value = ir.cast(value, dtype)
            exists = layout.exists(layout.coordinates(self.context.thread, values))
            pairs = list(zip(layout.slot, values, strict=True))
            result = place_value(kept, [value for digit, value in pairs if digit.axis != axis])
            chain = place_value(along, [value for digit, value in pairs if digit.axis == axis]) % chains
            return when(exists, [self.fold_into(partial, result * chains + chain, value)])

        def join(result: Any) -> list[ir.Stmt]:
            parts = [ir.load(partial, [result * chains + chain]) for chain in range(chains)]
            while len(parts) > 1:
                parts = [combine(self.stmt, *parts[first : first + 2]) for first in range(0, len(parts), 2)]
            return [store(self.results, [result], parts[0])]

        start = identity(self.stmt.op, dtype)
        return (
            *([ir.Declare(partial)] if chains > 1 else []),
            *self.for_each_result(lambda r: repeat("c", chains, lambda c: [store(partial, [r * chains + c], start)])),
            *over_digits(layout.slot, element, unroll=self.unroll),
            *(self.for_each_result(join) if chains > 1 else ()),
        )

    def by_shuffles(self) -> ir.Body:
        distances = [weight << step for weight, _, size in self.spread for step in range(size.bit_length() - 1)]
        warp, threads = self.context.target.warp_size, self.layout.threads
        if math.prod(size for *_, size in self.spread) == warp and self._has_instruction():
            return self.for_each_result(self._over_warp)
        members, last = (lane_mask((1 << lanes) - 1, warp) for lanes in (min(threads, warp), threads % warp))
        if threads > warp and threads % warp:
            members = ir.make("select", self.context.thread < threads // warp * warp, members, last)

        def exchange(result: Any) -> Iterable[ir.Stmt]:
            for distance in distances:
                other = ir.var("other", self.results.dtype)
                yield call("shuffle_xor", members, ir.load(self.results, [result]), distance, result=other)
                yield self.fold_into(self.results, result, other)

        return self.for_each_result(exchange) if distances else ()

    def _has_instruction(self) -> bool:
        """Whether `redux` applies. It takes int32, so also narrower integers, and float max and min with no NaN."""
        dtype, is_extreme = self.results.dtype, _NODES.get(self.stmt.op, self.stmt.op) in ("max", "min")
        is_ordered = dtype in ("float32", "float16", "bfloat16") and is_extreme and not self.stmt.propagates_nan
        fits = is_ordered or dtype == "int32" or (dtype.bits < 32 and not dtype.is_float)
        return fits and "redux" in self.context.target.features and self.context.options.allows("redux")

    def _over_warp(self, result: Any) -> ir.Body:
        value, combined = ir.load(self.results, [result]), ir.var("combined")
        op, total = _NODES.get(self.stmt.op, self.stmt.op).removeprefix("bit"), combined
        if self.results.dtype.is_float:
            value = _in_order(ir.call("reinterpret", "int32", ir.cast(value, "float32")))
            total = ir.call("reinterpret", "float32", _in_order(combined))
        value = ir.cast(value, "int32")
        return call("shuffle_reduce", value, constants=[op], result=combined), store(self.results, [result], total)

    def through_memory(self) -> tuple[ir.Body, ...]:
        """Joins the groups that shuffles cannot: one thread of each stores its part and, after a barrier, all read."""
        thread, layout = self.context.thread, self.result_layout
        groups = [Digit(size // shuffled) for _, size, shuffled in self.spread]
        count = math.prod(digit.size for digit in groups)
        if count == 1:
            return ()
        group = place_value(groups, [thread // weight % size // shuffled for weight, size, shuffled in self.spread])
        speaks = [ir.make("eq", thread // weight % shuffled, 0) for weight, _, shuffled in self.spread if shuffled > 1]
        dtype = (
            self.results.dtype if self.results.dtype.bits >= 8 else "float32" if self.results.dtype.is_float else "int8"
        )
        size, last = math.prod(layout.shape), len(layout.shape) - 1
        parts = self.context.new_scratch(f"{self.results.name}_groups", (size * count,), dtype, self.stmt.location)
        # A result's parts lie together, so that one load fetches them. But if a warp's lanes would then reach past one
        # row of banks, as in a column sum, each group's results lie together, and a load fetches neighbouring results.
        run = next((digit.size for digit in layout.slot if (digit.axis, digit.stride) == (last, 1)), 1)
        speakers = self.context.lanes // math.prod(shuffled for *_, shuffled in self.spread)
        by_group = min(size, speakers * run) * count * ir.dtype(dtype).bytes > BANK_LINE_BYTES

        def at_each_result(number: Any, body: Callable[[ir.Expr, ir.Expr], ir.Stmt]) -> ir.Body:
            def visit(values: list[Any]) -> ir.Body:
                position = layout.coordinates(thread, values)
                result = flatten(position, layout.shape)
                place = number * size + result if by_group else result * count + number
                return when(layout.exists(position), [body(place_value(layout.slot, values), place)])

            return over_digits(layout.slot, visit, vector_axis=last, vector=4 if by_group else 1, unroll=self.unroll)

        def fold(slot: ir.Expr, place: ir.Expr) -> ir.Stmt:
            return self.fold_into(self.results, slot, ir.cast(ir.load(parts, [place]), self.results.dtype))

        def fold_all(slot: ir.Expr, first: ir.Expr) -> ir.Stmt:
            return repeat("g", count, lambda g: [fold(slot, first + g)], "vectorized" if count <= 32 else "serial")[0]

        scatter = at_each_result(group, lambda slot, place: store(parts, [place], ir.load(self.results, [slot])))
        clear = self.for_each_result(lambda r: [store(self.results, [r], identity(self.stmt.op, self.results.dtype))])
        if by_group:
            gather = repeat("g", count, lambda number: at_each_result(number, fold), "serial")
        else:
            gather = at_each_result(0, fold_all)
        return when([*speaks, *self.layout.is_first_replica(thread)], scatter), (*clear, *gather)


def lower_reduction(reduction: ir.Reduce, context: Context) -> ir.Body:
    plan = Reduction(reduction, context)
    return plan.across_threads(f"reduce_{reduction.op} of {reduction.src.buffer.name}", plan.within_threads())
