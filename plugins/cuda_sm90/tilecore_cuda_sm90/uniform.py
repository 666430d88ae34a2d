"""Shows the assembler what is the same in all lanes of a warp, so that it may use uniform registers."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

import numpy as np

from tilecore import ir
from tilecore.plugin import Context, call

from .wgmma import WARPGROUP

_UNIFORM_REGISTERS = 63


def _is_wgmma(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Call) and stmt.name == "wgmma"


class UniformDescriptors:
    """Computes the warpgroup index by a shuffle, which tells the assembler that WGMMA descriptors are warp-uniform.

    The descriptors then stay in uniform registers, instead of being moved there before every instruction. It also shows
    that a branch on the warpgroup is not divergent; in divergent code the assembler makes WGMMA synchronous.
    """

    name = "uniform_descriptors"
    stage: Literal["blocks"] = "blocks"
    rank = 90

    def apply(self, kernel: ir.Kernel, context: Context) -> ir.Kernel | None:
        warpgroup, thread = ir.var("warpgroup"), kernel.thread_var

        def change(stmt: ir.Stmt) -> ir.Body | None:
            is_issue = isinstance(stmt, ir.Block) and stmt.token and any(map(_is_wgmma, ir.walk(stmt.body)))
            return ir.substitute_in([stmt], {thread: warpgroup * WARPGROUP}) if is_issue else None

        if context.threads < 2 * WARPGROUP or warpgroup not in ir.vars_used(body := ir.rewrite(kernel.body, change)):
            return None
        start = (
            call("shuffle", ir.const(0xFFFFFFFF, "uint32"), thread // WARPGROUP, 0, 32, result=warpgroup),
            ir.Assume(ir.make("and", warpgroup >= 0, warpgroup < -(-kernel.threads // WARPGROUP))),
        )
        return replace(kernel, body=(*start, *body))


def _descriptors_in(body: ir.Body) -> int:
    """How many descriptors one pass through a body uses, apart from its inner loops that stay rolled."""
    count = 0
    for stmt in body:
        if isinstance(stmt, ir.Call) and _is_wgmma(stmt):
            count += 1 + (not isinstance(stmt.args[1], ir.Ref))
        elif isinstance(stmt, ir.For):
            count += _descriptors_in(stmt.body) * (ir.value_of(stmt.extent) or 0) if stmt.kind == "unroll" else 0
        else:
            count += sum(map(_descriptors_in, ir.bodies_of(stmt)))
    return count


class OpaqueDescriptors:
    """Stops the compiler from hoisting descriptors out of a loop, where they outnumber the uniform registers.

    They would take ordinary registers, and spill. To compute one again takes a single uniform addition.
    """

    name = "opaque_descriptors"
    stage: Literal["blocks"] = "blocks"
    rank = 92

    def apply(self, kernel: ir.Kernel, context: Context) -> ir.Kernel | None:
        loops = (stmt for stmt in ir.walk(kernel.body) if isinstance(stmt, ir.For | ir.While))
        if all(_descriptors_in(loop.body) <= _UNIFORM_REGISTERS for loop in loops):
            return None

        def change(stmt: ir.Stmt) -> ir.Body | None:
            if isinstance(stmt, ir.Call) and stmt.name == "matrix_descriptor":
                return (replace(stmt, constants=(stmt.constants[0], True)),)
            return None

        return replace(kernel, body=ir.rewrite(kernel.body, change))


def _elects(body: ir.Body) -> bool:
    first = body[0].body[:1] if len(body) == 1 and isinstance(body[0], ir.Block) else ()
    return any(isinstance(stmt, ir.Call) and stmt.name == "elect_one" for stmt in first)


class UniformBranches:
    """Tests the warp's index, not the thread's, in the branch that picks a warp to elect a lane, as for `T.tma_copy`.

    After two elections in a row under `if (thread < 32)`, the assembler takes the code that follows for divergent.
    """

    name = "uniform_branches"
    stage: Literal["blocks"] = "blocks"
    rank = 91

    def apply(self, kernel: ir.Kernel, context: Context) -> ir.Kernel | None:
        warp, thread = ir.var("own_warp"), kernel.thread_var

        def change(stmt: ir.Stmt) -> ir.Body | None:
            if not isinstance(stmt, ir.If) or not _elects(stmt.then) or stmt.otherwise:
                return None
            if ir.free_vars(stmt.condition) != {thread} or not ir.is_index_arithmetic(stmt.condition):
                return None
            holds = ir.evaluate(stmt.condition, {thread: np.arange(-(-kernel.threads // 32) * 32).reshape(-1, 32)})
            if (holds != holds[:, :1]).any():
                return None
            return (replace(stmt, condition=ir.substitute(stmt.condition, {thread: warp * 32})),)

        if warp not in ir.vars_used(body := ir.rewrite(kernel.body, change)):
            return None
        return replace(kernel, body=(call("warp_index", result=warp), *body))
