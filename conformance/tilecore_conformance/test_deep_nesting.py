"""Long chains compile, and what nests too deeply is refused with its place."""

import runpy

import pytest
import torch

from tilecore.errors import ProgramError

from .harness import assert_exact, guarded, poisoned

HEAD = """import tilecore.language as T
@T.macro
def descend(n, depth):
    if n > depth:
        if depth:
            descend(n, depth - 1)
@T.prim_func
def kernel(x: T.Tensor(32, "int32"), out: T.Tensor(32, "int32")):
    with T.Kernel(1, threads=32):
        t = T.get_thread_binding()
        n = x[t]
"""


def traced(folder, lines):
    file = folder / "generated.py"
    file.write_text(HEAD + "".join(f"        {line}\n" for line in lines))
    return runpy.run_path(str(file))["kernel"]


@pytest.mark.parametrize(("arms", "has_else"), [(48, False), (400, True)])
def test_a_long_chain_of_elifs(build, device, tmp_path, arms, has_else):
    lines = ["out[t] = -1", *(f"{'elif' if k else 'if'} n <= {k}: out[t] = {k * k}" for k in range(arms))]
    numbers, out = [*range(18), *range(arms - 11, arms + 3)], poisoned(32, "int32", device)
    kernel = build(traced(tmp_path, lines + ["else: out[t] = -2"] * has_else))
    kernel(guarded(torch.tensor(numbers, dtype=torch.int32), device), out)
    assert_exact(out, [n * n if n < arms else -1 - has_else for n in numbers])


@pytest.mark.parametrize(
    "line",
    [
        "out[t] = " + "".join(f"{k} if n == {k} else " for k in range(400)) + "0",
        "out[t] = " + " + ".join(["n"] * 1500),
        "out[t] = " + " or ".join(f"n == {k}" for k in range(1000)),
        "descend(n, 1000)",
    ],
    ids=["choices", "sum", "or", "recursion"],
)
def test_what_is_too_deep_is_refused(tmp_path, line):
    with pytest.raises(ProgramError, match=r"generated.py:\d+: .*too deeply"):
        traced(tmp_path, [line])


def test_names_that_each_use_the_last_twice_in_nested_branches(build, device, tmp_path):
    lines, ends = ["v0 = T.float32(n)"], []
    for depth in range(6):
        indent, names = "    " * depth, range(6 * depth, 6 * depth + 6)
        lines += [f"{indent}if n > {depth}:", *(f"{indent}    v{k + 1} = T.max(v{k}, 9 - v{k})" for k in names)]
        ends = [f"{indent}else: out[t] = {-depth}", *ends]
    lines += ["    " * 6 + "out[t] = T.int32(v36)", *ends]
    kernel, out = build(traced(tmp_path, lines)), poisoned(32, "int32", device)
    kernel(guarded(torch.arange(32, dtype=torch.int32), device), out)
    assert_exact(out, [-n if n < 6 else n for n in range(32)])
