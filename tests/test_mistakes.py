"""A gallery of ordinary mistakes. Each gets a short error with the user's file and line, and the names that clash."""

import linecache
import math
import textwrap

import pytest

import tilecore
import tilecore.language as T
from tilecore.errors import ProgramError, TilecoreError

FRAME = """\
@T.prim_func
def kernel(x: T.Tensor((64, 32), "float16"), ids: T.Tensor((64,), "int32"), out: T.Tensor((64, 64)), n: T.int32):
    with T.Kernel(2, threads=128) as block:
        tile, other = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
        acc, row = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64,), "float32")
        tx = T.get_thread_binding()
        T.copy(x, tile); T.clear(other); T.clear(acc); T.clear(row)
"""

# The body, whose last line (or the one marked) is the wrong one, and what the message must hold.
GALLERY = [
    ("T.gemm(tile, tile, acc)", "tile", "32", "64", "transpose_B"),
    ("T.gemm(other, tile, acc)", "acc", "(32, 32)"),
    ("T.gemm(x, other, acc)", "x", "global", "T.copy"),
    ("T.gemm(tile, other, out)", "out", "T.alloc_fragment"),
    ("T.gemm(tile, other, row)", "row", "matrix"),
    ("T.gemm(tile, T.alloc_shared((32, 64), 'int8'), acc)", "float16", "int8"),
    ("T.gemm(acc, acc, acc)", "acc", "operand"),
    ("T.gemm(tile, other, acc, policy='rows')", "policy", "rows"),
    ("T.gemm(tile, other, acc, k_packing=2)", "k_packing"),
    ("T.gemm_scaled(tile, tile, tile, tile, acc)", "tile", "float16"),
    ("T.copy(tile, other)", "tile", "other", "32", "64"),
    ("T.copy(x[0:32, 0:32], tile)", "x", "tile", "32", "64"),
    ("T.copy(x[0], row)", "x", "row"),
    ("T.copy(3, tile)", "T.copy", "3"),
    ("T.copy(tile)", "copy", "dst"),
    ("T.copy(x[::2, :], tile)", "x", "step"),
    ("T.fill(tile[40:72, :], 1)", "tile", "64", "72"),
    ("T.fill(acc, row)", "row"),
    ("T.reduce_sum(acc, tile, dim=1)", "acc", "tile"),
    ("T.reduce_sum(acc, row, dim=2)", "dim", "2", "acc"),
    ("T.reduce_bitor(acc, row, dim=1)", "float32", "integer"),
    ("T.reshape(tile, (64, 64))", "tile", "2048", "4096"),
    ("T.view(tile, (64, 32), 'float32')", "tile", "bits"),
    ("T.alloc_shared((n, 4), 'float16')", "`n`", "compile time"),
    ("T.alloc_shared((0, 4), 'float16')", "0"),
    ("T.alloc_shared((4, 4), 'flaot16')", "flaot16"),
    (
        "big = T.alloc_shared((512, 512), 'float32')  # here\nT.clear(big)\nT.copy(big[0:64, 0:64], out)",
        "big",
        "232,448",
    ),
    ("out[0, 0] = tile[64, 0]", "tile", "64"),
    ("out[0, 0, 0] = 1", "out", "3", "2"),
    ("out[0.5, 0] = 1", "out", "integer"),
    ("out[0, 0] = tile + 1", "tile"),
    ("out[0, 0] = x[0, 0:4] * 2", "x"),
    ("out[0, 0] = x[0, 0] << 1", "float16"),
    ("out[0, 0] = T.reinterpret(x[0, 0], 'float32')", "16", "32"),
    ("out[0, 0] = 'one'", "one"),
    ("out[0, 0] = [1.0, 2.0][n]", "`n`", "run time"),
    ("out[0, 0] = math.exp(x[0, 0])", "run time", "T.exp"),
    ("out[0, 0] = T.exp(x[0, 0], 2)", "exp"),
    ("out[0, 0] = T.expp(x[0, 0])", "T.expp", "T.exp"),
    ("out[0, 0] = undefined", "undefined"),
    ("T.ptx_mma(tile, tile, acc)", "not supported", "T.gemm"),
    ("for i in T.Parallel(64, 64):\n    out[i, 0] = 1", "out", "[i, j]"),
    ("for i, j in T.Parallel(64):  # here\n    out[i, j] = 1", "T.Parallel"),
    ("for i in T.Parallel(64):\n    out[0, 0] += row[i]", "out", "race", "T.atomic_add"),
    ("for i in T.Parallel(64):\n    T.gemm(tile, other, acc)", "T.gemm", "T.Parallel"),
    ("for i in T.Parallel(64):\n    T.sync_threads()", "T.Parallel"),
    ("for i in T.Parallel(64):\n    break", "T.Parallel"),
    ("for i in T.serial(0, 8, 0):  # here\n    out[i, 0] = 1", "step"),
    ("for i in T.Pipelined(4, num_stages=-1):  # here\n    T.copy(x, tile)", "num_stages", "-1"),
    ("for i in range(4):\n    y = x[i, 0]\nout[0, 0] = y", "y", "T.alloc_var"),
    ("gain = 1\nif n > 0:\n    gain = 7\nout[0, 0] = gain", "gain", "T.alloc_var"),
    ("g = 1\nfor i in range(n):\n    out[i, 0] = g\n    g = 1\n    g = 7", "`g`", "next pass"),
    ("g = 1\nfor i in range(n):\n    if i > 2:\n        g = 1\n    out[i, 0] = g\n    g = 7", "`g`", "next pass"),
    ("g = 1\nfor i in range(n):\n    g = 1\n    for j in range(n):\n        out[i, j] = g\n        g = 7", "next pass"),
    ("if tx < n:\n    T.reduce_sum(acc, row, dim=1)", "all threads"),
    ("with T.Kernel(1):  # here\n    pass", "T.Kernel"),
    ("huge = T.alloc_fragment((4096, 4096), 'float32')  # here\nT.clear(huge)", "huge", "4,194,304"),
    ("for k in list(range(10**5)):\n    out[0, 0] += x[0, 0] * k", "40,000", "range(n)"),
    ("".join(f"{' ' * k}for i{k} in range(n):\n" for k in range(13)) + " " * 13 + "out[0, 0] = 1", "12 loops"),
    ("T.atomic_add(out[0, 0], 1, memory_order='strict')", "strict"),
    ("T.annotate_layout({acc: T.Layout((64, 64), lambda i, j: [j, i])})", "acc", "T.Fragment"),
    ("T.annotate_layout({tile: T.Layout((64, 32), lambda i, j: [i])})", "tile", "one place"),
]


def compile_text(text, file="mine.py"):
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    names = {"T": T, "math": math}
    exec(compile(text, file, "exec"), names)
    return tilecore.compile(names["kernel"], target="sm_90")


@pytest.mark.parametrize(("body", "words"), [(body, words) for body, *words in GALLERY], ids=[e[0] for e in GALLERY])
def test_gallery(body, words):
    text = FRAME + textwrap.indent(body, " " * 8) + "\n"
    lines = text.splitlines()
    wrong = next((number for number, line in enumerate(lines, 1) if "# here" in line), len(lines))
    with pytest.raises(ProgramError) as caught:
        compile_text(text)
    *message, quoted = str(caught.value).splitlines()
    assert message[0].startswith(f"mine.py:{wrong}: ")
    assert quoted.strip() == lines[wrong - 1].strip()
    assert len(message) <= 3
    assert [word for word in words if word not in "".join(message).partition(": ")[2]] == []


def test_a_function_with_no_source():
    with pytest.raises(TilecoreError, match="source"):
        exec(compile(FRAME, "<nowhere>", "exec"), {"T": T})
