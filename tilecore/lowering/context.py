"""What passes and strategies know about the kernel that is being lowered."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .. import ir
from ..engines import BulkEngine, QueueEngine
from ..errors import Location
from ..layout.fragment import Layout
from ..layout.shared import SharedLayout
from ..lowered import FALLBACKS, Note
from ..target import Options, Target

if TYPE_CHECKING:
    from .planner import Plan

# Below this many elements a tensor's offsets stay in 32 bits, even where a tile hangs over its end.
MOST_ELEMENTS_FOR_32_BITS = 1 << 30
_REGISTERS_FOR_ADDRESSES = 56  # registers per thread that are set aside for addresses and loop counters


class MemoryPressure(IntEnum):
    """How short shared memory is. A kernel that does not fit is lowered again at the next level."""

    NONE = 0
    NO_EXTRAS = 1  # no stages or staging tiles that the program did not ask for
    SHORT_LIVES = 2  # also no tiles that live longer than in the program, as they would under a persistent grid
    EVICT = 3  # the compiler's own tiles may go to global memory


@dataclass(frozen=True, eq=False)
class Variant:
    """Another lowering of a kernel, which is launched in its place for some calls."""

    name: str  # goes before the kernel's
    condition: ir.Expr  # on dynamic sizes and scalar parameters; no two variants' conditions may hold together
    choice: Any  # for the pass that asked for the variant


@dataclass(eq=False)
class Context:
    program: ir.Program
    source: ir.Kernel  # as it was traced, or as `adopt` was given it
    target: Target
    options: Options
    _hooks: Any
    ordinary: bool  # whether lowering may assume an ordinary call (aligned tensors, 32-bit offsets); see `Lowered`
    memory_pressure: MemoryPressure = MemoryPressure.NONE
    fallbacks: tuple[str, ...] = ()  # the names in `FALLBACKS` that this lowering takes; see `falls_back`
    variant: Variant | None = None  # the one that is being lowered

    variants: list[Variant] = field(default_factory=list)  # those that passes ask for; a variant has none of its own
    layouts: dict[ir.Buffer, Layout] = field(default_factory=dict)  # of fragments
    shared_layouts: dict[ir.Buffer, SharedLayout] = field(default_factory=dict)  # of roots
    # For each root buffer whose T.Layout is honoured: the view that the layout indexes, its map, and the stored shape.
    index_maps: dict[ir.Buffer, tuple[ir.Buffer, ir.IndexMap, tuple[Any, ...]]] = field(default_factory=dict)
    # Where each buffer of a plugin's storage space starts. A Ref to one becomes this number plus its offset.
    addresses: dict[ir.Buffer, ir.Expr] = field(default_factory=dict)
    movable: set[ir.Buffer] = field(default_factory=set)  # shared tiles that the user did not ask for
    scratch: set[ir.Buffer] = field(default_factory=set)  # the movable tiles that `new_scratch` made
    updated: set[ir.Buffer] = field(default_factory=set)  # the roots that some one operation both reads and writes
    plan: Plan | None = None
    workspaces: list[ir.Buffer] = field(default_factory=list)
    alignments: dict[ir.Buffer, int] = field(default_factory=dict)
    requires: list[ir.Expr] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    budgets: dict[ir.Team, int] = field(default_factory=dict)  # registers per thread that the program gives each role
    open_fallbacks: set[str] = field(default_factory=set)  # fallbacks not taken that would change this lowering
    raw_addresses: dict[ir.Buffer, ir.Expr] = field(default_factory=dict)  # see `alignment_test`
    narrow: dict[tuple[ir.Buffer, Location | None], str] = field(default_factory=dict)  # why a vector is not wider
    # For each function that `name_lookups` made: its parameters, its body, and the variable that holds its result.
    lookups: dict[str, tuple[tuple[ir.Var, ...], ir.Body, ir.Buffer]] = field(default_factory=dict)
    _registers: dict[ir.Buffer, ir.Buffer] = field(default_factory=dict)

    def __post_init__(self) -> None:
        tensors = [each for each in (*self.program.parameters, *self.program.workspaces) if isinstance(each, ir.Buffer)]
        self._tensors = set(tensors)
        self._sizes = {size for tensor in tensors for size in tensor.dynamic_sizes}
        used = {buffer.root for buffer in ir.buffers_in(self.source.body)}
        regular = [t for t in tensors if self.ordinary and t in used and t not in self.program.irregularity.ragged]
        self._premises = [each for tensor in regular for each in tensor.whole_rows(self.target.vector_bytes)]
        self.adopt(self.source)

    def adopt(self, kernel: ir.Kernel) -> None:
        """Make `kernel` the `source`: later passes treat it as the kernel that was traced."""
        self.source = kernel
        self.known = self.facts()  # the facts at the operation that a strategy is offering for or lowering
        # Registers per thread. A schedule that redistributes registers among roles updates this.
        self.thread_registers = min(self.target.thread_registers, self.target.block_registers // self.threads)

    @property
    def requirements(self) -> list[ir.Expr]:
        """The conditions on sizes and scalars that each call is checked for.

        A dynamic stride need not be a whole number of vectors if it only addresses single elements of its tensor.
        """
        kernel, tensors = self.source, self._tensors
        seen = ir.vars_used(kernel.body).union(*map(ir.free_vars, kernel.grid))
        for tensor in tensors.union(ir.buffers_in(kernel.body)):
            is_idle = tensor in tensors and tensor not in self.alignments
            seen.update(*map(ir.free_vars, tensor.shape if is_idle else tensor.declared_sizes))
        return [*(each for each in self._premises if not seen.isdisjoint(ir.free_vars(each))), *self.requires]

    @property
    def has_small_sizes(self) -> bool:
        """Whether lowering may require a call's sizes and scalars to be so small that their products fit 32 bits."""
        return self.ordinary and not self.program.irregularity.is_large

    @property
    def thrift(self) -> MemoryPressure:
        """An alias of `memory_pressure`, kept because it is part of the released interface."""
        return self.memory_pressure

    @property
    def team(self) -> ir.Team:
        """The team that runs the current operation. Outside roles: the user's threads, without any added ones."""
        return self.known.team or ir.Team.span(0, self.source.threads)

    @property
    def threads(self) -> int:
        """The number of threads in the current team."""
        return self.team.size

    @property
    def thread(self) -> ir.Expr:
        """A thread's rank in the current team. For a contiguous team that starts at thread 0, the thread index."""
        return self.team.rank(self.source.thread_var)

    @property
    def lanes(self) -> int:
        """How many threads of consecutive ranks can shuffle among themselves."""
        return self.target.warp_size if self.team.is_aligned(self.target.warp_size) else 1

    @property
    def team_registers(self) -> int:
        """How many registers each thread of the current team may use."""
        return next((count for team, count in self.budgets.items() if self.team <= team), self.thread_registers)

    @property
    def spare_registers(self) -> int:
        """The registers per thread that are left for tiles, after those for addresses and counters."""
        return self.team_registers - _REGISTERS_FOR_ADDRESSES

    @cached_property
    def queues_by_hand(self) -> frozenset[str]:
        """The async queues whose waits the program writes. An added operation in flight would upset their counts."""
        return frozenset(token.queue for token in ir.find_operands(self.source.body, ir.Token) if token.by_hand)

    def has_barrier(self, team: ir.Team) -> bool:
        """Whether the team's threads can have a barrier that involves no other thread."""
        if team.size in (1, self.source.threads):
            return True
        warp = self.target.warp_size
        return "named_barriers" in self.target.features and (team.is_made_of(warp) or team.is_within(warp))

    def among_first(self, count: int) -> list[ir.Expr]:
        """The conditions for `when` that select the first `count` threads of the team."""
        return [self.thread < count] if count < self.threads else []

    def facts(self, kernel: ir.Kernel | None = None) -> ir.Facts:
        """What holds throughout a kernel, by default the traced one."""
        kernel = kernel or self.source
        facts = ir.Facts(kernel.thread_var, kernel.threads)
        for size in self._sizes:
            facts.bind_range(size, (1 << 31) - 1 if ir.dtype_of(size) == "int32" else 1 << 62)
        facts.bind_range(kernel.thread_var, kernel.threads)
        if kernel.resident_blocks is not None:
            facts.bind_range(kernel.resident_blocks, 1 << 20, start=kernel.cluster[0])
        for variable, extent in zip(kernel.block_vars, kernel.grid, strict=True):
            facts.bind_range(variable, extent)
        for premise in self._premises:
            facts.assume(premise)
        return facts

    def note(self, topic: str, text: str, location: Location | None = None, waste: int = 0) -> None:
        """Add a line to `explain()`. `waste` is the cycles lost per run of the source line's innermost statement."""
        if (note := Note(topic, text, location, waste)) not in self.notes:
            self.notes.append(note)

    def falls_back(self, name: str) -> bool:
        """Whether this lowering takes `FALLBACKS[name]`, a plainer plan for a kernel that assembled badly.

        Ask only where the answer changes the code: asking marks the fallback as worth a retry.
        """
        if name in self.fallbacks:
            self.note("registers", f"for the assembler's sake, {FALLBACKS[name].text}", self.source.location)
        else:
            self.open_fallbacks.add(name)
        return name in self.fallbacks

    def can_align(self, tensor: ir.Buffer) -> bool:
        """Whether `align` may be called: the tensor is a parameter or workspace, and may be assumed to be aligned."""
        is_known = tensor.root in self._tensors or tensor.root in self.workspaces
        return self.ordinary and is_known and tensor.root not in self.program.irregularity.unaligned

    def alignment_test(self, tensor: ir.Buffer, size: int) -> ir.Expr | None:
        """The in-kernel test that a tensor made from a raw address is aligned to `size`. None for other tensors."""
        address = self.raw_addresses.get(tensor.root)
        return None if address is None else ir.make("eq", address % size, 0)

    def align(self, tensor: ir.Buffer, size: int) -> None:
        """Rely on a tensor's address being a multiple of `size` bytes. Each call is checked for that."""
        self.alignments[tensor.root] = max(size, self.alignments.get(tensor.root, 1))

    def can_require(self, condition: ir.Expr) -> bool:
        """Whether a condition is constant and true, or uses only sizes and scalars, so that a call can be checked."""
        if not ir.is_index_arithmetic(condition):
            return False
        if not ir.free_vars(condition):
            return bool(ir.evaluate(condition, {}))
        scalars = self._sizes | {each for each in self.program.parameters if not isinstance(each, ir.Buffer)}
        return self.ordinary and ir.free_vars(condition) <= scalars

    def require(self, condition: ir.Expr) -> bool:
        """Rely on a condition, if `can_require` allows it."""
        allowed = self.can_require(condition)
        if allowed and ir.free_vars(condition) and not any(ir.same(condition, each) for each in self.requires):
            self.requires.append(condition)
        return allowed

    def has_short_offsets(self, tensor: ir.Buffer) -> bool:
        """Whether offsets into a tensor fit 32 bits. For a dynamic shape, this adds a check to each call."""

        def wide(size: ir.Expr | int) -> Any:
            return size if isinstance(size, int) else ir.cast(size, "int64")

        if tensor.strides is None:
            span = math.prod(map(wide, tensor.shape))
        else:
            span = sum(wide(n) * wide(stride) for n, stride in zip(tensor.shape, tensor.strides, strict=True))
        limit = MOST_ELEMENTS_FOR_32_BITS
        if isinstance(span, int):
            return span <= limit
        return self.has_small_sizes and self.require(ir.make("le", span, limit))

    def registers(self, fragment: ir.Buffer) -> ir.Buffer:
        """The local array that is each thread's part of a fragment, indexed by slot."""
        if fragment not in self._registers:
            slots = (self.layouts[fragment].slots,)
            self._registers[fragment] = ir.Buffer(
                fragment.name, slots, fragment.dtype, "local", location=fragment.location
            )
        return self._registers[fragment]

    def new_scratch(self, name: str, shape: Sequence[int], dtype: str, location: Location | None) -> ir.Buffer:
        """A new swizzled shared tile for temporaries. Its contents are dead from each last read to the next write."""
        tile = ir.Buffer(name, tuple(shape), ir.dtype(dtype), "shared", location=location)
        self.scratch.add(tile)
        self.movable.add(tile)
        self.shared_layouts[tile] = self.conflict_free(tile)
        return tile

    def conflict_free(self, tile: ir.Buffer) -> SharedLayout:
        """A layout that avoids bank conflicts: swizzled, or row-major on a target that has no warps."""
        return SharedLayout.swizzled(tile) if self.target.warp_size > 1 else SharedLayout.plain(tile)

    def shared_layout(self, buffer: ir.Buffer) -> SharedLayout:
        """The layout of a shared tile, or of a view's root. Row-major if none was assigned."""
        return self.shared_layouts.get(buffer.root) or SharedLayout.plain(buffer.root)


