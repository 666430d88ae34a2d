"""Stores to another block of the cluster. Each Ref is a local shared address, which is mapped to the block `rank`."""

from __future__ import annotations

from tilecore.simt import LOAD_VECTOR
from tilecore_cuda_common import DeviceFunction
from tilecore_cuda_common.helpers import SHARED_ADDRESS
from tilecore_cuda_sm80.api import by_name

_define = DeviceFunction.define

_IN_BLOCK = _define(
    "unsigned address_in_block(Address here, int rank)",
    """
    unsigned there;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(shared_address(here)), "r"(rank));
    return there;
    """,
    "return 0;",
    [SHARED_ADDRESS],
)


def store_remote(size: int, signals: bool) -> DeviceFunction:
    """(destination, source in this block's shared memory, rank, barrier if `signals`) moves 4, 8 or 16 aligned bytes

    With a barrier the store is asynchronous (st.async), and the receiving block's mbarrier counts the bytes.
    """
    count = size // 4
    vector, words = f".v{count}" * (count > 1), ", ".join(f"%{1 + i}" for i in range(count))
    inputs = ['"r"(address_in_block(to, rank))', *(f'"r"(words[{i}])' for i in range(count))]
    ptx, start = f"st.shared::cluster{vector}.b32 [%0], {{{words}}}", "const emu::Operation by = 0;"
    if signals:
        ptx = f"st.async.shared::cluster.mbarrier::complete_tx::bytes{vector}.b32 [%0], {{{words}}}, [%{1 + count}]"
        inputs.append('"r"(address_in_block(barrier, rank))')
        start = 'const emu::Operation by = emu::start("a store to a peer");'
        start += f" emu::mbarrier_attach(emu::in_block(barrier, rank), by, {size});"
    name = f"store_remote{'_async' * signals}_{size}"
    return _define(
        f"void {name}(Address to, Address from, int rank{', Address barrier' * signals})",
        f"""
        unsigned words[{count}];
        load_vector<{size}>(words, from, 0);
        asm volatile("{ptx};"
          :: {", ".join(inputs)} : "memory");
        """,
        f"""
        unsigned words[{count}];
        emu::read(words, from, {size}, {size});
        emu::check(to, {size}, {size});
        {start}
        emu::write(emu::in_block(to, rank), words, {size}, {size}, by);
        """,
        [LOAD_VECTOR, _IN_BLOCK],
    )


INSTRUCTIONS = by_name(
    store_remote,
    # Arrives on that block's barrier, and makes the phase wait for that many more bytes.
    _define(
        "void mbarrier_expect_remote(Address barrier, int rank, int bytes)",
        """
        asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;"
          :: "r"(address_in_block(barrier, rank)), "r"(bytes) : "memory");
        """,
        "emu::mbarrier_arrive(emu::in_block(barrier, rank), bytes);",
        [_IN_BLOCK],
    ),
    # Emits nothing. Its Ref has the empty mode, which stops the tile from sharing its bytes with any other tile.
    _define("void reserve_tile(Address tile)", ""),
)
