"""The tcgen05 instructions that a single thread issues: MMA, the copy of block scales, and commit.

With `ctas` of 2 (cta_group::2), rank 0 of a cluster of two issues each instruction for both blocks.
"""

from __future__ import annotations

from functools import cache

from tilecore_cuda_common import DeviceFunction
from tilecore_cuda_common.helpers import SHARED_ADDRESS

from .memory import MEMORY_MODEL, group_suffix

_define = DeviceFunction.define

_MODEL = DeviceFunction(
    "tcgen05_model",
    "",
    r"""
namespace tcgen05_model {

using tensor_memory_model::at;
enum Kind { f16, tf32, f8f6f4, i8, mxf8f6f4, mxf4, mxf4nvf4 };

// A thread's operations complete in order. Those that may clash without a wait are the copies and reads of scales, and
// products of one kind, shape and accumulator.
enum Form { kOperands, kScales };

static emu::Operation start(const char* what, int ctas, emu::Bits form) {
  if (tensor_memory_model::allocation().ctas != ctas) emu::fail("a kernel's tcgen05 instructions differ in cta_group");
  return emu::start(what, emu::kAsyncProxy, "tcgen05", threadIdx.x, form);
}

static int rank_of(int cta, int ctas) { return emu::cluster_rank() / ctas * ctas + cta; }

static emu::Type operand_type(Kind kind, unsigned code) {
  if (kind == f16 && code < 2) return code ? emu::kBFloat16 : emu::kFloat16;
  if (kind == tf32 && code == 2) return emu::kTFloat32;
  if (kind == i8 && code < 2) return code ? emu::kInt8 : emu::kUInt8;
  if ((kind == f8f6f4 || kind == mxf8f6f4) && code < 2) return code ? emu::kFloat8E5M2 : emu::kFloat8E4M3;
  if (kind >= mxf4 ? code == 1 : (kind == f8f6f4 || kind == mxf8f6f4) && code == 5) return emu::kFloat4;
  emu::fail("a tcgen05 product of this kind has no operand type %u, or it is not modelled", code);
}

// Decodes the first `count` elements of 16 bytes. Only padded 4-bit operands leave some over.
static void fetch(double* to, int step, int count, emu::Type type, Address from, emu::Operation by) {
  unsigned words[4];
  emu::read(words, from, 16, 4, by);
  const int bits = emu::bits_of(type);
  for (int i = 0; i < count; ++i) to[i * step] = emu::decode(type, words[i * bits / 32] >> i * bits % 32);
}

struct Matrix {
  unsigned start, leading, stride;
  int width, rank;

  Matrix(emu::Bits bits, int rank) : rank(rank) {
    if ((bits >> 46 & 0xffff) != 1 || bits & 0xc000c000) emu::fail("the matrix descriptor %016llx is wrong", bits);
    start = (bits & 0x3fff) * 16, leading = (bits >> 16 & 0x3fff) * 16, stride = (bits >> 32 & 0x3fff) * 16;
    width = bits >> 62 ? 256 >> (bits >> 62) : 16;
  }

  Address at(unsigned offset) const {
    return emu::in_block(emu::shared_at(emu::swizzled(start + offset, width)), rank);
  }

  Address k_major(int row, int half) const {
    return at(row / 8 * stride + row % 8 * width + half * (width == 16 ? leading : 16));
  }

  Address mn_major(int byte, int k) const {
    const unsigned along_mn = width == 16 ? stride : leading, along_k = width == 16 ? leading : stride;
    return at(byte / width * along_mn + byte % width + k / 8 * along_k + k % 8 * width);
  }
};

static void fetch_tile(double* tile, int rows, int depth, emu::Type type, bool mn_major, Matrix matrix,
                       emu::Operation by) {
  const int count = depth / 2;
  if (mn_major && (emu::bits_of(type) % 8 || count == 4 || rows % count))
    emu::fail("this operand cannot be MN-major, or it is not modelled");
  for (int k = 0; mn_major && k < depth; ++k)
    for (int row = 0; row < rows; row += count)
      fetch(tile + row * depth + k, depth, count, type, matrix.mn_major(row / count * 16, k), by);
  for (int half = 0; !mn_major && half < 2 * rows; ++half)
    fetch(tile + half * count, 1, count, type, matrix.k_major(half / 2, half % 2), by);
}

static void scale(double* tile, int rows, int depth, int count, unsigned address, unsigned id, bool are_powers,
                  int rank, emu::Operation by) {
  if (id % count) emu::fail("%d scales cannot start at byte %u", count, id);
  for (int row = 0; row < rows; ++row) {
    unsigned char bytes[4][4];
    for (int copy = 0; copy < 4; ++copy) {
      emu::read(bytes[copy], at(address + row / 32, copy * 32 + row % 32, 1, rank), 4, 4, by);
      if (__builtin_memcmp(bytes[copy] + id, bytes[0] + id, count)) emu::fail("the four copies of a scale differ");
    }
    for (int k = 0; k < depth; ++k) {
      const unsigned char bits = bytes[0][id + k * count / depth];
      if (!are_powers && bits > 127) emu::fail("the top bit of a ue4m3 scale must be 0");
      tile[row * depth + k] *= !are_powers ? emu::decode(emu::kFloat8E4M3, bits)
                               : bits == 255 ? __builtin_nan("") : __builtin_ldexp(1, bits - 127);
    }
  }
}

static inline void multiply(Kind kind, int scales, int ctas, bool is_ws, unsigned acc, bool a_is_here, emu::Bits a_bits,
                            emu::Bits b_bits, unsigned fields, bool accumulate, unsigned a_scales = 0,
                            unsigned b_scales = 0) {
  static double a[128 * 64], b[256 * 64], c[128 * 256];
  const int n = (fields >> 17 & 63) * 8, m = (fields >> 24 & 31) * 16 / ctas;
  const emu::Type left = operand_type(kind, fields >> 7 & 7), right = operand_type(kind, fields >> 10 & 7);
  const emu::Type type = kind == i8 ? emu::kInt32 : emu::kFloat32;
  const int depth = kind == f16 ? 16 : kind == tf32 ? 8 : kind >= mxf4 ? 64 : 32;
  const bool has_shape = is_ws ? (m == 32 || m == 64) && (n == 64 || n == 128 || n == 256)
                               : (m == 128 || m * ctas == 128) && n > 0 && n <= 256 && n % (16 * ctas) == 0;
  if (!has_shape || (m < 128 && (scales || a_is_here)) || fields & (scales ? 0x8000604f : 0xe080604f) ||
      (!scales && (fields >> 4 & 3) != (kind == i8 ? 2 : 1)) || (a_is_here && fields >> 15 & 1) ||
      (scales && (fields >> 23 & 1) == (scales == 4)))
    emu::fail("the instruction descriptor %08x is wrong, or is not modelled", fields);
  if (emu::cluster_rank() % ctas) emu::fail("the second block of a pair starts a product");
  tensor_memory_model::check_fenced();
  const char* what = "a tcgen05 product";
  const emu::Operation reads = start(what, ctas, kOperands), reads_scales = start(what, ctas, kScales);
  const emu::Operation by = start(what, ctas, (emu::Bits)acc << 32 | kind << 24 | m << 12 | n);
  for (int cta = 0; cta < ctas; ++cta) {
    const int rank = rank_of(cta, ctas);
    if (!a_is_here) fetch_tile(a, m, depth, left, fields >> 15 & 1, Matrix(a_bits, rank), reads);
    for (int half = 0; a_is_here && half < 2 * m; ++half)
      fetch(a + half * depth / 2, 1, depth / 2, left, at(a_bits + half % 2 * 4, half / 2, 4, rank), reads);
    for (int part = 0; part < ctas; ++part)
      fetch_tile(b + part * n / ctas * depth, n / ctas, depth, right, fields >> 16 & 1,
                 Matrix(b_bits, rank_of(part, ctas)), reads);
    if (scales) {
      scale(a, m, depth, scales, a_scales, fields >> 29 & 3, fields >> 23 & 1, rank, reads_scales);
      scale(b, n, depth, scales, b_scales, fields >> 4 & 3, fields >> 23 & 1, rank, reads_scales);
    }
    __builtin_memset(c, 0, m * n * sizeof(double));
    emu::multiply(m, n, depth, a, b, c);
    // With fewer rows than lanes, each further m lanes hold the next equal share of the columns.
    for (int lane = 0, share = n * m / 128; lane < 128; ++lane) {
      const Address place = at(acc, lane, share, rank);
      const double* sums = c + lane % m * n + lane / m * share;
      unsigned held[256];
      __builtin_memcpy(held, place.array->data + place.offset, share * 4);  // the write clashes wherever a read would
      for (int j = 0; j < share; ++j)
        held[j] = emu::encode(type, sums[j] + (accumulate ? emu::decode(type, held[j]) : 0));
      emu::write(place, held, share * 4, 4, by);
    }
  }
}

static inline void copy_scales(int ctas, unsigned to, emu::Bits from) {
  tensor_memory_model::check_fenced();
  const emu::Operation by = start("a copy of scales", ctas, kScales);
  for (int cta = 0; cta < ctas; ++cta)
    for (int lane = 0, rank = rank_of(cta, ctas); lane < 128; ++lane) {
      char row[16];
      emu::read(row, Matrix(from, rank).k_major(lane % 32, 0), 16, 16, by);
      emu::write(at(to, lane, 4, rank), row, 16, 4, by);
    }
}

static inline void commit(int ctas, bool to_both, Address barrier) {
  for (int cta = 0; cta < (to_both ? 2 : 1); ++cta)
    emu::mbarrier_answer(to_both ? emu::in_block(barrier, cta) : barrier, start("a commit", ctas, kOperands), 0, 1);
}

}  // namespace tcgen05_model
""",
    (MEMORY_MODEL,),
)


