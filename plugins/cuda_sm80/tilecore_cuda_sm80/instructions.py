"""The instructions of Turing and Ampere: for each, its PTX and its model for the emulator.

Each function maps an `ir.Call`'s constants to a `DeviceFunction`. Its docstring reads "(arguments) effect".
"""

from __future__ import annotations

from functools import cache

from tilecore import ir
from tilecore_cuda_common import DeviceFunction
from tilecore_cuda_common.helpers import READ_WORDS, SHARED_ADDRESS, WRITE_WORDS, emulator_type

from .definitions import by_name, without_operands

_define = DeviceFunction.define

_PTX_TYPES = {
    "float16": "f16", "bfloat16": "bf16", "float32": "tf32", "float64": "f64", "int8": "s8", "uint8": "u8",
    "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "float4_e2m1fn": "e2m1",
}  # fmt: skip
_ACCUMULATORS = {"float32": ("f32", "float", "f"), "int32": ("s32", "int", "r"), "float64": ("f64", "double", "d")}

_MMA_MODEL = DeviceFunction(
    "mma_model",
    "",
    """
template <int M, int K, class Element, emu::Type A, emu::Type B, class Sum>
static void mma_model(Address acc, Address left, Address right) {
  struct Lane { Element a[M * K / 32], b[K / 4]; Sum c[M / 4]; } mine;
  emu::read(mine.a, left, sizeof mine.a), emu::read(mine.b, right, sizeof mine.b);
  emu::read(mine.c, acc, sizeof mine.c);
  emu::collective("mma", 32, mine, [](Lane* const* lanes) {
    if (!lanes[31]) emu::fail("mma needs a whole warp");
    const int e = sizeof(Element) < 4 ? 4 / sizeof(Element) : 1, bands = M / 8;
    double a[M * K], b[8 * K], c[M * 8] = {};
    for (int l = 0; l < 32; ++l) {
      const int g = l / 4, t = l % 4;
      for (int i = 0; i < M * K / 32; ++i)
        a[(g + 8 * (i / e % bands)) * K + e * t + i % e + 4 * e * (i / e / bands)] = emu::decode(A, lanes[l]->a[i]);
      for (int i = 0; i < K / 4; ++i) b[g * K + e * t + i % e + 4 * e * (i / e)] = emu::decode(B, lanes[l]->b[i]);
    }
    emu::multiply(M, 8, K, a, b, c);
    for (int l = 0; l < 32; ++l)
      for (int i = 0; i < M / 4; ++i) lanes[l]->c[i] += (Sum)c[(l / 4 + 8 * (i / 2)) * 8 + 2 * (l % 4) + i % 2];
  });
  emu::write(acc, mine.c, sizeof mine.c);
}
""",
)


