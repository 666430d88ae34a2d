"""Lowering a program and handing it to its back end, or finding the result of both in the cache."""

from __future__ import annotations

import json
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from .. import ir
from ..backend import Module
from ..errors import InternalError, ProgramError, TilecoreError, recorded_warnings, warn
from ..forking import fork_safe
from ..lowered import Aliases, Lowered
from ..target import Options, Target
from . import cache
from .fallbacks import Fallbacks, best_build
from .plugins import Registry
from .serial import Codec, Unserializable


class Build:
    """One lowering of a program, with its module."""

    key: str | None = None  # of its entry in the cache
    is_kept = False  # in the cache; if not, the module may depend on something that the key does not cover
    outline: Lowered  # what a call needs of the lowering: no statements and no history
    module: Module
    _has_moved = False  # the module was built when the program's lines had other numbers, or were in another file
    _current: Build | None = None

    def __init__(
        self,
        program: ir.Program,
        target: Target,
        options: Options,
        registry: Registry,
        assume_ordinary: bool,
        aliases: Aliases = (),
        needs_lines: bool = False,
    ) -> None:
        backend, codec = registry.backends[target.backend], Codec(spells_lines=False)
        self._anew = partial(Build, program, target, options, registry, assume_ordinary, aliases, needs_lines=True)
        target = backend.fitted(target)
        self.lowered = lowering = _Lowering(program, target, options, registry, assume_ordinary, aliases)
        intrinsics = partial(registry.intrinsic, target)
        with lowering.blaming_tilecore():
            if cache.is_enabled():
                code = cache.code_digest([__name__, *(plugin.module.__name__ for plugin in registry.plugins.values())])
                with suppress(Unserializable):
                    subject = codec.encode((program, target, options, assume_ordinary, aliases))
                    self.key = cache.key_of(subject, sorted(registry.plugins), code, backend.fingerprint(target))
            lines = cache.key_of(*map(str, codec.lines)).encode()
            if self.key and (saved := cache.load(self.key)):
                has_moved = saved.pop("lines") != lines
                if not (has_moved and (needs_lines or backend.shows_lines(program))):
                    self.outline, drawn = codec.decode(json.loads(saved.pop("outline")))
                    lowering.fallbacks, self._has_moved, self.is_kept = self.outline.fallbacks, has_moved, True
                    for message, location in drawn:
                        warn(message, location)
                    self.module = backend.restore(saved, self.outline, target, options, intrinsics, lowering)
                    return
            assemble = partial(backend.build, target=target, options=options, intrinsics=intrinsics)
            token = recorded_warnings.set(drawn := [])
            try:
                lowered = lowering()
                module = assemble(lowered)
            finally:
                recorded_warnings.reset(token)
            if options.allows("reassemble"):
                lowered, module = best_build(lowered, module, target, lowering.with_fallbacks, assemble)
            lowering.result, self.outline, self.module = lowered, _outline_of(lowered), module
            if self.key and (parts := self.module.save()) is not None:
                self.is_kept = True
                with suppress(Unserializable):
                    outline = json.dumps(codec.encode((self.outline, drawn))).encode()
                    cache.store(self.key, {**parts, "outline": outline, "lines": lines})

    def with_current_lines(self) -> Build:
        """A build whose source and listings cite the right line numbers. Recompiles if the program has moved."""
        if self._has_moved and self._current is None:
            self._current = self._anew()
        return self._current or self


def _outline_of(lowered: Lowered) -> Lowered:
    kernels = [
        replace(kernel, body=(), layouts={}, safe_values={}, barriers={}, offsets={}, padded={}, evicted_first=())
        for kernel in lowered.program.kernels
    ]
    return replace(
        lowered, program=replace(lowered.program, kernels=tuple(kernels)), history=(), layouts={}, checked=None
    )


@dataclass(eq=False)
class _Lowering:
    """Lowers the program on its first call, which after a cache hit may never come."""

    program: ir.Program
    target: Target
    options: Options
    registry: Registry
    assume_ordinary: bool
    aliases: Aliases
    fallbacks: Fallbacks = ()  # those of the build that was found in the cache
    result: Lowered | None = None
    _lock: threading.Lock = field(default_factory=lambda: fork_safe(threading.Lock()))

    def __call__(self) -> Lowered:
        with self._lock, self.blaming_tilecore():
            if self.result is None:
                self.result = self.with_fallbacks(self.fallbacks)
            return self.result

    def with_fallbacks(self, fallbacks: Fallbacks) -> Lowered:
        from ..lowering import lower

        program = ir.with_aliases(self.program, self.aliases) if self.aliases else self.program
        arguments = program, self.target, self.options, self.registry.hooks
        lowered = lower(*arguments, assume_ordinary=self.assume_ordinary, fallbacks=fallbacks)
        return replace(lowered, aliases=self.aliases)

    @contextmanager
    def blaming_tilecore(self) -> Iterator[None]:
        try:
            yield
        except (TilecoreError, Warning, MemoryError):
            raise
        except RecursionError:
            advice = "put fewer run-time branches within each other, and give parts of a long expression names"
            raise ProgramError(f"{self.program.name} nests too deeply; {advice}", self.program.location) from None
        except Exception as failure:
            summary = f"{type(failure).__name__}: {failure}".partition("\n")[0][:300]
            message = f"compiling {self.program.name} for {self.target.name} failed with {summary}"
            with suppress(Exception):
                message += f"\nWhat it takes to reproduce this is in {self._save_report()}"
            raise InternalError(message) from failure

    def _save_report(self) -> str:
        from .. import _RELEASE

        setting = f"tilecore {_RELEASE}, {self.target.name}, assume_ordinary={self.assume_ordinary}, {self.options}"
        file = cache.private_folder("failures") / "last.txt"
        file.write_text("\n\n".join((setting, ir.format_program(self.program), traceback.format_exc())))
        return str(file)
