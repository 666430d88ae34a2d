"""Initialises the program's and the planner's mbarriers."""

from __future__ import annotations

import itertools
from dataclasses import replace

from tilecore import ir
from tilecore.plugin import Context, call, ref, when
from tilecore_cuda_common.tensor_map import TensorMap

from .roles import by_one_lane


def _only_names_a_value(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Assume) or (isinstance(stmt, ir.Call) and stmt.name == "shuffle")


class BarrierObjects:
    scope = "barrier"

    def place(self, kernel: ir.Kernel, context: Context) -> ir.Kernel:
        return kernel

    def allocate(self, kernel: ir.Kernel, context: Context) -> ir.Kernel:
        """One thread initialises the mbarriers, while another warp prefetches the tensor maps."""
        used = set(ir.buffers_in(kernel.body)) if kernel.barriers else set()
        barriers = [
            replace(call("mbarrier_init", ref(array, [n], ""), count), location=array.location)
            for array, counts in kernel.barriers.items()
            if array in used
            for n, count in enumerate(counts)
        ]
        if not barriers:
            return kernel
        set_up = (*barriers, call("mbarrier_init_fence"))
        maps = dict.fromkeys(ir.find_operands(kernel.body, TensorMap))
        # Prefetching a tensor map does not access the tensor's data, so `orders` asks for no barrier after it.
        fetches = [ir.Block("", (call("tma_prefetch_map", each),), orders=(each.tensor.root,)) for each in maps]
        if kernel.threads < 64:
            start: ir.Stmt = ir.Block(
                "set up the barriers", when([ir.make("eq", context.thread, 0)], (*set_up, *fetches))
            )
        else:
            other = min(max(context.threads // 32, 1), kernel.threads // 32 - 1) * 32
            roles = [ir.Role("set up the barriers", 0, 32, by_one_lane(set_up))]
            roles += [ir.Role("fetch the tensor maps", other, 32, by_one_lane(fetches))] * bool(fetches)
            start = ir.Fork(tuple(roles))
        everyone = ir.Barrier() if kernel.cluster == (1, 1, 1) else call("cluster_sync")
        named = tuple(itertools.takewhile(_only_names_a_value, kernel.body))  # their latency overlaps the set-up
        return replace(kernel, body=(*named, start, everyone, *kernel.body[len(named) :]))
