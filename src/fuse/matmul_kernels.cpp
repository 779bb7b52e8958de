#include "fuse/matmul_kernels.h"

#include <algorithm>

#include "fuse/epilogues.h"
#include "fuse/grouped_nest.h"
#include "fuse/matmul_nest.h"
#include "ir/axes.h"
#include "support/interrupt.h"
#include "sym/bounds.h"
#include "sym/interval.h"

namespace ferrite {
namespace {

constexpr int kFarthestSibling = 4;  // steps

class TiledMatmulGenerator {
 public:
  TiledMatmulGenerator(Program& program, const TargetInfo& target_info)
      : program_(program), target_info_(target_info), epilogues_(program) {}

  int run() {
    int made = 0;
    for (int position = 0; position < program_.steps.size(); ++position) {
      check_interrupt();
      const Matmul* const matmul = matmul_at(position);
      if (matmul == nullptr || !generate(position, *matmul)) continue;
      ++made;
      --position;  // the nest may stand further on, and another step here
    }
    return made;
  }

 private:
  const Matmul* matmul_at(int position) const {
    const Step& step = program_.steps[position];
    const auto* const matmul = std::get_if<Typed<Matmul>>(&step.work);
    const bool is_open = matmul != nullptr && !matmul->generated;
    return is_open && target_info_.generates_matmuls(step.device) ? &matmul->operation : nullptr;
  }

  LoopNest nest_of(const MatmulOperands& x) {
    program_.buffers[x.result.buffer].rounds |= !target_info_.options.upcast_to_fp32;
    return matmul_nest(program_, x, x.rows());
  }

  bool generate(int position, const Matmul& matmul) {
    if (matmul.kind == Matmul::Kind::Grouped) {
      const std::optional<LoopNest> nest = grouped_nest(program_, matmul);
      return nest && try_replacing({position}, position, *nest);
    }
    const std::optional<MatmulOperands> x = MatmulOperands::of(program_, matmul);
    if (!x) return false;
    const LoopNest alone = nest_of(*x);
    if (const auto sibling = sibling_of(position, *x)) {
      const LoopNest other = nest_of(sibling->second);
      LoopNest both = alone;
      Copier(other.body, both.axes()).copy_all(both.body);
      if (try_with_epilogue({position, sibling->first}, both)) return true;
    }
    // With nothing to fuse, the library is too likely to win to repay a build.
    return try_with_epilogue({position}, alone) ||
           (target_info_.options.enabled.contains("matmul_kernel") &&
            try_replacing({position}, position, alone));
  }

  // A later matmul of the same activation and size, which the one at `position` can wait for.
  std::optional<std::pair<int, MatmulOperands>> sibling_of(int position,
                                                           const MatmulOperands& x) const {
    const std::vector<Step>& steps = program_.steps;
    for (int next = position + 1; next < steps.size() && next <= position + kFarthestSibling;
         ++next) {
      const Step& step = steps[next];
      if (step.mutates || (!step.is_nest() && step.typed() == nullptr) ||
          std::ranges::count(buffers_of(footprint_of(program_, step)), x.result.buffer) > 0) {
        break;
      }
      const Matmul* const matmul = matmul_at(next);
      const auto y = matmul != nullptr ? MatmulOperands::of(program_, *matmul) : std::nullopt;
      if (y && y->activation == x.activation && y->activation.buffer == x.activation.buffer &&
          y->result.sizes == x.result.sizes) {
        return std::pair{next, *y};
      }
    }
    return std::nullopt;
  }

  bool try_with_epilogue(std::vector<int> positions, const LoopNest& host) {
    const auto both = epilogues_.merged(positions, host);
    if (!both) return false;
    const auto& [reader, nest] = *both;
    const std::vector<BufferId> read = footprint_of(program_, program_.steps[reader]).reads;
    for (const int position : positions) {
      const BufferId product = footprint_of(program_, program_.steps[position]).writes.front();
      if (!std::ranges::binary_search(read, product)) return false;
    }
    const int place = positions.back();
    positions.push_back(reader);
    return try_replacing(positions, place, nest) ||
           try_replacing(positions, place, with_divided_axes_split(nest, nest.outer_rank));
  }

  // Puts the nest at `place`, which is one of the positions.
  bool try_replacing(const std::vector<int>& positions, int place, const LoopNest& nest) {
    std::vector<Step>& steps = program_.steps;
    Step fused{nest, steps[place].device};
    if (!target_info_.takes(fused.device, nest)) return false;
    fused.eligibility = target_info_.eligibility_of(fused.device, nest);
    const auto& [surplus, needs_guards, is_timed] = fused.eligibility;
    if (interval_of(surplus).high < 0) return false;
    const bool needs_parts = is_timed || needs_guards || !is_nonnegative(surplus);
    for (const BufferId id : footprint_of(program_, fused).writes)
      program_.buffers[id].computed = true;
    for (const int position : positions) {
      fused.origins = united(fused.origins, steps[position].origins);
      if (needs_parts) fused.unfused.push_back(steps[position]);
    }
    steps[place] = std::move(fused);
    for (auto position = positions.rbegin(); position != positions.rend(); ++position) {
      if (*position != place) steps.erase(steps.begin() + *position);
    }
    return true;
  }

  Program& program_;
  const TargetInfo& target_info_;
  EpilogueMerger epilogues_;
};

}  // namespace

int generate_matmuls(Program& program, const TargetInfo& target_info) {
  return TiledMatmulGenerator(program, target_info).run();
}

}  // namespace ferrite
