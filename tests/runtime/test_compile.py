import importlib
import logging
import os

import pytest
import torch
import tvm_ffi
from small_programs import add_to, scale

import tilecore
import tilecore.language as T
from tilecore import emulated_runs
from tilecore.errors import ArgumentError, InternalError, ProgramError, TargetError
from tilecore.runtime.options import parse_options
from tilecore.runtime.plugins import registry
from tilecore.target import Options
from tilecore_conformance.harness import assert_exact, guarded, poisoned
from tilecore_cuda_common import nvrtc
from tilecore_cuda_common.targets import cuda_target


def test_one_kernel_serves_every_size_and_alignment():
    kernel = tilecore.compile(scale(None, tile=128))
    for size, offset in (256, 0), (131, 0), (256, 1), (0, 0):
        x = guarded(torch.randn(size + offset), kernel.device)[offset:]
        for _ in range(2):
            out = poisoned(size, "float32", kernel.device)
            assert kernel(x, out) is None
            assert_exact(out, x * 2)


@pytest.mark.parametrize("way", ["tile", "elements", "with results", "stored too"])
def test_an_output_that_is_only_added_to_starts_at_zero(way, monkeypatch):
    monkeypatch.setattr(torch, "empty", lambda shape, **keywords: torch.full(shape, 7, **keywords))

    @T.prim_func
    def column_sums(x: T.Tensor((3, 32)), sums: T.Tensor(64)):
        with T.Kernel(3, threads=32) as row:
            held = T.alloc_fragment(32, "float32")
            T.copy(x[row, :], held)
            if way == "tile":
                T.atomic_add(sums[0:32], held)
            else:
                for i in T.Parallel(32):
                    T.atomic_add(sums[i], held[i], return_prev=way == "with results")
                    if way == "stored too" and row == 0:
                        sums[32 + i] = 1

    kernel, x = tilecore.compile(column_sums, out_idx=1), torch.arange(96.0).view(3, 32)
    start, rest = (7, 1.0) if way == "stored too" else (0, 0.0)
    for _ in range(2):  # the second call takes the fast path
        assert_exact(kernel(x), torch.cat([start + x.sum(0), torch.full((32,), rest)]))


def test_emulation_is_announced_once(caplog, monkeypatch):
    monkeypatch.setattr(emulated_runs._Emulation, "noticed", False)
    kernel, x = tilecore.compile(add_to), torch.zeros(64)
    with caplog.at_level(logging.WARNING, "tilecore"):
        kernel(x, 1.5), kernel(x, 1)
    assert_exact(x, torch.full((64,), 2.5))
    assert ["emulating" in message for message in caplog.messages] == [True]


def test_emulating_on_copies_writes_back_in_place():
    kernel, memory = tilecore.compile(scale()), torch.randn(204)
    expected = torch.cat([memory[:4], memory[4:] * 2])
    kernel._ordinary.module._emulate_on_copies(dict.fromkeys(kernel.prim_func.parameters, memory[4:]))
    assert_exact(memory, expected)


def test_options():
    keys = tilecore.PassConfigKey
    given = {keys.TL_DISABLE_TMA_LOWER: True, "tl.disable_warp_specialized": True, "tilecore.disable": ["clusters"]}
    given |= {"tilecore.tf32": False, keys.TL_DISABLE_THREAD_STORAGE_SYNC: True, keys.TL_DISABLE_FAST_MATH: True}
    disabled, flags = frozenset({"tma", "warp_specialization", "clusters"}), ("--use_fast_math", "-O3")
    expected = Options(True, False, False, disabled, None, flags)
    assert parse_options(given, "--use_fast_math -O3") == (expected, ["tl.disable_fast_math"])
    given = {keys.TL_DISABLE_WGMMA: True, "tl.enable_async_copy": False, keys.TL_DEVICE_COMPILE_FLAGS: ["-DN=1"]}
    expected = Options(disabled=frozenset({"wgmma", "cp_async"}), compile_flags=("-O3", "-DN=1"))
    assert parse_options(given | {keys.TL_DISABLE_VECTORIZE_256: True}, "-O3") == (
        expected,
        ["tl.disable_vectorize_256"],
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"pass_configs": {"tl.enable_fastmath": True}}, "did you mean 'tl.enable_fast_math'"),
        ({"pass_configs": {"tilecore.tf32": "no"}}, "True or False"),
        ({"pass_configs": {"tl.ptxas_register_usage_level": 11}}, "0 to 10"),
        ({"pass_configs": {"tilecore.persistent_blocks": 0}}, "1 to 65535"),
        ({"compile_flags": ["--no-such-flag"]}, "no-such-flag"),
        ({"compile_flags": ["-dlto"]}, "no machine code"),
    ],
)
def test_wrong_options_are_refused(keywords, message):
    with pytest.raises(ArgumentError, match=message):
        tilecore.compile(add_to, **keywords)


