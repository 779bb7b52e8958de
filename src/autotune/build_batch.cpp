#include "autotune/build_batch.h"

#include <algorithm>
#include <future>
#include <mutex>
#include <thread>

#include "autotune/disk_cache.h"
#include "runtime/counters.h"
#include "support/interrupt.h"

namespace ferrite {
namespace {

// Neighbouring buckets often come to the same source, and then share one loaded kernel.
class LoadedKernels {
 public:
  std::shared_ptr<const LoadedBinary> find(const Target& target, const KernelSource& source) {
    const std::lock_guard lock(mutex_);
    const auto known = loaded_.find({&target, source.threads, source.text});
    return known == loaded_.end() ? nullptr : known->second.lock();
  }

  void add(const Target& target, const KernelSource& source,
           const std::shared_ptr<const LoadedBinary>& binary) {
    const std::lock_guard lock(mutex_);
    std::erase_if(loaded_, [](const auto& entry) { return entry.second.expired(); });
    loaded_[{&target, source.threads, source.text}] = binary;
  }

 private:
  std::mutex mutex_;
  std::map<std::tuple<const Target*, int, std::string>, std::weak_ptr<const LoadedBinary>> loaded_;
};

LoadedKernels loaded_kernels;

std::string disk_key(const Target& target, const std::string& text) {
  return cat("binary\n", target.fingerprint(), "\n", text);
}

}  // namespace

int BuildBatch::parallelism() {
  return std::max(static_cast<int>(std::thread::hardware_concurrency()), 1);
}

void BuildBatch::add(const Recipe& recipe, const Target& target) {
  const std::shared_ptr<DiskCache> cache = disk_cache();
  for (const KernelSource& source : recipe.sources) {
    if (auto binary = loaded_kernels.find(target, source)) {
      kept_loaded_.push_back(std::move(binary));
      continue;
    }
    if (binaries_.contains({&target, source.text})) continue;
    std::optional<std::string> stored;
    if (cache) stored = cache->get(disk_key(target, source.text), host_);
    auto& entry = *binaries_.try_emplace({&target, source.text}).first;
    if (stored) {
      entry.second.bytes = std::move(*stored);
      count(&Counters::cache_hits);
    } else {
      missing_.push_back(&entry);
    }
  }
}

void BuildBatch::run(const std::function<void(int)>& progress) {
  std::atomic<int> next = 0;
  std::atomic<int> done = 0;
  const auto build_one = [&] {
    const int index = next++;
    if (index >= builds()) return false;
    check_interrupt();
    auto& [key, binary] = *missing_[index];
    try {
      binary.bytes = key.first->build(key.second);
      count(&Counters::builds);
    } catch (const std::exception&) {
      binary.error = std::current_exception();
    }
    ++done;
    return true;
  };
  if (builds() == 0) return;
  host_.log(Host::Level::Debug, cat("building ", builds(), " binaries"));
  // A long source, such as a matmul's, would otherwise keep one core busy after all the others.
  std::ranges::stable_sort(missing_, std::greater(),
                           [](const auto* entry) { return entry->first.second.size(); });
  std::stop_source stop;
  std::vector<std::future<void>> workers;  // each is waited for when it is dropped
  try {
    for (int worker = 1; worker < std::min(parallelism(), builds()); ++worker) {
      workers.push_back(std::async(std::launch::async, [&] {
        interrupt_on(stop.get_token());
        while (build_one()) {
        }
      }));
    }
    while (build_one()) progress(done);
    for (const std::future<void>& worker : workers) {
      while (worker.wait_for(kInterruptInterval) != std::future_status::ready) check_interrupt();
    }
  } catch (...) {
    stop.request_stop();
    throw;
  }
  host_.log(Host::Level::Debug, cat("built ", builds(), " binaries"));

  const std::shared_ptr<DiskCache> cache = disk_cache();
  for (const auto* entry : missing_) {
    const auto& [key, binary] = *entry;
    if (cache && !binary.error) cache->put(disk_key(*key.first, key.second), binary.bytes, host_);
  }
}

std::shared_ptr<const Variant> BuildBatch::variant(const Recipe& recipe, const Target& target) {
  Recipe built = recipe;
  std::vector<std::shared_ptr<const LoadedKernel>> kernels;
  for (const KernelSource& source : recipe.sources) {
    std::shared_ptr<const LoadedBinary> loaded = loaded_kernels.find(target, source);
    if (!loaded) {
      const Binary& binary = binaries_.at({&target, source.text});
      if (binary.error) std::rethrow_exception(binary.error);
      loaded = std::make_shared<const LoadedBinary>(
          LoadedBinary{binary.bytes, target.load(source, binary.bytes)});
      loaded_kernels.add(target, source, loaded);
      kept_loaded_.push_back(loaded);
    }
    built.binaries.push_back(loaded->bytes);
    kernels.emplace_back(loaded, loaded->kernel.get());
  }
  return std::make_shared<const Variant>(std::move(built), std::move(kernels));
}

}  // namespace ferrite
