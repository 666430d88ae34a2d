"""The generator's interpreter gives the meanings that are worked out here, and its programs reach every policy."""

import textwrap
from functools import partial

import pytest

import tilecore
from tilecore_conformance.generator import policies_in, script
from tilecore_conformance.generator.interpreter import interpret
from tilecore_conformance.generator.values import Buffer

MEANINGS = {
    "out[t] = t + 1\nout[t] = out[3 - t]": [4, 3, 2, 1],
    "for k in range(t):\n if k == 1: continue\n out[t] += k + 1": [0, 1, 1, 4],
    "while out[t] < 9:\n out[t] += 2\n if out[t] > t: break\nif t == 0: return\nout[t] += 1": [2, 3, 5, 5],
    "for k in range(2147483645, 2147483647, 5): out[t] += 1": [1, 1, 1, 1],
    "out[t] = (t + 2147483646) // 2": [2**30 - 1, 2**30 - 1, -(2**30), -(2**30)],
    "a = T.cast(t, 'uint8')\nb = a - T.cast(2, 'uint8')\nout[t] = b + abs(a - T.cast(2, 'uint8'))": [256, 256, 0, 2],
    "v = [T.alloc_var('int32', init=t * n) for n in [1, 5]]\nv[0], v[1] = v[1], v[0]\nout[t] = v[0] - v[1]": [
        0,
        4,
        8,
        12,
    ],
    "T.atomic_add(out[t // 2 * 9], t + 1)\nn = out[0]\nT.atomic_max(out, n)": [3, 3, 3, 3],
    "same[t] = 7\nif t < 2:\n for i in T.Parallel(3): out[i] += i": [7, 8, 9, 7],
}


@pytest.mark.parametrize("body", MEANINGS, ids=range(len(MEANINGS)))
def test_the_interpreter(body):
    head = "def kernel():\n with T.Kernel(1, 1, threads=4) as (bx, by):\n  t = T.get_thread_binding()\n"
    out = Buffer([0, 0, 0, 0], "int32")
    interpret(head + textwrap.indent(body, "  "), {"out": out, "same": out})
    assert out.data.tolist() == MEANINGS[body]


@pytest.mark.parametrize(
    ("seed", "policies"),
    [
        (8, {"staggered_finish", "multicast"}),
        (131, {"ping_pong", "next_tile", "multicast"}),
        (104, {"stream_k", "trailing_stores"}),
    ],
)
def test_forced_policies_meet_each_other(seed, policies):
    """This fails if an estimate that the generator replaces has been renamed."""
    assert policies <= policies_in(script(seed).compile(partial(tilecore.compile, target="sm_90")).explain())


def test_stream_k_takes_precedence_over_a_staggered_finish():
    kernel = script(143).check(partial(tilecore.compile, target="sm_90"), "cpu")
    assert "staggered_finish declined: CTAs share the loop's iterations" in kernel.explain()
