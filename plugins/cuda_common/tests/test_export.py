"""An exported launcher must ask of the driver exactly what the ordinary call asks, and refuse what that refuses."""

import ctypes
import importlib.util
import math
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm_ffi
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from mock_gpu import kernel, on_gpu, tensor
from small_programs import scale
from test_launch import EXPRESSIONS, A, B, views

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.errors import ArgumentError
from tilecore.lowering.planner import stream_k
from tilecore.runtime import export
from tilecore_conformance.kernels import matmul
from tilecore_cuda_common.launch import description, exported, loaded
from tilecore_cuda_common.tensor_map import LARGE_TENSOR_BIT, TensorMap

STRICT = ["-Wall", "-Wextra", "-Werror"]
EXAMPLE = Path(__file__).parents[3] / "examples" / "deployment"
CUDA_INCLUDE = Path(importlib.util.find_spec("nvidia.cuda_runtime").submodule_search_locations[0], "include")


@pytest.fixture
def library(gpu, tmp_path, monkeypatch):
    """Exports kernels and loads them, with the mock as the driver and as the allocator."""
    monkeypatch.setenv("CC", f"cc {' '.join(STRICT)} '-DTILECORE_CUDA_DRIVER=\"{gpu.path}\"'")
    set_allocator = ctypes.CDLL(None).TVMFFIEnvSetDLPackManagedTensorAllocator
    set_allocator(gpu.library.allocate, 1, None)

    def load(kernels, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.so"
        tilecore.export_library(kernels, path, **options)
        return tvm_ffi.load_module(path)

    yield load
    set_allocator(None, 1, None)
    assert gpu["allocations_alive"] == gpu.library.context_depth() == 0


@pytest.fixture
def in_c(gpu, tmp_path):
    """The same, through a C file. Its first call finds the primary context current."""

    def load(kernels, driver=gpu.path, **options):
        tilecore.export_c(kernels, tmp_path / "made.c", **options)
        flags = "-std=c99", "-pedantic", *STRICT, "-shared", "-fPIC", f'-DTILECORE_CUDA_DRIVER="{driver}"'
        subprocess.run(["cc", *flags, "made.c", "-o", "made.so", "-ldl", "-lpthread"], cwd=tmp_path, check=True)
        subprocess.run(["c++", *STRICT, "-fsyntax-only", "-x", "c++", "made.h"], cwd=tmp_path, check=True)
        made = ctypes.CDLL(str(tmp_path / "made.so"))
        made.made_error.restype = ctypes.c_char_p
        return made

    with gpu.driver.within(gpu.driver.context(0)):
        yield load


def c_call(function, *arguments):
    def converted(value):
        value = value.data_ptr() if isinstance(value, torch.Tensor) else value
        return ctypes.c_int64(value) if isinstance(value, int) else value

    return function(*map(converted, arguments))


def outcome(gpu, function, arguments):
    """The calls to the driver, or None if the call is refused, which must come before any."""
    try:
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:0"), gpu.stream):
            function(*(arguments if isinstance(function, tilecore.JITKernel) else map(on_gpu, arguments)))
    except ValueError:
        assert gpu.trace() == []
        return None
    return gpu.trace(*arguments)


def same(gpu, compiled, function, *arguments):
    expected = outcome(gpu, compiled, arguments)
    assert outcome(gpu, function, arguments) == expected
    return expected


def shifted(like):
    return torch.empty(like.numel() + 1, dtype=like.dtype)[1:].view(like.shape)


@pytest.fixture
def compare_all(gpu, library, in_c, monkeypatch):
    """For real kernels: the ordinary call, the library and the C file. A check gives the kinds of driver calls."""
    gpu.take_over_cuda()
    gpu.stream = 0x1234
    monkeypatch.setattr("tilecore_cuda_common.backend.CudaModule.launcher", lambda *_: None)  # it would take stream 0

    def prepare(kernels):
        made, from_c = library(kernels), in_c(kernels)

        def check(name, unaligned=(), **sizes):
            arguments = [2.5 if p.is_scalar() else replace(p, sizes=sizes).empty() for p in kernels[name].params]
            arguments = [shifted(each) if at in unaligned else each for at, each in enumerate(arguments)]
            calls = same(gpu, kernels[name], made[name], *arguments)
            words = [ctypes.c_float(each) if isinstance(each, float) else each for each in arguments]
            size = ctypes.c_size_t()
            assert c_call(from_c[f"{name}_workspace"], *sizes.values(), ctypes.byref(size)) == 0
            memory = torch.empty(size.value + 256, dtype=torch.uint8)
            rest = *sizes.values(), memory.data_ptr() + -memory.data_ptr() % 256, size.value, gpu.stream
            assert c_call(from_c[f"{name}_launch"], *words, *rest) == 0
            assert gpu.trace(*arguments) == calls
            return [line.split()[0] for line in calls]

        return check

    return prepare


def test_the_example(compare_all, gpu, tmp_path, monkeypatch):
    """It has tensor maps, clusters, persistent grids, and two launches with a workspace of dynamic size."""
    monkeypatch.syspath_prepend(EXAMPLE)
    scope = runpy.run_path(EXAMPLE / "kernels.py")
    kernels = {"normalize": tilecore.compile(scope["normalize"])}
    for name in "gemm", "attention":
        kernels[name] = tilecore.compile(scope[name].prim_func, pass_configs=scope[name].pass_configs)
    check = compare_all(kernels)
    for m in 4096, 7:
        assert check("gemm", m=m)[:3] == ["map"] * 3
    assert check("gemm", m=0) == []
    assert check("attention") == ["map"] * 4 + ["launch"]
    assert check("attention", range(5)) == ["launch"]
    for rows, columns in (3, 4096), (5, 1001), (1, 1):
        assert check("normalize", rows=rows, columns=columns) == ["launch"] * 2

    # The mock computes nothing, so the program in C must get as far as its checks, and find every sample wrong.
    tilecore.export_c(kernels, tmp_path / "kernels.c")
    flags = *STRICT, "-O1", "-I.", "-isystem", CUDA_INCLUDE, f'-DTILECORE_CUDA_DRIVER="{gpu.path}"'
    subprocess.run(["cc", *flags, EXAMPLE / "main.c", "kernels.c", gpu.path, "-lm", "-ldl"], cwd=tmp_path, check=True)
    done = subprocess.run([tmp_path / "a.out"], env={"MOCK_TRACE": "1"}, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("200 of 200 samples are wrong")) == (1, 3)
    assert re.search(r"^launch .* config( \d+){5} 77 ", done.stderr, re.M)  # on its stream


def test_stream_k_and_a_call_that_the_kernel_has_met(compare_all, gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(stream_k, "_LEAST_IDLE_CYCLES", 320)
    monkeypatch.setattr("tilecore.runtime.cache._enabled", False)  # its key does not know of that change
    config = {"tilecore.persistent_blocks": 4}
    split = tilecore.compile(
        matmul(T.dynamic("M"), 64, 320, tile=(64, 64, 64), threads=128, stages=8), pass_configs=config
    )
    scaled = tilecore.compile(scale(256, tile=256))
    scaled(shifted(torch.empty(256)), torch.empty(256))
    gpu.trace()
    check = compare_all({"split": split, "scaled": scaled})
    split.export_cubin(tmp_path / "split.cubin")
    assert re.search(rb"\0\w+_kernel_zeros\0", (tmp_path / "split.cubin").read_bytes())
    assert not any("fill" in check("split", M=rows) for rows in range(1, 640, 63))
    gpu.stream += 1
    assert {"fill" in check("split", M=rows) for rows in range(1, 640, 63)} == {False, True}
    assert check("scaled") == check("scaled", [0]) == check("scaled", [0, 1]) == ["launch"]


def test_split_k_takes_its_cluster_workspace_and_edge_maps_along(compare_all):
    compiled = tilecore.compile(matmul(200, 136, 16384), target="sm_90")
    assert "CTAs share each sum" in compiled.explain() and "_map_edge" in compiled.get_kernel_source()
    assert compare_all({"split": compiled})("split")[-1] == "launch"


def test_one_variant_is_launched_for_each_size(compare_all):
    compiled = tilecore.compile(matmul(T.dynamic("M"), 14336, 2048, tile=(128, 256, 64)), target="sm_90")
    assert "where M is 1 to " in compiled.explain()
    check = compare_all({"ranges": compiled})
    assert [check("ranges", M=rows).count("launch") for rows in (0, 1, 16, 17, 128, 129, 2049)] == [0] + [1] * 6


def test_every_kind_of_launch(gpu, library):
    m, n, blocks = ir.var("m"), ir.var("n", "int64"), ir.var("blocks")
    x, flags, more = tensor("x", (m, n, 8)), tensor("flags", (m + 1, 3), "int32"), tensor("more", (n,), "int4")
    rare = {"type_code": 11, "element_strides": (1, 2, 3), "interleave": 1, "l2_promotion": 3, "fills_nan": True}
    tensor_map = TensorMap("map", x, "r", x.dtype, (8, n, m), (32, n * 32), (4, 2, 3), 0, **rare)
    persistent = (blocks, x), (ir.make("min", blocks, m * 16), 1, 1)
    launches = {
        "map": [kernel((m, tensor_map))],
        "resident": [kernel(*persistent, resident_blocks=blocks, shared_bytes=60_000)],
        "pairs": [kernel(*persistent, resident_blocks=blocks, cluster=(2, 1, 1))],
        "large": [kernel(*persistent, resident_blocks=blocks, cluster=(16, 1, 1))],
        "cooperative": [kernel(*persistent, resident_blocks=blocks, cooperative=True, starts_early=True)],
        "early": [kernel((x,)), kernel((x,), (2, n - 2, m), starts_early=True, cluster=(2, 1, 1)), kernel((n,))],
        "zeroed": [kernel((more, flags)), kernel((flags, x, more), zeroed=(flags,))],
    }
    kernels = {
        name: gpu.compile((x,), *each, added=(flags, more) * (name == "zeroed")) for name, each in launches.items()
    }
    made, gpu.stream, gpu.native = library(kernels), 99, False
    for shape in (1, 2, 8), (70, 5, 8):
        for name, compiled in kernels.items():
            assert same(gpu, compiled, made[name], torch.empty(shape))
    assert same(gpu, kernels["early"], made["early"], torch.empty(1, 70_000, 8)) is None

    made["zeroed"](on_gpu(torch.empty(70, 5, 8)))
    start = ctypes.c_void_p.in_dll(gpu.library, "allocation").value
    assert (gpu.take()[0].words[:, 0] - start).tolist() == [1024, 0]  # the flags have 852 bytes
    assert gpu["allocation_bytes"] == 1024 + 256


@pytest.mark.parametrize("has_globals", [0, 1])
def test_only_the_first_stream_outside_a_graph_is_spared_the_fill(gpu, library, has_globals):
    n = ir.var("n")
    x, flags = tensor("x", (n,)), tensor("flags", (6,), "int32")
    gpu["has_globals"], gpu.native = has_globals, False
    launch = kernel((x, flags), zeroed=(flags,), zeroed_if=n > 5, left_zeroed=flags)
    compiled = gpu.compile((x,), launch, added=(flags,))
    function = library({"f": compiled})["f"]
    zeros = ctypes.addressof(ctypes.c_char.in_dll(gpu.library, "module_global"))
    calls = (7, 1, 8), (5, 0, 2), (9, 0, 8), (7, 0, 8), (0, 0, 8), (9, 1, 8), (9, 0, 2), (9, 0, 8)
    for gpu.stream, gpu["capturing"], size in calls:
        is_spared = has_globals and (gpu.stream, gpu["capturing"], size) == (9, 0, 8)
        compiled(argument := torch.empty(size))
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:0"), gpu.stream):
            function(on_gpu(argument))
        assert [each.words[1, 0] == zeros for each in gpu.take()] == [is_spared] * 2
        kinds = [line.split()[0] for line in gpu.trace()]
        assert kinds == (["fill"] * (size > 5 and not is_spared) + ["launch"]) * 2


@pytest.mark.parametrize("driver", [13010, 13020])
def test_maps_are_repaired_where_the_ordinary_call_repairs_them(gpu, library, driver):
    m = ir.var("m")
    x = tensor("x", (m, 64))
    gpu.target, gpu["capability"] = replace(gpu.target, version=(10, 0)), 100
    gpu["driver_version"], gpu["map_bits"] = driver, LARGE_TENSOR_BIT
    compiled = gpu.compile((x,), kernel((m, TensorMap("map", x, "r", x.dtype, (64, m), (256,), (8, 8), 0))))
    function = library({"f": compiled})["f"]
    for rows in 511, 512:
        compiled(a := torch.empty(rows, 64))
        function(on_gpu(a))
        ordinary, from_library = (launch.words[1].tolist() for launch in gpu.take())
        assert from_library == ordinary and bool(ordinary[1] & LARGE_TENSOR_BIT) == (rows == 512 or driver > 13010)


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_scalars_and_arithmetic(gpu, library):
    x = tensor("x", (2,))
    names = [*ir.INTEGER_TYPES, *ir.FLOAT_TYPES, "bool"]
    kernels = {name: gpu.compile((x, ir.var("s", name))) for name in names}
    for name, expr in EXPRESSIONS.items():
        kernels[f"of_{name}"] = gpu.compile((x, A, B), kernel((x,), (ir.cast(expr, "int64") + 100, 1, 1)))
    made, gpu.native = library(kernels), False
    ties = [(1 + odd * 2.0**-bits) * 2.0**power for bits in (2, 3, 4, 8, 11, 24) for odd in (1, 3) for power in (0, 3)]
    tiny = [factor * 2.0**-power for power in (2, 10, 17, 25, 134, 150) for factor in (0.9, 1, 1.1, 3, 5)]
    reals = [0.0, 0.1, 3, True, 5.1, 460, 6e4, 65520.0, 1e39, 1e300, 5e-324, math.inf, *ties, *tiny]
    for name, compiled in kernels.items():
        if name.startswith("of_"):
            for a, b in np.ndindex(7, 5):
                same(gpu, compiled, made[name], torch.empty(2), 3 * a - 8, b - 2)
        elif (dtype := ir.dtype(name)).is_float:
            for value in (*reals, *(-each for each in reals), math.nan):
                assert same(gpu, compiled, made[name], torch.empty(2), value), value
        else:
            ends = [end for end in (dtype.smallest, dtype.largest) if abs(end) < 2**63]
            assert all(same(gpu, compiled, made[name], torch.empty(2), value) for value in (*ends, 1))
            wrong = [1.0, None, "1", *[dtype.smallest - 1, dtype.largest + 1] * (dtype.bits < 64)]
            assert not any(same(gpu, compiled, made[name], torch.empty(2), value) for value in wrong)
    assert same(gpu, kernels["int64"], made["int64"], torch.empty(2), torch.empty(3)[1:])  # a T.ptr


def test_the_checks_agree_with_those_in_python(gpu, library):
    m, s, k = ir.var("m"), ir.var("s"), ir.var("k", "int8")
    x, y, z = tensor("x", (m, 4)), tensor("y", (m, 4), strides=(s, 1)), tensor("z", (2, 4))
    compiled = gpu.compile((x, y, z, k), kernel((x, y, m, s, k), (m, 1, 1)), written=[y], alignments={x: 16})
    function, memory, seen = library({"f": compiled}, in_place=[("x", "y")])["f"], torch.zeros(80), set()
    gpu.native, tensors = False, views(memory).filter(lambda view: not getattr(view, "is_meta", False))

    @settings(max_examples=400, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
    @given(st.tuples(tensors, tensors, tensors, st.sampled_from([1, 1, 1, -128, 128, 1.0])))
    @example((memory[1:9].view(2, 4), memory[12:20].view(2, 4), None, 1))
    def compare(arguments):
        calls = same(gpu, compiled, function, *arguments)
        seen.update((call.split()[11], arguments[0].data_ptr() == arguments[1].data_ptr()) for call in calls or ())

    compare()
    assert seen >= {("128", False), ("32", False), ("128", True)}  # the threads tell the variant


def test_sizes_that_are_solved_for_or_absent(gpu, library):
    m, n, s = ir.var("m"), ir.var("n"), ir.var("s")
    parameters = tensor("maybe", (m,)), tensor("sum", (m + n,)), tensor("odd", (2 * n + 1,)), tensor("unused", (s,))
    solved = gpu.compile(parameters, kernel((*parameters[1:3], m, n, s)))
    packed = tensor("packed", (m, n), "float4_e2m1fn", (s, 1))
    halves = gpu.compile((packed,), kernel((packed, m, n, s)))
    sized = gpu.compile(parameters[:1], kernel((m,), (m, 1, 1)))
    made, gpu.native, empty = library({"solved": solved, "halves": halves, "sized": sized}), False, torch.empty
    for sizes, is_right in {
        (3, 5, 5, 9): True, (None, 5, 5, None): True, (3, 5, 4, 1): False, (None, 1, 5, 1): False, (2, 5, 5, 1): False,
    }.items():  # fmt: skip
        assert bool(same(gpu, solved, made["solved"], *(size and empty(size) for size in sizes))) == is_right
    for dtype in torch.int8, torch.uint8, torch.float4_e2m1fn_x2:
        assert same(gpu, halves, made["halves"], empty(4, 8, dtype=dtype)[:, :3])
    for wrong in empty(4, 8, dtype=torch.int8)[:, ::2], empty(4, 8), empty(1, dtype=torch.int8).expand(2**31, 1):
        assert same(gpu, halves, made["halves"], wrong) is None
    assert same(gpu, sized, made["sized"], None) is None


def test_views_may_interleave_but_share_no_byte(gpu, library):
    x, y = (tensor(name, (ir.var("m"), ir.var("n")), strides=(ir.var("s"), ir.var("t"))) for name in "xy")
    compiled = gpu.compile((x, y), written=[y])
    function, memory, gpu.native = library({"f": compiled})["f"], torch.empty(6, 12), False
    for a, b in (memory[:, :6], memory[:, 6:]), (memory[:, ::2], memory[:, 1::2]), (memory[1:, 8:], memory[:, :4]):
        assert same(gpu, compiled, function, a, b) and same(gpu, compiled, function, b.T, a.T)
    numbers, random = torch.arange(200.0), np.random.default_rng(0)
    for _ in range(1500):
        a, b = (
            numbers.as_strided(*random.integers([[1], [0]], [[4], [9]], (2, 2)).tolist(), random.integers(9))
            for _ in "ab"
        )
        assert not (np.isin(a, b).any() and outcome(gpu, function, (a, b)))


def test_messages(gpu, library):
    n = ir.var("größe")
    x, y = tensor('x"%s\\', (n, 4)), tensor("y", (n,), "float16")
    compiled = gpu.compile((x, y, ir.var("k", "int8")), kernel((x, y), (1, n, 1)), written=[y])
    function, a, b = library({"f": compiled})["f"], torch.empty(3, 4), torch.empty(3).half()
    freed = torch.empty(3, 4)
    freed.untyped_storage().resize_(0)
    for arguments, message in [
        ((a, b), 'f: expected 3 arguments, outputs included (x"%s\\, y, k), got 2'),
        ((a, b.float(), 1), "y must have the dtype float16, not float32"),
        ((a, b.to(torch.float8_e5m2), 1), "y must have the dtype float16, not float8_e5m2"),
        ((a, b[:2], 1), "y must have the shape (3), not (2), with k = 1, größe = 3"),
        ((torch.empty(4, 3).T, b, 1), "must have the strides (4, 1), not (1, 3)"),
        ((a, b[None], 1), "y must have 1 dimensions, and has 2"),
        ((a, None, 1), "y must be a tensor, not None; the kernel uses it"),
        ((a, on_gpu(b, 1), 1), "y is on another device than x"),
        ((a, b, 128), "k is 128, which does not fit int8"),
        ((freed, b, 1), "has no memory"),
        ((a, a.view(torch.half).flatten()[:3], 1), "y is written, and overlaps x"),
        ((torch.empty(70_000, 4), torch.empty(70_000).half(), 1), "the grid is (1, 70000, 1), beyond the limits"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            function(*map(on_gpu, arguments))
    with pytest.raises(RuntimeError, match="it was exported for mock, and has no code for the CPU"):
        function(a, b, 1)
    assert gpu.trace() == []


def test_contexts_threads_and_failures(gpu, library):
    x = tensor("x", (ir.var("n"),), strides=(0,))
    scratch = tensor("scratch", x.shape)
    compiled = gpu.compile((x,), kernel((x, scratch)), kernel((x,), shared_bytes=5000), added=(scratch,))
    function, argument = library({"f": compiled})["f"], on_gpu(torch.empty(1))
    before = gpu["modules_loaded"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: [function(argument) for _ in range(200)], range(4)))
    assert (gpu["launch_count"], gpu["modules_loaded"] - before) == (1600, 1)
    for current, stream, is_kept in (0x100, 0, True), (0x100, 0x1234, False), (0x101, 0, False), (0x200, 0, False):
        with gpu.driver.within(current), tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:0"), stream):
            function(argument)
            used = ctypes.c_void_p.in_dll(gpu.library, "launch_context").value
            assert used == (current if is_kept else gpu.driver.context(0))  # only a green context of the device stays
    gpu.trace()
    gpu["next_status"] = 701
    with pytest.raises(RuntimeError, match="f: cuLaunchKernelEx failed with OUT_OF_RESOURCES"):
        function(argument)
    gpu["most_shared_bytes"] = 1000  # for the device that has not been met yet
    with pytest.raises(
        RuntimeError, match="needs 5000 bytes of shared memory, and this GPU, an sm_90, gives a block 1000"
    ):
        function(on_gpu(torch.empty(1), device=1))
    assert gpu["modules_loaded"] - before == 1
    with pytest.raises(MemoryError, match="from the mock"):
        function(on_gpu(torch.empty(1).expand(1 << 30)))
    assert gpu.trace() == []


def test_wrong_calls_from_c(gpu, in_c, capfd):
    n, k = ir.var("n", "int64"), ir.var("int")
    x, y, spare, scratch = tensor("x", (n, 4)), tensor("x", (n,)), tensor("NULL", (2,)), tensor("scratch", (n, n))
    compiled = gpu.compile((x, y, spare, k), kernel((x, y, scratch), (1, n // k, 1)), written=[y], added=(scratch,))
    made, a, b, size = in_c({"main": compiled}), torch.empty(20, 4), torch.empty(20), ctypes.c_size_t()
    assert (c_call(made.main_workspace, 1, 20, ctypes.byref(size)), size.value) == (0, 1792)
    right = {"x": a, "y": b, "spare": 0, "k": 1, "n": 20, "workspace": 1 << 20, "bytes": 1792, "stream": 0}
    for changes, message in [
        ({"x": 0}, "x has no memory"),
        ({"x": a.data_ptr() + 2}, "x is not aligned"),
        ({"y": a[1]}, "overlaps x"),
        ({"n": -1}, "n is -1, which is no size"),
        ({"n": 1 << 62}, "x would be too large"),
        ({"k": 0}, "divides by zero, with int = 0, n = 20"),
        ({"bytes": 1791}, "needs a workspace of 1792 bytes, and was given 1791"),
        ({"workspace": 0}, "needs a workspace of 1792 bytes, and was given 0"),
        ({"workspace": 1 << 20 | 64}, "aligned to 256"),
    ]:
        assert c_call(made.main_launch, *(right | changes).values()) == -1
        assert message in made.made_error().decode()
    assert c_call(made.main_workspace, 1, 1 << 40, ctypes.byref(size)) == c_call(made.main_workspace, 1, 1, 0) == -1
    with gpu.driver.within(0):
        assert c_call(made.main_launch, *right.values()) == -2 and b"no CUDA context" in made.made_error()
    gpu["next_status"] = 701
    assert c_call(made.main_launch, *right.values()) == 701
    assert gpu.trace() == []
    assert c_call(made.main_launch, *right.values()) == 0 and gpu.take()[0].grid == (1, 20, 1)
    assert capfd.readouterr() == ("", "")


def test_no_driver_is_an_error_of_the_first_launch(gpu, in_c):
    made = in_c({"f": gpu.compile((tensor("x", (2,)),))}, driver="no_such_driver.so")
    assert c_call(made.f_workspace, ctypes.byref(ctypes.c_size_t())) == 0
    assert c_call(made.f_launch, torch.empty(2), 0, 0, 0) == -2 and b"cannot load the CUDA driver" in made.made_error()


def test_each_gpu_gets_the_latest_code_that_it_runs(gpu, in_c):
    gpu.take_over_cuda()
    targets = {80: "sm_80", 86: "sm_86", 100: "sm_100", 120: "sm_120f"}
    kernels = [tilecore.compile(scale(tile=tile), target=name) for tile, name in targets.items()]
    made, x, out = in_c({"f": kernels}), torch.empty(200), torch.empty(200)
    expected = {tile: outcome(gpu, each, (x, out)) for tile, each in zip(targets, kernels, strict=True)}
    for gpu["capability"], chosen in {80: 80, 86: 86, 89: 86, 100: 100, 121: 120, 90: None, 103: None}.items():
        assert c_call(made.f_launch, x, out, 0, 0, 0) == (0 if chosen else -2)
        assert gpu.trace(x, out) == expected.get(chosen, [])
    assert (
        made.made_error()
        == b"f: it was exported for sm_120f, sm_100, sm_86, sm_80, and has no code for this GPU, an sm_103"
    )
    with pytest.raises(ArgumentError, match="differ in their parameters"):
        tilecore.export_c({"f": [kernels[0], tilecore.compile(scale(100), target="sm_90")]}, "never.c")


def test_what_is_declared_of_the_driver_is_what_cuda_h_declares(tmp_path):
    config = (
        "gridDimX blockDimX sharedMemBytes hStream attrs numAttrs",
        "grid block shared_bytes stream attributes attribute_count",
    )
    facts = [
        f"offsetof(CUlaunchConfig, {a}) == offsetof(tc_cuda_config, {b})"
        for a, b in zip(*map(str.split, config), strict=True)
    ]
    facts += [
        f"sizeof({a}) == sizeof(tc_cuda_{b})"
        for a, b in [("CUlaunchConfig", "config"), ("CUlaunchAttribute", "attribute"), ("CUtensorMap", "map")]
    ]
    facts += [
        f"offsetof(CUlaunchAttribute, value.{field}) == offsetof(tc_cuda_attribute, value.numbers[{at}])"
        for field, at in [
            ("clusterDim.x", 0),
            ("clusterDim.z", 2),
            ("cooperative", 0),
            ("programmaticStreamSerializationAllowed", 0),
        ]
    ]
    facts += [
        "_Alignof(CUtensorMap) <= _Alignof(tc_cuda_map)",
        f"sizeof(CUlaunchAttribute) == 8 * {loaded._ATTRIBUTE_WORDS}",
        "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT == TC_CUDA_PROCESSORS",
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR == TC_CUDA_MAJOR",
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR == TC_CUDA_MINOR",
        "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN == TC_CUDA_MOST_SHARED_BYTES",
        f"CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES == {description.FUNCTION_MOST_SHARED_BYTES}",
        f"CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED == {description.FUNCTION_LARGE_CLUSTERS}",
        f"CU_LAUNCH_ATTRIBUTE_COOPERATIVE == {description.LAUNCH_COOPERATIVE}",
        f"CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION == {description.LAUNCH_CLUSTER}",
        f"CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION == {description.LAUNCH_EARLY}",
    ]
    headers = Path(export.__file__).with_name("launcher.h"), Path(exported.__file__).with_suffix(".h")
    lines = ["#define TC_MOST_RANK 1", *(f'#include "{each}"' for each in (*headers, CUDA_INCLUDE / "cuda.h"))]
    lines += [f'static_assert({fact.replace("_Alignof", "alignof")}, "{fact}");' for fact in facts]
    (tmp_path / "facts.c").write_text(
        "\n".join(["#include <assert.h>\n#include <stdalign.h>\n#include <stddef.h>", *lines])
    )
    subprocess.run(["cc", "-fsyntax-only", tmp_path / "facts.c"], check=True)

    # Each function is the version that cuda.h means by its name, with parameters of the same sizes.
    ours = re.search(r"#define TC_CUDA_FUNCTIONS.*?[^\\]\n", headers[1].read_text(), re.S)[0]
    (tmp_path / "functions.cpp").write_text(f"""
        #include "{CUDA_INCLUDE / "cuda.h"}"
        #include <cstdint>
        struct tc_cuda_config; struct tc_cuda_map;
        template <class... A, class... B> constexpr bool alike(CUresult (*)(A...), int (*)(B...)) {{
          return ((sizeof(A) == sizeof(B)) && ...);
        }}
        #define TEXT(name) #name
        #define CHECK(f, ...) static_assert(alike(&f, (int (*)(__VA_ARGS__))0) && sizeof #f == sizeof TEXT(f));
        {ours}
        TC_CUDA_FUNCTIONS(CHECK)""")
    subprocess.run(["c++", "-std=c++17", "-fsyntax-only", tmp_path / "functions.cpp"], check=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_example_on_a_gpu():
    """The benchmark checks the values from Python, in a graph and from C before it times anything."""
    benchmark = EXAMPLE.parents[1] / "benchmarks" / "exported.py"
    output = subprocess.check_output([sys.executable, benchmark], text=True)
    assert (output.count("matches torch on cuda"), output.count(": 0 of 200 samples are wrong")) == (3, 3)
