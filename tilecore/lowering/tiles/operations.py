"""Lowers every tile operation to Blocks of per-thread code, choosing a strategy for each copy on the way."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from ... import ir
from ...errors import warn
from ...layout.sites import SerialLoops, is_plain, loop_of, serial_loops, units
from ...strategy import CopyOffer, CopyStrategy, reasons_in
from ..build import completed, rewrite_knowing
from ..context import Context, from_plugins, raw_addresses_in
from .loops import lower_loop, lower_plain, unroll_register_loops
from .reduce import lower_reduction


def lower_tile_operations(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    supplied = from_plugins(context, "tilecore_copy_strategies")
    allows = context.options.allows
    strategies = [each for each in supplied if allows(each.name) and allows("copy_strategies")]
    context.raw_addresses = raw_addresses_in(kernel)
    loops_around = {unit: serial_loops(holders) for unit, holders in units(kernel.body).items()}
    context.updated.update(*(ir.roots_read([unit]) & ir.roots_written([unit]) for unit in loops_around))

    def change(stmt: ir.Stmt) -> Iterable[ir.Stmt] | None:
        if stmt not in loops_around:
            return None
        if is_plain(stmt):
            return lower_plain(stmt, loops_around[stmt], context)
        if isinstance(stmt, ir.Parallel):
            return [lower_loop(stmt, loops_around[stmt], context)]
        if isinstance(stmt, ir.Copy):
            return _lower_copy(stmt, strategies, loops_around[stmt], context)
        if isinstance(stmt, ir.Reduce):
            return lower_reduction(stmt, context)
        assert isinstance(stmt, ir.Gemm)
        lowered: ir.Body = stmt.offer.lower(stmt, context)
        return lowered

    context.known = context.facts(kernel)
    return replace(kernel, body=unroll_register_loops(rewrite_knowing(kernel.body, context.known, change), context))


def _lower_copy(copy: ir.Copy, strategies: list[CopyStrategy], serial: SerialLoops, context: Context) -> ir.Body:
    def plainly() -> ir.Body:
        layout = context.layouts.get(copy.src.buffer) or context.layouts.get(copy.dst.buffer)
        return (lower_loop(replace(loop_of(copy), layout=layout), serial, context), *completed(copy))

    # In a team that is not warp-aligned, rank and lane differ. Only a strategy that the program names handles that.
    asked = [each for each in strategies if each.name == copy.strategy] if copy.strategy else strategies
    if not copy.strategy and not context.team.is_aligned(context.target.warp_size):
        asked = []
    if copy.var is not None:
        asked = [each for each in asked if getattr(each, "gathers", False)]
    answers = {strategy.name: strategy.offer(copy, context) for strategy in asked}
    offers = {name: answer for name, answer in answers.items() if isinstance(answer, CopyOffer)}
    offers["plain"] = CopyOffer(math.inf if copy.strategy else plain_copy_cycles(copy), plainly)
    name = min(offers, key=lambda name: (offers[name].cycles, name))
    context.note(
        "copy", f"{copy.src.buffer.name} to {copy.dst.buffer.name} by {name}{reasons_in(answers)}", copy.location
    )
    if copy.strategy and name == "plain" and answers and context.ordinary:
        warn(f"this copy is made by the threads, and is not asynchronous{reasons_in(answers)}", copy.location)
    return offers[name].lower()


def plain_copy_cycles(copy: ir.Copy) -> float:
    """The estimate for loads and stores by the threads, which a copy strategy has to beat."""
    return 20 + math.prod(copy.src.shape) * copy.dst.buffer.dtype.bits / 8 / 32
