"""Statements, kernels and programs. All are immutable, and compare by identity.

The tracer makes *tile IR*. Lowering turns it into *thread IR*, which a back end prints. Thread IR has

- no Parallel, Copy, Gemm, Reduce, Assume, Wait, Arrive, Await, Budget, Fork, Native or TileLoop,
  and no fragment;
- one index in each access (none for a variable): the offset, in elements of the buffer's own dtype, from the
  start of its root. Strides and layouts are applied, and every bounds check is explicit;
- every barrier that it needs.

4-bit elements are packed two to a byte in global and shared memory, the even one in the low nibble. A Store of one
leaves its neighbour intact, even if another thread stores that at the same time. A local array keeps one to a byte.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from ..errors import Location
from .buffers import Buffer, HiddenParameter, IndexMap, Ref, Region, ThreadMap
from .expr import Expr, Var, substitute, var
from .teams import Team

ReduceOp = Literal["sum", "max", "min", "abssum", "absmax", "bitand", "bitor", "bitxor"]
Argument: TypeAlias = "Expr | Ref | HiddenParameter"


@dataclass(frozen=True, eq=False)
class Stmt:
    location: Location | None = field(default=None, kw_only=True)


Body = tuple[Stmt, ...]


# Per-thread statements. Outside a Parallel, every thread runs them.


@dataclass(frozen=True, eq=False)
class Let(Stmt):
    """Names a value for the rest of the enclosing body."""

    var: Var
    value: Expr


@dataclass(frozen=True, eq=False)
class Declare(Stmt):
    """Starts a buffer's life, which lasts for the rest of the enclosing body.

    A global buffer begins at the int64 `address`. A local buffer has undefined contents each time its Declare runs;
    locals that are never declared live as long as the kernel.
    """

    buffer: Buffer
    address: Expr | None = None


@dataclass(frozen=True, eq=False)
class Store(Stmt):
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr  # of the buffer's dtype


@dataclass(frozen=True, eq=False)
class Move(Stmt):
    """Thread IR only: copies `count` consecutive elements, a power of two, converting to the destination's dtype.

    A source or destination in global or shared memory must cover whole bytes. It is aligned to its total size, or to 16
    bytes if that is less, and is accessed at that width. A local array needs no alignment.
    """

    dst: Ref
    src: Ref
    count: int
    adds: bool = False  # each element is added to global memory atomically; only for `Target.vector_atomics`


@dataclass(frozen=True, eq=False)
class Atomic(Stmt):
    """An atomic operation on one element of global or shared memory. `result` receives the element's old value."""

    op: Literal["add", "max", "min", "bitand", "bitor", "bitxor", "load", "store"]
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr | None  # of the buffer's dtype; None for "load"
    result: Var | None = None
    order: Literal["relaxed", "acquire", "release", "acq_rel", "seq_cst"] = "relaxed"


@dataclass(frozen=True, eq=False)
class Call(Stmt):
    """An instruction with effects: one of `intrinsics.INSTRUCTIONS`, or one that a plugin defines.

    It touches memory only through its Refs and hidden parameters. `constants` pick a variant at compile time.
    """

    name: str
    args: tuple[Argument, ...] = ()
    constants: tuple[Any, ...] = ()
    result: Var | None = None


@dataclass(frozen=True, eq=False)
class BarrierIds:
    """`count` named barriers. Like a buffer, they exist because a statement names them; lowering assigns their ids."""

    name: str
    count: int = 1
    by_hand: bool = False  # they stand for barriers that the program calls


@dataclass(frozen=True, eq=False)
class Barrier(Stmt):
    """Waits for `threads` threads at the named barrier `number`, and orders their memory accesses.

    In tile IR, `threads=None` means the enclosing team, and `number` is an index into `ids`, or without `ids` an id
    that the program chose. In thread IR, `threads=None` means the whole block, and `number` is the hardware's id. Only
    a target with the feature "named_barriers" sees a run-time number, or a barrier that does not wait.
    """

    number: int | Expr = 0
    threads: int | None = None
    ids: BarrierIds | None = None
    waits: bool = True  # if false, the threads arrive and go on, as with `bar.arrive`
    for_team: bool = False  # added by the compiler: it covers the team even with automatic barriers turned off

    @property
    def is_by_hand(self) -> bool:
        """Whether the program may rely on it to hand its work over. A schedule's barriers only pace the roles."""
        return self.ids is None or self.ids.by_hand


