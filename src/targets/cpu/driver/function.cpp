#include "targets/cpu/driver/function.h"

#include <algorithm>
#include <mutex>

#include "support/error.h"
#include "targets/cpu/driver/library_image.h"

namespace ferrite::cpu {
namespace {

// As in the prelude.
struct Fault {
  enum : int64_t { kNone, kIndex, kDivision, kProbability, kMemory } kind = kNone;
  int64_t index = 0;
  int64_t size = 0;
};

// Does one of `shares` equal parts of the work. Results do not depend on their number.
using Entry = void(const int64_t* arguments, int64_t share, int64_t shares, Fault& fault);

// One launch, as its threads see it.
class Job {
 public:
  Job(Entry* entry, const int64_t* arguments, int64_t shares)
      : entry_(entry), arguments_(arguments), shares_(shares), faulty_share_(shares) {}

  static void run_shares(int64_t begin, int64_t end, void* job) {
    for (int64_t share = begin; share < end; ++share) static_cast<Job*>(job)->run(share);
  }

  void raise_fault() const {
    if (fault_.kind == Fault::kIndex) {
      throw IndexError(cat("index ", fault_.index, " is out of range for size ", fault_.size));
    }
    if (fault_.kind == Fault::kDivision) {
      throw UserError("ZeroDivisionError: integer division by zero");
    }
    if (fault_.kind == Fault::kProbability) throw UserError("a probability is not in [0, 1]");
    if (fault_.kind == Fault::kMemory) throw std::bad_alloc();
  }

 private:
  void run(int64_t share) {
    Fault fault;
    entry_(arguments_, share, shares_, fault);
    if (fault.kind == Fault::kNone) return;
    // The earliest share wins, so that the message does not depend on timing.
    const std::lock_guard lock(mutex_);
    if (share < faulty_share_) {
      faulty_share_ = share;
      fault_ = fault;
    }
  }

  Entry* entry_;
  const int64_t* arguments_;
  int64_t shares_;
  std::mutex mutex_;
  int64_t faulty_share_;
  Fault fault_;
};

class CpuFunction final : public LoadedKernel {
 public:
  CpuFunction(const KernelSource& source, const std::string& binary, const ThreadPool& pool)
      : library_(load_library_image(source.name, binary)), pool_(pool) {
    library_->bind(source.name.c_str(), entry_);
  }

  void launch(const Launch& launch) const override {
    const int64_t shares =
        launch.tasks == 1 ? 1 : std::min<int64_t>(launch.tasks, thread_count(pool_));
    Job job(entry_, launch.arguments.data(), shares);
    if (shares == 1) {
      Job::run_shares(0, 1, &job);
    } else if (pool_.parallel_for(0, shares, 1, Job::run_shares, &job) != 0) {
      throw UserError("the thread pool failed to run a kernel");
    }
    if (launch.report_faults) job.raise_fault();
  }

 private:
  std::unique_ptr<SharedLibrary> library_;
  ThreadPool pool_;
  Entry* entry_ = nullptr;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const ThreadPool& pool) : pool_(pool) {}

  std::unique_ptr<LoadedKernel> load(const KernelSource& source,
                                     const std::string& binary) const override {
    return load_kernel(source, binary, pool_);
  }
  bool is_capturing(void* /*stream*/) const override { return false; }

 private:
  ThreadPool pool_;
};

}  // namespace

int thread_count(const ThreadPool& pool) {
  uint32_t count = 1;
  const bool usable = pool.parallel_for != nullptr && pool.thread_count != nullptr &&
                      pool.thread_count(&count) == 0;
  return usable ? std::max(static_cast<int>(count), 1) : 1;
}

std::unique_ptr<LoadedKernel> load_kernel(const KernelSource& source, const std::string& binary,
                                          const ThreadPool& pool) {
  return std::make_unique<CpuFunction>(source, binary, pool);
}

}  // namespace ferrite::cpu

std::shared_ptr<ferrite::Backend> ferrite::make_cpu_backend(const ThreadPool& pool) {
  return std::make_shared<cpu::CpuBackend>(pool);
}
