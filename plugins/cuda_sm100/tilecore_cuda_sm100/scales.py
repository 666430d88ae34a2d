"""Takes a plain product's block scales from their tensors to tensor memory, in the stages of its operands' ring.

    tensors --cp.async--> a tile each --one warp--> runs of 128 words --tcgen05.cp--> four columns a run

TMA cannot load them, since a tile's row of scales is usually under 16 bytes. A *word* is four scales of one row. For
each word along K, A has one run and B one for each 128 rows. In a run, row 32 * a + b has the place 4 * b + a.

Each stage has its own columns, because the PTX manual orders a product after a copy but no copy after a product.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from tilecore import ir
from tilecore.plugin import Context, Decline, aligned_run, call, ref, store

from .statements import COPY_SCALES, OwnProduct
from .tensor_memory import LANES, SCOPE

CP_ASYNC = "cp_async"
LOADS = ir.Token("scales", ir.WaitCode(()), "scales", by_hand=True)  # awaited on an mbarrier
_WORD = ir.dtype("uint32")


def why_not_by_words(load: ir.Copy, context: Context) -> Decline | None:
    """Why cp.async may not be able to load a tile of scales."""
    source, tensor, facts = load.src, load.src.buffer, context.known
    if not context.options.allows(CP_ASYNC):
        return Decline("it is turned off")
    if tensor.dtype != load.dst.buffer.dtype or tensor in context.source.safe_values:
        return Decline("it cannot convert, nor fill with anything but zeros")
    ends = source.origin[-1], tensor.shape[-1], *tensor.element_strides[:-1]
    is_whole = source.axes[-1] == len(tensor.shape) - 1 and all(facts.is_multiple(facts.simplify(n), 4) for n in ends)
    if not (is_whole and aligned_run(tensor, source.origin, 4, facts, context)):
        return Decline("rows must be contiguous, and start and end at multiples of 4 bytes")
    return None


def _words_and_runs(gemm: ir.Gemm) -> tuple[int, int]:
    assert gemm.scales
    return gemm.scales[0].shape[1] // 4, 1 + -(-gemm.mnk[1] // LANES)


def stage_size(gemm: ir.Gemm) -> tuple[int, int]:
    """The bytes of shared memory, and the columns of tensor memory, that a product's scales add to each stage."""
    if not gemm.scales:
        return 0, 0
    runs = math.prod(_words_and_runs(gemm))
    return sum(math.prod(side.shape) for side in gemm.scales) + runs * LANES * _WORD.bytes, runs * 4


class Scales:
    def __init__(self, gemm: ir.Gemm, depth: int) -> None:
        assert gemm.scales
        self._words, self._runs = _words_and_runs(gemm)
        self.tiles = [replace(side.buffer, shape=(depth, *side.shape)) for side in gemm.scales]
        self._ordered = ir.Buffer("ordered_scales", (depth, self._words, self._runs * LANES), _WORD, "shared")
        self.held = ir.Buffer("scales", (depth, self._words, LANES, self._runs * 4), _WORD, SCOPE)

    def reorder(self, slot: ir.Expr) -> Iterator[ir.Stmt]:
        for side, tile in enumerate(self.tiles):
            depth, rows, _ = tile.static_shape
            word, run, b, a = position = tuple(map(ir.var, ("word", "run", "b", "a")))
            words = replace(tile, shape=(depth, rows, self._words), dtype=_WORD, base=tile)
            value = ir.load(words, [slot, ir.make("min", run * LANES + 32 * a + b, rows - 1), word])
            if tile.dtype.is_float:  # the instruction's e4m3 scales have no sign, and need a 0 in its place
                value = ir.make("bitand", value, ir.const(0x7F7F7F7F, _WORD))
            put = store(self._ordered, [slot, word, (side + run) * LANES + 4 * b + a], value)
            yield ir.Parallel(position, (self._words, -(-rows // LANES), 32, 4), (put,), label=f"reorder {tile.name}")

    def multiply(self, product: OwnProduct, slot: ir.Expr) -> Iterator[ir.Stmt]:
        """The copies to tensor memory, and the product cut along K into a part for each word."""
        length, zero = product.mnk[2] // self._words, ir.const(0)
        for word in range(self._words):
            ends = (
                (ref(self.held, [slot, word, 0, 4 * run], "w"), ref(self._ordered, [slot, word, run * LANES], "r"))
                for run in range(self._runs)
            )
            copies = tuple(call(COPY_SCALES, *each, constants=[product.b_parts]) for each in ends)
            yield ir.Parallel((ir.var("i"),), (1,), copies, label="copy scales to tensor memory")
            a, b = (
                replace(r, origin=r.at([0, word * length]), shape=(r.shape[0], length)) for r in (product.a, product.b)
            )
            of_a, of_b = (
                ir.Region(self.held, (slot, ir.const(word), zero, ir.const(first)), (2, 3), (LANES, columns))
                for first, columns in ((0, 4), (4, 4 * self._runs - 4))
            )
            clear = ir.const(False, "bool") if word else product.clear
            yield replace(product, a=a, b=b, clear=clear, scales=(of_a, of_b), k_start=zero, blocks=(length // 4,) * 2)
