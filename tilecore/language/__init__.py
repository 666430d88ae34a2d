"""The tile language, imported as `T`. docs/language.md describes it.

Each public name here is part of the language. `import x as x` tells type checkers that x is exported.
"""

import re as _re
from typing import TYPE_CHECKING
from typing import Any as _Any

from ..ir import Program as _Program
from . import _supplied
from . import dtypes as dtypes
from . import fp8 as fp8
from ._operations.atomics import atomic_add as atomic_add
from ._operations.atomics import atomic_addx2 as atomic_addx2
from ._operations.atomics import atomic_addx4 as atomic_addx4
from ._operations.atomics import atomic_and as atomic_and
from ._operations.atomics import atomic_load as atomic_load
from ._operations.atomics import atomic_max as atomic_max
from ._operations.atomics import atomic_min as atomic_min
from ._operations.atomics import atomic_or as atomic_or
from ._operations.atomics import atomic_store as atomic_store
from ._operations.atomics import atomic_xor as atomic_xor
from ._operations.control import Else as Else
from ._operations.control import If as If
from ._operations.control import Select as Select
from ._operations.control import Then as Then
from ._operations.control import continue_loop as continue_loop
from ._operations.control import loop_break as loop_break
from ._operations.control import thread_return as thread_return
from ._operations.copies import clear as clear
from ._operations.copies import copy as copy
from ._operations.copies import fill as fill
from ._operations.copies import im2col as im2col
from ._operations.copies import transpose as transpose
from ._operations.hints import annotate_compile_flags as annotate_compile_flags
from ._operations.hints import annotate_l2_hit_ratio as annotate_l2_hit_ratio
from ._operations.hints import annotate_pass_configs as annotate_pass_configs
from ._operations.hints import annotate_restrict_buffers as annotate_restrict_buffers
from ._operations.hints import annotate_ws_pipeline_depth as annotate_ws_pipeline_depth
from ._operations.hints import func_attr as func_attr
from ._operations.hints import func_name as func_name
from ._operations.lanes import get_lane_idx as get_lane_idx
from ._operations.lanes import get_warp_group_idx as get_warp_group_idx
from ._operations.lanes import get_warp_idx as get_warp_idx
from ._operations.lanes import get_warp_idx_sync as get_warp_idx_sync
from ._operations.lanes import shfl_down as shfl_down
from ._operations.lanes import shfl_sync as shfl_sync
from ._operations.lanes import shfl_up as shfl_up
from ._operations.lanes import shfl_xor as shfl_xor
from ._operations.lanes import shuffle_elect as shuffle_elect
from ._operations.lanes import sync_warp as sync_warp
from ._operations.lanes import tvm_warp_shuffle as tvm_warp_shuffle
from ._operations.lanes import tvm_warp_shuffle_down as tvm_warp_shuffle_down
from ._operations.lanes import tvm_warp_shuffle_up as tvm_warp_shuffle_up
from ._operations.launch import Kernel as Kernel
from ._operations.launch import annotate_min_blocks_per_sm as annotate_min_blocks_per_sm
from ._operations.launch import disable_warp_group_reg_alloc as disable_warp_group_reg_alloc
from ._operations.launch import get_block_binding as get_block_binding
from ._operations.launch import get_block_bindings as get_block_bindings
from ._operations.launch import get_block_extent as get_block_extent
from ._operations.launch import get_block_extents as get_block_extents
from ._operations.launch import get_cluster_dims as get_cluster_dims
from ._operations.launch import get_cluster_extent as get_cluster_extent
from ._operations.launch import get_cluster_extents as get_cluster_extents
from ._operations.launch import get_cluster_id as get_cluster_id
from ._operations.launch import get_cluster_ids as get_cluster_ids
from ._operations.launch import get_cluster_size as get_cluster_size
from ._operations.launch import get_thread_binding as get_thread_binding
from ._operations.launch import get_thread_bindings as get_thread_bindings
from ._operations.launch import get_thread_extent as get_thread_extent
from ._operations.launch import get_thread_extents as get_thread_extents
from ._operations.launch import import_source as import_source
from ._operations.launch import no_set_max_nreg as no_set_max_nreg
from ._operations.launch import use_swizzle as use_swizzle
from ._operations.loops import Parallel as Parallel
from ._operations.loops import Persistent as Persistent
from ._operations.loops import Pipelined as Pipelined
from ._operations.loops import grid as grid
from ._operations.loops import parallel as parallel
from ._operations.loops import serial as serial
from ._operations.loops import thread_binding as thread_binding
from ._operations.loops import unroll as unroll
from ._operations.loops import vectorized as vectorized
from ._operations.memory import alloc_buffer as alloc_buffer
from ._operations.memory import alloc_fragment as alloc_fragment
from ._operations.memory import alloc_global as alloc_global
from ._operations.memory import alloc_local as alloc_local
from ._operations.memory import alloc_shared as alloc_shared
from ._operations.memory import alloc_var as alloc_var
from ._operations.memory import reshape as reshape
from ._operations.memory import view as view
from ._operations.nodes import EQ as EQ
from ._operations.nodes import GE as GE
from ._operations.nodes import GT as GT
from ._operations.nodes import LE as LE
from ._operations.nodes import LT as LT
from ._operations.nodes import NE as NE
from ._operations.nodes import Add as Add
from ._operations.nodes import BufferLoad as BufferLoad
from ._operations.nodes import Div as Div
from ._operations.nodes import FloorDiv as FloorDiv
from ._operations.nodes import FloorMod as FloorMod
from ._operations.nodes import IntImm as IntImm
from ._operations.nodes import Max as Max
from ._operations.nodes import Min as Min
from ._operations.nodes import Mod as Mod
from ._operations.nodes import Mul as Mul
from ._operations.nodes import Sub as Sub
from ._operations.nodes import Var as Var
from ._operations.nodes import While as While
from ._operations.nodes import bind as bind
from ._operations.nodes import buffer_store as buffer_store
from ._operations.nodes import call_intrin as call_intrin
from ._operations.nodes import likely as likely
from ._operations.nodes import meta_class as meta_class
from ._operations.nodes import meta_var as meta_var
from ._operations.nodes import var as var
from ._operations.products import GemmWarpPolicy as GemmWarpPolicy
from ._operations.products import gemm as gemm
from ._operations.products import gemm_scaled as gemm_scaled
from ._operations.products import gemm_sp as gemm_sp
from ._operations.products import mma_gemm_blockscaled as mma_gemm_blockscaled
from ._operations.raw import __ldg as __ldg
from ._operations.raw import ldg32 as ldg32
from ._operations.raw import ldg64 as ldg64
from ._operations.raw import ldg128 as ldg128
from ._operations.raw import ldg256 as ldg256
from ._operations.raw import lds32 as lds32
from ._operations.raw import lds64 as lds64
from ._operations.raw import lds128 as lds128
from ._operations.raw import prefetch_l1 as prefetch_l1
from ._operations.raw import prefetch_l2 as prefetch_l2
from ._operations.raw import stg32 as stg32
from ._operations.raw import stg64 as stg64
from ._operations.raw import stg128 as stg128
from ._operations.raw import stg256 as stg256
from ._operations.raw import sts32 as sts32
from ._operations.raw import sts64 as sts64
from ._operations.raw import sts128 as sts128
from ._operations.reducers import alloc_reducer as alloc_reducer
from ._operations.reducers import finalize_reducer as finalize_reducer
from ._operations.reducers import reducer_init as reducer_init
from ._operations.reducers import reducer_update as reducer_update
from ._operations.reductions import all_of as all_of
from ._operations.reductions import any_of as any_of
from ._operations.reductions import reduce as reduce
from ._operations.reductions import reduce_absmax as reduce_absmax
from ._operations.reductions import reduce_abssum as reduce_abssum
from ._operations.reductions import reduce_bitand as reduce_bitand
from ._operations.reductions import reduce_bitor as reduce_bitor
from ._operations.reductions import reduce_bitxor as reduce_bitxor
from ._operations.reductions import reduce_max as reduce_max
from ._operations.reductions import reduce_min as reduce_min
from ._operations.reductions import reduce_sum as reduce_sum
from ._operations.roles import ClusterKernel as ClusterKernel
from ._operations.roles import named_barrier_arrive as named_barrier_arrive
from ._operations.roles import sync_threads as sync_threads
from ._operations.roles import tvm_storage_sync as tvm_storage_sync
from ._operations.roles import ws as ws
from ._operations.rounding import __cos as __cos
from ._operations.rounding import __exp as __exp
from ._operations.rounding import __exp10 as __exp10
from ._operations.rounding import __log as __log
from ._operations.rounding import __log2 as __log2
from ._operations.rounding import __log10 as __log10
from ._operations.rounding import __sin as __sin
from ._operations.rounding import __tan as __tan
from ._operations.rounding import fast_rcp as fast_rcp
from ._operations.rounding import fmul as fmul
from ._operations.rounding import ieee_add as ieee_add
from ._operations.rounding import ieee_fdiv as ieee_fdiv
from ._operations.rounding import ieee_fmaf as ieee_fmaf
from ._operations.rounding import ieee_frcp as ieee_frcp
from ._operations.rounding import ieee_frsqrt as ieee_frsqrt
from ._operations.rounding import ieee_fsqrt as ieee_fsqrt
from ._operations.rounding import ieee_mul as ieee_mul
from ._operations.rounding import ieee_sub as ieee_sub
from ._operations.scalar import And as And
from ._operations.scalar import Cast as Cast
from ._operations.scalar import Not as Not
from ._operations.scalar import Or as Or
from ._operations.scalar import __ffs as __ffs
from ._operations.scalar import __fns as __fns
from ._operations.scalar import abs as abs
from ._operations.scalar import acos as acos
from ._operations.scalar import acosh as acosh
from ._operations.scalar import align_up as align_up
from ._operations.scalar import asin as asin
from ._operations.scalar import asinh as asinh
from ._operations.scalar import atan as atan
from ._operations.scalar import atan2 as atan2
from ._operations.scalar import atanh as atanh
from ._operations.scalar import bitwise_and as bitwise_and
from ._operations.scalar import bitwise_not as bitwise_not
from ._operations.scalar import bitwise_or as bitwise_or
from ._operations.scalar import bitwise_xor as bitwise_xor
from ._operations.scalar import cast as cast
from ._operations.scalar import ceil as ceil
from ._operations.scalar import ceildiv as ceildiv
from ._operations.scalar import clamp as clamp
from ._operations.scalar import clamp_symmetric as clamp_symmetric
from ._operations.scalar import clz as clz
from ._operations.scalar import copysign as copysign
from ._operations.scalar import cos as cos
from ._operations.scalar import cosh as cosh
from ._operations.scalar import erf as erf
from ._operations.scalar import exp as exp
from ._operations.scalar import exp2 as exp2
from ._operations.scalar import exp10 as exp10
from ._operations.scalar import expm1 as expm1
from ._operations.scalar import floor as floor
from ._operations.scalar import floordiv as floordiv
from ._operations.scalar import floormod as floormod
from ._operations.scalar import fma as fma
from ._operations.scalar import fmod as fmod
from ._operations.scalar import hypot as hypot
from ._operations.scalar import if_then_else as if_then_else
from ._operations.scalar import index_to_coordinates as index_to_coordinates
from ._operations.scalar import infinity as infinity
from ._operations.scalar import isfinite as isfinite
from ._operations.scalar import isinf as isinf
from ._operations.scalar import isnan as isnan
from ._operations.scalar import ldexp as ldexp
from ._operations.scalar import log as log
from ._operations.scalar import log1p as log1p
from ._operations.scalar import log2 as log2
from ._operations.scalar import log10 as log10
from ._operations.scalar import max as max
from ._operations.scalar import max_value as max_value
from ._operations.scalar import min as min
from ._operations.scalar import min_value as min_value
from ._operations.scalar import nearbyint as nearbyint
from ._operations.scalar import nextafter as nextafter
from ._operations.scalar import popcount as popcount
from ._operations.scalar import pow as pow
from ._operations.scalar import reinterpret as reinterpret
from ._operations.scalar import round as round
from ._operations.scalar import rsqrt as rsqrt
from ._operations.scalar import shift_left as shift_left
from ._operations.scalar import shift_right as shift_right
from ._operations.scalar import sigmoid as sigmoid
from ._operations.scalar import sin as sin
from ._operations.scalar import sinh as sinh
from ._operations.scalar import sqrt as sqrt
from ._operations.scalar import tan as tan
from ._operations.scalar import tanh as tanh
from ._operations.scalar import trunc as trunc
from ._operations.scalar import truncdiv as truncdiv
from ._operations.scalar import truncmod as truncmod
from ._operations.scans import cummax as cummax
from ._operations.scans import cumsum as cumsum
from ._operations.threads import Assert as Assert
from ._operations.threads import access_ptr as access_ptr
from ._operations.threads import address_of as address_of
from ._operations.threads import assume as assume
from ._operations.threads import call_extern as call_extern
from ._operations.threads import device_assert as device_assert
from ._operations.threads import dp4a as dp4a
from ._operations.threads import evaluate as evaluate
from ._operations.threads import print as print
from ._operations.threads import rng_init as rng_init
from ._operations.threads import rng_rand as rng_rand
from ._operations.threads import rng_rand_float as rng_rand_float
from ._operations.threads import sync_grid as sync_grid
from ._operations.threads import tvm_access_ptr as tvm_access_ptr
from ._operations.threads import type_annotation as type_annotation
from ._operations.tile_scheduler import PersistentTileScheduler as PersistentTileScheduler
from ._operations.votes import activemask as activemask
from ._operations.votes import all_sync as all_sync
from ._operations.votes import any_sync as any_sync
from ._operations.votes import ballot as ballot
from ._operations.votes import ballot_sync as ballot_sync
from ._operations.votes import match_all_sync as match_all_sync
from ._operations.votes import match_any_sync as match_any_sync
from ._operations.votes import syncthreads_and as syncthreads_and
from ._operations.votes import syncthreads_count as syncthreads_count
from ._operations.votes import syncthreads_or as syncthreads_or
from ._operations.votes import tvm_warp_activemask as tvm_warp_activemask
from ._operations.warps import attr as attr
from ._operations.warps import comm_reducer as comm_reducer
from ._operations.warps import tvm_thread_allreduce as tvm_thread_allreduce
from ._operations.warps import warp_reduce_bitand as warp_reduce_bitand
from ._operations.warps import warp_reduce_bitor as warp_reduce_bitor
from ._operations.warps import warp_reduce_max as warp_reduce_max
from ._operations.warps import warp_reduce_min as warp_reduce_min
from ._operations.warps import warp_reduce_sum as warp_reduce_sum
from ._operations.ws_schedule import WSID as WSID
from ._operations.ws_schedule import WSPipeline as WSPipeline
from ._operations.ws_schedule import WSRole as WSRole
from ._operations.ws_schedule import WSSchedule as WSSchedule
from ._operations.ws_schedule import WSScope as WSScope
from ._operations.ws_schedule import WSSync as WSSync
from ._operations.ws_schedule import annotate_ws_schedule as annotate_ws_schedule
from ._operations.ws_schedule import ws_op as ws_op
from ._tracer.functions import macro as macro
from ._tracer.functions import prim_func as prim_func
from ._tracer.parameters import const as const
from ._tracer.parameters import decl_buffer as decl_buffer
from ._tracer.parameters import dynamic as dynamic
from ._tracer.parameters import empty as empty
from ._tracer.parameters import make_tensor as make_tensor
from ._tracer.parameters import make_tensor_from_addr as make_tensor_from_addr
from ._tracer.parameters import match_buffer as match_buffer
from ._values.scalars import Value as _Value
from ._values.vectors import Broadcast as Broadcast
from ._values.vectors import Ramp as Ramp
from ._values.vectors import Shuffle as Shuffle
from ._values.vectors import abs2 as abs2
from ._values.vectors import add2 as add2
from ._values.vectors import extract_lane as extract_lane
from ._values.vectors import fma2 as fma2
from ._values.vectors import max2 as max2
from ._values.vectors import min2 as min2
from ._values.vectors import mul2 as mul2
from ._values.vectors import sub2 as sub2
from .dtypes import *  # noqa: F403
from .dtypes import get_tvm_dtype as get_tvm_dtype
from .dtypes import is_float4 as is_float4
from .dtypes import is_float4_e2m1fn as is_float4_e2m1fn
from .layouts import Fragment as Fragment
from .layouts import Layout as Layout
from .layouts import annotate_layout as annotate_layout
from .layouts import annotate_safe_value as annotate_safe_value

