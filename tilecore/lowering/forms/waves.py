"""Proves that the tiles which one block runs in sequence are independent, so that each could have its own block."""

from __future__ import annotations

from collections import defaultdict

from ... import ir
from ...strategy import Decline
from ..analysis.carried import carried_buffer
from ..analysis.names import with_names_written_out
from ..build import counters_of


def _keeps_apart(accesses: list[ir.Access], coordinate: ir.Var, facts: ir.Facts) -> bool:
    """Whether, along some dimension of the tensor, different values of `coordinate` access disjoint ranges."""
    for dimension in range(len(accesses[0].buffer.shape)):
        strides, reach = set(), list[int]()
        for access in accesses:
            index = (access.region.origin if access.region else access.indices or ())[dimension]
            if not ir.is_index_arithmetic(index):
                break
            start = ir.substitute(index, {coordinate: 0})
            stride = ir.value_of(facts.simplify(ir.substitute(index, {coordinate: 1}) - start))
            if not stride or ir.value_of(facts.simplify(index - start - coordinate * stride)) != 0:
                break
            low, high = facts.bounds(facts.simplify(start))
            strides.add(stride)
            reach += low, high + (access.region.extents[dimension] - 1 if access.region else 0)
        else:
            if len(strides) == 1 and max(reach) - min(reach) < abs(strides.pop()):
                return True
    return False


def why_dependent(kernel: ir.Kernel, facts: ir.Facts) -> Decline | None:
    """Why `kernel`, with a block per tile, might compute something else than blocks that run tiles in sequence."""
    body = with_names_written_out(kernel.body)
    if tile := carried_buffer(body, frozenset()):
        return Decline(f"{tile.name} may carry values from one tile to the next")
    for stmt in ir.walk(body):
        for variable, extent in counters_of(stmt):
            facts.bind_range(variable, extent)
    written, uses = ir.roots_written(body), defaultdict(list)
    for access in ir.accesses(body):
        if access.buffer.scope == "global" and access.buffer.root in written:
            uses[access.buffer.root].append(access)
    coordinates = [
        each for each, extent in zip(kernel.block_vars, kernel.grid, strict=True) if ir.value_of(extent) != 1
    ]
    for tensor, accesses in uses.items():
        is_plain = tensor.strides is None and all(a.buffer is tensor and (a.region or a.indices) for a in accesses)
        if not is_plain or not all(_keeps_apart(accesses, each, facts) for each in coordinates):
            return Decline(f"two tiles may use the same part of {tensor.name}")
    return None
