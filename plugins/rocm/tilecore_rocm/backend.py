"""The ROCm back end: print, assemble, and then launch or emulate."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

import torch

from tilecore import ir
from tilecore.backend import Backend, Bindings, IntrinsicLookup, Module, fork_safe
from tilecore.errors import TargetError
from tilecore.lowered import Lowered
from tilecore.simt.emulator import emulate, is_strict
from tilecore.simt.printer import print_program
from tilecore.target import Options, Target

from . import clang, hip
from .dialect import HipDialect


def _architecture(device: torch.device | None = None) -> str | None:
    """The gfx name of the device, or of torch's current one; None without an AMD GPU. ROCm's torch says "cuda"."""
    if not (torch.version.hip and torch.cuda.is_available()) or torch.cuda._is_in_bad_fork():
        return None
    return str(torch.cuda.get_device_properties(device).gcnArchName).partition(":")[0]


class RocmModule(Module):
    def __init__(
        self,
        saved: Mapping[str, bytes],
        program: ir.Program,
        dialect: HipDialect,
        intrinsics: IntrinsicLookup,
        lower: Callable[[], Lowered],
    ) -> None:
        self._saved, self._program, self._target = saved, program, dialect.target
        self._text, self._assembly, self._names = json.loads(saved["texts"])
        self._emulation = cache(lambda strict: emulate(lower(), dialect, intrinsics, strict))
        self._loaded: dict[torch.device, hip.Loaded] = {}
        self._lock = fork_safe(threading.Lock())

    @property
    def source(self) -> str:
        return str(self._text)

    def listing(self, kind: str) -> str:
        """The kind "sass", which `get_sass()` asks for, gives the AMD GPU assembly."""
        return str(self._assembly) if kind == "sass" else super().listing(kind)

    def binary(self) -> bytes:
        return self._saved["code"]

    def save(self) -> Mapping[str, bytes]:
        return self._saved

    def resources(self) -> Sequence[str]:
        counts = (re.findall(rf"\.{key}: +(\d+)", self._assembly) for key in ("vgpr_count", "vgpr_spill_count"))
        return [f"{used} vector registers, {spilled} spilled" for used, spilled in zip(*counts, strict=True)]

    def run(self, bindings: Bindings, device: torch.device) -> None:
        if device.type == "cpu":
            return self._emulation(is_strict()).run(bindings)
        if device.type != "cuda" or _architecture(device) != self._target.name:
            raise TargetError(f"{self._program.name} was compiled for {self._target.name}, which {device} is not")
        with torch.cuda.device(device):
            with self._lock:
                if device not in self._loaded:
                    units = torch.cuda.get_device_properties(device).multi_processor_count
                    self._loaded[device] = hip.Loaded(hip.of_torch(), self.binary(), self._names, self._program, units)
            self._loaded[device].run(bindings, torch.cuda.current_stream(device).cuda_stream)


class RocmBackend(Backend):
    name = "rocm"

    def build(self, lowered: Lowered, target: Target, options: Options, intrinsics: IntrinsicLookup) -> Module:
        source = print_program(lowered.program, HipDialect(target, options), intrinsics)
        if options.rewrite_source and options.rewrite_source(source.text) != source.text:
            raise TargetError(f"a callback may not rewrite the source of {lowered.program.name} on {target.name}")
        assembly, code = clang.assemble(source.text, target, options)
        saved = {"code": code, "texts": json.dumps([source.text, assembly, source.kernel_names]).encode()}
        return self.restore(saved, lowered, target, options, intrinsics, lambda: lowered)

    def restore(
        self,
        saved: Mapping[str, bytes],
        outline: Lowered,
        target: Target,
        options: Options,
        intrinsics: IntrinsicLookup,
        lower: Callable[[], Lowered],
    ) -> Module:
        return RocmModule(saved, outline.program, HipDialect(target, options), intrinsics, lower)

    def preferred_target(self, targets: Sequence[Target]) -> Target | None:
        return next((target for target in targets if target.name == _architecture()), None)

    def fitted(self, target: Target) -> Target:
        if target.name != _architecture():
            return target
        return replace(target, sm_count=torch.cuda.get_device_properties(None).multi_processor_count)

    def device(self, target: Target) -> torch.device:
        is_there = target.name == _architecture()
        return torch.device("cuda", torch.cuda.current_device()) if is_there else torch.device("cpu")

    def emulates(self, target: Target, device: torch.device) -> bool:
        return device.type == "cpu"

    def fingerprint(self, target: Target) -> str:
        return clang.version()

    def shows_lines(self, program: ir.Program) -> bool:
        return False

    def diagnose(self) -> Sequence[tuple[bool, str]]:
        gpu = _architecture()
        return [(True, clang.version()), (bool(gpu), f"AMD GPU: {gpu}" if gpu else "no AMD GPU that torch can use")]