# A name annotated with one of these holds a buffer, which Python's types cannot express. Type checkers see Any.
if not TYPE_CHECKING:
    from ._tracer.parameters import Buffer as Buffer
    from ._tracer.parameters import FragmentBuffer as FragmentBuffer
    from ._tracer.parameters import LocalBuffer as LocalBuffer
    from ._tracer.parameters import Ref as Ref
    from ._tracer.parameters import SharedBuffer as SharedBuffer
    from ._tracer.parameters import StridedTensor as StridedTensor
    from ._tracer.parameters import Tensor as Tensor
else:
    Buffer: _Any
    FragmentBuffer: _Any
    LocalBuffer: _Any
    Ref: _Any
    SharedBuffer: _Any
    StridedTensor: _Any
    Tensor: _Any

# Other spellings.
PrimFunc = _Program
PrimExpr = _Value
Serial, Unroll, Vectorized, WarpSpecialize = serial, unroll, vectorized, ws
symbolic, SizeVar, FloatImm = dynamic, Var, IntImm
handle, Ptr, boolean = dtypes.ptr, dtypes.ptr, dtypes.bool
buffer, buffer_decl, broadcast, ramp = Buffer, Buffer, Broadcast, Ramp
cdiv, fabs, call_pure_extern = ceildiv, abs, call_extern
inline, break_loop = macro, loop_break
c2d_im2col, prefetchu_l1 = im2col, prefetch_l1
gemm_v1, gemm_v2, gemm_sp_v2, wgmma_gemm_sp = gemm, gemm, gemm_sp, gemm_sp

if not TYPE_CHECKING:  # `T.__exp` and its kin are public
    __all__ = sorted(name for name in dir() if not _re.fullmatch(r"_[^_].*|__.*__|TYPE_CHECKING|layouts", name))


def __getattr__(name: str) -> _Any:
    return _supplied.look_up(name, globals()["__all__"])
