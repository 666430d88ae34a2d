"""Sharing the register file between the producer, which needs few, and the threads that hold accumulators."""

from __future__ import annotations

from dataclasses import dataclass

from tilecore import ir
from tilecore.plugin import Context, call

from .wgmma import WARPGROUP

OTHER_REGISTERS = 40  # that a loop of products takes beside its operands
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
        needed = OTHER_REGISTERS + sum(context.layouts[each].slots * each.dtype.bits for each in held) // 32
        threads = -(-kernel.threads // WARPGROUP) * WARPGROUP + WARPGROUP  # registers are allotted four warps at a time
        most = context.target.thread_registers
        for blocks in range(2 if 2 * (shared_bytes + 2048) <= _SHARED_BYTES_A_PROCESSOR else 1, 0, -1):
            even_share = min(context.target.block_registers // (blocks * threads) // 8 * 8, most)
            if (
                even_share >= min(needed + 32, most)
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
