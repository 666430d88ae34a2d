"""TMA instructions, which copy boxes between a tensor and shared memory. Coordinates are elements, innermost first."""

from __future__ import annotations

from tilecore_cuda_common import DeviceFunction
from tilecore_cuda_common.helpers import SHARED_ADDRESS, TENSOR_MAP, emulator_type
from tilecore_cuda_sm80.api import by_name, without_operands

_define = DeviceFunction.define

# What `createpolicy.fractional.L2::evict_*` gives for the fraction 1.
_POLICIES = {"evict_normal": 0x10 << 56, "evict_first": 0x12F << 52, "evict_last": 0x14F << 52}

ADDED_TYPES = ("float32", "float16", "bfloat16", "int32")

_MODEL = DeviceFunction(
    "tma_model",
    "",
    r"""
namespace tma_model {

// The box lies densely in shared memory, and is then swizzled in pieces of 16 bytes. For each piece, `visit` gets
// its place on both sides, and how many of its bytes lie inside the tensor.
template <class Visit>
static void walk(const TensorMap& map, int rank, const int* origin, Address tile, Visit visit) {
  const int row = map.box[0] * map.element_bytes, width = map.swizzle_bytes ? map.swizzle_bytes : 16;
  if (rank != map.rank) emu::fail("a tensor map of %d dimensions is given %d coordinates", map.rank, rank);
  if (origin[0] * map.element_bytes % 16)
    emu::fail("a TMA box starts at column %d, off a multiple of 16 bytes", origin[0]);
  if (row < width) emu::fail("a TMA box has rows of %d bytes under a swizzle of %d, which is not modelled", row, width);
  int rows = 1;
  for (int axis = 1; axis < rank; ++axis) rows *= map.box[axis];
  emu::check(tile, rows * row, 128);
  const unsigned start = emu::shared_address(tile);
  for (int r = 0; r < rows; ++r) {
    long offset = 0;
    bool inside = true;
    for (int axis = 1, rest = r; axis < rank; rest /= map.box[axis++]) {
      const long index = (long)origin[axis] + rest % map.box[axis];
      inside &= index >= 0 && index < map.extents[axis];
      offset += index * map.byte_strides[axis];
    }
    for (int byte = 0; byte < row; byte += 16) {
      const long column = (long)origin[0] * map.element_bytes + byte;
      const long left = map.extents[0] * map.element_bytes - column;
      const int bytes = !inside || column < 0 || left <= 0 ? 0 : left < 16 ? left : 16;
      const Address shared = tile + (int)(emu::swizzled(start + r * row + byte, width) - start);
      visit(shared, Address{&map.tensor, offset + (column >> map.is_padded)}, bytes >> map.is_padded);
    }
  }
}

static inline void load(Address tile, const TensorMap& map, Address barrier, int rank, const int* origin) {
  const emu::Operation load = emu::start("a TMA load", emu::kAsyncProxy);
  int total = map.element_bytes;
  for (int axis = 0; axis < map.rank; ++axis) total *= map.box[axis];
  emu::mbarrier_attach(barrier, load, total >> map.is_padded);
  walk(map, rank, origin, tile, [=](Address shared, Address global, int bytes) {
    char piece[16] = {};
    if (bytes) emu::read(piece, global, bytes, 16 >> map.is_padded, load);
    emu::write(shared, piece, 16, 16, load);
  });
}

static inline void multicast(Address tile, const TensorMap& map, Address barrier, int blocks, int rank,
                             const int* origin) {
  if (!blocks) emu::fail("a TMA multicast goes to no block");
  for (int block = 0; block < 16; ++block)
    if (blocks >> block & 1) load(emu::in_block(tile, block), map, emu::in_block(barrier, block), rank, origin);
}

static inline void add(Address to, const char* terms, emu::Type type, emu::Operation by) {
  const int size = emu::bits_of(type) / 8;
  for (int at = 0; at < 16; at += size) {
    void* place = emu::update(to + at, size, size, by);
    emu::Bits old = 0, term = 0;
    __builtin_memcpy(&old, place, size), __builtin_memcpy(&term, terms + at, size);
    const emu::Bits sum = emu::encode(type, emu::decode(type, old) + emu::decode(type, term));
    __builtin_memcpy(place, &sum, size);
  }
}

// Its reads may be waited for apart from its writes, so each is an operation. With a type, it adds.
static inline void store(Address tile, const TensorMap& map, int type, int rank, const int* origin) {
  const emu::Operation reads = emu::start("a TMA store", emu::kAsyncProxy), writes = emu::start("a TMA store");
  for (int axis = 0; axis < rank; ++axis)
    if (origin[axis] < 0) emu::fail("a TMA store starts at the negative coordinate %d", origin[axis]);
  walk(map, rank, origin, tile, [&](Address shared, Address global, int bytes) {
    char piece[16];
    emu::read(piece, shared, 16, 16, reads);
    if (bytes % 16) emu::fail("a TMA store meets the end of a row within 16 bytes, all of which the hardware writes");
    if (bytes) type < 0 ? emu::write(global, piece, bytes, 16, writes) : add(global, piece, emu::Type(type), writes);
  });
  emu::enqueue("TMA reads", reads);
  emu::enqueue("TMA writes", writes);
}

}  // namespace tma_model
""",
)


