"""Programs of several products, in several pipelined loops that share their tiles, under forced scheduling policies.

Operands are whole numbers of at most 3 in size, so every sum is exact in any order. Each block has its own part of the
outputs, except where all add atomically.
"""

from __future__ import annotations

import re

from .policies import POLICIES
from .scripts import Argument, Script
from .writer import Writer

_MOST_TRIPS = 5
_TECHNIQUES = (
    "wgmma", "tma", "cp_async", "warp_specialization", "setmaxnreg", "deepen", "overlap", "ping_pong", "persistent",
    "rasterization", "multicast", "stream_k", "warp_stores", "trailing_stores",
)  # fmt: skip


class Products(Writer):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        pick = self.pick
        # Most policies take a loop of nothing but loads and a product, and ping-pong takes one like attention's. Few
        # random programs meet all of a policy's conditions, so some aim at one. The other policies are left to chance.
        self.aim = pick(*["stream_k", "staggered_finish"] * 2, "cluster_padding", "ping_pong", *[""] * 7)
        self.style = {"": pick("plain", "attention", "mixed", "mixed"), "ping_pong": "attention"}.get(self.aim, "plain")
        small = [] if self.aim in ("staggered_finish", "ping_pong") else [(64, 128), (64, 128)]
        self.m, self.threads = pick((128, 256), (128, 256), *small, *[(32, 64)] * (not self.aim))
        self.k = pick(32, 64)
        self.n = self.k if self.style == "attention" else pick(32, 64)
        self.dtype = pick(
            "float16", "float16", "float16", "bfloat16", "float16" if self.style == "attention" else "int8"
        )
        self.sum_type = "int32" if self.dtype == "int8" else "float32"
        self.grid = pick((1, 1), (2, 1), (1, 3), (3, 1), (2, 2), (1, 5), (2, 3), (1, 4))
        self.ctas = pick(None, 2, 2, 2, 3, 4)
        if self.aim == "ping_pong":  # a CTA has several tiles
            self.grid, self.ctas = pick(((1, 4), 2), ((1, 6), 2), ((2, 2), 2), ((1, 5), 3))
        if self.aim in ("stream_k", "cluster_padding"):  # the last wave, or the last pair, is not full
            self.grid, self.ctas = pick(((1, 3), 2), ((3, 1), 2), ((1, 5), 4), ((1, 5), 3), ((2, 3), 4))
        self.size = self.grid[1] * self.m - pick(0, 0, 5), self.grid[0] * self.n - pick(0, 0, 8)
        self.transposed = self.chance(0.6)
        self.filled: set[str] = set()  # the tiles that hold numbers on every path to here
        self.sums: dict[str, None] = {}
        for name in "a0", "a1", "b0", "b1":
            shape = (self.m, self.k) if name[0] == "a" else (self.n, self.k) if self.transposed else (self.k, self.n)
            self.declarations[name] = [f"{name} = T.alloc_shared({shape}, {self.dtype!r})"]
        self.declarations["p"] = [f"p = T.alloc_fragment({self.m, self.n}, {self.dtype!r})"]
        self.declarations["top"] = [f"top = T.alloc_fragment({self.m}, {self.sum_type!r})"]
        self.declarations["t"] = ["t = T.get_thread_binding()"]

    def script(self) -> Script:
        self.kinds.add("products")
        if self.aim == "ping_pong" or (self.style != "plain" and self.chance(0.6)):
            self.load("a0", "0", self.k)
        loops = self.pick(1, 1, 2) if self.style != "mixed" else self.pick(1, 2, 2, 3)
        for _ in range(loops):
            self.loop()
        self.kinds |= {"several loops"} if loops > 1 else set()
        for name in self.sums:
            self.store(name)
        configs = {"tilecore.disable": [name for name in _TECHNIQUES if self.chance(0.01 if self.aim else 0.05)]}
        configs["tilecore.disable"] += ["one_wave"] * bool(self.aim or self.seed % 4)  # all these grids are small
        configs |= {"tilecore.persistent_blocks": self.ctas} if self.ctas else {}
        wanted = self.aim, "alone" * bool(self.aim), "multicast" * (self.aim == "cluster_padding")
        odds = {name: 0.3 if name == "staggered_finish" else 0.6 for name in POLICIES}
        forced = tuple(name for name in POLICIES if self.chance(odds[name]) or name in wanted)
        calls = {"n": self.pick(3, 4, 5)}, {"n": self.pick(0, 1, 2)}
        if "alias" not in self.kinds and not re.search(r"\bn\b", "\n".join(self.lines)):
            calls = calls[:1]
        parts = self.tensors, self.declarations, tuple(self.lines), calls, frozenset(self.kinds), configs, forced
        return Script(self.seed, self.grid, self.threads, *parts)

    def each(self, statement: str) -> None:
        self.write(f"for i, j in T.Parallel({self.m}, {self.n}):", f"    {statement}")

    @property
    def corner(self) -> str:
        return f"by * {self.m}, bx * {self.n}"

    def accumulator(self, name: str) -> str:
        if name not in self.sums:
            self.sums[name] = None
            start = self.pick(
                *[f"T.clear({name})"] * 12, f"T.fill({name}, 2)", *[f"T.copy({name}_in[{self.corner}], {name})"] * 4, ""
            )
            self.tensors[f"{name}_in"] = Argument(self.size, self.sum_type, (-9, 9))
            self.kinds |= set() if start else {"uncleared"}
            self.declarations[name] = [
                f"{name} = T.alloc_fragment({self.m, self.n}, {self.sum_type!r})",
                start or "pass",
            ]
        return name

    def load(self, tile: str, step: str, depth: int) -> None:
        name, along = self.name(tile[0].upper()), f"{step} * {self.k}"
        if tile[0] == "a":
            shape, corner = (self.size[0], depth), f"by * {self.m}, {along}"
        elif self.transposed:
            shape, corner = (self.size[1], depth), f"bx * {self.n}, {along}"
        else:
            shape, corner = (depth, self.size[1]), f"{along}, bx * {self.n}"
        self.tensors[name] = Argument(shape, self.dtype, (-2, 2))
        self.write(f"T.copy({name}[{corner}], {tile})")
        self.filled.add(tile)

    def multiply(self, a: str, b: str, c: str, clear: str = "") -> None:
        options = ", transpose_B=True" * self.transposed + f", clear_accum={clear}" * bool(clear)
        self.write(f"T.gemm({a}, {b}, {self.accumulator(c)}{options}{', policy=1' * (self.style == 'attention')})")

    def loop(self) -> None:
        trips, stages = self.pick(1, 2, 3, 4, _MOST_TRIPS, _MOST_TRIPS), self.pick(1, 2, 3, 4)
        if self.aim == "staggered_finish":  # the loop outlasts its ring, to which two stages may be added
            trips, stages = _MOST_TRIPS, self.pick(2, 3)
        elif self.aim == "ping_pong":  # a shorter loop is not reordered
            trips = max(trips, 3)
        extent = self.pick(*[str(trips)] * (16 if self.aim else 3), "n", "by + 1")
        depth = (trips if extent.isdigit() else _MOST_TRIPS) * self.k - self.pick(0, 16 if self.dtype == "int8" else 8)
        before, step = set(self.filled), self.name("k")
        with self.under(f"for {step} in T.Pipelined({extent}, num_stages={stages})"):
            {"plain": self.plain, "attention": self.attention, "mixed": self.mixed}[self.style](step, depth)
        if extent == "n" or any(line.endswith(("break", "continue")) for line in self.lines):
            self.filled = before

    def plain(self, step: str, depth: int) -> None:
        for index in range(self.pick(1, 2, *[1] * 8 * bool(self.aim))):
            self.load(f"a{index}", step, depth)
            self.load(f"b{index}", step, depth)
            self.multiply(f"a{index}", f"b{index}", self.pick("c0", f"c{index}"), self.pick("", "", "", f"{step} == 0"))

    def attention(self, step: str, depth: int) -> None:
        if "a0" not in self.filled or self.chance(0.2):
            self.load("a0", step, depth)
        self.load("b0", step, depth)
        second = self.pick("b1", "b1", "b1", "b0")
        if early := second == "b1" and self.chance(0.3):
            self.load(second, step, depth)
        self.multiply("a0", "b0", "s", "True")
        if self.chance(0.4):
            self.write("T.reduce_max(s, top, dim=1)")
            self.each("s[i, j] = s[i, j] - top[i] + 3")
        if self.chance(0.5):
            self.each(f"{self.accumulator('c0')}[i, j] = T.min(c0[i, j], 9) - {self.pick('1', step, 's[i, j]')}")
        if chained := self.chance(0.7):
            self.each("p[i, j] = T.max(T.min(s[i, j], 3), -3)")
        else:
            self.each(f"{self.accumulator('c1')}[i, j] = T.max(c1[i, j], s[i, j])")
        if not early and self.chance(0.9 if second == "b0" else 1):
            self.load(second, step, depth)
        self.multiply("p" if chained else "a0", second, "c0")
        del self.sums["s"]
        if self.chance(0.8):  # else a needless store keeps the next tile's first product from starting early
            self.declarations["s"][1] = "pass"

    def mixed(self, step: str, depth: int) -> None:
        for _ in range(self.pick(1, 2, 2, 3)):
            a, b, c = self.pick("a0", "a0", "a1"), self.pick("b0", "b1"), self.pick("c0", "c0", "c1")
            condition = self.pick(f"{step} == 1", f"{step} % 2 == 0", f"{step} >= n", f"{step} > bx")
            for tile in self.random.sample([a, b], 2):
                if tile not in self.filled or self.chance(0.6):
                    self.load(tile, step, depth)
                elif self.chance(0.2):
                    with self.under(f"if {condition}"):
                        self.load(tile, step, depth)
            if self.chance(0.12):
                self.kinds.add(word := self.pick("break", "continue"))
                self.write(f"if {condition}:", f"    {word}")
            if self.chance(0.15):
                with self.under(f"if {condition}"):
                    self.multiply(a, b, c)
            else:
                self.multiply(a, b, c, self.pick("", "", "", "", "True", f"{step} == 0"))
            match self.pick(*[""] * 6, "best", "best", "count", "team", "overwrite"):
                case "best":
                    self.each(f"{self.accumulator('best')}[i, j] = T.max(best[i, j], {c}[i, j])")
                case "count":
                    self.tensors["counts"] = Argument((4,), "int32", (0, 9))
                    self.write(f"T.atomic_add(counts[t % 4], T.cast({a}[t % {self.m}, 3], 'int32'))")
                case "team":
                    self.kinds.add("team")
                    self.write(f"if t < {self.threads // 2}:", f"    T.fill({b}, 1)")
                case "overwrite":
                    self.write(f"{a}[t % {self.m}, t // {self.m}] = 1")

    def store(self, name: str) -> None:
        result = f"{name}_out"
        way = self.pick(*["copy"] * (6 if self.aim else 2), "staged", "add", "add to all", "elements")
        in_place = f"{name}_in" in self.declarations[name][1] and self.chance(0.7)
        narrows = self.sum_type == "float32" and not in_place and not way.startswith("add") and self.chance(0.5)
        dtype = "float16" if narrows else self.sum_type
        aliased = in_place and way != "add to all"
        self.tensors[result] = Argument(self.size, dtype, (-9, 9), f"{name}_in" if aliased else None)
        self.kinds |= {"alias"} if aliased else set()
        self.kinds |= {"atomic"} if way.startswith("add") else set()
        element = f"{result}[by * {self.m} + i, bx * {self.n} + j]"
        match way:
            case "copy":
                self.write(f"T.copy({name}, {result}[{self.corner}])")
            case "staged":
                self.write(f"{name}_staged = T.alloc_shared({self.m, self.n}, {dtype!r})")
                self.write(f"T.copy({name}, {name}_staged)", f"T.copy({name}_staged, {result}[{self.corner}])")
            case "add":
                self.each(f"T.atomic_add({element}, {name}[i, j])")
            case "add to all":
                self.write(f"T.atomic_add({result}[0, 0], {name})")
            case "elements":
                self.each(f"{element} = T.max({name}[i, j], 0)")
