#include "scheduler.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <csetjmp>
#include <deque>
#include <mutex>
#include <vector>

#include "hopper.h"

namespace emulator {
namespace {

constexpr size_t kStackBytes = 256 << 10;
constexpr size_t kStagger = 17 * 64;
constexpr unsigned kWarp = 32;

// Switching is by setjmp and longjmp, because swapcontext makes a system call.
struct Fiber {
  std::jmp_buf beginning, resumption;
  unsigned block = 0, thread = 0;  // the block's rank in its cluster
  bool finished = true;
  unsigned exchanges = 0, arrivals = 0;
};

struct Barrier {
  unsigned long arrivals = 0;
};

struct Warp {
  Barrier barrier;
  std::array<std::array<Words, kWarp>, 2> words;  // two, so that one barrier an exchange is enough
};

struct Block {
  Barrier barrier;
  std::vector<Warp> warps;
  std::vector<char> shared;  // while another block's is in place
  std::vector<char> dynamic;
};

// The state of the one launch in progress.
struct Machine {
  std::deque<Fiber> fibers;
  std::jmp_buf scheduler;
  Fiber* running = nullptr;
  const Kernel* kernel = nullptr;
  void** arguments = nullptr;
  unsigned threads = 0, dynamic_bytes = 0;
  std::vector<Block> blocks;
  unsigned block_in_place = 0;
  Barrier cluster_barrier;
  bool progressed = false;
  Outcome outcome;
};

Machine machine;

[[gnu::noinline]] void switch_to(std::jmp_buf from, std::jmp_buf to) {
  if (_setjmp(from) == 0) _longjmp(to, 1);
}

void yield() { switch_to(machine.running->resumption, machine.scheduler); }

void fiber_main() {
  if (_setjmp(machine.running->beginning) == 0) _longjmp(machine.scheduler, 1);
  machine.kernel->run_thread(machine.arguments);
  machine.running->finished = true;
  machine.progressed = true;
  _longjmp(machine.scheduler, 1);
}

void add_fiber() {
  machine.running = &machine.fibers.emplace_back();
  ucontext_t context;
  getcontext(&context);
  // Staggered, or the tops of all the stacks would compete for the same few cache lines.
  context.uc_stack.ss_size = kStackBytes - machine.fibers.size() * kStagger % (kStackBytes / 2);
  context.uc_stack.ss_sp = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  makecontext(&context, fiber_main, 0);
  if (_setjmp(machine.scheduler) == 0) setcontext(&context);
}

void arrive(Barrier& barrier) {
  ++barrier.arrivals;
  machine.progressed = true;
}

void wait_for(const Barrier& barrier, unsigned long arrivals) {
  while (barrier.arrivals < arrivals) yield();
}

void synchronise(Barrier& barrier, unsigned members) {
  const unsigned long complete = (barrier.arrivals / members + 1) * members;
  arrive(barrier);
  wait_for(barrier, complete);
}

void fail(int status, const char* message) {
  machine.outcome = {status, message};
  _longjmp(machine.scheduler, 1);
}

const Words* exchange(Words own) {
  Fiber& self = *machine.running;
  Warp& warp = machine.blocks[self.block].warps[self.thread / kWarp];
  auto& words = warp.words[self.exchanges++ % 2];
  words[self.thread % kWarp] = own;
  synchronise(warp.barrier, kWarp);
  return words.data();
}

void sync_block() { synchronise(machine.blocks[machine.running->block].barrier, machine.threads); }

void arrive_at_cluster() {
  ++machine.running->arrivals;
  arrive(machine.cluster_barrier);
}

void wait_for_cluster() {
  wait_for(machine.cluster_barrier,
           machine.running->arrivals * machine.blocks.size() * machine.threads);
}

void* in_block(unsigned rank, void* variable) {
  const auto first = machine.fibers.begin() + std::ptrdiff_t{rank} * machine.threads;
  if (rank >= machine.blocks.size() ||
      std::all_of(first, first + machine.threads, [](const Fiber& f) { return f.finished; })) {
    fail(kLaunchFailed, "an access to the shared memory of a block that is not running");
  }
  machine.progressed = true;
  if (rank == machine.block_in_place) return variable;
  const std::span<char> dynamic = dynamic_shared();
  if (const size_t offset = static_cast<char*>(variable) - dynamic.data(); offset < dynamic.size())
    return &machine.blocks[rank].dynamic[offset];
  return &machine.blocks[rank].shared[static_cast<char*>(variable) - machine.kernel->shared_begin];
}

void put_in_place(unsigned block) {
  const Kernel& kernel = *machine.kernel;
  if (block == machine.block_in_place) return;
  machine.blocks[machine.block_in_place].shared.assign(kernel.shared_begin, kernel.shared_end);
  std::ranges::copy(machine.blocks[block].shared, kernel.shared_begin);
  machine.block_in_place = block;
}

// Runs a warp as far as it can go. Returns whether it got anywhere.
bool run_warp(unsigned first_fiber, unsigned first_block) {
  for (bool moved = false;; moved = true) {
    machine.progressed = false;
    for (unsigned lane = 0; lane < kWarp && machine.outcome.status == 0; ++lane) {
      Fiber& fiber = machine.fibers[first_fiber + lane];
      if (fiber.finished) continue;
      put_in_place(fiber.block);
      machine.kernel->device->thread = {fiber.thread};
      machine.kernel->device->block = {first_block + fiber.block};
      machine.running = &fiber;
      switch_to(machine.scheduler, fiber.resumption);
    }
    if (!machine.progressed) return moved;
  }
}

void run_cluster(unsigned first_block) {
  const Kernel& kernel = *machine.kernel;
  const unsigned count = kernel.cluster * machine.threads;
  std::fill(kernel.shared_begin, kernel.shared_end, '\xff');
  machine.blocks.assign(kernel.cluster, {{},
                                         std::vector<Warp>(machine.threads / kWarp + 1),
                                         {kernel.shared_begin, kernel.shared_end},
                                         std::vector<char>(machine.dynamic_bytes, '\xff')});
  machine.block_in_place = 0;
  machine.cluster_barrier = {};
  const unsigned whole_warps = (count + kWarp - 1) / kWarp * kWarp;
  while (machine.fibers.size() < whole_warps) add_fiber();
  for (unsigned i = 0; i < whole_warps; ++i) {
    Fiber& fiber = machine.fibers[i];
    fiber.resumption[0] = fiber.beginning[0];
    fiber.block = i / machine.threads;
    fiber.thread = i % machine.threads;
    fiber.finished = i >= count;
    fiber.exchanges = fiber.arrivals = 0;
  }
  for (bool moved = true; moved;) {
    moved = false;
    for (unsigned first = 0; first < count; first += kWarp) moved |= run_warp(first, first_block);
  }
  const auto first = machine.fibers.begin();
  if (machine.outcome.status == 0 &&
      !std::all_of(first, first + count, [](const Fiber& f) { return f.finished; })) {
    machine.outcome = {kLaunchFailed, "threads wait at a barrier that others never reach"};
  }
  if (drop_pending_work() && machine.outcome.status == 0)
    machine.outcome = {kLaunchFailed, "a block ends before its asynchronous work has"};
}

}  // namespace

const Device& running_device() { return *machine.kernel->device; }

std::span<char> dynamic_shared() { return machine.blocks[machine.running->block].dynamic; }

Outcome run_grid(const Kernel& kernel, unsigned blocks, unsigned threads, unsigned dynamic_bytes,
                 void** arguments) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  *kernel.device = {{},    {},       exchange, sync_block, arrive_at_cluster, wait_for_cluster,
                    yield, in_block, fail,     &hopper()};
  machine.kernel = &kernel;
  machine.arguments = arguments;
  machine.threads = threads;
  machine.dynamic_bytes = dynamic_bytes;
  machine.outcome = {};
  for (unsigned block = 0; block < blocks && machine.outcome.status == 0; block += kernel.cluster) {
    run_cluster(block);
  }
  return machine.outcome;
}

}  // namespace emulator
