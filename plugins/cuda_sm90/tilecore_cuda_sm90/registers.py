"""Shares an SM's registers between the producer, which needs few, and the threads that hold accumulators."""

from __future__ import annotations

from tilecore import ir
from tilecore.plugin import OTHER_REGISTERS, Context, Decline, Resources, held_across_products

from .wgmma import WARPGROUP, Tiling

_SPARE_BYTES = 1536  # shared memory per CTA that the driver reserves, plus a margin for errors in the estimate
_LEAST_WORDS = 16


def _words(fragment: ir.Buffer, context: Context) -> int:
    return context.layouts[fragment].slots * fragment.dtype.bits // 32 if fragment in context.layouts else 0


def _can_assemble(kernel: ir.Kernel, threads: int, context: Context) -> bool:
    """Whether each product's instruction fits the registers of a thread, if that many share an SM."""
    tilings = (gemm.offer.lower for gemm in ir.find(kernel.body, ir.Gemm) if isinstance(gemm.offer.lower, Tiling))
    return all(each.least_registers <= context.target.block_registers // threads // 8 * 8 for each in tilings)


def why_no_room(kernel: ir.Kernel, context: Context) -> Decline | None:
    """Declines a producer that would be what keeps the blocks that the program asks for from fitting an SM."""
    if kernel.min_blocks <= 1 or _shared_out(kernel, 0, context).ctas >= kernel.min_blocks:
        return None
    if _can_assemble(kernel, kernel.min_blocks * kernel.threads, context):
        return Decline(f"the program asks that {kernel.min_blocks} blocks fit an SM")
    why = f"a product needs more registers than {kernel.min_blocks} blocks leave it"
    context.note("registers", f"T.annotate_min_blocks_per_sm cannot be honoured: {why}", kernel.location)
    return None


def share_registers(kernel: ir.Kernel, shared_bytes: int, context: Context) -> Resources:
    resources = _shared_out(kernel, shared_bytes, context)
    if resources.ctas > max(kernel.min_blocks, 1) and context.falls_back("one_cta"):
        return _shared_out(kernel, context.target.shared_bytes, context)
    return resources


def _computes_between_products(kernel: ir.Kernel) -> bool:
    """Whether a pipelined loop has arithmetic for the threads, such as a softmax or a cast."""
    inside = list(ir.walk(loop for loop in ir.find(kernel.body, ir.For) if loop.stages))
    casts = (each for each in inside if isinstance(each, ir.Copy) and each.src.buffer.dtype != each.dst.buffer.dtype)
    return any(isinstance(each, ir.Parallel | ir.Reduce) for each in inside) or any(casts)


def _four_warpgroups(kernel: ir.Kernel, words: int, shared_bytes: int, context: Context) -> Resources | None:
    """A share of 96 registers a thread, with which an SM holds four warpgroups of consumers in place of two.

    They hide the latency of each other's arithmetic. `words` is the registers that a thread's fragments take.
    """
    ctas, target = 4 * WARPGROUP // kernel.threads, context.target
    if kernel.threads not in (WARPGROUP, 2 * WARPGROUP) or kernel.min_blocks > 1 or not 56 < words <= 80:
        return None
    if not 0 < shared_bytes <= target.sm_shared_bytes // ctas - _SPARE_BYTES:
        return None
    gathers = any(copy.var is not None for copy in ir.find(kernel.body, ir.Copy))  # those take a whole warpgroup
    if gathers or not _computes_between_products(kernel) or not _can_assemble(kernel, 5 * WARPGROUP, context):
        return None
    # With 64 words, two products in flight still assemble to under 96, so the planner is told that there is room.
    return Resources(ctas, 32, 96 if words > 64 else 128)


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
    if (crowded := _four_warpgroups(kernel, words, shared_bytes, context)) and not context.falls_back("fewer_ctas"):
        return crowded
    counts = {kernel.min_blocks, 2 if two_fit else 1} - {0, 1}
    for ctas in (*(n for n in sorted(counts, reverse=True) if _can_assemble(kernel, n * threads, context)), 1):
        even_share = min(target.block_registers // (ctas * threads) // 8 * 8, target.thread_registers)
        if even_share >= min(needed + margin, target.thread_registers):
            return Resources(ctas if kernel.min_blocks > 1 else 1, 32, even_share, None, ctas == 1)
        if not context.options.allows("setmaxnreg"):
            return Resources(1, 32, even_share, None, ctas == 1)
        if kernel.threads % WARPGROUP:
            context.note("schedule", "setmaxnreg declined: it takes whole warpgroups", kernel.location)
            return Resources(1, 32, even_share, None, ctas == 1)
        for producer in (40, 24):
            consumer = min((even_share * threads - producer * WARPGROUP) // kernel.threads // 8 * 8, 240)
            if consumer >= needed + (40 if producer == 40 else 16) or (ctas, producer) == (1, 24):
                return Resources(ctas, WARPGROUP, consumer, producer, ctas == 1)
    raise AssertionError("one CTA always fits")