def test_what_a_kernel_shows():
    configs = {"tl.enable_aggressive_shared_memory_merge": True, "tl.ptxas_register_usage_level": 3}
    kernel = tilecore.compile(
        scale(),
        pass_configs=configs,
        compile_flags=[
            "-O3 -Xcompiler -fPIC -Xptxas -O2,-v -arch sm_80",
            "-gencode=arch=compute_75,code=sm_75 -Wno-unused",
        ],
    )
    assert "__global__" in kernel.get_kernel_source()
    assert ".entry scaled" in kernel.get_ptx()
    assert kernel.get_ir(after="trace") != kernel.get_ir()
    with pytest.raises(ArgumentError, match="the passes are trace, "):
        kernel.get_ir(after="no such pass")
    patterns = [r".*32 threads, 0 bytes of shared memory, \d+ registers, 0 bytes spilled", ".*no effect: tl.enable_agg"]
    pytest.LineMatcher(kernel.explain().splitlines()).re_match_lines(patterns)


@pytest.mark.skipif(not nvrtc.disassembler(), reason="needs nvdisasm or cuobjdump")
def test_sass():
    assert "FADD" in tilecore.compile(add_to).get_sass()


@pytest.mark.parametrize(
    ("target", "subject"), [("sm_70", "sm_70, which takes a 12.x release"), ("sm_80", "sm_80"), ("sm_90", "sm_90a")]
)
def test_a_failing_disassembler_names_the_kernels_own_architecture(target, subject, tmp_path, monkeypatch):
    tool = tmp_path / "nvdisasm"
    tool.write_text("#!/bin/sh\necho unknown format >&2\nexit 1\n")
    tool.chmod(0o700)
    monkeypatch.setenv("TILECORE_NVDISASM", str(tool))
    monkeypatch.setattr("tilecore_cuda_common.backend._capability", lambda device=None: None)  # as with no GPU
    with pytest.raises(TargetError) as caught:
        tilecore.compile(add_to, target=target).get_sass()
    assert str(caught.value) == f"{tool} cannot read this kernel for {subject}: unknown format"


def test_a_missing_disassembler_or_nvrtc_is_explained(monkeypatch):
    monkeypatch.setattr(nvrtc, "disassembler", lambda: None)
    with pytest.raises(TargetError, match="TILECORE_NVDISASM"):
        tilecore.compile(add_to).get_sass()
    with pytest.raises(TargetError, match=r"no installed NVRTC assembles sm_21.*pip install"):
        nvrtc.nvrtc_for((2, 1))
    monkeypatch.setattr(nvrtc, "installed", lambda: iter(()))
    with pytest.raises(TargetError, match="pip install 'nvidia-cuda-nvrtc>=13'"):
        nvrtc.nvrtc_for.__wrapped__((11, 0))


@pytest.mark.parametrize("number", "70 75 80 86 87 89 90a 100a 100f 103a 103f 120a 120f 121a 121f".split())
def test_every_architecture_assembles(number):
    version = (target := cuda_target(f"sm_{number}")).version
    binary = nvrtc.nvrtc_for(version).assemble("__global__ void k(int* x) { *x = 1; }", version, Options(), target)
    assert binary.cubin.startswith(b"\x7fELF")
    assert f".target sm_{number}\n" in binary.ptx


def test_a_crash_in_lowering_is_called_our_bug(monkeypatch):
    monkeypatch.setattr("tilecore.lowering.lower", lambda *args, **kwargs: {}["oops"])
    with pytest.raises(InternalError, match=r"(?s)scaled for sm_\d+ failed with KeyError.*bug in tilecore") as caught:
        tilecore.compile(scale(factor=17.0))
    assert isinstance(caught.value.__cause__, KeyError)
    with open(str(caught.value).splitlines()[1].split()[-1]) as report:
        assert "17.0" in report.read()


