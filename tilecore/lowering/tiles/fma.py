"""The fallback product, for any shape and dtype: each thread computes a register tile by scalar multiply-adds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ... import ir
from ...layout.choose import vector_widths
from ...layout.fragment import Digit, Layout
from ...strategy import Operand, ProductOffer
from ..build import MOST_UNROLLED_SLOTS, local, over_digits, place_value, repeat, store, when, wrapping
from ..context import Context

_VECTOR = 4


class FmaProduct:
    name = "fma"

    def offer(self, gemm: ir.Gemm, context: Context) -> ProductOffer:
        m, n, k = gemm.mnk
        layout = context.layouts.get(gemm.c.buffer)
        if layout is None or layout.shape != (m, n):
            layout = _register_tiles(m, n, context.threads, gemm.transpose_a, not gemm.transpose_b)
        own = gemm.c.buffer.dtype
        dtype = own if own.bits >= 32 else "float32" if own.is_float else "int32"
        cycles = layout.slots * k * math.ceil(layout.threads / 128) * 1.3
        return ProductOffer(cycles, Operand(), Operand(), Operand(layout, dtype), _lower)


@lru_cache(maxsize=256)
def _register_tiles(m: int, n: int, threads: int, runs_along_m: bool, runs_along_n: bool) -> Layout:
    """The accumulator's layout: near-square thread tiles, for the fewest loads, with vectors along contiguous axes."""

    def cost(across: int) -> float:
        rows, columns = math.ceil(m / min(m, threads // across)), math.ceil(n / across)
        return rows * columns + 2 * (rows + columns) + (0 if across & (across - 1) == 0 else 1)

    across = min(range(min(n, threads), 0, -1), key=cost)
    down = min(m, threads // across)

    def digit(count: int, axis: int, extent: int, runs: bool) -> Digit:
        return Digit(count, axis, vector_widths(math.ceil(extent / count), _VECTOR if runs else 1)[0])

    layout = Layout.from_threads((m, n), [digit(across, 1, n, runs_along_n), digit(down, 0, m, runs_along_m)])
    assert layout is not None
    return layout


def _lower(gemm: ir.Gemm, context: Context) -> ir.Body:
    layout, acc = context.layouts[gemm.c.buffer], context.registers(gemm.c.buffer)
    depth = gemm.mnk[2]
    in_registers = layout.slots <= MOST_UNROLLED_SLOTS
    step = vector_widths(depth, _VECTOR if in_registers else 1)[0]
    digits = [[digit for digit in layout.slot if digit.axis == axis] for axis in (0, 1)]
    held = [
        local(f"{region.buffer.name}_part", acc.dtype, math.prod(digit.size for digit in own) * step)
        for region, own in zip((gemm.a, gemm.b), digits, strict=True)
    ]

    def fetch(axis: int, region: ir.Region, depth_is_last: bool, first: Any) -> ir.Body:
        """This thread's rows of A, or columns of B, for `step` values of k."""

        def element(values: Sequence[Any], k: Any) -> list[ir.Stmt]:
            own = iter(values)
            index = layout.coordinates(context.thread, [next(own) if d.axis == axis else 0 for d in layout.slot])[axis]
            index = ir.make("min", index, layout.shape[axis] - 1) if layout.is_padded(axis) else index
            position = (index, first + k) if depth_is_last else (first + k, index)
            return [
                store(
                    held[axis],
                    [place_value(digits[axis], values) * step + k],
                    ir.load(region.buffer, region.at(position)),
                )
            ]

        if depth_is_last:
            return over_digits(
                digits[axis], lambda values: repeat("v", step, lambda k: element(values, k), "vectorized")
            )
        return repeat(
            "k",
            step,
            lambda k: over_digits(digits[axis], lambda values: element(values, k), vector_axis=axis, vector=_VECTOR),
        )

    def multiply(values: Sequence[Any], k: Any) -> list[ir.Stmt]:
        own = [
            [value for digit, value in zip(layout.slot, values, strict=True) if digit.axis == axis] for axis in (0, 1)
        ]
        a, b = (ir.load(held[axis], [place_value(digits[axis], own[axis]) * step + k]) for axis in (0, 1))
        slot = [place_value(layout.slot, values)]
        old = ir.load(acc, slot)
        new = (
            ir.call("fma", acc.dtype, a, b, old) if acc.dtype.is_float else wrapping("add", wrapping("mul", a, b), old)
        )
        return [store(acc, slot, new)]

    def one_step(number: Any) -> ir.Body:
        return (
            *map(ir.Declare, held),
            *fetch(0, gemm.a, not gemm.transpose_a, number * step),
            *fetch(1, gemm.b, gemm.transpose_b, number * step),
            *repeat("k", step, lambda k: over_digits(layout.slot, lambda values: multiply(values, k))),
        )

    # Unrolling hides the latency of the loads, but only so much code fits the instruction cache.
    steps = repeat("step", depth // step, one_step, "unroll" if layout.slots * depth <= 1024 else "rolled")
    zero = over_digits(layout.slot, lambda values: [store(acc, [place_value(layout.slot, values)], 0)])
    clear = () if ir.value_of(gemm.clear) == 0 else when([gemm.clear], zero)
    takes_part = context.among_first(layout.threads)
    return (ir.Block(gemm.label, (*clear, *when(takes_part, steps)), location=gemm.location),)
