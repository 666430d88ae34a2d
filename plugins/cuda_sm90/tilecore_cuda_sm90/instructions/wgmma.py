"""WGMMA: a warpgroup's asynchronous matrix product of 64 rows by n columns, over 32 bytes of K."""

from __future__ import annotations

import textwrap
from functools import cache
from typing import NamedTuple

from tilecore_cuda_common import DeviceFunction
from tilecore_cuda_common.helpers import READ_WORDS, SHARED_ADDRESS, WRITE_WORDS, emulator_type
from tilecore_cuda_sm80.api import SPARSITY_MODEL, by_name, without_operands

_define = DeviceFunction.define


class _Operand(NamedTuple):
    ptx: str
    family: str  # A and B must be of the same family
    depth: int
    accumulators: tuple[str, ...]


_OPERANDS = {
    "float16": _Operand("f16", "f16", 16, ("float32", "float16")),
    "bfloat16": _Operand("bf16", "bf16", 16, ("float32",)),
    "float32": _Operand("tf32", "tf32", 8, ("float32",)),
    "float8_e4m3fn": _Operand("e4m3", "fp8", 32, ("float32", "float16")),
    "float8_e5m2": _Operand("e5m2", "fp8", 32, ("float32", "float16")),
    "int8": _Operand("s8", "int8", 32, ("int32",)),
    "uint8": _Operand("u8", "int8", 32, ("int32",)),
}
_ACCUMULATORS = {"float32": "f32", "float16": "f16", "int32": "s32"}

MATRIX_MODEL = DeviceFunction(
    "wgmma_model",
    "",
    r"""
namespace wgmma_model {

struct Operand {
  emu::Type type;
  bool mn_major;
  emu::Bits descriptor;
  Address registers;  // if it has no descriptor
};

struct Lane {
  int n;
  emu::Type type;
  Address accumulator;
  Operand a, b;
  bool accumulate;
  Address metadata;  // if A is sparse
  emu::Operation operation;
};

// Decodes 16 bytes, of which `place` says where each element belongs.
template <class Place>
static void fetch(emu::Type type, Address from, int alignment, emu::Operation by, Place place) {
  unsigned words[4];
  emu::read(words, from, 16, alignment, by);
  const int bits = emu::bits_of(type);
  for (int i = 0; i < 128 / bits; ++i) *place(i) = emu::decode(type, words[i * bits / 32] >> i * bits % 32);
}

static void fetch_tile(double* tile, int rows, int depth, const Operand& operand, emu::Operation by) {
  const emu::Bits bits = operand.descriptor;
  if (bits & 0x3fffc000c000c000) emu::fail("the matrix descriptor %016llx has stray bits or a base offset", bits);
  const unsigned start = (bits & 0x3fff) * 16, lbo = (bits >> 16 & 0x3fff) * 16, sbo = (bits >> 32 & 0x3fff) * 16;
  const int width = bits >> 62 ? 256 >> (bits >> 62) : 16;
  auto at = [=](unsigned offset) { return emu::shared_at(emu::swizzled(start + offset, width)); };
  if (operand.mn_major) {
    const unsigned along_mn = width == 16 ? sbo : lbo, along_k = width == 16 ? lbo : sbo;
    for (int k = 0; k < depth; ++k)
      for (int byte = 0; byte < rows * 2; byte += 16)
        fetch(operand.type, at(byte / width * along_mn + byte % width + k / 8 * along_k + k % 8 * width), 16, by,
              [=](int i) { return tile + (byte / 2 + i) * depth + k; });
  } else {
    for (int row = 0; row < rows; ++row)
      for (int part = 0, count = 128 / emu::bits_of(operand.type); part < depth / count; ++part)
        fetch(operand.type, at(row / 8 * sbo + row % 8 * width + part * (width == 16 ? lbo : 16)), 16, by,
              [=](int i) { return tile + row * depth + part * count + i; });
  }
}

static int first_row(int thread) { return thread / 32 * 16 + thread % 32 / 4; }

static inline void multiply(Lane* const* lanes) {
  static double a[64 * 32], dense[64 * 64], b[256 * 64], c[64 * 256];
  const Lane& first = *lanes[0];
  const int n = first.n, depth = 256 / emu::bits_of(first.a.type), bytes = emu::bits_of(first.type) / 8;
  const emu::Operation by = emu::start("a WGMMA", emu::kAsyncProxy | emu::kRegisterFence, "WGMMA", threadIdx.x / 128);
  for (int thread = 0; thread < 128; ++thread) {
    Lane& lane = *lanes[thread];
    if (lane.a.descriptor != first.a.descriptor || lane.b.descriptor != first.b.descriptor ||
        lane.accumulate != first.accumulate)
      emu::fail("the threads of a warpgroup give a WGMMA different descriptors or flags");
    lane.operation = by;
    const int each = depth / 8;  // elements in a register
    if (first.a.registers.array)
      fetch(first.a.type, lane.a.registers, 1, by, [=](int i) {
        const int row = first_row(thread) + i / each % 2 * 8;
        return a + row * depth + i / each / 2 * depth / 2 + thread % 4 * each + i % each;
      });
  }
  if (!first.a.registers.array) fetch_tile(a, 64, depth, first.a, by);
  const bool is_sparse = first.metadata.array;
  for (int row = 0; is_sparse && row < 64; ++row) {
    unsigned words[4];
    for (int t = 0; t < 4; ++t) emu::read(words + t, lanes[row / 16 * 32 + row % 8 * 4 + t]->metadata, 4, 1, by);
    expand_row(dense + row * 2 * depth, a + row * depth, 256 / depth, words, row / 8 % 2);
  }
  fetch_tile(b, n, depth << is_sparse, first.b, by);
  __builtin_memset(c, 0, 64 * n * sizeof(double));
  emu::multiply(64, n, depth << is_sparse, is_sparse ? dense : a, b, c);
  for (int thread = 0; thread < 128; ++thread) {
    char* held = (char*)emu::update(lanes[thread]->accumulator, n / 2 * bytes, 1, by);
    for (int i = 0; i < n / 2; ++i) {
      double sum = c[(first_row(thread) + i / 2 % 2 * 8) * n + i / 4 * 8 + thread % 4 * 2 + i % 2];
      if (first.accumulate)
        sum += emu::decode(first.type, bytes == 2 ? ((unsigned short*)held)[i] : ((unsigned*)held)[i]);
      if (bytes == 2) ((unsigned short*)held)[i] = emu::encode(first.type, sum);
      else ((unsigned*)held)[i] = emu::encode(first.type, sum);
    }
  }
}

static inline void issue(Lane lane) {
  emu::collective("a WGMMA", 128, lane, multiply);
  emu::enqueue("WGMMA", lane.operation);
}

}  // namespace wgmma_model
""",
    (SPARSITY_MODEL,),
)


