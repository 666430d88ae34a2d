"""Every name that programs use is exercised: those of the language by a conformance case, the rest by some test."""

import ast
import inspect
from pathlib import Path

import pytest

import tilecore
import tilecore.language as T
import tilecore_conformance
from tilecore.errors import ProgramError

# What TileLang's programs use beside `T`.
OF_THE_PACKAGE = """
    TensorSupplyType autotune autotuner.set_autotune_inputs cdiv compile disable_cache jit layout.make_swizzled_layout
    profiler.do_bench testing.main testing.requires_cuda testing.requires_cuda_compute_version_eq
    testing.requires_cuda_compute_version_ge testing.set_random_seed testing.torch_assert_close
    utils.tensor.torch_assert_close JITKernel autotuner.AutoTuner carver.arch.driver.get_num_sms
    contrib.nvcc.get_target_compute_version cuda.intrinsics.make_mma_swizzle_layout env.TILELANG_CACHE_DIR
    next_power_of_2 set_log_level testing.requires_package transform.simplify_prim_func utils.tensor.get_tensor_supply
    par_compile enable_cache tvm.DataType tvm.tirx.PrimExpr tvm.tirx.const tvm.tirx.decl_buffer tvm.tirx.reinterpret
    Profiler.assert_allclose Profiler.do_bench Profiler.assert_consistent JITKernel.get_kernel_source
    JITKernel.get_profiler JITKernel.run_once autotuner.AutoTuner.set_compile_args autotuner.AutoTuner.set_profile_args
""".split()
OF_RESULTS = "config latency ref_latency get_tir".split()
OF_HAND_SCHEDULING = """
    ws alloc_barrier barrier_arrive barrier_wait mbarrier_arrive mbarrier_wait_parity tma_copy wgmma_gemm wait_wgmma
    set_max_nreg ptx_cp_async cp_async_barrier_noinc fence_proxy_async mbarrier_arrive_expect_tx ptx_commit_group
    ptx_wait_group annotate_producer_reg_dealloc annotate_consumer_reg_alloc ClusterKernel alloc_cluster_barrier
    block_rank_in_cluster clc_try_cancel alloc_tmem tcgen05_gemm mma_gemm_blockscaled
    float4_e2m1_unpacked gemm_sp
""".split()


def names_used(*folders):
    """In code, as "name" and as "owner.name"."""
    trees = [ast.parse(path.read_text()) for folder in folders for path in Path(folder).rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    plain = {node.id for node in nodes if isinstance(node, ast.Name)} | {node.attr for node in attributes}
    return plain | {f"{node.value.id}.{node.attr}" for node in attributes if isinstance(node.value, ast.Name)}


def test_each_name_of_the_language_has_a_conformance_case():
    used = names_used(*tilecore_conformance.__path__)
    assert [name for name in T.__all__ if f"T.{name}" not in used and name != "fp8"] == []  # fp8 is imported


def test_each_function_of_the_language_has_a_docstring():
    things = {name: getattr(T, name) for name in T.__all__}
    assert [name for name, thing in things.items() if inspect.isfunction(thing) and not thing.__doc__] == []


def test_each_name_of_the_package_exists_and_has_a_test():
    used = names_used(*tilecore_conformance.__path__, Path(__file__).parent)
    for name in OF_THE_PACKAGE:
        assert eval(name, {}, {name.split(".")[0]: getattr(tilecore, name.split(".")[0])}) is not None
    assert [name for name in OF_THE_PACKAGE + OF_RESULTS if name.split(".")[-1] not in used] == []


@pytest.mark.parametrize("name", OF_HAND_SCHEDULING)
def test_hand_scheduling_is_refused_with_advice(name):
    with pytest.raises(ProgramError, match=f"T.{name} is not supported; (use|write|leave|expand)"):
        getattr(T, name)
