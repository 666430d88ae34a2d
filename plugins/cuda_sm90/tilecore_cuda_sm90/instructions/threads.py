"""Instructions for warp specialisation and clusters: setmaxnreg, elect, named and cluster barriers, and PDL."""

from __future__ import annotations

from tilecore_cuda_common import DeviceFunction
from tilecore_cuda_sm80.api import by_name, without_operands

_define = DeviceFunction.define

# Emulates the block's register pool. setmaxnreg.inc blocks until other warpgroups release enough, so it can deadlock.
_REGISTER_POOL = DeviceFunction(
    "register_pool",
    "",
    """
static void take_registers(int count, bool increase) {
  struct Pool { int surplus; int held[8]; };
  const int share = 65536 / ((blockDim.x + 127) / 128 * 128) / 8 * 8, at_launch = share < 256 ? share : 256;
  Pool& pool = *(Pool*)emu::block_state("registers", sizeof(Pool), [](void* pool) {
    if (((Pool*)pool)->surplus > 0) emu::fail("deadlock: setmaxnreg asks for more registers than the block has");
  });
  int& held = pool.held[threadIdx.x / 128];
  if (held && (increase ? count < held : count > held))
    emu::fail("setmaxnreg goes the wrong way, from %d to %d", held, count);
  pool.surplus += count - (held ? held : at_launch);
  held = count;
}
""",
)


def set_max_registers(count: int, increase: bool) -> DeviceFunction:
    """() run by a whole warpgroup"""
    if count not in range(24, 257, 8):
        raise ValueError(f"a thread may have 24 to 256 registers, in steps of 8, not {count}")
    return _define(
        f"void {'raise' if increase else 'lower'}_registers_to_{count}()",
        f'asm volatile("setmaxnreg.{"inc" if increase else "dec"}.sync.aligned.u32 {count};");',
        f"auto once = [](void* const*) {{ take_registers({count}, {int(increase)}); }};\n"
        'emu::gather("setmaxnreg", 128, ~0u, nullptr, once);',
        [_REGISTER_POOL],
    )


def keep_registers(count: int) -> DeviceFunction:
    """(Ref to `count` local elements) an empty asm that stops the compiler from moving their uses across this point"""
    name = f"keep_registers_{count}"
    # Elements under 32 bits are pinned as packed 32-bit words, the form in which instructions take them.
    device = f"""\
__device__ __forceinline__ void {name}(float* held) {{
  #pragma unroll
  for (int i = 0; i < {count}; ++i) asm volatile("" : "+f"(held[i]) :: "memory");
}}
template <class T> __device__ __forceinline__ void {name}(T* held) {{
  constexpr int bytes = {count} * sizeof(T), step = bytes % 4 ? sizeof(T) : 4;
  #pragma unroll
  for (int i = 0; i < bytes; i += step) {{
    unsigned word = 0;
    memcpy(&word, (char*)held + i, step);
    asm volatile("" : "+r"(word) :: "memory");
    memcpy((char*)held + i, &word, step);
  }}
}}"""
    host = f"static void {name}(Address held) {{ emu::check(held, {count} * held.array->element_bytes, 1); }}"
    return DeviceFunction(name, device, host)


# ptxas hoists a wait for a WGMMA as far as it can, but not over this. The instruction only bumps a profiler's counter.
SCHEDULE_FENCE = without_operands("schedule_fence", "pmevent 1", "")

# They are numbered as for `ir.Barrier`. Only "sync" waits.
NAMED_BARRIERS = [
    _define(
        f"void named_barrier_{kind}(int number, int threads)",
        f'asm volatile("bar.{kind} %0, %1;" :: "r"(number), "r"(threads) : "memory");',
        f"emu::barrier(number, threads, {int(kind == 'sync')});",
    )
    for kind in ("arrive", "sync")
]


def cluster_arrive(relaxed: bool) -> DeviceFunction:
    """() arrives at the cluster barrier. Unless `relaxed`, it has release semantics for this thread's accesses."""
    ptx = f"barrier.cluster.arrive.{'relaxed' if relaxed else 'release'}"
    return without_operands(f"cluster_arrive{'_relaxed' * relaxed}", ptx, f"emu::cluster_arrive({int(relaxed)});")


CLUSTERS = by_name(
    # Whether this is the warp's elected lane, which is the same lane each time. The whole warp must run it.
    _define(
        "bool elect_one()",
        """
        unsigned chosen;
        asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
        return chosen;
        """,
        'emu::gather("elect_one", 32, ~0u, nullptr, [](void* const*) {});\nreturn emu::lane() == 0;',
    ),
    _define("int launched_blocks()", "return gridDim.x;"),
    # This block's linear index in its cluster.
    _define(
        "int cluster_rank()",
        'int rank;\nasm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));\nreturn rank;',
        "return emu::cluster_rank();",
    ),
    cluster_arrive,
    without_operands("cluster_wait", "barrier.cluster.wait.acquire", "emu::cluster_wait();"),
    # Gives a signal through an mbarrier, which has the scope of one block, that of the cluster.
    without_operands("fence_cluster", "fence.acq_rel.cluster", ""),
    # A barrier for the cluster's threads that have not exited. It is relaxed: only fenced writes become visible.
    without_operands(
        "cluster_sync",
        "barrier.cluster.arrive.relaxed; barrier.cluster.wait.acquire",
        "emu::cluster_arrive(true), emu::cluster_wait();",
    ),
)

# The emulator runs one kernel after another, so it has nothing to do for these two.
DEPENDENT_LAUNCH = by_name(
    # Waits until the previous kernel of the stream has finished, and its writes are visible.
    without_operands("grid_dependency_wait", "griddepcontrol.wait", ""),
    # Lets the next kernel of the stream start, once every block has run this or has exited.
    without_operands("grid_dependency_trigger", "griddepcontrol.launch_dependents", ""),
)
