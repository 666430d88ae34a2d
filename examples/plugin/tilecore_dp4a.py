"""A target with one feature of its own, and a product strategy that uses it. docs/plugins.md walks through this."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilecore import ir
from tilecore.hookspecs import hookimpl
from tilecore.plugin import (
    Context,
    Decline,
    Digit,
    Layout,
    Operand,
    ProductOffer,
    call,
    over_digits,
    place_value,
    ref,
    repeat,
    store,
    when,
)
from tilecore.target import Target
from tilecore_cuda_common import DeviceFunction
from tilecore_cuda_common.helpers import READ_WORDS, WRITE_WORDS
from tilecore_cuda_common.targets import cuda_target

API_VERSION = 1
REQUIRES = ("cuda_common",)

DOT4 = DeviceFunction.define(
    "void dot4(Address sum, Address a, Address b)",
    'asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(*(int*)sum) : "r"(*(const int*)a), "r"(*(const int*)b));',
    """
    signed char x[4], y[4];
    unsigned total;
    emu::read(x, a, 4, 4), emu::read(y, b, 4, 4), read_words<4>(&total, sum);
    for (int i = 0; i < 4; ++i) total += x[i] * y[i];
    write_words<4>(sum, 0, &total);
    """,
    needs=[READ_WORDS, WRITE_WORDS],
)


class Dot4Product:
    name = "dot4"

    def offer(self, gemm: ir.Gemm, context: Context) -> ProductOffer | Decline:
        (m, n, k), dtypes = gemm.mnk, [region.buffer.dtype for region in (gemm.a, gemm.b, gemm.c)]
        if dtypes != ["int8", "int8", "int32"] or k % 4:
            return Decline("it multiplies int8 into int32, four elements of K at a time")
        if context.threads % n or m % (context.threads // n):
            return Decline("the threads must divide the tile")
        acc = Layout.from_threads((m, n), [Digit(n, 1, 1), Digit(context.threads // n, 0, 1)])
        # Fresh tiles with K last, so that each four elements are one aligned word. The core makes the copies.
        a, b = Operand(transposed=False, fresh=True), Operand(transposed=True, fresh=True)
        return ProductOffer(m * n * k / 4 / 128, a, b, Operand(acc), lower)


def lower(gemm: ir.Gemm, context: Context) -> ir.Body:
    layout, acc = context.layouts[gemm.c.buffer], context.registers(gemm.c.buffer)

    def one_sum(digits: list[Any]) -> ir.Body:
        (row, column), slot = layout.coordinates(context.thread, digits), place_value(layout.slot, digits)

        def step(number: Any) -> list[ir.Stmt]:
            a = ref(gemm.a.buffer, gemm.a.at([row, number * 4]), "r")
            b = ref(gemm.b.buffer, gemm.b.at([column, number * 4]), "r")
            return [call("dot4", ref(acc, [slot], "rw"), a, b)]

        return (*when([gemm.clear], [store(acc, [slot], 0)]), *repeat("k", gemm.mnk[2] // 4, step, "serial"))

    return (ir.Block(gemm.label, over_digits(layout.slot, one_sum), location=gemm.location),)


@hookimpl
def tilecore_targets() -> list[Target]:
    volta = cuda_target("sm_70")
    return [replace(volta, name="sm_70_dp4a", features=volta.features - {"mma.m8n8k4"} | {"dp4a"})]


@hookimpl
def tilecore_product_strategies(target: Target) -> list[Dot4Product]:
    return [Dot4Product()] if "dp4a" in target.features else []


@hookimpl
def tilecore_intrinsic(name: str) -> DeviceFunction | None:
    return DOT4 if name == "dot4" else None
