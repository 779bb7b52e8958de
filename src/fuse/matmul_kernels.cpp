#include "fuse/matmul_kernels.h"

#include <algorithm>

#include "fuse/epilogues.h"
#include "fuse/grouped_nest.h"
#include "fuse/live_memory.h"
#include "fuse/matmul_gather.h"
#include "fuse/matmul_nest.h"
#include "fuse/matmul_readers.h"
#include "fuse/matmul_statistics.h"
#include "fuse/rounding.h"
#include "fuse/scaled_nest.h"
#include "ir/axes.h"
#include "ir/contraction.h"
#include "ir/joined_matmuls.h"
#include "support/interrupt.h"
#include "sym/bounds.h"
#include "sym/interval.h"

namespace ferrite {
namespace {

constexpr size_t kMostJoinedMatmuls = 4, kMostPairedHosts = 3;

bool have_common_buffer(const std::vector<BufferId>& a, const std::vector<BufferId>& b) {
  return std::ranges::find_first_of(a, b) != a.end();
}

// Whether the step may change what an earlier one reads.
bool stops_moves(const Step& step) {
  return step.mutates ||
         (!step.is_nest() && step.typed() == nullptr && step.call()->kind != CallKind::Bookkeeping);
}

bool may_run(const Step& fused) { return interval_of(fused.eligibility.surplus).high >= 0; }

class TiledMatmulGenerator {
 public:
  TiledMatmulGenerator(Program& program, const TargetInfo& target_info)
      : program_(program),
        steps_(program.steps),
        target_info_(target_info),
        epilogues_(program),
        made_(program.steps.size()) {}

