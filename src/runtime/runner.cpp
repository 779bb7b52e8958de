#include "runtime/runner.h"

#include <algorithm>

#include "runtime/words.h"
#include "support/error.h"

namespace ferrite {
namespace {

class KernelRunner final : public Runner {
 public:
  KernelRunner(const KernelCall& call, const RunnerContext& context)
      : call_(call),
        kernel_(*context.kernels[call.kernel]),
        device_(context.executable.kernels[call.kernel].device),
        is_on_host_(device_.is_host()) {}

  void run(Frame& frame) const override {
    Words<int64_t> symbols(call_.symbols.size());
    Words<void*> pointers(call_.buffers.size());
    std::ranges::transform(call_.symbols, symbols.span().begin(),
                           [&](int symbol) { return frame.symbols()[symbol]; });
    std::ranges::transform(call_.buffers, pointers.span().begin(),
                           [&](BufferId buffer) { return frame.data(buffer); });
    void* const stream = frame.stream(device_);
    Host& host = frame.host(device_);
    const auto launch = [&] {
      if (call_.batch == 1) return kernel_.launch(symbols.span(), pointers.span(), stream, host);
      kernel_.launch(members_of({symbols.span(), pointers.span()}), stream, host);
    };
    // Only on the host does a launch wait for the kernel.
    if (is_on_host_) {
      host.unblocked(std::cref(launch));
    } else {
      launch();
    }
  }

 private:
  std::vector<KernelArguments> members_of(const KernelArguments& all) const {
    const size_t symbols = all.symbols.size() / call_.batch;
    const size_t buffers = all.buffers.size() / call_.batch;
    std::vector<KernelArguments> members;
    members.reserve(call_.batch);
    for (int i = 0; i < call_.batch; ++i) {
      members.push_back(
          {all.symbols.subspan(i * symbols, symbols), all.buffers.subspan(i * buffers, buffers)});
    }
    return members;
  }

  const KernelCall& call_;
  Kernel& kernel_;
  const Device& device_;
  bool is_on_host_;
};

class ExternRunner final : public Runner {
 public:
  explicit ExternRunner(const ExternCall& call) : call_(call) {}

  void run(Frame& frame) const override {
    std::vector<Operand> operands;
    operands.reserve(call_.arguments.size());
    for (const Argument& argument : call_.arguments) operands.push_back(frame.operand(argument));
    std::vector<Object> results = frame.framework().call(call_.op, operands);
    if (call_.results.empty()) return;
    if (results.size() != call_.results.size()) {
      throw UserError(cat(call_.op.name, " gave ", results.size(), " results, but was traced with ",
                          call_.results.size()));
    }
    for (size_t i = 0; i < results.size(); ++i) {
      if (call_.results[i] != kNoValue)
        frame.set(frame.executable().values[call_.results[i]].buffer, std::move(results[i]));
    }
  }

 private:
  const ExternCall& call_;
};

}  // namespace

const DeviceRuntime& runtime_for(std::span<const DeviceRuntime> devices, const Device& device) {
  const auto found = std::ranges::find(devices, device, &DeviceRuntime::device);
  if (found == devices.end()) throw UserError(cat("the executable needs a backend for ", device));
  return *found;
}

std::unique_ptr<Runner> make_runner(const KernelCall& call, const RunnerContext& context) {
  return std::make_unique<KernelRunner>(call, context);
}

std::unique_ptr<Runner> make_runner(const ExternCall& call, const RunnerContext& /*context*/) {
  return std::make_unique<ExternRunner>(call);
}

std::unique_ptr<Runner> make_runner(const Instruction& instruction, const RunnerContext& context) {
  const auto runner_for = [&]<typename Work>(const Work& work) -> std::unique_ptr<Runner> {
    if constexpr (std::same_as<Work, std::monostate>) {
      throw UserError("the executable has an instruction with nothing to do");
    } else {
      return make_runner(work, context);
    }
  };
  return std::visit(runner_for, instruction.work);
}

}  // namespace ferrite