@dataclass(frozen=True, eq=False)
class Arrive(Stmt):
    """Each thread that runs this arrives once at an mbarrier of `Kernel.barriers`, releasing its earlier accesses."""

    barrier: Ref
    bytes: Expr | None = None  # the phase must also wait for this many bytes (expect-tx)
    block: Expr | None = None  # for another block's barrier: that block's rank in the cluster
    # A plugin's arrive instruction, such as one that fires when the thread's copies land. Its operands are the barrier,
    # then `block` and `bytes` if they are given.
    instruction: str = ""


@dataclass(frozen=True, eq=False)
class Await(Stmt):
    """Waits on an mbarrier of `Kernel.barriers`, for as long as its count of completed phases modulo 2 is `parity`."""

    barrier: Ref
    parity: Expr


@dataclass(frozen=True, eq=False)
class Budget(Stmt):
    """Sets the register limit of each thread of the team from here on, as `setmaxnreg` does. It changes no result."""

    registers: int


@dataclass(frozen=True, eq=False)
class Assume(Stmt):
    """The user's promise that a condition holds for the rest of the enclosing body."""

    condition: Expr


# Control flow


@dataclass(frozen=True, eq=False)
class If(Stmt):
    condition: Expr
    then: Body
    otherwise: Body = ()


@dataclass(frozen=True, eq=False)
class For(Stmt):
    """Runs `var` from 0 to extent - 1. The extent holds no load, and may be zero or negative.

    Kinds other than "serial" are hints. "rolled" asks that the loop not be unrolled.
    """

    var: Var
    extent: Expr
    body: Body
    kind: Literal["serial", "unroll", "rolled", "vectorized"] = "serial"
    stages: int = 0  # for a pipelined loop, the number of stages: buffers per tile that its copies may fill ahead
    # For a T.Persistent loop: (worker, workers, *extents). Lets in the body set `point` to coordinates within
    # `extents`, and workers 0 to `workers` - 1 together visit each point once.
    share: tuple[Expr, ...] = ()
    point: tuple[Var, ...] = ()


@dataclass(frozen=True, eq=False)
class While(Stmt):
    condition: Expr  # evaluated afresh before each iteration
    body: Body


@dataclass(frozen=True, eq=False)
class Jump(Stmt):
    kind: Literal["break", "continue", "return"]


@dataclass(frozen=True, eq=False)
class Native(Stmt):
    """An architecture-specific operation. A target with `feature` runs `then`, and any other target runs `otherwise`.

    Lowering picks the branch before anything else. Without `has_plain_meaning`, other targets reject the operation.
    """

    name: str  # as the program spells it
    feature: str
    then: Body
    otherwise: Body = ()
    has_plain_meaning: bool = True


# Tile operations, shared out among the threads of a team
#
# A Copy or Gemm with a `strategy` is asynchronous: the strategy of that name starts it, and the program waits on the
# `barrier` or on the queue of the `token`. If that strategy declines, the operation runs synchronously.


@dataclass(frozen=True, eq=False)
class Parallel(Stmt):
    """Independent iterations. The body holds no tile operation, no Parallel and no barrier."""

    vars: tuple[Var, ...]
    extents: tuple[int | Expr, ...]
    body: Body
    thread_map: ThreadMap | None = None  # the user's `loop_layout`
    label: str = ""  # the operation that this loop came from, such as "fill acc", if the user wrote no loop
    layout: Any = None  # which thread runs which iteration, once that is inferred
    hints: Mapping[str, Any] = field(default_factory=dict)  # T.Parallel's annotations


@dataclass(frozen=True, eq=False)
class Copy(Stmt):
    """Copies between two regions of the same shape, neither of them local, converting to the destination's dtype."""

    src: Region
    dst: Region
    hints: Mapping[str, Any] = field(default_factory=dict)  # T.copy's keywords, where the user gave them
    strategy: str = ""
    token: Token | None = None
    barrier: Ref | None = None
    thread_map: ThreadMap | None = None  # the user's `loop_layout`, for an asynchronous copy between memories
    # If set, the copy gathers rows of a tensor into a shared tile: row `var` starts at `src.origin`, an expression in
    # `var`. Such a copy is offered only to a strategy or an engine whose `gathers` is true.
    var: Var | None = None

    def source_at(self, position: Sequence[Expr | int]) -> tuple[Expr, ...]:
        """The source indices for a position in the tile. Like `src.at`, but correct for a gather too."""
        if self.var is None:
            return self.src.at(position)
        return tuple(substitute(index, {self.var: position[0]}) for index in self.src.at([0, *position[1:]]))

    @property
    def label(self) -> str:
        return f"copy {self.src.buffer.name} to {self.dst.buffer.name}"


