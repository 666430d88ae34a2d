"""Products on Hopper's warpgroup instruction, which multiplies 64 rows by up to 256 columns asynchronously."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tilecore import ir
from tilecore.plugin import Background, Context, Decline, Digit, Layout, Operand, ProductOffer, call, ref, repeat, when
from tilecore_cuda_sm80.api import metadata_lanes

from .matrix import DEPTH_BYTES, SharedMatrix, shared_operand, tensor_cycles

WARPGROUP = 128
ROWS = 64
QUEUE = "wgmma"
ASYNC_PROXY_FENCE = call("fence_proxy_async")

_FP8 = ("float8_e4m3fn", "float8_e5m2")
# Maps each group of operand dtypes that one product may mix to the accumulator's dtype.
_FAMILIES = {
    ("float16",): "float32",
    ("bfloat16",): "float32",
    _FP8: "float32",
    ("int8", "uint8"): "int32",
    ("float32",): "float32",
}
_SWIZZLE_CODES = {16: 0, 128: 1, 64: 2, 32: 3}


@dataclass(frozen=True)
class Tiling:
    """How an m x n accumulator is cut: among warpgroups, `down` by `across`, and into instructions `width` wide."""

    m: int
    n: int
    down: int
    across: int
    width: int

    @property
    def rows(self) -> int:
        return self.m // self.down

    @property
    def columns(self) -> int:
        return self.n // self.across

    @property
    def least_registers(self) -> int:
        """What ptxas needs for one instruction, out of the registers that a thread is launched with."""
        return self.width // 2 + 32

    def layout(self, columns: int, run: int, warpgroups_across: Digit) -> Layout:
        """Lane l of warp w holds rows 16w + l/4 and 16w + l/4 + 8, and in each `run` columns from run * (l%4) on."""
        thread = [Digit(4, 1, run), Digit(8, 0, 1), Digit(4, 0, 16), Digit(self.down, 0, self.rows), warpgroups_across]
        own = columns // (warpgroups_across.size if warpgroups_across.axis else 1)
        slot = [
            Digit(run, 1, 1),
            Digit(2, 0, 8),
            Digit(own // (4 * run), 1, 4 * run),
            Digit(self.rows // ROWS, 0, ROWS),
        ]
        return Layout((self.m, columns), thread, slot)

    @property
    def accumulator(self) -> Layout:
        return self.layout(self.n, 2, Digit(self.across, 1, self.columns))

    def metadata(self, k: int, bits: int) -> Layout:
        """The layout of the sparsity metadata: each warp holds the metadata of its 16 rows, as for `mma.sp`."""
        one, steps = metadata_lanes(bits), k * bits // (16 * DEPTH_BYTES)
        thread = [*one.thread, Digit(4, 0, 16), Digit(self.down, 0, self.rows), Digit(self.across)]
        slot = [*one.slot, Digit(steps, 1, one.shape[1]), Digit(self.rows // ROWS, 0, ROWS)]
        return Layout((self.m, steps * one.shape[1]), thread, slot)

    def __call__(self, gemm: ir.Gemm, context: Context) -> ir.Body:
        return _lower(self, gemm, context)


def _tilings(m: int, n: int, warpgroups: int, is_integer: bool) -> Iterator[Tiling]:
    for down in (d for d in range(1, warpgroups + 1) if m % (d * ROWS) == 0):
        for across in (a for a in range(1, warpgroups // down + 1) if n % (a * 8) == 0):
            for width in range(8, 257, 8):
                if (n // across) % width == 0 and (not is_integer or width in (8, 24) or width % 16 == 0):
                    yield Tiling(m, n, down, across, width)


class Wgmma:
    name = "wgmma"
    applies_sparsity = True

    def offer(self, gemm: ir.Gemm, context: Context) -> ProductOffer | Decline:
        (m, n, k), a, b = gemm.mnk, gemm.a.buffer.dtype, gemm.b.buffer.dtype
        acc = next((acc for family, acc in _FAMILIES.items() if a in family and b in family), None)
        if acc is None or gemm.c.buffer.dtype.bits > 32 or gemm.c.buffer.dtype.is_float != a.is_float:
            return Decline(f"it does not multiply {a} by {b} into {gemm.c.buffer.dtype}")
        if a == "float32" and not (context.options.tf32 or gemm.asks_tf32):
            return Decline("TF32 is turned off")
        is_sparse = gemm.metadata is not None
        depth = DEPTH_BYTES // a.bytes << is_sparse
        if context.threads < WARPGROUP or context.threads % 32 or m % ROWS or n % 8 or k % depth:
            return Decline(f"it takes whole warps, 4 or more, and M, N and K in multiples of 64, 8 and {depth}")

        if not context.team.is_aligned(WARPGROUP):
            return Decline(f"{context.team} do not start a warpgroup")

        # An accumulator may spill, but the part that one instruction uses must fit in registers. Allow for a producer
        # warpgroup, which the planner may add.
        threads = min(-(-context.threads // WARPGROUP) * WARPGROUP + WARPGROUP, context.target.max_threads)
        registers = context.target.block_registers // threads // 8 * 8
        if context.threads < context.source.threads or context.source.barriers or gemm.strategy:  # no producer is added
            registers = context.team_registers
        # `idle_cost` penalises a tiling with idle warpgroups, which leaves the code after the product to the others. It
        # is 1 if the result is reduced, since a reduction across warpgroups costs more. It is highest if there are
        # other products: registers that are set in a branch stay live through the whole loop.
        has_others = len(ir.find(context.source.body, ir.Gemm)) > 1
        is_reduced = any(each.src.buffer.root is gemm.c.buffer.root for each in ir.find(context.source.body, ir.Reduce))
        idle_cost = 1 if is_reduced else 2 if has_others else 1.6
        offers = []
        for tiling in _tilings(m, n, context.threads // WARPGROUP, a.is_integer):
            if gemm.a.buffer.scope == "fragment" and not gemm.transpose_a and tiling.across == 1:
                left: Operand | None = Operand(tiling.layout(k >> is_sparse, 4 // a.bytes, Digit(1)))
            else:
                left = shared_operand(gemm.a, not gemm.transpose_a, ROWS, False, context)
            right = shared_operand(gemm.b, gemm.transpose_b, tiling.width, True, context)
            if right and is_sparse and gemm.transpose_b and not _lies_in_panels(gemm.b, depth, context):
                right = replace(right, fresh=True)
            if left and right and tiling.accumulator.slots <= 208 and tiling.least_registers <= registers:
                # An instruction takes the longer of its arithmetic time and the time to read its operands.
                each = 2 + max(tiling.width / 2, tiling.width / 4 + (0 if left.layout else 16), 16)
                cycles = each * (m // ROWS) * (n // tiling.width) * (k // depth)
                cycles *= 1 + 0.1 / (tiling.down * tiling.across) + 0.02 / tiling.down
                cycles *= idle_cost if tiling.down * tiling.across < context.threads // WARPGROUP else 1
                cycles *= 4 if tiling.accumulator.slots > context.spare_registers + 24 else 1
                cycles += (context.layouts.get(gemm.c.buffer, tiling.accumulator) != tiling.accumulator) * m * n / 8
                cycles += (right.fresh * n + left.fresh * m) / 100
                remark = f"{'sparse ' * is_sparse}m64n{tiling.width}k{depth}{' in TF32' * (a == 'float32')}"
                remark += f", A in {'registers' if left.layout else 'shared memory'}"
                result, background = Operand(tiling.accumulator, acc), Background(WARPGROUP, tensor_cycles(gemm))
                metadata = tiling.metadata(k, a.bits) if is_sparse else None
                offers.append(ProductOffer(cycles, left, right, result, tiling, remark, background, metadata))
        return min(
            offers, key=lambda offer: offer.cycles, default=Decline("the accumulator does not fit the registers")
        )


def _lies_in_panels(region: ir.Region, depth: int, context: Context) -> bool:
    """Whether each run of `depth` elements along a row lies within one panel of the swizzle."""
    is_wide = context.shared_layout(region.buffer).panel_bytes >= depth * region.buffer.dtype.bytes
    return is_wide and context.known.is_multiple(region.origin[-1], depth)


def _ends_in_its_branch(gemm: ir.Gemm, context: Context) -> bool:
    """Whether a product that only some warpgroups run must be waited for at once, inside their branch.

    At the end of the branch, the assembler loses track of an in-flight accumulator if a second product adds to it, or
    if a product of all warpgroups is in flight too. It then serialises every WGMMA of the kernel.
    """
    is_chained = sum(each.c.buffer is gemm.c.buffer for each in ir.find(context.source.body, ir.Gemm)) > 1
    return is_chained or context.falls_back("early_waits")


def _may_clear_in_flight(gemm: ir.Gemm, body: ir.Body, context: Context, loops: tuple[ir.Stmt, ...] = ()) -> bool:
    """Whether a product in `body` may clear this one's accumulator while an earlier iteration's product still runs."""
    acc = gemm.c.buffer.root

    def adds(stmt: ir.Stmt) -> bool:
        return isinstance(stmt, ir.Gemm) and stmt.c.buffer.root is acc

    def clears_again(stmt: ir.Gemm, loop: ir.Stmt) -> bool:
        later = ir.substitute(stmt.clear, {loop.var: loop.var + 1}) if isinstance(loop, ir.For) else stmt.clear
        return not context.known.proves(ir.make("not", later))

    # A use of the sums is preceded by a wait. The program's own wait may be inside the same branch as the use.
    sure = ir.walk(stmt for stmt in body if not (gemm.token and isinstance(stmt, ir.If)))
    if any(access.buffer.root is acc for stmt in sure if not adds(stmt) for access in ir.own_accesses(stmt)):
        loops = ()
    for stmt in body:
        if isinstance(stmt, ir.Gemm) and adds(stmt) and any(clears_again(stmt, loop) for loop in loops):
            return True
        around = (*loops, stmt) if isinstance(stmt, ir.For | ir.While) else loops
        if any(_may_clear_in_flight(gemm, inner, context, around) for inner in ir.bodies_of(stmt)):
            return True
    return False


def _may_lose_register_operands(context: Context) -> bool:
    """Whether the kernel may have two products with register operands, which ptxas before CUDA 13.1 can mix up.

    Where one WGMMA is the only reader of an operand, ptxas gives its registers to the next product of the same shape,
    even if a loop needs them again. With Q in registers, attention then multiplies P by K from the second step on.
    """
    products = ir.find(context.source.body, ir.Gemm)
    return sum(each.a.buffer.scope == "fragment" or each.metadata is not None for each in products) > 1


def _lower(tiling: Tiling, gemm: ir.Gemm, context: Context) -> ir.Body:
    a_type, b_type = gemm.a.buffer.dtype, gemm.b.buffer.dtype
    depth, acc = DEPTH_BYTES // a_type.bytes, context.registers(gemm.c.buffer)
    metadata = context.registers(gemm.metadata.buffer) if gemm.metadata else None
    sparsity = 2 if metadata else 1  # B's elements along K for each of A's
    steps, warpgroup = gemm.mnk[2] // depth // sparsity, context.thread // WARPGROUP
    held = context.registers(gemm.a.buffer) if gemm.a.buffer.scope == "fragment" else None
    left = None if held else SharedMatrix.of(gemm.a, not gemm.transpose_a, context)
    right = SharedMatrix.of(gemm.b, gemm.transpose_b, context)
    matrices = {
        matrix: ir.var(f"{matrix.region.buffer.name}_descriptor", "uint32") for matrix in (left, right) if matrix
    }

    # Where it sees that the next product clears an accumulator, ptxas lends those registers out, though a WGMMA is
    # still writing them. So such a condition is joined with one that always holds, which ptxas cannot tell.
    clear, disguise, warp = gemm.clear, [], ir.var("any_warp")
    if ir.value_of(clear) != 0 and _may_clear_in_flight(gemm, context.source.body, context):
        clear, disguise = ir.make("and", clear, warp < 32), [call("warp_index", result=warp)]

    reserves = _may_lose_register_operands(context)
    flags = bool(left and not left.k_major), not right.k_major, metadata is not None

    def high_word(matrix: SharedMatrix | None) -> int | None:
        return None if matrix is None else matrix.strides[1] | _SWIZZLE_CODES[matrix.layout.panel_bytes] << 30

    def descriptor(matrix: SharedMatrix, across: Any, step: Any) -> ir.Expr:
        return ir.make("add", matrices[matrix], ir.cast(matrix.offset(across, step * depth), "uint32"))

    def instruction(band: Any, piece: Any, step: Any) -> list[ir.Stmt]:
        row, column = warpgroup % tiling.down * tiling.rows, warpgroup // tiling.down % tiling.across * tiling.columns
        a = descriptor(left, row + band * ROWS, step) if left else ref(held, [(band * steps + step) * depth // 2], "r")  # type: ignore[arg-type]
        b = descriptor(right, column + piece * tiling.width, step * sparsity)
        accumulates = ir.make("or", ir.as_expr(step > 0), ir.make("not", clear))
        constants = tiling.width, a_type, b_type, acc.dtype, high_word(left), high_word(right), *flags
        first = (band * tiling.columns + piece * tiling.width) // 2
        places = [ref(metadata, [(band * steps + step) * 2], "r")] if metadata else []
        in_registers = [(a, 4)] * (held is not None) + [(place, 1) for place in places]
        readers = [call("wgmma_reserve", operand, constants=[words]) for operand, words in in_registers if reserves]
        return [*readers, call("wgmma", ref(acc, [first], "rw"), a, b, accumulates, *places, constants=constants)]

    def every_instruction(step: Any) -> ir.Body:
        pieces = tiling.columns // tiling.width
        return repeat(
            "m", tiling.rows // ROWS, lambda band: repeat("n", pieces, lambda piece: instruction(band, piece, step))
        )

    # The assembler does not know that a WGMMA uses its registers until the wait, so they are pinned before and after.
    pinned = [(acc, "rw"), *((array, "r") for array in (held, metadata) if array)]
    pins = [call("keep_registers", ref(array, [0], mode), constants=[array.size]) for array, mode in pinned]  # type: ignore[arg-type]
    body: ir.Body = (
        *disguise,
        *(call("matrix_descriptor", m.start, constants=[m.strides[0]], result=name) for m, name in matrices.items()),
        *pins,
        call("wgmma_fence"),
        *repeat("k", steps, every_instruction),
        call("wgmma_commit"),
    )
    used = tiling.down * tiling.across * WARPGROUP
    takes_part = context.among_first(used)

    # Warpgroups that issued nothing wait too. That is harmless, and the assembler must see a wait on every path.
    in_warpgroups = context.among_first(context.threads // WARPGROUP * WARPGROUP)
    waiting, settle = when(in_warpgroups, [call("wgmma_wait", constants=[ir.PENDING])]), when(takes_part, pins[:1])
    token = ir.Token(gemm.label, ir.WaitCode((*waiting, *settle)), QUEUE, chains=True, issuers=used)
    if takes_part and not gemm.token and _ends_in_its_branch(gemm, context):
        body = *body, call("wgmma_wait", constants=[0]), pins[0]
        token = replace(token, wait=ir.WaitCode(()), chains=False)
    if gemm.token:
        token = replace(token, by_hand=True, settle=settle)
        if takes_part:  # T.wait_wgmma counts one group per product, so idle warpgroups commit an empty group
            body = (*when(takes_part, body[:-1]), *when(in_warpgroups, body[-1:]))
            takes_part = []
    return (ir.Block(gemm.label, when(takes_part, body), token, ASYNC_PROXY_FENCE, location=gemm.location),)
