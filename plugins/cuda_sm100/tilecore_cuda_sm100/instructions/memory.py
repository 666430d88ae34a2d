"""Instructions for tensor memory, which is 128 lanes by 512 columns of 32 bits. An address is `lane << 16 | column`."""

from __future__ import annotations

from tilecore_cuda_common import DeviceFunction
from tilecore_cuda_common.helpers import READ_WORDS, SHARED_ADDRESS, WRITE_WORDS
from tilecore_cuda_sm80.api import without_operands

_define = DeviceFunction.define

MEMORY_MODEL = DeviceFunction(
    "tensor_memory_model",
    "",
    r"""
namespace tensor_memory_model {

struct Allocation { unsigned first, columns, ctas; };

// A rank is that of a block in the cluster. Without one, these mean the running block.
static Allocation& allocation(int rank = -1) {
  return *(Allocation*)emu::block_state("tensor memory", sizeof(Allocation), [](void* state) {
    if (((Allocation*)state)->columns) emu::fail("the block exits without freeing its tensor memory");
  }, rank);
}

static Address at(unsigned address, unsigned lane, unsigned columns, int rank = -1) {
  const Allocation& held = allocation(rank);
  const unsigned first = address & 0xffff;
  lane += address >> 16;
  if (lane >= 128 || first < held.first || first + columns > held.first + held.columns)
    emu::fail("out of bounds: lane %u, column %u is outside the tensor memory that was allocated", lane, first);
  return emu::block_memory("tensor memory", 128 * 512 * 4, rank) + (lane * 512 + first) * 4;
}

// What a thread had done at its latest tcgen05.fence::after_thread_sync, and at a move that no fence has followed.
struct Fences { unsigned acquired, released; bool has_moved; };

static Fences& fences() {
  Fences& it = ((Fences*)emu::block_state("tcgen05 fences", 1024 * sizeof(Fences)))[threadIdx.x];
  if (it.has_moved && it.released != emu::releases())
    emu::fail("a fence is missing: a signal follows a move of tensor memory with no tcgen05.fence::before_thread_sync");
  return it;
}

static inline void check_fenced() {
  if (fences().acquired != emu::acquisitions())
    emu::fail("a fence is missing: tensor memory is used after a wait with no tcgen05.fence::after_thread_sync");
}

static inline Address own_lane(unsigned address, unsigned columns) {
  check_fenced();
  fences() = {emu::acquisitions(), emu::releases(), true};
  emu::collective("a move to or from tensor memory", 32, address, [](unsigned* const* lanes) {
    for (int i = 0; i < 32; ++i)
      if (!lanes[i] || *lanes[i] != *lanes[0]) emu::fail("a whole warp must give tensor memory one address");
  });
  if (address >> 16 != threadIdx.x / 32 % 4 * 32) emu::fail("a warp can reach only its own quarter of tensor memory");
  return at(address, emu::lane(), columns);
}

}  // namespace tensor_memory_model
""",
)


def group_suffix(ctas: int) -> str:
    """Ends a function's name, since one program may use an instruction with both cta_group::1 and cta_group::2."""
    return "_pair" if ctas == 2 else ""


def tensor_memory_allocate(columns: int, ctas: int) -> DeviceFunction:
    """(Ref to the shared word that receives the address) run once by a whole warp, in each of the `ctas` blocks"""
    return _define(
        f"void tensor_memory_allocate_{columns}{group_suffix(ctas)}(Address slot)",
        f"""
        asm volatile("tcgen05.alloc.cta_group::{ctas}.sync.aligned.shared::cta.b32 [%0], {columns};"
          :: "r"(shared_address(slot)) : "memory");
        asm volatile("tcgen05.relinquish_alloc_permit.cta_group::{ctas}.sync.aligned;");
        """,
        f"""
        emu::sync_warp(~0u);
        const unsigned first = 512 - {columns};  // a program must not count on starting at column 0
        if (emu::lane()) return;
        if (tensor_memory_model::allocation().ctas) emu::fail("tensor memory is allocated twice");
        tensor_memory_model::allocation() = {{first, {columns}, {ctas}}};
        emu::write(slot, &first, 4, 4);
        """,
        [SHARED_ADDRESS, MEMORY_MODEL],
    )


def tensor_memory_free(columns: int, ctas: int) -> DeviceFunction:
    """(address) run by the warp that allocated"""
    return _define(
        f"void tensor_memory_free_{columns}{group_suffix(ctas)}(int address)",
        f"""
        asm volatile("tcgen05.dealloc.cta_group::{ctas}.sync.aligned.b32 %0, {columns};" :: "r"(address) : "memory");
        """,
        f"""
        static const unsigned lost[{columns}] = {{}};  // writing them shows any use that is still under way
        for (int lane = emu::lane(); lane < 128; lane += 32)
          emu::write(tensor_memory_model::at(address, lane, {columns}), lost, sizeof lost);
        emu::sync_warp(~0u);
        tensor_memory_model::allocation().columns = 0;
        """,
        [MEMORY_MODEL],
    )


def tensor_memory_load(words: int) -> DeviceFunction:
    """(Ref to local words, address) thread l of the warp reads `words` columns of the l-th lane from the address"""
    places = ", ".join(f"%{i}" for i in range(words))
    return _define(
        f"void tensor_memory_load_{words}(Address to, int from)",
        f"""
        unsigned w[{words}];
        asm volatile("tcgen05.ld.sync.aligned.32x32b.x{words}.b32 {{{places}}}, [%{words}];"
          "tcgen05.wait::ld.sync.aligned;"
          : {", ".join(f'"=r"(w[{i}])' for i in range(words))} : "r"(from) : "memory");
        write_words<{4 * words}>(to, 0, w);
        """,
        f"""
        unsigned w[{words}];
        emu::read(w, tensor_memory_model::own_lane(from, {words}), sizeof w, 4);
        emu::write(to, w, sizeof w);
        """,
        [WRITE_WORDS, MEMORY_MODEL],
    )


def tensor_memory_store(words: int) -> DeviceFunction:
    """(address, Ref to local words)"""
    places = ", ".join(f"%{i + 1}" for i in range(words))
    return _define(
        f"void tensor_memory_store_{words}(int to, Address from)",
        f"""
        unsigned w[{words}];
        read_words<{4 * words}>(w, from);
        asm volatile("tcgen05.st.sync.aligned.32x32b.x{words}.b32 [%0], {{{places}}};"
          "tcgen05.wait::st.sync.aligned;"
          :: "r"(to), {", ".join(f'"r"(w[{i}])' for i in range(words))} : "memory");
        """,
        f"""
        unsigned w[{words}];
        emu::read(w, from, sizeof w);
        emu::write(tensor_memory_model::own_lane(to, {words}), w, sizeof w, 4);
        """,
        [READ_WORDS, MEMORY_MODEL],
    )


def tcgen05_fence(side: str) -> DeviceFunction:
    """() the fence "before" or "after" a barrier that hands tensor memory from some threads to others"""
    change = "has_moved = false" if side == "before" else "acquired = emu::acquisitions()"
    model = f"tensor_memory_model::fences().{change};"
    return without_operands(f"tcgen05_fence_{side}", f"tcgen05.fence::{side}_thread_sync", model, [MEMORY_MODEL])


INSTRUCTIONS = tensor_memory_allocate, tensor_memory_free, tensor_memory_load, tensor_memory_store, tcgen05_fence
