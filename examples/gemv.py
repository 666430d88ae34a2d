"""A matrix times a vector. It is all memory traffic: each thread sums its own columns, and they meet at the end."""

from common import DEVICE, check, halves, pick

import tilecore
import tilecore.language as T

REALISTIC = {"N": 14336, "K": 8192}
SMALL = {"N": 37, "K": 2104}


@tilecore.jit
def gemv(w, x, rows=4, tile_k=1024):
    N, K = T.const("N, K")
    w: T.Tensor((N, K), "float16")
    x: T.Tensor((K,), "float16")
    out = T.empty((N,), "float16")
    with T.Kernel(T.ceildiv(N, rows), threads=128) as block:
        terms, sums = T.alloc_fragment((rows, tile_k), "float32"), T.alloc_fragment((rows,), "float32")
        T.clear(terms)
        for step in T.serial(T.ceildiv(K, tile_k)):
            for i, j in T.Parallel(rows, tile_k):
                k = step * tile_k + j
                terms[i, j] += T.float32(w[block * rows + i, k]) * T.float32(x[k])
        T.reduce_sum(terms, sums, dim=1)
        T.copy(sums, out[block * rows])
    return out


def main(device=DEVICE):
    N, K = pick(device, REALISTIC, SMALL).values()
    w, x = halves(device, (N, K), (K,))
    check("gemv", gemv(w, x), w.float() @ x.float())


if __name__ == "__main__":
    main()
