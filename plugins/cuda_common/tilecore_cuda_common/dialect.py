"""CUDA's side of the SIMT kit: the PTX and the intrinsics behind the kit's device functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tilecore import ir
from tilecore.backend import Bindings
from tilecore.simt import AtomicAccess, DeviceFunction, Dialect, UserCode
from tilecore.target import Options, Target

from . import ptx_atomics
from .helpers import TENSOR_MAP
from .tensor_map import TensorMap
from .user_cuda import user_code_of

_INSTRUCTIONS = {
    "barrier_sync": 'asm volatile("bar.sync %0, %1;" :: "r"(number), "r"(threads) : "memory");',
    "barrier_pass": 'asm volatile("bar.arrive %0, %1;" :: "r"(number), "r"(threads) : "memory");',
    "sync_warp": "__syncwarp(members);",
    # The shuffle tells the compiler that all lanes agree, so what depends on it can stay in uniform registers.
    "warp_index": "return __shfl_sync(~0u, threadIdx.x / 32, 0);",
    "shuffle": "return __shfl_sync(members, value, lane, width);",
    "shuffle_xor": "return __shfl_xor_sync(members, value, distance);",
    **{
        f"shuffle_reduce_{op}": f"""
        int result;
        asm volatile("redux.sync.{op}.{kind} %0, %1, 0xffffffff;" : "=r"(result) : "r"(value));
        return result;
        """
        for kind, ops in {"s32": ("add", "min", "max"), "b32": ("and", "or", "xor")}.items()
        for op in ops
    },
    "ballot": "return __ballot_sync(members, holds);",
    "match_any": "return __match_any_sync(members, value);",
    "active_lanes": "return __activemask();",
    # For a cooperative launch, the driver puts a counter's address in two environment registers. The blocks' increments
    # sum to 2^31, so the counter's top bit flips when the last block arrives, and its other bits are restored.
    # A release and an acquire order enough. `__threadfence` is sequentially consistent, and much slower.
    "sync_grid": """
    __syncthreads();
    if (threadIdx.x == 0) {
      unsigned long long workspace;
      asm("{ .reg .b32 l, h; mov.u32 l, %%envreg2; mov.u32 h, %%envreg1; mov.b64 %0, {l, h}; }" : "=l"(workspace));
      unsigned* counter = (unsigned*)workspace + 1;
      const bool first = (blockIdx.x | blockIdx.y | blockIdx.z) == 0;
      const unsigned step = first ? 0x80000001u - gridDim.x * gridDim.y * gridDim.z : 1;
      unsigned before, now;
      asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(step) : "memory");
      do asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
      while (!((now ^ before) >> 31));
    }
    __syncthreads();
    """,
    "dp4a": """
    unsigned x, y;
    read_words<4>(&x, a), read_words<4>(&y, b);
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(*(int*)c) : "r"(x), "r"(y));
    """,
    "device_assert": 'if (!holds) __assertfail(message, file, line, "kernel", 1);',
    # NVRTC 12 and 13 can hang on `__cvta_global_to_generic`, unless an empty asm hides where the address comes from.
    "global_array": 'asm("" : "+l"(address));\nreturn (T*)__cvta_global_to_generic(address);',
    "load_vector_once": """
    const auto unit = __ldcs((const typename Unit<Bytes>::Type*)((const char*)from + offset));
    memcpy(words, &unit, Bytes);
    """,
    "keep_whole": 'asm("" : "+r"(word));',
}

# dtype -> (the feature that converts two elements at once, the pair's type in PTX)
_PAIRED = {
    "bfloat16": ("cvt.bf16", "bf16x2"), "float16": ("cvt.bf16", "f16x2"),
    "float8_e4m3fn": ("cvt.fp8", "e4m3x2"), "float8_e5m2": ("cvt.fp8", "e5m2x2"),
    "float4_e2m1fn": ("cvt.fp4", "e2m1x2"),
}  # fmt: skip
# dtype -> (the feature that has its arithmetic, its C++ struct, its type in PTX, the bits of 1.0)
_HALVES = {"float16": ("fp16.math", "fp16", "f16", 0x3C00), "bfloat16": ("bf16.math", "bf16", "bf16", 0x3F80)}
# Before Hopper, bfloat16 has only fma. op -> (a constant k, the fma's operands); k is 1, -1 and -0 in turn.
_AS_FUSED = {
    "add": (0x3F80, "%1, k, %2"), "sub": (0xBF80, "%2, k, %1"), "mul": (0x8000, "%1, %2, k"), "fma": (0, "%1, %2, %3"),
}  # fmt: skip
_WHOLE = {32: ("r", "int"), 64: ("l", "long long")}  # bits -> (the asm constraint, the C++ type)
_FAST = {"fast_exp2": "ex2", "fast_log2": "lg2", "fast_sqrt": "sqrt", "fast_rsqrt": "rsqrt", "fast_div": "div"}

# User CUDA names small floats as CUDA's headers do, so these types are used in calls to it.
_HEADER_TYPES = {
    "float16": DeviceFunction("__half", "#include <cuda_fp16.h>", ""),
    "bfloat16": DeviceFunction("__nv_bfloat16", "#include <cuda_bf16.h>", ""),
    "float8_e4m3fn": DeviceFunction("__nv_fp8_e4m3", "#include <cuda_fp8.h>", ""),
    "float8_e5m2": DeviceFunction("__nv_fp8_e5m2", "#include <cuda_fp8.h>", ""),
}


def _operands(op: str) -> str:
    return {"fma": "abc", "abs": "a", "sqrt": "a"}.get(op, "ab")


def _places(names: str) -> str:
    return ", ".join(f"%{number}" for number in range(len(names) + 1))


class CudaDialect(Dialect):
    flushes_atomic_sums = True  # with fast math or without

    def __init__(self, target: Target, options: Options) -> None:
        super().__init__(target, options)
        self.zeroes_locals = target.version >= (10, 0)  # NVRTC uses a newer LLVM for these
        stated = [flag.endswith("=true") for flag in options.compile_flags if flag.lstrip("-").startswith("ftz=")]
        self.flushes_subnormals = stated[-1] if stated else options.fast_math

    def _has(self, feature: str) -> bool:
        return feature in self.target.features

    def instruction(self, name: str, lanes: int) -> str | None:
        return _INSTRUCTIONS.get(name) if lanes == 32 else None

    def atomic(self, access: AtomicAccess, use: Callable[[DeviceFunction], str]) -> list[str]:
        return ptx_atomics.atomic(self.target, access, use)

    def add_vector(self, dtype: ir.DType, words: int) -> str:
        return ptx_atomics.add_vector(dtype, words)

    def cast(self, source: ir.DType, dtype: ir.DType) -> str | None:
        if dtype.is_integer:
            # Not `__float2int_rz`: for sm_100, NVRTC takes that of a constant out of range for undefined.
            given, (whole, kind) = "f" if source.bits == 32 else "d", _WHOLE[dtype.bits]
            text = f"cvt.rzi.{'s' if dtype.is_signed else 'u'}{dtype.bits}.f{source.bits} %0, %1;"
            result = "y" if source.bits == dtype.bits == 32 else "x != x ? 0 : y"
            return f'{kind} y;\nasm("{text}" : "={whole}"(y) : "{given}"(x));\nreturn {result};'
        if dtype == "float32":
            # For bfloat16, this mov is one instruction from either half of a register. A shift takes two for the upper.
            text = "cvt.f32.f16 %0, %1;" if source == "float16" else "mov.b32 %0, {0, %1};"
            return f'float y;\nasm("{text}" : "=f"(y) : "h"(x.bits));\nreturn y;'
        if dtype == "bfloat16" and not self._has("cvt.bf16"):
            return None
        _, kind, name, _ = _HALVES[dtype]
        return f'{kind} y;\nasm("cvt.rn.{name}.f32 %0, %1;" : "=h"(y.bits) : "f"(x));\nreturn y;'

    def cast_pair(self, source: ir.DType, dtype: ir.DType) -> str | None:
        small = dtype if source == "float32" else source
        (feature, name), width = _PAIRED.get(small, ("", "")), 2 * small.bits
        if not self._has(feature):
            return None
        if source != "float32":
            text = f"{{ .reg .b{width} t; cvt.u{width}.u32 t, %1; cvt.rn.f16x2.{name} %0, t; }}"
            return f'unsigned halves;\nasm("{text}" : "=r"(halves) : "r"(pair));\nreturn halves;'
        if dtype.bits == 16:
            text = f"cvt.rn.{name}.f32 %0, %1, %2;"
        else:
            text = f"{{ .reg .b{width} t; cvt.rn.satfinite.{name}.f32 t, %1, %2; cvt.u32.u{width} %0, t; }}"
        return f'unsigned pair;\nasm("{text}" : "=r"(pair) : "f"(high), "f"(low));\nreturn pair;'

    def add_to_pair(self, dtype: ir.DType, bits: int) -> str | None:
        if dtype == "bfloat16" and not self._has("bf16.math"):
            return None
        *_, name, one = _HALVES[dtype]
        inputs = f'"r"({one * 0x10001:#x}), "r"({bits * 0x10001:#x})'
        return f'asm("fma.rn.{name}x2 %0, %0, %1, %2;"\n  : "+r"(sum) : {inputs});'

    def arithmetic(self, name: str, dtype: ir.DType) -> str | None:
        if name in ir.PAIRED:
            return self._of_pairs(ir.PAIRED[name][0], dtype)
        if dtype in _HALVES:
            return self._of_halves(name, dtype)
        if name in ir.ROUNDED:
            (op, mode), is_float = ir.ROUNDED[name], dtype == "float32"
            intrinsic = f"__fma{'f' * is_float}" if op == "fma" else f"__{'f' if is_float else 'd'}{op}"
            return f"return {intrinsic}_{mode}({', '.join(_operands(op))});"
        if name in _FAST:
            names = "ab" if name == "fast_div" else "a"
            inputs = ", ".join(f'"f"({each})' for each in names)
            return f'float y;\nasm("{_FAST[name]}.approx.ftz.f32 {_places(names)};" : "=f"(y) : {inputs});\nreturn y;'
        return "return __frsqrt_rn(x);" if name == "rsqrt_rn" else f"return __{ir.APPROXIMATE[name]}f(x);"

    def _of_halves(self, op: str, dtype: ir.DType) -> str | None:
        """One 16-bit operation. `min` and `max` read either half of a register and fold in `abs`, with no unpacking."""
        (feature, kind, name, _), names = _HALVES[dtype], _operands(op)
        if not self._has(feature if op in _AS_FUSED else "bf16.math"):
            return None
        text = f"{op}{'.rn' * (op == 'fma')}.{name} {_places(names)};"
        if dtype == "bfloat16" and op in _AS_FUSED:
            constant, order = _AS_FUSED[op]
            text = f"{{ .reg .b16 k; mov.b16 k, {constant:#x}; fma.rn.bf16 %0, {order}; }}"
        inputs = ", ".join(f'"h"({each}.bits)' for each in names)
        return f'{kind} y;\nasm("{text}" : "=h"(y.bits) : {inputs});\nreturn y;'

    def _of_pairs(self, op: str, dtype: ir.DType) -> str | None:
        (feature, _, name, _), names = _HALVES[dtype], _operands(op)
        if not self._has(feature if op in _AS_FUSED else "bf16.math"):
            return None
        text = f"{op}{'.rn' * (op in _AS_FUSED)}.{name}x2 {_places(names)};"
        if dtype == "bfloat16" and op in ("add", "sub", "mul"):
            constant, order = _AS_FUSED[op]
            text = f"{{ .reg .b32 k; mov.b32 k, {constant * 0x10001:#x}; fma.rn.bf16x2 %0, {order}; }}"
        inputs = ", ".join(f'"r"({each})' for each in names)
        return f'unsigned y;\nasm("{text}" : "=r"(y) : {inputs});\nreturn y;'

    def fast_tanh_flushes(self) -> bool:
        # Without tanh.approx, fast tanhf flushes subnormals. The target decides, though a newer GPU may run the code.
        return self.target.version < (7, 5)

    def kernel_marks(self, kernel: ir.Kernel) -> str:
        marks = f"__launch_bounds__({kernel.threads}{f', {kernel.min_blocks}' if kernel.min_blocks else ''})"
        return marks + f" __cluster_dims__{tuple(kernel.cluster)}" * (math.prod(kernel.cluster) > 1)

    def starts_early(self, kernel: ir.Kernel) -> bool:
        return kernel.starts_early and self._has("griddepcontrol")

    def parameter_type(self, parameter: ir.HiddenParameter, use: Callable[[DeviceFunction], str]) -> str | None:
        return f"const __grid_constant__ {use(TENSOR_MAP)}" if isinstance(parameter, TensorMap) else None

    def emulated_parameter(self, parameter: ir.HiddenParameter, tensor: Any, bindings: Bindings) -> Any:
        from .emulated_map import tensor_map

        assert isinstance(parameter, TensorMap)
        return tensor_map(parameter, tensor, bindings)

    def user_code(self, program: ir.Program) -> UserCode | None:
        return user_code_of(program, self.options)

    def extern_type(self, thing: ir.DType | ir.HiddenParameter) -> DeviceFunction | None:
        return _HEADER_TYPES.get(thing) if isinstance(thing, str) else DeviceFunction("CUtensorMap", "", "")
