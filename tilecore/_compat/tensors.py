"""Helpers for torch's tensors and dtypes."""

from __future__ import annotations

from typing import Any

import torch

from ..language import dtype

__all__ = ["fp8_remove_negative_zeros_", "is_float8_dtype", "map_torch_type"]


def map_torch_type(intype: Any) -> torch.dtype:
    return dtype(intype).as_torch()


def is_float8_dtype(dtype: torch.dtype) -> bool:
    return "float8" in str(dtype)


def fp8_remove_negative_zeros_(tensor: torch.Tensor) -> None:
    tensor.view(torch.uint8).masked_fill_(tensor.float() == 0, 0)
