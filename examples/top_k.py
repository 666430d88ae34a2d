"""The k largest of each short row, as a router picks experts: take the maximum, strike it out, and repeat."""

import torch
from common import DEVICE, check, pick

import tilecore
import tilecore.language as T

REALISTIC = {"M": 65536, "N": 256, "k": 8}
SMALL = {"M": 45, "N": 72, "k": 5}


@tilecore.jit
def top_k(x, k, rows=32):
    """Of equal values, the first comes first. A row needs k values above minus infinity."""
    M, N = T.const("M, N")
    x: T.Tensor((M, N), "float32")
    largest, places = T.empty((M, k), "float32"), T.empty((M, k), "int32")
    with T.Kernel(T.ceildiv(M, rows), threads=128) as block:
        values, candidates = T.alloc_fragment((rows, N), "float32"), T.alloc_fragment((rows, N), "int32")
        peak, place = T.alloc_fragment((rows,), "float32"), T.alloc_fragment((rows,), "int32")
        T.copy(x[block * rows, 0], values)
        for rank in T.serial(k):
            T.reduce_max(values, peak, dim=1)
            for i, j in T.Parallel(rows, N):
                candidates[i, j] = T.if_then_else(values[i, j] == peak[i], j, N)
            T.reduce_min(candidates, place, dim=1)
            for i, j in T.Parallel(rows, N):
                values[i, j] = T.if_then_else(j == place[i], -T.infinity("float32"), values[i, j])
            for i in T.Parallel(rows):
                largest[block * rows + i, rank] = peak[i]
                places[block * rows + i, rank] = place[i]
    return largest, places


def main(device=DEVICE):
    M, N, k = pick(device, REALISTIC, SMALL).values()
    x = torch.randn(M, N, device=device).mul(8).round()  # so that there are ties
    want = x.sort(dim=1, descending=True, stable=True)
    for name, got, expected in zip(("values", "indices"), top_k(x, k), want, strict=True):
        check(f"top-k {name}", got, expected[:, :k], tolerance=0)


if __name__ == "__main__":
    main()
