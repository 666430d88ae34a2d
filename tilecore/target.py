"""What a program is compiled for, and how."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """A kind of device, as data. Strategies look at the features and limits, never at the name."""

    name: str
    backend: str  # the name of the back end that prints, assembles and launches for it
    version: tuple[int, int]  # on CUDA, the compute capability
    features: frozenset[str]
    shared_bytes: int  # the most that one block can have
    aliases: tuple[str, ...] = ()
    max_threads: int = 1024
    block_registers: int = 65536  # 32-bit registers, for all of a block's threads together
    thread_registers: int = 255  # the most that one thread can have
    local_bytes: int = 1 << 18  # the largest local array that a thread can have
    max_grid: tuple[int, int, int] = (2**31 - 1, 65535, 65535)
    warp_size: int = 32  # threads that can shuffle among themselves; 1 if there are no shuffles
    vector_bytes: int = 16  # the widest access to memory
    vector_atomics: frozenset[str] = frozenset()  # the dtypes that it can add to global memory a vector at a time
    prefers_one_thread: bool = False  # lower a kernel for a single thread, if its results cannot depend on the count
    cache_bytes: int = 0  # the size of the cache that all blocks share (L2); 0 turns off cache hints on loads
    sm_count: int = 1  # the SMs of a typical such device, or of this machine's. It affects only speed
    sm_shared_bytes: int = 0  # of one multiprocessor, for all its blocks; 0 if that is no more than `shared_bytes`
    sm_threads: int = 0  # the most that one multiprocessor holds; 0 if occupancy means nothing here
    sm_blocks: int = 1  # the most blocks that one multiprocessor holds

    def occupancy(self, threads: int, shared_bytes: int, registers: int = 0) -> tuple[int, str]:
        """How many such blocks one multiprocessor can hold, and the name of the resource that limits them."""
        warps, reserved = -(-threads // self.warp_size), max(self.sm_shared_bytes - self.shared_bytes, 0)
        # Each quarter of the register file holds whole warps. A thread gets registers in multiples of 8.
        warps_by_registers = self.block_registers // 4 // (-(-max(registers, 1) // 8) * 8 * self.warp_size) * 4
        counts = {
            "threads": self.sm_threads // self.warp_size // warps,
            "slots for blocks": self.sm_blocks,
            "shared memory": max(self.sm_shared_bytes, self.shared_bytes) // max(shared_bytes + reserved, 1),
            "registers": warps_by_registers // warps,
        }
        limit = min(counts, key=counts.__getitem__)
        return counts[limit], limit


@dataclass(frozen=True)
class Options:
    """The user's `pass_configs` and `compile_flags`, as far as they have an effect."""

    fast_math: bool = False
    tf32: bool = True  # float32 products may round their operands to TF32
    automatic_barriers: bool = True
    disabled: frozenset[str] = frozenset()  # techniques that are turned off, such as "tma" or "warp_specialization"
    register_usage_level: int | None = None
    compile_flags: tuple[str, ...] = ()
    persistent_blocks: int | None = None  # the most that a persistent grid may launch
    rewrite_source: Callable[[str], str] | None = None  # the user's hook to edit the source; it turns off caching
    tiling: int | None = None  # take the tiling of this rank in a cost model's order, where 0 is the fastest

    def allows(self, technique: str) -> bool:
        return technique not in self.disabled
