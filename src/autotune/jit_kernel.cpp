#include "autotune/jit_kernel.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <set>

#include "autotune/bucketing.h"
#include "autotune/representative.h"
#include "autotune/variant_search.h"
#include "codegen/access.h"
#include "ir/footprint.h"
#include "runtime/counters.h"
#include "support/error.h"
#include "support/interrupt.h"

namespace ferrite {
namespace {

// Each search costs several builds, and a few kernels do most of a large graph's work.
constexpr size_t kMostQuickSearches = 8;

KernelCode outline_of(const Blueprint& blueprint) {
  const LoopNest& nest = blueprint.nest;
  const Chip& chip = blueprint.target->chip();
  return {.name = blueprint.name,
          .buffer_count = buffer_count(nest),
          .symbol_count = static_cast<int>(symbol_bounds(nest).size()),
          .buckets = buckets_for(nest, chip),
          .guards = guards_for(nest, chip)};
}

class JitKernel final : public Kernel {
 public:
  explicit JitKernel(Blueprint blueprint)
      : Kernel(outline_of(blueprint), blueprint.target),
        blueprint_(std::move(blueprint)),
        traffic_(traffic_of(blueprint_.nest)),
        needs_guards_(blueprint_.target->eligibility_of(blueprint_.nest, true).needs_guards) {}

  using Kernel::slot_of;

  bool is_ready(Slot slot, void* stream) const {
    return find_tuned(slot) != nullptr ||
           (find_provisional(slot) != nullptr && !blueprint_.target->can_time(stream));
  }

  bool rivals_library() const { return needs_guards_; }
  bool tunes_ahead() const { return blueprint_.options.tune_ahead; }

  struct Need {
    JitKernel* kernel;
    Slot slot;
    std::span<const int64_t> symbols;
    bool is_minor = false;
    bool is_for_every_size = false;  // and not for the slot
  };

  std::vector<int64_t> filled(const PartialLaunch& launch) const {
    constexpr int64_t kGuess = 64;
    std::vector<int64_t> symbols;
    for (const Interval& bounds : symbol_bounds(blueprint_.nest)) {
      symbols.push_back(
          std::clamp(launch.symbols[symbols.size()].value_or(kGuess), bounds.low, bounds.high));
    }
    return symbols;
  }

  int64_t traffic(std::span<const int64_t> symbols) const { return evaluate(traffic_, symbols); }

  // Locks are taken only with the host unblocked, for their holder may be waiting on the host.
  static void make(const std::vector<Need>& needs, void* stream, Host& host) {
    host.unblocked([&] {
      const Stopwatch stopwatch(&Counters::seconds_preparing);
      Batch batch = batch_for(needs, stream);
      make_variants(batch.requests, stream, host);
      // Backwards, so that a kernel's latest variant is the one that was asked for first.
      for (size_t i = batch.requests.size(); i-- > 0;) {
        const auto [kernel, slot] = batch.destinations[i];
        const Request& request = batch.requests[i];
        if (request.variant) kernel->add(slot, request.variant, request.is_provisional);
      }
      for (const Request& request : batch.requests) {
        if (request.error) std::rethrow_exception(request.error);
      }
      for (JitKernel* kernel : batch.tuned_ahead) kernel->is_tuned_ahead_ = true;
    });
  }

  static void build(const std::vector<Need>& needs, Host& host) {
    host.unblocked([&] {
      Batch batch = batch_for(needs, nullptr);
      build_candidates(batch.requests, host);
    });
  }

 private:
  struct Batch {
    std::vector<Request> requests;
    std::vector<std::pair<JitKernel*, Slot>> destinations;
    std::set<std::pair<JitKernel*, int>> requested;
    std::set<JitKernel*> tuned_ahead;
    std::vector<std::unique_lock<std::timed_mutex>> locks;
  };

  static Batch batch_for(const std::vector<Need>& needs, void* stream) {
    std::set<JitKernel*> kernels;  // in one order for all threads
    for (const Need& need : needs) kernels.insert(need.kernel);
    Batch batch;
    for (JitKernel* kernel : kernels) {
      auto& lock = batch.locks.emplace_back(kernel->making_, std::defer_lock);
      while (!lock.try_lock_for(kInterruptInterval)) check_interrupt();
    }
    for (const Need& need : needs) need.kernel->request(need, stream, batch);
    return batch;
  }

