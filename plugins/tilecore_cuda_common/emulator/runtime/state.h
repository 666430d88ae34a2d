// The state of a launch, shared by the parts of the runtime.
#pragma once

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

namespace emu {

constexpr int kPoison = 0xff;  // NaN in every float type that has one

struct Block;
struct Thread;

// ---- The race detector's memory

enum Kind : uint8_t { kRead = 0, kWrite = 1, kAtomic = 2, kUnchanging = 4 };

// Accesses to one 4-byte word that some lanes of a warp made at the same moment, or that an operation made.
struct Record {
  unsigned next, block;
  unsigned lanes;  // none for an operation
  unsigned time;   // or the operation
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

// Shared memory, or a plugin's.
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
  unsigned block, thread;
  Operation* pipeline;  // where the newest operation of its pipeline is kept
  Operation previous = 0, next = 0;
  bool complete = false;
  Block* holds = nullptr;         // whose memory it uses
  std::vector<Moment> witnesses;  // to know any one of these is to know that it is complete
};

// ---- Synchronisation

struct Barrier {
  int arrived = 0, expected = 0;
  unsigned warps = 0;
  Meeting meeting;
  std::vector<Thread*> waiting;
};

struct MBarrier {
  struct Completion {
    Operation operation;
    int bytes, arrivals;
  };
  std::string name;  // as in full[2]
  Block* block;
  Thread* initialiser;
  unsigned agent;
  int count, pending;
  long bytes = 0;
  unsigned phase = 0;
  bool fenced = false;
  int late_arrivals = 0;
  std::deque<Completion> completions;
  Meeting meeting;
  Clock published;
  std::vector<Thread*> waiting;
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
  Operation last_arrival = 0;  // of mbarrier_arrive_after
};

// ---- Threads, blocks and the launch

struct Thread {
  Fiber fiber;
  Block* block;
  unsigned index;
  unsigned time = 1;
  Clock clock;
  const Times* block_times = nullptr;  // the clock's row for the thread's own block
  unsigned register_fences = 0;
  Clock fenced_clock;  // what it knew at its latest mbarrier_init_fence, and its moment then
  unsigned fenced_time = 0;
  unsigned cluster_arrivals = 0, cluster_waits = 0;
  Operation known_complete[8] = {};
  std::vector<Queue> queues;
  int line = 0;
  const char* waits_at = nullptr;
  Address waits_on = {};  // an mbarrier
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
  Clock published;     // by its latest phase
};

struct PluginState {
  std::vector<char> bytes;
  void (*at_exit)(void*);
};

// The latest time that a peer's thread reached a block's shared memory.
struct Visit {
  Moment moment;
  int line;
  unsigned cluster_arrivals;  // that it had made
};

struct Block {
  ~Block();
  unsigned number;
  Dim index;
  int rank, live;
  Cluster* cluster;
  char* stacks;
  std::vector<Thread> threads;
  std::vector<std::vector<unsigned>> proxy_fences;  // by thread: the moments that ended with one
  std::unique_ptr<Memory> shared;
  std::map<std::string, std::unique_ptr<Memory>> memories;
  std::map<std::string, PluginState> states;
  std::map<std::pair<std::string, int>, Operation> pipelines;
  std::vector<Operation> operations;  // that use its memory
  Barrier barriers[16];
  std::deque<MBarrier> mbarriers;
  std::unordered_map<uint64_t, Rendezvous> rendezvous;
  std::map<Thread*, Visit> visitors;
  unsigned cluster_waits = 0;  // the most that any of its threads has finished
  Meeting exits;
};

// Mirrored by ctypes in emulation.py.
struct Launch {
  void (*enter)(void* const*);
  void* const* arguments;
  Dim grid, cluster;
  unsigned threads, cooperative, seed;
  long shared_bytes, local_bytes;
};

struct State {
  Launch launch;
  Fiber scheduler;
  std::mt19937 random;
  std::deque<Thread*> ready;
  std::vector<std::unique_ptr<Cluster>> clusters;
  unsigned long started_clusters = 0;
  std::vector<char*> spare_stacks;
  Barrier grid_barrier;
  std::deque<OperationState> operations{1};
  Shadow shadow;  // of global memory
  std::unordered_map<uintptr_t, std::vector<Word>> pages;
  uintptr_t last_page = -1;
  Word* last_words = nullptr;
  std::unordered_map<const char*, Meeting> releases;  // by the address of the atomic
  unsigned long changes = 0, polls = 0;               // of global memory; and atomics since the last of those
  std::string failure;
};

extern State* state;
extern Thread* self;

inline Moment Thread::moment() const { return {block->number, index, time}; }

inline void Thread::release(Meeting& meeting) {
  meeting.add(clock, moment());
  ++time;
}

inline void Thread::acquire(const Clock& other) {
  clock = join(clock, other);
  block_times = times_of(clock, block->number);
}

inline bool knows(Moment moment) {
  if (moment.block != self->block->number) return knows(self->clock, moment);
  return moment.agent == self->index || time_in(self->block_times, moment.agent) >= moment.time;
}

std::string text(const char* format, ...) __attribute__((format(printf, 1, 2)));
std::string describe_thread(unsigned block, unsigned thread);
std::string describe_mbarrier(Address address);
std::string describe_place(Address address);
void park(const char* where);
void wake(std::vector<Thread*>& threads);
void poll();
void pass(Barrier& barrier);
void leave_cluster();
bool knows_complete(Operation operation);
void witness(Operation operation, Moment moment);
char* access(Address address, long bytes, int alignment, int kind, Operation by = 0, const void* data = nullptr);

}  // namespace emu
