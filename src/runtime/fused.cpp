// Runs a FusedCall as its kernel or as its parts, whichever is the faster.
#include <algorithm>
#include <bit>

#include "runtime/runner.h"
#include "runtime/words.h"
#include "support/text.h"
#include "sym/substitute.h"

namespace ferrite {
namespace {

class FusedRunner final : public Runner {
 public:
  FusedRunner(const FusedCall& call, const RunnerContext& context)
      : call_(call),
        codes_(context.executable.kernels),
        runtime_(runtime_for(context.devices, codes_[call.kernel.kernel].device)),
        choices_(context.choices),
        kernels_(context.kernels),
        launches_{&call.kernel} {
    for (const KernelCall& sequel : call.sequels) launches_.push_back(&sequel);
    for (const KernelCall* launch : launches_) generated_.push_back(make_runner(*launch, context));
    for (const Instruction& part : call.unfused) parts_.push_back(make_runner(part, context));
  }

  // The library comes first, so it runs until the kernel has been timed and is faster. A near tie
  // does not go to the library, whose further launches also take the host's time.
  void run(Frame& frame) const override {
    if (!is_eligible(frame)) return run_parts(frame);
    if (!call_.eligibility.is_timed) return run_generated(frame);
    const std::array candidates{Candidate{"unfused", [&] { run_parts(frame); }},
                                Candidate{"generated", [&] { run_generated(frame); }}};
    const std::optional<int> chosen =
        choices_.choose(runtime_, key_in(frame), candidates, {.favours_first = false},
                        frame.stream(runtime_.device), frame.host(runtime_.device));
    candidates[chosen.value_or(0)].launch();
  }

 private:
  bool is_eligible(Frame& frame) const {
    if (evaluate(call_.eligibility.surplus, frame.symbols()) < 0) return false;
    return !call_.eligibility.needs_guards ||
           std::ranges::all_of(
               launches_, [&](const KernelCall* launch) { return can_launch(*launch, frame); });
  }

  // With no compiler, such a kernel has only the variants that ran before it was stored.
  bool can_launch(const KernelCall& launch, Frame& frame) const {
    const auto& [kernel, buffers, symbols, batch] = launch;
    Words<int64_t> values(symbols.size());
    Words<void*> pointers(buffers.size());
    std::ranges::transform(symbols, values.span().begin(),
                           [&](int symbol) { return frame.symbols()[symbol]; });
    std::ranges::transform(buffers, pointers.span().begin(),
                           [&](BufferId buffer) { return frame.data(buffer); });
    const Kernel& guarded = *kernels_[kernel];
    return guarded.passes_guards(values.span(), pointers.span()) &&
           (runtime_.tuner ||
            guarded.holds_variant(values.span(), pointers.span(), frame.stream(runtime_.device)));
  }

  // Sizes between two powers of two share a choice.
  std::string key_in(const Frame& frame) const {
    std::string key;
    for (const KernelCall* launch : launches_) {
      key += cat(key.empty() ? "" : ", ", codes_[launch->kernel].name);
      for (const int symbol : launch->symbols) {
        const auto size = static_cast<uint64_t>(frame.symbols()[symbol]);
        key += cat(" ", static_cast<int>(std::bit_width(size - 1)));
      }
    }
    return key;
  }

  void run_generated(Frame& frame) const {
    for (const auto& runner : generated_) runner->run(frame);
  }

  void run_parts(Frame& frame) const {
    for (size_t i = 0; i < parts_.size(); ++i) {
      const Instruction& part = call_.unfused[i];
      for (const Allocation& allocation : part.allocations) frame.allocate(allocation.buffer);
      // A library makes its own results, so the room that the kernel would have needed goes first.
      for (const BufferId buffer : part.received) frame.release(buffer);
      parts_[i]->run(frame);
      for (const BufferId buffer : part.received)
        frame.conform(buffer, [] { return "a result of a library"; });
      for (const BufferId buffer : part.released) frame.release(buffer);
    }
  }

  const FusedCall& call_;
  const std::vector<KernelCode>& codes_;
  const DeviceRuntime& runtime_;
  Choices& choices_;
  std::span<const std::shared_ptr<Kernel>> kernels_;
  std::vector<const KernelCall*> launches_;  // the kernel and its sequels
  std::vector<std::unique_ptr<Runner>> generated_, parts_;
};

}  // namespace

std::unique_ptr<Runner> make_runner(const FusedCall& call, const RunnerContext& context) {
  return std::make_unique<FusedRunner>(call, context);
}

}  // namespace ferrite
