#include "fuse/matmul_kernels.h"

#include <algorithm>

#include "fuse/epilogues.h"
#include "fuse/grouped_nest.h"
#include "fuse/live_memory.h"
#include "fuse/matmul_gather.h"
#include "fuse/matmul_nest.h"
#include "fuse/matmul_readers.h"
#include "fuse/scaled_nest.h"
#include "ir/axes.h"
#include "support/interrupt.h"
#include "sym/bounds.h"
#include "sym/interval.h"

namespace ferrite {
namespace {

bool have_common_buffer(const std::vector<BufferId>& a, const std::vector<BufferId>& b) {
  return std::ranges::find_first_of(a, b) != a.end();
}

// Whether the step may change what an earlier one reads.
bool stops_moves(const Step& step) {
  return step.mutates ||
         (!step.is_nest() && step.typed() == nullptr && step.call()->kind != CallKind::Bookkeeping);
}

class TiledMatmulGenerator {
 public:
  TiledMatmulGenerator(Program& program, const TargetInfo& target_info)
      : program_(program),
        steps_(program.steps),
        target_info_(target_info),
        epilogues_(program),
        made_(program.steps.size()) {}

  int run() {
    const auto count_matmuls = [&] {
      return std::ranges::count_if(steps_, [](const Step& step) {
        return std::holds_alternative<Typed<Matmul>>(step.work);
      });
    };
    const auto matmuls = count_matmuls();
    for (const auto generate :
         {&TiledMatmulGenerator::generate_with, &TiledMatmulGenerator::generate_with_gather,
          &TiledMatmulGenerator::generate_alone}) {
      for (int position = 0; position < steps_.size(); ++position) {
        check_interrupt();
        const auto before = std::ssize(steps_);
        if ((this->*generate)(position)) position -= static_cast<int>(before - std::ssize(steps_));
      }
    }
    return static_cast<int>(matmuls - count_matmuls());
  }

 private:
  // A nest that could take in a reader. A grouped matmul's is still a single group's.
  struct OpenNest {
    LoopNest nest;
    std::optional<Matmul> grouped{};
  };
  struct Host : OpenNest {
    int position = 0;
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
    std::optional<MatmulOperands> x = MatmulOperands::of(program_, matmul);
    if (!x) return std::nullopt;
    // One that stands for a convolution follows another flag.
    x->allows_tf32 = target_info_.options.allows_tf32 && !step.node.convolves;
    return matmul_nest(program_, *x, x->rows());
  }

  std::optional<OpenNest> open_nest_at(int position) {
    const Typed<Matmul>* const matmul = matmul_at(position);
    if (matmul == nullptr) return made_[position];
    std::optional<LoopNest> nest = nest_of(*matmul);
    if (!nest) return std::nullopt;
    if (matmul->operation.kind != Matmul::Kind::Grouped) return OpenNest{std::move(*nest)};
    return OpenNest{std::move(*nest), matmul->operation};
  }

  // The matmuls whose results the step is the first to touch, those with the longest K first.
  std::vector<Host> hosts_for(int reader) {
    const Step& step = steps_[reader];
    if (!step.is_nest() || step.scatters || step.mutates) return {};
    const auto [reads, writes] = footprint_of(program_, step);
    if (have_common_buffer(reads, writes)) return {};
    std::vector<Host> hosts;
    std::vector<BufferId> touched;  // on the way to the reader
    for (int position = reader - 1; position >= std::max(reader - kFarthestEpilogue, 0);
         --position) {
      const Step& earlier = steps_[position];
      if (stops_moves(earlier)) break;
      const Footprint own = footprint_of(program_, earlier);
      if (earlier.device == step.device && have_common_buffer(own.writes, reads) &&
          !have_common_buffer(own.writes, touched)) {
        if (auto open = open_nest_at(position)) hosts.push_back({std::move(*open), position});
      }
      touched = united(touched, buffers_of(own));
    }
    std::ranges::stable_sort(hosts, std::greater{},
                             [](const Host& host) { return nominal(host.nest.extents.back()); });
    return hosts;
  }

  bool generate_with(int reader) {
    const std::vector<Host> hosts = hosts_for(reader);
    if (hosts.empty()) return false;
    const LoopNest guest = steps_[reader].nest();
    // A target takes two products side by side if they share an operand, or are only added.
    if (hosts.size() > 1 && !hosts[0].grouped && !hosts[1].grouped) {
      const auto [first, second] = std::minmax(hosts[0].position, hosts[1].position);
      const std::optional<LoopNest> both = with_second_product(hosts[0].nest, hosts[1].nest);
      if (both && try_reader({*both}, guest, {first, second, reader})) return true;
    }
    return std::ranges::any_of(
        hosts, [&](const Host& host) { return try_reader(host, guest, {host.position, reader}); });
  }

  std::optional<LoopNest> whole_nest_at(int position) {
    const Step& step = steps_[position];
    if (!step.unfused.empty() && !step.sequel) return step.nest();
    const Typed<Matmul>* const matmul = matmul_at(position);
    if (matmul == nullptr) return std::nullopt;
    return matmul->operation.kind == Matmul::Kind::Grouped
               ? grouped_nest(program_, matmul->operation)
               : nest_of(*matmul);
  }

  bool generate_with_gather(int position) {
    const std::optional<LoopNest> nest = whole_nest_at(position);
    if (!nest) return false;
    const std::vector<BufferId> reads = footprint_of(program_, steps_[position]).reads;
    for (int source = position - 1; source >= std::max(position - kFarthestEpilogue, 0); --source) {
      const Step& map = steps_[source];
      if (stops_moves(map)) break;
      const std::vector<BufferId> made = footprint_of(program_, map).writes;
      if (map.is_nest() && !map.scatters && map.device == steps_[position].device &&
          have_common_buffer(made, reads) && is_only_for(made[0], position) &&
          try_gather(*nest, source, position)) {
        return true;
      }
    }
    return false;
  }

