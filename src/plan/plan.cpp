#include "plan/plan.h"

#include <algorithm>

#include "plan/in_place.h"
#include "plan/kernel_call.h"
#include "support/text.h"

namespace ferrite {
namespace {

bool gives_fresh_memory(const Call& call) {
  const Node& node = call.node;
  return call.kind == CallKind::Library && node.results.size() == 1 && node.mutated.empty();
}

class Planner {
 public:
  Planner(Program program, std::vector<Segment> segments)
      : plan_{std::move(program), {}, {}, {}, {}, std::move(segments)},
        program_(plan_.program),
        first_use_(program_.buffers.size(), kUnused),
        reusable_(program_.buffers.size(), true),
        own_(program_.buffers.size()),
        last_use_(program_.buffers.size(), kUnused) {
    plan_.layout_matters.resize(program_.buffers.size());
  }

  Plan run(bool in_place) {
    const int count = static_cast<int>(program_.steps.size());
    for (int i = 0; i < count; ++i) plan_.instructions.push_back(instruction_for(i));
    for (const ValueId id : references_in(program_.outputs)) {
      use(program_.values[id], count, plan_.exit);
    }
    plan_.entry.received = program_.inputs;
    for (BufferId id = 0; id < program_.buffers.size(); ++id) {
      if (last_use_[id] >= 0 && last_use_[id] < count) {
        plan_.instructions[last_use_[id]].released.push_back(id);
      }
    }
    for (const BufferId id : program_.inputs) {
      if (last_use_[id] == kUnused) plan_.entry.released.push_back(id);
    }
    std::vector<int> segment_start(count);
    for (const Segment& segment : plan_.segments) {
      std::fill(segment_start.begin() + segment.begin, segment_start.begin() + segment.end,
                segment.begin);
    }
    for (int i = 1; i < count; ++i) {
      if (in_place) overwrite(i, segment_start[i]);
      reuse(plan_.instructions[i - 1], plan_.instructions[i], segment_start[i]);
    }
    return std::move(plan_);
  }

 private:
  static constexpr int kUnused = -1;

  void touch(BufferId id, int step, Instruction& instruction) {
    if (first_use_[id] == kUnused) {
      first_use_[id] = step;
      own_[id] = program_.buffers[id].computed;
      if (own_[id]) instruction.allocations.push_back({id});
    }
    last_use_[id] = step;
  }

  void use(const Tensor& operand, int step, Instruction& instruction) {
    touch(operand.buffer, step, instruction);
    if (!is_whole(program_, operand)) plan_.layout_matters[operand.buffer] = true;
  }

  Instruction instruction_for(int index) {
    const Step& step = program_.steps[index];
    Instruction instruction;
    if (!step.call) {
      instruction.kernel = make_kernel_call(program_, step);
      for (const BufferId id : instruction.kernel->buffers) {
        touch(id, index, instruction);
        plan_.layout_matters[id] = true;
      }
      return instruction;
    }
    for (const ValueId id : references_in(step.call->node.arguments)) {
      use(program_.values[id], index, instruction);
      // An arbitrary operator may keep its operand, or return a view of it.
      if (step.call->kind != CallKind::Library) reusable_[program_.values[id].buffer] = false;
    }
    for (const ValueId id : step.call->node.results) {
      if (id == kNoValue) continue;
      touch(program_.values[id].buffer, index, instruction);
      instruction.received.push_back(program_.values[id].buffer);
      own_[program_.values[id].buffer] = gives_fresh_memory(*step.call);
    }
    return instruction;
  }

  bool is_spare(BufferId id, int segment_start) const {
    return own_[id] && reusable_[id] && first_use_[id] >= segment_start;
  }

  void overwrite(int index, int segment_start) {
    const Step& step = program_.steps[index];
    Instruction& instruction = plan_.instructions[index];
    std::map<BufferId, BufferId> overwritten;
    for (Allocation& allocation : instruction.allocations) {
      const auto donor = std::ranges::find_if(instruction.released, [&](BufferId id) {
        return is_spare(id, segment_start) && first_use_[id] < index &&
               can_overwrite(program_, step, id, allocation.buffer);
      });
      if (donor == instruction.released.end()) continue;
      overwritten[allocation.donor = *donor] = allocation.buffer;
      instruction.released.erase(donor);
    }
    instruction.overwrites = !overwritten.empty();
    if (instruction.overwrites) instruction.kernel = make_kernel_call(program_, step, overwritten);
  }

  // Only from one step to the next: holding a buffer any longer could raise the peak. Memory
  // does not pass between segments, as a replay has its own.
  void reuse(Instruction& previous, Instruction& next, int segment_start) const {
    for (Allocation& allocation : next.allocations) {
      if (allocation.donor != kNoBuffer) continue;
      const auto donor =
          std::find_if(previous.released.begin(), previous.released.end(), [&](BufferId id) {
            const Buffer& buffer = program_.buffers[id];
            return buffer.computed && is_spare(id, segment_start) &&
                   buffer.type == program_.buffers[allocation.buffer].type;
          });
      if (donor == previous.released.end()) continue;
      allocation.donor = *donor;
      previous.released.erase(donor);
    }
  }

  Plan plan_;
  const Program& program_;
  std::vector<int> first_use_;
  std::vector<bool> reusable_;
  std::vector<bool> own_;  // made by the plan or a library, with a storage to itself
  std::vector<int> last_use_;
};

}  // namespace

Plan make_plan(Program program, std::vector<Segment> segments, bool in_place) {
  return Planner(std::move(program), std::move(segments)).run(in_place);
}

bool is_whole(const Program& program, const Tensor& operand) {
  const std::optional<TensorType>& type = program.buffers[operand.buffer].type;
  return !type || *type == operand;
}

void append(std::string& out, const Plan& plan) {
  for (size_t i = 0; i < plan.instructions.size(); ++i) {
    const Instruction& instruction = plan.instructions[i];
    for (const auto& [buffer, donor] : instruction.allocations) {
      out += cat("b", buffer, " = ", donor == kNoBuffer ? "new" : cat("reused b", donor), " ",
                 plan.program.type_of(buffer), "\n");
    }
    if (const std::optional<KernelCall>& kernel = instruction.kernel) {
      out += cat(kernel->name, "(b", join(kernel->buffers, ", b"), ") ", kernel->nest);
    } else if (const std::optional<Call>& call = plan.program.steps[i].call) {
      out += cat(call->node, "\n");
    }
    if (!instruction.released.empty())
      out += cat("release b", join(instruction.released, ", b"), "\n");
  }
}

}  // namespace ferrite
