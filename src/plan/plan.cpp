#include "plan/plan.h"

#include <algorithm>

#include "fuse/live_memory.h"
#include "ir/footprint.h"
#include "plan/in_place.h"
#include "plan/library_calls.h"
#include "plan/numbering.h"
#include "plan/reuse.h"
#include "support/text.h"

namespace ferrite {
namespace {

bool gives_fresh_memory(const Call& call) {
  const Node& node = call.node;
  return call.kind == CallKind::Library && node.results.size() == 1 && node.mutated.empty();
}

Executable outline_of(const Program& program, std::vector<Segment> segments) {
  Executable executable{.buffers = {},
                        .values = program.values,
                        .inputs = program.inputs,
                        .outputs = program.outputs,
                        .symbol_count = program.symbol_count,
                        .fixed_symbols = program.fixed_symbols,
                        .segments = std::move(segments)};
  for (const Buffer& buffer : program.buffers)
    executable.buffers.push_back({buffer.type, buffer.bindings, buffer.size_checks});
  for (const Step& step : program.steps) {
    if (!step.mutates) continue;
    for (const BufferId id : footprint_of(program, step).writes)
      executable.buffers[id].is_mutated = true;
  }
  return executable;
}

class Planner {
 public:
  Planner(Program program, const TargetInfo& target_info, Rewrites& rewrites,
          std::vector<Segment> segments)
      : plan_{std::move(program), {}},
        program_(plan_.program),
        executable_(plan_.executable = outline_of(program_, std::move(segments))),
        target_info_(target_info),
        rewrites_(rewrites),
        uses_(program_.buffers.size()),
        nests_(program_.steps.size()) {}

  Plan run(const MemoryBudget& budget) {
    const int count = static_cast<int>(program_.steps.size());
    std::vector<Instruction>& instructions = executable_.instructions;
    for (int i = 0; i < count; ++i) instructions.push_back(instruction_for(i));
    for (const ValueId id : references_in(program_.outputs))
      read(program_.values[id], count, executable_.exit);
    executable_.entry.received = program_.inputs;
    for (BufferId id = 0; id < program_.buffers.size(); ++id) {
      const int last = uses_[id].last;
      if (last >= 0 && last < count) instructions[last].released.push_back(id);
    }
    for (const BufferId id : program_.inputs) {
      if (uses_[id].last == kUnused) executable_.entry.released.push_back(id);
    }
    std::vector<int> segment_start(count);
    for (const Segment& segment : executable_.segments) {
      std::fill(segment_start.begin() + segment.begin, segment_start.begin() + segment.end,
                segment.begin);
    }
    for (int i = 1; i < count; ++i) {
      rewrites_.apply("in_place", [&] { return overwrite(i, segment_start[i]); });
    }
    std::vector<bool> spare(uses_.size());
    for (BufferId id = 0; id < uses_.size(); ++id)
      spare[id] = uses_[id].is_allocated && is_spare(id, 0);
    reuse_memory(executable_, budget, spare);
    for (int i = 0; i < count; ++i) {
      const Step& step = program_.steps[i];
      if (!step.is_nest()) continue;
      auto* const fused = std::get_if<FusedCall>(&instructions[i].work);
      (fused != nullptr ? fused->kernel : instructions[i].work.emplace<KernelCall>()) =
          kernel_call(std::move(nests_[i]), step);
    }
    return std::move(plan_);
  }

 private:
  static constexpr int kUnused = -1;

  struct Use {
    int first = kUnused, last = kUnused;  // steps
    bool is_allocated = false;            // by the plan
    bool is_own = false;                  // made by the plan or a library, with a storage to itself
    bool is_reusable = true;
  };

  void touch(BufferId id, int step, Instruction& instruction, bool allocates = false) {
    Use& use = uses_[id];
    if (use.first == kUnused) {
      use.first = step;
      use.is_own = use.is_allocated = allocates || program_.buffers[id].computed;
      if (use.is_allocated) instruction.allocations.push_back({id});
    }
    use.last = step;
  }

  void read(const Tensor& operand, int step, Instruction& instruction) {
    touch(operand.buffer, step, instruction);
    if (!executable_.is_whole(operand)) executable_.buffers[operand.buffer].checks_layout = true;
  }

  // Touches a buffer that the step reaches by address, so that its layout must be checked.
  void address(BufferId id, int step, Instruction& instruction, bool allocates = false) {
    touch(id, step, instruction, allocates);
    executable_.buffers[id].checks_layout = true;
  }

