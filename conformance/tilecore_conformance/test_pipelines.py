"""The number of stages, and whichever schedule a target has, never change a result."""

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, guarded, poisoned, whole
from .kernels import attention, check_attention, check_matmul, matmul, weighted_rows

smoke = pytest.mark.smoke


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        pytest.param((256, 384, 136), {"tile": (128, 128, 32)}, marks=smoke, id="pairs"),
        pytest.param((500, 250, 136), {"tile": (128, 128, 64)}, id="fours"),
        pytest.param((0, 128, 64), {}, id="empty"),
        pytest.param((300, 520, 72), {"tile": (128, 256, 32), "stages": 2}, id="ragged"),
        pytest.param((130, 70, 100), {"tile": (64, 64, 32), "threads": 128, "stages": 4}, id="unaligned"),
        pytest.param((130, 71, 33), {"tile": (64, 64, 32), "threads": 128}, id="odd"),
        pytest.param((512, 200, 64), {"tile": (128, 64, 32), "threads": 128, "staged": False}, id="direct"),
        pytest.param((256, 96, 96), {"tile": (64, 32, 32), "threads": 128, "stages": 1}, id="one stage"),
        pytest.param((96, 96, 96), {"tile": (32, 32, 16), "threads": 64}, id="small"),
    ],
)
def test_matmul(build, device, sizes, options):
    check_matmul(build(matmul(*sizes, **options)), device, *sizes)


@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [("float8_e4m3fn", "bfloat16"), ("int8", "int32"), ("float32", "float32")]
)
@pytest.mark.parametrize("staged", [False, True])
def test_matmul_dtypes(build, device, dtype, out_dtype, staged):
    program = matmul(200, 136, 160, dtype, (128, 64, 32), staged=staged, out_dtype=out_dtype)
    check_matmul(build(program), device, 200, 136, 160, dtype, out_dtype)


def test_matmul_with_dynamic_sizes(build, device):
    kernel = build(matmul(*T.dynamic("M N K"), tile=(64, 64, 32), threads=128))
    for sizes in (70, 200, 136), (1, 8, 8), (65, 66, 67), (64, 64, 0):
        check_matmul(kernel, device, *sizes)


@pytest.mark.parametrize(
    ("length", "causal", "options"),
    [
        pytest.param(256, True, {}, marks=smoke),
        (512, False, {}),
        (200, False, {"tq": 64, "threads": 128}),
        (330, True, {"tk": 128, "stages": 1}),
        (384, True, {"tq": 192, "threads": 384}),
    ],
)
def test_attention(build, device, length, causal, options):
    check_attention(build(attention(2, length, 32, causal, **options)), device, 2, length, 32, causal)


