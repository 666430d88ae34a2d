"""The interface of a back end: what turns thread IR into something that runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from .ir import Buffer, Var
from .lowered import Lowered
from .target import Options, Target

if TYPE_CHECKING:
    import torch

# A checked call: a tensor (or None, if untouched) for each tensor parameter and workspace, and a Python number for
# each scalar parameter and dynamic size.
Bindings = Mapping[Buffer | Var, Any]

# Looks up what the plugins supply for an instruction or a function, by its name and constants. None if nothing.
IntrinsicLookup = Callable[[str, tuple[Any, ...]], Any]


class Module(Protocol):
    """One lowered program, printed and assembled."""

    @property
    def source(self) -> str:
        """The generated code, for people to read."""

    def run(self, bindings: Bindings, device: torch.device) -> None:
        """Launch the kernels in order. An empty grid launches nothing."""


class Backend(Protocol):
    name: str

    def build(self, lowered: Lowered, target: Target, options: Options, intrinsics: IntrinsicLookup) -> Module:
        """Print and assemble. This never needs the device."""