@dataclass(frozen=True, eq=False)
class Gemm(Stmt):
    """c += op(a) @ op(b), or c = op(a) @ op(b) if `clear` holds. Each region has two axes.

    c is a fragment, or lies in a plugin's storage space (such as tensor memory), which then supplies the `offer`.
    """

    a: Region
    b: Region
    c: Region
    transpose_a: bool
    transpose_b: bool
    clear: Expr
    policy: Literal["square", "rows", "columns"] = "square"  # how the user would split c among the warps
    asks_tf32: bool = False  # an operand was declared tfloat32
    # Block scales of A and B, in shared memory: (M, K / block) and (N, K / block). A uint8 x means 2 ** (x - 127).
    scales: tuple[Region, Region] | tuple[()] = ()
    offer: Any = None  # the winning strategy's `ProductOffer`, once one is chosen
    strategy: str = ""
    token: Token | None = None
    b_parts: int = 1  # how many blocks of the cluster multiply together; each holds only its share of b's columns
    # For 2:4 sparsity: a holds only the kept half of K, and these integers pack the index nibbles of `T.gemm_sp`.
    metadata: Region | None = None
    transpose_metadata: bool = False

    @property
    def label(self) -> str:
        return f"{self.c.buffer.name} += {self.a.buffer.name} @ {self.b.buffer.name}"

    @property
    def mnk(self) -> tuple[int, int, int]:
        return self.c.shape[0], self.c.shape[1], self.b.shape[1 if self.transpose_b else 0]


@dataclass(frozen=True, eq=False)
class Reduce(Stmt):
    """Combines src along `axis` of its region, in dst's dtype. dst's shape is src's without that axis.

    Each side is shared or a fragment. Unless `clear`, the old dst is combined with the result, once.
    """

    op: ReduceOp
    src: Region
    dst: Region
    axis: int
    clear: bool = True
    propagates_nan: bool = False


# Scheduling statements, written either by the program or by lowering

PENDING = var("pending")


@dataclass(frozen=True, eq=False)
class WaitCode:
    """The code that waits for a token. PENDING, in an expression or as a Call's constant, stands for `Wait.pending`."""

    body: Body

    def __call__(self, pending: int) -> Body:
        from .walk import with_pending

        return with_pending(self.body, pending)


@dataclass(frozen=True, eq=False)
class Token:
    """Stands for an asynchronous operation, from its issue to its Wait."""

    name: str
    wait: Callable[[int], Body]  # n -> code that waits for all but the queue's newest n operations; prefer a WaitCode
    queue: str  # operations of one queue complete in the order of their issue
    chains: bool = False  # such operations may update the same accumulator back to back, with no wait in between
    issuers: int | None = None  # how many threads issue it; a wait counts only operations with the same value here
    by_hand: bool = False  # the program has its own Waits for the queue, and lowering adds none for this token
    settle: Body = ()  # for a `by_hand` token: code to run after each of the program's Waits
    lands: Body = ()  # if a Wait only frees the sources (a TMA store): code that waits for the global writes too


@dataclass(frozen=True, eq=False)
class Block(Stmt):
    """The per-thread code of one tile operation, printed under the comment `label`. It holds its own inner barriers.

    With a token, the Block only starts the operation: its accesses through Refs, registers included, last until a Wait
    for that token, which lowering places as late as it can. `fence` is a proxy fence: a thread runs it after its
    ordinary writes to shared memory that this Block uses, and before the barrier that precedes this Block.
    """

    label: str
    body: Body
    token: Token | None = None
    fence: Call | None = None
    acquires: tuple[Buffer, ...] = ()  # the Block waits until another role has filled the next stage of these tiles
    releases: tuple[Buffer, ...] = ()  # it frees a stage of these tiles, so operations on them must be complete
    orders: tuple[Buffer, ...] = ()  # root buffers whose accesses here need no barrier: the Block's maker ordered them
    global_fence: Call | None = None  # like `fence`, but after ordinary writes to the tensors that the Block uses
    needs: tuple[Buffer, ...] = ()  # deferring a release of these tiles until after this Block could deadlock
    frees: tuple[Buffer, ...] = ()  # once this Block has run, no thread and no operation uses these tiles again


