"""The device functions behind barriers and `ir.INSTRUCTIONS`.

A function with a lane mask works within each aligned group of as many lanes as the mask has bits. So on 64-lane waves,
the language's 32-lane warp is half a wave, while the compiler's own shuffles use 64-bit masks to reach the whole wave.
On warps of 8 or 16 lanes there are only the compiler's, with masks of as many bits.
"""

from __future__ import annotations

from ..device_function import DeviceFunction
from .library import Library, Unavailable
from .memory import READ_WORDS, WRITE_WORDS

SYNC_THREADS = DeviceFunction(
    "__syncthreads", "", "#define __syncthreads() emu::barrier((emu::now.line = __LINE__, 0), 0, true)"
)


def _shuffle(source: str) -> str:
    return f"""
    emu::Bits bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = emu::shuffle(members, bits, {source}, LANES);
    return *(T*)&bits;
    """


_COMBINED = {
    "add": "(unsigned)value + other", "min": "other < value ? other : value", "max": "other > value ? other : value",
    "and": "value & other", "or": "value | other", "xor": "value ^ other",
}  # fmt: skip

# Each function's signature and emulator model. MASK is the mask's type, LANES its width, and ALL the full mask.
_TABLE = {
    "barrier_sync": ("void barrier_sync(int number, int threads)", "emu::barrier(number, threads, true);"),
    "barrier_pass": ("void barrier_pass(int number, int threads)", "emu::barrier(number, threads, false);"),
    "sync_warp": ("void sync_warp(MASK members = ALL)", "emu::sync_warp(members, LANES);"),
    "warp_index": ("int warp_index()", "return threadIdx.x / LANES;"),
    "shuffle": (
        "template <class T> T shuffle(MASK members, T value, int lane, int width)",
        """
    if (width < 1 || width > LANES || width & (width - 1)) emu::fail("a shuffle cannot have the width %d", width);"""
        + _shuffle("(threadIdx.x & -width) | (lane & (width - 1))"),
    ),
    "shuffle_xor": (
        "template <class T> T shuffle_xor(MASK members, T value, int distance)",
        _shuffle("threadIdx.x ^ distance"),
    ),
    **{
        f"shuffle_reduce_{op}": (
            f"int shuffle_reduce_{op}(int value)",
            f"""
            for (int distance = 1; distance < LANES; distance *= 2) {{
              const int other = (int)emu::shuffle(ALL, (unsigned)value, threadIdx.x ^ distance, LANES);
              value = {combined};
            }}
            return value;
            """,
        )
        for op, combined in _COMBINED.items()
    },
    "ballot": (
        "unsigned ballot(unsigned members, bool holds)",
        "const unsigned alike = emu::match(members, holds);\nreturn holds ? alike : members & ~alike;",
    ),
    "match_any": (
        "template <class T> unsigned match_any(unsigned members, T value)",
        "return emu::match(members, value);",
    ),
    "active_lanes": ("unsigned active_lanes()", "return emu::active_lanes();"),
    "sync_grid": ("void sync_grid()", "emu::sync_grid();"),
    "dp4a": (
        "void dp4a(Address a, Address b, Address c)",
        """
        unsigned x, y, sum;
        read_words<4>(&x, a), read_words<4>(&y, b), read_words<4>(&sum, c);
        for (int i = 0; i < 32; i += 8) sum += (signed char)(x >> i) * (signed char)(y >> i);
        write_words<4>(c, 0, &sum);
        """,
    ),
    "device_assert": (
        "void device_assert(bool holds, const char* message, const char* file, int line)",
        'if (!holds) emu::fail("assertion failed: {M%d}", emu::now.line);',
    ),
}


def instruction(library: Library, name: str, lanes: int = 32) -> DeviceFunction:
    signature, model = _TABLE[name]
    if lanes > 32 and "MASK" in signature:  # a program may use both widths
        signature = signature.replace(f"{name}(", f"{name}_wide(")
    mask, everyone = ("unsigned long long", "~0ull") if lanes > 32 else ("unsigned", "~0u")
    for mark, text in {"MASK": mask, "ALL": everyone, "LANES": str(lanes)}.items():
        signature, model = signature.replace(mark, text), model.replace(mark, text)
    needs = [READ_WORDS, WRITE_WORDS] if name == "dp4a" else []
    if (body := library.dialect.instruction(name, lanes)) is None:
        raise Unavailable(f"the instruction {name}" + f" for {lanes} lanes" * (lanes != 32))
    return DeviceFunction.define(signature, body, model, needs)
