// The API for models: the host functions that stand in for device instructions. docs/emulator.md has examples.
//
// Every kernel includes this, so it includes nothing itself: the standard library would triple the time to compile.
#pragma once

namespace emu {

typedef unsigned long long Bits;

// ---- The running thread

struct Dim {
  unsigned x, y, z;
};
struct Now {
  Dim thread, block, block_size, grid_size;
  int line;  // of the generated source
};
extern Now now;

inline int lane(int lanes = 32) { return now.thread.x % lanes; }
int cluster_rank();
int cluster_size();
// Cancels a cluster that has not started, and gives its first block. It may return false even if such a cluster exists.
bool cancel_cluster(Dim* first_block);

// Stops the launch with a report on the user's line. The format is printf's.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// Zeroed bytes that live as long as the block, shared by its threads under `name`. `rank` selects another block's.
void* block_state(const char* name, long bytes, void (*at_exit)(void*) = nullptr, int rank = -1);

// ---- Memory

enum Space { kReadOnly, kGlobal, kBlock, kLocal };

// A separate namespace, so that argument-dependent lookup does not find emu::read in a call of a model's own `read`.
namespace arguments {

struct Array {
  char* data;
  long bytes;
  int name;  // the line that declares it, or below zero for a tensor
  int element_bytes;
  Space space;
  void* owner;       // for the runtime: the Memory or Thread that owns the array
  unsigned* stamps;  // for the runtime: one for each element of a local array
};

// A model's counterpart of a device pointer.
struct Address {
  const Array* array;
  long offset;
  Address operator+(long bytes) const { return {array, offset + bytes}; }
};

// The arguments of cuTensorMapEncodeTiled, innermost dimension first.
struct TensorMap {
  Array tensor;
  long extents[5], byte_strides[5];
  int box[5];
  int rank, element_bytes, swizzle_bytes;
  int is_padded;  // its elements have 4 bits, and a load leaves 8 bytes free after every 16 of them
};

}  // namespace arguments
using arguments::Address, arguments::Array, arguments::TensorMap;

// The name of the buffer at this address, for use in a report.
const char* name_of(Address address);
void check(Address address, long bytes, int alignment);

unsigned shared_address(Address address);  // what cvta.to.shared gives
Address shared_at(unsigned address);
Address in_block(Address shared, int rank);  // the same place in another block of the cluster

// A plugin's own per-block memory, such as tensor memory. It starts out poisoned, and is checked for races.
Address block_memory(const char* name, long bytes, int rank = -1);

// The id of an asynchronous operation. As `by`, zero means that the running thread makes the access itself.
typedef unsigned Operation;

// Each of these checks bounds, alignment and ordering.
void read(void* into, Address from, long bytes, int alignment = 1, Operation by = 0);
void write(Address to, const void* from, long bytes, int alignment = 1, Operation by = 0);
// Returns a pointer for a read-modify-write. In shared or global memory, that counts as a relaxed atomic.
void* update(Address at, long bytes, int alignment = 1, Operation by = 0);

// These take an element of `bits` bits, which lies `shift` bits (0 or 4) above the address.
enum Order { kRelaxed = 0, kAcquire = 1, kRelease = 2, kAcquireRelease = 3 };
Bits atomic(Address at, int shift, int bits, Order order, Bits (*combine)(Bits old, Bits operand), Bits operand);
Bits read_nibble(Address at, int shift);
void write_nibble(Address at, int shift, Bits value);

// ---- Asynchronous operations
//
// An operation makes its accesses when it starts, but a thread must treat them as in flight until it knows that the
// operation is complete: by waiting, or by synchronising with a thread that has. An earlier conflicting access is a
// race.

enum Rules {
  kAsyncProxy = 1,       // earlier ordinary accesses to its shared memory need a fence_proxy() before it
  kRegisterFence = 2,    // ordinary accesses to registers need fence_registers() before it uses them
  kMayOutliveBlock = 4,  // the block need not wait for it before it exits
};

// Starts an operation. Within one pipeline of the block (a name and a number), operations complete in order. Operations
// of a pipeline that also have the same `form` run in order, and so do not race with each other.
Operation start(const char* what, int rules = 0, const char* pipeline = nullptr, int number = 0, Bits form = 0);

// Commit groups, as for cp.async. Each thread has its own queues. `wait` completes all but the `pending` newest groups.
void enqueue(const char* queue, Operation operation);
void commit(const char* queue);
void wait(const char* queue, int pending);

void fence_proxy();
void fence_registers();
// How many acquires and releases the running thread has made. A model uses the counts to check its own fences.
unsigned acquisitions();
unsigned releases();

// ---- Collectives, which exchange values and order no memory

// Waits for the `members` of this warp (threads = the target's warp size, or 32) or for the whole warpgroup
// (threads = 128). The last thread to arrive calls `run` with every thread's `mine`, indexed by lane. The pointer is
// null for a lane that takes no part.
void gather(const char* what, int threads, Bits members, void* mine, void (*run)(void* const*));

template <class Lane, class Run>
void collective(const char* what, int threads, Lane& mine, Run run, Bits members = ~0ull) {
  static void (*typed)(Lane* const*);
  typed = run;
  gather(what, threads, members, &mine, [](void* const* all) { typed((Lane* const*)all); });
}

Bits shuffle(Bits members, Bits value, int source_lane, int lanes = 32);
unsigned match(unsigned members, Bits value);  // the mask of the members that pass the same value
unsigned active_lanes();                       // the mask of the lanes that reach this line together
void yield();                                  // lets the other threads run

// ---- Barriers, which order memory

void sync_warp(Bits members, int lanes = 32);
void barrier(int number, int threads, bool waits);  // threads = 0 is the whole block
void sync_cluster();
// The two halves of sync_cluster. A relaxed arrival releases only accesses before the latest mbarrier_init_fence().
void cluster_arrive(bool relaxed);
void cluster_wait();
void sync_grid();

void mbarrier_init(Address barrier, int count);
void mbarrier_init_fence();
void mbarrier_arrive(Address barrier, int expected_bytes = 0);
void mbarrier_expect(Address barrier, int bytes);  // without arriving
void mbarrier_wait(Address barrier, int parity);
// When the operation completes, the barrier gets these bytes and arrivals. The emulator completes it as late as it can.
void mbarrier_attach(Address barrier, Operation operation, int bytes, int arrivals = 0);
// Arrives once every operation that this thread has put in the queue is complete. It empties the queue.
void mbarrier_attach_queue(Address barrier, const char* queue);
// The same, but the queue keeps its groups, and the arrival also releases the thread's earlier accesses.
void mbarrier_arrive_after(Address barrier, const char* queue);
// Like mbarrier_attach, but it also releases the thread's earlier accesses to those who wait, as tcgen05.commit does.
void mbarrier_answer(Address barrier, Operation operation, int bytes, int arrivals);

// ---- Numbers

enum Type {
  kFloat4, kFloat8E4M3, kFloat8E5M2, kFloat16, kBFloat16, kTFloat32, kFloat32, kFloat64,
  kInt8, kUInt8, kInt32, kUInt32, kInt64, kUInt64, kFloat8E4M3Fnuz, kFloat8E5M2Fnuz,
};

int bits_of(Type type);
double decode(Type type, Bits bits);
Bits encode(Type type, double value);  // rounds to nearest even; 8- and 4-bit floats saturate, integers wrap

// One of "add", "sub", "mul", "div", "sqrt" and "fma", in the mode "rn", "rz", "ru" or "rd".
float rounded(const char* operation, const char* mode, float a, float b, float c);
double rounded(const char* operation, const char* mode, double a, double b, double c);

// c[m][n] += a[m][k] * b[n][k], all row-major.
void multiply(int m, int n, int k, const double* a, const double* b, double* c);

// The address of a byte after swizzling with a `width`-byte pattern. A width of 16 means no swizzle.
inline unsigned swizzled(unsigned address, int width) { return address ^ (address >> 7 & (width / 16 - 1)) << 4; }

}  // namespace emu
