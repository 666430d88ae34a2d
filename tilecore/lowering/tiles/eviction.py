"""Chooses the tensors that are loaded with the evict-first cache policy."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ... import ir
from ..context import Context


def _bytes(tensor: ir.Buffer) -> float:
    return _count(*tensor.shape) * tensor.dtype.bits / 8


def _count(*extents: Any) -> float:
    """The product of the extents; infinite if any is dynamic."""
    return math.prod(math.inf if (value := ir.value_of(extent)) is None else max(value, 1) for extent in extents)


def _reads(body: ir.Body, times: float, threads: int) -> Iterator[tuple[ir.Buffer, float]]:
    """For each read of a tensor: the tensor, and an upper bound on the bytes read if the body runs `times` times."""
    for stmt in body:
        for access in ir.own_accesses(stmt):
            elements = _count(*access.region.shape) if access.region else threads
            if access.reads and access.buffer.scope == "global":
                yield access.buffer.root, times * elements * access.buffer.dtype.bits / 8
        for inner in ir.bodies_of(stmt):
            if isinstance(stmt, ir.Parallel):
                yield from _reads(inner, times * _count(*stmt.extents), 1)
            else:
                trips = (
                    _count(stmt.extent) if isinstance(stmt, ir.For) else math.inf if isinstance(stmt, ir.While) else 1
                )
                yield from _reads(inner, times * trips, threads)


def _read_once(kernel: ir.Kernel, written: set[ir.Buffer], context: Context) -> set[ir.Buffer]:
    """The inputs that are larger than the cache and read about once, if the cache has better things to keep.

    Those are outputs that fit in half of it: they are then not written back between the reads, and the next kernel
    finds them. Or they are large operands that products read again, such as attention's keys. With neither, the hint
    costs about 1%.
    """
    cache = context.target.cache_bytes
    if not context.options.allows("read_once") or not cache:
        return set()
    totals: dict[ir.Buffer, float] = defaultdict(float)
    for tensor, size in _reads(kernel.body, _count(*kernel.grid), kernel.threads):
        totals[tensor] += size
    rereads = any(cache / 2 < _bytes(tensor) < size / 1.5 for tensor, size in totals.items())
    has_small_outputs = sum(_bytes(root) for root in written if root.scope == "global") <= cache / 2
    if not (has_small_outputs or (rereads and ir.contains(kernel.body, ir.Gemm))):
        return set()
    return {tensor for tensor, size in totals.items() if cache < size < 1.5 * _bytes(tensor)}


def choose_evictions(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Marks tensors evict-first: as a copy's `eviction_policy` says or, if it has none, as `_read_once` finds."""
    copies = [stmt for stmt in ir.find(kernel.body, ir.Copy) if stmt.src.buffer.scope == "global"]
    asked = {copy.src.buffer.root: policy for copy in copies if (policy := copy.hints.get("eviction_policy"))}
    written = ir.roots_written(kernel.body)
    found = _read_once(kernel, written, context) - asked.keys() - written
    chosen = found | {tensor for tensor, policy in asked.items() if policy == "evict_first"} - written
    if not chosen:
        return kernel
    first = tuple(tensor for tensor in dict.fromkeys(b.root for b in ir.buffers_in(kernel.body)) if tensor in chosen)
    for tensor in first:
        context.note("memory", f"{tensor.name} leaves the cache first, once it is read", kernel.location)

    def hint(stmt: ir.Stmt) -> ir.Body | None:
        if isinstance(stmt, ir.Copy) and stmt.src.buffer.root in found:
            return (replace(stmt, hints={**stmt.hints, "eviction_policy": "evict_first"}),)
        return None

    return replace(kernel, body=ir.rewrite(kernel.body, hint), evicted_first=first)
