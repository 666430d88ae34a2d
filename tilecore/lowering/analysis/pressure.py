"""Estimates the registers that a kernel's tiles take, and gives a kernel more threads where they would not fit."""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from ...engines import BulkEngine
from ...layout.sites import outer_locals_written
from ..context import Context, from_plugins

_OTHER_REGISTERS = 32  # for addresses and counters, at the very least


def sees_its_threads(kernel: ir.Kernel) -> bool:
    """Whether the thread count can matter: the kernel uses the thread index, has a per-thread call or atomic, or has a
    barrier that counts threads.
    """
    plain = ir.walk(ir.rewrite(kernel.body, lambda stmt: [] if isinstance(stmt, ir.Parallel) else None))
    return kernel.thread_var in ir.vars_used(kernel.body) or any(
        isinstance(stmt, ir.Call | ir.Atomic) or (isinstance(stmt, ir.Barrier) and stmt.threads) for stmt in plain
    )


def _fragments(body: ir.Body) -> set[ir.Buffer]:
    return {buffer.root for buffer in ir.buffers_in(body) if buffer.scope == "fragment"}


def held_across_products(kernel: ir.Kernel) -> list[set[ir.Buffer]]:
    """For each product, the fragments that are live at it: its own, and those that the loops around it carry."""

    def visit(body: ir.Body, carried: set[ir.Buffer]) -> None:
        for position, stmt in enumerate(body):
            if isinstance(stmt, ir.Gemm):
                found.append(carried | _fragments((stmt,)))
            elif ir.bodies_of(stmt) and ir.contains([stmt], ir.Gemm):
                is_loop = isinstance(stmt, ir.For | ir.While)
                own = _fragments(body[:position]) & _fragments((stmt,)) if is_loop else set()
                for inner in ir.bodies_of(stmt):
                    visit(inner, carried | own)

    found: list[set[ir.Buffer]] = []
    visit(kernel.body, set())
    return found


def _most_threads(context: Context) -> int:
    return min(context.target.block_registers // context.target.thread_registers, context.target.max_threads)


def has_free_layouts(kernel: ir.Kernel, context: Context) -> bool:
    """Whether the program neither says nor can tell which thread holds an element, or runs an iteration."""
    target, loops = context.target, ir.find(kernel.body, ir.Parallel)
    if target.warp_size == 1 or kernel.threads % target.warp_size or not context.options.automatic_barriers:
        return False
    if context.program.sources or kernel.barriers or kernel.cooperative or sees_its_threads(kernel):
        return False
    if any(isinstance(each, ir.ThreadMap) for each in kernel.layouts.values()):
        return False
    if any(loop.thread_map or outer_locals_written(loop) for loop in loops):
        return False
    return not any(
        isinstance(stmt, ir.Call | ir.Role | ir.Budget | ir.Wait)
        or (isinstance(stmt, ir.Copy | ir.Gemm) and stmt.strategy)
        for stmt in ir.walk(kernel.body)
    )


def _room_for_fragments(kernel: ir.Kernel, context: Context) -> int:
    """The registers of a thread that fragments may take. Fewer beside a producer, if more warps can share rows."""
    limits = [context.target.thread_registers - _OTHER_REGISTERS]
    has_rows = all(product.c.shape[0] % kernel.threads == 0 for product in ir.find(kernel.body, ir.Gemm))
    is_pipelined = any(loop.stages for loop in ir.find(kernel.body, ir.For))
    if has_rows and is_pipelined and context.options.allows("warp_specialization"):
        engines = from_plugins(context, "tilecore_load_engines")
        limits += [each.most_held for each in engines if isinstance(each, BulkEngine) and each.most_held]
    return min(limits)


def with_enough_threads(context: Context) -> ir.Kernel:
    """The traced kernel, with more threads if its fragments would not fit the registers.

    Two 128x128 float32 accumulators take 256 registers in each of 128 threads, so such a kernel gets 256 threads.
    """
    kernel = context.source
    is_full = 2 * kernel.threads * max(kernel.min_blocks, 1) > _most_threads(context)  # those blocks share registers
    if is_full or not _fragments(kernel.body) or not has_free_layouts(kernel, context):
        return kernel
    bits = max((sum(each.size * each.dtype.bits for each in held) for held in held_across_products(kernel)), default=0)
    room, threads = 32 * _room_for_fragments(kernel, context), kernel.threads
    if not context.options.allows("more_threads") or not (bits > room * threads or context.falls_back("more_threads")):
        return kernel
    threads *= 2
    while bits > room * threads and 2 * threads <= _most_threads(context):
        threads *= 2
    return replace(kernel, threads=threads)
