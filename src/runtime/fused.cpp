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
        code_(context.executable.kernels[call.kernel.kernel]),
        runtime_(runtime_for(context.devices, code_.device)),
        choices_(context.choices),
        guarded_(*context.kernels[call.kernel.kernel]),
        kernel_(make_runner(call.kernel, context)),
        sequel_(call.sequel ? make_runner(*call.sequel, context) : nullptr) {
    for (const Instruction& part : call.unfused) parts_.push_back(make_runner(part, context));
  }

  // The library comes first, so it runs until the kernel has been timed and is clearly faster.
  void run(Frame& frame) const override {
    if (!is_eligible(frame)) return run_parts(frame);
    if (!call_.eligibility.is_timed) return run_generated(frame);
    const std::array candidates{Candidate{"unfused", [&] { run_parts(frame); }},
                                Candidate{"generated", [&] { run_generated(frame); }}};
    const std::optional<int> chosen =
        choices_.choose(runtime_, key_in(frame), candidates, {}, frame.stream(code_.device),
                        frame.host(code_.device));
    candidates[chosen.value_or(0)].launch();
  }

 private:
  bool is_eligible(const Frame& frame) const {
    if (evaluate(call_.eligibility.surplus, frame.symbols()) < 0) return false;
    if (!call_.eligibility.needs_guards) return true;
    const auto& [kernel, buffers, symbols, batch] = call_.kernel;
    Words<int64_t> values(symbols.size());
    Words<void*> pointers(buffers.size());
    std::ranges::transform(symbols, values.span().begin(),
                           [&](int symbol) { return frame.symbols()[symbol]; });
    std::ranges::transform(buffers, pointers.span().begin(),
                           [&](BufferId buffer) { return frame.data(buffer); });
    return guarded_.passes_guards(values.span(), pointers.span());
  }

  // Sizes between two powers of two share a choice.
  std::string key_in(const Frame& frame) const {
    std::string key = code_.name;
    for (const int symbol : call_.kernel.symbols)
      key +=
          cat(" ",
              static_cast<int>(std::bit_width(static_cast<uint64_t>(frame.symbols()[symbol] - 1))));
    return key;
  }

  void run_generated(Frame& frame) const {
    kernel_->run(frame);
    if (sequel_) sequel_->run(frame);
  }

  void run_parts(Frame& frame) const {
    for (size_t i = 0; i < parts_.size(); ++i) {
      const Instruction& part = call_.unfused[i];
      for (const Allocation& allocation : part.allocations) frame.allocate(allocation.buffer);
      parts_[i]->run(frame);
      for (const BufferId buffer : part.received)
        frame.conform(buffer, [] { return "a result of a library"; });
      for (const BufferId buffer : part.released) frame.release(buffer);
    }
  }

  const FusedCall& call_;
  const KernelCode& code_;
  const DeviceRuntime& runtime_;
  Choices& choices_;
  const Kernel& guarded_;
  std::unique_ptr<Runner> kernel_, sequel_;
  std::vector<std::unique_ptr<Runner>> parts_;
};

}  // namespace

std::unique_ptr<Runner> make_runner(const FusedCall& call, const RunnerContext& context) {
  return std::make_unique<FusedRunner>(call, context);
}

}  // namespace ferrite