def test_wrong_user_cuda_is_the_users_error():
    @T.prim_func
    def main(x: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            T.import_source("__device__ int seven() { return sevn; }")
            x[0] = T.call_extern("int32", "seven")

    with pytest.raises(ProgramError, match="sevn"):
        tilecore.compile(main)


def test_par_compile():
    kernels = tilecore.par_compile([scale(factor=3.0), "no program", scale()], out_idx=-1, ignore_error=True)
    x = torch.randn(200, device=kernels[0].device)
    assert kernels[1] is None
    assert_exact(kernels[0](x), x * 3)
    assert_exact(kernels[2](x), x * 2)
    with pytest.raises(ArgumentError, match="cannot compile a str"):
        tilecore.par_compile(["no program"])


def test_tilelangs_import_paths(monkeypatch):
    from tilecore.carver.arch.driver import get_num_sms
    from tilecore.contrib import nvcc
    from tilecore.utils.tensor import torch_assert_close

    monkeypatch.setenv("TILECORE_TARGET", "sm_90")
    assert nvcc.get_target_compute_version() == "9.0"
    assert get_num_sms is tilecore.carver.arch.driver.get_num_sms and get_num_sms() > 0
    assert torch_assert_close is tilecore.testing.torch_assert_close
    assert [tilecore.math.next_power_of_2(n) for n in (0, 1, 5, 8)] == [1, 1, 8, 8]
    assert (tilecore.cdiv(7, 2), tilecore.transform.simplify_prim_func(scale)) == (4, scale)
    assert isinstance(tilecore.env.TILELANG_CACHE_DIR, str)
    assert callable(tilecore.cuda.intrinsics.make_mma_swizzle_layout)
    assert all(getattr(tilecore, name) is not None for name in tilecore.__all__)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("tilecore.utils.nothing")


def test_tilelangs_longer_paths(monkeypatch, capfd):
    from tilecore.autotuner.tuner import AutoTuner
    from tilecore.cuda.intrinsics.layout.mma_layout import make_mma_swizzle_layout
    from tilecore.profiler.bench import do_bench, suppress_stdout_stderr
    from tilecore.tileop.base import GemmWarpPolicy
    from tilecore.utils.device import get_current_device
    from tilecore.utils.target import determine_target

    monkeypatch.setenv("TILECORE_TARGET", "sm_80")
    assert (AutoTuner, do_bench) == (tilecore.autotuner.AutoTuner, tilecore.profiler.do_bench)
    assert make_mma_swizzle_layout is tilecore.cuda.intrinsics.make_mma_swizzle_layout
    assert (GemmWarpPolicy, tilecore.layout.Layout, tilecore.layout.Fragment) == (
        T.GemmWarpPolicy,
        T.Layout,
        T.Fragment,
    )
    assert (get_current_device() is None) != torch.cuda.is_available()
    assert determine_target() == "sm_80"
    assert tilecore.contrib.nvcc.get_target_compute_version(determine_target("sm_90", return_object=True)) == "9.0"
    with suppress_stdout_stderr():
        print("hidden")
        os.write(2, b"hidden")
    os.write(1, b"shown")
    assert capfd.readouterr() == ("shown", "")


def test_a_timing_script(capsys):
    script = {"testing": tilecore.testing, "skipped": lambda: 1 / 0}
    script["regression_one"] = lambda: tilecore.testing.process_func(lambda name: len(name) / 2, "one", name="abc")
    exec("testing.regression(verbose=False)", script)
    assert capsys.readouterr().out == "one: 1.5 ms\n"


def test_the_language_takes_a_librarys_own_names(monkeypatch):
    assert not hasattr(T, "gemm_of_mine")
    monkeypatch.setattr(T, "gemm_of_mine", T.gemm, raising=False)
    assert T.gemm_of_mine is T.gemm


def test_the_names_of_tvm():
    from tilecore import tvm

    buffer = tvm.tirx.decl_buffer((4, 6), "float16", name="tile")
    view = T.view(buffer, (4, 3), "int32")
    assert (str(view.dtype), [int(n) for n in view.shape], view.data.same_as(buffer.data)) == ("int32", [4, 3], True)
    assert (tvm.DataType("float4_e2m1fn").bits, isinstance(tvm.tirx.PrimExpr, type)) == (4, True)


def test_the_log_level(monkeypatch):
    monkeypatch.setattr(logger := logging.getLogger("tilecore"), "level", 0)
    tilecore.set_log_level("error")
    assert logger.level == logging.ERROR
    logger.setLevel(0)


def test_the_traced_function_of_a_factory():
    assert tilecore.jit(lambda n: scale(n)).get_tir(24).parameters[0].shape == (24,)


def test_the_installed_plugins_all_load():
    assert registry().problems == {}


def test_only_an_address_may_be_given_as_a_tensor(tmp_path):
    @T.prim_func
    def shift(source: T.ptr, target: T.int64, by: T.int64):
        with T.Kernel(4, threads=1) as i:
            T.make_tensor(target, 4, "int64")[i] = T.make_tensor(source + 8, 4, "int64")[i] + by

    kernel, x = tilecore.compile(shift, target="cpu"), torch.arange(5)
    kernel.export_library(tmp_path / "shift.so")
    for function in kernel, tvm_ffi.load_module(tmp_path / "shift.so").shift:
        function(x, out := poisoned(4, "int64", "cpu"), 4)
        assert_exact(out, [5, 6, 7, 8])
        with pytest.raises(Exception, match="by must be a whole number"):
            function(x, out, x.max())


def test_an_output_is_never_allocated_over_itself():
    pitch = T.dynamic("pitch")

    @T.prim_func
    def copy(x: T.StridedTensor((3, 4), (pitch, 1)), out: T.StridedTensor((3, 4), (pitch, 1))):
        with T.Kernel(1):
            T.copy(x, out)

    kernel = tilecore.compile(copy, out_idx=1, target="cpu")
    assert_exact(kernel(torch.ones(3, 4)), torch.ones(3, 4))
    with pytest.raises(ArgumentError, match="out would have the strides"):
        kernel(torch.ones(4).expand(3, 4))


@pytest.mark.parametrize("given", [{"tilecore.tf32": False}, {}])
def test_a_kernel_keeps_the_options_that_it_was_given(given):
    options = dict(given)
    kernel = tilecore.compile(add_to, pass_configs=options)
    options["tilecore.tf32"] = True
    assert kernel.pass_configs == given
