"""Kernel arguments as the C++ side takes them. The structures mirror those of include/emulator.h."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from tilecore import ir
from tilecore.backend import Bindings
from tilecore.errors import EmulationError

from ..tensor_map import TensorMap

_READ_ONLY, _GLOBAL = 0, 1


class Array(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("bytes", ctypes.c_long),
        *((name, ctypes.c_int) for name in ("name", "element_bytes", "space")),
        *((name, ctypes.c_void_p) for name in ("owner", "stamps")),
    )


class _TensorMap(ctypes.Structure):
    _fields_ = (
        ("tensor", Array),
        *((name, ctypes.c_long * 5) for name in ("extents", "byte_strides")),
        ("box", ctypes.c_int * 5),
        *((name, ctypes.c_int) for name in ("rank", "element_bytes", "swizzle_bytes")),
    )


def array(buffer: ir.Buffer, tensor: Any, name: int, written: bool) -> Array:
    address = size = 0
    if tensor is not None and tensor.numel():
        last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
        address, size = tensor.data_ptr(), (last + 1) * tensor.element_size()
    return Array(address, size, name, buffer.dtype.bytes, _GLOBAL if written else _READ_ONLY)


def scalar(dtype: ir.DType, value: float) -> ctypes.Array[ctypes.c_char]:
    kind = np.dtype(np.int8) if dtype == "int4" else dtype.as_numpy()
    return ctypes.create_string_buffer(np.array(dtype.convert(value), kind).tobytes(), 8)


def tensor_map(described: TensorMap, tensor: Array, bindings: Bindings) -> _TensorMap:
    """Refuses what cuTensorMapEncodeTiled refuses."""
    extents = [int(ir.evaluate(extent, bindings)) for extent in described.extents]
    strides = [int(ir.evaluate(stride, bindings)) for stride in described.byte_strides]
    box, size, swizzle = described.box, described.element.bytes, described.swizzle_bytes
    rules = {
        "1 to 5 dimensions, each with a box extent": 1 <= len(extents) <= 5 and len(box) == len(extents),
        "a stride for each dimension but the innermost": len(strides) == len(extents) - 1,
        "elements of whole bytes": described.element.bits >= 8,
        "an address that is a multiple of 16": (tensor.data or 0) % 16 == 0,
        "extents from 1 to 2^32": all(1 <= extent <= 1 << 32 for extent in extents),
        "strides that are multiples of 16 below 2^40": all(0 <= s < 1 << 40 and s % 16 == 0 for s in strides),
        "box extents from 1 to 256": all(1 <= extent <= 256 for extent in box),
        "box rows that are multiples of 16 bytes": all(row * size % 16 == 0 for row in box[:1]),
        "a swizzle of 0, 32, 64 or 128 bytes": swizzle in (0, 32, 64, 128),
        "box rows no wider than the swizzle": not swizzle or all(row * size <= swizzle for row in box[:1]),
    }
    for rule, holds in rules.items():
        if not holds:
            raise EmulationError(
                f"the tensor map of {described.tensor.name} needs {rule} "
                f"(extents {extents}, strides {strides} in bytes, box {list(box)})"
            )
    return _TensorMap(tensor, tuple(extents), (size, *strides), tuple(box), len(box), size, swizzle)
