"""Code that each thread runs for itself: shuffles, barriers, the user's own functions, random numbers, printing."""

import functools
import math
import operator

import pytest
import torch

import tilecore
import tilecore.language as T

from .harness import assert_close, assert_exact, guarded, poisoned


def integers(*shape, dtype=torch.int32):
    return torch.randint(-100, 100, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@pytest.mark.parametrize("threads", [pytest.param(64, marks=pytest.mark.smoke), 8, 43])
def test_warp_reductions(build, device, threads):
    @T.prim_func
    def kernel(x: T.Tensor(threads, "int32"), out: T.Tensor((threads, 7), "float32")):
        with T.Kernel(1, threads=threads):
            t = T.get_thread_binding()
            out[t, 0] = T.warp_reduce_sum(x[t])
            out[t, 1] = T.warp_reduce_max(T.float16(x[t]))
            out[t, 2] = T.warp_reduce_min(T.int64(x[t]))
            out[t, 3] = T.warp_reduce_bitand(x[t] | 72)
            out[t, 4] = T.warp_reduce_bitor(x[t] & 1 << t % 7)
            out[t, 5] = T.tvm_warp_shuffle(0xFFFFFFFF, x[t], 5, 32, 32)
            out[t, 6] = T.tvm_warp_shuffle(0xFFFFFFFF, T.float32(x[t]), 1, 4, 32)

    x, out = integers(threads), poisoned((threads, 7), "float32", device)
    build(kernel)(guarded(x, device), out)
    for t in range(threads):
        first = t // 32 * 32
        warp = x[first : first + 32].tolist()
        both = functools.reduce(operator.and_, [n | 72 for n in warp])
        either = functools.reduce(operator.or_, [n & 1 << at % 7 for at, n in enumerate(warp, first)])
        assert_exact(out[t], [sum(warp), max(warp), min(warp), both, either, warp[5], int(x[t // 4 * 4 + 1])])


@pytest.mark.parametrize("threads", [(32, 4), (8, 6), (96, 2), (5, 7)])
def test_allreduce_along_each_axis(build, device, threads):
    width, height = threads

    @T.prim_func
    def kernel(x: T.Tensor((height, width)), out: T.Tensor((2, height, width))):
        with T.Kernel(1, threads=threads):
            column, row = T.get_thread_binding(0), T.get_thread_binding(1)
            result = T.alloc_local(1, "float32")
            null = T.reinterpret(T.uint64(0), dtype="handle")
            with T.attr(T.comm_reducer(lambda a, b: a + b, [T.float32(0)]), "reduce_scope", null):
                T.evaluate(T.tvm_thread_allreduce(T.uint32(1), x[row, column], True, result[0], column, dtype="handle"))
            out[0, row, column] = result[0]
            with T.attr(T.comm_reducer(T.max, [-T.infinity("float32")]), "reduce_scope", null):
                T.evaluate(T.tvm_thread_allreduce(1, x[row, column], True, result[0], row, dtype="handle"))
            out[1, row, column] = result[0]

    x, out = integers(height, width, dtype=torch.float32), poisoned((2, height, width), "float32", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, torch.stack([x.sum(1, keepdim=True).expand_as(x), x.amax(0).expand_as(x)]))


def test_barriers_placed_by_hand(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(128, "int32"), out: T.Tensor((2, 128), "int32")):
        with T.Kernel(1, threads=128):
            t = T.get_thread_binding()
            tile, half = T.alloc_shared(128, "int32"), T.alloc_shared(64, "int32")
            tile[t] = x[t]
            T.sync_threads()
            out[0, t] = tile[127 - t]
            if t < 64:
                half[t] = tile[t] * 2
                T.sync_threads(3, 64)
                out[1, t] = out[1, t + 64] = half[63 - t]

    x, out = integers(128), poisoned((2, 128), "int32", device)
    build(kernel, pass_configs={"tl.disable_thread_storage_sync": True})(guarded(x, device), out)
    assert_exact(out, torch.stack([x.flip(0), (x[:64] * 2).flip(0).repeat(2)]))


@pytest.mark.needs("sync_grid")
def test_grid_barrier(build, device, machine_code):
    @T.prim_func
    def kernel(x: T.Tensor((3, 32), "int32"), out: T.Tensor((3, 32), "int32")):
        with T.Kernel(3, threads=32) as block:
            for i in T.Parallel(32):
                x[block, i] *= 2
            T.sync_grid()
            for i in T.Parallel(32):
                out[block, i] = x[2 - block, 31 - i]

    x, out, compiled = integers(3, 32), poisoned((3, 32), "int32", device), build(kernel)
    compiled(guarded(x, device), out)
    assert_exact(out, x.flip(0, 1) * 2)
    assert "MEMBAR.SC" not in machine_code(compiled)


def test_dp4a(build, device):
    @T.macro
    def halves(own: T.LocalBuffer((8,), "int8"), total):
        T.dp4a(own[0], own[4], total[0])

    @T.prim_func
    def kernel(x: T.Tensor((32, 8), "int8"), out: T.Tensor((2, 32), "int32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            own, total = T.alloc_local(8, "int8"), T.alloc_local(1, "int32")
            tile = T.alloc_shared((32, 8), "int8")
            T.copy(x, tile)
            for k in T.vectorized(8):
                own[k] = x[t, k]
            total[0] = 5
            halves(own, total)
            T.dp4a(tile[t, 4], own[4], total[0])
            out[0, t] = out[1, t] = total[0]
            T.dp4a(x[t, 0], x[t, 0], out[1, t])

    x, out = integers(32, 8), poisoned((2, 32), "int32", device)
    build(kernel)(guarded(x.to(torch.int8), device), out)
    low, high = x[:, :4], x[:, 4:]
    total = 5 + (low * high + high * high).sum(1)
    assert_exact(out, torch.stack([total, total + (low * low).sum(1)]))


SOURCE = """
__device__ float scaled(float value, int gain) { return value * gain + OFFSET; }
template <typename Item> __device__ void reverse(const Item* source, Item* target, int count) {
  for (int i = 0; i < count; ++i) target[i] = source[count - 1 - i];
}
"""


@pytest.mark.needs("extern")
def test_functions_of_the_user(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((32, 4)), out: T.Tensor((32, 6))):
        with T.Kernel(1, threads=32, prelude="#define OFFSET 0.5f"):
            T.import_source(SOURCE)
            t = T.get_thread_binding()
            own, tile = T.alloc_local(4, "float32"), T.alloc_shared((32, 4), "float32")
            T.copy(x, tile)
            T.call_extern("reverse", T.access_ptr(tile[31 - t, 0], "r", 4), T.access_ptr(own, "w"), 4, dtype="float32")
            T.copy(own, out[t, 0:4])
            out[t, 4] = T.call_extern("float32", "scaled", own[0], t)
            T.call_extern("handle", "reverse", T.access_ptr(own, offset=2), T.address_of(out[t, 5]), 1)

    x, out = integers(32, 4, dtype=torch.float32), poisoned((32, 6), "float32", device)
    build(kernel)(guarded(x, device), out)
    turned = x.flip(0, 1)
    assert_exact(out, torch.column_stack([turned, turned[:, 0] * torch.arange(32) + 0.5, turned[:, 2]]))


@pytest.mark.needs("extern")
def test_addresses_by_flat_offset(build, device):
    @T.prim_func
    def kernel(x: T.Tensor((4, 8), "int16"), out: T.Tensor((2, 4, 8), "int16")):
        with T.Kernel(1, threads=4, prelude="#define OFFSET 0"):
            T.import_source(SOURCE)
            t, tile, pair = T.get_thread_binding(), T.alloc_shared((4, 8), "int16"), T.type_annotation("int32")
            T.copy(x, tile)
            T.call_extern("handle", "reverse", tile.access_ptr("r", offset=t * 8), out.access_ptr("w", offset=t * 8), 8)
            source, target = (
                T.tvm_access_ptr(pair, tile.data, t * 4, 4, 1),
                T.tvm_access_ptr(pair, out.data, 16 + t * 4, 4, 2),
            )
            T.call_extern("handle", "reverse", source, target, 4)

    x, out = integers(4, 8, dtype=torch.int16), poisoned((2, 4, 8), "int16", device)
    build(kernel)(guarded(x, device), out)
    assert_exact(out, torch.stack([x.flip(1), x.view(4, 4, 2).flip(1).view(4, 8)]))


@pytest.mark.needs("extern")
@pytest.mark.parametrize(
    ("layout", "panel"),
    [
        (tilecore.layout.make_full_bank_swizzled_layout, 128),
        (tilecore.layout.make_half_bank_swizzled_layout, 64),
        (tilecore.layout.make_quarter_bank_swizzled_layout, 32),
    ],
)
def test_the_users_functions_see_the_swizzle_asked_for(build, device, layout, panel):
    @T.prim_func
    def kernel(x: T.Tensor((8, 64)), out: T.Tensor(512)):
        with T.Kernel(1, threads=1, prelude="#define OFFSET 0"):
            T.import_source(SOURCE)
            tile = T.alloc_shared((8, 64), "float32")
            T.annotate_layout({tile: layout(tile)})
            T.copy(x, tile)
            T.call_extern("handle", "reverse", T.access_ptr(tile), T.access_ptr(out, "w"), 512)

    x, out = torch.arange(512.0).view(8, 64), poisoned(512, "float32", device)
    build(kernel)(guarded(x, device), out)
    # The hardware's definition: the bits from 7 up of a byte's address are XORed into those from 4 up.
    address = torch.arange(512) * 4
    address ^= (address >> 7) % (panel // 16) << 4
    assert_exact(out, x.view(8, -1, panel // 4).transpose(0, 1).flatten()[address // 4].flip(0))


@pytest.mark.parametrize("n", [0, 1])
def test_some_threads_return_under_a_condition_that_all_share(build, device, n):
    @T.prim_func
    def kernel(x: T.Tensor(64, "int32"), out: T.Tensor(64, "int32"), n: T.int32):
        with T.Kernel(1, threads=64):
            t, tile = T.get_thread_binding(), T.alloc_shared(64, "int32")
            T.copy(x, tile)
            if n > 0:
                if t % 3 == 0:
                    return
            out[t] = tile[63 - t]

    x, out = torch.arange(64, dtype=torch.int32), guarded(torch.full((64,), -1, dtype=torch.int32), device)
    build(kernel)(guarded(x, device), out, n)
    assert_exact(out, torch.where((x % 3 == 0) & (n > 0), -1, x.flip(0)))


def philox(seed, sequence, index):
    """Word `index` of a Philox 4x32-10 stream."""
    mask = 2**32 - 1
    counter, key = [index // 4, 0, sequence & mask, sequence >> 32], [seed & mask, seed >> 32]
    for _ in range(10):
        low, high = 0xD2511F53 * counter[0], 0xCD9E8D57 * counter[2]
        counter = [high >> 32 ^ counter[1] ^ key[0], high & mask, low >> 32 ^ counter[3] ^ key[1], low & mask]
        key = [key[0] + 0x9E3779B9 & mask, key[1] + 0xBB67AE85 & mask]
    return counter[index % 4]


@pytest.mark.needs("random")
def test_random_numbers(build, device):
    @T.prim_func
    def kernel(bits: T.Tensor((64, 6), "int64"), floats: T.Tensor((64, 41), "float32"), seed: T.int64):
        with T.Kernel(2, threads=32) as block:
            t = block * 32 + T.get_thread_binding()
            T.rng_init(seed)
            for k in range(5):
                bits[t, k] = T.rng_rand()
            floats[t, 0] = T.rng_rand_float()
            for k in range(40):
                floats[t, 1 + k] = T.rng_rand_float(dist="normal")
            T.rng_init(7, seq=3, off=t)
            bits[t, 5] = T.rng_rand()

    assert philox(0, 0, 0) == 0x6627E8D5  # the published test vector
    seed, bits, floats = 2**35 + 11, poisoned((64, 6), "int64", device), poisoned((64, 41), "float32", device)
    build(kernel)(bits, floats, seed)
    assert_exact(bits, [[*(philox(seed, t, k) for k in range(5)), philox(7, 3, t)] for t in range(64)])
    assert_close(floats[:, 0], [(philox(seed, t, 5) + 0.5) / 2**32 for t in range(64)], rtol=1e-6, atol=0)
    normal = floats[:, 1:].flatten().cpu()
    below = torch.stack([(normal < edge).float().mean() for edge in (-2, -1, 0, 1, 2)])
    assert_close(below, [(1 + math.erf(edge / 2**0.5)) / 2 for edge in (-2, -1, 0, 1, 2)], rtol=0, atol=0.04)


def test_printing_and_assertions_that_hold(build, device, capfd):
    @T.prim_func
    def kernel(x: T.Tensor((2, 2), "int32"), n: T.int32):
        assert n > 0, "n is positive"
        with T.Kernel(1, threads=32):
            tile = T.alloc_fragment((2, 2), "int32")
            T.copy(x, tile)
            T.device_assert(x[0, 0] == 1, "the first is 1")
            T.print(tile, msg='100%s "*/')
            if T.get_thread_binding() == 7:
                T.print(x[1, 1] + n, "sum")
                T.print(msg="done")

    build(kernel)(guarded(torch.tensor([[1, 2], [3, 4]], dtype=torch.int32), device), 10)
    if device == "cuda":
        torch.cuda.synchronize()
    elements = [f'100%s "*/: tile[{i}, {j}] = {2 * i + j + 1}' for i in range(2) for j in range(2)]
    assert sorted(capfd.readouterr().out.splitlines()) == sorted([*elements, "sum: 14", "done"])
