"""Loops of several products whose left operands are fragments. On a GPU, they also check the assembler's registers."""

import random
from dataclasses import dataclass

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, guarded, poisoned, whole
from .kernels import chained


@pytest.mark.parametrize("off", [[], ["overlap"]])
def test_an_operand_stays_in_registers_through_the_loop(build, device, off):
    q, k, v = (whole((rows, 64), "float16", 1, seed) for seed, rows in enumerate((64, 256, 256)))
    out = poisoned((64, 64), "float32", device)
    build(chained(64, 64, 4, 2), pass_configs={"tilecore.disable": off})(*(guarded(t, device) for t in (q, k, v)), out)
    assert_exact(out, q.double() @ k.double().T @ v.double())


@pytest.mark.parametrize("change", ["none", "tile", "tile after", "fragment", "fragment after", "stored"])
def test_a_fragment_that_was_copied_from_a_tile(build, device, target, change):
    @T.prim_func
    def kernel(a: T.Tensor((3, 64, 32), "float16"), b: T.Tensor((32, 64), "float16"), out: T.Tensor((2, 64, 64))):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            held, acc = T.alloc_fragment((32, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            for src, dst in ((b, held), (held, right)) if change == "stored" else ((b, right), (right, held)):
                T.copy(src, dst)
            changed = right if "tile" in change else held
            if change in ("tile", "fragment"):
                T.fill(changed, 1)
            T.clear(acc)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(a[step, :, :], left)
                T.gemm(left, held, acc)
                if "after" in change:
                    T.fill(changed, 1)
            T.copy(acc, out[0, :, :])
            T.copy(right, out[1, :32, :])
            T.copy(right, out[1, 32:, :])

    a, b = whole((3, 64, 32), "float16"), whole((32, 64), "float16", seed=1)
    out, compiled, ones = poisoned((2, 64, 64), "float32", device), build(kernel), torch.ones_like(b)
    compiled(guarded(a, device), guarded(b, device), out)
    rights = {"fragment": [ones] * 3, "fragment after": [b, ones, ones]}.get(change, [b] * 3)
    assert_exact(out[0], (a.double() @ torch.stack(rights).double()).sum(0))
    assert_exact(out[1], (ones if "tile" in change else b).repeat(2, 1))
    if "wgmma" in target.features:
        assert ("held is read from right" in compiled.explain()) == (change in ("none", "stored"))


@dataclass(frozen=True)
class Chain:
    """In each step, product n multiplies a left operand by the tile `b[step, n]`, and adds to `out[n]`."""

    lefts: tuple[str, ...]  # where each left operand comes from
    rows: int
    size: int
    steps: int
    stages: int

    @classmethod
    def drawn(cls, draw):
        sources = ["held", "held", "ones", "reloaded", "shared"]
        later = draw.choices([*sources, *["previous"] * 4, "masked"], k=draw.randint(1, 2))
        rows, size = draw.choice([64, 128]), draw.choice([16, 32, 32, 64, 64])
        return cls((draw.choice(sources), *later), rows, size, draw.randint(2, 5), draw.randint(0, 3))

    def program(self):
        lefts, rows, size, count = self.lefts, self.rows, self.size, len(self.lefts)
        feeds = [left in ("previous", "masked") for left in (*lefts[1:], "")]
        A, B = T.Tensor((count, rows, size), "float16"), T.Tensor((self.steps, count, size, size), "float16")

        @T.prim_func
        def chain(a: A, b: B, out: T.Tensor((count, rows, size), "float32")):
            with T.Kernel(1, threads=2 * rows):
                xs = [(T.alloc_shared if s == "shared" else T.alloc_fragment)((rows, size), "float16") for s in lefts]
                ws = [T.alloc_shared((size, size), "float16") for _ in lefts]
                sums = [T.alloc_fragment((rows, size), "float32") for _ in lefts]
                for n, source in enumerate(lefts):
                    T.clear(sums[n])
                    if source in ("held", "shared"):
                        T.copy(a[n, :, :], xs[n])
                for step in T.Pipelined(self.steps, num_stages=self.stages):
                    for n, left in enumerate(lefts):
                        T.copy(b[step, n, :, :], ws[n])
                        if left == "ones":
                            T.fill(xs[n], 1)
                        elif left == "reloaded":
                            T.copy(a[n, :, :], xs[n])
                        elif left in ("previous", "masked"):
                            for i, j in T.Parallel(rows, size):
                                is_kept = j < (size // 2 if left == "masked" else size)
                                xs[n][i, j] = T.if_then_else(is_kept, T.clamp(sums[n - 1][i, j], -3, 3), 0)
                        T.gemm(xs[n], ws[n], sums[n], clear_accum=feeds[n], policy=T.GemmWarpPolicy.FullRow)
                for n, _ in enumerate(lefts):
                    T.copy(sums[n], out[n, :, :])

        return chain

    def expected(self, a, b):
        out = torch.zeros_like(a)
        for step in range(self.steps):
            for n, left in enumerate(self.lefts):
                x = torch.ones_like(a[n]) if left == "ones" else a[n]
                if left in ("previous", "masked"):
                    x = out[n - 1].clamp(-3, 3) * (torch.arange(self.size) < self.size // (1 + (left == "masked")))
                is_cleared = self.lefts[n + 1 : n + 2] in (("previous",), ("masked",))
                out[n] = x @ b[step, n] + (0 if is_cleared else out[n])
        return out


def test_random_chains(build, device, batch):
    number, count = batch
    draw = random.Random(number)
    for _ in range(-(-count // 2)):
        chain, off = Chain.drawn(draw), draw.choice([[], [], ["overlap"], ["warp_specialization"]])
        a = whole((len(chain.lefts), chain.rows, chain.size), "float16", 2)
        b = whole((chain.steps, len(chain.lefts), chain.size, chain.size), "float16", 2, seed=1)
        out = poisoned(a.shape, "float32", device)
        print(chain, off)
        build(chain.program(), pass_configs={"tilecore.disable": off})(guarded(a, device), guarded(b, device), out)
        assert_exact(out, chain.expected(a.double(), b.double()))
