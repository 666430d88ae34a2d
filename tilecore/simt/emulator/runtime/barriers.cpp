// Collectives, and the barriers of warps, blocks, clusters and grids.
#include <numeric>

#include "state.h"

namespace emu {

// Blocks until all members arrive. Returns the rendezvous to the last one, which must wake the rest, and null to the
// rest.
static Rendezvous* meet(const char* what, int threads, Bits members, void* mine) {
  const unsigned lane = self->index % threads, first = self->index - lane;
  const unsigned present = std::min<unsigned>(threads, state->launch.threads - first);
  const bool is_group = threads > int(state->launch.warp_size);
  if (is_group && present < unsigned(threads)) fail("%s needs %d threads, but only %u are there", what, threads, present);
  if (is_group) members = ~0ull;
  else if (present < 64) members &= (1ull << present) - 1;
  if (!(members >> lane % 64 & 1)) fail("%s is run by a lane that its mask 0x%llx leaves out", what, members);
  Rendezvous& place = self->block->rendezvous[{first + threads / 32, members}];
  if (place.threads.empty()) {
    place.what = what, place.line = now.line;
    memset(place.lanes, 0, threads * sizeof(void*));
  } else if (place.line != now.line) {
    fail("divergent threads: %s is reached while others of the same %s wait at %s\n  thread %u at {L%d}", what,
         is_group ? "warpgroup" : "warp", place.what, place.threads[0]->index, place.line);
  }
  place.lanes[lane] = mine;
  place.threads.push_back(self);
  if (place.threads.size() == (is_group ? present : __builtin_popcountll(members))) return &place;
  park(what);
  return nullptr;
}

// The thread whose clock a warpgroup's instruction is checked against. Each warp issues its part independently, so one
// warp's wait must not cover for another's: take the warp with the oldest clock. The lanes of a warp issue together, so
// a warp counts as its lane with the newest clock.
static Thread* least_informed(Thread* group, int threads) {
  if (std::all_of(group, group + threads, [](const Thread& it) { return it.block_times == self->block_times; }))
    return self;
  const Times* last = nullptr;
  unsigned long sum = 0;
  std::pair<unsigned long, Thread*> least = {-1, nullptr};
  for (Thread* warp = group; warp < group + threads; warp += 32) {
    std::pair<unsigned long, Thread*> most = {0, warp};
    for (Thread* lane = warp; lane < warp + 32; ++lane) {
      if (lane->block_times != last)
        last = lane->block_times, sum = last ? std::accumulate(last->begin(), last->end(), 0ul) : 0;
      most = std::max(most, {sum, lane});
    }
    least = std::min(least, most);
  }
  return least.second;
}

void gather(const char* what, int threads, Bits members, void* mine, void (*run)(void* const*)) {
  if (Rendezvous* place = meet(what, threads, members, mine)) {
    Thread* const last = self;
    const bool is_group = threads > int(state->launch.warp_size);
    if (is_group) self = least_informed(self - self->index % threads, threads);
    run(place->lanes);
    self = last;
    if (is_group && self->block->cluster->mbarriers) {
      Warp* const warps = &self->block->warps[self->index / threads * threads / 32];
      for (int i = 0; i < threads / 32; ++i) warps[i].signal(self->warp->order);
      for (int i = 0; i < threads / 32; ++i) warps[i].order.join(self->warp->order);
    }
    wake(place->threads);
  }
}

Bits shuffle(Bits members, Bits value, int source_lane, int lanes) {
  struct Lane {
    Bits value, result;
    int source;
  } mine = {value, ~0ull, source_lane & (lanes - 1)};
  static int count;  // `lanes` of the last thread to arrive, which runs `exchange`
  count = lanes;
  auto exchange = [](Lane* const* all) {
    for (int i = 0; i < count; ++i)
      if (all[i] && all[all[i]->source]) all[i]->result = all[all[i]->source]->value;
  };
  collective("a shuffle", lanes, mine, exchange, members);
  return mine.result;
}

unsigned match(unsigned members, Bits value) {
  struct Lane {
    Bits value;
    unsigned alike;
  } mine = {value, 0};
  auto compare = [](Lane* const* lanes) {
    for (int i = 0; i < 32; ++i)
      for (int j = 0; j < 32; ++j)
        if (lanes[i] && lanes[j] && lanes[i]->value == lanes[j]->value) lanes[i]->alike |= 1u << j;
  };
  collective("a vote", 32, mine, compare, members);
  return mine.alike;
}

// Each lane yields, so that the others catch up. The first to resume computes the mask for all lanes at its line.
unsigned active_lanes() {
  struct Lane {
    int line;
    unsigned together;
  };
  Lane* const warp = (Lane*)block_state("active lanes", 1024 * sizeof(Lane)) + self->index / 32 * 32;
  Lane& mine = warp[lane()] = {now.line + 1, 0};
  state->ready.push_back(self);
  park("a vote");
  if (const int line = mine.line) {
    unsigned together = 0;
    for (int i = 0; i < 32; ++i) together |= unsigned(warp[i].line == line) << i;
    for (int i = 0; i < 32; ++i)
      if (together >> i & 1) warp[i] = {0, together};
  }
  return mine.together;
}

void pass(Barrier& barrier) {
  const Clock clock = barrier.meeting.publish();
  const Warp* last = nullptr;
  for (Thread* thread : barrier.waiting) {
    thread->acquire(clock);
    if (thread->warp != last) thread->warp->order.join(barrier.order), last = thread->warp;
  }
  wake(barrier.waiting);
  barrier.arrived = 0, barrier.warps.reset();
  barrier.meeting = {};
}

void sync_warp(Bits members, int lanes) {
  if (Rendezvous* place = meet("a warp barrier", lanes, members, nullptr)) {
    Barrier barrier;
    barrier.waiting.swap(place->threads);
    for (Thread* thread : barrier.waiting) thread->release(barrier.meeting);
    pass(barrier);
  }
}

// The hardware counts whole warps, so a partial last warp counts as a full one.
void barrier(int number, int threads, bool waits) {
  const int lanes = state->launch.warp_size, all = (state->launch.threads + lanes - 1) / lanes * lanes;
  if (number < 0 || number > 15) fail("a block has barriers 0 to 15, and no barrier %d", number);
  if (threads < 0 || threads % lanes || threads > all) fail("a barrier cannot wait for %d threads", threads);
  Rendezvous* warp = meet("a barrier", lanes, ~0ull, nullptr);
  if (!warp) return;
  Barrier& it = self->block->barriers[number];
  const int expected = threads ? threads : all;
  if (it.arrived && it.expected != expected)
    fail("barrier %d is used for %d threads and for %d at once", number, it.expected, expected);
  if (it.warps[self->index / lanes]) fail("a warp arrives twice at barrier %d before the others come", number);
  it.expected = expected, it.arrived += lanes, it.warps.set(self->index / lanes);
  for (Thread* thread : warp->threads) thread->release(it.meeting);
  if (self->block->cluster->mbarriers) self->warp->signal(it.order);
  if (waits) {
    it.waiting.insert(it.waiting.end(), warp->threads.begin(), warp->threads.end());
    warp->threads.clear();
  }
  wake(warp->threads);
  if (it.arrived == expected) pass(it);
  else if (waits) park("a barrier");
}

// ---- The cluster's barrier, which waits only for the threads that have not exited

static void pass_if_all_arrived(Cluster& cluster) {
  Barrier& barrier = cluster.barrier;
  if (!cluster.live || barrier.arrived < cluster.live) return;
  cluster.published = barrier.meeting.publish();
  barrier.arrived = 0, ++cluster.phase;
  wake(barrier.waiting);
}

void cluster_arrive(bool relaxed) {
  Cluster& cluster = *self->block->cluster;
  if (self->cluster_arrivals++ != self->cluster_waits)
    fail("a thread arrives twice at the cluster barrier: a wait is missing");
  if (!relaxed) self->release(cluster.barrier.meeting);
  else if (const Fence& fence = self->init_fence; fence.time)
    cluster.barrier.meeting.add(fence.clock, {self->block->number, self->index, fence.time});
  self->warp->signal(cluster.barrier.order);
  ++cluster.barrier.arrived;
  pass_if_all_arrived(cluster);
}

void cluster_wait() {
  Cluster& cluster = *self->block->cluster;
  if (self->cluster_arrivals != ++self->cluster_waits)
    fail("deadlock: a thread waits at the cluster barrier without having arrived there");
  if (cluster.phase < self->cluster_waits) {
    cluster.barrier.waiting.push_back(self);
    park("a cluster barrier");
  }
  self->acquire(cluster.published);
  self->warp->order.join(cluster.barrier.order);
  self->block->cluster_waits = self->cluster_waits;
}

void sync_cluster() { cluster_arrive(false), cluster_wait(); }

void leave_cluster() {
  Cluster& cluster = *self->block->cluster;
  if (self->cluster_arrivals > cluster.phase) --cluster.barrier.arrived;
  else if (cluster_size() > 1) self->release(cluster.barrier.meeting);
  --cluster.live;
  pass_if_all_arrived(cluster);
}

// For the phase checks, order the warp after every earlier atomic of the cluster: any atomic may be a polled flag.
void order_through_memory() {
  Cluster& cluster = *self->block->cluster;
  if (!cluster.mbarriers) return;
  self->warp->signal(cluster.through_memory);
  self->warp->order.join(cluster.through_memory);
}

void sync_grid() {
  const Launch& launch = state->launch;
  if (!launch.cooperative) fail("a grid barrier needs a cooperative launch");
  Barrier& barrier = state->grid_barrier;
  order_through_memory();
  self->release(barrier.meeting);
  barrier.waiting.push_back(self);
  if (++barrier.arrived == 1l * launch.grid.x * launch.grid.y * launch.grid.z * launch.threads) pass(barrier);
  else park("a grid barrier");
  order_through_memory();
}

}  // namespace emu