def raw_addresses_in(kernel: ir.Kernel) -> dict[ir.Buffer, ir.Expr]:
    """The tensors that the kernel makes from addresses whose alignment it can test."""
    declared = (stmt for stmt in ir.find(kernel.body, ir.Declare) if stmt.address is not None)
    return {each.buffer: each.address for each in declared if ir.is_index_arithmetic(each.address)}


def from_plugins(context: Context, hook: str) -> list[Any]:
    """The results of a hook for this target, from all plugins, as one list."""
    return [each for group in getattr(context._hooks, hook)(target=context.target) for each in group]


def bulk_engines(context: Context) -> list[BulkEngine]:
    """The target's engines that a producer warp can drive."""
    return [each for each in from_plugins(context, "tilecore_load_engines") if isinstance(each, BulkEngine)]


def may_have_producer(context: Context) -> bool:
    """Whether the target and the options allow a producer warp. The planner may still decline one."""
    return bool(bulk_engines(context)) and context.options.allows("warp_specialization")


def queue_engines(context: Context) -> list[QueueEngine]:
    """The target's engines that load through a queue of asynchronous copies."""
    return [each for each in from_plugins(context, "tilecore_load_engines") if isinstance(each, QueueEngine)]


def may_add_streams(context: Context) -> bool:
    """Whether a load that the program did not pipeline may run ahead, which takes a queue, room and barriers."""
    return not context.memory_pressure and context.options.automatic_barriers and bool(queue_engines(context))
