"""Draws a program statement by statement, writing each twice: in the tile language and in NumPy.

Every tile has a bound on the size of its whole numbers, within what its dtype holds exactly. A value that could pass
the bound is folded back by a remainder. So the reference can work in int64, whatever the order of the sums.
"""

from __future__ import annotations

import math
from contextlib import contextmanager
from dataclasses import dataclass, replace

from hypothesis import strategies as st

from .case import Case, Tensor

EXACT = {
    "float32": 1 << 24, "float16": 2048, "bfloat16": 256, "int32": 1 << 30, "int8": 127, "int16": 32767,
    "int64": 1 << 30, "float64": 1 << 30, "float8_e4m3fn": 16, "int4": 7, "float4_e2m1fn": 4,
}  # fmt: skip
INTEGER_BITS = {"int4": 4, "int8": 8, "int16": 16, "int32": 32}
DTYPES = [*EXACT, "float32", "float32", "float16", "int32"]
IN_TORCH = [dtype for dtype in DTYPES if dtype not in ("int4", "float4_e2m1fn")]
EXTENTS = [8, 16, 32, 64, 1, 2, 3, 4, 5, 7, 12, 24, 31, 33, 40, 48, 96, 128, 229]
THREADS = [128, 32, 64, 256, 128, 256, 1, 8, 16, 33, 96, 100, 160, 384, 1024]
MOST_SHARED_BYTES = 56 << 10  # fits every target
MOST_TRIPS = 5


