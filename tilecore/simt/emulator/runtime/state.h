// The state of a launch, shared by the parts of the runtime.
#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <random>
#include <string>
#include <unordered_map>

#include "../include/emulator.h"
#include "clock.h"
#include "fiber.h"
#include "order.h"

namespace emu {

constexpr int kPoison = 0xff;  // NaN in every float type that has one

struct Block;
struct MBarrier;
struct Thread;

// ---- The race detector's memory

enum Kind : uint8_t { kRead = 0, kWrite = 1, kAtomic = 2, kUnchanging = 4 };

// Accesses to one 4-byte word that some lanes of a warp made at the same moment, or that an operation made.
struct Record {
  unsigned next, block;
  unsigned lanes;  // a mask of the warp's lanes; 0 for an operation
  unsigned time;   // the lanes' time, or the operation's id
  int line;
  uint16_t warp;
  uint8_t nibbles, kind;
};

struct Word {
  unsigned writes, reads;  // lists of records, newest first
};

struct Shadow {
  std::vector<Record> records{1};
  unsigned unused = 0;
};

// A block's shared memory, or a plugin's per-block memory, with its race records.
struct Memory {
  Memory(Block* block, const char* name, long bytes);
  ~Memory() { free(all.data), free(words); }
  Block* block;
  const char* name;
  Array all;
  Word* words;
  Shadow shadow;
};

struct OperationState {
  const char* what;
  int rules, line;
  unsigned block, thread, time;
  unsigned started;     // by State::serial, as is `completed`
  Operation* pipeline;  // where the newest operation of its pipeline is kept
  Bits form;
  Operation previous = 0, next = 0;
  bool complete = false, is_uncommitted = false;
  unsigned completed = 0;
  MBarrier* barrier = nullptr;    // the mbarrier on which it completes
  Block* holds = nullptr;         // the block whose memory it uses
  std::vector<Moment> witnesses;  // a thread that knows any one of these moments knows that it is complete
};

// ---- Synchronisation

struct Barrier {
  int arrived = 0, expected = 0;
  std::bitset<1024 / 8> warps;  // those that have arrived
  Progress order;
  Meeting meeting;
  std::vector<Thread*> waiting;
};

// What some lanes of one warp did to an mbarrier in one phase, at one line.
struct Arrival {
  Thread* thread;  // the first of those lanes
  unsigned lanes;
  int count;
  unsigned signal;  // the warp's signal count for this arrival (see order.h)
  int line;
};

// A warp's wait until an mbarrier has completed some number of phases.
struct Look {
  Thread* thread;  // the warp's first thread to wait
  unsigned phases, lanes;
  unsigned signal;  // the warp's first signal after the wait passed
  int line;
  bool waits_for_nothing;  // the warp was already ordered after those phases
};

struct MBarrier {
  struct Completion {
    Operation operation;
    int bytes, arrivals;
  };
  std::string name;  // as in full[2]
  Block* block;
  Thread* initialiser;
  unsigned agent, id;  // its index in a Clock, and in a Progress
  int count, pending;
  long bytes = 0;
  unsigned phase = 0;
  bool fenced = false;
  int late_arrivals = 0;
  std::deque<Completion> completions;
  Meeting meeting;
  Clock published;
  std::vector<Thread*> waiting;

  // The rest is for phases.cpp, which counts an operation's arrival when it is issued.
  Progress arrived, arriving, order;  // what precedes: any arrival, the current phase's end, the previous phase's end
  unsigned long arrivals = 0;
  mutable std::vector<Arrival> recent[4];
  std::vector<Arrival> expectations;
  std::vector<std::array<Look, 2>> looks;  // by warp and parity
  unsigned most_awaited = 0;
  std::string doubt;  // the report of a possible extra arrival, made only if a thread waits

  std::vector<Arrival>& arrivals_in(unsigned phase) const { return recent[phase % std::size(recent)]; }
};

// A thread's arrival in a phase of an mbarrier, or its wait for that many phases. The latest are kept for reports.
constexpr unsigned kEventsKept = 32;
struct Event {
  const MBarrier* barrier;
  unsigned phases;
  bool is_wait, is_repeated;
  int line;
  unsigned time, serial;

  bool is_idle() const { return is_repeated || !phases; }
};

// A fence: the thread's time and clock when it ran the fence.
struct Fence {
  unsigned time;
  Clock clock;
};

// Identifies the threads of a collective: a number for their warp or warpgroup, and the mask of their lanes.
typedef std::pair<unsigned, Bits> Group;
struct GroupHash {
  size_t operator()(const Group& group) const noexcept { return group.second * 2053 + group.first; }
};

struct Rendezvous {
  const char* what;
  int line;
  std::vector<Thread*> threads;
  void* lanes[128];
};

struct Queue {
  const char* name;
  std::vector<Operation> open;
  std::deque<std::vector<Operation>> groups;
  Operation last_arrival = 0;  // the latest operation that mbarrier_arrive_after made
};

// ---- Threads, blocks and the launch

struct Thread {
  Fiber fiber;
  Block* block;
  Warp* warp;
  unsigned index;
  unsigned time = 1;
  Clock clock;
  const Times* block_times = nullptr;  // the clock's row for the thread's own block
  unsigned register_fences = 0, acquisitions = 0, releases = 0;
  Fence init_fence = {};  // its latest mbarrier_init_fence
  std::vector<Fence> proxy_fences;
  std::vector<Event> events;
  unsigned cluster_arrivals = 0, cluster_waits = 0;
  Operation known_complete[8] = {};
  std::vector<Queue> queues;
  int line = 0;
  const char* waits_at = nullptr;
  const MBarrier* waits_on = nullptr;
  bool exited = false;
  unsigned long changes_seen = -1;

