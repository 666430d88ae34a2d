"""The interface of a back end: what turns thread IR into something that runs.

A back end subclasses `Backend` and `Module`. Only their abstract members are required.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from .errors import TargetError
from .forking import fork_safe
from .ir import Buffer, Program, Var
from .lowered import Lowered
from .runtime.cache import cached
from .target import Options, Target

__path__: list[str] = []  # makes this module a package, so that TileLang's `backend.target` can be imported

__all__ = ["Backend", "Bindings", "IntrinsicLookup", "Launcher", "Module", "Shortfall", "cached", "fork_safe"]

# The arguments of a validated call: a tensor (or None, if unused) for each tensor parameter and workspace, and a Python
# number for each scalar parameter and dynamic size.
Bindings = Mapping[Buffer | Var, Any]

# Returns the plugins' definition of an instruction or a function, given its name and constants. None if there is none.
IntrinsicLookup = Callable[[str, tuple[Any, ...]], Any]

# Takes an unchecked value for each parameter and then each workspace. If the call is valid and meets the lowering's
# assumptions, it launches and returns True. Otherwise it does nothing and returns False.
Launcher = Callable[..., bool]


@dataclass(frozen=True)
class Shortfall:
    """Where the assembler fell short of a kernel's plan: register spills, or serialised asynchronous products."""

    spilled_bytes: int = 0
    has_serial_products: bool = False  # the assembler waits after each MMA instruction that should be asynchronous
    registers: int = 0  # that a thread takes; 0 if unknown


class HostWriter(Protocol):
    """Writes C for an exported launcher. This and `HostCode` are not yet part of the plugin API, and may change."""

    @property
    def symbol(self) -> str:
        """A prefix for the module's own names."""

    def value(self, thing: Any) -> str:
        """A C int64_t for a size, a tensor's address or a variable's bits. A sequence gets braces; a str is kept."""

    def braces(self, *fields: Any) -> str: ...

    def array(self, element: str, items: Sequence[Any]) -> str:
        """A compound literal, or NULL for no items."""

    def text(self, text: str) -> str:
        """A string literal."""


@dataclass(frozen=True)
class HostCode:
    """A module's part of an exported launcher. It may use what runtime/export/launcher.h defines, and a `call`."""

    runtime: Path  # C that all of the back end's modules share
    definitions: Sequence[str]
    fits: str  # a C condition: the call's device can run this module
    body: Sequence[str]  # statements that launch a checked call, and return a status
    objects: Sequence[bytes] = ()  # object files to link


class Module(ABC):
    """One lowered program, printed and assembled."""

    checks_aliases = False  # whether its launchers check `Lowered.aliases`; if not, Python checks in-place calls

    @property
    @abstractmethod
    def source(self) -> str:
        """The generated code, for people to read."""

    @abstractmethod
    def run(self, bindings: Bindings, device: torch.device) -> None:
        """Launch the kernels in order. An empty grid launches nothing."""

    def launcher(self, example: Sequence[Any], device: torch.device) -> Launcher | None:
        """A fast path for calls with the same Python types and dtypes as `example`, a call that has already run."""
        return None

    def listing(self, kind: str) -> str:
        """The code at a later stage than the source, such as "ptx" or "sass"."""
        raise TargetError(f"this kernel's back end has no {kind.upper()} listing")

    def binary(self) -> bytes:
        """The machine code as the device's driver loads it, such as a cubin."""
        raise TargetError("this kernel's back end has no binary for a driver to load")

    def _host_code(self, c: HostWriter, outline: Lowered, target: Target, lower: Callable[[], Lowered]) -> HostCode:
        raise TargetError("this kernel's back end cannot export")

    def resources(self) -> Sequence[str]:
        """For `explain()`: one line per kernel on the resources that the assembler gave it, or nothing."""
        return ()

    def shortfalls(self) -> Sequence[Shortfall]:
        """One `Shortfall` per kernel, or nothing. If one is serious, simpler plans are built and the best is kept."""
        return ()

    def save(self) -> Mapping[str, bytes] | None:
        """What `Backend.restore` needs, or None if the module is not to be cached on disk."""
        return None


class Backend(ABC):
    name: str

    @abstractmethod
    def build(self, lowered: Lowered, target: Target, options: Options, intrinsics: IntrinsicLookup) -> Module:
        """Print and assemble. This never needs the device."""

    def preferred_target(self, targets: Sequence[Target]) -> Target | None:
        """Which of this back end's targets "auto" means on this machine. None leaves that to other back ends."""
        return None

    def fitted(self, target: Target) -> Target:
        """The target, updated with the counts and sizes of this machine's device. Those go into the cache key."""
        return target

    def device(self, target: Target) -> torch.device:
        """Where tensors for this target belong on this machine."""
        return torch.device("cpu")

    def emulates(self, target: Target, device: torch.device) -> bool:
        """Whether a run on tensors of `device` only emulates the target, and so says nothing about its speed."""
        return False

    def fingerprint(self, target: Target) -> str:
        """For the cache key: anything outside the plugins' own files that affects a build, such as a tool's version."""
        return ""

    def shows_lines(self, program: Program) -> bool:
        """Whether the saved module may report source line numbers. If so, moving those lines causes a cache miss."""
        return True

    def restore(
        self,
        saved: Mapping[str, bytes],
        outline: Lowered,
        target: Target,
        options: Options,
        intrinsics: IntrinsicLookup,
        lower: Callable[[], Lowered],
    ) -> Module:
        """Rebuild a module from `Module.save`. `outline` has no kernel bodies; `lower()` lowers again to get them."""
        return self.build(lower(), target, options, intrinsics)

    def diagnose(self) -> Sequence[tuple[bool, str]]:
        """For `tilecore doctor`: (whether it was found, a line of text) for each thing that the back end looks for."""
        return ()