  Instruction instruction_for(int index) {
    Instruction instruction;
    std::visit([&](const auto& work) { plan(work, index, instruction); },
               program_.steps[index].work);
    return instruction;
  }

  void plan(const LoopNest& nest, int index, Instruction& instruction) {
    nests_[index] = numbered(program_, program_.steps[index], nest);
    for (const LoopNest& member : program_.steps[index].batch) {
      const NumberedNest next = numbered(program_, {}, member);
      std::ranges::copy(next.buffers, std::back_inserter(nests_[index].buffers));
      std::ranges::copy(next.symbols, std::back_inserter(nests_[index].symbols));
      ++nests_[index].batch;
    }
    for (const BufferId id : nests_[index].buffers) address(id, index, instruction);
    instruction.work = KernelCall{};
    const Step& step = program_.steps[index];
    if (step.unfused.empty()) return;
    FusedCall call{.kernel = {}, .unfused = {}, .eligibility = step.eligibility};
    for (const LoopNest& sequel : step.sequels)
      call.sequels.push_back(plan_part(step, sequel, index, instruction));
    call.unfused = plan_unfused(index);
    instruction.work = std::move(call);
  }

  KernelCall plan_part(const Step& step, const LoopNest& nest, int index,
                       Instruction& instruction) {
    NumberedNest part = numbered(program_, step, nest);
    for (const BufferId id : part.buffers) address(id, index, instruction);
    return kernel_call(std::move(part), step);
  }

  // What passes between the parts is their own to allocate and release.
  std::vector<Instruction> plan_unfused(int index) {
    std::vector<Instruction> parts;
    std::map<BufferId, size_t> last_parts;
    for (const Step& step : program_.steps[index].unfused) {
      for (const BufferId id : buffers_of(footprint_of(program_, step)))
        last_parts[id] = parts.size();
      Instruction& part = parts.emplace_back();
      if (step.is_nest()) {
        part.work = plan_part(step, step.nest(), index, part);
      } else {
        plan_matmul(step, index, part);
      }
    }
    const std::vector<BufferId> shared = buffers_of(footprint_of(program_, program_.steps[index]));
    for (const auto& [id, last] : last_parts) {
      if (std::ranges::binary_search(shared, id)) continue;
      uses_[id] = {};
      parts[last].released.push_back(id);
    }
    return parts;
  }

  void plan(const Typed<Matmul>& /*matmul*/, int index, Instruction& instruction) {
    plan_matmul(program_.steps[index], index, instruction);
  }

  void plan_matmul(const Step& step, int index, Instruction& instruction) {
    const auto& matmul = std::get<Typed<Matmul>>(step.work);
    std::optional<MatmulCall> call = matmul_call_for(program_, matmul, target_info_, rewrites_);
    if (!call) return plan(static_cast<const Call&>(matmul), index, instruction);
    for (const BufferId id : footprint_of(program_, step).reads) address(id, index, instruction);
    address(call->result.buffer, index, instruction, true);
    const BufferId product = program_.values[matmul.operation.result].buffer;
    const auto call_of = [&](const LoopNest& nest) {
      return kernel_call(numbered(program_, step, nest, {{product, call->result.buffer}}), step);
    };
    if (matmul.epilogue) call->epilogue->kernel = call_of(*matmul.epilogue);
    if (!matmul.generated) {
      instruction.work = std::move(*call);
      return;
    }
    const auto& [nest, rows, most_rows] = *matmul.generated;
    FusedCall few_rows{
        call_of(nest), {}, {.surplus = min(most_rows - rows, rows - 1), .is_timed = false}};
    if (call->epilogue) few_rows.sequels.push_back(call->epilogue->kernel);
    Instruction library{.work = std::move(*call)};
    if (matmul.prologue) {  // its result exists only while the library needs it
      const BufferId operand = matmul.prologue->body[writes_of(matmul.prologue->body).front()].ref;
      few_rows.unfused.push_back({.allocations = {{operand}}, .work = call_of(*matmul.prologue)});
      library.released.push_back(operand);
    }
    few_rows.unfused.push_back(std::move(library));
    instruction.work = std::move(few_rows);
  }

  void plan(const Typed<Convolution>& convolution, int index, Instruction& instruction) {
    std::optional<ConvolutionCall> call = convolution_call_for(program_, convolution);
    // PyTorch's operator may put a result of its own in the planned one's place.
    if (call) touch(call->result, index, instruction, true);
    plan(static_cast<const Call&>(convolution), index, instruction);
    if (call) instruction.work = std::move(*call);
  }

