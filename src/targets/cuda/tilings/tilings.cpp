#include "targets/cuda/tilings/tilings.h"

#include <algorithm>

#include "targets/cuda/matmul/tilings.h"
#include "targets/cuda/tilings/problem.h"

namespace ferrite::cuda {
namespace {

constexpr size_t kQuickCandidates = 6;
// Build time grows with this, and a quick search waits for its slowest build.
constexpr int kQuickElementsPerThread = 64;

int held_per_thread(const Tiling& tiling) {
  return tiling.persistent ? tiling.lanes * tiling.unroll : 0;
}

Tilings alternating(const Tilings& first, const Tilings& second) {
  Tilings both;
  for (size_t i = 0; i < std::max(first.size(), second.size()); ++i) {
    if (i < first.size()) both.push_back(first[i]);
    if (i < second.size()) both.push_back(second[i]);
  }
  return both;
}

Tilings candidates(const Problem& problem, const Hardware& hardware) {
  if (is_attention(problem.nest)) return few_query_tilings(problem);
  if (Tilings gemms = gemm_tilings(problem.nest, problem.workload, hardware); !gemms.empty())
    return gemms;
  const std::optional<Contraction> contraction = Contraction::of(problem.nest);
  if (contraction) return few_row_tilings(problem, *contraction, hardware);
  // Made-up data would not show how many rows are skipped, so no other tiling is timed against
  // these.
  if (Tilings skipping = skipping_tilings(problem, hardware); !skipping.empty()) return skipping;
  Tilings plain = alternating(exchanged_tilings(problem, hardware), loop_tilings(problem));
  if (const Tilings jammed = neighbour_tilings(problem, hardware); !jammed.empty()) {
    // Without its last axis, a map's accesses are strided.
    const bool strides = !problem.nest.has_inner() && jammed[0].neighbours.back() > 1;
    plain = strides ? alternating(plain, jammed) : alternating(jammed, plain);
  }
  plain = alternating(plain, narrow_transposition_tilings(problem, hardware));
  plain = alternating(component_tilings(problem), plain);
  plain = alternating(short_row_tilings(problem, hardware), plain);
  plain = alternating(cat_tilings(problem, hardware), plain);
  // No rule is known for when these win, so only a wide search tries them.
  if (problem.workload.search == Search::Wide)
    std::ranges::copy(shared_row_tilings(problem, hardware), std::back_inserter(plain));
  return plain;
}

}  // namespace

Tilings loop_tilings(const Problem& problem) {
  if (problem.nest.body.has(OpKind::Scan)) return scan_tilings(problem);
  switch (problem.skeleton) {
    case Skeleton::Map: return map_tilings(problem);
    case Skeleton::Row: return row_tilings(problem);
    default: return column_tilings(problem);
  }
}

std::vector<Tiling> propose_tilings(const LoopNest& nest, const Workload& workload,
                                    const Hardware& hardware) {
  Tilings distinct;
  for (const Tiling& tiling : candidates(Problem(nest, workload, hardware), hardware)) {
    if (std::find(distinct.begin(), distinct.end(), tiling) == distinct.end()) {
      distinct.push_back(tiling);
    }
  }
  if (workload.search != Search::Wide) {
    const int most = std::max(kQuickElementsPerThread, held_per_thread(distinct.at(0)));
    std::erase_if(distinct, [&](const Tiling& tiling) { return held_per_thread(tiling) > most; });
    distinct.resize(
        std::min(distinct.size(), workload.search == Search::None ? 1 : kQuickCandidates));
  }
  return distinct;
}

}  // namespace ferrite::cuda
