"""mbarriers: barriers in shared memory that count arrivals and bytes. Each `barrier` is a Ref to a shared uint64."""

from __future__ import annotations

from tilecore_cuda_common import DeviceFunction
from tilecore_cuda_common.helpers import SHARED_ADDRESS
from tilecore_cuda_sm80.api import by_name, without_operands


def _on_barrier(name: str, operand: str, ptx: str, model: str) -> DeviceFunction:
    """An instruction on a barrier, which is %0, and on the integer `operand`, if it has one."""
    operands = '"r"(shared_address(barrier))' + f', "r"({operand})' * bool(operand)
    signature = f"void {name}(Address barrier{f', int {operand}' * bool(operand)})"
    device = f'asm volatile("{ptx}"\n  :: {operands} : "memory");'
    return DeviceFunction.define(signature, device, model, [SHARED_ADDRESS])


INSTRUCTIONS = by_name(
    # `count` is the number of arrivals in each phase.
    _on_barrier(
        "mbarrier_init", "count", "mbarrier.init.shared::cta.b64 [%0], %1;", "emu::mbarrier_init(barrier, count);"
    ),
    # Run by the thread that initialised barriers, before the block or cluster barrier that publishes them.
    without_operands("mbarrier_init_fence", "fence.mbarrier_init.release.cluster", "emu::mbarrier_init_fence();"),
    _on_barrier("mbarrier_arrive", "", "mbarrier.arrive.shared::cta.b64 _, [%0];", "emu::mbarrier_arrive(barrier);"),
    # Arrives on the same barrier in that block of the cluster, which may be this one.
    _on_barrier(
        "mbarrier_arrive_remote",
        "rank",
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [there]; }",
        "emu::mbarrier_arrive(emu::in_block(barrier, rank));",
    ),
    # Arrives, and makes the phase wait for that many more bytes.
    _on_barrier(
        "mbarrier_expect",
        "bytes",
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;",
        "emu::mbarrier_arrive(barrier, bytes);",
    ),
    # Makes the phase wait for that many more bytes, without arriving.
    _on_barrier(
        "mbarrier_expect_bytes",
        "bytes",
        "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;",
        "emu::mbarrier_expect(barrier, bytes);",
    ),
    # Arrives once this thread's earlier cp.async copies land. The arrival count must include this one.
    _on_barrier(
        "copy_async_arrive",
        "",
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];",
        'emu::mbarrier_arrive_after(barrier, "cp.async");',
    ),
    # Waits until the phase with that parity has completed.
    _on_barrier(
        "mbarrier_wait",
        "parity",
        "{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra again; }",
        "emu::mbarrier_wait(barrier, parity);",
    ),
)