  void plan(const Typed<Attention>& attention, int index, Instruction& instruction) {
    plan(static_cast<const Call&>(attention), index, instruction);
    // The guard reads operands by address, and each kernel lays its results out in its own way.
    for (const BufferId id : buffers_of(footprint_of(program_, program_.steps[index])))
      address(id, index, instruction);
    instruction.work = attention.operation;
  }

  void plan(const Invoke& invoke, int index, Instruction& instruction) {
    plan(static_cast<const Call&>(invoke), index, instruction);
    const auto& [control, subgraphs, predicate, operands] = invoke.invocation;
    instruction.work = InvokeCall{control, subgraphs, predicate, operands, invoke.node.results};
  }

  void plan(const Call& call, int index, Instruction& instruction) {
    for (const ValueId id : references_in(call.node.arguments)) {
      read(program_.values[id], index, instruction);
      // An arbitrary operator may keep its operand, or return a view of it.
      if (call.kind != CallKind::Library) uses_[program_.values[id].buffer].is_reusable = false;
    }
    for (const ValueId id : call.node.results) {
      if (id == kNoValue) continue;
      touch(program_.values[id].buffer, index, instruction);
      instruction.received.push_back(program_.values[id].buffer);
      uses_[program_.values[id].buffer].is_own = gives_fresh_memory(call);
    }
    instruction.work = extern_call_for(call);
  }

  bool is_spare(BufferId id, int segment_start) const {
    return uses_[id].is_own && uses_[id].is_reusable && uses_[id].first >= segment_start;
  }

  // Returns whether the step now stores a result over an operand.
  bool overwrite(int index, int segment_start) {
    const Step& step = program_.steps[index];
    Instruction& instruction = executable_.instructions[index];
    std::map<BufferId, BufferId> overwritten;
    for (Allocation& allocation : instruction.allocations) {
      const auto donor = std::ranges::find_if(instruction.released, [&](BufferId id) {
        return is_spare(id, segment_start) && uses_[id].first < index &&
               can_overwrite(program_, step, id, allocation.buffer);
      });
      if (donor == instruction.released.end()) continue;
      overwritten[allocation.donor = *donor] = allocation.buffer;
      instruction.released.erase(donor);
    }
    if (overwritten.empty()) return false;
    nests_[index] = numbered(program_, step, step.nest(), overwritten);
    return true;
  }

  // Equal nests become one of the executable's kernels.
  KernelCall kernel_call(NumberedNest nest, const Step& step) {
    const Device& device = step.device;
    const auto [known, is_new] = kernels_.try_emplace(
        cat(device, "\n", nest.batch, "\n", identity_of(nest.nest)), std::ssize(plan_.nests));
    if (is_new) {
      executable_.kernels.push_back({nest.name, device});
      plan_.nests.push_back(std::move(nest.nest));
      plan_.batches.push_back(nest.batch);
    }
    return {known->second, std::move(nest.buffers), std::move(nest.symbols), nest.batch};
  }

  Plan plan_;
  const Program& program_;
  Executable& executable_;
  const TargetInfo& target_info_;
  Rewrites& rewrites_;
  std::vector<Use> uses_;            // by buffer
  std::vector<NumberedNest> nests_;  // by step, where it has one
  std::map<std::string, int> kernels_;
};

}  // namespace

Plan make_plan(Program program, const TargetInfo& target_info, const MemoryBudget& budget,
               Rewrites& rewrites, std::vector<Segment> segments) {
  return Planner(std::move(program), target_info, rewrites, std::move(segments)).run(budget);
}

void append(std::string& out, const Plan& plan) {
  const Executable& executable = plan.executable;
  for (size_t i = 0; i < executable.instructions.size(); ++i) {
    const Instruction& instruction = executable.instructions[i];
    for (const auto& [buffer, donor] : instruction.allocations) {
      out += cat("b", buffer, " = ", donor == kNoBuffer ? "new" : cat("reused b", donor), " ",
                 executable.type_of(buffer), "\n");
    }
    if (const auto* call = std::get_if<KernelCall>(&instruction.work)) {
      out += cat(executable.kernels[call->kernel].name, "(b", join(call->buffers, ", b"), ") ",
                 plan.nests[call->kernel]);
    } else {
      out += cat(plan.program.steps[i]);
    }
    if (!instruction.released.empty())
      out += cat("release b", join(instruction.released, ", b"), "\n");
  }
}

}  // namespace ferrite
