"""From TileLang's `pass_configs` and `compile_flags` to `Options`."""

from __future__ import annotations

import difflib
import operator
import shlex
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

from ..errors import ArgumentError
from ..ir import Program
from ..target import Options


class PassConfigKey(StrEnum):
    """The keys of `pass_configs`. Their strings work as well."""

    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"
    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_THREAD_STORAGE_SYNC = "tl.disable_thread_storage_sync"
    TL_PTXAS_REGISTER_USAGE_LEVEL = "tl.ptxas_register_usage_level"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    TL_ENABLE_ASYNC_COPY = "tl.enable_async_copy"  # False keeps automatic copies off cp.async
    TL_DEVICE_COMPILE_FLAGS = "tl.device_compile_flags"  # added to `compile_flags`
    TILECORE_DISABLE = "tilecore.disable"  # a list of the techniques to turn off
    TILECORE_TF32 = "tilecore.tf32"  # False keeps float32 products in full float32
    TILECORE_PERSISTENT_BLOCKS = "tilecore.persistent_blocks"  # the most blocks in a persistent grid
    TILECORE_TILING = "tilecore.tiling"  # a plain product takes the cost model's tiling of this rank, from 0

    # These are accepted, and `explain()` says that they have no effect.
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = "tl.enable_aggressive_shared_memory_merge"
    TL_DISABLE_SHARED_MEMORY_REUSE = "tl.disable_shared_memory_reuse"
    TL_DISABLE_DATA_RACE_CHECK = "tl.disable_data_race_check"
    TL_DISABLE_BUFFER_INIT_CHECK = "tl.disable_buffer_init_check"
    TL_DISABLE_PRELOWER_SEMANTIC_CHECK = "tl.disable_prelower_semantic_check"
    TL_DISABLE_OUT_OF_BOUND_WARNING = "tl.disable_out_of_bound_warning"
    TL_DISABLE_VECTORIZE_256 = "tl.disable_vectorize_256"
    TL_ENABLE_LOWER_LDGSTG = "tl.enable_lower_ldgstg"
    TL_ENABLE_LOWER_LDGSTG_PREDICATED = "tl.enable_lower_ldgstg_predicated"
    TL_ENABLE_FP32X2_REDUCTION = "tl.enable_fp32x2_reduction"
    TL_DISABLE_SHUFFLE_ELECT = "tl.disable_shuffle_elect"
    TL_DISABLE_LOOP_UNSWITCHING = "tl.disable_loop_unswitching"
    TL_FORCE_LET_INLINE = "tl.force_let_inline"
    TL_CONFIG_INDEX_BITWIDTH = "tl.config_index_bitwidth"
    TL_STORAGE_REWRITE_DETECT_INPLACE = "tl.storage_rewrite_detect_inplace"
    TL_ENABLE_AUTO_SCHEDULE = "tl.enable_auto_schedule"
    TL_ENABLE_AUTO_WARP_SPECIALIZATION = "tl.enable_auto_warp_specialization"
    TL_EMIT_LINE_DIRECTIVES = "tl.emit_line_directives"
    TL_DEBUG_MERGE_SHARED_MEMORY_ALLOCATIONS = "tl.debug_merge_shared_memory_allocations"
    TL_LAYOUT_VISUALIZATION_ENABLE = "tl.layout_visualization_enable"
    TL_LAYOUT_VISUALIZATION_FORMATS = "tl.layout_visualization_formats"
    TL_ENABLE_PTXAS_VERBOSE_OUTPUT = "tl.enable_ptxas_verbose_output"
    TL_DISABLE_FAST_MATH = "tl.disable_fast_math"
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"
    TIR_DISABLE_VECTORIZE = "tirx.disable_vectorize"
    TIR_DISABLE_CSE = "tirx.disable_cse_tir"
    TIR_DISABLE_STORAGE_REWRITE = "tirx.disable_storage_rewrite"
    TIR_MERGE_STATIC_SMEM = "tirx.merge_static_smem"
    TIR_USE_ASYNC_COPY = "tirx.use_async_copy"
    ARITH_Z3_RLIMIT = "arith.z3_rlimit"
    CUDA_KERNELS_OUTPUT_DIR = "cuda.kernels_output_dir"
    TIR_ADD_LOWER_PASS = "tirx.add_lower_pass"
    TIR_ENABLE_DEBUG = "tirx.enable_debug"
    TIR_ENABLE_EQUIV_TERMS_IN_CSE = "tir.enable_equiv_terms_in_cse_tir"
    TIR_NOALIAS = "tirx.noalias"
    TIR_SIMPLIFY = "tirx.Simplify"
    TL_AST_PRINT_ENABLE = "tl.ast_print_enable"
    TL_CPU_PARALLEL = "tl.cpu_parallel"
    TL_CPU_PARALLEL_MIN_TRIP = "tl.cpu_parallel_min_trip"
    TL_CUDA_COMPILER = "tl.cuda_compiler"
    TL_DUMP_IR_DIR = "tl.dump_ir_path"
    TL_ENABLE_DUMP_IR = "tl.enable_dump_ir"
    TL_ENABLE_REDUCER_PLAN_VERBOSE = "tl.enable_reducer_plan_verbose"
    TL_ENABLE_VECTORIZE_PLANNER_VERBOSE = "tl.enable_vectorize_planner_verbose"
    TL_IF_STMT_BINDING_INLINE_REPLAYABLE_BINDS = "tl.if_stmt_binding_inline_replayable_binds"
    TL_LAYOUT_COST_MODEL = "tl.layout_cost_model"
    TL_LOOP_UNSWITCHING_ALLOW_NON_TRIVIAL_ELSE = "tl.loop_unswitching_allow_non_trivial_else"
    TL_PASS_PROFILE = "tl.pass_profile"
    TL_PASS_PROFILE_THRESHOLD_MS = "tl.pass_profile_threshold_ms"
    TL_REDUCER_FORCE_BASELINE = "tl.reducer_force_baseline"
    TL_SIMPLIFY = "tl.Simplify"
    TL_SIMPLIFY_APPLY_CONSTRAINTS_TO_BOOLEAN_BRANCHES = "apply_constraints_to_boolean_branches"
    TL_SIMPLIFY_CONVERT_BOOLEAN_TO_AND_OF_ORS = "convert_boolean_to_and_of_ors"
    TL_SIMPLIFY_ENABLE_LET_INLINE = "enable_simplify_let_inline"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_PROVE_CONDITIONAL = "propagate_knowns_to_prove_conditional"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_SIMPLIFY_EXPRESSIONS = "propagate_knowns_to_simplify_expressions"
    TL_SIMPLIFY_TRANSITIVELY_PROVE_INEQUALITIES = "transitively_prove_inequalities"
    # Keys of TileLang releases before 0.1.8, which libraries still use.
    TL_DISABLE_DYNAMIC_TAIL_SPLIT = "tl.disable_dynamic_tail_split"
    TL_DYNAMIC_ALIGNMENT = "tl.dynamic_alignment"

    @classmethod
    def _missing_(cls, value: object) -> PassConfigKey | None:
        """Older releases say "tir." for "tirx."."""
        return next((key for key in cls if key.replace("tirx.", "tir.") == value), None)


