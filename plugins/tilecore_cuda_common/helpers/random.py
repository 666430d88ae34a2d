"""Philox 4x32-10 (Salmon et al., 2011), which draws the same numbers from the same seed as cuRAND's."""

from __future__ import annotations

from tilecore import ir

from ..device_function import DeviceFunction
from .casts import FLOAT, cast
from .library import Library
from .maths import operation

_define = DeviceFunction.define

GENERATOR = DeviceFunction(
    "Philox",
    """struct Philox {
  unsigned long long seed, sequence, position;
  unsigned drawn[4];
  bool has_drawn, has_float, has_double;  // normal numbers come in pairs, and the second is kept
  float spare_float;
  double spare_double;
};""",
)
RNG_INIT = _define(
    "void rng_init(Philox& rng, unsigned long long seed, unsigned long long sequence, unsigned long long offset)",
    "rng = {seed, sequence, offset};",
    needs=[GENERATOR],
)
_BITS = _define(
    "unsigned rng_bits(Philox& rng)",
    """
    const int word = rng.position & 3;
    if (word == 0 || !rng.has_drawn) {
      unsigned a = rng.position >> 2, b = rng.position >> 34, c = rng.sequence, d = rng.sequence >> 32;
      unsigned low = rng.seed, high = rng.seed >> 32;
      for (int round = 0; round < 10; ++round, low += 0x9e3779b9u, high += 0xbb67ae85u) {
        const unsigned long long p = 0xd2511f53ull * a, q = 0xcd9e8d57ull * c;
        a = (q >> 32) ^ b ^ low, b = q, c = (p >> 32) ^ d ^ high, d = p;
      }
      rng.drawn[0] = a, rng.drawn[1] = b, rng.drawn[2] = c, rng.drawn[3] = d, rng.has_drawn = true;
    }
    ++rng.position;
    return word == 0 ? rng.drawn[0] : word == 1 ? rng.drawn[1] : word == 2 ? rng.drawn[2] : rng.drawn[3];
    """,
    needs=[GENERATOR],
)
_UNIFORM = {
    "float": _define(
        "float rng_uniform_float(Philox& rng)", "return rng_bits(rng) * 0x1p-32f + 0x1p-33f;", needs=[_BITS]
    ),
    "double": _define(
        "double rng_uniform_double(Philox& rng)", "return rng_bits(rng) * 0x1p-32 + 0x1p-32;", needs=[_BITS]
    ),
}
_UNIFORM_53 = _define(
    "double rng_uniform_53(Philox& rng)",
    """
    const unsigned long long low = rng_bits(rng), high = rng_bits(rng);
    return (low ^ high << 21) * 0x1p-53 + 0x1p-54;
    """,
    needs=[_BITS],
)


def draw(library: Library, generator: str, distribution: str, dtype: ir.DType) -> str:
    if distribution == "bits":
        return library.call(_BITS, generator)
    kind, drawn = ("double", dtype) if dtype == "float64" else ("float", FLOAT)
    if distribution == "uniform":
        return cast(library, library.call(_UNIFORM[kind], generator), drawn, dtype)
    uniform = library.call(_UNIFORM_53 if kind == "double" else _UNIFORM[kind], "rng")
    radius = operation(library, "sqrt", drawn, f"-2 * ({operation(library, 'log', drawn, uniform)})")
    box_muller = f"""
        rng.has_{kind} = !rng.has_{kind};
        if (!rng.has_{kind}) return rng.spare_{kind};
        const {kind} radius = {radius};
        const {kind} angle = {uniform} * ({kind})6.283185307179586;
        rng.spare_{kind} = radius * {operation(library, "cos", drawn, "angle")};
        return radius * {operation(library, "sin", drawn, "angle")};
        """
    return cast(
        library, library.call(_define(f"{kind} rng_normal_{kind}(Philox& rng)", box_muller), generator), drawn, dtype
    )
