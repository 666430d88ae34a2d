"""A tensor map as the emulator takes it. The structure mirrors that of emulator.h."""

from __future__ import annotations

import ctypes
from dataclasses import replace

from tilecore import ir
from tilecore.backend import Bindings
from tilecore.errors import EmulationError
from tilecore.simt.emulator import Array

from .tensor_map import TensorMap


class _TensorMap(ctypes.Structure):
    _fields_ = (
        ("tensor", Array),
        *((name, ctypes.c_long * 5) for name in ("extents", "byte_strides")),
        ("box", ctypes.c_int * 5),
        *((name, ctypes.c_int) for name in ("rank", "element_bytes", "swizzle_bytes", "is_padded")),
    )


def tensor_map(described: TensorMap, tensor: Array, bindings: Bindings) -> _TensorMap:
    """Builds the emulator's tensor map, and refuses whatever cuTensorMapEncodeTiled would refuse."""
    extents = [int(ir.evaluate(extent, bindings)) for extent in described.extents]
    strides = [int(ir.evaluate(stride, bindings)) for stride in described.byte_strides]
    box = tuple(int(ir.evaluate(extent, bindings)) for extent in described.box)
    size, swizzle = described.element.bytes, described.swizzle_bytes
    if problem := replace(described, box=box).problem(extents, strides):
        raise EmulationError(problem)
    if (tensor.data or 0) % (unit := 32 if described.is_padded else 16):
        raise EmulationError(f"the tensor map of {described.tensor.name} needs an address that is a multiple of {unit}")
    return _TensorMap(tensor, tuple(extents), (size, *strides), box, len(box), size, swizzle, described.is_padded)
