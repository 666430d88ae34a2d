"""How compiling grows with a program, how soon one past the limits is refused, and whether anything leaks.

It needs no GPU, but then launches nothing.
"""

import gc
import os
import sys
import time
from pathlib import Path

import programs
import torch

import tilecore
import tilecore.language as T

HAS_GPU = torch.cuda.is_available()


def rounds_of_work(rounds, columns):
    @T.prim_func
    def kernel(x: T.Tensor((64, columns)), out: T.Tensor((rounds, 64))):
        with T.Kernel(1, threads=128):
            values, sums = T.alloc_fragment((64, columns), "float32"), T.alloc_fragment((64,), "float32")
            T.copy(x, values)
            for number in list(range(rounds)):
                for i, j in T.Parallel(64, columns):
                    values[i, j] = values[i, j] * values[i, j] + number
                T.reduce_sum(values, sums, dim=1)
                T.copy(sums, out[number, :])

    return kernel


def host_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def gpu_megabytes():
    return -torch.cuda.mem_get_info()[0] / 1e6 if HAS_GPU else 0


def report(name, action):
    host, gpu, began = host_megabytes(), gpu_megabytes(), time.perf_counter()
    try:
        action()
    except tilecore.errors.ProgramError:
        name += " (refused)"
    seconds = time.perf_counter() - began
    print(
        f"| {name} | {seconds:.2f} s | {host_megabytes() - host:.0f} MB | {gpu_megabytes() - gpu:.0f} MB |", flush=True
    )


def compile_and_launch(compiles, launches):
    for number in range(compiles):
        kernel = tilecore.compile(programs.add(1024 + number, 1024, 128))
        tensors = torch.zeros(3, 2048, device=kernel.device)[:, : 1024 + number].unbind()
        for _ in range(launches * HAS_GPU):
            kernel(*tensors)


if __name__ == "__main__":
    tilecore.disable_cache()
    compile_and_launch(20, 10)
    compiles = int(sys.argv[1]) if sys.argv[1:] else 1000
    print("| | Time | Host memory kept | GPU memory kept |\n|---|---|---|---|")
    for rounds, columns in (4, 64), (40, 64), (4, 640), (100_000, 64), (4, 1 << 20):
        report(f"{rounds} rounds on 64x{columns}", lambda: tilecore.compile(rounds_of_work(rounds, columns)))  # noqa: B023
    report(f"{compiles} compiles", lambda: compile_and_launch(compiles, 1))
    if HAS_GPU:
        report("a million launches", lambda: compile_and_launch(1, 1_000_000))
