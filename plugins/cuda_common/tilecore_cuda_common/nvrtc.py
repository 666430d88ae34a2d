"""Assembling CUDA source with NVRTC, from NVIDIA's pip packages. It needs no toolkit and no GPU."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch

from tilecore.backend import Shortfall
from tilecore.errors import ArgumentError, TargetError
from tilecore.target import Options, Target

from .ptxas_faults import as_cuda, repaired
from .targets import Version, architecture
from .user_cuda import STAND_INS, flags_for_nvrtc

_INVALID_OPTION = 5
_DEBUG_FLAGS = "-lineinfo", "--generate-line-info", "-G", "--device-debug"


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    ptx: str
    log: str

    def _report(self, kernel: str) -> re.Match[str] | None:
        section = self.log.partition(f"Function properties for {kernel}\n")[2]
        return re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores.*?Used (\d+) registers", section, re.S)

    def shortfall(self, kernel: str) -> Shortfall:
        found, waits = self._report(kernel), re.search(rf"instructions are serialized .* '{kernel}'", self.log)
        return Shortfall(int(found[2]) if found else 0, bool(waits), self.registers(kernel))

    def registers(self, kernel: str) -> int:
        """The kernel's registers per thread, or 0 if ptxas did not report them."""
        return int(found[3]) if (found := self._report(kernel)) else 0

    def resources(self, kernel: str) -> str:
        """What ptxas reports for one kernel."""
        if (found := self._report(kernel)) is None:
            return "registers unknown"
        waits = self.shortfall(kernel).has_serial_products
        remark = ", and the assembler runs its products one at a time" if waits else ""
        return f"{found[3]} registers, {found[2]} bytes spilled, {found[1]} bytes of stack{remark}"


class Rejected(Exception):
    """NVRTC found errors in the source. The message is its log."""


class Nvrtc:
    """One installed NVRTC. Calls through ctypes release the GIL, so threads assemble side by side."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._library = ctypes.CDLL(path)
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self.version = major.value, minor.value
        self._library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        known = (ctypes.c_int * count.value)()
        self._library.nvrtcGetSupportedArchs(known)
        self.architectures = {divmod(number, 10) for number in known}
        # NVRTC opens its builtins library by bare name, which finds a pip package's copy only if already loaded.
        with suppress(OSError):
            ctypes.CDLL(str(Path(path).with_name(f"libnvrtc-builtins.so.{major.value}.{minor.value}")))

    def __str__(self) -> str:
        return f"NVRTC {self.version[0]}.{self.version[1]}"

    def assemble(self, text: str, version: Version, options: Options, target: Target | None = None) -> Binary:
        flags = [f"--gpu-architecture={architecture(version, target)}", "--ptxas-options=-v"]
        flags += flags_for_nvrtc(options)
        if self.version >= (12, 9):
            flags.append("--no-cache")  # NVRTC's cache starts the driver, and a hit has no ptxas report
        if has_user_code(text):  # user headers may have functions with no __device__
            flags.append("--device-as-default-execution-space")
        stand_ins = STAND_INS if re.search(r"#\s*include", text) else {}
        if stand_ins:
            flags += [f"--include-path={folder}" for folder in _header_folders(Path(self.path))]
        first = self._compile(text, [*flags, "-lineinfo"], stand_ins, options)
        if (ptx := repaired(first.ptx)) == first.ptx:
            return first
        # The PTX has its own debug information, which more from this compile would clash with.
        flags = [*(each for each in flags if each not in _DEBUG_FLAGS), "--ptxas-options=-lineinfo"]
        return replace(self._compile(as_cuda(ptx), flags, stand_ins, options), ptx=ptx)

    def _compile(self, text: str, flags: list[str], stand_ins: Mapping[str, str], options: Options) -> Binary:
        headers = len(stand_ins), _strings(stand_ins.values()), _strings(stand_ins)
        library, program = self._library, ctypes.c_void_p()
        if status := library.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernel.cu", *headers):
            raise TargetError(f"{self} cannot start a program: status {status}")

        def result(kind: str) -> bytes:
            size = ctypes.c_size_t()
            getattr(library, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
            found = ctypes.create_string_buffer(size.value)
            getattr(library, f"nvrtcGet{kind}")(program, found)
            return found.raw

        try:
            status = library.nvrtcCompileProgram(program, len(flags), _strings(flags))
            log = result("ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status == _INVALID_OPTION:
                raise ArgumentError(f"compile_flags: {log.strip()}")
            if status:
                raise Rejected(log.strip() or f"{self} failed with status {status}")
            if not (cubin := result("CUBIN")):
                raise ArgumentError(
                    f"compile_flags: {' '.join(options.compile_flags)} leaves no machine code to launch"
                )
            return Binary(cubin, result("PTX").rstrip(b"\0").decode(errors="replace"), log)
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))


def has_user_code(text: str) -> bool:
    """Whether the source includes user CUDA. Only then does the printer wrap the generated code in a namespace."""
    return "namespace generated {" in text


def _strings(texts: Collection[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*map(str.encode, texts))


def _in_pip_packages(pattern: str) -> list[Path]:
    spec = importlib.util.find_spec("nvidia")
    folders = (spec and spec.submodule_search_locations) or ()
    return [path for folder in folders for path in sorted(Path(folder).glob(pattern))]


def _header_folders(library: Path) -> list[Path]:
    """Include folders for user CUDA. The one beside this NVRTC comes first: its headers are of the same release."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    # CUDA 12 has a package for each part, and later releases one folder for all, such as cu13.
    packages = sorted(_in_pip_packages("*/include"), key=lambda folder: folder.parent.name[2:].isdigit())
    folders = [library.parent.parent / "include", *packages, toolkit]
    return [each for folder in dict.fromkeys(folders) for each in (folder, folder / "cccl") if each.is_dir()]


