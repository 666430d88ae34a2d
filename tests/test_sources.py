"""Kernels work wherever and however their source is written, and a mangled one compiles or is refused cleanly."""

import ast
import copy
import importlib.util
import linecache
import random
import textwrap
import warnings

import pytest
import torch

import tilecore
from tilecore.errors import InternalError, TilecoreError
from tilecore.lowering import lower
from tilecore.runtime.plugins import registry
from tilecore.target import Options
from tilecore_conformance.harness import assert_exact, poisoned

KERNEL = """\
@T.prim_func
def kernel(x: T.Tensor((size,), "float32"), out: T.Tensor((size,), "float32")):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(size):
            out[i] = x[i] * gain
"""
HEAD = "import tilecore.language as T\n"
PLAIN = f"{HEAD}size, gain = 40, 3\n{KERNEL}"


def within(head, depth, tail):
    return HEAD + head + textwrap.indent(KERNEL + "return kernel\n", "    " * depth) + tail


FORMS = {
    "future annotations": "from __future__ import annotations\n"
    + within("def f(size, gain):\n", 1, "kernel = f(40, 3)"),
    "method": within("class Maker:\n    def make(self, size=40, gain=3):\n", 2, "kernel = Maker().make()"),
    "nested closure": within("def f(size):\n    def g(gain):\n", 2, "    return g\nkernel = f(40)(3)"),
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "tabs": PLAIN.replace("    ", "\t"),
    "non-ASCII names": PLAIN.replace("size", "größe")
    .replace("x", "λ")
    .replace("out", "threadIdx")
    .replace("gain", "int"),
}


def check(program):
    x, out = torch.arange(40.0), poisoned(40, "float32", "cpu")
    tilecore.compile(program)(x, out)
    assert_exact(out, x * 3)


@pytest.mark.parametrize("form", FORMS)
def test_a_file(form, tmp_path):
    (tmp_path / "mine.py").write_bytes(FORMS[form].encode())
    spec = importlib.util.spec_from_file_location("mine", tmp_path / "mine.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    check(module.kernel)


def run_as_a_cell(text, name):
    """As a notebook does: the text is known only to `linecache`."""
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), names := {})
    return names["kernel"]


def test_a_notebook():
    check(run_as_a_cell(PLAIN, "<ipython-input-1-0123abcd>"))


RICH = """\
import tilecore.language as T
@T.prim_func
def kernel(x: T.Tensor((128, 64), "float16"), ids: T.Tensor((64,), "int32"), out: T.Tensor((64, 64)), n: T.int32):
    with T.Kernel(2, threads=128) as block:
        tile = T.alloc_shared((64, 32), "float16")
        acc = T.alloc_fragment((64, 64), "float32")
        row = T.alloc_fragment((64,), "float32")
        total = T.alloc_var("float32", 1)
        T.fill(acc, 0)
        for step in T.Pipelined(n, num_stages=2):
            T.copy(x[block * 64, step * 32], tile)
            T.gemm(tile, tile, acc, transpose_B=True)
        T.reduce_max(T.reshape(acc, (64, 64)), row, dim=1)
        for k in range(3):
            if ids[k] > 0 and n != 2:
                total += T.cast(x[k, 0], "float32")
        for i, j in T.Parallel(64, 64):
            acc[i, j] = T.if_then_else(j < n, T.exp(acc[i, j] - row[i]) / total, ids[i] // 2)
        T.atomic_add(out[0:64, 0:64], acc)
"""
SPARE_PARTS = "0 -1 3 0.5 None True 'int8' 'text' () (2,2) [1] 1<<40 n block T.float16 T.copy".split()


def mutant(seed):
    """One expression or statement of the body is replaced by another, or by a spare part."""
    choose, tree = random.Random(seed).choice, ast.parse(RICH)
    nodes = list(ast.walk(tree.body[1].body[0]))
    kind = choose([ast.expr, ast.expr, ast.expr, ast.stmt])
    own = [node for node in nodes[1:] if isinstance(node, kind) and not isinstance(getattr(node, "ctx", 0), ast.Store)]
    spare = [ast.parse(text).body[0] for text in SPARE_PARTS]
    victim, donor = choose(own), choose(choose([own, spare if kind is ast.stmt else [each.value for each in spare]]))

    class Swap(ast.NodeTransformer):
        def visit(self, node):
            return copy.deepcopy(donor) if node is victim else self.generic_visit(node)

    return ast.unparse(Swap().visit(tree))


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_mutants_compile_or_are_refused(first):
    target, outcomes = registry().resolve("sm_90"), set()
    for seed in range(first, first + 100):
        text, name = mutant(seed), f"<mutant {seed}>"
        try:
            ast.parse(text)
        except SyntaxError:
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                lower(run_as_a_cell(text, name), target, Options(), registry().hooks)
            outcomes.add("compiled")
        except TilecoreError as error:
            assert not isinstance(error, InternalError) and name in str(error), f"{error}\n{text}"
            outcomes.add("refused")
        except Exception as crash:
            pytest.fail(f"{crash!r}\n{text}")
    assert outcomes == {"compiled", "refused"}
