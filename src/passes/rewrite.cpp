#include "passes/rewrite.h"

#include <algorithm>
#include <array>

#include "passes/accumulation.h"
#include "passes/batch_norm_folding.h"
#include "passes/channels_last.h"
#include "passes/collectives.h"
#include "passes/complex_pairs.h"
#include "passes/convolutions.h"
#include "passes/merged_projections.h"
#include "passes/packed_weights.h"
#include "passes/padding.h"
#include "passes/reinplace.h"
#include "passes/simplify.h"
#include "passes/slow_convolutions.h"
#include "passes/small_images.h"
#include "support/error.h"

namespace ferrite {
namespace {

struct Rewrite {
  std::string_view name;
  // Returns how many places it changed. Null if a later stage applies the rewrite, by its name.
  int (*on_graph)(Graph&, const TargetInfo&) = nullptr;
  // The rewrite changes layouts by copies, which only the lowering of `clone` makes as asked.
  bool needs_copies = false;
  // The rewrite adds work on parameters, which pays only if constant folding then removes it.
  bool needs_folding = false;
};

constexpr bool kNeedsCopies = true, kNeedsFolding = true;

constexpr std::array kRewrites{
    Rewrite{"complex_pairs", split_complex_numbers, kNeedsCopies},
    Rewrite{"collective_overlap", overlap_collectives},
    Rewrite{"input_write", reinplace_input_writes},
    Rewrite{"redundant_copy", drop_redundant_copies},
    Rewrite{"cast_round_trip", drop_cast_round_trips},
    Rewrite{"common_subexpression", share_common_subexpressions},
    Rewrite{"batch_norm_folding", fold_batch_norms, !kNeedsCopies, kNeedsFolding},
    Rewrite{"merged_projection", merge_projections, kNeedsCopies, kNeedsFolding},
    Rewrite{"convolution_bias", split_convolution_biases, kNeedsCopies},
    Rewrite{"sequence_as_image", sequences_to_images, kNeedsCopies},
    Rewrite{"depthwise_gradient", flip_depthwise_gradients, kNeedsCopies},
    Rewrite{"channels_last", lay_out_channels_last, kNeedsCopies},
    Rewrite{"convolution_as_matmul", convolutions_to_matmuls, kNeedsCopies},
    Rewrite{"thin_convolution", widen_thin_convolutions, kNeedsCopies},
    Rewrite{"packed_weight", pack_weights, kNeedsCopies, kNeedsFolding},
    Rewrite{"small_image", unfold_small_images, kNeedsCopies},
    Rewrite{"pad_matmul", pad_matmuls, kNeedsCopies},
    Rewrite{"accumulating_matmul", accumulate_matmuls_in_place},
    Rewrite{"dense_temporary", make_temporaries_dense},
    // Before lowering.
    Rewrite{"constant_folding"},
    // Around fusion.
    Rewrite{"attention_kernel"},
    Rewrite{"attention_gradient"},
    Rewrite{"few_row_matmul"},
    Rewrite{"row_total"},
    Rewrite{"shared_launch"},
    Rewrite{"norm_prologue"},
    Rewrite{"attention_epilogue"},
    Rewrite{"matmul_kernel"},
    Rewrite{"row_scale"},
    Rewrite{"matmul_epilogue"},
    Rewrite{"batched_launch"},
    // While planning.
    Rewrite{"direct_matmul"},
    Rewrite{"staggered_matmul"},
    Rewrite{"host_matmul"},
    Rewrite{"in_place"},
};

}  // namespace

std::vector<std::string> Rewrites::names() {
  std::vector<std::string> names;
  names.reserve(kRewrites.size());
  for (const Rewrite& each : kRewrites) names.emplace_back(each.name);
  return names;
}

bool Rewrites::allows(std::string_view name) const {
  FERRITE_ASSERT(std::ranges::count(kRewrites, name, &Rewrite::name) == 1, name);
  return options_.allows(name);
}

void Rewrites::apply(std::string_view name, const std::function<int()>& change) {
  if (const int count = allows(name) ? change() : 0) counts_[std::string(name)] += count;
}

bool Rewrites::choose(std::string_view name) {
  apply(name, [] { return 1; });
  return allows(name);
}

void rewrite(Graph& graph, const TargetInfo& target_info, Rewrites& rewrites) {
  const Options& options = target_info.options;
  for (const Rewrite& each : kRewrites) {
    if (each.on_graph != nullptr && (!each.needs_copies || options.allows("clone")) &&
        (!each.needs_folding || options.folds())) {
      rewrites.apply(each.name, [&] { return each.on_graph(graph, target_info); });
    }
  }
}

}  // namespace ferrite
