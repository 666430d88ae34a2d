"""The conformance suite passes a right plugin that it has never heard of, and fails a wrong one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = (Path(__file__).parents[1] / "examples/plugin/tilecore_dp4a.py").read_text()
NARROW_WARPS = (Path(__file__).parent / "support/narrow_backend.py").read_text()

WRONG_LANES = """
from dataclasses import replace

from tilecore.hookspecs import hookimpl
from tilecore.plugin import Digit, Layout
from tilecore_cuda_common.targets import cuda_target
from tilecore_cuda_sm80.mma import MMA

API_VERSION = 1
REQUIRES = ("cuda_sm80",)
# Lanes run down the rows first, where the hardware's run across the columns.
SUMS = Layout((16, 8), [Digit(8, 0, 1), Digit(4, 1, 2)], [Digit(2, 1, 1), Digit(2, 0, 8)])


@hookimpl
def tilecore_targets():
    return [replace(cuda_target("sm_80"), name="mine")]


@hookimpl
def tilecore_product_strategies(target):
    def table(*arguments):
        return [replace(row, c=SUMS, cycles=1) for row in MMA.instructions(*arguments)]

    return [replace(MMA, name="mine", instructions=table)]
"""

OPERATION = """
from tilecore import ir, operations
from tilecore.hookspecs import hookimpl

API_VERSION = 1
REQUIRES = ("cuda_sm80", "cpu")


def store_lane_count(place):
    at = operations.pointer(place, "w", "the place of T.store_lane_count")
    operations.native("T.store_lane_count", "cp.async", [ir.Store(at.buffer, at.indices, ir.const(32))])


@hookimpl
def tilecore_operations():
    return {"store_lane_count": store_lane_count}
"""

USES_THE_OPERATION = """import torch
import tilecore
import tilecore.language as T

@T.prim_func
def kernel(out: T.Tensor(4, "int32")):
    with T.Kernel(4, threads=1) as block:
        T.store_lane_count(out[block])

tilecore.compile(kernel, target="sm_80")(out := torch.full((4,), -1, dtype=torch.int32))
print(out.tolist())
tilecore.compile(kernel, target="cpu")
"""

SHUFFLES = """import tilecore
import tilecore.language as T

@T.prim_func
def kernel(out: T.Tensor(32, "int32")):
    with T.Kernel(1, threads=32):
        lane = T.get_thread_binding()
        out[lane] = T.shfl_xor(lane, 16)

tilecore.compile(kernel, target="lanes16")
"""


def run_with_plugin(folder, source, *command):
    (folder / "mine.py").write_text(source)
    (info := folder / "mine-1.dist-info").mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tilecore]\nmine = mine\n")
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths, "TILECORE_PLUGINS": "mine", "TILECORE_TARGET": ""}
    return subprocess.run([sys.executable, *command], cwd=folder, env=environment, capture_output=True, text=True)


def test_a_wrong_lane_map_fails(tmp_path):
    cases = "test_dtypes and bfloat16 and gemm"
    done = run_with_plugin(tmp_path, WRONG_LANES, "-m", "tilecore", "conformance", "-q", "-k", cases)
    assert done.returncode == 1
    assert "elements are wrong" in done.stdout
    assert "2 FAILED" in done.stdout


def test_the_example_is_chosen_and_right(tmp_path):
    script = """if True:
        import tilecore
        from tilecore_conformance.test_gemm import check
        print(check(tilecore.compile, "cpu", 128, 32, 64, ("int8", "int8"), "int32").explain())
    """
    done = run_with_plugin(tmp_path, EXAMPLE, "-c", script)
    assert "128x32x64 by dot4" in done.stdout, done.stderr


def test_a_plugin_adds_an_operation_which_other_targets_refuse(tmp_path):
    (tmp_path / "program.py").write_text(USES_THE_OPERATION)
    done = run_with_plugin(tmp_path, OPERATION, "program.py")
    assert done.stdout == "[32, 32, 32, 32]\n", done.stderr
    refusal = done.stderr[done.stderr.rindex("Error: ") :]
    assert all(part in refusal for part in ("program.py:8", "T.store_lane_count", "cpu"))


@pytest.mark.parametrize("target", ["lanes8", "lanes16"])
def test_a_back_end_with_narrow_warps_conforms(tmp_path, target):
    cases = "test_reductions or test_barriers or test_lanes or test_emulator_checks"
    done = run_with_plugin(tmp_path, NARROW_WARPS, "-m", "tilecore", "conformance", "--target", target, "-k", cases)
    assert done.returncode == 0, done.stdout
    assert re.search(r"reductions +\d+ emulated\n", done.stdout)


def test_narrow_warps_refuse_a_shuffle_of_the_language(tmp_path):
    (tmp_path / "program.py").write_text(SHUFFLES)
    errors = run_with_plugin(tmp_path, NARROW_WARPS, "program.py").stderr
    refusal = errors[errors.rindex("Error: ") :]
    assert all(part in refusal for part in ("program.py:8", "32 lanes", "a warp of 16"))
