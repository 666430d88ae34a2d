"""Where the assembler reports spills or serial products, plainer plans are tried, and the best is kept."""

from dataclasses import replace

import pytest
import torch

import tilecore
import tilecore.language as T
from tilecore import lowering
from tilecore.backend import Shortfall
from tilecore.errors import InternalError
from tilecore.lowered import FALLBACKS
from tilecore.runtime.plugins import registry
from tilecore.target import Options
from tilecore_conformance.harness import assert_exact, poisoned, whole
from tilecore_conformance.kernels import attention, check_attention, matmul, weighted_rows
from tilecore_cuda_common.backend import CudaModule

SIZES = 1, 256, 64, False
OF_OTHER_KERNELS = (
    "fragments_in_place",
    "loads_in_place",
    "masks_in_place",
    "tiles_in_shared",
    "second_wave",
    "second_cta",
    "third_cta",
)


def compiled(monkeypatch, reports, *disabled, rows=64, keys=96):
    """The assembler's report is that for the first key of `reports` which the plan has fallen back on."""

    def shortfalls(module):
        (taken,) = module._outline.fallbacks
        return [next((reports[name] for name in taken if name in reports), reports[None])]

    monkeypatch.setattr(CudaModule, "shortfalls", shortfalls)
    monkeypatch.setattr("tilecore.runtime.cache._enabled", False)
    program, disabled = attention(*SIZES, tq=rows, tk=keys, threads=2 * rows), ["one_wave", *disabled]
    configs = {"tilecore.disable": disabled, "tilecore.persistent_blocks": 1}
    return tilecore.compile(program, target="sm_90", pass_configs=configs)


@pytest.mark.parametrize("name", [name for name in FALLBACKS if name not in OF_OTHER_KERNELS])
def test_the_plan_that_cures_is_kept_and_is_right(monkeypatch, name):
    rows = 128 if name == "tiles_in_order" else 64  # tiles overlap only with two warpgroups
    keys = 64 if name == "fewer_ctas" else 96  # four warpgroups fit an SM only with small tiles
    kernel = compiled(monkeypatch, {None: Shortfall(400, True), name: Shortfall()}, rows=rows, keys=keys)
    check_attention(kernel, kernel.device, *SIZES)
    assert kernel._ordinary.outline.fallbacks == ((name,),) and "  registers: " in kernel.explain()


@pytest.mark.parametrize(
    ("reports", "disabled"),
    [
        ({None: Shortfall(16), "one_cta": Shortfall()}, []),
        ({None: Shortfall(400), "one_cta": Shortfall(380)}, []),
        ({None: Shortfall(400), "one_cta": Shortfall()}, ["reassemble"]),
    ],
    ids=["few spills", "little gain", "turned off"],
)
def test_the_first_plan_stays(monkeypatch, reports, disabled):
    assert "for the assembler's sake" not in compiled(monkeypatch, reports, *disabled).explain()


def test_a_fragment_that_spills_is_loaded_in_place(monkeypatch):
    monkeypatch.setattr(
        CudaModule,
        "shortfalls",
        lambda module: [Shortfall(400 * ("fragments_in_place" not in module._outline.fallbacks[0]))],
    )
    monkeypatch.setattr("tilecore.runtime.cache._enabled", False)
    text = tilecore.compile(weighted_rows(3), target="sm_80", pass_configs={"tilecore.disable": ["one_wave"]}).explain()
    assert "nothing is loaded into registers an iteration ahead" in text and "the load of x does not run ahead" in text


def test_a_tile_that_spills_goes_back_to_shared_memory(monkeypatch):
    @T.prim_func
    def squares(x: T.Tensor((4, 128), "float32"), out: T.Tensor(4, "float32")):
        with T.Kernel(1, threads=128):
            held, sums = T.alloc_fragment((4, 128), "float32"), T.alloc_fragment(4, "float32")
            tile = T.alloc_shared((4, 128), "float32")
            T.copy(x, held)
            T.copy(held, tile)
            T.reduce_sum(tile, sums)
            T.copy(sums, out)

    monkeypatch.setattr("tilecore.runtime.cache._enabled", False)
    assert "tile tile is kept" in tilecore.compile(squares, target="sm_80").explain()
    monkeypatch.setattr(CudaModule, "shortfalls", lambda module: [Shortfall(400 * (not module._outline.fallbacks[0]))])
    text = tilecore.compile(squares, target="sm_80").explain()
    assert "no shared tile is kept in registers" in text and "tile tile is kept" not in text


