"""Helpers for torch's tensors and dtypes."""

from __future__ import annotations

from typing import Any

import torch

from ..errors import ArgumentError
from ..language import dtype

__all__ = ["fp8_remove_negative_zeros_", "is_float8_dtype", "map_torch_type"]


def map_torch_type(intype: Any) -> torch.dtype:
    return dtype(intype).as_torch()


def is_float8_dtype(dtype: torch.dtype) -> bool:
    return "float8" in str(dtype)


def fp8_remove_negative_zeros_(tensor: torch.Tensor) -> None:
    if tensor.itemsize > 1:
        raise ArgumentError(f"fp8_remove_negative_zeros_ takes 8-bit floats or their codes, not {tensor.dtype}")
    if tensor.dtype != torch.float8_e8m0fnu:  # which has no sign, and where 0x80 is 2
        codes = tensor.view(torch.uint8)
        codes[codes == 0x80] = 0