  Moment moment() const;
  void release(Meeting& meeting);
  void acquire(const Clock& other);
};

struct Cluster {
  std::vector<std::unique_ptr<Block>> blocks;
  int live = 0;
  Barrier barrier;
  unsigned phase = 0;  // of the barrier
  Clock published;     // the clock that the barrier's latest phase released
  unsigned mbarriers = 0;
  Progress through_memory;  // what precedes any atomic or grid barrier so far
};

struct PluginState {
  std::vector<char> bytes;
  void (*at_exit)(void*);
};

// The latest access to a block's shared memory by one thread of another block in the cluster.
struct Visit {
  Moment moment;
  int line;
  unsigned cluster_arrivals;  // how often that thread had arrived at the cluster barrier
};

struct Block {
  ~Block();
  unsigned number;
  Dim index;
  int rank, live;
  Cluster* cluster;
  char* stacks;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::unique_ptr<Memory> shared;
  std::map<std::string, std::unique_ptr<Memory>> memories;
  std::map<std::string, PluginState> states;
  std::map<std::pair<std::string, int>, Operation> pipelines;
  std::vector<Operation> operations;  // that use its memory
  Barrier barriers[16];
  std::deque<MBarrier> mbarriers;
  std::unordered_map<Group, Rendezvous, GroupHash> rendezvous;
  std::map<Thread*, Visit> visitors;
  unsigned cluster_waits = 0;  // the most that any of its threads has finished
  Meeting exits;
};

// Mirrored by ctypes in emulation.py.
struct Launch {
  void (*enter)(void* const*);
  void* const* arguments;
  Dim grid, cluster;
  unsigned threads, cooperative, seed, warp_size;
  long shared_bytes, local_bytes;
};

struct State {
  Launch launch;
  Fiber scheduler;
  std::mt19937 random;
  std::deque<Thread*> ready;
  std::vector<std::unique_ptr<Cluster>> clusters;
  unsigned long started_clusters = 0, cancellations = 0;
  std::vector<char*> spare_stacks;
  Barrier grid_barrier;
  std::deque<OperationState> operations{1};
  Shadow shadow;  // of global memory
  std::unordered_map<uintptr_t, std::vector<Word>> pages;
  uintptr_t last_page = -1;
  Word* last_words = nullptr;
  std::unordered_map<const char*, Meeting> releases;  // by the address of the atomic
  unsigned long changes = 0, polls = 0;               // changes to memory or thread exits; polls since the last change
  unsigned serial = 0;                                // counts events, as this run happens to order them
  Operation fenced_for = 0;                           // the last argument of behind_proxy_fences, and its result
  Clock fenced;
  std::string lapping;  // the first report of a waiter that can be lapped
  std::string failure;
  long ticks_left = 0;  // until the scheduler next checks its time slice
};

extern State* state;
extern Thread* self;

inline Moment Thread::moment() const { return {block->number, index, time}; }

inline void Thread::release(Meeting& meeting) {
  meeting.add(clock, moment());
  ++time, ++releases;
}

inline void Thread::acquire(const Clock& other) {
  clock = join(clock, other), ++acquisitions;
  block_times = times_of(clock, block->number);
}

inline bool knows(Moment moment) {
  if (moment.block != self->block->number) return knows(self->clock, moment);
  return moment.agent == self->index || time_in(self->block_times, moment.agent) >= moment.time;
}

// ---- Running

Dim block_index(unsigned long number);
Block* block_of_rank(int rank);  // a negative rank means the running thread's block
void park(const char* where);
void wake(std::vector<Thread*>& threads);
void poll();
void pass(Barrier& barrier);
void leave_cluster();
void order_through_memory();
Queue& queue_named(const char* name);
bool knows_complete(Operation operation);
void witness(Operation operation, Moment moment);
const Clock& behind_proxy_fences(Operation by);  // the accesses that a fence orders before the operation being started
char* access(Address address, long bytes, int alignment, int kind, Operation by = 0, const void* data = nullptr);

void note_arrival(MBarrier& barrier);
void note_expectation(MBarrier& barrier);
Look& note_wait(MBarrier& barrier, unsigned phases);
void check_no_waiter_is_lapped(const MBarrier& barrier);

// ---- Reporting. These are marked cold, so they are optimised for size and compile faster.

#define EMU_COLD __attribute__((cold, noinline))

// One of the two accesses of a race. The thread is null if it is in another cluster.
struct Side {
  const Thread* thread;
  Operation operation;
  unsigned time;
  bool writes;
};

[[noreturn]] EMU_COLD void stop(const std::string& report);
EMU_COLD std::string text(const char* format, ...) __attribute__((format(printf, 1, 2)));
EMU_COLD std::string capitalised(std::string words);
EMU_COLD std::string at_line(unsigned block, unsigned thread, int line);
EMU_COLD std::string at_line(const Thread& thread, int line);
EMU_COLD std::string here();
EMU_COLD std::string describe_block(unsigned block);
EMU_COLD std::string describe_threads(const std::vector<bool>& members);
EMU_COLD std::string describe_place(Address address);
EMU_COLD std::string describe_arrivals(const MBarrier& barrier, unsigned phase);
EMU_COLD std::string describe_surplus_arrival(const MBarrier& barrier);
EMU_COLD std::string describe_deadlock();
EMU_COLD std::string because(const std::string& cause);
EMU_COLD std::string blame_parity(const Thread& thread, const Event& wait);
EMU_COLD std::string cause_of_race(const Side& earlier, const Side& later, bool is_shared, bool was_written);
EMU_COLD const Event* latest_wait(const Thread& thread, unsigned time, const MBarrier* on = nullptr);

}  // namespace emu
