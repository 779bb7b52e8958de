#include "runtime/executor.h"

#include <algorithm>

#include "support/error.h"
#include "support/interrupt.h"
#include "sym/substitute.h"

namespace ferrite {

class Executor::Run {
 public:
  Run(const Executor& executor, Frame& frame)
      : executor_(executor),
        executable_(executor.executable_),
        frame_(frame),
        watcher_(frame.watcher()) {}

  void finish() {
    for (const auto& [symbol, value] : executable_.fixed_symbols) frame_.symbols()[symbol] = value;
    receive(executable_.entry, Watcher::kEntry);
    prepare_kernels();
    const std::vector<Segment>& segments = executable_.segments;
    if (segments.empty()) launch_steps(0, static_cast<int>(executable_.instructions.size()));
    for (size_t i = 0; i < segments.size(); ++i) {
      Replayer* const replayer = executor_.replayers_[i].get();
      if (replayer == nullptr || !replay(segments[i], *replayer))
        launch_steps(segments[i].begin, segments[i].end);
    }
    allocate(executable_.exit);
  }

 private:
  void launch_steps(int begin, int end) {
    for (int step = begin; step < end; ++step) {
      const Instruction& instruction = executable_.instructions[step];
      const Runner& runner = *executor_.runners_[step];
      allocate(instruction);
      if (watcher_ == nullptr) {
        runner.run(frame_);
      } else {
        watcher_->perform(step, frame_, [&] { runner.run(frame_); });
      }
      receive(instruction, step);
    }
  }

  bool replay(const Segment& segment, Replayer& replayer) {
    if (watcher_ != nullptr && !watcher_->allows_replay()) return false;
    const auto launch_on = [&](Frame& inner) {
      Run(executor_, inner).launch_steps(segment.begin, segment.end);
    };
    if (!replayer.replay(frame_, std::cref(launch_on))) return false;
    for (const BufferId buffer : segment.released) frame_.release(buffer);
    return true;
  }

  void allocate(const Instruction& instruction) {
    for (const auto& [buffer, donor] : instruction.allocations) {
      if (donor == kNoBuffer) {
        frame_.allocate(buffer);
      } else {
        frame_.move(donor, buffer);
      }
    }
  }

  void receive(const Instruction& instruction, int step) {
    for (const BufferId buffer : instruction.received) {
      // An invocation passes and returns a number as its symbols, with no object.
      if (!frame_[buffer] && (frame_.is_nested() || step != Watcher::kEntry)) continue;
      for (const Binding& binding : executable_.buffers[buffer].bindings)
        frame_.symbols()[binding.symbol] = read(buffer, binding);
    }
    for (const BufferId buffer : instruction.received) {
      for (const SizeCheck& check : executable_.buffers[buffer].size_checks)
        check.enforce(frame_.symbols());
      if (executable_.buffers[buffer].checks_layout)
        frame_.conform(buffer, [&] { return source_of(step); });
    }
    if (watcher_ != nullptr) watcher_->after(step, frame_);
    for (const BufferId buffer : instruction.released) frame_.release(buffer);
  }

  int64_t read(BufferId buffer, const Binding& binding) {
    const bool is_size = binding.source == Binding::Source::Size;
    if (executable_.buffers[buffer].type &&
        (is_size || binding.source == Binding::Source::Stride)) {
      const Strided actual = frame_.inspect(buffer);
      const std::span<const int64_t> values = is_size ? actual.sizes : actual.strides;
      if (binding.dimension < values.size()) return values[binding.dimension];
    }
    return frame_.framework().read(frame_[buffer], binding);
  }

  std::string source_of(int step) const {
    if (step == Watcher::kEntry) return "an input";
    const auto& work = executable_.instructions[step].work;
    if (std::holds_alternative<InvokeCall>(work)) return "a result of a subgraph";
    const auto* call = std::get_if<ExternCall>(&work);
    return cat("a result of ", call != nullptr ? call->op.name : "a library");
  }

  // A new shape may need many variants, which are quicker built together than as they come.
  void prepare_kernels() {
    {
      const std::scoped_lock lock(executor_.mutex_);
      if (executor_.prepared_for_ == frame_.symbols()) return;
    }
    for (const auto& [device, backend, tuner, guard] : executor_.devices_) {
      const std::vector<Upcoming> launches = executor_.upcoming(device, frame_.symbols());
      if (tuner && !launches.empty())
        tuner->prepare(launches, frame_.stream(device), frame_.host(device));
    }
    const std::scoped_lock lock(executor_.mutex_);
    executor_.prepared_for_ = frame_.symbols();
  }

