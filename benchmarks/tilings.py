"""Times tilings of many products on Hopper, and fits the figures of the cost model that chooses among them.

python benchmarks/tilings.py time LOG     needs a GPU; appends a line for each product
python benchmarks/tilings.py fit LOG      needs scipy; prints the figures, and how near the choices come to the best
"""

import fcntl
import json
import math
import multiprocessing
import random
import statistics
import sys
from dataclasses import asdict, astuple
from functools import partial
from unittest import mock

import programs
import torch
from timing import check, interleaved_ms

import tilecore
from tilecore_cuda_sm90.retiling import cost

WIDTHS = 768, 1024, 1280, 1536, 2048, 2112, 3072, 3584, 4096, 5120, 7168, 8192, 11008, 14336, 18944
SMS = 132


def sizes(count=96):
    draw = random.Random(0)
    return [
        (round(5000 ** math.sqrt(draw.uniform(0.03, 1))), draw.choice(WIDTHS[2:]), draw.choice(WIDTHS))
        for _ in range(count)
    ]


def compiled(size, choose):
    tilecore.disable_cache()  # its key knows nothing of `choose`
    with mock.patch.object(cost, "choose", choose):
        return tilecore.compile(programs.gemm(*size, "bfloat16", "bfloat16", 128, 256, 64, 3, 256), target="sm_90")


def survey(size):
    """The product as the cost model sees it, and the tilings that fit."""
    found = []
    compiled(size, lambda product, context: found.append((product, [*cost.tilings(product, context)])))
    return found[0]


def time_tilings(log, size):
    product, tilings = survey(size)
    ranked, by_kind = sorted(tilings, key=lambda tiling: cost.estimate(product, tiling, SMS)), {}
    for tiling in ranked[:120]:
        by_kind.setdefault((tiling.is_swapped, tiling.parts, tiling.threads), tiling)
    tried = [*dict.fromkeys([*ranked[:10], *by_kind.values()])][:20]
    kernels = [compiled(size, lambda *_, tiling=tiling: tiling) for tiling in tried]
    with open(log, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # one process at a time uses the GPU
        x, w = (torch.randn(rows, size[2], device="cuda").bfloat16() for rows in size[:2])
        out, peer, unsplit = x.new_empty(size[:2]), partial(torch.nn.functional.linear, x, w), []
        for tiling, kernel in zip(tried, kernels, strict=True):
            kernel(x, w, out.fill_(math.nan))
            check(out, peer())
            unsplit += [out.clone()] * (tiling.parts == 1)
        calls = [partial(kernel, x, w, out) for kernel in kernels]
        times = interleaved_ms(peer, *calls, rounds=5, launches=3, head_start=400_000)
        rows = [(astuple(tiling), ms * 1e3) for tiling, ms in zip(tried, times[1:], strict=True)]
        same_bits = all(torch.equal(each, unsplit[0]) for each in unsplit)
        print(json.dumps({"size": size, "peer": times[0] * 1e3, "rows": rows, "same_bits": same_bits}), file=file)


def fit(log):
    from scipy.optimize import least_squares

    with open(log) as file:
        lines = [json.loads(line) for line in file]
    cases = [(survey(line["size"])[0], {cost.Tiling(*each): us for each, us in line["rows"]}) for line in lines]

    def errors(logarithms):
        """Only the order of one product's tilings matters, so an error that they all share counts for less."""
        figures, found = cost.Figures(*map(math.exp, logarithms)), []
        for product, times in cases:
            own = [math.log(cost.estimate(product, tiling, SMS, figures) / us) for tiling, us in times.items()]
            found += [error - 0.7 * statistics.fmean(own) for error in own]
        return found

    start = [*map(math.log, astuple(cost.Figures()))]
    bounds = [x - 3 for x in start], [x + 3 for x in start]
    figures = cost.Figures(*map(math.exp, least_squares(errors, start, bounds=bounds, loss="soft_l1", f_scale=0.03).x))
    print(*(f"{name} = {value:.3g}" for name, value in asdict(figures).items()), sep="\n")
    chosen = [
        times[min(times, key=lambda each: cost.estimate(product, each, SMS, figures))] for product, times in cases
    ]
    for name, picks in ("chosen", chosen), ("best", [min(times.values()) for _, times in cases]):
        ratios = [line["peer"] / us for line, us in zip(lines, picks, strict=True)]
        print(f"{name}: {statistics.geometric_mean(ratios):.3f} of cuBLAS, worst {min(ratios):.2f}")
    print("without split-K, all tilings give the same bits:", all(line["same_bits"] for line in lines))


if __name__ == "__main__":
    command, log = sys.argv[1:]
    if command == "fit":
        fit(log)
    else:
        with multiprocessing.get_context("spawn").Pool() as pool:
            pool.map(partial(time_tilings, log), sizes(), 1)
