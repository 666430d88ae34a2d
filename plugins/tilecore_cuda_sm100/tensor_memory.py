"""Tensor memory: its tiles, moves to and from registers, and the order of the products that use it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from tilecore import ir
from tilecore.plugin import Context, Digit, Layout, call, local, ref, repeat, store, vector_widths, when
from tilecore_cuda_sm90.roles import by_one_lane

SCOPE = "tensor_memory"
LANES, COLUMNS = 128, 512
FENCE_BEFORE, FENCE_AFTER = (call("tcgen05_fence", constants=[side]) for side in ("before", "after"))
_MOST_IN_FLIGHT = 4


def new_tile(name: str, columns: int) -> ir.Buffer:
    return ir.Buffer(name, (LANES, columns), ir.dtype("int32"), SCOPE, strides=(1 << 16, 1))


@dataclass(frozen=True)
class Rows:
    """A thread to a row, as tensor memory has it. Warpgroups share out the bands of 128 rows, and then the columns.

    In tensor memory the bands lie side by side, and narrow elements are packed into the 32-bit columns.
    """

    m: int
    down: int
    across: int

    def layout(self, n: int) -> Layout:
        rows, columns = self.m // self.down, n // self.across
        thread = [Digit(LANES, 0, 1), Digit(self.down, 0, rows), Digit(self.across, 1, columns)]
        return Layout((self.m, n), thread, [Digit(columns, 1, 1), Digit(rows // LANES, 0, LANES)])

    def move(self, fragment: ir.Buffer, tile: ir.Buffer, context: Context, *, inward: bool) -> ir.Block:
        held, thread, per_word = context.registers(fragment), context.thread, 32 // fragment.dtype.bits
        band_words, bands = fragment.static_shape[1] // per_word, self.m // self.down // LANES
        words, group = band_words // self.across, thread // LANES
        width = vector_widths(words, 32)[0]

        def piece(band: Any, number: Any) -> list[ir.Stmt]:
            column = (group % self.down * bands + band) * band_words + group // self.down * words + number * width
            there = ref(tile, [thread % LANES // 32 * 32, column], "w" if inward else "r")
            here = ref(held, [(band * words + number * width) * per_word], "r" if inward else "w")
            name, ends = ("tensor_memory_store", (there, here)) if inward else ("tensor_memory_load", (here, there))
            return [call(name, *ends, constants=[width])]

        moves = repeat("band", bands, lambda band: repeat("piece", words // width, lambda n: piece(band, n)))
        used = self.down * self.across * LANES
        body = (FENCE_AFTER, *when(context.among_first(used), moves), FENCE_BEFORE)
        return ir.Block(f"move {fragment.name} {'to' if inward else 'from'} tensor memory", body)


@dataclass(frozen=True, eq=False)
class Queue:
    """The products of a block. The first warp issues them and waits for them; a barrier then tells the others.

    Product number i completes phase i / 4 of the mbarrier i % 4.
    """

    thread: ir.Var
    done: ir.Buffer = field(
        default_factory=lambda: ir.Buffer("products_done", (_MOST_IN_FLIGHT,), ir.dtype("uint64"), "shared")
    )
    issued: ir.Buffer = field(default_factory=lambda: local("products_issued", "int32"))

    @staticmethod
    def of(context: Context) -> Queue:
        return _queues.setdefault(context, Queue(context.thread))

    def start(self) -> ir.Body:
        barriers = [call("mbarrier_init", ref(self.done, [n], ""), 1) for n in range(_MOST_IN_FLIGHT)]
        return (store(self.issued, [], 0), *by_one_lane([*barriers, call("mbarrier_init_fence")]))

    def _all_but(self, pending: ir.Expr | int) -> ir.Body:
        number = ir.load(self.issued, []) - (pending + 1)
        barrier = ref(self.done, [number % _MOST_IN_FLIGHT], "")
        return when([number >= 0], [call("mbarrier_wait", barrier, number // _MOST_IN_FLIGHT % 2)])

    @property
    def wait(self) -> ir.WaitCode:
        older = self._all_but(ir.make("min", ir.PENDING, _MOST_IN_FLIGHT - 1))
        return ir.WaitCode(when([self.thread < 32], (*older, FENCE_AFTER, FENCE_BEFORE)))

    def issue(self, products: ir.Body) -> ir.Body:
        count = ir.load(self.issued, [])
        commit = call("tcgen05_commit", ref(self.done, [count % _MOST_IN_FLIGHT], ""))
        body = (*self._all_but(_MOST_IN_FLIGHT - 1), FENCE_AFTER, *by_one_lane((*products, commit)))
        return when([self.thread < 32], (*body, store(self.issued, [], count + 1)))


_queues: WeakKeyDictionary[Context, Queue] = WeakKeyDictionary()
