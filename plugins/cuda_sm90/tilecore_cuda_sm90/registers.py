"""Shares an SM's registers between the producer, which needs few, and the threads that hold accumulators."""

from __future__ import annotations

from tilecore import ir
from tilecore.plugin import OTHER_REGISTERS, Context, Resources, held_across_products

from .wgmma import WARPGROUP, Tiling

_SPARE_BYTES = 2048  # shared memory per CTA that the driver reserves, plus a margin for errors in the estimate
_LEAST_WORDS = 16


def _words(fragment: ir.Buffer, context: Context) -> int:
    return context.layouts[fragment].slots * fragment.dtype.bits // 32 if fragment in context.layouts else 0


def share_registers(kernel: ir.Kernel, shared_bytes: int, context: Context) -> Resources:
    resources = _shared_out(kernel, shared_bytes, context)
    if resources.ctas > 1 and context.falls_back("one_cta"):
        return _shared_out(kernel, context.target.shared_bytes, context)
    return resources


def _shared_out(kernel: ir.Kernel, shared_bytes: int, context: Context) -> Resources:
    products, target = ir.find(kernel.body, ir.Gemm), context.target
    held = {region.buffer for gemm in products for region in (gemm.a, gemm.c) if region.buffer.scope == "fragment"}
    # Count large fragments that are live across products too, such as a second accumulator. Small ones, such as softmax
    # row statistics, are covered by OTHER_REGISTERS.
    held |= {each for live in held_across_products(kernel) for each in live if _words(each, context) >= _LEAST_WORDS}
    words = sum(_words(each, context) for each in held)
    # Small accumulators come with few temporaries. A lone producer warp then leaves room for a third and fourth CTA.
    needed, margin = OTHER_REGISTERS + words, min(words, 32)
    threads = -(-kernel.threads // WARPGROUP) * WARPGROUP + WARPGROUP  # registers are allotted four warps at a time
    two_fit = 2 * (shared_bytes + _SPARE_BYTES) <= (target.sm_shared_bytes or target.shared_bytes)
    least = (gemm.offer.lower.least_registers for gemm in products if isinstance(gemm.offer.lower, Tiling))
    two_fit &= max(least, default=0) <= target.block_registers // (2 * threads) // 8 * 8
    for ctas in (2, 1) if two_fit else (1,):
        even_share = min(target.block_registers // (ctas * threads) // 8 * 8, target.thread_registers)
        if even_share >= min(needed + margin, target.thread_registers) or not context.options.allows("setmaxnreg"):
            return Resources(1, 32, even_share, None, ctas == 1)
        if kernel.threads % WARPGROUP:
            context.note("schedule", "setmaxnreg declined: it takes whole warpgroups", kernel.location)
            return Resources(1, 32, even_share, None, ctas == 1)
        for producer in (40, 24):
            consumer = min((even_share * threads - producer * WARPGROUP) // kernel.threads // 8 * 8, 240)
            if consumer >= needed + (40 if producer == 40 else 16) or (ctas, producer) == (1, 24):
                return Resources(ctas, WARPGROUP, consumer, producer, ctas == 1)
    raise AssertionError("one CTA always fits")
