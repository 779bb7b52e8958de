#include "targets/cpu/cpu_target.h"

#include <unistd.h>

#include <chrono>
#include <fstream>

#include "ir/attention_nest.h"
#include "targets/cpu/attention.h"
#include "targets/cpu/compiler.h"
#include "targets/cpu/driver/function.h"
#include "targets/cpu/emit.h"
#include "targets/cpu/matmul_tilings.h"
#include "targets/cpu/tilings.h"

namespace ferrite {
namespace {

int64_t private_cache_bytes() {
  constexpr int64_t kUsual = 512 << 10;  // where the C library cannot tell
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
  return kUsual;
}

// The C library counts every slice of a many-chip processor, of which a core can use only its own.
int64_t shared_cache_bytes(int threads) {
  constexpr int64_t kUsual = 32 << 20;
  constexpr int64_t kLeastPerThread = 2 << 20;  // enough threads reach the other slices
  int64_t kibibytes = 0;
  std::ifstream("/sys/devices/system/cpu/cpu0/cache/index3/size") >> kibibytes;
  return std::max(kibibytes > 0 ? kibibytes << 10 : kUsual, threads * kLeastPerThread);
}

class CpuTarget final : public Target {
 public:
  CpuTarget(std::vector<std::string> compiler, ThreadPool pool, const cpu::Isa& isa)
      : chip_{isa.name,
              cpu::thread_count(pool),
              private_cache_bytes(),
              isa.vector_bytes,
              shared_cache_bytes(cpu::thread_count(pool)),
              isa.vector_registers},
        compiler_(std::move(compiler), isa),
        pool_(pool) {}

  const Chip& chip() const override { return chip_; }

  std::optional<std::string> reason_to_decline(const LoopNest& nest) const override {
    if (std::ranges::none_of(nest.body, &Op::sorts)) return std::nullopt;
    return "the CPU's kernels do not sort whole rows";
  }

  std::vector<Tiling> tilings(const LoopNest& nest, const Workload& workload) const override {
    if (is_attention(nest)) return {cpu::attention_tiling(nest, workload, chip_)};
    const std::vector<Tiling> blocked = cpu::matmul_tilings(nest, workload, chip_);
    return blocked.empty() ? cpu::tilings(nest, workload, chip_) : blocked;
  }

  int64_t most_generated_rows(const LoopNest& one_row) const override {
    return cpu::most_generated_rows(one_row, chip_);
  }

  bool generates_attention() const override { return true; }

  bool tiles_attention(const AttentionProblem& problem, bool is_enabled) const override {
    return is_enabled || cpu::tiles_attention(problem, chip_);
  }

  bool beats_fused_attention(const AttentionProblem& problem) const override {
    return cpu::beats_fused_attention(problem, chip_);
  }

  KernelSource emit(const Phase& phase, const Assumptions& assumptions,
                    const std::string& name) const override {
    if (is_attention(phase.nest)) return cpu::emit_attention(phase, assumptions, chip_, name);
    return cpu::emit(phase, assumptions, chip_, name);
  }

  std::string fingerprint() const override {
    return cat("cpu ", chip_.name, "; ", compiler_.identity());
  }

  std::string build(const std::string& text) const override { return compiler_.build(text); }

  std::unique_ptr<LoadedKernel> load(const KernelSource& source,
                                     const std::string& binary) const override {
    return cpu::load_kernel(source, binary, pool_);
  }

  std::vector<double> time(void* /*stream*/,
                           std::span<const std::function<void()>> jobs) const override {
    using Clock = std::chrono::steady_clock;
    std::vector<double> seconds;
    for (const auto& job : jobs) {
      const Clock::time_point start = Clock::now();
      job();
      seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
    }
    return seconds;
  }

  bool is_capturing(void* /*stream*/) const override { return false; }

 private:
  Chip chip_;
  cpu::Compiler compiler_;
  ThreadPool pool_;
};

}  // namespace

std::shared_ptr<Target> make_cpu_target(std::vector<std::string> compiler, ThreadPool pool,
                                        const cpu::Isa& isa) {
  return std::make_shared<CpuTarget>(std::move(compiler), pool, isa);
}

}  // namespace ferrite