@dataclass(frozen=True, eq=False)
class Wait(Stmt):
    """Waits for the operations in the token's queue, except the `pending` most recent ones."""

    token: Token
    pending: int = 0


@dataclass(frozen=True, eq=False)
class Role(Stmt):
    """Only threads first to first + count - 1 run the body, as a team. Consecutive Roles run concurrently (a Fork)."""

    name: str
    first: int
    count: int
    body: Body
    scattered: Team | None = None  # the exact members, if they are only some of those threads

    @classmethod
    def of(cls, name: str, team: Team, body: Body, location: Location | None = None) -> Role:
        scattered = team if len(team.runs) > 1 else None
        return cls(name, team.first, team.end - team.first, body, scattered, location=location)

    @property
    def team(self) -> Team:
        return self.scattered or Team.span(self.first, self.count)


@dataclass(frozen=True, eq=False)
class Fork(Stmt):
    """Roles that share no thread and run concurrently. Only the barriers inside their bodies order them."""

    body: Body


@dataclass(frozen=True)
class TileScheduler:
    """Which CTA takes which tiles of the program's grid, and in which order.

    Under "grid" each CTA takes one tile. Under "persistent" CTAs loop over tiles until none is left. Under "stream_k"
    they also split the iterations of the last tiles evenly, so one CTA may begin a tile that the next CTA finishes.
    """

    policy: Literal["grid", "persistent", "stream_k"]
    panel: tuple[int, Literal["row", "column"]] | None = None  # the rasterisation, as in `Kernel`
    paired_axis: int | None = None  # the two CTAs of a cluster take neighbouring tiles along this axis
    uneven_axis: int | None = None  # work per tile varies along this axis, so a CTA takes a tile from each end
    iterations: int = 1  # of a tile's main loop, under "stream_k"
    # Stream-K splits tiles only if a call has at least `workers` units, and its last wave would leave `least_idle`
    # workers or more idle. A worker is a cluster, and a unit is the one or two tiles that it takes at a time. Uneven
    # tiles are balanced for that many workers too.
    workers: int = 0
    least_idle: int = 0
    starts_longest: bool = False  # along `uneven_axis`, the first tile has the most work, and not the last


@dataclass(frozen=True, eq=False)
class TileLoop(Stmt):
    """Runs the body for each tile, or part of a tile, that the scheduler gives to CTA number `cta` of `ctas`.

    `vars` are the tile's coordinates in `grid`. `part` is (first iteration to run, number of iterations, whether a
    later CTA finishes the tile, whether the tile is real). A tile is not real in the CTA that pads a cluster at the end
    of a row of odd length: that CTA repeats its peer's tile.

    Under stream-K, `ticket` replaces the cluster's number from the last full wave on. It is read again for each tile if
    the body changes it.
    """

    scheduler: TileScheduler
    grid: tuple[Expr, ...]
    cta: Expr
    ctas: Expr
    vars: tuple[Var, ...]
    body: Body
    part: tuple[Var, Var, Var, Var] | tuple[()] = ()
    ticket: Expr | None = None


