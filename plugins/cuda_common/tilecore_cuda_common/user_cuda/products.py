"""`tl::wgmma_rs`, which a user's header may call: one WGMMA with A in registers, and no fence, commit or wait."""

from __future__ import annotations

_KINDS = {
    "kFloat16": "f16",
    "kBFloat16": "bf16",
    "kTensorFloat32": "tf32",
    "kFloat8_e4m3": "e4m3",
    "kFloat8_e5m2": "e5m2",
}


def _instruction(n: int) -> str:
    count = n // 2
    sums = ", ".join(f"%{at}" for at in range(count))
    a_type, b_type, k, *a, b, adds, sign_a, sign_b, last = (f"%{count + at}" for at in range(12))
    text = (
        f'"{{ .reg .pred p; setp.ne.b32 p, {adds}, 0; wgmma.mma_async.sync.aligned.m64n{n}k{k}.f32.{a_type}.{b_type} '
        f'{{{sums}}}, {{{", ".join(a)}}}, {b}, p, {sign_a}, {sign_b}{last}; }}"'
    )
    outputs = ", ".join(f'"+f"(d[{at}])' for at in range(count))
    return f"  if constexpr (N == {n}) asm volatile({text} : {outputs} : WGMMA_INPUTS);"


def wgmma_rs() -> str:
    texts = "\n".join(
        f'template <> struct InPtx<DataType::{kind}> {{ static constexpr char text[] = "{text}"; }};'
        for kind, text in _KINDS.items()
    )
    instructions = "\n".join(map(_instruction, range(8, 257, 8)))
    return f"""\
namespace tl {{
enum class DataType {{ {", ".join(_KINDS)}, kFloat32 }};
template <DataType> struct InPtx;
{texts}
template <bool kIsHalf, bool kTransposed> struct LastOperand {{ static constexpr char text[] = ""; }};
template <> struct LastOperand<true, false> {{ static constexpr char text[] = ", 0"; }};
template <> struct LastOperand<true, true> {{ static constexpr char text[] = ", 1"; }};
#define WGMMA_INPUTS "C"(InPtx<A>::text), "C"(InPtx<B>::text), "n"(K), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), \\
  "l"(b), "r"((int)adds), "n"(kSignA), "n"(kSignB), "C"(LastOperand<K == 16, kTransposeB>::text)
template <DataType A, DataType B, DataType C, int M, int N, int K, bool kTransposeA, bool kTransposeB, int kSignA = 1,
          int kSignB = 1>
__forceinline__ __device__ void wgmma_rs(const uint32_t* a, uint64_t b, uint32_t* c, bool adds) {{
  static_assert(C == DataType::kFloat32 && M == 64 && N % 8 == 0 && 8 <= N && N <= 256,
                "tl::wgmma_rs sums in float32, with M = 64 and N a multiple of 8 up to 256");
  static_assert(!kTransposeA && (K == 16 || !kTransposeB), "tl::wgmma_rs transposes only a B of 16 bits");
  float* d = reinterpret_cast<float*>(c);
  // This store never runs. With no second reader, ptxas before 13.1 may reuse the registers of A too early.
  asm volatile("{{ .reg .pred never; setp.eq.u32 never, %0, 0; @never st.shared.v4.u32 [%0], {{%1, %2, %3, %4}}; }}"
    :: "r"(gridDim.z), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
{instructions}
}}
#undef WGMMA_INPUTS
}}"""