@pytest.mark.parametrize("stages", [0, 1, 2, 4])
def test_a_tile_carried_between_iterations(build, device, stages):
    @T.prim_func
    def kernel(x: T.Tensor((6, 256), "int32"), out: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=128):
            tile, acc = T.alloc_shared((256,), "int32"), T.alloc_fragment((256,), "int32")
            T.copy(x[5, :], tile)
            T.clear(acc)
            for step in T.Pipelined(5, num_stages=stages):
                for i in T.Parallel(256):
                    acc[i] += (step + 1) * tile[255 - i]
                if step != 2:
                    T.copy(x[step, :], tile)
            T.copy(acc, out)

    x, out = whole((6, 256), "int32", 1000), poisoned(256, "int32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, sum((step + 1) * x[row].flip(0) for step, row in enumerate([5, 0, 1, 1, 3])))


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_conditional_copies_in_nested_loops_with_run_time_trips(build, device, stages):
    @T.prim_func
    def kernel(
        x: T.Tensor((8, 16, 32), "int32"), rows: T.Tensor(6, "int32"), out: T.Tensor((2, 32, 16), "int32"), n: T.int32
    ):
        with T.Kernel(1, threads=128):
            outer, inner = T.alloc_shared((16, 32), "int32"), T.alloc_shared((16, 32), "int32")
            acc = T.alloc_fragment((32, 16), "int32")
            for half in T.Pipelined(2, num_stages=2):
                T.copy(x[6 + half, :, :], outer)
                T.clear(acc)
                for step in T.Pipelined(n, num_stages=stages):
                    row = rows[step]
                    if row >= 0:
                        T.copy(x[row, :, :], inner)
                        for i, j in T.Parallel(32, 16):
                            acc[i, j] += inner[j, i] * outer[j, i]
                T.copy(acc, out[half, :, :])

    x, rows, compiled = whole((8, 16, 32), "int32", 100), torch.tensor([4, -1, 0, 2, -1, 5]).int(), build(kernel)
    for n in range(7):
        out = poisoned((2, 32, 16), "int32", device)
        compiled(guarded(x, device), guarded(rows, device), out, n)
        assert_exact(out, (x[rows[:n][rows[:n] >= 0].long()].sum(0) * x[6:]).mT)


def test_an_inner_loop_whose_trips_follow_the_outer_one(build, device):
    @T.prim_func
    def kernel(a: T.Tensor((128, 96), "float16"), out: T.Tensor((128, 128))):
        with T.Kernel(1, threads=128):
            tile, acc = T.alloc_shared((128, 32), "float16"), T.alloc_fragment((128, 128), "float32")
            T.clear(acc)
            for outer in T.serial(7):
                for step in T.Pipelined(outer % 4, num_stages=2):
                    T.copy(a[0, step * 32], tile)
                    T.gemm(tile, tile, acc, transpose_B=True)
            T.copy(acc, out)

    a, out = whole((128, 96), "float16"), poisoned((128, 128), "float32", device)
    build(kernel)(guarded(a, device), out)
    assert_exact(out, sum(a[:, : n % 4 * 32].double() @ a[:, : n % 4 * 32].double().T for n in range(7)))


def test_a_loop_that_loads_what_it_has_stored(build, device):
    @T.prim_func
    def kernel(chain: T.Tensor((5, 128), "int32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((128,), "int32")
            for step in T.Pipelined(4, num_stages=3):
                T.copy(chain[step, :], tile)
                for i in T.Parallel(128):
                    chain[step + 1, i] = tile[127 - i] + i

    expected = whole((5, 128), "int32", 1000)
    chain = guarded(expected, device)
    build(kernel)(chain)
    for step in range(4):
        expected[step + 1] = expected[step].flip(0) + torch.arange(128)
    assert_exact(chain, expected)


@pytest.mark.parametrize("stages", [1, 2])
def test_two_products_that_read_one_tile(build, device, stages):
    @T.prim_func
    def kernel(q: T.Tensor((64, 32), "float16"), kv: T.Tensor((96, 32), "float16"), out: T.Tensor((64, 32))):
        with T.Kernel(1, threads=128):
            queries, tile = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            scores, acc = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((64, 32), "float32")
            weights = T.alloc_fragment((64, 32), "float16")
            T.copy(q, queries)
            T.clear(acc)
            for step in T.Pipelined(3, num_stages=stages):
                T.copy(kv[step * 32, 0], tile)
                T.gemm(queries, tile, scores, transpose_B=True, clear_accum=True)
                T.copy(scores, weights)
                T.gemm(weights, tile, acc)
            T.copy(acc, out)

    q, kv = (torch.randint(-2, 3, (rows, 32), generator=torch.Generator().manual_seed(rows)) for rows in (64, 96))
    out = poisoned((64, 32), "float32", device)
    build(kernel)(guarded(q.half(), device), guarded(kv.half(), device), out)
    assert_exact(out, q @ kv.T @ kv)


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("threads", [128, 256])
def test_a_last_product_that_needs_nothing_of_the_work_before_it(build, device, stages, threads):
    """It can stay in flight into the next iteration, but its tile must be released before the producer needs that."""
    rows = threads // 2

    @T.prim_func
    def kernel(
        x: T.Tensor((rows, 32), "float16"), w: T.Tensor((5, 2, 32, 32), "float16"), out: T.Tensor((2, rows, 32))
    ):
        with T.Kernel(1, threads=threads):
            xs = T.alloc_shared((rows, 32), "float16")
            gate, up = (T.alloc_shared((32, 32), "float16") for _ in range(2))
            part, squares, total = (T.alloc_fragment((rows, 32), "float32") for _ in range(3))
            T.copy(x, xs)
            T.clear(squares)
            T.clear(total)
            for step in T.Pipelined(5, num_stages=stages):
                T.copy(w[step, 0, :, :], gate)
                T.gemm(xs, gate, part, clear_accum=True)
                for i, j in T.Parallel(rows, 32):
                    squares[i, j] += part[i, j] * part[i, j]
                T.copy(w[step, 1, :, :], up)
                T.gemm(xs, up, total)
            T.copy(squares, out[0, :, :])
            T.copy(total, out[1, :, :])

    x, w = whole((rows, 32), "float16"), whole((5, 2, 32, 32), "float16", seed=1)
    out, products = poisoned((2, rows, 32), "float32", device), x.double() @ w.double()
    build(kernel)(guarded(x, device), guarded(w, device), out)
    assert_exact(out, torch.stack([products[:, 0].square().sum(0), products[:, 1].sum(0)]))


@pytest.mark.parametrize("stages", [2, 3])
def test_a_pipelined_loop_in_a_while_loop_that_computes_its_start(build, device, target, stages):
    @T.prim_func
    def kernel(x: T.Tensor((12, 256), "int32"), out: T.Tensor(256, "int32")):
        with T.Kernel(1, threads=128):
            tile, acc = T.alloc_shared(256, "int32"), T.alloc_fragment(256, "int32")
            count = T.alloc_var("int32", 1)
            T.clear(acc)
            while count < 9:
                start = count
                for step in T.Pipelined(4, num_stages=stages):
                    T.copy(x[start + step, :], tile)
                    for i in T.Parallel(256):
                        acc[i] += tile[255 - i] * (step + 1)
                count *= 2
            T.copy(acc, out)

    x, out = whole((12, 256), "int32", 1000), poisoned(256, "int32", device)
    compiled = build(kernel, pass_configs={"tilecore.disable": ["deepen"]})
    compiled(guarded(x, device), out)
    assert_exact(out, sum(x[start + step].flip(0) * (step + 1) for start in (1, 2, 4, 8) for step in range(4)))
    assert "cp.async" not in target.features or f"cp.async loads tile, {stages} deep" in compiled.explain()


ADD_ROW = """
__device__ void add_row(const int* row, int* sums) {
  for (int i = threadIdx.x; i < 512; i += blockDim.x) sums[i] += row[i];
  __syncthreads();
}
"""


@pytest.mark.needs("extern")
def test_the_users_own_code_sees_the_block_that_the_program_asked_for(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((6, 512), "int32"), out: T.Tensor(512, "int32")):
        with T.Kernel(1, threads=128, prelude=ADD_ROW):
            row, sums = T.alloc_shared(512, "int32"), T.alloc_shared(512, "int32")
            T.clear(sums)
            for step in T.Pipelined(6, num_stages=2):
                T.copy(x[step, :], row)
                T.call_extern("void", "add_row", T.access_ptr(row, "r"), T.access_ptr(sums, "rw"))
            T.copy(sums, out)

    x, out = torch.arange(6 * 512, dtype=torch.int32).view(6, 512), poisoned(512, "int32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, x.sum(0))


def test_each_iteration_loads_from_another_raw_address(build, device):
    @T.prim_func
    def kernel(table: T.Tensor(4, T.ptr), out: T.Tensor(256, "int32")):
        with T.Kernel(1, threads=128):
            tile, acc = T.alloc_shared(256, "int32"), T.alloc_fragment(256, "int32")
            T.clear(acc)
            for step in T.Pipelined(4, num_stages=2):
                T.copy(T.make_tensor(table[step], 256, "int32"), tile)
                for i in T.Parallel(256):
                    acc[i] += tile[255 - i] * (step + 1)
            T.copy(acc, out)

    x = torch.arange(1024, dtype=torch.int32).view(4, 256)
    rows, out = [guarded(row, device) for row in x], poisoned(256, "int32", device)
    build(kernel)(torch.tensor([row.data_ptr() for row in rows], device=device), out)
    assert_exact(out, (x.flip(1) * torch.arange(1, 5)[:, None]).sum(0))


def scatter_products(rows, dtype, way="tile", steps=3):
    """out[n] += x[block] @ w[n].T for each n, by three blocks."""
    operands, sums = ("int8", "int32") if dtype == "int32" else ("float16", "float32")

    @T.prim_func
    def kernel(
        x: T.Tensor((3, 128, 64), operands),
        w: T.Tensor((steps, 128, 64), operands),
        out: T.Tensor((steps, rows, 128), dtype),
        done: T.Tensor((1,), "int32"),
    ):
        with T.Kernel(3, threads=256) as block:
            xs, ws = T.alloc_shared((128, 64), operands), T.alloc_shared((128, 64), operands)
            part = T.alloc_fragment((128, 128), sums)
            T.copy(x[block, 0, 0], xs)
            for n in T.Pipelined(steps - block if way == "uneven" else steps, num_stages=2):
                T.copy(w[n, 0, 0], ws)
                T.gemm(xs, ws, part, transpose_B=True, clear_accum=True)
                if way in ("tile", "uneven", "signal"):
                    T.atomic_add(out[n, 0, 0], part)
                else:
                    for i, j in T.Parallel(128, 128):
                        place = {"loop": (i, j), "transposed": (j, i), "reversed": (127 - i, j), "folded": (i // 2, j)}
                        T.atomic_add(out[n, *place[way]], part[i, j])
            if way == "signal":
                T.atomic_add(done[0], 1, memory_order="release")

    return kernel


@pytest.mark.parametrize(
    ("rows", "dtype", "way"),
    [
        *((100, dtype, "tile") for dtype in ("float32", "float16", "bfloat16", "int32")),
        *((128, "float32", way) for way in ("loop", "uneven", "transposed", "reversed", "folded", "signal")),
    ],
)
def test_products_are_added_to_a_tensor_in_each_iteration(build, device, target, rows, dtype, way):
    operands = "int8" if dtype == "int32" else "float16"
    x, w = whole((3, 128, 64), operands, 1), whole((3, 128, 64), operands, 1, seed=1)
    start = whole((3, rows, 128), dtype)
    parts = torch.einsum("bik,njk->bnij", x.double(), w.double())
    if way == "uneven":
        parts *= (torch.arange(3) < 3 - torch.arange(3)[:, None])[..., None, None]
    total = parts.sum(0)
    folded = torch.nn.functional.pad(total.view(3, 64, 2, 128).sum(2), (0, 0, 0, 64))
    total = {"transposed": total.mT, "reversed": total.flip(1), "folded": folded}.get(way, total)
    kernel, out = build(scatter_products(rows, dtype, way)), guarded(start, device)
    kernel(guarded(x, device), guarded(w, device), out, guarded(torch.zeros(1, dtype=torch.int32), device))
    assert_exact(out, start + total[:, :rows])
    if "wgmma" in target.features:
        assert ("adds its own rows" in kernel.explain()) == (way in ("tile", "loop", "uneven"))


@pytest.mark.parametrize("updates", [False, True])
@pytest.mark.parametrize(("step", "sign"), [(1, "tile and weights_staged"), (3, "x runs one iteration ahead")])
def test_a_small_load_into_a_fragment_runs_ahead(build, device, target, step, sign, updates):
    kernel = build(weighted_rows(step, updates), pass_configs={"tilecore.disable": ["warp_specialization"]})
    for columns in 0, 8, 128, 200:
        a, x, out = whole((32, columns), "int16", 9), whole((200, step), "int16", 9), poisoned(32, "int32", device)
        kernel(guarded(a, device), guarded(x, device), out)
        weights = torch.where(updates & (torch.arange(200) >= 64), 1, x[:, 0])
        assert_exact(out, (a.long() * weights[:columns]).sum(1))
    assert (sign in kernel.explain()) == ("cp.async" in target.features and not updates)


@pytest.mark.parametrize("way", ["scaled", "masked", "both tiles", "read first", "half", "kept"])
@pytest.mark.parametrize("stages", [2, 3])
def test_a_tile_that_is_updated_in_place(build, device, target, way, stages):
    @T.prim_func
    def kernel(a: T.Tensor((5, 64, 64), "float16"), b: T.Tensor((5, 64, 64), "float16"), out: T.Tensor((2, 64, 64))):
        with T.Kernel(1, threads=128):
            left, right = (T.alloc_shared((64, 64), "float16") for _ in range(2))
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for step in T.Pipelined(5, num_stages=stages):
                T.copy(a[step, :, :], left)
                T.copy(b[step, :, :], right)
                if way == "read first":
                    T.gemm(left, right, acc)
                for i, j in T.Parallel(32 if way == "half" else 64, 64):
                    if way != "masked" or i < j:
                        left[i, j] *= 2
                    if way == "both tiles":
                        right[i, j] += left[i, j]
                T.gemm(left, right, acc)
            T.copy(acc, out[0, :, :])
            T.copy(left if way == "kept" else acc, out[1, :, :])

    a, b = (whole((5, 64, 64), "float16", 2, seed) for seed in range(2))
    out, compiled = poisoned((2, 64, 64), "float32", device), build(kernel)
    compiled(guarded(a, device), guarded(b, device), out)
    i, j = torch.arange(64)[:, None], torch.arange(64)
    left = a.double() * (1 + {"masked": i < j, "half": i < 32}.get(way, 1))
    right = b.double() + left * (way == "both tiles")
    sums = ((left + a.double() * (way == "read first")) @ right).sum(0)
    assert_exact(out, torch.stack([sums, left[-1] if way == "kept" else sums]))
    if "cp.async" in target.features:
        assert ("loads left_loaded" in compiled.explain()) == (way not in ("read first", "half"))


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_small_grids_plain_loop_loads_ahead(build, device, target, allocate, is_dynamic):
    rows = T.dynamic("rows") if is_dynamic else 13

    @T.prim_func
    def running_sums(x: T.Tensor((rows, 1400), "float16"), out: T.Tensor((rows, 1400))):
        with T.Kernel(T.ceildiv(rows, 8), threads=64) as block:
            tile, total = allocate((8, 128), "float16"), T.alloc_fragment((8, 128), "float32")
            T.clear(total)
            for step in range(11):
                T.copy(x[block * 8, step * 128], tile)
                for i, j in T.Parallel(8, 128):
                    total[i, j] += tile[i, j]
                T.copy(total, out[block * 8, step * 128])

    x, out, compiled = whole((13, 1400), "float16"), poisoned((13, 1400), "float32", device), build(running_sums)
    compiled(guarded(x, device), out)
    assert_exact(out, torch.nn.functional.pad(x.float(), (0, 8)).view(13, 11, 128).cumsum(1).view(13, -1)[:, :1400])
    assert "cp.async" not in target.features or " deep" in compiled.explain().replace("deepen", "")
