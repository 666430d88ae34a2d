"""Lowering a program and handing it to its back end."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from .. import ir, lowering
from ..backend import Module
from ..errors import InternalError, TilecoreError, TilecoreWarning
from ..lowered import Lowered
from ..target import Options, Target
from .plugins import Registry


class Build:
    """One lowering of a program, with its module."""

    def __init__(
        self, program: ir.Program, target: Target, options: Options, registry: Registry, assume_ordinary: bool
    ) -> None:
        self._lower = partial(lowering.lower, program, target, options, registry.hooks, assume_ordinary=assume_ordinary)
        self._subject = f"{program.name} for {target.name}"
        self._lowered: Lowered | None = None
        self._lock = threading.Lock()
        backend = registry.backends[target.backend]
        intrinsics = partial(registry.intrinsic, target)
        self.outline = self.lowered()
        with self._blaming_tilecore():
            self.module: Module = backend.build(self.outline, target, options, intrinsics)

    def lowered(self) -> Lowered:
        with self._lock, self._blaming_tilecore():
            if self._lowered is None:
                self._lowered = self._lower()
            return self._lowered

    @contextmanager
    def _blaming_tilecore(self) -> Iterator[None]:
        try:
            yield
        except (TilecoreError, TilecoreWarning, MemoryError):
            raise
        except Exception as failure:
            first_line = str(failure).partition("\n")[0][:300]
            raise InternalError(
                f"compiling {self._subject} failed: {type(failure).__name__}: {first_line}"
            ) from failure