def matrix_descriptor(leading_field: int, is_opaque: bool = False) -> DeviceFunction:
    """(start of a shared tile) -> the descriptor's low word, to which an offset in units of 16 bytes may be added

    The compiler cannot see the value of an opaque one, and so computes those sums where they are used.
    """
    # In a cluster, the address's high bits hold the block's rank.
    word = f"(shared_address(start) & 0x3ffff) >> 4 | {leading_field} << 16"
    signature = f"unsigned {'opaque_' * is_opaque}matrix_descriptor_{leading_field}(Address start)"
    hidden = f'unsigned word = {word};\nasm volatile("" : "+r"(word));\nreturn word;'
    plain = f"return {word};"
    return _define(signature, hidden if is_opaque else plain, plain, [SHARED_ADDRESS])


@cache
def wgmma(
    n: int,
    a: str,
    b: str,
    accumulator: str,
    a_high: int | None,
    b_high: int,
    a_mn_major: bool,
    b_mn_major: bool,
    is_sparse: bool = False,
) -> DeviceFunction:
    """(accumulator, A, low word of B's descriptor, accumulate, and if A is sparse, a Ref to 4 bytes of metadata)

    The accumulator is a Ref to n / 2 local elements. A is the low word of its descriptor or, if `a_high` is None, a Ref
    to the 16 bytes of A in this thread's registers. A sparse instruction covers 64 bytes of K.
    """
    left, right, in_registers = _OPERANDS[a], _OPERANDS[b], a_high is None
    transposes, is_integer = left.depth == 16, accumulator == "int32"
    if (
        left.family != right.family
        or accumulator not in left.accumulators
        or n not in range(8, 257, 8)
        or (is_integer and n > 24 and n % 16)
        or (not transposes and (a_mn_major or b_mn_major))
        or (in_registers and a_mn_major)
    ):
        raise ValueError(f"there is no WGMMA of {a} by {b} into {n} columns of {accumulator} with these major axes")

    count = n // 4 if accumulator == "float16" else n // 2
    a_descriptor, b_descriptor = (f"{high or 0:#x}ull << 32 | {low}" for high, low in ((a_high, "a"), (b_high, "b")))
    inputs = [f'"r"(held[{i}])' for i in range(4)] if in_registers else [f'"l"({a_descriptor})']
    places = [f"%{count + i}" for i in range(len(inputs) + 2)]
    operands = [f"{{{', '.join(places[:4])}}}" if in_registers else places[0], places[-2], "p"]
    operands += [] if is_integer else ["1", "1"]  # the signs of A and B
    operands += [str(int(flag)) for flag in (a_mn_major, b_mn_major)[in_registers:]] if transposes else []
    inputs += [f'"l"({b_descriptor})', '"r"((int)accumulate)']
    if is_sparse:
        operands.insert(2, f"%{count + len(inputs)}, 0")
        inputs.append('"r"(e)')
    shape = f"m64n{n}k{left.depth << is_sparse}.{_ACCUMULATORS[accumulator]}.{left.ptx}.{right.ptx}"
    form, metadata = "sp." * is_sparse + "sync.aligned", ", Address metadata" * is_sparse
    constraint = "+f" if accumulator == "float32" else "+r"
    lines = [
        f'asm volatile("{{ .reg .pred p; setp.ne.b32 p, {places[-1]}, 0; wgmma.mma_async.{form}.{shape} {{"',
        *(f'  "{line}"' for line in textwrap.wrap(", ".join(f"%{i}" for i in range(count)), 108)),
        f'  "}}, {", ".join(operands)}; }}" :',
        *(f"  {line}" for line in textwrap.wrap(", ".join(f'"{constraint}"(d[{i}])' for i in range(count)), 110)),
        f"  : {', '.join(inputs)});",
    ]
    if accumulator == "float16":
        lines = [f"unsigned d[{count}];", f"read_words<{4 * count}>(d, accumulator);", *lines]
        lines.append(f"write_words<{4 * count}>(accumulator, 0, d);")
    else:
        lines.insert(0, f"auto* d = ({'int' if is_integer else 'float'}*)accumulator;")
    if in_registers:
        lines = ["unsigned held[4];", "read_words<16>(held, a);", *lines]

    if is_sparse:
        lines = ["unsigned e;", "read_words<4>(&e, metadata);", *lines]

    def modelled(dtype: str, mn_major: bool, source: str) -> str:
        return f"{{{emulator_type('tfloat32' if dtype == 'float32' else dtype)}, {int(mn_major)}, {source}}}"

    model = [str(n), emulator_type(accumulator), "accumulator"]
    model += [modelled(a, a_mn_major, "0, a" if in_registers else a_descriptor), modelled(b, b_mn_major, b_descriptor)]
    a_form = "registers" if a_high is None else f"{'m' if a_mn_major else 'k'}{a_high:x}"
    a_type = "Address" if in_registers else "unsigned"
    name = f"wgmma_{shape.replace('.', '_')}_{a_form}_{'n' if b_mn_major else 'k'}{b_high:x}"
    return _define(
        f"void {name}(Address accumulator, {a_type} a, unsigned b, bool accumulate{metadata})",
        "\n".join(lines),
        f"wgmma_model::issue({{{', '.join(model)}, accumulate{', metadata' * is_sparse}}});",
        [MATRIX_MODEL, *[READ_WORDS, WRITE_WORDS] * (in_registers or is_sparse or accumulator == "float16")],
    )


