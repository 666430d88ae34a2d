"""Kernels that "launch" on CPU tensors through the real stub and a mock libcuda, which records what it is given."""

import ctypes
import re
import subprocess
from collections import namedtuple
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import tvm_ffi

import tilecore
from tilecore import ir, lowering
from tilecore.backend import Backend, Module
from tilecore.lowered import Lowered
from tilecore.runtime.plugins import registry
from tilecore_cuda_common import backend
from tilecore_cuda_common.launch import Driver, Loaded
from tilecore_cuda_common.launch.exported import host_code
from tilecore_cuda_common.targets import cuda_target

TARGET = replace(cuda_target("sm_90"), name="mock", backend="mock")
Launch = namedtuple("Launch", "grid threads shared stream cluster cooperative early words")


def build_library(folder):
    path = folder / "libmock.so"
    source, dlpack = Path(__file__).with_name("mock_driver.c"), tvm_ffi.libinfo.find_dlpack_include_path()
    subprocess.run(["cc", "-shared", "-fPIC", "-I", dlpack, "-o", path, source], check=True)
    return str(path)


def on_gpu(value, device=0):
    """The same memory, as a DLPack tensor that claims to be on a GPU."""
    if not isinstance(value, torch.Tensor):
        return value
    capsule = torch.utils.dlpack.to_dlpack(value.detach())
    signature = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int32), ctypes.py_object, ctypes.c_char_p)
    fields = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    fields[2], fields[3] = 2, device
    return tvm_ffi.from_dlpack(capsule)


def tensor(name, shape, dtype="float32", strides=None):
    return ir.Buffer(name, tuple(shape), ir.dtype(dtype), "global", strides)


def kernel(parameters, grid=(1, 1, 1), threads=128, **fields):
    blocks = tuple(ir.var(axis) for axis in "xyz")
    grid = tuple(map(ir.as_expr, grid))
    return ir.Kernel("main", grid, blocks, threads, ir.var("thread"), (), parameters=tuple(parameters), **fields)


class MockModule(Module):
    source, checks_aliases = "", True

    def __init__(self, gpu, lowered, target):
        self.names = [str(len(kernel.parameters)) for kernel in lowered.program.kernels]
        self.gpu, self.loaded = gpu, Loaded(gpu.driver, 0, b"", self.names, lowered, target)

    def _host_code(self, c, outline, target, lower):
        return host_code(c, {target.version: bytes(8)}, self.names, outline.program, target)

    def run(self, bindings, device):
        self.gpu.checked_calls += 1
        self.loaded.run(bindings, self.gpu.stream)

    def launcher(self, example, device):
        return self.loaded.launcher(example) if self.gpu.native else None


class MockGpu(Backend):
    name = "mock"

    def __init__(self, path, monkeypatch):
        self.library, self.driver, self._monkeypatch = ctypes.CDLL(path), Driver(path), monkeypatch
        self.native, self.stream, self.checked_calls = True, 0, 0
        self._lowerings, self._merged, self.target = {}, set(), TARGET
        self["launch_count"] = self["capturing"] = self["map_bits"] = 0
        self["capability"], self["most_shared_bytes"], self.path = 90, 200_000, path
        self["driver_version"], self["unsynchronized_unloads"] = 13010, 0
        self["has_globals"] = 1
        self._real_lower, self._real_aliases = lowering.lower, ir.with_aliases
        self.trace()
        monkeypatch.setitem(registry().backends, self.name, self)
        monkeypatch.setattr("tilecore.lowering.lower", self._lower)
        monkeypatch.setattr("tilecore.ir.with_aliases", self._with_aliases)

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self.library, name).value

    def __setitem__(self, name, value):
        ctypes.c_int.in_dll(self.library, name).value = value

    def _lower(self, program, *rest, assume_ordinary, fallbacks):
        is_ordinary = assume_ordinary and program.irregularity == ir.Irregularity()
        lowered, merged, self._merged = self._lowerings[program.kernels][is_ordinary], self._merged, set()
        return replace(lowered, touched=lowered.touched - merged)

    def _with_aliases(self, program, aliases):
        self._merged = {parameter for parameter, _ in aliases}
        return program

    def build(self, lowered, target, options, intrinsics):
        return MockModule(self, lowered, target)

    def compile(self, parameters, *kernels, written=(), alignments=None, requires=(), out_idx=None, added=(), **fields):
        """The lowering that assumes nothing differs in having 32 threads."""
        program = ir.Program("main", tuple(parameters), kernels or (kernel(parameters),), **fields)
        used = [getattr(each, "tensor", each) for kernel in program.kernels for each in kernel.parameters]
        touched = frozenset(each for each in used if isinstance(each, ir.Buffer))
        grown = replace(program, workspaces=(*program.workspaces, *added))
        ordinary = Lowered(grown, alignments or {}, tuple(requires), touched, frozenset(written), (), ())
        narrow = replace(grown, kernels=tuple(replace(kernel, threads=32) for kernel in program.kernels))
        self._lowerings[program.kernels] = replace(ordinary, program=narrow, alignments={}, requires=()), ordinary
        return tilecore.compile(program, out_idx, target=self.target)

    def take_over_cuda(self):
        """From here on real kernels are compiled, and go to the mock driver where they would have been emulated."""

        def load(module, device):
            cubin = module._binaries.get(version := module._target.version) or module._assemble(version)
            return Loaded(self.driver, 0, cubin.cubin, module._names, module._outline, module._target)

        patch, self["most_shared_bytes"] = self._monkeypatch.setattr, 232_448
        patch(lowering, "lower", self._real_lower)
        patch(ir, "with_aliases", self._real_aliases)
        patch(backend, "_capability", lambda device=None: None)
        patch(backend, "_emulates", lambda target, device: False)
        patch(backend.CudaModule, "_load", load)
        patch(backend.CudaModule, "run", lambda module, values, device: module._on(device).run(values, self.stream))

    def trace(self, *known):
        """The driver's calls since the last `trace`. Addresses outside the known tensors are numbered as they come."""
        text = (ctypes.c_char * (1 << 16)).in_dll(self.library, "trace")
        lines, text.value, self["launch_count"] = text.value.decode(), b"", 0
        own, others = {each.data_ptr() for each in known if isinstance(each, torch.Tensor)}, {}

        def renamed(found):
            is_workspace = 1 << 32 < (word := int(found[0], 16)) < 1 << 48 and word not in own and word % 64 == 0
            return f"workspace{others.setdefault(word, len(others))}" if is_workspace else found[0]

        return re.sub("0x[0-9a-f]+", renamed, lines).splitlines()

    def take(self):
        """The launches since the last `take`. `words` has a row of 128 bytes for each parameter."""
        records = np.array((ctypes.c_int64 * (12 + 256) * 8).in_dll(self.library, "launches"))
        count, self["launch_count"] = self["launch_count"], 0
        return [
            Launch(tuple(row[:3]), *row[3:6], tuple(row[6:9]), *row[9:11], np.reshape(row[12:], (16, 16))[: row[11]])
            for row in records[:count].tolist()
        ]
