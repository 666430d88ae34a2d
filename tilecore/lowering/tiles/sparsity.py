"""A sparse product's metadata: loads it into registers for the sparse instructions, or uses it to make A dense."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ... import ir
from ...layout.fragment import Layout
from ...layout.sites import position_vars
from ..context import Context
from .normalize import new_fragment


def _bits(gemm: ir.Gemm, row: ir.Expr, number: ir.Expr, width: int) -> Any:
    """A uint32 whose lowest `width` bits are field `number` of a row's metadata, read as fields of that width."""
    assert gemm.metadata is not None
    metadata, size = gemm.metadata, gemm.metadata.buffer.dtype.bits

    def element(index: ir.Expr) -> ir.Expr:
        return ir.load(metadata.buffer, metadata.at([row, index][:: -1 if gemm.transpose_metadata else 1]))

    if size >= width:
        shift = ir.cast(number % (size // width) * width, kind := "uint64" if size == 64 else "uint32")
        return ir.cast(ir.make("shr", ir.cast(element(number // (size // width)), kind), shift), "uint32")
    parts = (ir.cast(element(number * (width // size) + n), "uint32") % (1 << size) for n in range(width // size))
    return sum(part * (1 << n * size) for n, part in enumerate(parts))


def with_metadata_held(gemm: ir.Gemm, layout: Layout, context: Context) -> tuple[ir.Stmt, ir.Gemm]:
    """A loop that loads the metadata into a uint16 fragment, whatever its dtype and order; and the product using it."""
    held, position = new_fragment("metadata", layout.shape, "uint16", gemm), position_vars(2)
    context.layouts[held.buffer] = layout
    value = ir.cast(_bits(gemm, position[0], position[1], 16), "uint16")
    body = (ir.Store(held.buffer, position, value, location=gemm.location),)
    loop = ir.Parallel(position, layout.shape, body, label="load the metadata", location=gemm.location)
    return loop, replace(gemm, metadata=held, transpose_metadata=False)


def expanded_first(gemm: ir.Gemm, context: Context) -> tuple[ir.Stmt, ir.Gemm]:
    (m, _, depth), kept, order = gemm.mnk, gemm.a.buffer, -1 if gemm.transpose_a else 1
    dense = context.new_scratch(f"{kept.name}_dense", (m, depth)[::order], kept.dtype, gemm.location)
    row, k = (position := position_vars(2))[::order]
    group = 2 if kept.dtype.bits == 32 else 4
    nibble, value = ir.cast(_bits(gemm, row, k // group, 4) % 16, "int32"), ir.const(0, kept.dtype)
    # A float32 counts as two 16-bit halves, so its nibble is 4 for the first of two and 14 for the second.
    for which, place in enumerate([nibble // 2 % 2] if group == 2 else [nibble % 4, nibble // 4]):
        candidate = ir.load(kept, gemm.a.at([row, k // group * (group // 2) + which][::order]))
        value = ir.make("select", ir.make("eq", place, k % group), candidate, value)
    body = (ir.Store(dense, position, value, location=gemm.location),)
    loop = ir.Parallel(position, dense.shape, body, label=f"expand {kept.name}", location=gemm.location)
    return loop, replace(gemm, a=ir.Region.whole(dense), metadata=None, transpose_metadata=False)
