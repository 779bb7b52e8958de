#include "targets/triton/triton_target.h"

#include <map>
#include <mutex>

#include "codegen/access.h"
#include "targets/triton/dot/kernels.h"
#include "targets/triton/emit/emit.h"
#include "targets/triton/tilings/tilings.h"

namespace ferrite::triton {
namespace {

constexpr int64_t kTypicalCopy = 1 << 20;  // elements
constexpr int64_t kLongestCopy = 1 << 30;  // bytes in one launch, whose indices are then narrow

// Copies symbol 0 elements from buffer 1 to buffer 0.
LoopNest copy_nest(DType type) {
  LoopNest nest{{Expr::symbol(0, 1)}, 1, {}};
  const std::vector<Expr> index{nest.axes()[0]};
  const OpId value = nest.body.add(
      {.kind = OpKind::Load, .dtype = type, .index = index, .ref = 1, .stored = type});
  nest.body.add({.kind = OpKind::Store,
                 .dtype = type,
                 .args = {value, kNoOp, kNoOp},
                 .index = index,
                 .stored = type});
  return nest;
}

class TritonTarget final : public Target {
 public:
  TritonTarget(Description description, std::unique_ptr<Toolchain> toolchain)
      : description_(std::move(description)),
        toolchain_(std::move(toolchain)),
        fingerprint_(cat(chip().name, ", ", chip().cores, " cores, ", toolchain_->fingerprint())) {}

  const Chip& chip() const override { return description_.chip; }

  std::optional<std::string> reason_to_decline(const LoopNest& nest) const override {
    if (auto reason = reason_to_decline_nest(nest, description_)) return reason;
    return needs_dot(nest) ? reason_to_decline_dot(nest) : std::nullopt;
  }

  std::optional<std::string> reason_to_avoid(const LoopNest& nest) const override {
    return needs_dot(nest) ? reason_to_avoid_dot(nest, description_)
                           : reason_to_avoid_nest(nest, description_);
  }

  bool is_tiled() const override { return true; }
  // On a GPU the libraries are hard to beat, and each candidate takes seconds to build.
  bool multiplies_by_default() const override { return description_.family == Family::Ascend; }
  bool is_on_its_chip() const override { return !description_.interpreted; }

  std::vector<Tiling> tilings(const LoopNest& nest, const Workload& workload) const override {
    return propose_tilings(nest, workload, description_);
  }

  KernelSource emit(const Phase& phase, const Assumptions& assumptions,
                    const std::string& name) const override {
    if (needs_dot(phase.nest)) return emit_dot_kernel(phase, assumptions, description_, name);
    return emit_kernel(phase, assumptions, description_, name);
  }

  std::string fingerprint() const override { return fingerprint_; }
  std::string build(const std::string& text) const override { return toolchain_->build(text); }

  std::unique_ptr<LoadedKernel> load(const KernelSource& source,
                                     const std::string& binary) const override {
    return toolchain_->load(source.text, binary);
  }

  // Both are asked of the current stream, which is the one that the executor launches on.
  std::vector<double> time(void* /*stream*/,
                           std::span<const std::function<void()>> jobs) const override {
    return toolchain_->time(jobs);
  }
  bool is_capturing(void* /*stream*/) const override { return toolchain_->is_capturing(); }

  void copy(void* stream, std::span<const Copy> copies) const override {
    for (const Copy& one : copies) {
      for (int64_t done = 0; done < one.bytes; done += kLongestCopy) {
        launch_copy(stream, reinterpret_cast<int64_t>(one.to) + done,
                    reinterpret_cast<int64_t>(one.from) + done,
                    std::min(one.bytes - done, kLongestCopy));
      }
    }
  }

 private:
  struct Copier {
    KernelSource source;
    std::unique_ptr<LoadedKernel> executable;
  };

  void launch_copy(void* stream, int64_t to, int64_t from, int64_t bytes) const {
    const bool aligned = (to | from | bytes) % chip().vector_bytes == 0;
    const auto& [source, executable] = copier(aligned);
    const std::array symbols{aligned ? bytes / byte_size(DType::I32) : bytes};
    std::vector<int64_t> words{to, from};
    for (const Parameter& size : source.parameters) words.push_back(size.evaluate(symbols));
    executable->launch({words, evaluate(source.tasks, symbols), stream});
  }

  // Built with no lock held: the toolchain may wait for a thread that wants this too.
  const Copier& copier(bool aligned) const {
    std::unique_lock lock(mutex_);
    if (const auto known = copiers_.find(aligned); known != copiers_.end()) return known->second;
    lock.unlock();
    const LoopNest nest = copy_nest(aligned ? DType::I32 : DType::I8);
    const int lanes = aligned ? chip().vector_bytes / byte_size(DType::I32) : 1;
    const Workload workload{{kTypicalCopy}, 1, {aligned, true, lanes, nest.extents}};
    Copier made{emit({nest, tilings(nest, workload).at(0)}, workload.assumptions, "ferrite_copy"),
                {}};
    made.executable = load(made.source, build(made.source.text));
    lock.lock();
    const Copier& kept = copiers_.try_emplace(aligned, std::move(made)).first->second;
    lock.unlock();
    return kept;
  }

  Description description_;
  std::unique_ptr<Toolchain> toolchain_;
  std::string fingerprint_;
  mutable std::mutex mutex_;
  mutable std::map<bool, Copier> copiers_;
};

}  // namespace
}  // namespace ferrite::triton

namespace ferrite {

std::shared_ptr<Target> make_triton_target(triton::Description description,
                                           std::unique_ptr<triton::Toolchain> toolchain) {
  return std::make_shared<triton::TritonTarget>(std::move(description), std::move(toolchain));
}

}  // namespace ferrite
