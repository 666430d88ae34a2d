"""Times a product whose three sizes are all dynamic, against itself with `retile` off and against cuBLAS."""

from functools import partial
from statistics import geometric_mean

import programs
import torch
from timing import interleaved_ms

import tilecore
import tilecore.language as T

TILES = (128, 256, 64, 4, 256), (128, 128, 64, 3, 128), (64, 64, 32, 2, 128)
SIZES = [
    *((rows, 4096, 4096) for rows in (1, 16, 100, 400, 4224)),
    *((side, side, side) for side in (512, 1024, 1504, 2048, 3000, 4096, 8192)),
    *((16, 14336, 4096), (2048, 14336, 4096), (8192, 768, 3072)),
    *((4096, 4096, 256), (4096, 4096, 512), (256, 256, 16384), (1024, 1024, 16384)),
]


def ratios(kernels, M, N, K):
    x, w = (torch.randn(rows, K, device="cuda", dtype=torch.bfloat16) for rows in (M, N))
    ours, other = (torch.full((M, N), torch.nan, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    calls = partial(kernels[0], x, w, ours), partial(kernels[1], x, w, other), partial(torch.mm, x, w.T, out=other)
    retiled, *others = interleaved_ms(*calls, rounds=3, head_start=300_000)
    torch.testing.assert_close(ours, x @ w.T, rtol=0.02, atol=0.02 * K**0.5)
    return [time / retiled for time in others]


if __name__ == "__main__":
    for tile in TILES:
        program = programs.gemm(*map(T.dynamic, "MNK"), "bfloat16", "bfloat16", *tile)
        kernels = [tilecore.compile(program, pass_configs={"tilecore.disable": off}) for off in ([], ["retile"])]
        columns = zip(*(ratios(kernels, *size) for size in SIZES), strict=True)
        for name, column in zip(("retile off", "cuBLAS"), columns, strict=True):
            print(f"{tile} against {name}: mean {geometric_mean(column):.2f};", *(f"{each:.2f}" for each in column))
