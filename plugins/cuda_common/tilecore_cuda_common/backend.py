"""The CUDA back end: print, assemble, and then launch or emulate."""

from __future__ import annotations

import json
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch

from tilecore import ir
from tilecore.backend import (
    Backend,
    Bindings,
    HostCode,
    HostWriter,
    IntrinsicLookup,
    Launcher,
    Module,
    Shortfall,
    fork_safe,
)
from tilecore.errors import ArgumentError, InternalError, ProgramError, TargetError
from tilecore.lowered import Lowered
from tilecore.target import Options, Target

from . import nvrtc
from .dialect import CudaDialect
from .launch import Loaded, system_driver
from .launch.description import define_zeros
from .line_marks import with_marks, without_marks
from .targets import Version, architecture, missing_features
from .user_cuda import include_folders

if TYPE_CHECKING:
    from tilecore.simt.emulator import Emulation
    from tilecore.simt.printer import Source

_WITHOUT_A_GPU = "sm_90"


def _capability(device: torch.device | None = None) -> Version | None:
    """The compute capability of that GPU, or of torch's current one. None if there is no NVIDIA GPU.

    A child that was forked after CUDA started has none, and torch would raise if it were asked.
    """
    has_gpu = torch.version.cuda and torch.cuda.is_available() and not torch.cuda._is_in_bad_fork()
    return torch.cuda.get_device_capability(device) if has_gpu else None


def _runs_on(target: Target, device: torch.device | None = None) -> Version | None:
    """The GPU's compute capability, if it can run the target's source."""
    gpu = _capability(device)
    return gpu if gpu and not missing_features(target, gpu) else None


def _emulates(target: Target, device: torch.device) -> bool:
    if device.type == "cuda":
        return os.environ.get("TILECORE_EMULATE") == "1" and not _runs_on(target, device)
    return device.type == "cpu"


