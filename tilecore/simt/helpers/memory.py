"""The functions through which kernels access memory. emulator/include/kernel.h has the host versions of most."""

from __future__ import annotations

from ..device_function import DeviceFunction
from .library import Library

_define = DeviceFunction.define

BASICS = DeviceFunction(
    "Pointer",
    "template <class T> using Pointer = T*;\n"
    "template <class T, int N> using Local = T[N];\n"
    "typedef const void* Address;",
    host="",
)
_ARENA = DeviceFunction("shared_memory", "extern __shared__ __align__(1024) unsigned char shared_memory[];", host="")


def _device_only(signature: str, body: str, *needs: DeviceFunction) -> DeviceFunction:
    function = _define(signature, body)
    return DeviceFunction(function.name, function.device, "", needs)


STORE = _device_only(
    "template <class T, class Index, class Value> void store(T* array, Index i, Value value)", "array[i] = value;"
)
SHARED_ARRAY = _device_only(
    "template <class T> T* shared_array(int offset, int count)", "return (T*)(shared_memory + offset);", _ARENA
)
VIEW = _device_only("template <class T> T* view(Address root)", "return (T*)root;")

RAW_POINTER = _define(
    "template <class T> T* raw_pointer(Address pointer)", "return (T*)pointer;", "return (T*)emu::raw_pointer(pointer);"
)

LOAD_NIBBLE = _define(
    "unsigned load_nibble(Address array, long long i)",
    "return ((const unsigned char*)array)[i >> 1] >> (i & 1) * 4 & 15;",
    "return emu::read_nibble(array + (i >> 1), (i & 1) * 4);",
)
# The AND clears only the bits that must end as zero, so threads that store the same value never undo each other.
STORE_NIBBLE = _define(
    "void store_nibble(Address array, long long i, unsigned bits)",
    """
    const unsigned char* byte = (const unsigned char*)array + (i >> 1);
    const int within = (unsigned long long)byte & 3, shift = within * 8 + (i & 1) * 4;
    atomicAnd((unsigned*)(byte - within), ~((bits ^ 15) << shift));
    atomicOr((unsigned*)(byte - within), bits << shift);
    """,
    "emu::write_nibble(array + (i >> 1), (i & 1) * 4, bits);",
)

_UNIT = DeviceFunction(
    "Unit",
    "template <int Bytes> struct Unit { typedef unsigned Type; };\n"
    "template <> struct Unit<1> { typedef unsigned char Type; };\n"
    "template <> struct Unit<2> { typedef unsigned short Type; };\n"
    "template <> struct Unit<8> { typedef uint2 Type; };\n"
    "template <> struct Unit<16> { typedef uint4 Type; };",
    host="",
)

# Each is one access of 1 to 16 bytes, `offset` bytes past the address.
LOAD_VECTOR = _define(
    "template <int Bytes> void load_vector(unsigned* words, Address from, int offset)",
    """
    const auto unit = *(const typename Unit<Bytes>::Type*)((const char*)from + offset);
    memcpy(words, &unit, Bytes);
    """,
    "emu::read(words, from + offset, Bytes, Bytes);",
    [_UNIT],
)
# A memcpy of 8 bytes would keep the array of narrow elements that they come from on the stack.
STORE_VECTOR = _define(
    "template <int Bytes> void store_vector(Address to, int offset, const unsigned* words)",
    """
    typename Unit<Bytes>::Type unit;
    if constexpr (Bytes == 8) unit = {words[0], words[1]};
    else memcpy(&unit, words, Bytes);
    *(decltype(unit)*)((char*)to + offset) = unit;
    """,
    "emu::write(to + offset, words, Bytes, Bytes);",
    [_UNIT],
)

# For local arrays, whose elements need no alignment: the compiler only renames registers.
READ_WORDS = _define(
    "template <int Bytes> void read_words(unsigned* words, Address from, int offset = 0)",
    "memcpy(words, (const char*)from + offset, Bytes);",
    "emu::read(words, from + offset, Bytes);",
)
WRITE_WORDS = _define(
    "template <int Bytes> void write_words(Address to, int offset, const unsigned* words)",
    "memcpy((char*)to + offset, words, Bytes);",
    "emu::write(to + offset, words, Bytes);",
)
# Writes as floats, not words. An accumulator written as integers stays in integer registers across loop iterations. The
# moves back to floats then land between the asynchronous products, which makes the assembler serialise those.
WRITE_FLOATS = _define(
    "template <int Bytes> void write_floats(Address to, int offset, const unsigned* words)",
    """
    #pragma unroll
    for (int i = 0; i < Bytes / 4; ++i) ((float*)to)[offset / 4 + i] = __uint_as_float(words[i]);
    """,
    "emu::write(to + offset, words, Bytes);",
)


def global_array(library: Library) -> DeviceFunction:
    signature = "template <class T> T* global_array(long long address, long long count)"
    return _device_only(signature, library.dialect.instruction("global_array", 32) or "return (T*)address;")


def load_vector_once(library: Library) -> DeviceFunction:
    """A vector load with the evict-first cache hint, or a plain one if the dialect has none."""
    if (body := library.dialect.instruction("load_vector_once", 32)) is None:
        return LOAD_VECTOR
    signature = "template <int Bytes> void load_vector_once(unsigned* words, Address from, int offset)"
    return _define(signature, body, "emu::read(words, from + offset, Bytes, Bytes);", [_UNIT])


def keep_whole(library: Library) -> DeviceFunction:
    """An optimisation barrier on a word. Without it, a compiler may unpack the word before two branches merge."""
    return _define("void keep_whole(unsigned& word)", library.dialect.instruction("keep_whole", 32) or "", "")
