// Asynchronous operations, and the two ways of learning that they are complete: groups and mbarriers.
#include "state.h"

namespace emu {

Operation start(const char* what, int rules, const char* pipeline, int number) {
  const Operation operation = state->operations.size();
  Operation* newest = pipeline ? &self->block->pipelines[{pipeline, number}] : nullptr;
  state->operations.push_back({what, rules, now.line, self->block->number, self->index, newest});
  if (newest && *newest) {
    state->operations[*newest].next = operation;
    state->operations[operation].previous = *newest;
  }
  if (newest) *newest = operation;
  return operation;
}

void witness(Operation operation, Moment moment) {
  state->operations[operation].witnesses.push_back(moment);
  for (; operation && !state->operations[operation].complete; operation = state->operations[operation].previous)
    state->operations[operation].complete = true;
}

bool knows_complete(Operation operation) {
  // Word after word asks about the same few operations, and what a thread knows it never forgets.
  Operation& known = self->known_complete[operation % std::size(self->known_complete)];
  if (known == operation) return true;
  for (Operation later = operation; state->operations[later].complete; later = state->operations[later].next) {
    const auto& witnesses = state->operations[later].witnesses;
    if (std::any_of(witnesses.rbegin(), witnesses.rend(), [](Moment moment) { return knows(moment); }))
      return known = operation, true;
  }
  return false;
}

// ---- Groups

static Queue& queue_named(const char* name) {
  for (Queue& queue : self->queues)
    if (!strcmp(queue.name, name)) return queue;
  return self->queues.emplace_back(Queue{name});
}

void enqueue(const char* queue, Operation operation) { queue_named(queue).open.push_back(operation); }

void commit(const char* name) {
  Queue& queue = queue_named(name);
  queue.groups.push_back(std::move(queue.open));
  queue.open.clear();
}

void wait(const char* name, int pending) {
  for (auto& groups = queue_named(name).groups; groups.size() > unsigned(pending); groups.pop_front())
    for (Operation operation : groups.front()) witness(operation, self->moment());
}

// ---- Fences

void fence_registers() { ++self->register_fences; }

static void fence_initialisations() {
  for (MBarrier& barrier : self->block->mbarriers) barrier.fenced |= barrier.initialiser == self;
}

void mbarrier_init_fence() {
  fence_initialisations();
  self->fenced_clock = self->clock, self->fenced_time = self->time++;
}

void fence_proxy() {
  self->block->proxy_fences[self->index].push_back(self->time++);
  fence_initialisations();
}

// ---- Mbarriers. The word in shared memory holds a tag and the barrier's number in its block.

constexpr Bits kTag = 0x6d626172ull << 32;

static Block& block_of(Address address) { return *((Memory*)address.array->owner)->block; }

static MBarrier* stored_at(Address address) {
  Bits word;
  memcpy(&word, address.array->data + address.offset, 8);
  auto& barriers = block_of(address).mbarriers;
  return (word ^ kTag) < barriers.size() ? &barriers[word ^ kTag] : nullptr;
}

static MBarrier& mbarrier_at(Address address, Operation by = 0) {
  shared_address(address);
  access(address, 8, 8, kAtomic, by);
  MBarrier* barrier = stored_at(address);
  if (!barrier) fail("%s is used as an mbarrier, but was not initialised or has been overwritten", name_of(address));
  if (!barrier->fenced && (by || barrier->block != self->block))
    fail("%s is used by a peer or an asynchronous operation, but no fence followed its initialisation",
         barrier->name.c_str());
  return *barrier;
}

std::string describe_place(Address address) {
  const bool may_be_barrier = address.array->space == kBlock && address.offset / 8 * 8 + 8 <= address.array->bytes;
  const MBarrier* it = may_be_barrier ? stored_at({address.array, address.offset / 8 * 8}) : nullptr;
  return it ? it->name : text("%s at byte %ld", name_of(address), address.offset);
}

std::string describe_mbarrier(Address address) {
  const MBarrier* it = stored_at(address);
  std::string name = "mbarrier " + describe_place(address);
  if (!it) return name;
  return name + text(" (phase %u lacks %d arrivals and %ld bytes)", it->phase, it->pending, it->bytes);
}

void mbarrier_init(Address address, int count) {
  if (count < 1 || count >= 1 << 20) fail("an mbarrier cannot wait for %d arrivals", count);
  shared_address(address);
  auto& barriers = self->block->mbarriers;
  const Bits word = kTag | barriers.size();
  write(address, &word, 8, 8);
  const std::string name = text("%s[%ld]", name_of(address), address.offset / 8);
  barriers.push_back({name, self->block, self, unsigned(state->launch.threads + barriers.size()), count, count});
}

static Moment end_of_phase(const MBarrier& barrier) {
  return {barrier.block->number, barrier.agent, barrier.phase + 1};
}

static void count_arrivals(MBarrier& barrier, int arrivals) {
  if ((barrier.pending -= arrivals) < 0)
    fail("%s gets more than its %d arrivals in one phase", barrier.name.c_str(), barrier.count);
  if (barrier.pending || barrier.bytes) return;
  barrier.meeting.add(barrier.published, end_of_phase(barrier));
  barrier.published = barrier.meeting.publish();
  barrier.pending = barrier.count;
  ++barrier.phase;
  wake(barrier.waiting);
}

// Operations complete only when a thread waits and nothing else holds the phase up.
static bool only_lacks_operations(const MBarrier& barrier) {
  return !barrier.completions.empty() && barrier.pending <= barrier.late_arrivals;
}

static void expect(MBarrier& barrier, int bytes) {
  if (bytes < 0 || bytes >= 1 << 20) fail("%s cannot expect %d bytes", barrier.name.c_str(), bytes);
  barrier.bytes += bytes;
}

void mbarrier_expect(Address address, int bytes) {
  MBarrier& barrier = mbarrier_at(address);
  expect(barrier, bytes);
  count_arrivals(barrier, 0);
}

void mbarrier_arrive(Address address, int expected_bytes) {
  MBarrier& barrier = mbarrier_at(address);
  expect(barrier, expected_bytes);
  self->release(barrier.meeting);
  count_arrivals(barrier, 1);
  if (only_lacks_operations(barrier)) wake(barrier.waiting);
}

void mbarrier_attach(Address address, Operation operation, int bytes, int arrivals) {
  MBarrier& barrier = mbarrier_at(address, operation);
  barrier.completions.push_back({operation, bytes, arrivals});
  barrier.late_arrivals += arrivals;
  if (only_lacks_operations(barrier)) wake(barrier.waiting);
}

void mbarrier_attach_queue(Address address, const char* name) {
  MBarrier& barrier = mbarrier_at(address);
  Queue& queue = queue_named(name);
  commit(name);
  for (; !queue.groups.empty(); queue.groups.pop_front())
    for (Operation operation : queue.groups.front()) barrier.completions.push_back({operation, 0, 0});
  barrier.completions.push_back({0, 0, 1});
  ++barrier.late_arrivals;
  if (only_lacks_operations(barrier)) wake(barrier.waiting);
}

void mbarrier_arrive_after(Address address, const char* name) {
  MBarrier& barrier = mbarrier_at(address);
  Queue& queue = queue_named(name);
  // The arrival is an operation, chained after the queue's newer ones and through them after the previous arrival.
  const Operation arrival = start("an arrival");
  Operation later = arrival;
  auto chain = [&](Operation earlier) {
    state->operations[later].previous = earlier, state->operations[earlier].next = later;
    later = earlier;
  };
  auto chain_new = [&](const std::vector<Operation>& group) {
    auto it = group.rbegin();
    while (it != group.rend() && *it > queue.last_arrival) chain(*it++);
    return it == group.rend();
  };
  if (chain_new(queue.open)) std::all_of(queue.groups.rbegin(), queue.groups.rend(), chain_new);
  if (queue.last_arrival) chain(queue.last_arrival);
  queue.last_arrival = arrival;
  self->release(barrier.meeting);
  barrier.completions.push_back({arrival, 0, 1});
  ++barrier.late_arrivals;
  if (only_lacks_operations(barrier)) wake(barrier.waiting);
}

void mbarrier_wait(Address address, int parity) {
  MBarrier& barrier = mbarrier_at(address);
  if (parity != 0 && parity != 1) fail("the parity of an mbarrier's phase is 0 or 1, not %d", parity);
  while (int(barrier.phase % 2) == parity) {
    if (only_lacks_operations(barrier)) {
      const MBarrier::Completion done = barrier.completions.front();
      barrier.completions.pop_front();
      if (done.operation) witness(done.operation, end_of_phase(barrier));
      barrier.bytes -= done.bytes;
      barrier.late_arrivals -= done.arrivals;
      count_arrivals(barrier, done.arrivals);
    } else {
      barrier.waiting.push_back(self);
      self->waits_on = address;
      park("an mbarrier");
      self->waits_on = {};
    }
  }
  self->acquire(barrier.published);
}

}  // namespace emu
