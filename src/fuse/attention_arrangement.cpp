#include "fuse/attention_arrangement.h"

#include <algorithm>

#include "fuse/attention_factors.h"
#include "fuse/kernel_size.h"
#include "fuse/position_divisions.h"
#include "ir/axes.h"

namespace ferrite {
namespace {

constexpr int kFarthestGradient = 16;  // steps

auto contracts_in(const LoopNest& nest) {
  return std::ranges::count(nest.body, OpKind::Contract, &Op::kind);
}

// Empty unless one of the two computes all the products that the other needs.
std::optional<LoopNest> with_shared_scores(const LoopNest& first, const LoopNest& second) {
  if (!second.body.has(OpKind::Weigh) || first.extents != second.extents) return std::nullopt;
  LoopNest both = first;
  Copier(second.body, both.axes()).copy_all(both.body);
  const bool shares = contracts_in(both) == std::max(contracts_in(first), contracts_in(second));
  return shares && size_of(both).operations <= kLargestKernel.operations ? std::optional(both)
                                                                         : std::nullopt;
}

// Whether the step at `position` may change places with all those from `begin` to `end`.
bool can_pass(const Program& program, int position, int begin, int end) {
  const Footprint own = footprint_of(program, program.steps[position]);
  const auto meet = [](const std::vector<BufferId>& a, const std::vector<BufferId>& b) {
    return std::ranges::find_first_of(a, b) != a.end();
  };
  return std::all_of(program.steps.begin() + begin, program.steps.begin() + end,
                     [&](const Step& step) {
                       const Footprint other = footprint_of(program, step);
                       return !step.mutates && (step.is_nest() || step.typed() != nullptr) &&
                              !meet(own.writes, other.reads) && !meet(own.reads, other.writes);
                     });
}

// Returns whether the step at `first` has moved to a later place.
bool merge_with_later_gradient(Program& program, int first, const TargetInfo& target_info) {
  std::vector<Step>& steps = program.steps;
  for (int second = first + 1; second < steps.size() && second <= first + kFarthestGradient;
       ++second) {
    if (!steps[second].is_nest() || steps[second].device != steps[first].device) continue;
    const std::optional<LoopNest> both =
        with_shared_scores(steps[first].nest(), steps[second].nest());
    if (!both || !target_info.takes(steps[first].device, *both)) continue;
    const bool rises = can_pass(program, second, first, second);
    if (!rises && !can_pass(program, first, first + 1, second + 1)) continue;
    const int kept = rises ? first : second, dropped = rises ? second : first;
    steps[kept].nest() = *both;
    steps[kept].origins = united(steps[kept].origins, steps[dropped].origins);
    steps.erase(steps.begin() + dropped);
    return !rises;
  }
  return false;
}

}  // namespace

void arrange_attention(Program& program, const TargetInfo& target_info) {
  for (int position = 0; position < program.steps.size(); ++position) {
    const Step& step = program.steps[position];
    if (!step.is_nest() || !is_attention(step.nest())) continue;
    const bool streams = target_info.streams_factors(step.device, step.nest());
    if ((streams || target_info.is_tiled(step.device)) && step.nest().body.has(OpKind::Weigh) &&
        merge_with_later_gradient(program, position, target_info)) {
      --position;
      continue;
    }
    // Rows that are streamed must stay one axis.
    LoopNest& nest = program.steps[position].nest();
    nest = with_divided_axes_split(nest, nest.outer_rank - (streams ? 2 : 1));
    if (!streams) continue;
    nest = with_position_divisions_as_indices(nest);
    const std::vector<Step> copies = copy_irregular_factors(program, program.steps[position]);
    program.steps.insert(program.steps.begin() + position, copies.begin(), copies.end());
    position += static_cast<int>(copies.size());
  }
}

}  // namespace ferrite
