"""Programs of threads and teams: branches, loops, jumps, atomics, aliased tensors, containers and extreme integers.

They are free of races by construction. A block touches only its own part of a tensor, except to add atomically to
sums that nothing reads. No statement stores to a buffer that another lane reads in that statement. The two arms of a
branch that parts the threads have no buffer in common.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from .integers import TYPES, Integers
from .scripts import MAY_BE_REFUSED, Argument, Script, limits
from .writer import Writer

_PRIME = 1009  # keeps ordinary values small
_SLABS = 4
_DEEPEST = 3
_THEMES = "teams", "loops", "jumps", "atomics", "aliases", "containers", "integers", "tiles"


@dataclass(frozen=True)
class Place:
    """What a statement may do where it stands."""

    buffers: tuple[str, ...]
    threads: frozenset[int]  # those that the conditions on the thread's index admit
    together: bool = True  # all of them get here, so tile operations may stand here
    counters: tuple[str, ...] = ()  # of the loops around, where all threads agree on them
    loop: str = ""  # the innermost is left by "all" threads together, or by "each" for itself
    returns: str = "all"  # likewise for the kernel

    def of(self, *prefixes: str) -> list[str]:
        return [name for name in self.buffers if name.startswith(prefixes)]


class Control(Writer):
    def __init__(self, seed: int, themes: tuple[str, ...] = ()) -> None:
        super().__init__(seed)
        # A few themes to a program, so that each is dense enough to meet itself and the others.
        self.themes = themes or tuple(self.random.sample(_THEMES, self.pick(2, 3, 4)))
        self.threads, self.blocks = self.pick(32, 64, 96, 128, 128, 160, 256), self.pick(1, 1, 2)
        self.shape = self.rows, self.columns = self.pick((8, 16), (16, 32), (5, 12), (4, 64), (16, 16), (32, 32))
        self.budget = self.pick(6, 9, 12)
        self.declare()

    def declare(self) -> None:
        threads, blocks, shape, small = self.threads, self.blocks, self.shape, (0, _PRIME - 1)
        self.tensors = {
            "x": Argument((threads,), "int32", small),
            "sums": Argument((4,), "int32", small),
            "total": Argument((1,), "int32", small),
            "board": Argument((blocks, threads), "int32", small),
            "source": Argument((blocks, _SLABS, *shape), "int32", small),
            "target": Argument((blocks, _SLABS, *shape), "int32", small, same_as="source"),
        }
        self.declarations = {
            "t": ["t = T.get_thread_binding()"],
            "v": ["v = T.alloc_var('int32', init=x[t])"],
            "held": ["held = [T.alloc_var('int32', init=x[(t + step) % 29]) for step in [1, 2, 3]]"],
            "state": ["state = {key: T.alloc_var('int32', init=t + len(key)) for key in ['low', 'high']}"],
        }
        for name in "cells0", "cells1":
            self.declarations[name] = [f"{name} = T.alloc_shared({threads}, 'int32')", f"T.copy(x, {name})"]
        for name, scope in ("tile0", "shared"), ("tile1", "shared"), ("frag0", "fragment"), ("frag1", "fragment"):
            self.declarations[name] = [f"{name} = T.alloc_{scope}({shape}, 'int32')", f"T.fill({name}, {len(scope)})"]
        self.declarations["rows0"] = [f"rows0 = T.alloc_fragment({self.rows}, 'int32')", "T.fill(rows0, 3)"]

    def output(self, dtype: str, *shape: int) -> str:
        self.tensors[name := self.name("out")] = Argument((self.blocks, *shape), dtype, (100, 120))
        return name

    def script(self) -> Script:
        buffers = "cells0", "cells1", "board", "tile0", "tile1", "frag0", "frag1", "rows0", "source"
        place = Place(tuple(name for name in buffers if self.chance(0.8)), frozenset(range(self.threads)))
        while self.budget > 0:
            self.statement(place)
        used = "\n".join(self.lines)
        for name in place.of("tile", "frag", "rows"):
            if name in used:
                shape = self.shape[: 1 if name == "rows0" else 2]
                self.write(f"T.copy({name}, {self.output('int32', *shape)}[bx{', 0' * len(shape)}])")
        last = [f"{name}[{self.threads - 1} - t]" for name in place.of("cells") if name in used]
        last += ["held[0] + 2 * held[1] + 3 * held[2]"] * ("held" in used)
        last += ["state['low'] - 2 * state['high']"] * ("state" in used)
        self.write(f"{self.output('int32', self.threads)}[bx, t] = {' + '.join(['v', *last])}")
        if "jumps" in self.themes:  # no tile operation follows, so any thread may return
            self.budget, place = 4, replace(place, together=False, returns="each")
            self.jump(place)
            self.body(place)
            self.write(f"{self.output('int32', self.threads)}[bx, t] = v")
        ends = limits("int32")
        calls = tuple(
            {"n": n, "far": far} for n, far in zip((3, 2, 0), (ends[-1], self.pick(*ends), ends[0]), strict=True)
        )
        parts = self.tensors, self.declarations, tuple(self.lines), calls, frozenset(self.kinds)
        return Script(self.seed, (self.blocks, 1), self.threads, *parts)

    def body(self, place: Place) -> None:
        for _ in range(self.pick(1, 2, 2, 3)):
            self.statement(place)

    def statement(self, place: Place) -> None:
        self.budget -= 1
        nests = self.depth < _DEEPEST and self.budget > 0
        choices = {
            "teams": [self.team] * 3 * nests,
            "loops": [self.loop, self.loop, self.branch] * nests,
            "jumps": [self.loop, self.branch] * nests + [self.jump] * (3 if place.loop else self.depth > 0),
            "atomics": [self.atomic] * 3 + [self.tile_atomic] * 2 * place.together,
            "aliases": [self.tensor_move] * 4 * (place.together and "source" in place.buffers),
            "containers": [self.container] * 3,
            "integers": [self.integer] * 5,
            "tiles": [self.tile_operation] * 3 * place.together,
        }
        plain = [self.exchange] * 2 + [self.tile_operation] * place.together
        self.pick(*plain, *(write for theme in self.themes for write in choices[theme]))(place)

    # Control

    def agreed(self, place: Place) -> str:
        counted = (f"{counter} {self.pick('==', '!=', '>=')} 1" for counter in place.counters * 2)
        return self.pick("n > 0", "n > 2", "n == 2", "bx == 0", "x[3] % 2 == 0", *counted)

    def own(self) -> str:
        return self.pick("v % 2 == 0", "v % 5 > 0", "v % 7 == 3", "v > 300 and t % 3 != 0", "not (v < 500 or t < 9)")

    def branch(self, place: Place) -> None:
        if self.chance(0.5):
            self.arms(self.agreed(place), place, place, apart=False)
        else:
            inner = self.parted(place, together=False)
            self.arms(self.own(), inner, inner, apart=True)

    def parted(self, place: Place, **changes) -> Place:
        """Some threads may not take a jump that is only for all."""
        loop, returns = (way if way == "each" else "" for way in (place.loop, place.returns))
        return replace(place, loop=loop, returns=returns, **changes)

    def team(self, place: Place) -> None:
        self.kinds.add("team")
        edge, some = (
            32 * self.random.randint(1, max(self.threads // 32 - 1, 1)),
            self.pick(*sorted(place.threads or {0})),
        )
        whole = f"t < {edge}", f"t >= {edge}", f"t // 32 == {some // 32}", f"(t >= 32) & (t < {edge + 32})"
        condition = self.pick(
            *whole, *whole, "t // 32 % 2 == 1", "t % 2 == 0", f"t <= {some}", f"t == {some}", "t % 32 < 8"
        )
        admitted = frozenset(t for t in place.threads if eval(condition, {"t": t}))
        arms = (self.parted(place, threads=threads) for threads in (admitted, place.threads - admitted))
        if self.chance(0.15):
            self.arms(f"({condition}) and {self.agreed(place)}", next(arms), None, apart=True)
        else:
            self.arms(condition, *arms, apart=True)

    def arms(self, condition: str, then: Place, otherwise: Place | None, apart: bool) -> None:
        if otherwise is None or self.chance(0.5):
            otherwise = None
        elif apart:
            first = tuple(name for name in then.buffers if self.chance(0.55))
            rest = tuple(name for name in then.buffers if name not in first)
            then, otherwise = replace(then, buffers=first), replace(otherwise, buffers=rest)
        with self.under(f"if {condition}"):
            self.body(then)
        if otherwise:
            with self.under("else"):
                self.body(otherwise)

    def loop(self, place: Place) -> None:
        counter, agreed = self.name("k"), self.chance(0.6)
        extent = self.pick("2", "3", "n", "n + 1") if agreed else self.pick("v % 3", "t // 64 + 1", "3", "n")
        inner = replace(place, loop="all") if agreed else replace(self.parted(place, together=False), loop="each")
        if self.chance(0.35):
            self.kinds.add("while")
            self.write(f"{counter} = T.alloc_var('int32')", f"{counter} = 0")
            with self.under(f"while {counter} < {extent}"):  # the counter comes first, since the body may continue
                self.write(f"{counter} += 1")
                self.body(inner)
            return
        forms = [f"range({extent})", f"T.serial(1, {extent} + 2, 2)", f"range({extent}, 0, -1)"]
        forms += [f"T.Pipelined({extent}, num_stages={self.pick(1, 2, 3, 4)})"] * 2 * inner.together
        with self.under(f"for {counter} in {self.pick(*forms)}"):
            self.body(replace(inner, counters=place.counters + (counter,) * agreed))

    def jump(self, place: Place) -> None:
        ways = [("break", place.loop), ("continue", place.loop)] * 2 + [("return", place.returns)]
        if not (ways := [(word, who) for word, who in ways if who]):
            return self.exchange(place)
        word, who = self.pick(*ways)
        self.kinds.add(word)
        own = self.own(), f"t >= {self.pick(7, 32, 64)}"
        with self.under(f"if {self.pick(self.agreed(place), *own * (who == 'each'))}"):
            self.write(word)
        self.update(f"v + {self.pick(1, 2, 3)}")

    # Statements of one thread

    def update(self, value: str) -> None:
        self.write(f"v = ({value}) % {_PRIME}")

    def cell(self, place: Place, index: str | None = None) -> str | None:
        """By default a different one for each thread."""
        count, names = self.threads, place.of("cells", "board")
        index = index or self.pick("t", f"(t + {self.pick(1, 32, 37)}) % {count}", f"{count - 1} - t", "t ^ 1")
        return f"{self.pick(*names)}[{index}]".replace("board[", "board[bx, ") if names else None

    def exchange(self, place: Place) -> None:
        cell, tiles = self.cell(place), place.of("tile")
        if cell and self.chance(0.45):
            self.write(f"{cell} = v")
        elif tiles and self.chance(0.25):
            self.update(f"v + {self.pick(*tiles)}[t % {self.rows}, t * 5 % {self.columns}]")
        else:
            self.update(f"v * 3 + {cell or 't'}")

    def atomic(self, place: Place) -> None:
        self.kinds.add("atomic")
        operation = f"T.atomic_{self.pick('add', 'max', 'min')}"
        own, name = self.cell(place), self.name("seen")
        match self.pick("sum", "total", *("own", "own", "crowded", "previous", "named") * bool(own)):
            case "sum":
                self.write(f"T.atomic_add(sums[{self.pick('0', 't % 4', 'v % 6')}], {self.pick('v', '1', 'x[t]')})")
            case "total":
                self.write(self.pick("T.atomic_add(total[0], v)", f"T.atomic_add(total, x[t]){MAY_BE_REFUSED}"))
            case "own":
                self.write(f"{operation}({own}, {self.pick('v', 'x[t]', '500')})")
            case "crowded":
                self.write(f"{operation}({self.cell(place, self.pick('v % 8', 't // 4', '5'))}, v)")
            case "previous":
                self.write(f"{name} = {operation}({own}, v, return_prev=True)")
                self.update(f"v + {name}")
            case "named":
                self.write(
                    f"{name} = {own}", f"{own} = v", f"T.atomic_add({self.pick('total[0]', 'sums[t % 4]')}, {name})"
                )

    def container(self, place: Place) -> None:
        self.kinds.add("container")
        a, b, c = self.random.sample(["held[0]", "held[1]", "held[2]", "state['low']", "state['high']", "v"], 3)
        name, cell = self.name("kept"), self.cell(place)
        match self.pick("swap", "sort", "rotate", "keep", "keep", "expand", "grow"):
            case "swap":
                self.write(f"{a}, {b} = {b}, {self.pick(a, f'({a} + {b}) % {_PRIME}')}")
            case "sort":
                self.write(f"if {a} > {b}:", f"    {a}, {b} = {b}, {a}")
            case "rotate":
                self.write(self.pick(f"{a}, {b}, {c} = {b}, {c}, {a}", f"{a}, ({b}, {c}) = {c}, ({a}, {b})"))
            case "keep":  # what a container holds is a value, whatever then becomes of its source
                first, second = cell or "x[t]", f"{a} + 1"
                made, read = self.pick(
                    (f"[{first}, {second}]", f"{name}[0] + 2 * {name}[1]"),
                    (f"({first}, [{second}])", f"{name}[0] + 2 * {name}[1][0]"),
                    (f"{{'p': {first}, 'q': {second}}}", f"{name}['p'] + 2 * {name}['q']"),
                    (f"[{first} * scale + {a} for scale in [1, 2]]", f"sum({name})"),
                )
                self.write(f"{name} = {made}", f"{a} = ({a} + 7) % {_PRIME}", *[f"{cell} = {b}"] * bool(cell))
                self.update(f"v + {read}")
            case "expand":
                with self.under(f"for {name}_at, {name} in enumerate([{a} + 1, {cell or 'x[t]'}, {b} * 2])"):
                    self.update(f"v * 2 + {name} + {name}_at")
            case "grow":
                self.write(f"{name} = [v + 1]")
                with self.under(self.pick(f"if {self.agreed(place)}", f"for {self.name('k')} in range(n)")):
                    self.write(self.pick(f"{name}.append(5)", f"{name}.extend([2, 3])") + MAY_BE_REFUSED)
                self.update(f"sum({name})")

    def integer(self, place: Place) -> None:
        self.kinds.add("integer")
        dtype, name = self.pick(*TYPES), self.name("z")
        integers = Integers(self, "t", ("v", "n", *place.counters))
        value, result = integers.value(dtype, self.pick(1, 2, 3)), f"{self.output('int64', self.threads)}[bx, t]"
        match self.pick("store", "store", "name", "variable", "test", "test", "gather", "loop", "parallel", "mask"):
            case "store":
                self.write(f"{result} = {value}")
            case "name":
                self.write(f"{name} = {value}", f"{result} = {name} // 3")
            case "variable":
                self.write(f"{name} = T.alloc_var({dtype!r})", f"{name} = {value}")
                self.write(f"{name} {self.pick('+=', '-=', '*=')} {integers.operand(dtype, 1)}", f"{result} = {name}")
            case "test":
                self.write(f"if {integers.condition(self.pick(0, 0, 1))}:", f"    {result} = 1")
            case "gather":  # a read past the end gives 0
                hashed = self.pick(value, f"(t * {integers.literal('int32')} + 12345)")
                self.write(f"{result} = x[{hashed} % {self.threads + self.pick(-1, 0, 9)}]")
            case "loop":
                top, step = (1 << 31) - 1, self.pick(1, 2, 3, 1 << 30)
                bounds = self.pick(
                    f"{top - 5} + t % 4, {top}, {step}", f"far - n, far, {step}", f"0, far, {1 << 30}",
                    f"{-top + 4} + n, {-top - 1}, {-step}", f"far, -n - 2, {step}", f"-n, far, {step}",
                )  # fmt: skip
                self.write(f"{name}_trips = T.alloc_var('int32')", f"{name}_trips = 0")
                with self.under(f"for {name} in range({bounds})"):  # the break ends it even if its count is wrong
                    self.update(f"v + {name} % 11")
                    self.write(f"{name}_trips += 1", f"if {name}_trips > 6:", "    break")
            case "parallel" if place.together:
                value = Integers(self, "i", ("n", *place.counters)).value(dtype, 2)
                self.write("for i in T.Parallel(72):", f"    {self.output('int64', 72)}[bx, i] = {value}")
            case _:
                self.tensors["reals"] = Argument((self.threads,), "float64", (-9, 9))
                choice = self.pick("(0.1 if {} else -1e100)", "T.if_then_else({}, 0.0, 1e-3)").format(self.own())
                self.write(f"{self.output('float64', self.threads)}[bx, t] = reals[t] + {choice}")

    # Statements of a team

    def each(self, statement: str) -> None:
        self.write(f"for i, j in T.Parallel({self.rows}, {self.columns}):", f"    {statement}")

    def permuted(self) -> str:
        turned = ["j, i"] * 3 * (self.rows == self.columns)
        return self.pick("i, j", f"{self.rows - 1} - i, j", f"i, (j + 3) % {self.columns}", *turned)

    def tile_operation(self, place: Place) -> None:
        if not (tiles := place.of("tile", "frag")):
            return self.exchange(place)
        self.kinds.add("tile")
        tile = self.pick(*tiles)
        others = [name for name in tiles if name != tile]
        terms = [f"{name}[{self.permuted()}]" for name in others] + ["rows0[i]"] * 2 * len(place.of("rows"))
        terms += [self.cell(place, f"(i * 7 + j) % {self.threads}") or "n", f"x[(i + j) % {self.threads}]"]
        match self.pick("fill", "loop", "loop", "loop", "barrier", *["copy"] * len(others), *place.of("rows") * 2):
            case "fill":
                self.write(f"T.fill({tile}, {self.pick('7', 'n', *place.counters)})")
            case "loop":
                self.each(f"{tile}[i, j] = ({tile}[i, j] * 2 + {self.pick(*terms)} + j) % {_PRIME}")
            case "barrier":
                self.write("T.sync_threads()")
            case "copy":
                self.write(f"T.copy({self.pick(*others)}, {tile})")
            case _:
                self.write(f"T.reduce_{self.pick('sum', 'max')}({tile}, rows0, dim=1)")

    def tile_atomic(self, place: Place) -> None:
        self.kinds.add("atomic")
        name, operation = self.name("amount"), f"T.atomic_{self.pick('add', 'max', 'min')}"
        tiles, fragments, cell = place.of("tile"), place.of("frag"), self.cell(place, self.pick("i", "31 - i"))
        forms = ["named", *["cells"] * 2 * bool(cell), *["tile"] * bool(tiles and fragments)]
        match self.pick(*forms, *["count"] * 2 * bool(fragments and place.of("rows"))):
            case "named":
                self.write(f"{name} = x[{self.pick('0', 'n')}]", f"T.atomic_add(sums, {name})")
            case "cells":
                self.write("for i in T.Parallel(32):", f"    {operation}({cell}, x[i])")
            case "tile":
                self.write(f"{operation}({self.pick(*tiles)}, {self.pick(*fragments)})")
            case "count":  # several threads hold each row's sum, and the iteration still counts once
                fragment, effect = self.pick(*fragments), self.pick(f"{name} += 1", "T.atomic_add(sums[i % 4], 1)")
                self.write(f"{name} = T.alloc_var('int32')", f"{name} = 0", f"T.reduce_sum({fragment}, rows0, dim=1)")
                with self.under(f"for i in T.Parallel({self.rows})"), self.under("if rows0[i] % 3 != 1"):
                    self.write(*["rows0[i] = i"] * self.chance(0.7), effect)
                self.write(f"T.atomic_add(total[0], {name})")
                self.each(f"{fragment}[i, j] = ({fragment}[i, j] + rows0[i]) % {_PRIME}")

    def tensor_move(self, place: Place) -> None:
        """`source` and `target` may be one tensor."""
        self.kinds.add("alias")
        read, written = (
            self.pick("0", "0", "1", *(f"({k} + {ahead}) % {_SLABS}" for k in place.counters)) for ahead in (0, 1)
        )
        if not (tiles := place.of("tile", "frag")) or self.chance(0.2):
            return self.each(f"target[bx, {read}, i, j] = (source[bx, {read}, i, j] * 2 + i) % {_PRIME}")
        tile = self.pick(*tiles)
        if self.chance(0.8):
            self.write(f"T.copy(source[bx, {read}, 0, 0], {tile})")
        if self.chance(0.3):
            self.write(f"T.copy({tile}, target[bx, {written}, 0, 0])")
        else:
            self.each(f"target[bx, {written}, {self.permuted()}] = ({tile}[i, j] + 1) % {_PRIME}")
        if self.chance(0.3):
            self.update(f"v + source[bx, {written}, t % {self.rows}, t * 3 % {self.columns}]")
