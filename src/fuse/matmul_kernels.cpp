#include "fuse/matmul_kernels.h"

#include <algorithm>

#include "fuse/epilogues.h"
#include "fuse/grouped_nest.h"
#include "fuse/live_memory.h"
#include "fuse/matmul_nest.h"
#include "fuse/matmul_readers.h"
#include "fuse/scaled_nest.h"
#include "ir/axes.h"
#include "support/interrupt.h"
#include "sym/bounds.h"
#include "sym/interval.h"

namespace ferrite {
namespace {

class TiledMatmulGenerator {
 public:
  TiledMatmulGenerator(Program& program, const TargetInfo& target_info)
      : program_(program), steps_(program.steps), target_info_(target_info), epilogues_(program) {}

  int run() {
    int made = 0;
    for (int position = 0; position < steps_.size(); ++position) {
      check_interrupt();
      const auto before = std::ssize(steps_);
      made += generate_with(position) ? 1 : 0;
      position -= static_cast<int>(before - std::ssize(steps_));
    }
    for (int position = 0; position < steps_.size(); ++position) {
      check_interrupt();
      made += generate_alone(position) ? 1 : 0;
    }
    return made;
  }

 private:
  // A matmul that could wait for a reader, and its nest. A grouped one's is still a single group's.
  struct Host {
    int position = 0;
    LoopNest nest;
  };

  const Typed<Matmul>* matmul_at(int position) const {
    const auto* const matmul = std::get_if<Typed<Matmul>>(&steps_[position].work);
    const bool is_open = matmul != nullptr && !matmul->generated;
    return is_open && target_info_.generates_matmuls(steps_[position].device) ? matmul : nullptr;
  }

  std::optional<LoopNest> nest_of(const Typed<Matmul>& step) {
    const Matmul& matmul = step.operation;
    program_.buffers[program_.values[matmul.result].buffer].rounds |=
        !target_info_.options.upcast_to_fp32;
    if (matmul.kind == Matmul::Kind::Scaled) return scaled_nest(program_, step);
    if (matmul.kind == Matmul::Kind::Grouped) return one_group_nest(program_, matmul);
    const std::optional<MatmulOperands> x = MatmulOperands::of(program_, matmul);
    return x ? std::optional(matmul_nest(program_, *x, x->rows())) : std::nullopt;
  }

  // The matmuls whose products the step is the first to read, those with the longest K first.
  std::vector<Host> hosts_for(int reader) {
    const Step& step = steps_[reader];
    if (!step.is_nest() || step.scatters || step.mutates) return {};
    const auto [reads, writes] = footprint_of(program_, step);
    if (std::ranges::find_first_of(reads, writes) != reads.end()) return {};
    std::vector<Host> hosts;
    std::vector<BufferId> touched;  // on the way to the reader
    for (int position = reader - 1; position >= std::max(reader - kFarthestEpilogue, 0);
         --position) {
      const Step& earlier = steps_[position];
      const bool is_known = earlier.is_nest() || earlier.typed() != nullptr ||
                            earlier.call()->kind == CallKind::Bookkeeping;
      if (earlier.mutates || !is_known) break;
      if (const Typed<Matmul>* const matmul = matmul_at(position)) {
        const BufferId product = program_.values[matmul->operation.result].buffer;
        if (earlier.device == step.device && std::ranges::binary_search(reads, product) &&
            !std::ranges::binary_search(touched, product)) {
          if (auto nest = nest_of(*matmul)) hosts.push_back({position, std::move(*nest)});
        }
      }
      touched = united(touched, buffers_of(footprint_of(program_, earlier)));
    }
    std::ranges::stable_sort(hosts, std::greater{},
                             [](const Host& host) { return nominal(host.nest.extents.back()); });
    return hosts;
  }

  bool is_grouped(const Host& host) const {
    return matmul_at(host.position)->operation.kind == Matmul::Kind::Grouped;
  }

  bool generate_with(int reader) {
    const std::vector<Host> hosts = hosts_for(reader);
    if (hosts.empty()) return false;
    const LoopNest& guest = steps_[reader].nest();
    // Two products of one size go side by side. A target takes that if they share an operand.
    if (hosts.size() > 1 && hosts[0].nest.extents == hosts[1].nest.extents &&
        !is_grouped(hosts[0]) && !is_grouped(hosts[1])) {
      LoopNest both = hosts[1].nest;
      Copier(hosts[0].nest.body, both.axes()).copy_all(both.body);
      if (try_epilogue({hosts[1].position, hosts[0].position, reader},
                       with_reader(program_, both, guest))) {
        return true;
      }
    }
    return std::ranges::any_of(hosts, [&](const Host& host) {
      return try_epilogue({host.position, reader}, with_reader(program_, host.nest, guest)) ||
             try_epilogue({host.position, reader},
                          with_reader_of_pairs(program_, host.nest, guest));
    });
  }

  // With nothing to fuse, the library is too likely to win to repay a build, unless it is grouped.
  bool generate_alone(int position) {
    const Typed<Matmul>* const matmul = matmul_at(position);
    if (matmul == nullptr) return false;
    std::optional<LoopNest> nest;
    if (matmul->operation.kind == Matmul::Kind::Grouped) {
      nest = grouped_nest(program_, matmul->operation);
    } else if (target_info_.options.enabled.contains("matmul_kernel")) {
      nest = nest_of(*matmul);
    }
    return nest && try_replacing({position}, *nest);
  }

  // The positions are the matmuls' and then the reader's, in order.
  bool try_epilogue(const std::vector<int>& positions, const std::optional<LoopNest>& merged) {
    std::optional<LoopNest> nest = merged ? epilogues_.finished(*merged, positions) : std::nullopt;
    if (const Matmul& matmul = matmul_at(positions[0])->operation;
        nest && matmul.kind == Matmul::Kind::Grouped) {
      nest = with_rows_in_groups(program_, matmul, *nest);
    }
    return nest && (try_replacing(positions, *nest) ||
                    try_replacing(positions, with_divided_axes_split(*nest, nest->outer_rank)));
  }

  // The nest takes the last of the positions.
  bool try_replacing(const std::vector<int>& positions, const LoopNest& nest) {
    Step fused{nest, steps_[positions.back()].device};
    if (!target_info_.takes(fused.device, nest)) return false;
    fused.eligibility = target_info_.eligibility_of(fused.device, nest);
    const auto& [surplus, needs_guards, is_timed] = fused.eligibility;
    if (interval_of(surplus).high < 0) return false;
    const bool needs_parts = is_timed || needs_guards || !is_nonnegative(surplus);
    for (const BufferId id : footprint_of(program_, fused).writes)
      program_.buffers[id].computed = true;
    for (const int position : positions) {
      fused.origins = united(fused.origins, steps_[position].origins);
      if (needs_parts) fused.unfused.push_back(steps_[position]);
    }
    steps_[positions.back()] = std::move(fused);
    for (size_t i = positions.size() - 1; i-- > 0;) steps_.erase(steps_.begin() + positions[i]);
    return true;
  }

  Program& program_;
  std::vector<Step>& steps_;
  const TargetInfo& target_info_;
  EpilogueMerger epilogues_;
};

}  // namespace

int generate_matmuls(Program& program, const TargetInfo& target_info) {
  return TiledMatmulGenerator(program, target_info).run();
}

}  // namespace ferrite
