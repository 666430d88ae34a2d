"""Spoil what a pass makes, and the layout checker or the emulator objects."""

from dataclasses import replace

import pytest

import tilecore
from tilecore import ir
from tilecore.errors import EmulationError, InternalError
from tilecore.layout.fragment import Layout
from tilecore.lowering.passes import PASSES
from tilecore.runtime import cache
from tilecore_conformance.generator.policies import forcing
from tilecore_conformance.kernels import check_matmul, check_softmax, matmul, softmax

SIZES = 256, 256, 256


@pytest.fixture
def spoil(monkeypatch):
    monkeypatch.setattr(cache, "_enabled", False)

    def spoil(after, change):
        step = PASSES[after]
        monkeypatch.setitem(PASSES, after, lambda kernel, context: change(step(kernel, context), context))

    return spoil


def without(is_dropped):
    def change(kernel, context):
        body = ir.rewrite(kernel.body, lambda stmt: [] if is_dropped(stmt) else None)
        assert body != kernel.body
        return replace(kernel, body=body)

    return change


def test_a_corrupt_layout(spoil):
    def swap_thread_and_slot_digits(kernel, context):
        fragment = next(each for each in context.layouts if each.name == "values")
        old = context.layouts[fragment]
        context.layouts[fragment] = Layout.from_threads(old.shape, [replace(old.thread[0], stride=1)])
        return kernel

    spoil("infer_layouts", swap_thread_and_slot_digits)
    with pytest.raises(InternalError, match=r"elements of values that they do not hold|misses some of its holders"):
        tilecore.compile(softmax(2, 2048), target="sm_90")


def test_a_dropped_barrier(spoil):
    spoil("place_barriers", without(lambda stmt: isinstance(stmt, ir.Barrier)))
    with pytest.raises(EmulationError, match=r"(?s)race on .*kernels.py:\d+.*kernels.py:\d+"):
        check_softmax(tilecore.compile(softmax(2, 2048), target="sm_90"), "cpu", 2, 2048)


@pytest.mark.parametrize(
    ("target", "instruction", "report"),
    [
        ("sm_80", "copy_async_wait", "with no wait between them"),
        ("sm_90", "wgmma_wait", "with no wait between them"),
        ("sm_90", "wgmma_fence", "no fence"),
        ("sm_90", "fence_proxy_async", "fence"),
        ("sm_90", "tma_store_wait", "a wait is missing"),
        ("sm_90", "barrier_arrive_remote", "deadlock"),
        ("sm_100", "tcgen05_commit_to_pair", "deadlock"),
        ("sm_100", "tensor_memory_free", "without freeing"),
        ("sm_100", "tcgen05_fence", "after_thread_sync"),
    ],
)
def test_a_dropped_instruction(spoil, target, instruction, report):
    spoil("lower_signals", without(lambda stmt: isinstance(stmt, ir.Call) and stmt.name == instruction))
    with forcing(["multicast"]):
        configs = {"tilecore.disable": ["retile"]}
        kernel = tilecore.compile(matmul(*SIZES, tile=(128, 128, 32)), target=target, pass_configs=configs)
    with pytest.raises(EmulationError, match=report):
        check_matmul(kernel, "cpu", *SIZES)


def test_a_dropped_fence_before_a_barrier(spoil):
    spoil("lower_signals", without(lambda stmt: isinstance(stmt, ir.Call) and stmt.constants == ("before",)))
    kernel = tilecore.compile(matmul(*SIZES, tile=(128, 128, 32)), target="sm_100")
    with pytest.raises(EmulationError, match="before_thread_sync"):
        check_matmul(kernel, "cpu", *SIZES)
