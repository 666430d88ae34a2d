"""Exports examples/deployment, checks its values from Python and from C, and times it against the ordinary call.

It needs a GPU. The argument is the command of a Python that has torch and apache-tvm-ffi, by default this one:

    python benchmarks/exported.py .tox/exported/bin/python
"""

import re
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import tvm_ffi
from timing import back_to_back_ms

import tilecore

EXAMPLE = Path(__file__).parents[1] / "examples" / "deployment"


def host_microseconds(*calls, launches=100):
    def one_round(call):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(launches):
            call()
        return (time.perf_counter() - began) / launches * 1e6

    return [statistics.median(times) for times in zip(*([*map(one_round, calls)] for _ in range(9)), strict=True)]


def times_from_c(folder):
    headers = next(Path(torch.__file__).parents[1].glob("nvidia/*/include/cuda.h")).parent  # torch's CUDA brings it
    sources = EXAMPLE / "main.c", "kernels.c"
    driver = re.search(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())[0]  # the one that torch loaded
    libraries = driver, "-lm", "-ldl", "-lpthread"
    subprocess.run(["cc", "-O2", "-I.", "-I", headers, *sources, *libraries], cwd=folder, check=True)
    done = subprocess.run([folder / "a.out"], stdout=subprocess.PIPE, text=True)
    print(done.stdout, end="")
    done.check_returncode()
    return {name: float(ms) for name, ms in re.findall(r"(\w+): .* (\S+) ms", done.stdout)}


def main(folder, python):
    sys.path.append(str(EXAMPLE))
    scope, calls = runpy.run_path(EXAMPLE / "kernels.py"), runpy.run_path(EXAMPLE / "serve.py")["CALLS"]
    # Without out_idx, so that the ordinary call allocates no more than the exported one.
    kernels = {"normalize": tilecore.compile(scope["normalize"])}
    for name in "gemm", "attention":
        kernels[name] = tilecore.compile(scope[name].prim_func, pass_configs=scope[name].pass_configs)
    tilecore.export_library(kernels, folder / "kernels.so")
    tilecore.export_c(kernels, folder / "kernels.c")
    subprocess.run([*python, EXAMPLE / "serve.py", folder / "kernels.so"], check=True)
    in_c, library = times_from_c(folder), tvm_ffi.load_module(folder / "kernels.so")

    print(f"| {torch.cuda.get_device_name()} | Ordinary, ms | Exported | From C | Host time: ordinary, us | Exported |")
    print("|---" * 6 + "|")
    for name, kernel in kernels.items():
        arguments = next(calls[name]())[0]  # the sizes of main.c
        pair = partial(kernel, *arguments), partial(library[name], *arguments)
        device, host = back_to_back_ms(*pair), host_microseconds(*pair)
        print(f"| {name} | {device[0]:.4f} | {device[1]:.4f} | {in_c[name]:.4f} | {host[0]:.1f} | {host[1]:.1f} |")
    x, y, out = torch.randn(3, 1024, device="cuda")
    print(f"torch.add takes {host_microseconds(partial(torch.add, x, y, out=out))[0]:.1f} us of host time.")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this needs a GPU")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:] or [sys.executable])
