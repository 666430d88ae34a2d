// Runs a launch. Each thread is a fiber that runs until it has to wait, and clusters normally run one after another.
#include <sys/mman.h>

#include <chrono>
#include <numeric>

#include "state.h"

namespace emu {

Now now;
State* state;
Thread* self;

// A thread that polls memory may be waiting for a block that has not started.
constexpr unsigned long kPollsBeforeAnotherCluster = 4096, kMostClusters = 256, kPollsBeforeDeadlock = 1 << 23;
constexpr long kTicksBetweenLooks = 1 << 14;
constexpr std::chrono::milliseconds kTimeSlice(100);

static Dim coordinates(unsigned long number, Dim size) {
  return {unsigned(number % size.x), unsigned(number / size.x % size.y), unsigned(number / size.x / size.y)};
}

static unsigned long volume(Dim size) { return 1ul * size.x * size.y * size.z; }

// Blocks are numbered cluster by cluster.
Dim block_index(unsigned long number) {
  Dim grid = state->launch.grid, size = state->launch.cluster;
  Dim outer = coordinates(number / volume(size), {grid.x / size.x, grid.y / size.y, grid.z / size.z});
  Dim inner = coordinates(number % volume(size), size);
  return {outer.x * size.x + inner.x, outer.y * size.y + inner.y, outer.z * size.z + inner.z};
}

int cluster_rank() { return self->block->rank; }
int cluster_size() { return volume(state->launch.cluster); }

Block* block_of_rank(int rank) {
  if (rank >= cluster_size()) fail("a cluster of %d blocks has no block %d", cluster_size(), rank);
  return rank < 0 ? self->block : self->block->cluster->blocks[rank].get();
}

// A GPU promises no launch order, so with a seed, clusters start in the order 1, 0, 3, 2, ...
static unsigned long next_cluster() {
  const unsigned long next = state->started_clusters;
  return state->launch.seed && (next ^ 1) < volume(state->launch.grid) / cluster_size() ? next ^ 1 : next;
}

// Every third attempt fails, so that a program sees both outcomes, and other clusters get to start too.
bool cancel_cluster(Dim* first_block) {
  const unsigned long first = next_cluster() * cluster_size();
  const bool all_started = state->started_clusters * cluster_size() == volume(state->launch.grid);
  if (++state->cancellations % 3 == 0 || all_started) return false;
  *first_block = block_index(first), ++state->started_clusters;
  return true;
}

void* block_state(const char* name, long bytes, void (*at_exit)(void*), int rank) {
  PluginState& found = block_of_rank(rank)->states[name];
  if (found.bytes.empty()) found = {std::vector<char>(bytes), at_exit};
  return found.bytes.data();
}

void park(const char* where) {
  self->waits_at = where;
  self->line = now.line;
  self->fiber.switch_to(state->scheduler);
}

void wake(std::vector<Thread*>& threads) {
  if (state->launch.seed && state->random() % 2) std::reverse(threads.begin(), threads.end());
  for (Thread* thread : threads)
    if (thread != self) state->ready.push_back(thread);
  threads.clear();
}

// Called for an atomic that changed nothing. A second one with no change in between is a spin, so the thread yields.
void poll() {
  if (self->changes_seen != state->changes) {
    self->changes_seen = state->changes;
    return;
  }
  if (++state->polls > kPollsBeforeDeadlock) fail("deadlock: an atomic polls memory that no thread changes");
  state->ready.push_back(self);
  park("an atomic");
}

void yield() {
  state->ready.push_back(self);
  park("a sleep");
}

// Yields now and then so the scheduler can check its time slice. The same thread resumes, so runs are repeatable.
void tick() {
  if (--state->ticks_left > 0) return;
  state->ready.push_front(self);
  park("a loop");
}

static void check_block_exit(Block& block) {
  for (Operation operation : block.operations) {
    const OperationState& it = state->operations[operation];
    if (it.complete || it.rules & kMayOutliveBlock) continue;
    stop(text("the block exits while %s still uses its memory: a wait is missing", it.what) +
         (it.barrier ? " on " + it.barrier->name : "") + at_line(it.block, it.thread, it.line));
  }
  for (auto& [thread, visit] : block.visitors)
    if (block.cluster_waits <= visit.cluster_arrivals && !knows(block.exits.publish(), visit.moment))
      stop(describe_block(block.number) + " may exit before a peer reaches its shared memory: " +
           "a cluster barrier is missing" + at_line(*thread, visit.line));
  for (auto& [name, plugin] : block.states)
    if (plugin.at_exit) plugin.at_exit(plugin.bytes.data());
}

static void thread_main() {
  state->launch.enter(state->launch.arguments);
  Block& block = *self->block;
  self->exited = true;
  ++state->changes, state->polls = 0;
  if (cluster_size() > 1) block.exits.add(self->clock, self->moment());
  leave_cluster();
  if (--block.live == 0) check_block_exit(block);
  self->fiber.switch_to(state->scheduler);
}

// The extra 320 bytes stagger the stack tops across the CPU's cache sets.
static long stack_bytes() { return (state->launch.local_bytes + 4095) / 4096 * 4096 + 256 * 1024 + 320; }

static char* new_stacks() {
  if (!state->spare_stacks.empty()) {
    char* stacks = state->spare_stacks.back();
    state->spare_stacks.pop_back();
    return stacks;
  }
  void* stacks = mmap(nullptr, stack_bytes() * state->launch.threads, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stacks == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_NOHUGEPAGE
  madvise(stacks, stack_bytes() * state->launch.threads, MADV_NOHUGEPAGE);  // a thread touches a page or two
#endif
  return (char*)stacks;
}

Block::~Block() {
  if (stacks) state->spare_stacks.push_back(stacks);
}

static void start_cluster() {
  const Launch& launch = state->launch;
  Cluster& cluster = *state->clusters.emplace_back(new Cluster);
  std::vector<std::vector<Thread*>> warps;
  for (int rank = 0; rank < cluster_size(); ++rank) {
    Block& block = *cluster.blocks.emplace_back(new Block{});
    block.number = next_cluster() * cluster_size() + rank;
    block.index = block_index(block.number);
    block.rank = rank;
    block.cluster = &cluster;
    cluster.live += block.live = launch.threads;
    block.stacks = new_stacks();
    block.shared.reset(new Memory(&block, nullptr, launch.shared_bytes));
    block.threads.resize(launch.threads);
    block.warps.resize((launch.threads + 31) / 32);
    for (unsigned i = 0; i < launch.threads; ++i) {
      Thread& thread = block.threads[i];
      thread.block = &block;
      thread.index = i;
      thread.warp = &block.warps[i / 32];
      thread.warp->id = rank * block.warps.size() + i / 32;
      thread.fiber.prepare(block.stacks + i * stack_bytes(), stack_bytes(), thread_main);
      if (i % 32 == 0) warps.emplace_back();
      warps.back().push_back(&thread);
    }
  }
  ++state->started_clusters;
  if (launch.seed) std::shuffle(warps.begin(), warps.end(), state->random);
  for (auto& warp : warps) {
    if (launch.seed) std::shuffle(warp.begin(), warp.end(), state->random);
    state->ready.insert(state->ready.end(), warp.begin(), warp.end());
  }
}

// Runs for one time slice. Returns true if the launch is over, and false if only the slice is.
static bool run() {
  const auto deadline = std::chrono::steady_clock::now() + kTimeSlice;
  const unsigned long clusters = volume(state->launch.grid) / cluster_size();
  now.block_size = {state->launch.threads, 1, 1};
  now.grid_size = state->launch.grid;
  while (state->failure.empty()) {
    if (--state->ticks_left <= 0) {
      state->ticks_left = kTicksBetweenLooks;
      if (std::chrono::steady_clock::now() > deadline) return false;
    }
    bool stuck = state->polls > kPollsBeforeAnotherCluster && state->clusters.size() < kMostClusters;
    if (state->started_clusters < clusters && (state->clusters.empty() || state->launch.cooperative || stuck)) {
      self = nullptr, state->polls = 0;
      start_cluster();
      continue;
    }
    if (state->clusters.empty()) return true;
    if (state->ready.empty()) {
      state->failure = state->lapping.empty() ? describe_deadlock() : state->lapping;
      return true;
    }
    self = state->ready.front();
    state->ready.pop_front();
    now.thread = {self->index, 0, 0};
    now.block = self->block->index;
    now.line = self->line;
    state->scheduler.switch_to(self->fiber);
    if (Cluster* cluster = self->block->cluster; cluster->live == 0) {
      if (state->failure.empty()) state->failure = state->lapping;
      state->clusters.erase(std::find_if(state->clusters.begin(), state->clusters.end(),
                                         [&](auto& each) { return each.get() == cluster; }));
    }
  }
  return true;
}

}  // namespace emu

// A forked child may inherit its parent's `state` in any condition, so the old state is never freed here.
extern "C" void emu_start(const emu::Launch* launch) {
  using namespace emu;
  state = new State{*launch};
  state->random.seed(launch->seed);
}

// Runs for one time slice. Returns null if there is more to do, else the failure report, or "" on success.
extern "C" const char* emu_run() {
  using namespace emu;
  try {
    if (!run()) return nullptr;
  } catch (const std::bad_alloc&) {
    state->failure = "this machine has too little memory to emulate the launch";
  }
  return state->failure.c_str();
}

extern "C" void emu_finish() {
  using namespace emu;
  if (!state) return;
  state->clusters.clear();
  for (char* stacks : state->spare_stacks) munmap(stacks, stack_bytes() * state->launch.threads);
  delete state;
  state = nullptr;
  fflush(stdout);
}