# The keys that turn a technique off: its name, and the value that does so.
_TURNS_OFF = {
    PassConfigKey.TL_DISABLE_TMA_LOWER: ("tma", True),
    PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: ("warp_specialization", True),
    PassConfigKey.TL_DISABLE_WGMMA: ("wgmma", True),
    PassConfigKey.TL_ENABLE_ASYNC_COPY: ("cp_async", False),
}


def parse_options(
    pass_configs: Mapping[str, Any] | None, compile_flags: str | Sequence[str] | None, program: Program | None = None
) -> tuple[Options, list[str]]:
    """Return the options, and the keys that have no effect. The caller's keys override the program's own."""
    if not isinstance(pass_configs, Mapping | None):
        raise ArgumentError(f"pass_configs must be a dict, not {pass_configs!r}")
    own_configs, own_flags = (program.pass_configs, program.compile_flags) if program else ((), ())
    left = {_key(key): value for key, value in (*own_configs, *(pass_configs or {}).items())}

    def switch(key: PassConfigKey, default: bool = False) -> bool:
        if (value := left.pop(key, default)) not in (True, False):
            raise ArgumentError(f"pass_configs[{key.value!r}] must be True or False, not {value!r}")
        return bool(value)

    disabled = set(_strings(left.pop(PassConfigKey.TILECORE_DISABLE, None), "pass_configs['tilecore.disable']"))
    disabled |= {technique for key, (technique, off) in _TURNS_OFF.items() if switch(key, not off) == off}
    level = left.pop(PassConfigKey.TL_PTXAS_REGISTER_USAGE_LEVEL, None)
    if level is not None and level not in range(11):
        raise ArgumentError(f"pass_configs['tl.ptxas_register_usage_level'] must be 0 to 10, not {level!r}")
    blocks = left.pop(PassConfigKey.TILECORE_PERSISTENT_BLOCKS, None)
    if blocks is not None and (type(blocks) is not int or not 0 < blocks < 1 << 16):
        raise ArgumentError(f"pass_configs['tilecore.persistent_blocks'] must be 1 to 65535, not {blocks!r}")
    tiling = left.pop(PassConfigKey.TILECORE_TILING, None)
    if tiling is not None and (type(tiling) is not int or tiling < 0):
        raise ArgumentError(f"pass_configs['tilecore.tiling'] must be a whole number from 0, not {tiling!r}")
    more_flags = _strings(
        left.pop(PassConfigKey.TL_DEVICE_COMPILE_FLAGS, None), "pass_configs['tl.device_compile_flags']"
    )
    flags = tuple(
        word
        for flag in (*own_flags, *_strings(compile_flags, "compile_flags"), *more_flags)
        for word in shlex.split(flag)
    )
    options = Options(
        fast_math=switch(PassConfigKey.TL_ENABLE_FAST_MATH)
        or not {"--use_fast_math", "-use_fast_math"}.isdisjoint(flags),
        tf32=switch(PassConfigKey.TILECORE_TF32, True),
        automatic_barriers=not switch(PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC),
        disabled=frozenset(disabled),
        register_usage_level=None if level is None else operator.index(level),
        compile_flags=flags,
        persistent_blocks=blocks,
        tiling=tiling,
    )
    return options, [key.value for key in left]


def _key(key: str) -> PassConfigKey:
    try:
        return PassConfigKey(key)
    except ValueError:
        known = [member.value for member in PassConfigKey]
        close = difflib.get_close_matches(str(key), known, 1, 0.8)
        hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(known)}"
        raise ArgumentError(f"unknown pass_configs key {key!r}; {hint}") from None


def _strings(value: object, what: str) -> list[str]:
    items = [] if value is None else [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple | set | frozenset) or not all(isinstance(item, str) for item in items):
        raise ArgumentError(f"{what} must be a string or a list of strings, not {value!r}")
    return list(items)
