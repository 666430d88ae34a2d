"""Programs that LLVM compiles wrongly, unless the plugin steers it."""

import torch

import tilecore
import tilecore.language as T


def test_a_rotated_row():
    """The loop vectoriser would read it as consecutive elements, and so past the row's end."""

    @T.prim_func
    def kernel(x: T.Tensor((32,), "int32"), out: T.Tensor((32, 32), "int32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            after = T.alloc_shared(32, "int32")  # lies behind the rotated tile
            tile = T.alloc_shared((32, 32), "int32")
            held = T.alloc_fragment((32, 32), "int32")
            T.copy(x, after)
            T.fill(tile, 6)
            T.fill(held, 8)
            for i, j in T.Parallel(32, 32):
                tile[i, j] = (tile[i, j] * 2 + held[i, (j + 3) % 32] + j) % 1009
            T.alloc_var("int32")
            T.sync_threads()
            T.copy(tile, out)
            T.atomic_min(after[31 - t], 500)

    found = tilecore.compile(kernel, out_idx=1, target="cpu")(torch.full((32,), 99, dtype=torch.int32, device="cpu"))
    assert found.tolist() == [list(range(20, 52))] * 32


def test_an_index_that_wraps_in_a_loop_around_a_short_one():
    @T.prim_func
    def kernel(a: T.Tensor((4, 32), "int8"), b: T.Tensor((4, 32), "int8"), s: T.int32, out: T.Tensor(4, "int32")):
        with T.Kernel(1, threads=4):
            t, ring = T.get_thread_binding(), T.alloc_local(8, "int8")
            beside = T.alloc_var("int32")
            for i in T.unroll(8):
                ring[i] = i + t
            for k in range(1, t + 2):
                for i in T.vectorized(8):
                    b[t, s + i] ^= beside
                ring[t % 2 * 4 + k % 4] = ring[t]
                if 20 - k < t * 4:  # never
                    if k % 101 < 7:
                        beside = T.int32(b[t, t - 2 + k])
            for k in range(3):
                ring[t % 2 * 4 + k % 4] = a[t, 7 - k]
            for _ in T.vectorized(8):
                for k in T.unroll(2):
                    if s * 4 + k < s:
                        break
            out[t] = beside

    ones = torch.ones(4, 32, dtype=torch.int8, device="cpu")
    assert tilecore.compile(kernel, out_idx=3, target="cpu")(ones, ones + 10, 2).tolist() == [0] * 4


def test_remainders_of_negative_numbers_side_by_side():
    """With AVX-512, their signs would be read from the wrong register."""

    @T.prim_func
    def kernel(a: T.Tensor((4, 32), "int8"), b: T.Tensor((4, 32), "int8"), s: T.int32, out: T.Tensor(4, "int32")):
        with T.Kernel(1, threads=4):
            t, table = T.get_thread_binding(), T.alloc_local(8, "int8")
            zero, last = T.alloc_var("int32"), T.alloc_var("int32")
            for i in T.unroll(8):
                table[i] = i + t
            for i in T.vectorized(8):
                b[t, i * 5 ^ 1] = a[t, (s * 4 + i) % 8]
                b[t, 7 - i] = (i ^ (a[t, t * 8 + i] + zero) % 101) % 101
                last = (T.int32(b[t, i]) + table[(t - i) % 5]) % 101
            out[t] = last

    a = torch.ones(4, 32, dtype=torch.int8, device="cpu")
    found = tilecore.compile(kernel, out_idx=3, target="cpu")(a, a.clone(), 2)
    assert found.tolist() == [1 + (t - 7) % 5 + t for t in range(4)]
