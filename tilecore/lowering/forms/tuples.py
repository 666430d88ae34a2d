"""Views a tensor of pairs or quadruples as long rows, so that a loop over them takes several in one vector.

`x[i, j, 0]` and `x[i, j, 1]` become `x[i, 2 * j]` and `x[i, 2 * j + 1]`.
"""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from ..build import rewrite_knowing
from ..context import Context
from ..redirect import Place, redirect

_LENGTHS = 2, 4, 8
_MOST_INDEX = 1 << 27  # so that a merged index fits 32 bits, and is out of range if the given one is


def merge_tuples(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    facts, annotated = context.facts(kernel), {each.root for each in (*kernel.layouts, *kernel.safe_values)}
    views: dict[ir.Buffer, ir.Buffer] = {}

    def is_of_tuples(tensor: ir.Buffer) -> bool:
        is_plain = tensor.scope == "global" and tensor.strides is None and tensor.root not in annotated
        has_tuples = len(tensor.shape) > 1 and ir.value_of(tensor.shape[-1]) in _LENGTHS and tensor.dtype.bits >= 8
        return is_plain and has_tuples and context.can_align(tensor) and context.has_short_offsets(tensor)

    def picks_a_member(access: ir.Access, loop: ir.Parallel) -> bool:
        if access.indices is None or access.atomic:
            return False
        *_, index, member = access.indices
        is_small = ir.dtype_of(index) == "int32" and max(map(abs, facts.bounds(index))) < _MOST_INDEX
        is_walked = not ir.free_vars(index).isdisjoint(loop.vars[-1:])
        return is_small and is_walked and ir.value_of(member) in range(int(access.buffer.shape[-1]))

    def change(loop: ir.Stmt) -> ir.Body | None:
        if not isinstance(loop, ir.Parallel):
            return None
        accesses = [each for each in ir.accesses(loop.body) if is_of_tuples(each.buffer)]
        for variable, extent in zip(loop.vars, loop.extents, strict=True) if accesses else ():
            facts.bind_range(variable, ir.make("max", extent, 2))
        taken = {each.buffer for each in accesses}
        taken -= {each.buffer for each in accesses if not picks_a_member(each, loop)}

        def new_place(tensor: ir.Buffer, indices: tuple[ir.Expr, ...]) -> Place | None:
            if tensor not in taken:
                return None
            (*outer, count, length), (*rows, index, member) = tensor.shape, indices
            view = views.setdefault(tensor, replace(tensor, shape=(*outer, count * length), base=tensor.root))
            return view, [*rows, index * length + int(ir.value_of(member))]

        return (replace(loop, body=redirect(loop.body, new_place)) if taken else loop,)

    return replace(kernel, body=rewrite_knowing(kernel.body, facts, change)) if context.lanes > 1 else kernel
