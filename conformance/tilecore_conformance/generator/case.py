"""A generated program as text, and running it beside its reference."""

from __future__ import annotations

import hashlib
import linecache
from dataclasses import dataclass

import numpy as np
import torch

import tilecore.language as T

from ..harness import assert_exact, guarded, poisoned


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    bound: int = 0  # an input holds whole numbers from -bound to bound
    role: str = "input"  # or "output", which starts poisoned, or "sum", which starts as zeros


def box(array, origin, shape):
    """The part of an array that starts at `origin`, with zeros where it hangs over an edge."""
    indices = np.ix_(*(np.arange(start, start + n) for start, n in zip(origin, shape, strict=True)))
    inside = np.ones(shape, bool)
    for index, extent in zip(indices, array.shape, strict=True):
        inside &= (index >= 0) & (index < extent)
    return np.where(inside, array[tuple(np.clip(i, 0, n - 1) for i, n in zip(indices, array.shape, strict=True))], 0)


def rebits(array, old, new):
    """The signed `old`-bit integers of an array, read as signed `new`-bit ones, the low bits first."""
    bits = (array.astype(np.int64).reshape(-1, 1) >> np.arange(old) & 1).reshape(-1, new)
    return (bits << np.arange(new)).sum(1) - (bits[:, -1] << new)


def trace(source: str):
    """The function `generated` that the text defines."""
    file = f"<generated {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    names = {"T": T}
    exec(compile(source, file, "exec"), names)
    return names["generated"]


@dataclass(frozen=True)
class Case:
    kernel: str
    reference: str
    tensors: tuple[Tensor, ...]
    trips: tuple[int, ...]  # the values of the scalar parameter `n` to call it with
    kinds: frozenset[str]  # such as "gemm", "view" and "pipeline"

    def _repr_pretty_(self, printer, cycle) -> None:
        printer.text(f"\n{self.kernel}")

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.kernel.encode()).hexdigest()[:16]

    def trace(self):
        return trace(self.kernel)

    def check(self, kernel, device) -> None:
        """All values are whole numbers that their dtypes hold exactly, so no tolerance is needed."""
        numbers = np.random.default_rng(int(self.digest, 16))
        for n in self.trips:
            arrays = {each.name: numbers.integers(-each.bound, each.bound + 1, each.shape) for each in self.tensors}
            passed = [_on_device(each, arrays[each.name], device) for each in self.tensors]
            kernel(*passed, n)
            exec(self.reference, {"np": np, "box": box, "rebits": rebits, "n": n, **arrays})
            for each, tensor in zip(self.tensors, passed, strict=True):
                if each.role != "input":
                    try:
                        assert_exact(tensor, arrays[each.name])
                    except AssertionError as wrong:
                        raise AssertionError(f"{each.name} with n = {n}: {wrong}") from None


def _on_device(tensor: Tensor, values: np.ndarray, device) -> torch.Tensor:
    if tensor.role == "output":
        return poisoned(tensor.shape, tensor.dtype, device)
    return guarded(torch.from_numpy(values).float().to(getattr(torch, tensor.dtype)), device)
