"""Sharing the register file between the producer, which needs few, and the threads that hold accumulators."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from tilecore import ir
from tilecore.plugin import Context, call

from .wgmma import REGISTER_FILE, WARPGROUP

_SHARED_BYTES_A_PROCESSOR = 228 * 1024


@dataclass(frozen=True)
class RegisterPlan:
    blocks: int  # that are to share a processor
    producer_threads: int
    consumer_registers: int
    producer_registers: int | None = None  # None where nothing is handed over
    is_alone: bool = False  # no second block would fit the processor

    @classmethod
    def of(cls, kernel: ir.Kernel, shared_bytes: int, context: Context) -> RegisterPlan:
        products = [stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.Gemm)]
        held = {region.buffer for gemm in products for region in (gemm.a, gemm.c) if region.buffer.scope == "fragment"}
        needed = 40 + sum(context.layouts[each].slots * each.dtype.bits for each in held) // 32
        threads = -(-kernel.threads // WARPGROUP) * WARPGROUP + WARPGROUP  # registers are allotted four warps at a time
        for blocks in range(2 if 2 * (shared_bytes + 2048) <= _SHARED_BYTES_A_PROCESSOR else 1, 0, -1):
            even_share = min(REGISTER_FILE // (blocks * threads) // 8 * 8, 255)
            if (
                even_share >= min(needed + 32, 255)
                or kernel.threads % WARPGROUP
                or not context.options.allows("setmaxnreg")
            ):
                return cls(1, 32, even_share, None, blocks == 1)
            for producer in (40, 24):
                consumer = min((even_share * threads - producer * WARPGROUP) // kernel.threads // 8 * 8, 240)
                if consumer >= needed + (40 if producer == 40 else 16) or (blocks, producer) == (1, 24):
                    return cls(blocks, WARPGROUP, consumer, producer, blocks == 1)
        raise AssertionError("one block always fits")

    @property
    def shrink(self) -> ir.Body:
        return (
            (call("set_max_registers", constants=[self.producer_registers, False]),) if self.producer_registers else ()
        )

    @property
    def grow(self) -> ir.Body:
        return (
            (call("set_max_registers", constants=[self.consumer_registers, True]),) if self.producer_registers else ()
        )


class UniformDescriptors:
    """Takes the warpgroup's number from a shuffle, which tells the assembler that descriptors are the same in a warp.

    They then stay in uniform registers, instead of being moved there before every instruction.
    """

    name = "uniform_descriptors"
    stage: Literal["blocks"] = "blocks"
    rank = 90

    def apply(self, kernel: ir.Kernel, context: Context) -> ir.Kernel | None:
        warpgroup, thread = ir.var("warpgroup"), kernel.thread_var

        def change(stmt: ir.Stmt) -> ir.Body | None:
            is_product = isinstance(stmt, ir.Call) and stmt.name == "wgmma"
            return ir.substitute_in([stmt], {thread: warpgroup * WARPGROUP}) if is_product else None

        if context.threads < 2 * WARPGROUP or warpgroup not in ir.vars_used(body := ir.rewrite(kernel.body, change)):
            return None
        start = (
            call("shuffle", ir.const(0xFFFFFFFF, "uint32"), thread // WARPGROUP, 0, 32, result=warpgroup),
            ir.Assume(ir.make("and", warpgroup >= 0, warpgroup < -(-kernel.threads // WARPGROUP))),
        )
        return replace(kernel, body=(*start, *body))
