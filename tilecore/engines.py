"""Load engines: the ways in which a plugin's target can prefetch a tile. The planner pipelines loops with them.

There are three kinds, which differ in how the reader learns that the tile has arrived.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from . import ir
from .strategy import Decline

if TYPE_CHECKING:
    from .lowering.context import Context


@dataclass(frozen=True)
class RegisterEngine:
    """Ordinary loads into registers, one iteration ahead of their use. It is for targets with no other engine."""

    name: str  # also the technique that `pass_configs` can turn off
    registers: int  # the most registers per thread that one loop's prefetched tiles may take


class QueueEngine(ABC):
    """Like `cp.async`: each thread starts its share of a copy, commits groups, and waits for all but the newest."""

    name: str  # also the technique that `pass_configs` can turn off
    queue: str  # as in `ir.Token`
    commit: ir.Body  # commits a group, which may be empty
    gathers: bool = False  # whether it can start a gather: a copy that has a `var`

    @abstractmethod
    def start(self, copy: ir.Copy, context: Context) -> ir.Body | Decline: ...

    @abstractmethod
    def wait(self, pending: int) -> ir.Body: ...


class BulkLoad(Protocol):
    """A `BulkEngine`'s way to make one copy.

    If its size varies, it also has `bytes_now`, an expression. It may have `prefetch()`, the code with which one thread
    starts to fetch its data into the cache.
    """

    @property
    def bytes(self) -> int: ...

    @property
    def is_costly(self) -> bool:
        """Whether the load takes the engine much longer than its size suggests."""

    def rely_on_premises(self, context: Context) -> None:
        """Called once this load is chosen: records its assumptions, so that each call is checked against them."""

    def start(self, barrier: ir.Ref, rank: ir.Expr | None, context: Context) -> ir.Body:
        """The code that one thread runs to start the load. With `rank`, it multicasts that half to both CTAs."""


class WarpStore(Protocol):
    """An epilogue in which each warp converts its part of an accumulator, and stores it via shared memory in pieces."""

    @property
    def copy(self) -> ir.Copy:
        """The copy that this store performs, from the fragment to the tensor."""

    @property
    def staging(self) -> ir.Buffer: ...

    @property
    def pieces(self) -> int:
        """The number of pieces that each warp stores."""

    @property
    def per_thread(self) -> int:
        """The elements of one piece that a thread holds."""

    def rely_on_premises(self, context: Context) -> None: ...

    def lower(self, pieces: int, context: Context) -> ir.Body:
        """Code that stores each warp's first `pieces` pieces."""

    def pack(self, number: Any, packed: ir.Buffer, start: Any, context: Context) -> ir.Body:
        """Convert a thread's part of a piece into `packed[start:]`."""

    def stage(self, number: Any, packed: ir.Buffer, start: Any, warp: ir.Var, context: Context) -> ir.Body:
        """Write what `pack` left at `packed[start:]` to shared memory."""

    def send(self, number: Any, staging: ir.Body, place: ir.Region, warp: ir.Var) -> ir.Body:
        """Wait for a free staging buffer, run `staging`, and start storing piece `number` of the tile at `place`."""

    def block(self, label: str, body: Callable[[ir.Var], Iterable[ir.Stmt]], context: Context) -> ir.Block:
        """A Block that the warps holding the fragment run. `body` makes its code from the warp's index."""


@dataclass(frozen=True)
class Resources:
    """How an SM is shared between a producer and the program's own threads, the consumers."""

    ctas: int  # how many CTAs must fit in the SM's registers
    producer_threads: int
    consumer_registers: int
    producer_registers: int | None = None  # None if the producer hands no registers to the consumers
    is_alone: bool = False  # no second CTA would fit the SM


class BulkEngine(ABC):
    """Like TMA: one thread starts the copy of a whole tile, and an mbarrier counts the bytes as they arrive.

    The planner gives such loads to a dedicated producer warp.
    """

    name: str  # as `explain()` spells it
    fence: ir.Call | None = None  # as in `ir.Block`, for the Blocks that load
    gathering_threads: int  # the producer's thread count when it gathers rows with a `QueueEngine`
    schedule_fence: ir.Call | None = None  # does nothing, but the assembler moves no wait above the code before it
    multicasts: bool = False  # whether multicasting loads to a cluster of two CTAs pays off
    most_held: int = 0  # a thread's registers for fragments, beyond which more threads are faster; 0 for no such limit

    @abstractmethod
    def why_no_producer(self, kernel: ir.Kernel, context: Context) -> Decline | None:
        """Why producer threads cannot be added to the kernel, or None if they can."""

    @abstractmethod
    def awaits_previous_kernel(self, stmt: ir.Stmt) -> bool:
        """Whether `stmt` waits for the stream's previous kernel (see `starts_early`). The producer then runs it too."""

    @abstractmethod
    def resources(self, kernel: ir.Kernel, shared_bytes: int, context: Context) -> Resources: ...

    @abstractmethod
    def offer_load(self, copy: ir.Copy, parts: int, context: Context) -> BulkLoad | Decline:
        """A load for `copy`, which may be a gather. With `parts` = 2, each CTA of a pair is to multicast one half."""

    @abstractmethod
    def arrive_after_copies(self, barrier: ir.Ref) -> ir.Stmt:
        """An arrival, included in the count of `barrier`, that fires once this thread's `QueueEngine` copies land."""

    @abstractmethod
    def offer_store(self, copy: ir.Copy, adds: bool, depth: int, context: Context) -> WarpStore | Decline:
        """A store of a whole fragment to a tensor, or with `adds` a sum. A warp may have `depth` pieces in flight."""

    @abstractmethod
    def finish_stores(self) -> ir.Body:
        """The code that consumers run last, if they have made stores from `offer_store`."""

    @abstractmethod
    def by_one_lane(self, body: ir.Body) -> ir.Body:
        """Code for a whole warp, in which one thread runs the body."""

    @abstractmethod
    def find_warp(self, result: ir.Var) -> ir.Stmt:
        """Sets `result` to the thread's warp index, in a way that the assembler knows to be warp-uniform."""

    @abstractmethod
    def count_ctas(self, result: ir.Var) -> ir.Stmt:
        """Sets `result` to the number of CTAs that were launched."""

    @abstractmethod
    def sync_warp(self) -> ir.Stmt: ...

    @abstractmethod
    def sync_cluster(self) -> ir.Stmt: ...

    @abstractmethod
    def move_accumulator(self, held: ir.Ref, stored: ir.Ref, pitch: int) -> ir.Stmt:
        """Move a whole local array to or from global memory, where its 16-byte vectors lie `pitch` bytes apart."""


LoadEngine: TypeAlias = RegisterEngine | QueueEngine | BulkEngine
