"""What conformance does not ask of gfx942: its MFMA, its 8-bit floats, its own maths library, and the launch."""

import contextlib
import ctypes
import re
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.errors import InternalError, ProgramError, TargetError
from tilecore.runtime.plugins import registry
from tilecore.simt import warp_product
from tilecore_conformance.harness import assert_close, assert_exact, poisoned, whole

pytestmark = pytest.mark.skipif("rocm" not in registry().plugins, reason="needs `pip install plugins/rocm`")
E4M3, E5M2 = "float8_e4m3fnuz", "float8_e5m2fnuz"


def run(program, *inputs, shape, dtype):
    """On an MI300 if there is one."""
    kernel = tilecore.compile(program, target="gfx942")
    out = poisoned(shape, dtype, kernel.device)
    kernel(*(each.to(kernel.device) for each in inputs), out)
    return kernel, out


def product(size, a, b, total, threads=64):
    @T.prim_func
    def kernel(x: T.Tensor((size, 64), a), y: T.Tensor((size, 64), b), out: T.Tensor((size, size), total)):
        with T.Kernel(1, threads=threads):
            left, right = T.alloc_shared((size, 64), a), T.alloc_shared((size, 64), b)
            acc = T.alloc_fragment((size, size), total)
            T.copy(x, left)
            T.copy(y, right)
            T.gemm(left, right, acc, transpose_B=True, clear_accum=True)
            T.copy(acc, out)

    return kernel


@pytest.mark.parametrize("size", [16, 32])
@pytest.mark.parametrize(
    ("a", "b", "suffix"),
    [("float16", "float16", "f16"), ("bfloat16", "bfloat16", "bf16"), ("float32", "float32", "f32"),
     ("int8", "int8", "i8"), (E4M3, E4M3, "fp8_fp8"), (E4M3, E5M2, "bf8_fp8")],
)  # fmt: skip
def test_mfma(size, a, b, suffix):
    x, y, total = whole((size, 64), a), whole((size, 64), b, seed=1), "int32" if a == "int8" else "float32"
    kernel, out = run(product(size, a, b, total), x, y, shape=(size, size), dtype=total)
    assert_exact(out, x.double() @ y.double().T)
    assert re.search(rf"v_mfma_{total[0]}32_{size}x{size}x\d+_{suffix} ", kernel.get_sass())
    assert not re.search("conflict in (left|right)", kernel.explain())


def test_a_layout_for_more_threads_than_there_are_is_refused(monkeypatch):
    def too_many(self, one, gemm, context):
        yield warp_product._Tiling(one, 128, 128, 4, 2, None)

    monkeypatch.setattr(warp_product.WarpProduct, "_tilings", too_many)
    with pytest.raises(InternalError, match="mfma offers a layout for 512 threads, and the product has 256"):
        tilecore.compile(product(128, "float16", "float16", "float32", threads=256), target="gfx942")


def test_a_row_sum_shuffles_across_the_whole_wave():
    @T.prim_func
    def kernel(x: T.Tensor((1, 256), "float32"), out: T.Tensor(1, "float32")):
        with T.Kernel(1, threads=64):
            row, total = T.alloc_fragment((1, 256), "float32"), T.alloc_fragment(1, "float32")
            T.copy(x, row)
            T.reduce_sum(row, total, dim=1)
            T.copy(total, out)

    compiled, out = run(kernel, torch.arange(256.0)[None], shape=1, dtype="float32")
    assert_exact(out, [255 * 128])
    assert "s_barrier" not in compiled.get_sass()


def mapping(functions, count, source, dtype):
    @T.prim_func
    def kernel(x: T.Tensor(count, source), out: T.Tensor((len(functions), count), dtype)):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(count):
                for row, function in enumerate(functions):
                    out[row, i] = function(x[i])

    return kernel


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_fnuz_value_and_every_tie(dtype):
    kind = ir.dtype(dtype)
    codes = torch.arange(256, dtype=torch.uint8).view(kind.as_torch())
    widen = mapping([T.float32, lambda x: -x, T.abs], 256, dtype, "float32")
    values = codes.float()
    assert_exact(run(widen, codes, shape=(3, 256), dtype="float32")[1], torch.stack([values, -values, values.abs()]))

    ties = (values[:127] + values[1:128]) / 2
    sizes = torch.cat(
        [values[:128], ties, ties * 1.0001, ties * 0.9999, torch.tensor([1e-30, 1e30, torch.inf, torch.nan])]
    )
    x = torch.cat([sizes, -sizes])
    _, out = run(mapping([T.dtype(dtype)], len(x), "float32", dtype), x, shape=(1, len(x)), dtype=dtype)
    assert_exact(out[0], x.clamp(-kind.largest, kind.largest).to(kind.as_torch()))
    with pytest.raises(ProgramError, match=f"{dtype} is not supported on plain"):
        tilecore.compile(widen, target=replace(registry().resolve("gfx942"), name="plain", features=frozenset()))


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 2e-7), ("float64", 4e-15)])
def test_the_maths_library(dtype, rtol):
    names = "exp exp2 expm1 log log2 log10 log1p rsqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf"
    pairs = [(getattr(T, name), getattr(torch, name)) for name in names.split()]
    pairs += [
        (T.exp10, lambda x: 10**x),
        (lambda x: T.atan2(x, 1 - x), lambda x: torch.atan2(x, (1 - x).to(kind).double())),
        (lambda x: T.hypot(x, x), lambda x: torch.hypot(x, x)),
        (lambda x: T.pow(T.tanh(x) * 0 + 1.5, T.min(T.max(x, -8), 8)), lambda x: 1.5 ** x.clamp(-8, 8)),
        (lambda x: T.pow(x, x - x + 3), lambda x: x ** (x - x + 3)),
        (lambda x: T.fmod(x, x - x + 3), lambda x: torch.fmod(x, x - x + 3)),
    ]
    kind = getattr(torch, dtype)
    sizes = np.concatenate([np.geomspace(1e-12, 1e12, 150), np.linspace(0, 8, 97), [1e20, 1e30, 3e38, np.inf, np.nan]])
    x = torch.tensor([*sizes, *-sizes]).to(kind)
    program = mapping([ours for ours, _ in pairs], len(x), dtype, dtype)
    _, out = run(program, x, shape=(len(pairs), len(x)), dtype=dtype)
    expected = torch.stack([theirs(x.double()) for _, theirs in pairs]).to(kind)
    assert_close(out, expected, rtol=rtol, atol=torch.finfo(kind).tiny)