@dataclass(frozen=True, eq=False)
class Kernel:
    """One launch. Threads have one flat index, from which the language's second and third thread axes are derived."""

    name: str
    grid: tuple[Expr, Expr, Expr]  # index arithmetic on scalar parameters and dynamic sizes
    block_vars: tuple[Var, Var, Var]
    threads: int
    thread_var: Var
    body: Body
    location: Location | None = None
    layouts: Mapping[Buffer, IndexMap | ThreadMap] = field(default_factory=dict)  # T.annotate_layout
    safe_values: Mapping[Buffer, Expr] = field(default_factory=dict)  # what a read out of range gives, if not 0
    panel: tuple[int, Literal["row", "column"]] | None = None  # T.use_swizzle
    cluster: tuple[int, int, int] = (1, 1, 1)
    cooperative: bool = False  # all blocks must run together, for a grid barrier

    # Lowering sets these.
    # The launcher sets this variable to the number of this kernel's blocks that can be resident on the device at once:
    # a whole number of clusters, and at least one. The grid may depend on it.
    resident_blocks: Var | None = None
    min_blocks: int = 0  # limit registers so that this many blocks fit an SM; 0 sets no limit
    evicted_first: tuple[Buffer, ...] = ()  # read-only tensors that are loaded with the evict-first cache hint
    zeroed: tuple[Buffer, ...] = ()  # workspaces of static size, which the launcher fills with zeros first
    parameters: tuple[Buffer | Var | HiddenParameter, ...] = ()  # root buffers, scalars and sizes that the body uses
    offsets: Mapping[Buffer, int] = field(default_factory=dict)  # of each shared root, in bytes
    padded: Mapping[Buffer, int] = field(default_factory=dict)  # the size in bytes of each shared root with padding
    shared_bytes: int = 0  # the block's shared memory, whose start is aligned to 1,024 bytes

    # The program sets these too.
    # Barrier objects (mbarriers): shared uint64 arrays, each with the arrival count of every element.
    barriers: Mapping[Buffer, tuple[int, ...]] = field(default_factory=dict)
    starts_early: bool = False  # it may start before the stream's previous kernel ends, and does its own wait for it
    zeroed_if: Expr | None = None  # set by lowering: a call for which this is false does not use `zeroed`
    left_zeroed: Buffer | None = None  # set by lowering: one of `zeroed` that is all zeros again when the kernel ends

    def stored_bits(self, root: Buffer) -> int:
        """The size of a shared root buffer, with its padding."""
        return self.padded.get(root, 0) * 8 or root.size * root.dtype.bits


@dataclass(frozen=True)
class Irregularity:
    """The usual assumptions about a call that one lowering must drop. It keeps all the others."""

    unaligned: tuple[Buffer, ...] = ()  # tensors whose address may not be aligned for vector accesses
    ragged: tuple[Buffer, ...] = ()  # tensors whose dynamic row stride may not be a whole number of vectors
    is_large: bool = False  # offsets, and products of sizes and scalars, may overflow 32 bits


@dataclass(frozen=True, eq=False)
class Program:
    """A traced function: launches that run one after another.

    A dynamic size is a variable in a parameter's shape or strides. It is not a parameter itself: a call recovers it
    from an input's dimension or stride that is linear in it (see `sizes.py`).
    """

    name: str
    parameters: tuple[Buffer | Var, ...]
    kernels: tuple[Kernel, ...]
    outputs: tuple[int, ...] = ()  # the parameters that T.empty made, in the order in which they are returned
    workspaces: tuple[Buffer, ...] = ()  # global scratch that each call allocates; shapes may be dynamic
    sources: tuple[str, ...] = ()  # the user's own device code, to go before the kernels
    location: Location | None = None
    idle_hints: tuple[tuple[str, Location], ...] = ()  # the user's hints that have no effect here
    irregularity: Irregularity = Irregularity()  # of the calls that it is being lowered for
    pass_configs: tuple[tuple[str, Any], ...] = ()  # set by the function itself; the caller's override them
    compile_flags: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()  # the int64 parameters that are not addresses, so a call cannot give a tensor for one

    def __deepcopy__(self, memo: dict[int, Any]) -> Program:
        return self  # it is immutable, and TVM's expressions do not survive a copy

    # The members that TileLang programs expect of a traced function.

    def script(self, **_: Any) -> str:
        """The program as text."""
        from .printer import format_program

        return format_program(self)

    def show(self, **_: Any) -> None:
        print(self.script())

    @property
    def params(self) -> tuple[Buffer | Var, ...]:
        return self.parameters

    @property
    def buffer_map(self) -> dict[Buffer, Buffer]:
        return {each: each for each in self.parameters if isinstance(each, Buffer)}

    @property
    def attrs(self) -> dict[str, Any]:
        return {"global_symbol": self.name}

    def with_attr(self, attr_key_or_dict: str | Mapping[str, Any], attr_value: Any = None) -> Program:
        """A copy of the program, renamed to the attribute "global_symbol". No other attribute has an effect."""
        given = {attr_key_or_dict: attr_value} if isinstance(attr_key_or_dict, str) else dict(attr_key_or_dict)
        name = str(given.pop("global_symbol", self.name))
        kernels = tuple(replace(k, name=k.name.replace(f"{self.name}_kernel", f"{name}_kernel")) for k in self.kernels)
        idle = tuple((f"the attribute {key}", self.location) for key in given if self.location is not None)
        return replace(self, name=name, kernels=kernels, idle_hints=(*self.idle_hints, *idle))