def _copy(head: str, rank: int, ptx: str, operands: list[str], model: str) -> DeviceFunction:
    """Defines a TMA copy. In `ptx`, %0 is the tile, BOX stands for [map, {coordinates}], and `operands` start at %2."""
    if not 1 <= rank <= 5:
        raise ValueError(f"TMA copies have 1 to 5 dimensions, not {rank}")
    names = [f"c{axis}" for axis in range(rank)]
    box = f"[%1, {{{', '.join(f'%{2 + len(operands) + axis}' for axis in range(rank))}}}]"
    inputs = ['"r"(shared_address(tile))', '"l"(&map)', *operands, *(f'"r"({name})' for name in names)]
    return _define(
        f"void {head}, {', '.join(f'int {name}' for name in names)})",
        f'asm volatile("{ptx.replace("BOX", box)};"\n  :: {", ".join(inputs)} : "memory");',
        f"const int origin[] = {{{', '.join(names)}}};\ntma_model::{model}, {rank}, origin);",
        [TENSOR_MAP, SHARED_ADDRESS, _MODEL],
    )


def tma_load(rank: int, eviction: str | None = None, space: str = "cluster", multicast: bool = False) -> DeviceFunction:
    """(tile, map, barrier, coordinates...) the barrier counts the whole box's bytes, even those outside the tensor

    With the space "pair" (Blackwell's cta_group::2), the bytes count on rank 0's barrier in a cluster of two.
    """
    name = f"tma_load{'_multicast' * multicast}_{rank}d" + (f"_{eviction}" if eviction else "")
    ptx = f"cp.async.bulk.tensor.{rank}d.shared::{space}.global.mbarrier::complete_tx::bytes"
    operands, model = ['"r"(shared_address(barrier))'], "load(tile, map, barrier"
    if space == "pair":  # bit 24 of a shared address selects the CTA of the pair; clearing it selects rank 0
        name, ptx = f"{name}_pair", ptx.replace("shared::pair", "cta_group::2.shared::cluster")
        operands, model = ['"r"(shared_address(barrier) & 0xfeffffff)'], "load(tile, map, emu::in_block(barrier, 0)"
    if multicast:
        ptx += ".multicast::cluster"
        operands.append('"h"((unsigned short)blocks)')
    if eviction:
        ptx += ".L2::cache_hint"
        operands.append(f'"l"({_POLICIES[eviction]:#x}ull)')
    ptx += " [%0], BOX, [%2]" + "".join(f", %{2 + number}" for number in range(1, len(operands)))
    head = f"{name}(Address tile, const TensorMap& map, Address barrier{', int blocks' * multicast}"
    return _copy(head, rank, ptx, operands, "multicast(tile, map, barrier, blocks" if multicast else model)


def tma_load_multicast(rank: int, eviction: str | None = None) -> DeviceFunction:
    """(tile, map, barrier, mask of blocks, coordinates...) acts as a `tma_load` in each block of the mask"""
    return tma_load(rank, eviction, multicast=True)


def tma_prefetch(rank: int) -> DeviceFunction:
    """(map, coordinates...) starts to fetch a box into the L2 cache"""
    names = [f"c{axis}" for axis in range(rank)]
    ptx = f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global [%0, {{{', '.join(f'%{1 + n}' for n in range(rank))}}}];"
    inputs = ", ".join(['"l"(&map)', *(f'"r"({name})' for name in names)])
    head = f"void tma_prefetch_{rank}d(const TensorMap& map, {', '.join(f'int {name}' for name in names)})"
    return _define(head, f'asm volatile("{ptx}"\n  :: {inputs});', "", [TENSOR_MAP])


def tma_store(rank: int) -> DeviceFunction:
    """(tile, map, coordinates...)"""
    ptx = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group BOX, [%0]"
    return _copy(f"tma_store_{rank}d(Address tile, const TensorMap& map", rank, ptx, [], "store(tile, map, -1")


def tma_add(rank: int, dtype: str) -> DeviceFunction:
    """(tile, map, coordinates...) a store that adds each element atomically. The map's element must be `dtype`"""
    ptx = f"cp.reduce.async.bulk.tensor.{rank}d.global.shared::cta.add.bulk_group BOX, [%0]"
    head = f"tma_add_{dtype}_{rank}d(Address tile, const TensorMap& map"
    return _copy(head, rank, ptx, [], f"store(tile, map, {emulator_type(dtype)}")


def tma_store_wait(pending: int, read_only: bool) -> DeviceFunction:
    """() waits for all store groups but the newest `pending`; if `read_only`, only until their source has been read"""
    queues = ["TMA reads"] if read_only else ["TMA reads", "TMA writes"]
    return without_operands(
        f"tma_store_wait{'_read' * read_only}_{pending}",
        f"cp.async.bulk.wait_group{'.read' * read_only} {pending}",
        "\n".join(f'emu::wait("{queue}", {pending});' for queue in queues),
    )


def fence_proxy_async(space: str = "shared") -> DeviceFunction:
    """() orders ordinary accesses to shared memory, or to "all" memory, before those of TMA and the tensor cores"""
    if space == "all":
        return without_operands("fence_proxy_async_all", "fence.proxy.async", "emu::fence_proxy();")
    if space != "shared":
        raise ValueError(f'a proxy fence is for "shared" or "all" memory, not {space!r}')
    return without_operands("fence_proxy_async", "fence.proxy.async.shared::cta", "emu::fence_proxy();")


# () closes a group of this thread's stores
_COMMIT = without_operands(
    "tma_store_commit", "cp.async.bulk.commit_group", 'emu::commit("TMA reads");\nemu::commit("TMA writes");'
)
_PREFETCH = _define(
    "void tma_prefetch_map(const TensorMap& map)",
    'asm volatile("prefetch.tensormap [%0];" :: "l"(&map));',
    "",
    [TENSOR_MAP],
)

INSTRUCTIONS = by_name(
    tma_load,
    tma_load_multicast,
    tma_prefetch,
    tma_store,
    tma_add,
    _COMMIT,
    tma_store_wait,
    _PREFETCH,
    fence_proxy_async,
)
