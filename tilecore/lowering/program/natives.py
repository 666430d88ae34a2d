"""Resolves each architecture-specific operation (`ir.Native`) to its native form or its portable fallback."""

from __future__ import annotations

from dataclasses import replace

from ... import ir
from ...errors import ProgramError
from ...target import Target


def _refuse_foreign_dtypes(kernel: ir.Kernel, target: Target) -> None:
    for stmt in ir.walk(kernel.body):
        used = {buffer.dtype for buffer in ir.operands_of(stmt) if isinstance(buffer, ir.Buffer)}
        used |= {each.buffer.dtype for each in ir.operands_of(stmt) if isinstance(each, ir.Region | ir.Ref)}
        used |= {ir.dtype_of(node) for expr in ir.exprs_of(stmt) for node in ir.subexpressions(expr)}
        if foreign := sorted(used.intersection(ir.OPTIONAL_TYPES) - target.features):
            advice = "its 8-bit floats are float8_e4m3fn and float8_e5m2"
            raise ProgramError(f"{foreign[0]} is not supported on {target.name}; {advice}", stmt.location)


def for_target(kernel: ir.Kernel, target: Target) -> ir.Kernel:
    def choose(stmt: ir.Stmt) -> ir.Body | None:
        if not isinstance(stmt, ir.Native):
            return None
        if stmt.feature in target.features:
            return ir.rewrite(stmt.then, choose)
        if not stmt.has_plain_meaning:
            message = f"{stmt.name} is not available on {target.name}, which lacks the feature {stmt.feature!r}"
            raise ProgramError(message, stmt.location)
        return ir.rewrite(stmt.otherwise, choose)

    if kernel.cluster != (1, 1, 1) and "clusters" not in target.features:
        kernel = replace(kernel, cluster=(1, 1, 1))  # any access to a peer CTA is refused, so no cluster is needed
    kernel = replace(kernel, body=ir.rewrite(kernel.body, choose))
    _refuse_foreign_dtypes(kernel, target)
    return kernel
