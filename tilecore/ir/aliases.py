"""Rewrites a program for calls that pass one tensor for several parameters."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Any

from ..errors import ArgumentError
from .buffers import Buffer, HiddenParameter
from .expr import Expr, load, map_loads
from .stmt import Call, Kernel, Program, Stmt
from .walk import map_exprs, rewrite


def with_aliases(program: Program, aliases: Iterable[tuple[Buffer, Buffer]]) -> Program:
    """The program with each pair `(parameter, home)` merged: the two share memory, so accesses go through `home`."""
    homes = dict(aliases)
    return replace(program, kernels=tuple(_merged(kernel, homes) for kernel in program.kernels))


def _merged(kernel: Kernel, homes: dict[Buffer, Buffer]) -> Kernel:
    laid_out = {buffer.root for buffer in kernel.layouts}
    annotated = {*kernel.safe_values, *laid_out}

    @cache
    def twin(buffer: Buffer) -> Buffer:
        if (home := homes.get(buffer.root)) is None:
            return buffer
        if (buffer.root in laid_out) != (home in laid_out):
            raise ArgumentError(f"{buffer.name} and {home.name} cannot be one tensor, since only one has a T.Layout")
        is_alike = buffer.base is None and buffer.dtype == home.dtype and annotated.isdisjoint((buffer, home))
        return home if is_alike else replace(buffer, base=home)

    @cache
    def described(parameter: HiddenParameter) -> HiddenParameter:
        return replace(parameter, tensor=homes[parameter.tensor]) if parameter.tensor in homes else parameter

    def on_load(buffer: Buffer, indices: tuple[Expr, ...]) -> Expr | None:
        return load(twin(buffer), indices) if buffer.root in homes else None

    def on_call(stmt: Stmt) -> list[Stmt] | None:
        if not isinstance(stmt, Call):
            return None
        return [replace(stmt, args=tuple(described(a) if isinstance(a, HiddenParameter) else a for a in stmt.args))]

    def rekeyed(annotations: Any) -> Any:
        return {twin(buffer): value for buffer, value in annotations.items()}

    body = rewrite(map_exprs(kernel.body, lambda expr: map_loads(expr, on_load), twin), on_call)
    return replace(kernel, body=body, safe_values=rekeyed(kernel.safe_values), layouts=rekeyed(kernel.layouts))