class CudaModule(Module):
    checks_aliases = True

    def __init__(
        self,
        outline: Lowered,
        target: Target,
        options: Options,
        text: str,
        names: Sequence[str],
        emulated: Callable[[bool], Emulation],
        binary: nvrtc.Binary | None = None,
    ) -> None:
        self._outline, self._target, self._options = outline, target, options
        self._text, self._names, self._emulated = text, tuple(names), cache(emulated)
        self._version = _runs_on(target) or target.version
        self._binary = binary or self._assemble(self._version)
        self._binaries = {self._version: self._binary}
        self._loaded: dict[torch.device, Loaded] = {}
        self._lock = fork_safe(threading.Lock())

    def _assemble(self, version: Version) -> nvrtc.Binary:
        try:
            return nvrtc.nvrtc_for(version).assemble(self._text, version, self._options, self._target)
        except nvrtc.Rejected as rejection:
            program = self._outline.program
            log = "\n".join(str(rejection).splitlines()[:12])
            if nvrtc.has_user_code(self._text) or self._options.compile_flags or self._options.rewrite_source:
                problem = f"the CUDA source or compile_flags given with {program.name} do not compile:\n{log}"
                raise ProgramError(problem, program.location) from None
            raise InternalError(f"NVRTC rejected {program.name} for {architecture(version)}:\n{log}") from rejection

    @property
    def source(self) -> str:
        return without_marks(self._text)

    def listing(self, kind: str) -> str:
        if kind == "sass":
            return nvrtc.disassemble(self._binary.cubin, architecture(self._version, self._target))
        return self._binary.ptx if kind == "ptx" else super().listing(kind)

    def binary(self) -> bytes:
        return self._binary.cubin

    def _host_code(self, c: HostWriter, outline: Lowered, target: Target, lower: Callable[[], Lowered]) -> HostCode:
        """Exports cubins for the target's architecture, and for this machine's GPU if that is newer and runs it."""
        from .launch.exported import host_code

        versions = dict.fromkeys([max(target.version, _runs_on(target) or target.version), target.version])
        cubins = {each: (self._binaries.get(each) or self._assemble(each)).cubin for each in versions}
        return host_code(c, cubins, self._names, outline.program, target)

    def resources(self) -> Sequence[str]:
        def occupancy(kernel: ir.Kernel, registers: int) -> str:
            if not self._target.sm_threads:
                return "occupancy unknown"
            blocks, limit = self._target.occupancy(kernel.threads, kernel.shared_bytes, registers)
            share = blocks * -(-kernel.threads // 32) * 32 / self._target.sm_threads
            return f"an SM holds {blocks} block{'s' * (blocks != 1)}, {share:.0%} occupancy, for lack of {limit}"

        kernels = zip(self._names, self._outline.program.kernels, strict=True)
        return [f"{self._binary.resources(n)}; {occupancy(kernel, self._binary.registers(n))}" for n, kernel in kernels]

    def shortfalls(self) -> Sequence[Shortfall]:
        return [self._binary.shortfall(name) for name in self._names]

    def save(self) -> Mapping[str, bytes] | None:
        included = re.findall(r"#\s*include\s*(\S\S)", self._text)
        if (included and include_folders(self._options)) or not all(re.match("<[^/.]", each) for each in included):
            return None  # the cache's key cannot see the user's own headers
        texts = [self._text, self._names, self._binary.ptx, self._binary.log]
        return {"cubin": self._binary.cubin, "texts": json.dumps(texts).encode()}

    def run(self, bindings: Bindings, device: torch.device) -> None:
        if device.type == "cpu":
            self._emulation.run(bindings)
        elif _emulates(self._target, device):
            self._emulate_on_copies(bindings)
        else:
            self._on(device).run(bindings, torch.cuda.current_stream(device).cuda_stream)

    def launcher(self, example: Sequence[Any], device: torch.device) -> Launcher | None:
        return None if _emulates(self._target, device) else self._on(device).launcher(example)

    def _on(self, device: torch.device) -> Loaded:
        with self._lock:
            if device not in self._loaded:
                self._loaded[device] = self._load(device)
            return self._loaded[device]

    def _load(self, device: torch.device) -> Loaded:
        name, target = self._outline.program.name, self._target
        if device.type != "cuda" or (gpu := _capability(device)) is None:
            raise ArgumentError(f"{name}: its tensors are on the device {device}, not on an NVIDIA GPU or the CPU")
        if missing := missing_features(target, gpu):
            raise TargetError(
                f"{name} was compiled for {target.name}, and {device} ({torch.cuda.get_device_name(device)}, "
                f'sm_{gpu[0]}{gpu[1]}) lacks {", ".join(sorted(missing))}; compile it with target="auto", '
                "or set TILECORE_EMULATE=1 to emulate it"
            )
        if gpu not in self._binaries:
            self._binaries[gpu] = self._assemble(gpu)
        driver = system_driver()
        with torch.cuda.device(device):
            if not torch.cuda.is_current_stream_capturing():
                driver.unload_retired(driver.context(device.index))
        return Loaded(driver, device.index, self._binaries[gpu].cubin, self._names, self._outline, target)

    @property
    def _emulation(self) -> Emulation:
        from tilecore.simt.emulator import is_strict

        return self._emulated(is_strict())

    def _emulate_on_copies(self, bindings: Bindings) -> None:
        """Emulates on CPU copies. Whole storages are copied, so that tensors keep their alignment and aliasing."""
        program = self._emulation.program
        statements = (stmt for kernel in program.kernels for stmt in ir.walk(kernel.body))
        if any(isinstance(stmt, ir.Declare) and stmt.address is not None for stmt in statements):
            raise TargetError(
                f"{program.name} follows raw addresses, so it cannot be emulated on copies of GPU tensors"
            )
        storages: dict[int, torch.UntypedStorage] = {}
        copies = dict(bindings)
        for buffer, tensor in bindings.items():
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                if storage.data_ptr() not in storages:
                    storages[storage.data_ptr()] = storage.cpu()  # type: ignore[no-untyped-call]
                place = storages[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride()
                copies[buffer] = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(*place)
        self._emulation.run(copies)
        for buffer in self._outline.written:
            bindings[buffer].detach().copy_(copies[buffer])


class CudaBackend(Backend):
    name = "cuda"

    def build(self, lowered: Lowered, target: Target, options: Options, intrinsics: IntrinsicLookup) -> Module:
        from tilecore.simt.printer import print_program

        source = print_program(lowered.program, dialect := CudaDialect(target, options), intrinsics)
        printed = source.text + define_zeros(lowered.program.kernels, source.kernel_names)
        text = options.rewrite_source(printed) if options.rewrite_source else printed
        if lost := [name for name in source.kernel_names if name not in text]:
            raise ProgramError(f"the source that the callback gave has no kernel {lost[0]}", lowered.program.location)
        emulated = partial(_emulation, lambda: lowered, source, dialect, intrinsics)
        if text != printed:
            emulated = partial(_refuse_rewritten, lowered.program)
        else:
            text = text.replace(source.kernel_text, with_marks(source.lines))
        return CudaModule(lowered, target, options, text, source.kernel_names, emulated)

    def shows_lines(self, program: ir.Program) -> bool:
        """True if the program has an assertion, which prints its line, or Nsight or compute-sanitizer is attached."""
        statements = (stmt for kernel in program.kernels for stmt in ir.walk(kernel.body))
        is_watched = any(name.startswith(("NV_NSIGHT_INJECTION_", "NV_SANITIZER_INJECTION_")) for name in os.environ)
        return is_watched or any(isinstance(stmt, ir.Call) and stmt.name == "assert" for stmt in statements)

    def restore(
        self,
        saved: Mapping[str, bytes],
        outline: Lowered,
        target: Target,
        options: Options,
        intrinsics: IntrinsicLookup,
        lower: Callable[[], Lowered],
    ) -> Module:
        text, names, ptx, log = json.loads(saved["texts"])
        binary = nvrtc.Binary(saved["cubin"], ptx, log)
        emulated = partial(_emulation, lower, None, CudaDialect(target, options), intrinsics)
        return CudaModule(outline, target, options, text, names, emulated, binary)

    def preferred_target(self, targets: Sequence[Target]) -> Target | None:
        if (gpu := _capability()) and (runnable := [target for target in targets if _runs_on(target)]):
            return max(runnable, key=lambda target: (target.version <= gpu, target.version))
        return max(targets, key=lambda target: (target.name == _WITHOUT_A_GPU, target.version))

    def fitted(self, target: Target) -> Target:
        if not torch.cuda.is_available() or _capability() != target.version:
            return target
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        return replace(target, sm_count=gpu.multi_processor_count, cache_bytes=target.cache_bytes and gpu.L2_cache_size)

    def device(self, target: Target) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if _runs_on(target) else torch.device("cpu")

    def emulates(self, target: Target, device: torch.device) -> bool:
        return _emulates(target, device)

    def fingerprint(self, target: Target) -> str:
        version = _runs_on(target) or target.version
        return f"{nvrtc.nvrtc_for(version)} {architecture(version, target)}"

    def diagnose(self) -> Sequence[tuple[bool, str]]:
        from tilecore.simt.emulator import host_compiler

        libraries = {each.version: each for each in reversed([*nvrtc.installed()])}
        found = [(True, f"{each}: {each.path}") for each in libraries.values()]
        gpu = _capability()
        try:
            compiler = True, f"C++ compiler: {host_compiler()}"
        except TargetError as failure:
            compiler = False, str(failure)
        return [
            *(found or [(False, "no NVRTC, so nothing compiles: pip install nvidia-cuda-nvrtc-cu12")]),
            (True, f"GPU: {torch.cuda.get_device_name()}, {architecture(gpu)}")
            if gpu
            else (False, f"no GPU that torch {torch.__version__} can use: kernels run in the emulator only"),
            compiler,
            (True, f"disassembler: {tool}")
            if (tool := nvrtc.disassembler())
            else (False, "no nvdisasm or cuobjdump, which get_sass() needs"),
        ]


def _refuse_rewritten(program: ir.Program, strict: bool) -> Emulation:
    raise TargetError(f"a callback has rewritten the source of {program.name}, so only a GPU can run it")


def _emulation(
    lower: Callable[[], Lowered], source: Source | None, dialect: CudaDialect, intrinsics: IntrinsicLookup, strict: bool
) -> Emulation:
    from tilecore.simt.emulator import emulate

    return emulate(lower(), dialect, intrinsics, strict, source)