  const Executor& executor_;
  const Executable& executable_;
  Frame& frame_;
  Watcher* watcher_;
};

Executor::Executor(Executable executable, std::vector<DeviceRuntime> devices,
                   std::vector<std::shared_ptr<Kernel>> kernels,
                   std::vector<std::shared_ptr<Executor>> subgraphs)
    : executable_(std::move(executable)),
      devices_(std::move(devices)),
      kernels_(std::move(kernels)),
      subgraphs_(std::move(subgraphs)),
      choices_(executable_.choices),
      from_input_(executable_.symbol_count) {
  for (const KernelCode& code : std::span(executable_.kernels).subspan(kernels_.size()))
    kernels_.push_back(std::make_shared<Kernel>(code, runtime_for(devices_, code.device).backend));
  for (const auto& [device, stored] : executable_.attention_guards) {
    for (DeviceRuntime& runtime : devices_) {
      if (runtime.device != device || runtime.attention_guard) continue;
      runtime.attention_guard =
          std::make_shared<attention::fallback::GuardKernels>(runtime.backend, nullptr, stored);
    }
  }
  for (const Executable& subgraph : std::span(executable_.subgraphs).subspan(subgraphs_.size()))
    subgraphs_.push_back(std::make_shared<Executor>(subgraph, devices_));
  const RunnerContext context{executable_, devices_, kernels_, choices_, subgraphs_};
  for (const Instruction& instruction : executable_.instructions) {
    check_interrupt();
    runners_.push_back(make_runner(instruction, context));
  }
  for (const Segment& segment : executable_.segments) {
    replayers_.emplace_back();
    if (!segment.is_captured()) continue;
    const DeviceRuntime& captured = runtime_for(devices_, executable_.captured_device);
    replayers_.back() = std::make_unique<Replayer>(executable_, segment, captured.backend);
  }
  for (const auto& [symbol, value] : executable_.fixed_symbols) from_input_[symbol] = true;
  for (const BufferId input : executable_.inputs) {
    for (const Binding& binding : executable_.buffers[input].bindings)
      from_input_[binding.symbol] = true;
  }
}

Executable Executor::snapshot() const {
  Executable filled = executable_;
  for (size_t i = 0; i < kernels_.size(); ++i) {
    const Device device = filled.kernels[i].device;
    filled.kernels[i] = kernels_[i]->code();
    filled.kernels[i].device = device;
  }
  filled.attention_guards.clear();
  for (const DeviceRuntime& runtime : devices_) {
    if (runtime.attention_guard)
      filled.attention_guards.emplace_back(runtime.device, runtime.attention_guard->code());
  }
  for (size_t i = 0; i < subgraphs_.size(); ++i) filled.subgraphs[i] = subgraphs_[i]->snapshot();
  filled.choices = choices_.all();
  return filled;
}

std::vector<Upcoming> Executor::upcoming(const Device& device,
                                         std::span<const int64_t> symbols) const {
  std::vector<Upcoming> launches;
  const auto is_known = [&](const KernelCall& call) {
    return executable_.kernels[call.kernel].device == device &&
           std::ranges::all_of(call.symbols, [&](int symbol) { return from_input_[symbol]; });
  };
  const auto add = [&](const KernelCall& call, bool is_for_other_sizes) {
    if (!is_known(call)) return;
    launches.push_back({kernels_[call.kernel].get(), {}, is_for_other_sizes});
    for (const int symbol : call.symbols) launches.back().symbols.push_back(symbols[symbol]);
  };
  const auto passes_guards = [&](const KernelCall& call) {
    if (!is_known(call)) return false;
    std::vector<int64_t> own;
    for (const int symbol : call.symbols) own.push_back(symbols[symbol]);
    return kernels_[call.kernel]->passes_guards(own, {});
  };
  std::function<void(const Instruction&, bool)> visit = [&](const Instruction& instruction,
                                                            bool is_spare) {
    if (const auto* call = std::get_if<KernelCall>(&instruction.work)) add(*call, is_spare);
    const auto* const fused = std::get_if<FusedCall>(&instruction.work);
    if (fused == nullptr || !is_known(fused->kernel)) return;
    const auto& [surplus, needs_guards, is_timed] = fused->eligibility;
    // A kernel that is only timed against its parts may fail to build, so it waits for its turn.
    if (!needs_guards && is_timed) return;
    const bool passes = !needs_guards || (passes_guards(fused->kernel) &&
                                          std::ranges::all_of(fused->sequels, passes_guards));
    const bool is_eligible = passes && evaluate(surplus, symbols) >= 0;
    if (passes) {
      add(fused->kernel, is_spare || !is_eligible);
      for (const KernelCall& sequel : fused->sequels) add(sequel, is_spare || !is_eligible);
    }
    for (const Instruction& part : fused->unfused)
      visit(part, is_spare || (is_eligible && !is_timed));
  };
  for (const Instruction& instruction : executable_.instructions) visit(instruction, false);
  return launches;
}

std::optional<std::vector<int64_t>> Executor::static_symbols() const {
  if (std::ranges::count(from_input_, true) != executable_.fixed_symbols.size()) return {};
  std::vector<int64_t> symbols(executable_.symbol_count);
  for (const auto& [symbol, value] : executable_.fixed_symbols) symbols[symbol] = value;
  return symbols;
}

std::vector<Operand> Executor::run(Framework& framework, std::vector<Object> inputs,
                                   Watcher* watcher) const {
  if (inputs.size() != executable_.inputs.size()) {
    throw UserError(
        cat("the graph takes ", executable_.inputs.size(), " inputs, not ", inputs.size()));
  }
  Frame frame(executable_, framework, watcher);
  for (size_t i = 0; i < inputs.size(); ++i) frame.set(executable_.inputs[i], std::move(inputs[i]));
  run(frame);
  std::vector<Operand> outputs;
  outputs.reserve(executable_.outputs.size());
  for (const Argument& output : executable_.outputs) {
    const auto alias = executable_.output_aliases.find(static_cast<int>(outputs.size()));
    if (alias == executable_.output_aliases.end()) {
      outputs.push_back(frame.operand(output));
      continue;
    }
    const auto& [kind, base, offset] = alias->second;
    const Tensor& view = executable_.values[std::get<Argument::Reference>(output.content).id];
    Object made =
        base == OutputAlias::kInput ? frame[view.buffer] : std::get<Object>(outputs[base].content);
    if (kind == OutputAlias::Kind::Detached) made = detach(framework, made);
    if (kind == OutputAlias::Kind::View) made = frame.tracked_view(made, view, offset);
    outputs.emplace_back(std::move(made));
  }
  return outputs;
}

void Executor::run(Frame& frame) const {
  try {
    Run(*this, frame).finish();
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    failed_at_ = frame.symbols();
    throw;
  }
}

std::vector<int64_t> Executor::failed_at() const {
  const std::scoped_lock lock(mutex_);
  return failed_at_;
}

}  // namespace ferrite
