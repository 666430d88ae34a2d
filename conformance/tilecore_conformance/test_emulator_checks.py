"""What the emulator reports of a program's own indices, and what its strict mode adds. All tensors are on the CPU."""

import pytest
import torch

import tilecore.language as T
from tilecore.errors import EmulationError
from tilecore.runtime.plugins import registry

from .harness import assert_exact, poisoned, whole

Tensor = T.Tensor((16, 32), "float32")
X = whole((16, 32), "float32")


@pytest.fixture
def run(build, target):
    if not registry().backends[target.backend].emulates(target, torch.device("cpu")):
        pytest.skip(f"{target.name} has no emulator")

    def run_(program, **settings):
        compiled = build(program, **settings)

        def call(n):
            compiled(X, out := poisoned(X.shape, "float32", "cpu"), n)
            return out

        return call

    return run_


@pytest.fixture
def strict(monkeypatch):
    monkeypatch.setenv("TILECORE_EMULATOR_STRICT", "1")


def assert_reports(call, n, problem, line):
    with pytest.raises(EmulationError, match=problem) as caught:
        call(n)
    assert "test_emulator_checks.py" in str(caught.value)
    assert line in str(caught.value)


def test_the_wrong_variable_indexes_a_fragment(run):
    @T.prim_func
    def kernel(x: Tensor, out: Tensor, n: T.int32):
        with T.Kernel(1, threads=64):
            f, m = T.alloc_fragment((16, 32), "float32"), T.alloc_fragment((16,), "float32")
            T.copy(x, f)
            T.reduce_max(f, m, dim=1)
            for i, j in T.Parallel(16, 32):
                out[i, j] = f[i, j] - m[j] if j < n else 0

    call = run(kernel)
    assert_exact(call(16), torch.cat([X[:, :16] - X.amax(1), torch.zeros(16, 16)], 1))
    assert_reports(call, 17, "out of bounds: .* index 16 along axis 0 of m, which has 16", "- m[j]")


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment, T.alloc_local])
def test_an_index_runs_into_another_row(run, allocate):
    @T.prim_func
    def kernel(x: Tensor, out: Tensor, n: T.int32):
        with T.Kernel(1, threads=1 if allocate is T.alloc_local else 32):
            tile = allocate((17, 32), "float32")
            T.clear(tile)
            for i, j in T.Parallel(16, 32):
                tile[i, j + n // 10] = x[i, j]
            for i, j in T.Parallel(16, 32):
                out[i, j] = tile[i, j + n % 10]

    call = run(kernel)
    assert_exact(call(0), X)
    assert_reports(call, 1, "index 32 along axis 1 of tile, which has 32", "= tile[i, j + n % 10]")
    assert_reports(call, 10, "index 32 along axis 1 of tile", "= x[i, j]")
    assert_reports(call, -10, "index -1 along axis 1 of tile", "= x[i, j]")


def test_a_slice_and_an_atomic_run_into_another_row(run):
    @T.prim_func
    def kernel(x: Tensor, out: Tensor, n: T.int32):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((17, 40), "float32")
            T.clear(tile)
            T.copy(x, tile[0:16, n % 10 : n % 10 + 32])
            T.atomic_add(tile[0, n // 10], 0)
            T.copy(tile[0:16, 8:40], out)

    call = run(kernel)
    assert_exact(call(398), X)
    assert_reports(call, 9, "index 40 along axis 1 of tile, which has 40", "T.copy(x, tile")
    assert_reports(call, 408, "index 40 along axis 1 of tile", "T.atomic_add")


@pytest.mark.filterwarnings("ignore::tilecore.errors.TilecoreWarning")
@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
def test_strict_mode_reports_unwritten_elements(run, strict, allocate):
    @T.prim_func
    def kernel(x: Tensor, out: Tensor, n: T.int32):
        with T.Kernel(1, threads=64):
            tile = allocate((16, 32), "int32")
            for i, j in T.Parallel(16, 32):
                if i * 32 + j != abs(n):
                    tile[i, j] = x[i, j]  # some are -1, which has the bits of poison
            if n < 0:
                for i, j in T.Parallel(16, 32):
                    tile[i, j] += 1
            T.copy(tile, out)

    call = run(kernel)
    assert_exact(call(512), X)
    assert_exact(call(-512), X + 1)
    assert_reports(call, 500, r"unwritten element: tile\[15, 20\] is read", "T.copy(tile, out)")
    assert_reports(call, -33, r"unwritten element: tile\[1, 1\] is read", "+= 1")


@pytest.mark.filterwarnings("ignore::tilecore.errors.TilecoreWarning")
def test_strict_mode_follows_products_views_and_local_arrays(run, strict):
    @T.prim_func
    def kernel(x: Tensor, out: Tensor, n: T.int32):
        with T.Kernel(1, threads=32):
            a, b = T.alloc_shared((16, 32), "float16"), T.alloc_shared((32, 32), "float16")
            c, own = T.alloc_fragment((16, 32), "float32"), T.alloc_local((2,), "float32")
            words = T.view(b, (512,), "int32")
            for i in T.Parallel(512):
                if n != 1 or i < 511:
                    words[i] = 0x3C003C00
            for k in T.Pipelined(3, num_stages=2):
                T.copy(x, a)
                T.gemm(a, b, c, clear_accum=k == 0 and n != 2)
            own[0] = 1
            if n != 3 or T.get_thread_binding() != 5:
                own[1] = 2
            for i, j in T.Parallel(16, 32):
                out[i, j] = c[i, j] * (own[1] - own[0])

    call = run(kernel)
    assert_exact(call(0), 3 * X.sum(1, keepdim=True).expand(16, 32))
    assert_reports(call, 1, r"b\[31, 30\] is read", "T.gemm")
    assert_reports(call, 2, r"c\[0, 0\] is read", "T.gemm")
    assert_reports(call, 3, r"own\[1\] is read.*\n  thread 5 ", "own[1] - own[0]")


def test_strict_mode_in_a_team_of_a_program_that_places_its_own_barriers(run, strict):
    @T.prim_func
    def kernel(x: Tensor, out: Tensor, n: T.int32):
        with T.Kernel(1, threads=64):
            tile = T.alloc_fragment((16, 32), "float32")
            if T.get_thread_binding() >= 32:
                T.copy(x, tile)
                T.copy(tile, out)
            T.sync_threads()

    assert_exact(run(kernel, pass_configs={"tl.disable_thread_storage_sync": True})(0), X)


def test_only_strict_mode_reports_guarded_accesses(run, monkeypatch):
    @T.prim_func
    def kernel(x: Tensor, out: Tensor, n: T.int32):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((16, 32), "float32")
            T.copy(x[n & 1, 0], tile)
            for i, j in T.Parallel(16, 32):
                out[i, j + (n >> 1 & 1)] = tile[i, j] + x[i, j - (n >> 2 & 1)] + (x[i, j + 8] * 0 if j < 24 else 0)
            T.atomic_add(out[n >> 3, 0], 0)

    call = run(kernel)
    assert_exact(call(1), X + torch.cat([X[1:], torch.zeros(1, 32)]))
    monkeypatch.setenv("TILECORE_EMULATOR_STRICT", "1")
    assert_exact(call(0), 2 * X)
    assert_reports(call, 1, "index 16 along axis 0 of x, which has 16", "T.copy")
    assert_reports(call, 2, "index 32 along axis 1 of out", "tile[i, j] + x")
    assert_reports(call, 4, "index -1 along axis 1 of x", "tile[i, j] + x")
    assert_reports(call, 128, "index 16 along axis 0 of out", "T.atomic_add")