  const Variant* find_tuned(Slot slot) const {
    const Variant* const variant = find(slot);
    // Tuning ahead promises no stall, so what it did not foresee takes the variant for any launch.
    return variant == nullptr && is_tuned_ahead_ ? find({slot.bucket, {}, slot.allows_clusters})
                                                 : variant;
  }

  const Variant& variant_for_missing(Slot slot, std::span<const int64_t> symbols, void* stream,
                                     Host& host) override {
    if (!is_ready(slot, stream)) make({{this, slot, symbols}}, stream, host);
    const Variant* const variant = find_tuned(slot);
    return variant != nullptr ? *variant : *find_provisional(slot);
  }

  void request(const Need& need, void* stream, Batch& batch) {
    check_interrupt();
    if (need.is_for_every_size) return request_every_size(need.symbols, batch);
    if (is_ready(need.slot, stream)) return;
    const size_t first = batch.requests.size();
    request(need.slot, need.symbols, true, batch);
    const Options& options = blueprint_.options;
    if (need.is_minor && options.search == Search::Quick && !options.tune_ahead &&
        first < batch.requests.size()) {
      batch.requests[first].workload.search = Search::None;
    }
    if (!options.tune_ahead || is_tuned_ahead_ || !blueprint_.target->can_time(stream) ||
        !batch.tuned_ahead.insert(this).second) {
      return;
    }
    for (int bucket = 0; bucket < buckets().size(); ++bucket) {
      const bool is_open = buckets()[bucket].row.is_open() || buckets()[bucket].breadth.is_open();
      for (const bool aligned_sizes : {true, false}) {
        request({bucket, {true, aligned_sizes, true}}, need.symbols, false, batch);
        if (is_open) request({bucket, {true, aligned_sizes, false}}, need.symbols, false, batch);
      }
      request({bucket, {}}, need.symbols, false, batch);
    }
  }

  // What the buckets' usual variants do not serve falls to one that assumes nothing, in the last
  // bucket: unaligned pointers, 64-bit indices, a part of a GPU, and sizes that were not foreseen.
  void request_every_size(std::span<const int64_t> example, Batch& batch) {
    for (int bucket = 0; bucket < buckets().size(); ++bucket) {
      for (const bool aligned_sizes : {true, false})
        request({bucket, {true, aligned_sizes, true}}, example, false, batch);
    }
    const size_t first = batch.requests.size();
    request({buckets().size() - 1, {}, false}, example, true, batch);
    if (first < batch.requests.size()) batch.requests[first].workload.search = Search::None;
  }

  // `is_witness` says that the example itself belongs to the slot. Without one, a slot that no
  // shape can be found for is taken to be unreachable.
  void request(Slot slot, std::span<const int64_t> example, bool is_witness, Batch& batch) {
    if (find_tuned(slot) != nullptr || batch.requested.contains({this, index_of(slot)})) return;
    if (!is_witness && needs_guards_ && slot.facts != Facts{true, true, true}) return;
    const LoopNest& nest = blueprint_.nest;
    std::optional<std::vector<int64_t>> symbols =
        representative(nest, buckets(), slot.bucket, guards(), slot.facts, example);
    if (!symbols && !is_witness) return;
    if (!symbols) symbols.emplace(example.begin(), example.end());
    const Facts facts = slot.facts;
    // Unaligned pointers are rare, and sizes that need wide indices are too large to time.
    const bool may_time = !blueprint_.options.deterministic && facts.narrow_indices;
    Assumptions assumptions = assumptions_of(guards().guards(), facts);
    assumptions.batch = blueprint_.batch;
    const Workload workload{
        *symbols, nest.has_inner() ? buckets()[slot.bucket].row.high : 1, std::move(assumptions),
        may_time ? blueprint_.options.search : Search::None, slot.allows_clusters};
    batch.requests.push_back({&blueprint_, workload, label_of(buckets(), slot)});
    batch.destinations.emplace_back(this, slot);
    batch.requested.emplace(this, index_of(slot));
  }

