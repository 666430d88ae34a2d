"""The functions and instructions that the core emits. Every back end supplies them, or refuses by name."""

# For `expr.call`. Unless the text says otherwise, operands and result have one floating-point dtype.
FUNCTIONS = {
    **dict.fromkeys(
        "exp exp2 exp10 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh erf".split(),
        "as in C",
    ),
    **dict.fromkeys("floor ceil trunc pow atan2 fmod copysign fma".split(), "as in C"),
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

# For `Call`: (arguments) [constants] -> result.
INSTRUCTIONS = {
    "shuffle": "(members: uint32, value, lane, width) -> the value in that lane of each group of `width` lanes",
    "shuffle_xor": "(members: uint32, value, distance) -> the value in the lane whose number is ours ^ distance",
    "sync_warp": "(members: uint32) a barrier for those lanes of the warp",
    "barrier_arrive": "(barrier: Ref) an Arrive",
    "barrier_arrive_expect": "(barrier: Ref, bytes) one with bytes",
    "barrier_arrive_remote": "(barrier: Ref, rank) one at a block of the cluster",
    "barrier_wait": "(barrier: Ref, parity) an Await",
    "set_max_registers": "() [registers, whether that is more than at launch] a Budget",
    "sync_grid": "() a barrier for every thread of a cooperative kernel",
    "cluster_arrive": "() [relaxed] the first half of a barrier for every thread of the cluster",
    "dp4a": "(a: Ref to 4 int8, b: Ref to 4 int8, c: Ref to an int32) adds the dot product to c",
    "assert": "(condition) [message] stops the kernel unless the condition holds",
    "print": "(values...) [texts...] prints one line: text 0, value 0, text 1, ..., and one more text than values",
    "extern": "(values or Refs...) [function] -> what that function of `Program.sources` returns, if anything",
    "rng_init": "(seed: uint64, sequence: uint64, offset: uint64) seeds this thread's Philox 4x32-10, as cuRAND does",
    "rng_next": "() [distribution] -> uint32 for 'bits'; the result's float type for 'uniform' and 'normal'",
}

# For `expr.call`, only in what `Lowered.checked` gives. Each gives its first operand, and the others are int64.
# A run is (tile's number, tile's size, owners, owner, element's size, first, count), with sizes in half bytes.
# A local array has each thread for an owner, and any other tile has one.
CHECKS = {
    "in_range": "(value, subject, first, count, extent) stops unless those indices lie within the extent",
    "was_written": "(value, subject, run...) stops unless the block has written those elements",
    "now_written": "(value, subject, run...) notes, once the value is known, that it has",
}