  int run(Rewrites& rewrites) {
    const auto count_matmuls = [&] {
      return std::ranges::count_if(steps_, [](const Step& step) {
        return std::holds_alternative<Typed<Matmul>>(step.work);
      });
    };
    const auto matmuls = count_matmuls();
    sweep(&TiledMatmulGenerator::generate_with);
    sweep(&TiledMatmulGenerator::generate_with_gather);
    rewrites.apply("shared_launch", [&] { return sweep(&TiledMatmulGenerator::join_with_later); });
    rewrites.apply("row_scale", [&] { return sweep(&TiledMatmulGenerator::move_row_scale); });
    sweep(&TiledMatmulGenerator::generate_alone);
    settle();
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

  // Offers each step to a function that may replace it, and others. Returns how many it took.
  int sweep(bool (TiledMatmulGenerator::*generate)(int)) {
    int count = 0;
    for (int position = 0; position < steps_.size(); ++position) {
      check_interrupt();
      const auto before = std::ssize(steps_);
      if (!(this->*generate)(position)) continue;
      ++count;
      position = std::max(position - static_cast<int>(before - std::ssize(steps_)), 0);
    }
    return count;
  }

  // A nest that is too small to run was kept in case it could share a launch. Its parts return.
  void settle() {
    std::vector<Step> settled;
    for (Step& step : steps_) {
      if (!step.unfused.empty() && !may_run(step)) {
        std::ranges::move(step.unfused, std::back_inserter(settled));
        continue;
      }
      if (!step.unfused.empty()) {
        mark_computed(step);
        attach_biases_of_parts(step);
      }
      settled.push_back(std::move(step));
    }
    steps_ = std::move(settled);
  }

  void mark_computed(const Step& step) {
    for (const BufferId id : footprint_of(program_, step).writes)
      program_.buffers[id].computed = true;
  }

  const Typed<Matmul>* matmul_at(int position) const {
    const auto* const matmul = std::get_if<Typed<Matmul>>(&steps_[position].work);
    // One with a kernel for few rows keeps that among the parts, but its weight must be stored.
    const bool is_open = matmul != nullptr && !matmul->prologue &&
                         (!matmul->generated || !target_info_.is_tiled(steps_[position].device));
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
    for (size_t first = 0; first < std::min(hosts.size(), kMostPairedHosts); ++first) {
      for (size_t second = first + 1; second < std::min(hosts.size(), kMostPairedHosts); ++second) {
        if (try_pair(hosts[first], hosts[second], guest, reader)) return true;
      }
    }
    return std::ranges::any_of(
        hosts, [&](const Host& host) { return try_reader(host, guest, {host.position, reader}); });
  }

  // A target takes two products side by side if they share an operand, or are only added.
  bool try_pair(const Host& a, const Host& b, const LoopNest& guest, int reader) {
    const auto both = a.grouped || b.grouped ? std::nullopt : with_second_product(a.nest, b.nest);
    if (!both) return false;
    const std::vector<int> positions{std::min(a.position, b.position),
                                     std::max(a.position, b.position), reader};
    if (try_reader({*both}, guest, positions)) return true;
    if (target_info_.is_tiled(steps_[reader].device)) return false;
    const std::optional<PeeledReader> parts = peel_sum_of_products(program_, *both, guest);
    return parts && try_epilogue({*both}, with_reader(program_, *both, parts->map), positions,
                                 {parts->rest});
  }

  std::optional<LoopNest> whole_nest_at(int position) {
    const Step& step = steps_[position];
    if (!step.unfused.empty() && step.sequels.empty()) return step.nest();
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
    add_buffer(program_, map.device, DType::I64, map.nest().extents[0]);
    std::vector<LoopNest> sequels;
    if (both->checks) sequels.push_back(*both->checks);
    return try_replacing({source, position}, both->nest, sequels);
  }

  // Later matmuls of the same activations move up to this one.
  bool join_with_later(int first) {
    const Device device = steps_[first].device;
    const std::optional<LoopNest> nest = whole_nest_at(first);
    if (!nest || target_info_.is_tiled(device)) return false;
    std::vector<LoopNest> nests{*nest};
    std::vector<int> positions{first};
    std::vector<BufferId> written = footprint_of(program_, steps_[first]).writes;
    for (int position = first + 1;
         position < steps_.size() && position <= first + kFarthestEpilogue &&
         nests.size() < kMostJoinedMatmuls;
         ++position) {
      const Step& step = steps_[position];
      if (step.mutates || (!step.is_nest() && matmul_at(position) == nullptr)) break;
      const Footprint own = footprint_of(program_, step);
      const auto next =
          have_common_buffer(buffers_of(own), written) ? std::nullopt : whole_nest_at(position);
      if (next && can_join_matmuls(*nest, *next)) {
        nests.push_back(*next);
        positions.push_back(position);
      }
      written = united(written, own.writes);
    }
    if (nests.size() < 2 || !try_replacing(positions, join_matmuls(nests), {}, true)) return false;
    const auto joined = steps_.begin() + positions.back() + 1 - std::ssize(positions);
    std::rotate(steps_.begin() + first, joined, joined + 1);
    return true;
  }

  // The matmul before a norm takes its statistics, and the one after it applies them. The two are
  // one step, since neither is of use without the other.
  bool move_row_scale(int last) {
    const std::optional<LoopNest> matmul = whole_nest_at(last);
    if (!matmul || !target_info_.options.upcast_to_fp32) return false;
    const std::vector<BufferId> reads = footprint_of(program_, steps_[last]).reads;
    std::vector<BufferId> touched;  // on the way
    for (int first = last - 1; first >= std::max(last - kFarthestEpilogue, 0); --first) {
      const Step& step = steps_[first];
      if (stops_moves(step)) break;
      const Footprint own = footprint_of(program_, step);
      if (step.sequels.size() == 1 && step.sequels[0].has_inner() &&
          have_common_buffer(own.writes, reads) && !have_common_buffer(own.writes, touched)) {
        const auto moved = with_row_scale_moved(program_, step.sequels[0], *matmul);
        if (!moved || !is_only_for(moved->normalised, last)) return false;
        auto whole = with_block_reductions(program_, step.device, step.nest(), moved->norm);
        if (!whole) return false;
        whole->sequels.push_back(moved->matmul);
        return try_replacing({first, last}, with_final_roundings(whole->nest), whole->sequels,
                             true);
      }
      touched = united(touched, buffers_of(own));
    }
    return false;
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
    if (!host.grouped && gains_from_block_reductions(reader)) {
      const Device device = steps_[positions.back()].device;
      const auto whole = with_block_reductions(program_, device, host.nest, reader);
      if (whole && try_epilogue(host, whole->nest, positions, whole->sequels)) return true;
    }
    const std::optional<PeeledReader> parts = peel_stored_elements(host.nest, reader);
    return parts && try_epilogue(host, with_reader(program_, host.nest, parts->map), positions,
                                 {parts->rest});
  }

  bool try_epilogue(const OpenNest& host, const std::optional<LoopNest>& merged,
                    const std::vector<int>& positions, const std::vector<LoopNest>& sequels = {}) {
    std::vector<BufferId> still_read;
    for (const LoopNest& sequel : sequels)
      still_read = united(still_read, footprint_of(program_, {sequel}).reads);
    const auto open = merged ? epilogues_.finished(*merged, positions, still_read) : std::nullopt;
    const auto nest =
        open && host.grouped ? with_rows_in_groups(program_, *host.grouped, *open) : open;
    if (!nest ||
        !(try_replacing(positions, *nest, sequels) ||
          try_replacing(positions, with_divided_axes_split(*nest, nest->outer_rank), sequels))) {
      return false;
    }
    if (sequels.empty() && !open->body.has(OpKind::SumOverRows))
      made_[positions.back() + 1 - positions.size()] = OpenNest{*open, host.grouped};
    return true;
  }

  // The nest takes the last of the positions, and the others go.
  bool try_replacing(const std::vector<int>& positions, const LoopNest& nest,
                     const std::vector<LoopNest>& sequels = {}, bool must_be_large = false) {
    Step fused{nest, steps_[positions.back()].device};
    fused.sequels = sequels;
    const auto is_taken = [&](const LoopNest* part) {
      return target_info_.takes(fused.device, *part);
    };
    if (!std::ranges::all_of(fused.nests(), is_taken)) return false;
    fused.eligibility = target_info_.eligibility_of(fused.device, nest);
    auto& [surplus, needs_guards, is_timed] = fused.eligibility;
    for (const LoopNest& sequel : sequels) {
      if (Contraction::of(sequel))
        surplus = min(surplus, target_info_.eligibility_of(fused.device, sequel).surplus);
    }
    if (!may_run(fused) && (must_be_large || !needs_guards)) return false;
    const bool needs_parts =
        is_timed || needs_guards || !is_nonnegative(surplus) || !sequels.empty();
    if (!needs_parts) mark_computed(fused);
    for (const int position : positions) {
      const Step& part = steps_[position];
      fused.origins = united(fused.origins, part.origins);
      if (!needs_parts) continue;
      if (part.unfused.empty()) fused.unfused.push_back(part);
      fused.unfused.insert(fused.unfused.end(), part.unfused.begin(), part.unfused.end());
    }
    steps_[positions.back()] = std::move(fused);
    for (size_t i = positions.size() - 1; i-- > 0;) {
      steps_.erase(steps_.begin() + positions[i]);
      made_.erase(made_.begin() + positions[i]);
    }
    return true;
  }

  // The kernel's rival keeps the library's own way of adding a bias.
  void attach_biases_of_parts(Step& fused) const {
    std::vector<Step>& parts = fused.unfused;
    const Options& options = target_info_.options;
    for (size_t i = 0; i + 1 < parts.size() && options.allows("matmul_epilogue"); ++i) {
      const std::vector<BufferId> product = footprint_of(program_, parts[i]).writes;
      const auto reads_it = [&](const Step& part) {
        return have_common_buffer(footprint_of(program_, part).reads, product);
      };
      if (!have_common_buffer(product, footprint_of(program_, fused).writes) &&
          std::ranges::count_if(parts, reads_it) == 1 &&
          try_attaching_bias(program_, options, parts[i], parts[i + 1])) {
        parts.erase(parts.begin() + static_cast<int>(i) + 1);
      }
    }
  }

  Program& program_;
  std::vector<Step>& steps_;
  const TargetInfo& target_info_;
  EpilogueMerger epilogues_;
  std::vector<std::optional<OpenNest>> made_;  // by step, where it could take a further reader
};

}  // namespace

int generate_matmuls(Program& program, const TargetInfo& target_info, Rewrites& rewrites) {
  return TiledMatmulGenerator(program, target_info).run(rewrites);
}

}  // namespace ferrite
