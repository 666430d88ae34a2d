"""The functions and instructions that the core emits. A back end supplies each one, or names it in an error."""

# Families of functions. Each table maps a function's name to its base operation, with the rounding mode or dtype.
# "add_rz" and the like are one operation, never fused, rounded to nearest even, toward zero, up or down.
ROUNDED = {f"{op}_{mode}": (op, mode) for op in "add sub mul div sqrt fma".split() for mode in ("rn", "rz", "ru", "rd")}
# These may be less accurate than the plain function, so that they can use the GPU's special function unit.
APPROXIMATE = {f"approximate_{op}": op for op in "exp exp10 log log2 log10 sin cos tan div".split()}
# "max_float16x2" and the like take and return a uint32 that packs two 16-bit floats.
PAIRED = {
    f"{op}_{dtype}x2": (op, dtype) for op in "add sub mul fma max min abs".split() for dtype in ("float16", "bfloat16")
}

# For `expr.call`. Unless the text says otherwise, operands and result have one floating-point dtype.
FUNCTIONS = {
    **dict.fromkeys(
        "exp exp2 exp10 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh erf".split(),
        "as in C",
    ),
    **dict.fromkeys("floor ceil trunc pow atan2 fmod copysign fma asinh acosh atanh hypot".split(), "as in C"),
    **dict.fromkeys((*ROUNDED, *APPROXIMATE, *PAIRED), "see above"),
    "rsqrt_rn": "of a float32, correctly rounded",
    "ldexp": "a float32 or float64 times 2 to the power of an int32",
    "round_away": "to the nearest whole number, ties away from zero",
    "round": "to the nearest whole number, ties to even",
    "neg": "of any signed type",
    "abs": "of any signed type",
    "max_nan": "the greater of two; NaN if either is",
    "min_nan": "the lesser of two; NaN if either is",
    "isnan": "a bool",
    "isinf": "a bool",
    "isfinite": "a bool",
    "popcount": "the number of set bits in a 32- or 64-bit integer, as int32",
    "clz": "the number of leading zero bits in a 32- or 64-bit integer, as int32",
    "reinterpret": "the same bits as another dtype of the same width",
}

# For `Call`: (arguments) [constants] -> result. A uint32 mask applies to each aligned group of 32 threads. With warps
# of 8, 16 or 64 lanes, the shuffles and `sync_warp` also accept a mask of that many bits, which covers the whole warp.
INSTRUCTIONS = {
    "shuffle": "(members: uint32, value, lane, width) -> the value in that lane of each group of `width` lanes",
    "shuffle_xor": "(members: uint32, value, distance) -> the value in the lane whose number is ours ^ distance",
    "shuffle_reduce": "(value: int32) [add, min, max, and, or or xor] -> that of a whole warp's values. It is only "
    "for a target with the feature 'redux'",
    "ballot": "(members: uint32, condition) -> the mask of the members for which it holds",
    "match_any": "(members: uint32, value: uint32 or uint64) -> the mask of the members whose value equals ours",
    "active_lanes": "() -> the mask of the lanes that run this together",
    "sync_warp": "(members: uint32) a barrier for those lanes of the warp",
    "barrier_arrive": "(barrier: Ref) this thread arrives at an mbarrier",
    "barrier_arrive_expect": "(barrier: Ref, bytes) arrives, and adds to the bytes that the phase waits for",
    "barrier_arrive_remote": "(barrier: Ref, rank) arrives at that mbarrier in another block of the cluster",
    "barrier_wait": "(barrier: Ref, parity) waits until the mbarrier's phase of that parity is complete",
    "set_max_registers": "() [registers, whether that is more than at launch] sets each thread's register limit",
    "sync_grid": "() a barrier for every thread of a cooperative kernel",
    "cluster_arrive": "() [relaxed] the first half of a barrier for every thread of the cluster",
    "dp4a": "(a: Ref to 4 int8, b: Ref to 4 int8, c: Ref to an int32) adds the dot product to c",
    "assert": "(condition) [message] stops the kernel unless the condition holds",
    "print": "(values...) [texts...] prints one line: text 0, value 0, text 1, ..., and one more text than values",
    "extern": "(values or Refs...) [function] -> what that function of `Program.sources` returns, if anything",
    "rng_init": "(seed: uint64, sequence: uint64, offset: uint64) [generator] seeds this thread's, as cuRAND does",
    "rng_next": "() [distribution, generator] -> uint32 for 'bits', or a float for 'uniform' and 'normal'. "
    "The generator is 'xorwow' or 'mrg32k3a', or is left out for Philox 4x32-10",
}

# The emulator's checks, for `expr.call`. They appear only in the program that `Lowered.checked` returns. Each returns
# its first operand, and the other operands are int64. A `run` of elements is (tile's number, tile's size, owners,
# owner, element's size, first, count), with sizes in half bytes. A local array has one owner per thread, and any other
# tile has a single owner.
CHECKS = {
    "in_range": "(value, subject, first, count, extent) stops unless those indices lie within the extent",
    "was_written": "(value, subject, run...) stops unless the block has written those elements",
    "now_written": "(value, subject, run...) marks those elements as written, once the value is computed",
}