  // Whether nothing but the step, or its parts, reads the buffer.
  bool is_only_for(BufferId buffer, int position) const {
    const auto reads = [&](const Step& part) {
      return std::ranges::binary_search(footprint_of(program_, part).reads, buffer);
    };
    const auto readers = std::ranges::count_if(steps_[position].unfused, reads);
    return epilogues_.users_of(buffer) == 1 + std::max<int64_t>(readers, 1) &&
           !program_.buffers[buffer].kept;
  }

  bool try_gather(const LoopNest& nest, int source, int position) {
    const auto checked = static_cast<BufferId>(program_.buffers.size());
    const Step& map = steps_[source];
    const std::optional<GatheringMatmul> both = with_gathered_rows(nest, map.nest(), checked);
    if (!both) return false;
    const Buffer buffer{.type = TensorType{DType::I64, map.device, {map.nest().extents[0]}, {1}},
                        .storage = checked};
    program_.buffers.push_back(buffer);
    return try_replacing({source, position}, both->nest, both->checks);
  }

  // With nothing to fuse, a tiled target's vendor is too likely to win, unless it is grouped.
  bool generate_alone(int position) {
    const Typed<Matmul>* const matmul = matmul_at(position);
    if (matmul == nullptr || (target_info_.is_tiled(steps_[position].device) &&
                              matmul->operation.kind != Matmul::Kind::Grouped &&
                              !target_info_.options.enabled.contains("matmul_kernel"))) {
      return false;
    }
    const std::optional<LoopNest> nest = whole_nest_at(position);
    return nest && try_replacing({position}, *nest);
  }

  // The positions are the hosts' and then the reader's, in order.
  bool try_reader(const OpenNest& host, const LoopNest& reader, const std::vector<int>& positions) {
    if (try_epilogue(host, with_reader(program_, host.nest, reader), positions) ||
        try_epilogue(host, with_reader_of_pairs(program_, host.nest, reader), positions)) {
      return true;
    }
    const std::optional<PeeledReader> parts = peel_stored_elements(host.nest, reader);
    return parts &&
           try_epilogue(host, with_reader(program_, host.nest, parts->map), positions, parts->rest);
  }

  bool try_epilogue(const OpenNest& host, const std::optional<LoopNest>& merged,
                    const std::vector<int>& positions, const std::optional<LoopNest>& sequel = {}) {
    const auto open = merged ? epilogues_.finished(*merged, positions) : std::nullopt;
    const auto nest =
        open && host.grouped ? with_rows_in_groups(program_, *host.grouped, *open) : open;
    if (!nest ||
        !(try_replacing(positions, *nest, sequel) ||
          try_replacing(positions, with_divided_axes_split(*nest, nest->outer_rank), sequel))) {
      return false;
    }
    if (!sequel && !open->body.has(OpKind::SumOverRows))
      made_[positions.back() + 1 - positions.size()] = OpenNest{*open, host.grouped};
    return true;
  }

  // The nest takes the last of the positions, and the others go.
  bool try_replacing(const std::vector<int>& positions, const LoopNest& nest,
                     const std::optional<LoopNest>& sequel = {}) {
    Step fused{nest, steps_[positions.back()].device};
    fused.sequel = sequel;
    const auto is_taken = [&](const LoopNest* part) {
      return target_info_.takes(fused.device, *part);
    };
    if (!std::ranges::all_of(fused.nests(), is_taken)) return false;
    fused.eligibility = target_info_.eligibility_of(fused.device, nest);
    const auto& [surplus, needs_guards, is_timed] = fused.eligibility;
    if (interval_of(surplus).high < 0) return false;
    const bool needs_parts = is_timed || needs_guards || !is_nonnegative(surplus) || sequel;
    for (const BufferId id : footprint_of(program_, fused).writes)
      program_.buffers[id].computed = true;
    for (const int position : positions) {
      const Step& part = steps_[position];
      fused.origins = united(fused.origins, part.origins);
      if (!needs_parts) continue;
      if (part.unfused.empty()) fused.unfused.push_back(part);
      fused.unfused.insert(fused.unfused.end(), part.unfused.begin(), part.unfused.end());
    }
    attach_bias_of_parts(fused);
    steps_[positions.back()] = std::move(fused);
    for (size_t i = positions.size() - 1; i-- > 0;) {
      steps_.erase(steps_.begin() + positions[i]);
      made_.erase(made_.begin() + positions[i]);
    }
    return true;
  }

  // The kernel's rival keeps the library's own way of adding a bias.
  void attach_bias_of_parts(Step& fused) const {
    std::vector<Step>& parts = fused.unfused;
    const Options& options = target_info_.options;
    if (parts.size() == 2 && options.allows("matmul_epilogue") &&
        !have_common_buffer(footprint_of(program_, parts[0]).writes,
                            footprint_of(program_, fused).writes) &&
        try_attaching_bias(program_, options, parts[0], parts[1])) {
      parts.pop_back();
    }
  }

  Program& program_;
  std::vector<Step>& steps_;
  const TargetInfo& target_info_;
  EpilogueMerger epilogues_;
  std::vector<std::optional<OpenNest>> made_;  // by step, where it could take a further reader
};

}  // namespace

int generate_matmuls(Program& program, const TargetInfo& target_info) {
  return TiledMatmulGenerator(program, target_info).run();
}

}  // namespace ferrite
