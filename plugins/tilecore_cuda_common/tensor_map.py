"""The descriptor through which the copy engine (TMA) sees a tensor."""

from __future__ import annotations

from dataclasses import dataclass

from tilecore import ir


@dataclass(frozen=True, eq=False)
class TensorMap(ir.HiddenParameter):
    """The arguments of cuTensorMapEncodeTiled, innermost dimension first. Loads give zero outside the tensor.

    Its base is the tensor's first byte. The kernel takes it as `const __grid_constant__ TensorMap`. Extents and
    strides are index arithmetic on dynamic sizes; `Lowered.requires` sees to it that they are valid.
    """

    element: ir.DType  # of 1, 2, 4 or 8 bytes; not always the tensor's own
    extents: tuple[int | ir.Expr, ...]
    byte_strides: tuple[int | ir.Expr, ...]  # of every dimension but the innermost
    box: tuple[int, ...]
    swizzle_bytes: int  # 0, 32, 64 or 128