@cache
def mma_sync(m: int, k: int, a: str, b: str, acc: str) -> DeviceFunction:
    """(Refs to this lane's local elements of the accumulator, of A and of B) an m x 8 x k product"""
    bits, (sum_name, sum_type, sum_kind) = ir.dtype(a).bits, _ACCUMULATORS[acc]
    word, kind = ("double", "d") if bits == 64 else ("unsigned", "r")
    a_bytes, b_bytes = m * k * bits // 256, k * bits // 32
    counts = {"d": m // 4, "a": a_bytes * 8 // max(bits, 32), "b": b_bytes * 8 // max(bits, 32)}
    numbers = iter(range(sum(counts.values())))
    d, left, right = ("{" + ", ".join(f"%{next(numbers)}" for _ in range(count)) + "}" for count in counts.values())
    types = f"{sum_name}.{_PTX_TYPES[a]}.{_PTX_TYPES[b]}"
    element = {8: "char", 16: "short", 32: "int", 64: "long long"}[bits]
    modelled = ", ".join(emulator_type("tfloat32" if dtype == "float32" else dtype) for dtype in (a, b))
    return _define(
        f"void mma_m{m}n8k{k}_{types.replace('.', '_')}(Address acc, Address left, Address right)",
        f"""
        {word} a[{counts["a"]}], b[{counts["b"]}];
        read_words<{a_bytes}>((unsigned*)a, left), read_words<{b_bytes}>((unsigned*)b, right);
        {sum_type}* d = ({sum_type}*)acc;
        asm volatile("mma.sync.aligned.m{m}n8k{k}.row.col.{types}.{sum_name} {d}, {left}, {right}, {d};"
          : {", ".join(f'"+{sum_kind}"(d[{i}])' for i in range(counts["d"]))}
          : {", ".join(f'"{kind}"({name}[{i}])' for name in "ab" for i in range(counts[name]))});
        """,
        f"mma_model<{m}, {k}, unsigned {element}, {modelled}, {sum_type}>(acc, left, right);",
        [READ_WORDS, _MMA_MODEL],
    )


SPARSITY_MODEL = DeviceFunction(
    "sparsity_model",
    "",
    """
// Spreads one row of A over its K. `words` are the metadata of the four lanes of row % 8, with sparsity selector 0.
static inline void expand_row(double* dense, const double* kept, int bits, const unsigned* words, bool is_lower) {
  const int groups = bits == 8 ? 16 : 8, group = bits == 32 ? 2 : 4;
  for (int k = 0; k < groups * group; ++k) dense[k] = 0;
  for (int g = 0; g < groups; ++g) {
    const unsigned word =
        bits == 8 ? words[g / 8 * 2 + is_lower] >> g % 8 * 4 : words[g / 4] >> (is_lower * 4 + g % 4) * 4;
    const unsigned first = word & 3, second = word >> 2 & 3;
    // Past the end of their tensors, both the metadata and the values read as zeros.
    if (!(word & 15) && (bits == 32 ? !kept[g] : !kept[2 * g] && !kept[2 * g + 1])) continue;
    if (bits == 32 ? first % 2 || second != first + 1 : second <= first)
      emu::fail("a sparse product's metadata has the nibble %u, whose result is undefined", word & 15);
    if (bits == 32) dense[2 * g + first / 2] = kept[g];
    else dense[4 * g + first] = kept[2 * g], dense[4 * g + second] = kept[2 * g + 1];
  }
}
""",
)


@cache
def mma_sparse(a: str, b: str, acc: str) -> DeviceFunction:
    """(accumulator, A's non-zeros, B, this lane's two 16-bit metadata words) a 16 x 8 product over 64 bytes of K"""
    bits, (sum_name, sum_type, sum_kind) = ir.dtype(a).bits, _ACCUMULATORS[acc]
    shape, types = f"m16n8k{512 // bits}", f"{sum_name}.{_PTX_TYPES[a]}.{_PTX_TYPES[b]}.{sum_name}"
    a_type, b_type = (emulator_type("tfloat32" if dtype == "float32" else dtype) for dtype in (a, b))
    return _define(
        f"void mma_sparse_{types.replace('.', '_')}(Address acc, Address left, Address right, Address metadata)",
        f"""
        unsigned a[4], b[4], e;
        read_words<16>(a, left), read_words<16>(b, right), read_words<4>(&e, metadata);
        {sum_type}* d = ({sum_type}*)acc;
        asm volatile("mma.sp::ordered_metadata.sync.aligned.{shape}.row.col.{types}"
          " {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9, %10, %11}}, {{%0, %1, %2, %3}}, %12, 0;"
          : {", ".join(f'"+{sum_kind}"(d[{i}])' for i in range(4))}
          : {", ".join(f'"r"({name}[{i}])' for name in "ab" for i in range(4))}, "r"(e));
        """,
        f"""
        struct Lane {{ unsigned a[4], b[4], e; {sum_type} c[4]; }} mine;
        emu::read(mine.a, left, 16), emu::read(mine.b, right, 16), emu::read(mine.c, acc, 16);
        emu::read(&mine.e, metadata, 4);
        emu::collective("mma", 32, mine, [](Lane* const* lanes) {{
          if (!lanes[31]) emu::fail("mma needs a whole warp");
          const int K = {512 // bits}, e = {32 // bits};
          double a[16 * K], b[8 * K], c[16 * 8] = {{}}, kept[K / 2];
          for (int row = 0; row < 16; ++row) {{
            Lane* const* quad = lanes + row % 8 * 4;
            for (int k = 0; k < K; ++k) {{
              const Lane& holder = *quad[k / e % 4];
              if (k < K / 2) kept[k] = emu::decode({a_type}, holder.a[k / (4 * e) * 2 + row / 8] >> k % e * {bits});
              b[row % 8 * K + k] = emu::decode({b_type}, holder.b[k / (4 * e)] >> k % e * {bits});
            }}
            const unsigned words[] = {{quad[0]->e, quad[1]->e, quad[2]->e, quad[3]->e}};
            expand_row(a + row * K, kept, {bits}, words, row / 8);
          }}
          emu::multiply(16, 8, K, a, b, c);
          for (int l = 0; l < 32; ++l)
            for (int i = 0; i < 4; ++i) lanes[l]->c[i] += ({sum_type})c[(l / 4 + i / 2 * 8) * 8 + l % 4 * 2 + i % 2];
        }});
        emu::write(acc, mine.c, 16);
        """,
        [READ_WORDS, SPARSITY_MODEL],
    )


@cache
def mma_scaled(kind: str, count: int, a: str, b: str) -> DeviceFunction:
    """(accumulator, A, B, this lane's `count` scales for a row of A, and of B) a 16 x 8 product over 32 bytes of K"""
    bits, scale = ir.dtype(a).bits, "ue4m3" if count == 4 else "ue8m0"
    depth, types = 256 // bits, f"f32.{_PTX_TYPES[a]}.{_PTX_TYPES[b]}.f32.{scale}"
    signless, scales = " & 0x7f7f7f7f" * (count == 4), "Address of_a, Address of_b"
    return _define(
        f"void mma_{kind}_{types.replace('.', '_')}(Address acc, Address left, Address right, {scales})",
        f"""
        unsigned a[4], b[2], sa = 0, sb = 0;
        read_words<16>(a, left), read_words<8>(b, right);
        for (int i = 0; i < {count}; ++i)
          sa |= ((const unsigned char*)of_a)[i] << 8 * i, sb |= ((const unsigned char*)of_b)[i] << 8 * i;
        float* d = (float*)acc;
        asm volatile("mma.sync.aligned.m16n8k{depth}.row.col.kind::{kind}.block_scale.scale_vec::{count}X.{types}"
          " {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}}, %10, {{0, 0}}, %11, {{0, 0}};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(sa{signless}), "r"(sb{signless}));
        """,
        f"""
        struct Lane {{ unsigned a[4], b[2]; unsigned char sa[4], sb[4]; float c[4]; }} mine;
        emu::read(mine.a, left, 16), emu::read(mine.b, right, 8), emu::read(mine.c, acc, 16);
        emu::read(mine.sa, of_a, {count}), emu::read(mine.sb, of_b, {count});
        emu::collective("mma", 32, mine, [](Lane* const* lanes) {{
          if (!lanes[31]) emu::fail("mma needs a whole warp");
          auto scale = [](unsigned char bits) {{
            return {int(count == 4)} ? emu::decode(emu::kFloat8E4M3, bits & 127)
                   : bits == 255 ? __builtin_nan("") : __builtin_ldexp(1, bits - 127);
          }};
          const int K = {depth}, e = K / 8;
          double a[16 * K], b[8 * K], c[16 * 8] = {{}};
          for (int row = 0; row < 16; ++row)
            for (int k = 0; k < K; ++k) {{
              Lane* const* quad = lanes + row % 8 * 4;
              const Lane& holder = *quad[k / e % 4];
              const int half = k / (4 * e), shift = k % e * {bits}, block = k * {count} / K;
              const double value = emu::decode({emulator_type(a)}, holder.a[2 * half + row / 8] >> shift);
              a[row * K + k] = value * scale(quad[row / 8]->sa[block]);
              b[row % 8 * K + k] = emu::decode({emulator_type(b)}, holder.b[half] >> shift) * scale(quad[0]->sb[block]);
            }}
          emu::multiply(16, 8, K, a, b, c);
          for (int l = 0; l < 32; ++l)
            for (int i = 0; i < 4; ++i) lanes[l]->c[i] += (float)c[(l / 4 + 8 * (i / 2)) * 8 + 2 * (l % 4) + i % 2];
        }});
        emu::write(acc, mine.c, 16);
        """,
        [READ_WORDS],
    )


def ldmatrix(matrices: int, transposed: bool) -> DeviceFunction:
    """(Ref to one local word per matrix, the shared-memory row that this lane addresses)

    Lane 8j + r addresses row r of matrix j. From each matrix, lane l gets two 16-bit elements of row l / 4, from column
    2(l % 4) on. If `transposed`, rows and columns swap places.
    """
    holder, column = ("2 * (l % 4) + half", "l / 4") if transposed else ("l / 4", "2 * (l % 4) + half")
    places, form = ", ".join(f"%{j}" for j in range(matrices)), f"x{matrices}{'.trans' * transposed}"
    return _define(
        f"void ldmatrix_x{matrices}{'_transposed' * transposed}(Address to, Address from)",
        f"""
        unsigned words[{matrices}];
        asm volatile("ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {{{places}}}, [%{matrices}];"
          : {", ".join(f'"=r"(words[{j}])' for j in range(matrices))} : "r"(shared_address(from)) : "memory");
        write_words<{4 * matrices}>(to, 0, words);
        """,
        f"""
        struct Lane {{ unsigned short row[8], held[{matrices}][2]; }} mine;
        if (emu::lane() < {8 * matrices}) emu::read(mine.row, from, 16, 16);
        emu::collective("ldmatrix", 32, mine, [](Lane* const* lanes) {{
          if (!lanes[31]) emu::fail("ldmatrix needs a whole warp");
          for (int l = 0; l < 32; ++l)
            for (int j = 0; j < {matrices}; ++j)
              for (int half = 0; half < 2; ++half) lanes[l]->held[j][half] = lanes[8 * j + {holder}]->row[{column}];
        }});
        emu::write(to, mine.held, sizeof mine.held);
        """,
        [WRITE_WORDS, SHARED_ADDRESS],
    )


def copy_async(size: int) -> DeviceFunction:
    """(shared, global, predicate) starts a copy of 4, 8 or 16 bytes, or writes zeros if the predicate is false"""
    return _define(
        f"void copy_async_{size}(Address to, Address from, bool exists)",
        f"""
        asm volatile("cp.async.{"cg" if size == 16 else "ca"}.shared.global.L2::128B [%0], [%1], {size}, %2;"
          :: "r"(shared_address(to)), "l"(from), "r"(exists ? {size} : 0) : "memory");
        """,
        f"""
        const emu::Operation copy = emu::start("cp.async");
        char data[{size}] = {{}};
        if (exists) emu::read(data, from, {size}, {size}, copy);
        emu::write(to, data, {size}, {size}, copy);
        emu::enqueue("cp.async", copy);
        """,
        [SHARED_ADDRESS],
    )


def copy_async_wait(pending: int) -> DeviceFunction:
    """() waits for all groups but the newest `pending`"""
    model = f'emu::wait("cp.async", {pending});'
    return without_operands(f"copy_async_wait_{pending}", f"cp.async.wait_group {pending}", model)


# () closes a group of this thread's copies
_COMMIT = without_operands("copy_async_commit", "cp.async.commit_group", 'emu::commit("cp.async");')

BY_NAME = by_name(mma_sync, mma_sparse, mma_scaled, ldmatrix, copy_async, _COMMIT, copy_async_wait)
