"""Which tensors are loaded with the hint to leave the cache first."""

from dataclasses import replace

import pytest

import tilecore
import tilecore.language as T
from tilecore.runtime.plugins import registry
from tilecore_conformance.harness import assert_exact, guarded, poisoned, whole


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(registry().backends["cuda"], "fitted", lambda target: replace(target, cache_bytes=16384))


def row_sums(rows, width=1, repeats=1, policy=None):
    @T.prim_func
    def kernel(x: T.Tensor((rows, 256), "float32"), out: T.Tensor((repeats, rows, width), "float32")):
        with T.Kernel(T.ceildiv(rows, 8), repeats, threads=64) as (block, again):
            tile, sums = T.alloc_shared((8, 256), "float32"), T.alloc_fragment((8,), "float32")
            T.copy(x[block * 8, 0], tile, eviction_policy=policy)
            T.reduce_sum(tile, sums, dim=1)
            for i, j in T.Parallel(8, width):
                out[again, block * 8 + i, j] = sums[i]

    return kernel


@pytest.mark.parametrize(
    ("rows", "options", "disabled", "is_hinted"),
    [
        (30, {}, [], True),
        (30, {}, ["read_once"], False),
        (16, {}, [], False),  # the input fits the cache
        (30, {"width": 128}, [], False),  # the output does not
        (30, {"repeats": 2}, [], False),
        (30, {"policy": "evict_normal"}, [], False),
        (8, {"policy": "evict_first"}, [], True),
    ],
)
def test_only_a_large_input_that_is_read_once(rows, options, disabled, is_hinted):
    kernel = tilecore.compile(row_sums(rows, **options), target="sm_90", pass_configs={"tilecore.disable": disabled})
    shape = options.get("repeats", 1), rows, options.get("width", 1)
    x, out = whole((rows, 256), "float32"), poisoned(shape, "float32", kernel.device)
    kernel(guarded(x, kernel.device), out)
    assert_exact(out, x.sum(1, keepdim=True).expand(shape))
    assert ("ld.global.cs" in kernel.get_ptx()) == ("x leaves the cache first" in kernel.explain()) == is_hinted