@cache
def tcgen05_mma(kind: str, scales: int, ctas: int, is_ws: bool, a_high: int | None, b_high: int) -> DeviceFunction:
    """(acc, A, low word of B's descriptor, instruction descriptor, accumulate, and if scaled, A's and B's scales)

    `scales` is the number of scales per row. A is the low word of its descriptor or, if `a_high` is None, an address in
    tensor memory. `is_ws` picks the weight-stationary form, which spreads 64 or 32 rows over all 128 lanes.
    """
    a = "a" if a_high is None else f"{a_high:#x}ull << 32 | a"
    b = f"{b_high:#x}ull << 32 | b"
    form = f"{kind}.block_scale.block{16 if scales == 4 else 32}" if scales else kind
    operands = f"[%0], {'[%1]' if a_high is None else '%1'}, %2, %3, {'[%5], [%6], ' * bool(scales)}p"
    inputs = f'"r"(acc), "{"r" if a_high is None else "l"}"({a}), "l"({b}), "r"(fields), "r"((int)accumulate)'
    extra = ["a_scales", "b_scales"] * bool(scales)
    more = "".join(f", int {each}" for each in extra)
    name = f"tcgen05_mma{'_ws' * is_ws}_{kind}_{'here' if a_high is None else f'{a_high:x}'}_{b_high:x}"
    modelled = f"tcgen05_model::{kind}, {scales}, {ctas}, {int(is_ws)}, acc, {int(a_high is None)}, {a}, {b}"
    return _define(
        f"void {name}{group_suffix(ctas)}(int acc, unsigned a, unsigned b, int fields, bool accumulate{more})",
        f"""
        asm volatile("{{ .reg .pred p; setp.ne.b32 p, %4, 0;"
          "tcgen05.mma{".ws" * is_ws}.cta_group::{ctas}.kind::{form} {operands}; }}"
          :: {inputs}{"".join(f', "r"({x})' for x in extra)} : "memory");
        """,
        f"tcgen05_model::multiply({', '.join([modelled, 'fields', 'accumulate', *extra])});",
        [_MODEL],
    )


