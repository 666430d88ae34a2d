"""Tensor memory: its tiles, moves to and from registers, and the order of the products that use it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from tilecore import ir
from tilecore.plugin import Context, Digit, Layout, call, local, ref, repeat, store, vector_widths, when
from tilecore_cuda_sm90.api import ASYNC_PROXY_FENCE, by_one_lane

SCOPE = "tensor_memory"
LANES, COLUMNS = 128, 512
FENCE_BEFORE, FENCE_AFTER = (call("tcgen05_fence", constants=[side]) for side in ("before", "after"))
_MOST_IN_FLIGHT = 4
_COUNT = "count_product"


def new_tile(name: str, columns: int) -> ir.Buffer:
    return ir.Buffer(name, (LANES, columns), ir.dtype("int32"), SCOPE, strides=(1 << 16, 1))


@dataclass(frozen=True)
class Rows:
    """How a matrix maps to threads for tcgen05.ld and st: one thread per lane of tensor memory.

    The `m` rows are cut into *bands* of `height` rows, which take consecutive column ranges. Narrow elements are packed
    into the 32-bit columns. If `height` is under 128, each group of `height` lanes takes a share of every `width`
    columns. Warpgroups split the bands `down` ways, and the columns `across` ways.
    """

    m: int
    down: int
    across: int
    height: int = LANES
    width: int = 0

    def _share(self, n: int) -> int:
        return (self.width or n) * self.height // LANES

    def among(self, groups: int, n: int) -> Rows | None:
        """The split of `n` columns that uses the most of `groups` warpgroups, preferring rows; None if none fits."""
        cuts = [(down, across) for down in range(1, groups + 1) for across in range(1, groups // down + 1)]
        cuts = [(d, a) for d, a in cuts if self.m % (d * self.height) == 0 == self._share(n) % (8 * a)]
        best = max(cuts, key=lambda cut: (cut[0] * cut[1], cut[0]), default=None)
        return best and replace(self, down=best[0], across=best[1])

    def layout(self, n: int) -> Layout:
        rows, share, width = self.m // self.down, self._share(n), self.width or n
        lane = [Digit(self.height, 0, 1), Digit(LANES // self.height, 1, share)]
        thread = [*lane, Digit(self.down, 0, rows), Digit(self.across, 1, share // self.across)]
        columns = [Digit(share // self.across, 1, 1), Digit(n // width, 1, width)]
        return Layout((self.m, n), thread, [*columns, Digit(rows // self.height, 0, self.height)])

    @staticmethod
    def columns_at_once(words: int) -> int:
        """The size of the *pieces*, of one instruction each, in which a thread moves its `words` columns of a band."""
        return vector_widths(words, 32)[0]

    def move(
        self, fragment: ir.Buffer, tile: ir.Buffer, first: Any, band_words: int, context: Context, *, inward: bool,
        only: Any = None,
    ) -> ir.Block:  # fmt: skip
        """Copies the fragment, or `only` that piece of each band, to the tile (`inward`) or back.

        It starts at column `first`, with `band_words` per band.
        """
        held, thread, per_word = context.registers(fragment), context.thread, 32 // fragment.dtype.bits
        n, bands, group = fragment.static_shape[1], self.m // self.down // self.height, thread // LANES
        share, folds = self._share(n) // per_word, n // (self.width or n)
        count = self.columns_at_once(words := share // self.across)
        each = words // count

        def piece(band: Any, number: Any) -> list[ir.Stmt]:
            column = first + (group % self.down * bands + band) * band_words + group // self.down * words
            column += number // each * share + number % each * count
            there = ref(tile, [thread % LANES // 32 * 32, column], "w" if inward else "r")
            here = ref(held, [(band * folds * words + number * count) * per_word], "r" if inward else "w")
            name, ends = ("tensor_memory_store", (there, here)) if inward else ("tensor_memory_load", (here, there))
            return [call(name, *ends, constants=[count])]

        def pieces(band: Any) -> Iterable[ir.Stmt]:
            return repeat("piece", folds * each, partial(piece, band)) if only is None else piece(band, only)

        moves = repeat("band", bands, pieces)
        used = self.down * self.across * LANES
        body = (FENCE_AFTER, *when(context.among_first(used), moves), FENCE_BEFORE)
        return ir.Block(f"move {fragment.name} {'to' if inward else 'from'} tensor memory", body)


@dataclass(frozen=True, eq=False)
class Queue:
    """Tracks a team's products in flight. The first warp issues and waits for them; a barrier then tells the others.

    Product number i commits to mbarrier i % 4, and completes its phase i // 4.
    """

    thread: ir.Expr
    done: ir.Buffer = field(
        default_factory=lambda: ir.Buffer("products_done", (_MOST_IN_FLIGHT,), ir.dtype("uint64"), "shared")
    )
    issued: ir.Buffer = field(default_factory=lambda: local("products_issued", "int32"))

    @staticmethod
    def of(context: Context) -> Queue:
        return _queues.setdefault(context, {}).setdefault(context.team, Queue(context.thread))

    @staticmethod
    def start_all(context: Context) -> ir.Body:
        """Initialises every queue's mbarriers and counter. The whole block must run this, and then a barrier."""
        queues = _queues.get(context, {}).values()
        barriers = [call("mbarrier_init", ref(q.done, [n], ""), 1) for q in queues for n in range(_MOST_IN_FLIGHT)]
        set_up = when([context.source.thread_var < 32], by_one_lane([*barriers, call("mbarrier_init_fence")]))
        return (*(store(queue.issued, [], 0) for queue in queues), *(set_up if queues else ()))

    def _all_but(self, pending: ir.Expr | int) -> ir.Body:
        number = ir.load(self.issued, []) - (pending + 1)
        barrier = ref(self.done, [number % _MOST_IN_FLIGHT], "")
        return when([number >= 0], [call("mbarrier_wait", barrier, number // _MOST_IN_FLIGHT % 2)])

    @property
    def wait(self) -> ir.WaitCode:
        older = self._all_but(ir.make("min", ir.PENDING, _MOST_IN_FLIGHT - 1))
        return ir.WaitCode(when([self.thread < 32], (*older, FENCE_AFTER, FENCE_BEFORE)))

    def issue(self, gemm: ir.Gemm, products: ir.Body, queue: str) -> ir.Block:
        count = ir.load(self.issued, [])
        commit = call("tcgen05_commit", ref(self.done, [count % _MOST_IN_FLIGHT], ""))
        body = (*self._all_but(_MOST_IN_FLIGHT - 1), FENCE_AFTER, *by_one_lane((*products, commit)))
        code = when([self.thread < 32], (*body, call(_COUNT, ref(self.issued, [], ""))))
        token = ir.Token(gemm.label, self.wait, queue, chains=True)
        return ir.Block(gemm.label, code, token, ASYNC_PROXY_FENCE, location=gemm.location)

    @staticmethod
    def with_counts(body: ir.Body) -> ir.Body:
        """Makes each product add to its counter. Any earlier, that store would keep the planner from reordering two."""

        def change(stmt: ir.Stmt) -> ir.Body | None:
            if not (isinstance(stmt, ir.Call) and stmt.name == _COUNT):
                return None
            return tuple(store(issued, [], ir.load(issued, []) + 1) for issued in ir.buffers_in([stmt]))

        return ir.rewrite(body, change)


_queues: WeakKeyDictionary[Context, dict[ir.Team, Queue]] = WeakKeyDictionary()