def test_loads_that_spill_stay_under_their_mask(monkeypatch):
    @T.prim_func
    def scaled(scale: T.Tensor(64, "float32"), rows: T.int32, out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            held = T.alloc_fragment((64, 64), "float32")
            for i, j in T.Parallel(64, 64):
                held[i, j] = scale[i] * j if i < rows else 0
            T.copy(held, out)

    monkeypatch.setattr("tilecore.runtime.cache._enabled", False)
    assert "scale_held" in tilecore.compile(scaled, target="sm_80").get_kernel_source()
    monkeypatch.setattr(CudaModule, "shortfalls", lambda module: [Shortfall(40 * (not module._outline.fallbacks[0]))])
    kernel, scale = tilecore.compile(scaled, target="sm_80"), whole((64,), "float32")
    kernel(scale, 50, out := poisoned((64, 64), "float32", "cpu"))
    assert_exact(out, (scale * (torch.arange(64) < 50))[:, None] * torch.arange(64))
    assert "scale_held" not in kernel.get_kernel_source()


def test_an_exponential_goes_back_under_its_mask_if_products_would_be_serial(monkeypatch):
    @T.prim_func
    def powers(out: T.Tensor((16, 16), "float32")):
        with T.Kernel(1, threads=64):
            for i, j in T.Parallel(16, 16):
                out[i, j] = T.exp2(T.cast(j, "float32")) if j <= i else 0

    monkeypatch.setattr("tilecore.runtime.cache._enabled", False)
    assert "unmasked" in tilecore.compile(powers, target="sm_90").get_kernel_source()
    monkeypatch.setattr(CudaModule, "shortfalls", lambda module: [Shortfall(0, not module._outline.fallbacks[0])])
    kernel = tilecore.compile(powers, target="sm_90")
    kernel(out := poisoned((16, 16), "float32", "cpu"))
    assert_exact(out, torch.arange(16.0).exp2().expand(16, 16).tril())
    assert "unmasked" not in kernel.get_kernel_source()


def row_sums(blocks):
    @T.prim_func
    def sums(x: T.Tensor((blocks, 512), "float32"), out: T.Tensor(blocks, "float32")):
        with T.Kernel(blocks, threads=512) as block:
            row, total = T.alloc_fragment(512, "float32"), T.alloc_fragment(1, "float32")
            T.copy(x[block, :], row)
            T.reduce_sum(row, total)
            out[block] = total[0]

    return sums


@pytest.mark.parametrize(
    ("blocks", "first", "second", "bounds"),
    [
        (T.dynamic("rows"), Shortfall(registers=72), Shortfall(8, registers=64), "512, 2"),
        (T.dynamic("rows"), Shortfall(registers=48), Shortfall(registers=40), "512, 3"),
        (T.dynamic("rows"), Shortfall(registers=72), Shortfall(64, registers=64), "512"),
        (T.dynamic("rows"), Shortfall(registers=72), None, "512"),
        (T.dynamic("rows"), Shortfall(registers=120), Shortfall(registers=64), "512"),
        (4, Shortfall(registers=72), Shortfall(registers=64), "512, 1"),
        (200, Shortfall(40, registers=64), Shortfall(registers=128), "512, 1"),
    ],
    ids=["a second", "a third", "it spills", "it is rejected", "far too many", "a small grid", "one wave that spills"],
)
def test_a_few_registers_are_traded_for_another_cta(monkeypatch, blocks, first, second, bounds):
    def shortfalls(module):
        if module._outline.fallbacks[0] and second is None:
            raise InternalError("too few registers")
        return [second if module._outline.fallbacks[0] else first]

    monkeypatch.setattr(CudaModule, "shortfalls", shortfalls)
    monkeypatch.setattr("tilecore.runtime.cache._enabled", False)
    kernel, rows = tilecore.compile(row_sums(blocks), target="sm_90"), blocks if isinstance(blocks, int) else 3
    x, out = whole((rows, 512), "float32"), poisoned(rows, "float32", "cpu")
    kernel(x, out)
    assert_exact(out, x.sum(1))
    assert f"__launch_bounds__({bounds})" in kernel.get_kernel_source()


def test_the_checked_lowering_gives_each_kernel_its_own_fallbacks(monkeypatch):
    """The first kernel has variants, and the second an index that the emulator must check."""

    @T.prim_func
    def look_up(table: T.Tensor((64,), "int32"), found: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((64,), "int32")
            T.copy(table, tile)
            found[T.get_thread_binding()] = tile[table[T.get_thread_binding()]]

    first = matmul(T.dynamic("rows"), 1024, 4096)
    both = replace(first, parameters=first.parameters + look_up.parameters, kernels=first.kernels + look_up.kernels)
    setting = both, registry().resolve("sm_90"), Options(), registry().hooks
    count = len(lowering.lower(*setting).fallbacks)
    fallbacks = (("early_waits",), ("one_cta",), *[()] * (count - 3), ("more_threads",))
    lowered, taken, lower_kernel = lowering.lower(*setting, fallbacks=fallbacks), [], lowering._lower_kernel
    monkeypatch.setattr(lowering, "_lower_kernel", lambda first: taken.append(first.fallbacks) or lower_kernel(first))
    assert len(lowered.checked(False).program.kernels) == count
    assert tuple(taken[:count]) == lowered.fallbacks == fallbacks