def wgmma_wait(pending: int) -> DeviceFunction:
    """() waits for all groups but the newest `pending`"""
    ptx = f"wgmma.wait_group.sync.aligned {pending}"
    return without_operands(f"wgmma_wait_{pending}", ptx, f'emu::wait("WGMMA", {pending});')


def wgmma_reserve(words: int) -> DeviceFunction:
    """(Ref to a register operand of 1 or 4 words) a store that never runs, so that ptxas sees a second reader"""
    kind, values = ("v4.u32", "{%1, %2, %3, %4}") if words == 4 else ("u32", "%1")
    inputs = ", ".join(f'"r"(held[{i}])' for i in range(words))
    body = f"""\
unsigned held[{words}];
read_words<{4 * words}>(held, operand);
asm volatile("{{ .reg .pred never; setp.eq.u32 never, %0, 0; @never st.shared.{kind} [%0], {values}; }}"
  :: "r"(gridDim.z), {inputs});"""
    return _define(f"void wgmma_reserve_{words}(Address operand)", body, "", [READ_WORDS])


INSTRUCTIONS = by_name(
    wgmma,
    wgmma_reserve,
    # Must come between any other access to a register and a WGMMA that uses that register.
    without_operands("wgmma_fence", "wgmma.fence.sync.aligned", "emu::fence_registers();"),
    # Closes a group of products.
    without_operands("wgmma_commit", "wgmma.commit_group.sync.aligned", 'emu::commit("WGMMA");'),
    wgmma_wait,
)
