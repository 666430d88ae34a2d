"""Tensors that show a missing or a stray write, and comparisons that allow no mismatch."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from tilecore import ir

__all__ = ["assert_close", "assert_exact", "assert_margins", "assert_untouched", "guarded", "poisoned", "whole"]

_MARGIN = 1024  # bytes on either side; a multiple of every alignment that a fast path asks for
_poison_of: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


def poisoned(shape: int | Sequence[int], dtype: str | torch.dtype, device: str | torch.device) -> torch.Tensor:
    """An output, with margins. Both hold NaN for a float type, and the byte 0xA5 for any other.

    The shape is the tensor's own, so a 4-bit dtype takes half the buffer's last dimension.
    """
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    kind = dtype if isinstance(dtype, torch.dtype) else ir.dtype(str(dtype)).as_torch()
    poison = 0xFF if kind.is_floating_point else 0xA5
    size = math.prod(shape) * kind.itemsize
    memory = torch.full((size + 2 * _MARGIN,), poison, dtype=torch.uint8, device=device)
    _poison_of[memory.untyped_storage()] = poison
    return memory.view(kind)[_MARGIN // kind.itemsize : -_MARGIN // kind.itemsize].view(shape)


def guarded(values: torch.Tensor, device: str | torch.device) -> torch.Tensor:
    """A contiguous copy on the device, between poisoned margins: a read past its ends spoils the result."""
    tensor = poisoned(values.shape, values.dtype, device)
    _bytes(tensor).copy_(_bytes(values))
    return tensor


def whole(shape: Sequence[int], dtype: str, bound: int = 3, seed: int = 0) -> torch.Tensor:
    """Random whole numbers up to `bound` in size, on the CPU. Sums of them are exact in any order."""
    kind = ir.dtype(dtype)
    numbers = torch.Generator().manual_seed(seed)
    return torch.randint(-bound * kind.is_signed, bound + 1, tuple(shape), generator=numbers).to(kind.as_torch())


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def assert_margins(tensor: torch.Tensor) -> None:
    """Nothing was written before or after a tensor from `poisoned` or `guarded`. Any other tensor passes."""
    storage = tensor.untyped_storage()
    if (poison := _poison_of.get(storage)) is not None:
        memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        for side, margin in ("before", memory[:_MARGIN]), ("after", memory[-_MARGIN:]):
            if stray := int((margin != poison).sum()):
                raise AssertionError(f"{stray} bytes {side} the tensor were written")


def assert_untouched(part: torch.Tensor) -> None:
    """This part of a tensor from `poisoned` still holds its poison."""
    if written := int((_bytes(part) != _poison_of[part.untyped_storage()]).sum()):
        raise AssertionError(f"{written} bytes that should be left alone were written")
    assert_margins(part)


def _widened(values: Any) -> torch.Tensor:
    """On the CPU, in a type that holds every value. A bool keeps its byte, so that poison does not pass for True."""
    if not isinstance(values, torch.Tensor):
        kind = torch.as_tensor(values).dtype
        values = torch.as_tensor(values, dtype=torch.float64 if kind.is_floating_point else kind)
    tensor: torch.Tensor = values.detach().cpu()
    if tensor.dtype == torch.bool or "float4" in str(tensor.dtype):
        tensor = tensor.view(torch.uint8)
    return tensor.double() if tensor.is_floating_point() else tensor.long()


def assert_close(found: torch.Tensor, expected: Any, *, rtol: float, atol: float) -> None:
    """Every element is within the tolerance, NaN matches only NaN, and the margins are intact.

    `expected` is a tensor, an array or a list, on any device. It is not rounded to the dtype of `found`.
    """
    ours, theirs = _widened(found), _widened(expected)
    if ours.shape != theirs.shape:
        raise AssertionError(f"the shape is {tuple(ours.shape)}, not {tuple(theirs.shape)}")
    if rtol == atol == 0 and not ours.is_floating_point() and not theirs.is_floating_point():
        wrong = ours != theirs
    else:
        wrong = ~torch.isclose(ours.double(), theirs.double(), rtol=rtol, atol=atol, equal_nan=True)
    if wrong.any():
        places = [tuple(place) for place in wrong.nonzero()[:5].tolist()]
        lines = [f"  at {place}: {ours[place].item()}, not {theirs[place].item()}" for place in places]
        raise AssertionError("\n".join([f"{int(wrong.sum())} of {wrong.numel()} elements are wrong", *lines]))
    assert_margins(found)


def assert_exact(found: torch.Tensor, expected: Any) -> None:
    """`assert_close` with no tolerance."""
    assert_close(found, expected, rtol=0, atol=0)