@cache
def _open(path: str) -> Nvrtc | None:
    try:
        return Nvrtc(path)
    except (OSError, AttributeError):
        return None


def installed() -> Iterator[Nvrtc]:
    """Each installed NVRTC, loaded lazily. One of torch's CUDA major version is preferred: the driver accepts it."""
    paths = [*map(str, _in_pip_packages("*/lib/libnvrtc.so.1[2-9]")), "libnvrtc.so.12", "libnvrtc.so.13"]
    major = (torch.version.cuda or "12").partition(".")[0]
    paths.sort(key=lambda path: (not os.path.isabs(path), not path.endswith(f".{major}")))
    return filter(None, map(_open, paths))


@cache
def nvrtc_for(version: Version) -> Nvrtc:
    for nvrtc in installed():
        if version in nvrtc.architectures:
            return nvrtc
    found = " and ".join(dict.fromkeys(map(str, installed()))) or "none"
    # CUDA 13 dropped sm_70 and brought sm_110. The two releases' packages can be installed side by side.
    package = "nvidia-cuda-nvrtc>=13" if version[0] == 11 or version > (12, 1) else "nvidia-cuda-nvrtc-cu12>=12.9"
    raise TargetError(f"no installed NVRTC assembles {architecture(version)} (found: {found}); pip install '{package}'")


def disassembler() -> str | None:
    return os.environ.get("TILECORE_NVDISASM") or shutil.which("nvdisasm") or shutil.which("cuobjdump")


def disassemble(cubin: bytes, arch: str) -> str:
    """The SASS of a cubin that was assembled for `arch`, such as "sm_90a"."""
    if (tool := disassembler()) is None:
        raise TargetError("reading SASS takes nvdisasm or cuobjdump: put one on PATH, or name it in TILECORE_NVDISASM")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [tool, "--dump-sass" if "cuobjdump" in Path(tool).name else "--print-code", file.name]
        try:
            done = subprocess.run(command, capture_output=True, text=True)
        except OSError as failure:
            raise TargetError(f"cannot run the disassembler: {failure}") from None
    if done.returncode:
        hint = ", which takes a 12.x release" if arch == "sm_70" else ""
        raise TargetError(f"{tool} cannot read this kernel for {arch}{hint}: {done.stderr.strip()}")
    return done.stdout
