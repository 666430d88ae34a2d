"""Keeps each `T.ptx_cp_async` for the runs of elements that one instruction can copy. Others go one by one.

The program promises only that its indices are aligned. Layouts, strides, lengths and addresses are checked here.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from tilecore import ir
from tilecore.plugin import (
    Context,
    aligned_run,
    flatten,
    in_bounds,
    keeps_runs,
    repeat,
    rewrite_knowing,
    store,
    unflatten,
)


def _further(end: ir.Ref, offset: Any) -> list[ir.Expr]:
    """The indices `offset` elements on. A run goes on across contiguous rows of a constant length."""
    shape = end.buffer.shape
    if end.buffer.strides is None and (ir.value_of(shape[-1]) or 0) % end.span:
        return unflatten(flatten(end.indices, shape) + offset, shape)
    return [*end.indices[:-1], end.indices[-1] + offset]


def copy_element(dst: ir.Ref, src: ir.Ref, exists: ir.Expr, offset: Any) -> list[ir.Stmt]:
    to, source = _further(dst, offset), _further(src, offset)
    return [
        store(dst.buffer, to, ir.make("select", exists, ir.load(src.buffer, source), ir.const(0, src.buffer.dtype)))
    ]


def _tests(dst: ir.Ref, src: ir.Ref, exists: ir.Expr, size: int, context: Context) -> list[ir.Expr]:
    """The conditions under which the instruction is right, less those that are known to hold."""
    tensor, count, facts = src.buffer, src.span, context.known

    def are_whole(*lengths: ir.Expr | int) -> bool:
        return all(facts.is_multiple(facts.simplify(ir.as_expr(each)), count) for each in lengths)

    is_parameter = any(tensor.root is each for each in context.program.parameters)
    is_kept = keeps_runs(tensor, count, context) or aligned_run(
        tensor, (ir.const(0),) * len(src.indices), count, facts, context
    )
    if not (is_kept and keeps_runs(dst.buffer, count, context)) or (is_parameter and not context.can_align(tensor)):
        return [ir.const(False, "bool")]
    if is_parameter:
        context.align(tensor, size)
    tests = [ir.make("eq", ir.as_expr(tensor.element_strides[-1]), 1), context.alignment_test(tensor, size)]
    for end in dst, src:
        if not are_whole(*(strides := end.buffer.element_strides)[:-1]):
            terms = (
                ir.cast(i % count, "int32") * (stride % count) for i, stride in zip(end.indices, strides, strict=True)
            )
            tests.append(ir.make("eq", sum(terms) % count, 0))
    if not are_whole(tensor.shape[-1], *tensor.element_strides[:-1]):
        fits = in_bounds(tensor, _further(src, count - 1), facts, is_short=context.has_short_offsets(tensor))
        tests.append(ir.make("or", ir.make("not", exists), ir.all_of(fits)))
    return [each for each in tests if each is not None and not facts.proves(each)]


class OwnCopies:
    scope = "cp.async"  # it has no memory: it is a storage space so that it cannot be turned off

    def place(self, kernel: ir.Kernel, context: Context) -> ir.Kernel:
        return kernel

    def allocate(self, kernel: ir.Kernel, context: Context) -> ir.Kernel:
        def is_own(stmt: ir.Stmt) -> bool:
            return (
                isinstance(stmt, ir.Call) and stmt.name == "copy_async" and ir.find_operands([stmt], ir.Ref)[0].span > 0
            )

        def change(stmt: ir.Stmt) -> ir.Body | None:
            if isinstance(stmt, ir.Declare) and stmt.buffer in context.raw_addresses:
                context.raw_addresses[stmt.buffer] = stmt.address  # a peeled iteration has its own address variable
            if not (isinstance(stmt, ir.Call) and is_own(stmt)):
                return None
            (dst, src), exists = ir.find_operands([stmt], ir.Ref), stmt.args[2]
            if not (tests := _tests(dst, src, exists, stmt.constants[0], context)):
                return None
            slowly = repeat("e", src.span, partial(copy_element, dst, src, exists), "rolled")
            if ir.value_of(context.known.simplify(ir.all_of(tests))) != 0:
                return (ir.If(ir.all_of(tests), (stmt,), slowly, location=stmt.location),)
            context.note("copy", "this is complete at once, as its runs may be apart or not aligned", stmt.location)
            return slowly

        if not any(map(is_own, ir.walk(kernel.body))):
            return kernel
        context.known = context.facts(kernel)
        return replace(kernel, body=rewrite_knowing(kernel.body, context.known, change))
