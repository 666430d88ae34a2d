"""A load that runs ahead of its iteration reads what it would have read in place."""

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, guarded, poisoned, whole

PICKS = torch.tensor([[4, 0, 5, 2], [1, 1, 3, 7], [6, 2, 0, 4]], dtype=torch.int32)


def picked_squares(way):
    """out = the sum of x[p] @ x[p].T over the picks p, which the loop learns in different ways."""

    @T.prim_func
    def kernel(x: T.Tensor((8, 64, 32), "float16"), picks: T.Tensor((3, 4), "int32"), out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            tile, extra = (T.alloc_shared((64, 32), "float16") for _ in range(2))
            table, acc = T.alloc_shared(4, "int32"), T.alloc_fragment((64, 64), "float32")
            row = T.alloc_var("int32", init=0)
            T.clear(acc)
            for k in T.Pipelined(2, num_stages=2):  # a loop that a producer can feed
                T.copy(x[k, :, :], extra)
                T.gemm(extra, extra, acc, transpose_B=True)
            if way == "variable":
                while row < 3:
                    for k in T.Pipelined(4, num_stages=3):
                        T.copy(x[picks[row, k], :, :], tile)
                        T.gemm(tile, tile, acc, transpose_B=True)
                    row += 1
            else:
                for part in T.Pipelined(3, num_stages=2):
                    T.copy(picks[part, :], table)
                    for k in T.Pipelined(4, num_stages=3):
                        T.copy(x[table[k] + row, :, :], tile)
                        T.gemm(tile, tile, acc, transpose_B=True)
                        if way == "table changes":
                            for i in T.Parallel(4):
                                table[i] = (table[i] + 1) % 8
                        if way == "variable changes":
                            row = -1 - row
            T.copy(acc, out)

    return kernel


@pytest.mark.parametrize("way", ["variable", "table", "table changes", "variable changes"])
def test_a_variable_or_a_shared_table_picks_the_tiles(build, device, target, way):
    x, out, kernel = whole((8, 64, 32), "float16"), poisoned((64, 64), "float32", device), build(picked_squares(way))
    kernel(guarded(x, device), guarded(PICKS, device), out)
    k = torch.arange(4)
    picks = {"table changes": (PICKS + k) % 8, "variable changes": PICKS - k % 2}.get(way, PICKS)
    tiles = x.double()[[0, 1, *(pick for pick in picks.flatten().tolist() if pick >= 0)]]
    assert_exact(out, (tiles @ tiles.mT).sum(0))
    if "cp.async" in target.features:
        assert ("cp.async loads tile" in kernel.explain()) == ("changes" not in way)


@pytest.mark.parametrize("way", ["plain", "scaled", "kept", "multiplied first"])
def test_an_operand_that_is_loaded_into_a_fragment(build, device, target, way):
    @T.prim_func
    def kernel(a: T.Tensor((100, 160), "float16"), b: T.Tensor((160, 64), "float16"), out: T.Tensor((100, 64))):
        with T.Kernel(2, threads=128) as row:
            left, right = T.alloc_fragment((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(5, num_stages=2):
                T.copy(b[k * 32, 0], right)
                if way == "multiplied first" and k > 0:
                    T.gemm(left, right, acc)
                T.copy(a[row * 64, k * 32], left)
                if way == "scaled":
                    for i, j in T.Parallel(64, 32):
                        left[i, j] *= 2
                T.gemm(left, right, acc)
            if way == "kept":
                for i, j in T.Parallel(64, 64):
                    acc[i, j] += left[i, j // 2]
            T.copy(acc, out[row * 64, 0])

    a, b, out = (
        whole((100, 160), "float16"),
        whole((160, 64), "float16", seed=1),
        poisoned((100, 64), "float32", device),
    )
    (built := build(kernel))(guarded(a, device), guarded(b, device), out)
    a, b = a.double(), b.double()
    more = {"scaled": a @ b, "kept": a[:, 128:].repeat_interleave(2, 1), "multiplied first": a[:, :128] @ b[32:]}
    assert_exact(out, a @ b + more.get(way, 0))
    if "cp.async" in target.features:
        assert ("only loaded and multiplied" if way == "plain" else "left_staged") in built.explain()


@pytest.mark.parametrize("way", ["serial", "one stage", "short", "barrier", "recurrence"])
def test_a_main_loop_gets_stages(build, device, target, way):
    steps = 4 if way == "short" else 6

    @T.prim_func
    def kernel(x: T.Tensor((7, 64, 64), "float16"), out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            tile, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(steps, num_stages=1) if way == "one stage" else range(steps):
                T.copy(x[k, :, :], tile)
                T.gemm(tile, tile, acc, transpose_B=True)
                if way == "barrier":
                    T.sync_threads()
                if way == "recurrence":
                    T.copy(tile, x[k + 1, :, :])
            T.copy(acc, out)

    built = build(kernel, pass_configs={"tilecore.disable": ["warp_specialization"] * (way == "one stage")})
    x, out = whole((7, 64, 64), "float16"), poisoned((64, 64), "float32", device)
    built(guarded(x, device), out)
    tiles = x.double()[[0] * steps if way == "recurrence" else list(range(steps))]
    assert_exact(out, (tiles @ tiles.mT).sum(0))
    assert ("deepen gives the loop" in built.explain()) == (
        "cp.async" in target.features and way in ("serial", "one stage")
    )


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("disabled", [[], ["warp_specialization"]])
def test_a_bias_beside_a_product_runs_ahead(build, device, target, dtype, disabled):
    @T.prim_func
    def kernel(x: T.Tensor((4, 64, 32), "float16"), bias: T.Tensor((60, 224), dtype), out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 32), "float16")
            scores, added, most = (T.alloc_fragment((64, 64), "float32") for _ in range(3))
            T.fill(most, -999)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(x[k, :, :], tile)
                T.gemm(tile, tile, scores, transpose_B=True, clear_accum=True)
                T.copy(bias[0, k * 64], added)
                for i, j in T.Parallel(64, 64):
                    most[i, j] = T.max(most[i, j], scores[i, j] + added[i, j])
            T.copy(most, out)

    x, bias, out = whole((4, 64, 32), "float16"), whole((60, 224), dtype, 99), poisoned((64, 64), "float32", device)
    built = build(kernel, pass_configs={"tilecore.disable": disabled})
    built(guarded(x, device), guarded(bias, device), out)
    padded = torch.nn.functional.pad(bias.double(), (0, 32, 0, 4)).view(64, 4, 64).transpose(0, 1)
    assert_exact(out, (x.double() @ x.double().mT + padded).amax(0))
    assert ("added_staged" in built.explain()) == ("cp.async" in target.features)


@pytest.mark.parametrize("writes", ["around the loop", "in the loop", "in the loop, by address"])
def test_a_tensor_that_the_kernel_also_writes(build, device, target, writes):
    @T.prim_func
    def kernel(x: T.Tensor((6, 512), "int32"), address: T.ptr, out: T.Tensor(512, "int32")):
        with T.Kernel(1, threads=128):
            tile, sums = T.alloc_shared(512, "int32"), T.alloc_fragment(512, "int32")
            same = T.make_tensor(address, (6, 512), "int32") if "address" in writes else x
            T.clear(sums)
            for k, i in T.Parallel(6, 512):
                x[k, 511 - i] += k
            for k in T.Pipelined(5, num_stages=3):
                T.copy(x[k, :], tile)
                for i in T.Parallel(512):
                    sums[i] += tile[i]
                if writes != "around the loop":
                    T.copy(sums, same[k + 1, :])
                if "address" in writes:
                    T.sync_threads()
            T.copy(sums, out)
            T.fill(x[0, :], 9)

    start, out, compiled = whole((6, 512), "int32"), poisoned(512, "int32", device), build(kernel)
    x = guarded(start, device)
    compiled(x, x.data_ptr(), out)
    assert_exact(out, (start + torch.arange(6)[:, None])[:5].sum(0) if writes == "around the loop" else start[0] * 16)
    if "cp.async" in target.features:
        assert ("cp.async loads tile" in compiled.explain()) == (writes == "around the loop")


@pytest.mark.parametrize("disabled", [[], ["warp_specialization"]])
@pytest.mark.parametrize("way", ["plain", "looked up", "branches", "computed", "break"])
def test_gates_are_read_an_iteration_early(build, device, target, way, disabled):
    @T.prim_func
    def kernel(
        x: T.Tensor((5, 64, 32), "float16"), gates: T.Tensor((4, 64), "int32"), out: T.Tensor((64, 64)), steps: T.int32
    ):
        with T.Kernel(1, threads=128):
            tile, acc = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            row = T.alloc_var("int32", init=0)
            T.clear(acc)
            for k in T.Pipelined(steps, num_stages=2):
                T.copy(x[k, :, :], tile)
                T.gemm(tile, tile, acc, transpose_B=True)
                if way == "break" and k == 2:
                    break
                row = (row + 3) % 4
                at = gates[k, 0] % 4 if way == "looked up" else row if way == "computed" else k
                for i, j in T.Parallel(64, 64):
                    if way == "branches" and k > 0:
                        acc[i, j] -= gates[3 // k, i]
                    else:
                        acc[i, j] += gates[at, i]
            T.copy(acc, out)

    x, gates = whole((5, 64, 32), "float16"), whole((4, 64), "int32", 50)
    compiled, padded = build(kernel, pass_configs={"tilecore.disable": disabled}), torch.cat([gates, gates * 0])
    for steps in 0, 1, 5:
        out, expected = poisoned((64, 64), "float32", device), torch.zeros(64, 64).double()
        compiled(guarded(x, device), guarded(gates, device), out, steps)
        for k in range(steps):
            expected += x[k].double() @ x[k].double().T
            if way == "break" and k == 2:
                break
            at = {"looked up": padded[k, 0] % 4, "computed": (3 * k + 3) % 4}.get(way, k)
            expected += (-gates[3 // k] if way == "branches" and k else padded[at])[:, None]
        assert_exact(out, expected)
    if "cp.async" in target.features and "tcgen05" not in target.features:
        assert ("gates runs one iteration ahead" in compiled.explain()) == (way not in ("computed", "break"))


@pytest.mark.parametrize("columns", [160, 131])
@pytest.mark.parametrize("dtype", ["float32", "int8", "float8_e4m3fn"])
def test_a_copy_that_converts(build, device, target, dtype, columns):
    @T.prim_func
    def kernel(x: T.Tensor((60, columns), dtype), w: T.Tensor((64, 160), "float16"), out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            xs, ws = (T.alloc_shared((64, 32), "float16") for _ in range(2))
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(5, num_stages=3):
                T.copy(x[0, k * 32], xs)
                T.copy(w[0, k * 32], ws)
                T.gemm(xs, ws, acc, transpose_B=True)
            T.copy(acc, out)

    x, w = whole((60, columns), dtype), whole((64, 160), "float16", seed=1)
    out, compiled = poisoned((64, 64), "float32", device), build(kernel)
    compiled(guarded(x, device), guarded(w, device), out)
    assert_exact(out, torch.nn.functional.pad(x.double(), (0, 160 - columns, 0, 4)) @ w.double().T)
    if "cp.async" in target.features:
        assert ("xs_loaded" in compiled.explain()) == (columns == 160 or dtype == "float32")


@pytest.mark.parametrize("width", [512, 4096])
def test_small_tiles_with_no_product_need_no_producer(build, device, target, width):
    blocks = T.dynamic("blocks")

    @T.prim_func
    def kernel(x: T.Tensor((7, width), "int32"), out: T.Tensor((blocks, width), "int32")):
        with T.Kernel(blocks, threads=128) as block:
            tile, sums = T.alloc_shared(width, "int32"), T.alloc_fragment(width, "int32")
            T.clear(sums)
            for k in T.Pipelined(7, num_stages=2):
                T.copy(x[k, :], tile)
                for i in T.Parallel(width):
                    sums[i] += tile[width - 1 - i]
            T.copy(sums, out[block, :])

    x, out, compiled = whole((7, width), "int32"), poisoned((2, width), "int32", device), build(kernel)
    compiled(guarded(x, device), out)
    assert_exact(out, x.sum(0).flip(0).expand(2, width))
    if "tma" in target.features:
        assert ("a producer warp loads" in compiled.explain()) == (width == 4096)


@pytest.mark.parametrize("way", ["free", "tile in use", "index computed", "tensor written"])
def test_the_loads_of_an_iteration_start_together(build, device, target, way):
    @T.prim_func
    def kernel(x: T.Tensor((4, 512), "int32"), y: T.Tensor((4, 512), "int32"), out: T.Tensor(512, "int32")):
        with T.Kernel(1, threads=128):
            first, second = (T.alloc_shared(512, "int32") for _ in range(2))
            sums, row = T.alloc_fragment(512, "int32"), T.alloc_var("int32", init=0)
            T.clear(sums)
            T.clear(second)
            for k in T.serial(4):
                T.copy(x[k, :], first)
                for i in T.Parallel(512):
                    sums[i] += first[511 - i] + (second[i] if way == "tile in use" else 0)
                row = (row + 1) % 3
                if way == "tensor written":
                    T.copy(first, y[k, :])
                T.copy(y[row if way == "index computed" else k, :], second)
                for i in T.Parallel(512):
                    sums[i] += 2 * second[511 - i]
            T.copy(sums, out)

    x, y = whole((4, 512), "int32"), whole((4, 512), "int32", seed=1)
    out, compiled = poisoned(512, "int32", device), build(kernel)
    compiled(guarded(x, device), guarded(y, device), out)
    picked = {"tensor written": x, "index computed": y[[1, 2, 0, 1]]}.get(way, y)
    sums = (x + 2 * picked).sum(0).flip(0)
    assert_exact(out, sums + y[:3].sum(0) * (way == "tile in use"))
    if "cp.async" in target.features:
        assert ("this load starts early" in compiled.explain()) == (way == "free")


@pytest.mark.parametrize("by_copy", [False, True])
@pytest.mark.parametrize("way", ["growing view", "guarded division", "same tensor"])
def test_a_load_that_only_its_own_iteration_can_work_out(build, device, way, by_copy):
    @T.prim_func
    def kernel(x: T.Tensor((8, 256), "int32"), y: T.Tensor((8, 256), "int32")):
        with T.Kernel(1, threads=128):
            tile, sums = T.alloc_shared(256, "int32"), T.alloc_fragment(256, "int32")
            T.clear(sums)
            for k in T.Pipelined(4, num_stages=2):
                source = T.Tensor((8, k * 64 + 64), "int32", x.data) if way == "growing view" else x
                row = T.if_then_else(k > 0, 6 // k, 7) if way == "guarded division" else k
                if by_copy:
                    T.copy(source[row, 0], tile)
                for i in T.Parallel(256):
                    sums[i] += tile[i] if by_copy else source[row, i]
                T.copy(sums, y[k + 1, :])

    start = whole((8, 256), "int32", 100)
    x = guarded(start, device)
    y = x if way == "same tensor" else poisoned((8, 256), "int32", device)
    build(kernel)(x, y)
    if way == "growing view":
        k, i = torch.arange(4)[:, None], torch.arange(256)
        assert_exact(y[1:5], (start.flatten()[k * (k * 64 + 64) + i] * (i < k * 64 + 64)).cumsum(0))
    elif way == "guarded division":
        assert_exact(y[1:5], start[[7, 6, 3, 2]].cumsum(0))
    else:
        assert_exact(y[1:5], start[0] * torch.tensor([1, 2, 4, 8])[:, None])


def test_a_loop_of_two_products_that_starts_by_looking_up_its_tile(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((8, 64, 64), "float16"), picks: T.Tensor((3, 4), "int32"), out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            q, keys, values = (T.alloc_shared((64, 64), "float16") for _ in range(3))
            scores, acc = (T.alloc_fragment((64, 64), "float32") for _ in range(2))
            weights = T.alloc_fragment((64, 64), "float16")
            T.copy(x[0, :, :], q)
            T.clear(acc)
            for k in T.Pipelined(4, num_stages=2):
                pick = picks[0, k]
                T.copy(x[pick, :, :], keys)
                T.gemm(q, keys, scores, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                for i, j in T.Parallel(64, 64):
                    weights[i, j] = scores[i, j] + pick
                T.copy(x[k, :, :], values)
                T.gemm(weights, values, acc, policy=T.GemmWarpPolicy.FullRow)
            T.copy(acc, out)

    x, out = whole((8, 64, 64), "float16", 1), poisoned((64, 64), "float32", device)
    build(kernel)(guarded(x, device), guarded(PICKS, device), out)
    x = x.double()
    assert_exact(out, ((x[0] @ x[PICKS[0]].mT + PICKS[0, :, None, None]) @ x[:4]).sum(0))


@pytest.mark.parametrize("by_thread", [False, True])
def test_a_tile_that_is_read_by_elements_runs_ahead_if_all_threads_agree_on_it(build, device, by_thread):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(
        x: T.Tensor((n, 64), "float16"),
        v: T.Tensor((n, 64), "int8"),
        gate: T.Tensor(n, "float32"),
        live: T.int32,
        out: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            xs, vs = (T.alloc_shared((32, 64), "float16") for _ in range(2))
            acc, shift = T.alloc_fragment((64, 64), "float32"), T.get_thread_binding() if by_thread else 0
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(n, 32), num_stages=3):
                T.copy(x[step * 32, 0], xs)
                for i, j in T.Parallel(32, 64):
                    row = step * 32 + i
                    if row < live:
                        vs[i, j] = v[row + T.min(shift, live - 141), j] * gate[row]
                    else:
                        vs[i, j] = 1
                T.gemm(xs, vs, acc, transpose_A=True)
            T.copy(acc, out)

    x, v, gate = whole((150, 64), "float16"), whole((150, 64), "int8", seed=1), whole((150,), "float32", seed=2)
    out, built = poisoned((64, 64), "float32", device), build(kernel)
    built(*(guarded(each, device) for each in (x, v, gate)), 141, out)
    assert_exact(out, x.double().T @ torch.where(torch.arange(150)[:, None] < 141, v * gate[:, None], 1).double())
    assert ("v_tile" in built.explain()) == ("cp.async" in built.target.features and not by_thread)


@pytest.mark.parametrize("count", [4, 16])
def test_a_tile_of_a_few_scales_runs_ahead_with_the_others(build, device, target, count):
    @T.prim_func
    def kernel(x: T.Tensor((5, 64, 32), "float16"), scales: T.Tensor((5, count)), out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            tile, own = T.alloc_shared((64, 32), "float16"), T.alloc_shared(count, "float32")
            part, acc = (T.alloc_fragment((64, 64), "float32") for _ in range(2))
            T.clear(acc)
            for k in T.Pipelined(5, num_stages=2):
                T.copy(x[k, :, :], tile)
                T.copy(scales[k, :], own)
                T.gemm(tile, tile, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    acc[i, j] += part[i, j] * own[j % count]
            T.copy(acc, out)

    x, scales, out = whole((5, 64, 32), "float16"), whole((5, count), "float32"), poisoned((64, 64), "float32", device)
    built = build(kernel)
    built(guarded(x, device), guarded(scales, device), out)
    assert_exact(out, (x.double() @ x.double().mT * scales.repeat(1, 64 // count)[:, None]).sum(0))
    if "cp.async" in target.features:
        assert "does not run ahead" not in built.explain()


def test_elements_that_the_loop_has_just_stored_are_not_loaded_ahead(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((128, 32), "float16"), middle: T.Tensor((128, 32)), out: T.Tensor((128, 32))):
        with T.Kernel(1, threads=64):
            tile, acc = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "float32")
            for step in T.Pipelined(4, num_stages=2):
                T.copy(x[step * 32, 0], tile)
                T.gemm(tile, tile, acc, clear_accum=True)
                for i, j in T.Parallel(32, 32):
                    middle[step * 32 + i, j] = acc[i, j]
                    out[step * 32 + i, j] = middle[i + step * 32, j] + 1

    x, (middle, out) = whole((128, 32), "float16"), (poisoned((128, 32), "float32", device) for _ in range(2))
    build(kernel)(guarded(x, device), middle, out)
    tiles = x.float().view(4, 32, 32)
    assert_exact(out, (tiles @ tiles).view(128, 32) + 1)