@dataclass(frozen=True)
class Tile:
    name: str
    shape: tuple[int, ...]
    dtype: str
    scope: str
    bound: int  # of what a statement may write
    reach: int  # of what may be read: products add to an accumulator beyond its bound
    root: str
    array: str  # how the reference names its contents

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Writer:
    def __init__(self, draw) -> None:
        self.draw = draw
        self.threads = self.pick(THREADS)
        self.counters = {"bx": self.pick([1, 2, 3]), "by": self.pick([1, 2])}  # each with its most passes
        self.grid = self.counters["by"], self.counters["bx"]
        self.tiles: list[Tile] = []
        self.tensors: list[Tensor] = []
        self.lines: list[tuple[int, str, str]] = []
        self.kinds: set[str] = set()
        self.depth = self.names = self.shared_bytes = 0
        self.most_elements = min(8192, 64 * self.threads + 256)

    def pick(self, options):
        return options[self.draw(st.integers(0, len(options) - 1))]

    def chance(self, one_in: int) -> bool:
        return self.pick(range(one_in)) == one_in - 1

    def name(self, prefix: str) -> str:
        self.names += 1
        return f"{prefix}{self.names}"

    def write(self, kernel: str, reference: str = "") -> None:
        self.lines.append((self.depth, kernel, reference))

    @contextmanager
    def nested(self, kernel: str, reference: str):
        """What is allocated inside ends with it."""
        self.write(kernel, reference)
        outer = list(self.tiles), dict(self.counters)
        self.depth += 1
        self.write("pass", "pass")
        yield
        self.depth -= 1
        self.tiles, self.counters = outer

    # Storage

    def shape(self) -> tuple[int, ...]:
        if self.tiles and self.chance(2):
            known = self.pick(self.tiles).shape
            return known[::-1] if self.chance(4) else known
        shape: list[int] = []
        for _ in range(self.pick([2, 2, 1, 3])):
            shape.append(self.pick([n for n in EXTENTS if n * math.prod(shape) <= self.most_elements]))
        return tuple(shape)

    def allocate(self, shape, dtype=None, scope=None, bound=None) -> Tile:
        dtype = dtype or self.pick(DTYPES if shape[-1] % 2 == 0 else IN_TORCH)
        scope = scope or self.pick(["fragment", "fragment", "shared"])
        size = math.prod(shape) * (8 if "64" in dtype else 4 if "32" in dtype else 2 if "16" in dtype else 1) + 1024
        if scope == "shared" and self.shared_bytes + size > MOST_SHARED_BYTES:
            scope = "fragment"
        self.shared_bytes += size * (scope == "shared")
        name, bound = self.name(scope[0]), min(bound or self.pick([100, 7, 1000]), EXACT[dtype])
        self.write(f"{name} = T.alloc_{scope}({shape}, {dtype!r})", f"{name} = np.full({shape}, 9999)")
        return Tile(name, shape, dtype, scope, bound, bound, name, name)

    def writable(self) -> list[Tile]:
        return [tile for tile in self.tiles if tile.bound]

    def tensor(self, shape, dtype: str, bound: int = 0, role: str = "input") -> str:
        self.tensors.append(Tensor(self.name("x" if role == "input" else "out"), tuple(shape), dtype, bound, role))
        return self.tensors[-1].name

    # Statements

    def load(self, tile: Tile | None = None, along: dict[int, str] | None = None) -> Tile:
        """Each axis of the tensor may be walked by a counter, start off its edge, and end within a tile."""
        tile = tile or self.allocate(self.shape())
        dtype = tile.dtype if tile.dtype in IN_TORCH and not self.chance(6) else self.pick(IN_TORCH)
        origin, shape, tidy = [], [], not self.chance(3)
        for axis, extent in enumerate(tile.shape):
            counter = (along or {}).get(axis) or self.pick([None, *self.counters])
            total = extent * self.counters.get(counter, 1)
            # An origin that is always negative would count from the end.
            offset = 0 if tidy else self.pick([0, 0, 1, 8, *[-3] * (total - extent >= 3)])
            origin.append(f"{counter} * {extent} + {offset}" if counter else str(offset))
            shortfall = self.pick([0, 0, 16, 32] if tidy else [0, 1, 5, 8])
            shape.append(total - shortfall if total > shortfall + max(offset, 0) else total + max(offset, 0))
        source, start = self.tensor(shape, dtype, min(tile.bound, EXACT[dtype])), ", ".join(origin)
        self.write(
            f"T.copy({source}[{start}], {tile.name})", f"{tile.name}[:] = box({source}, [{start}], {tile.shape})"
        )
        return self.keep(tile)

    def keep(self, tile: Tile) -> Tile:
        self.tiles += [tile] * (tile not in self.tiles)
        return tile

    def index(self, extent: int, axes: dict[str, int], own: str | None) -> str:
        """An index below `extent`. Most follow a loop's axis, as in real programs."""
        matching = [axis for axis, n in axes.items() if n == extent]
        if matching and not self.chance(5):
            return own if own in matching and not self.chance(4) else self.pick(matching)
        (axis, n), (other, m) = self.pick(list(axes.items())), self.pick(list(axes.items()))
        if axis != other and n * m == extent:
            return f"{axis} * {m} + {other}"
        return self.pick([
            f"{axis} * {extent // n}" if extent >= n else f"{axis} // {-(-n // extent)}",
            f"{axis} % {extent}",
            f"{extent - 1} - {axis} % {extent}",
            f"({axis} * {self.pick([1, 2, 3])} + {self.pick([other, '1', *self.counters])}) % {extent}",
            str(self.pick(range(extent))),
        ])  # fmt: skip

    def compute(self, target: Tile | None = None, must_read: Tile | None = None) -> Tile:
        """A parallel loop. It reads its own target only at the element that it writes."""
        in_place = target in self.tiles
        target = target or self.allocate(self.shape())
        axes = dict(zip("ijk", target.shape, strict=False))
        kind, own = self.pick(["int32", "float32"]), ", ".join(axes)

        def element(tile: Tile, place: str | None = None) -> tuple[str, str, int]:
            place = place or ", ".join(self.index(n, axes, a) for n, a in zip(tile.shape, "ijk", strict=False))
            term = f"{tile.name}[{place}]", f"{tile.array}[{place}]", tile.reach
            ours, theirs, reach = _folded(*term, 1000)
            return f"T.cast({ours}, {kind!r})", theirs, reach

        others = [tile for tile in self.tiles if tile.root != target.root]
        terms = [element(must_read)] if must_read else []
        terms += [element(self.pick(others)) for _ in range(self.pick([1, 2, 0]) if others else 0)]
        terms += [element(target, own)] if in_place and (must_read or self.chance(2)) else []
        if not terms or self.chance(4):
            ramp = f"({' + '.join(f'{axis} * {3 + 2 * n}' for n, axis in enumerate(axes))} + bx) % 13"
            terms.append((f"T.cast({ramp}, {kind!r})", f"({ramp})", 13))
        ours, theirs, reach = terms[0]
        for other, other_theirs, other_reach in terms[1:]:
            test = f"{self.pick(list(axes))} % 3 < {self.pick(['1', '2', 'bx'])}"
            forms = [
                ("({} + {})", "({} + {})", reach + other_reach),
                ("({} - {})", "({} - {})", reach + other_reach),
                ("T.max({}, {})", "np.maximum({}, {})", max(reach, other_reach)),
                (f"T.if_then_else({test}, {{}}, {{}})", f"np.where({test}, {{}}, {{}})", max(reach, other_reach)),
                *[("({} * {})", "({} * {})", reach * other_reach)] * (reach * other_reach < 1 << 20),
            ]
            form, their_form, reach = self.pick(forms)
            ours, theirs = form.format(ours, other), their_form.format(theirs, other_theirs)
        ours, theirs, _ = _folded(ours, theirs, reach, target.bound)
        with self.nested(f"for {own} in T.Parallel{target.shape}:", "if True:"):
            self.write("", f"{own}, = np.ix_(*map(range, {target.shape}))")
            store = f"{target.name}[{own}] = T.cast({ours}, {target.dtype!r})"
            if in_place and self.chance(4):
                test = f"({' + '.join(axes)}) % 3 != 1"
                self.write(f"if {test}: {store}", f"{target.name}[:] = np.where({test}, {theirs}, {target.name})")
            else:
                self.write(store, f"{target.name}[:] = {theirs}")
        return self.keep(target)

    def update(self) -> None:
        self.compute(self.pick(self.writable()))

    def reload(self) -> None:
        self.load(self.pick(self.writable()))

    def fill(self) -> None:
        tile = self.pick(self.writable())
        part, value = self.part(tile, [self.pick(range(1, n + 1)) for n in tile.shape]), self.pick([0, 2, -1])
        self.write(f"T.fill({tile.name}[{part}], {value})", f"{tile.name}[{part}] = {value}")

    def part(self, tile: Tile, shape) -> str:
        starts = [self.pick([0, n - m, (n - m) // 2]) for n, m in zip(tile.shape, shape, strict=True)]
        return ", ".join(f"{start}:{start + m}" for start, m in zip(starts, shape, strict=True))

    def copy(self) -> None:
        source = self.pick(self.tiles)
        fitting = [t for t in self.writable() if len(t.shape) == len(source.shape) and t.bound >= source.reach]
        if fitting and self.chance(2):
            target = self.pick(fitting)
            shape = [self.pick([n, n, (n + 1) // 2]) for n in map(min, source.shape, target.shape)]
            there, here = self.part(source, shape), self.part(target, shape)
            self.write(
                f"T.copy({source.name}[{there}], {target.name}[{here}])",
                f"{target.name}[{here}] = {source.array}[{there}].copy()",
            )
        elif dtypes := [dtype for dtype in IN_TORCH if EXACT[dtype] >= source.reach]:
            target = self.keep(self.allocate(source.shape, self.pick(dtypes), bound=source.reach))
            self.write(f"T.copy({source.name}, {target.name})", f"{target.name}[:] = {source.array}")

    def reduce(self) -> None:
        source = self.pick(self.tiles)
        if source.reach > 1000 or (source.scope == "shared" and self.chance(2)):
            source = self.compute(self.allocate(source.shape, scope="fragment"), must_read=source)
        axis, is_integer = self.pick(range(len(source.shape))), source.dtype.startswith("int")
        op = self.pick(["sum", "max", "min", "abssum", "absmax", *["bitand", "bitor", "bitxor"] * is_integer])
        reach = source.reach * (source.shape[axis] if "sum" in op else 2 if "bit" in op else 1)
        shape = source.shape[:axis] + source.shape[axis + 1 :] or (1,)
        dtypes = [d for d in IN_TORCH if EXACT[d] >= 2 * reach + 16 and (d.startswith("int") or "bit" not in op)]
        if not dtypes:
            return
        target = self.allocate(shape, self.pick(dtypes), bound=7)
        function = {"sum": "add", "max": "maximum", "min": "minimum"}.get(op[-3:], f"bitwise_{op[3:]}")
        result = f"np.{function}.reduce({'abs' * ('abs' in op)}({source.array}), {axis})"
        keeps = op != "abssum" and self.chance(3)
        if keeps:
            self.load(target)
            self.tiles.remove(target)
            result = f"np.{function}({target.name}, {result})"
        arguments = f"{source.name}, {target.name}, dim={axis}{', clear=False' * keeps}"
        self.write(f"T.reduce_{op}({arguments})", f"{target.name}[:] = {result}")
        self.keep(replace(target, bound=reach + 8, reach=reach + 8))
        self.kinds.add("reduce")

    def view(self) -> None:
        tile, name = self.pick(self.tiles), self.name("v")
        bits = INTEGER_BITS.get(tile.dtype)
        others = [d for d, n in INTEGER_BITS.items() if bits and n != bits and tile.size * bits % max(n, 8) == 0]
        dtype = self.pick(others) if others and self.chance(2) else tile.dtype
        left, shape = tile.size * (bits or 1) // (INTEGER_BITS.get(dtype) or 1), []
        for _ in range(self.pick([1, 1, 0, 2])):
            shape.append(self.pick([n for n in range(1, left + 1) if left % n == 0]))
            left //= shape[-1]
        view = replace(tile, name=name, shape=(*shape, left))
        if dtype == tile.dtype:
            array = f"{tile.array}.reshape({view.shape})"
            self.write(f"{name} = T.reshape({tile.name}, {view.shape})", f"{name} = {array}")
            view = replace(view, array=array)
        else:  # it is only read, so the reference can work its bits out afresh each time
            self.write(f"{name} = T.view({tile.name}, {view.shape}, {dtype!r})")
            array = f"rebits({tile.array}, {bits}, {INTEGER_BITS[dtype]}).reshape({view.shape})"
            view = replace(view, dtype=dtype, bound=0, reach=1 << INTEGER_BITS[dtype] - 1, array=array)
        self.keep(view)
        self.compute(self.allocate(view.shape), must_read=view)
        self.kinds.add("view")

    def product(self, is_pipelined: bool = False) -> None:
        dtype = self.pick(["float16", "float16", "bfloat16", "float32", "int8", "float8_e4m3fn", "float64"])
        sums = {"int8": "int32", "float64": "float64"}.get(dtype, "float32")
        tidy = not self.chance(4)
        rows = [64, 128, 32, 16] if tidy else [1, 8, 24, 40, 33, 64]
        m = self.pick([m for m in rows if m * 8 <= 2 * self.most_elements])
        columns = [64, 32, 128, 16, 8, 48] if tidy else [1, 8, 24, 56, 17]
        n = self.pick([n for n in columns if m * n <= 2 * self.most_elements])
        k = self.pick([32, 64, 16] if tidy else [4, 8, 40, 19])
        acc = replace(self.allocate((m, n), sums, "fragment", 100), reach=1 << 22)
        start = self.pick(["clear", "first", "load"])
        if start == "load":
            self.load(acc)
        else:
            self.write(f"T.clear({acc.name})", f"{acc.name}[:] = 0")
        self.keep(acc)

        def operand(shape, is_left: bool, step: str | None) -> tuple[str, str, bool]:
            flipped = self.chance(4 if is_left else 2)
            scope = "fragment" if self.chance(4 if is_left else 10) else "shared"
            tile = self.allocate(shape[:: -1 if flipped else 1], dtype, scope, 3)
            if scope == "fragment" and self.chance(2):
                self.compute(tile, must_read=self.pick(self.tiles))
            else:
                depth = int(is_left != flipped)
                self.load(tile, step and {depth: step, 1 - depth: "by" if is_left else "bx"})
            return tile.name, tile.name + ".T" * flipped, flipped

        def multiply(step: str | None) -> None:
            (a, their_a, flip_a), (b, their_b, flip_b) = operand((m, k), True, step), operand((k, n), False, step)
            clear = "False" if start != "first" else f"{step} == 0" if step else "True"
            policy = self.pick(["Square", "FullRow", "FullCol"])
            self.write(
                f"T.gemm({a}, {b}, {acc.name}, {flip_a}, {flip_b}, T.GemmWarpPolicy.{policy}, clear_accum={clear})",
                f"{acc.name}[:] = (0 if {clear} else {acc.name}) + {their_a} @ {their_b}",
            )

        if is_pipelined:
            with self.loop() as step:
                multiply(step)
                self.statements(self.pick([0, 0, 1, 2]))
        else:
            multiply(None)
        self.kinds.add("gemm")

    def pipelined_product(self) -> None:
        self.product(is_pipelined=True)

    @contextmanager
    def loop(self):
        step, stages = self.name("step"), self.pick([2, 3, 1, 4, 0])
        trips = self.pick(["3", "n", "5", "1", "2", "bx + 1", f"{[*self.counters][-1]} % 3"])
        with self.nested(f"for {step} in T.Pipelined({trips}, num_stages={stages}):", f"for {step} in range({trips}):"):
            last = {name: min(count, 3) - 1 for name, count in self.counters.items()}
            self.counters[step] = max(1, eval(trips.replace("% 3", ""), {"n": MOST_TRIPS} | last))
            yield step
        self.kinds |= {"pipeline"} if stages else set()

    def pipeline(self) -> None:
        """A loop that streams a tile, or carries one from pass to pass, into a tile outside it."""
        total = self.pick(self.writable())
        carried = self.load(self.allocate(total.shape, scope="shared")) if self.chance(4) else None
        with self.loop() as step:
            if carried:
                self.compute(total, must_read=carried)
            tile = carried or self.allocate(total.shape if self.chance(2) else self.shape(), scope="shared")
            if carried and self.chance(2):
                with self.nested(f"if {step} % 2 == 0:", f"if {step} % 2 == 0:"):
                    self.load(tile, {0: step})
            else:
                self.load(tile, {self.pick(range(len(tile.shape))): step})
            self.statements(self.pick([0, 0, 1]))
            self.compute(total, must_read=tile)

    def branch(self) -> None:
        tile = self.pick(self.tiles)
        place = ", ".join(str(self.pick(range(n))) for n in tile.shape)
        counted = f"({self.pick(list(self.counters))} + n) % 2 == 0"
        by_data = f"T.cast({tile.name}[{place}], 'float32') > 0", f"{tile.array}[{place}] > 0"
        for head in self.pick([[(counted, counted)], [by_data], [(counted, counted), None], [by_data, None]]):
            with self.nested(*([f"if {test}:" for test in head] if head else ["else:"] * 2)):
                self.statements(self.pick([0, 1]))
                self.update()
        self.kinds.add("branch")

    def add_atomically(self) -> None:
        tile = self.pick(self.tiles)
        if tile.reach <= 10_000 and tile.dtype in ("float32", "int32"):
            out = self.tensor(tile.shape, tile.dtype, role="sum")
            self.write(f"T.atomic_add({out}, {tile.name})", f"{out} += {tile.array}")

    def store(self, tile: Tile) -> None:
        dtype = self.pick([d for d in (tile.dtype, *IN_TORCH) if d in IN_TORCH and EXACT[d] >= tile.reach] or ["int64"])
        shape = [max(1, n - self.pick([0, 0, 0, 1, 8])) for n in tile.shape]
        out = self.tensor((*self.grid, *shape), dtype, role="output")
        if tile.scope == "fragment" and dtype in EXACT and tile.reach <= EXACT[dtype] and self.chance(3):
            staged = self.allocate(tile.shape, dtype, "shared")
            self.write(f"T.copy({tile.name}, {staged.name})")
            tile = replace(tile, name=staged.name)
        self.write(
            f"T.copy({tile.name}, {out}[by, bx{', 0' * len(shape)}])",
            f"{out}[by, bx] = box({tile.array}, {[0] * len(shape)}, {shape})",
        )

    def statements(self, count: int) -> None:
        simple = [self.compute, self.update, self.load, self.reduce, self.reduce, self.view, self.view, self.copy]
        simple += [self.reload, self.fill, self.product, self.add_atomically]
        nesting = [self.pipeline, self.pipelined_product, self.branch]
        for _ in range(count):
            self.pick(simple + nesting * max(2 - self.depth, 0))()

    def case(self) -> Case:
        self.load()
        self.statements(self.pick([3, 2, 4, 5, 1]))
        for tile in self.tiles[::-1]:
            if tile is self.tiles[-1] or self.chance(2):
                self.store(tile)
        parameters = [f"    {each.name}: T.Tensor({each.shape}, {each.dtype!r})," for each in self.tensors]
        launch = f"    with T.Kernel({self.grid[1]}, {self.grid[0]}, threads={self.threads}) as (bx, by):"
        kernel = ["@T.prim_func", "def generated(", *parameters, "    n: T.int32,", "):", launch]
        kernel += ["    " * (depth + 2) + line for depth, line, _ in self.lines if line not in ("", "pass")]
        reference = [f"for by, bx in np.ndindex{self.grid}:"]
        reference += ["    " * (depth + 1) + line for depth, _, line in self.lines if line]
        trips = tuple(dict.fromkeys([self.pick([MOST_TRIPS, 3, 4]), self.pick([0, 1, 2])]))
        return Case("\n".join(kernel) + "\n", "\n".join(reference), tuple(self.tensors), trips, frozenset(self.kinds))


def _folded(ours: str, theirs: str, reach: int, bound: int) -> tuple[str, str, int]:
    if reach <= bound:
        return ours, theirs, reach
    half = min(bound, 500)
    return f"(T.cast({ours}, 'int32') % {2 * half + 1} - {half})", f"({theirs} % {2 * half + 1} - {half})", half


@st.composite
def programs(draw) -> Case:
    return Writer(draw).case()