  const Blueprint blueprint_;
  const Expr traffic_;
  const bool needs_guards_;  // so that tuning ahead can leave out the launches that fail them
  std::atomic<bool> is_tuned_ahead_ = false;
  std::timed_mutex making_;
};

// Ties go to the earlier launch, so that another process finds the same ones tuned.
std::set<const Kernel*> busiest_kernels(std::span<const Upcoming> launches) {
  std::vector<const Kernel*> kernels;
  std::map<const Kernel*, double> bytes;
  for (const auto& [kernel, symbols, is_for_other_sizes] : launches) {
    if (is_for_other_sizes) continue;
    if (!bytes.contains(kernel)) kernels.push_back(kernel);
    bytes[kernel] += static_cast<double>(static_cast<JitKernel*>(kernel)->traffic(symbols));
  }
  std::ranges::stable_sort(kernels, std::greater{}, [&](const Kernel* x) { return bytes[x]; });
  // A large matmul's bytes say little of its time beside another kernel's, so each kind has its
  // own.
  std::set<const Kernel*> busiest;
  std::array<size_t, 2> taken{};
  for (const Kernel* kernel : kernels) {
    const bool is_matmul = static_cast<const JitKernel*>(kernel)->rivals_library();
    if (taken.at(is_matmul ? 1 : 0)++ < kMostQuickSearches) busiest.insert(kernel);
  }
  return busiest;
}

std::vector<JitKernel::Need> needs_of(std::span<const Upcoming> launches, void* stream) {
  std::vector<JitKernel::Need> needs;
  for (const Upcoming& launch : launches) {
    auto* kernel = static_cast<JitKernel*>(launch.kernel);
    if (launch.is_for_other_sizes && !kernel->tunes_ahead()) continue;
    const Slot slot = kernel->slot_of(launch.symbols, {});
    if (!kernel->is_ready(slot, stream)) needs.push_back({kernel, slot, launch.symbols});
  }
  if (needs.empty()) return needs;
  const std::set<const Kernel*> busiest = busiest_kernels(launches);
  for (JitKernel::Need& need : needs) need.is_minor = !busiest.contains(need.kernel);
  return needs;
}

}  // namespace

std::shared_ptr<Kernel> jit_kernel(const std::string& name, const LoopNest& nest,
                                   const std::shared_ptr<Target>& target, const Options& options,
                                   int batch) {
  static std::mutex mutex;
  static std::map<std::pair<const Target*, std::string>, std::weak_ptr<Kernel>> in_use;
  const std::pair key{
      target.get(), cat(static_cast<int>(options.search), options.tune_ahead, options.deterministic,
                        join(options.disabled), "\n", batch, "\n", identity_of(nest))};
  const std::lock_guard lock(mutex);
  if (std::shared_ptr<Kernel> kernel = in_use[key].lock()) return kernel;
  std::erase_if(in_use, [](const auto& entry) { return entry.second.expired(); });
  auto kernel = std::make_shared<JitKernel>(Blueprint{name, nest, target, options, batch});
  in_use[key] = kernel;
  return kernel;
}

void prepare_kernels(std::span<const Upcoming> launches, void* stream, Host& host) {
  const std::vector<JitKernel::Need> needs = needs_of(launches, stream);
  if (!needs.empty()) JitKernel::make(needs, stream, host);
}

void complete_kernels(std::span<const PartialLaunch> launches, void* stream, Host& host) {
  std::map<Kernel*, std::vector<int64_t>> examples;
  std::vector<JitKernel::Need> needs;
  for (const PartialLaunch& launch : launches) {
    auto* kernel = static_cast<JitKernel*>(launch.kernel);
    const auto [example, is_new] = examples.try_emplace(kernel, kernel->filled(launch));
    if (is_new) needs.push_back({kernel, {}, example->second, false, true});
  }
  JitKernel::make(needs, stream, host);
}

void build_into_cache(std::span<const Upcoming> launches, Host& host) {
  JitKernel::build(needs_of(launches, nullptr), host);
}

}  // namespace ferrite