@pytest.fixture
def hip(tmp_path, monkeypatch):
    """The mock, behind a torch that reports an MI300X."""
    from tilecore_rocm import hip

    path = str(tmp_path / "libamdhip64.so")
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("mock_hip.c"), "-o", path], check=True)
    monkeypatch.setattr(hip, "of_torch", lambda: hip.Hip(path))
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch.version, "cuda", None)
    gpu = SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-", multi_processor_count=304)
    answers = {"is_available": True, "current_device": 0, "get_device_properties": gpu}
    answers |= {"device": contextlib.nullcontext(), "current_stream": SimpleNamespace(cuda_stream=0x7F12_3456_789A)}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.delenv("TILECORE_TARGET", raising=False)
    return SimpleNamespace(library=ctypes.CDLL(path), gpu=gpu, path=path)


def test_a_launch_on_the_mock(hip):
    from tilecore_rocm.hip import Hip, Loaded

    rows = T.dynamic("rows")

    @T.prim_func
    def scale(x: T.Tensor((rows, 256), "float32"), gain: T.float32, shift: T.int16):
        with T.Kernel(T.ceildiv(rows, 2), 3, threads=128) as (block, _):
            tile = T.alloc_shared((2, 256), "float32")
            T.copy(x[block * 2, 0], tile)
            for i, j in T.Parallel(2, 256):
                x[block * 2 + i, j] = tile[i, 255 - j] * gain + shift

    kernel = tilecore.compile(scale)
    assert kernel.target.name == "gfx942"
    build, x = kernel._ordinary, torch.zeros(9, 256)
    widths = re.findall(r"\.size: +(\d+)\n +\.value_kind: +(?:global_buffer|by_value)", kernel.get_sass())

    def seen(kind, name):
        return kind.in_dll(hip.library, name)

    seen(ctypes.c_int, "parameter_count").value = len(widths)
    seen(ctypes.c_int * 16, "parameter_bytes")[: len(widths)] = [*map(int, widths)]
    parameters = build.outline.program.kernels[0].parameters
    names = [each.name if isinstance(each, ir.Buffer) else ir.name_of(each) for each in parameters]

    def launch(count):
        given = {"x": x, "gain": 1.5, "shift": -2, "rows": count}
        build.module.run(dict(zip(parameters, map(given.get, names), strict=True)), torch.device("cuda", 0))

    for count in (9, 9, 0):
        launch(count)
    assert (seen(ctypes.c_int, "loads").value, seen(ctypes.c_int, "launches").value) == (1, 2)
    assert f".amdhsa_kernel {seen(ctypes.c_char * 256, 'function_name').value.decode()}\n" in kernel.get_sass()
    assert list(seen(ctypes.c_uint64 * 8, "sizes")) == [5, 3, 1, 128, 1, 1, 2048, 0x7F12_3456_789A]
    passed = dict(zip(names, seen(ctypes.c_uint64 * len(widths), "parameters"), strict=True))
    assert passed == {"x": x.data_ptr(), "gain": 0x3FC00000, "shift": 0xFFFE, "rows": 9}

    with pytest.raises(TargetError, match="hipModuleLoadData failed: invalid image"):
        Loaded(Hip(hip.path), bytes(64), [], build.outline.program, 1)
    hip.gpu.gcnArchName = "gfx90a"
    with pytest.raises(TargetError, match="scale was compiled for gfx942, which cuda:0 is not"):
        launch(9)


def test_a_test_that_needs_a_later_gpu_is_skipped(monkeypatch):
    monkeypatch.setenv("TILECORE_TARGET", "gfx942")
    marks = tilecore.testing.requires_cdna, tilecore.testing.requires_gfx950
    assert [mark.args for each in marks for mark in each.marks()] == [(False,), (True,)]


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_negative_fnuz_constants(dtype):
    @T.prim_func
    def kernel(x: T.Tensor((2, 64), dtype), out: T.Tensor((3, 2), "float32")):
        with T.Kernel(1, threads=64):
            greatest, filled = T.alloc_fragment(2, dtype), T.alloc_fragment(2, dtype)
            tile = T.alloc_fragment((2, 64), dtype)
            T.copy(x, tile)
            T.reduce_max(tile, greatest)
            T.fill(filled, -1.5)
            for i in T.Parallel(2):
                out[0, i], out[1, i], out[2, i] = greatest[i], filled[i], T.min_value(dtype)

    x = torch.tensor([[-4.0, -2] * 32, [-8, 3] * 32]).to(ir.dtype(dtype).as_torch())
    expected = [[-2, 3], [-1.5] * 2, [torch.finfo(x.dtype).min] * 2]
    assert_exact(run(kernel, x, shape=(3, 2), dtype="float32")[1], expected)