def tcgen05_copy_scales(ctas: int) -> DeviceFunction:
    """(address, low word of a descriptor) copies 32 dense rows of 16 bytes to 4 columns of each 32-lane quarter"""
    descriptor = "0x4008ull << 32 | from"  # no swizzle, and 8 * 16 bytes to the next eight rows
    return _define(
        f"void tcgen05_copy_scales{group_suffix(ctas)}(int to, unsigned from)",
        f"""
        asm volatile("tcgen05.cp.cta_group::{ctas}.32x128b.warpx4 [%0], %1;" :: "r"(to), "l"({descriptor}) : "memory");
        """,
        f"tcgen05_model::copy_scales({ctas}, to, {descriptor});",
        [_MODEL],
    )


def _commit(name: str, ctas: int, to_both: bool) -> DeviceFunction:
    """(barrier) arrives on the mbarrier once all tcgen05 operations that this thread has issued are complete"""
    form = "mbarrier::arrive::one.shared::cluster" + ".multicast::cluster" * to_both
    mask = ', "h"((unsigned short)3)' * to_both
    return _define(
        f"void {name}(Address barrier)",
        f"""
        asm volatile("tcgen05.commit.cta_group::{ctas}.{form}.b64 [%0]{", %1" * to_both};"
          :: "r"(shared_address(barrier)){mask} : "memory");
        """,
        f"tcgen05_model::commit({ctas}, {int(to_both)}, barrier);",
        [SHARED_ADDRESS, _MODEL],
    )


INSTRUCTIONS = (
    tcgen05_mma,
    tcgen05_copy_scales,
    _commit("tcgen05_commit", ctas=1, to_both=False),
    _commit("tcgen05_commit_in_pair", ctas=2, to_both=False),
    _commit("tcgen05_commit_to_pair", ctas=2, to_both=True),
)
