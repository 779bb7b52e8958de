#include "targets/cuda/attention/tilings.h"

#include <algorithm>

#include "support/integer.h"
#include "sym/bounds.h"
#include "sym/interval.h"
#include "targets/cuda/attention/plan.h"
#include "targets/cuda/emit/kernel_text.h"
#include "targets/cuda/tilings/problem.h"

namespace ferrite::cuda {
namespace {

constexpr int kWidestTiledHead = 256;
constexpr int kMostAttentionSlots = 4;
constexpr int kFewestTileKeys = 32;
constexpr double kFewestScores = 2048;  // of a head. Fewer would leave most of a tile empty.

// Of a consumer's 232, or 168 without wgmma. The rest are for addresses and the score function.
int fragment_registers(const Hardware& hardware) { return hardware.has_wgmma ? 192 : 128; }

Tiling attention_tiling(int keys, bool overlaps, const Hardware& hardware) {
  Tiling tiling{.skeleton = Skeleton::Row, .tile_queue = true};
  tiling.unroll = overlaps ? 2 : 1;
  tiling.warps = producer_warps(hardware.has_wgmma) + kAttentionWarps;
  tiling.inner_threads = tiling.warps * kWarp;
  tiling.blocks_per_core = 1;
  tiling.tile = {kAttentionRows, keys};
  tiling.programs = {hardware.chip.cores};
  tiling.stages = kMostAttentionSlots;
  tiling.shared_bytes = hardware.most_shared_bytes();
  return tiling;
}

// What a thread loads for each of its scores in a usual tile, in registers.
double loaded_for_each_score(const AttentionPlan& plan) {
  const TiledAttention& tiled = plan.tiled;
  const bool is_clear = plan.has_clear_tiles() || tiled.wants_survey;
  double registers = 0;
  for (const OpId id : plan.score_loads(is_clear ? plan.clear_terms : plan.masked_terms))
    registers += std::max(byte_size(tiled.nest.body[id].stored) / 4.0, 0.5);
  return registers;
}

bool fits_registers(const AttentionPlan& plan, bool overlaps, const Hardware& hardware) {
  const auto sums = static_cast<double>(plan.tiled.sums.size());
  const double for_each_score = static_cast<double>(plan.tiled.contracts.size()) +
                                (overlaps ? sums / 2 : 0) + loaded_for_each_score(plan) / 2;
  return (sums * plan.columns + for_each_score * plan.tile_keys) / 2 <=
         fragment_registers(hardware);
}

// A gradient holds two operands, and has at most four slots of others.
bool fits_shared_memory(int64_t length, const Hardware& hardware) {
  const int64_t lines = 2 * kAttentionRows + 4 * kFewestTileKeys;
  const int64_t line_bytes = 2 * ceil_quotient(length, kHalvesInALine) * kHalvesInALine;
  return lines * line_bytes + 1024 <= hardware.most_shared_bytes();
}

}  // namespace

bool tiles_attention(const AttentionProblem& problem, const Hardware& hardware) {
  return hardware.architecture >= kAmpere && is_half(problem.dtype) &&
         problem.depth.is_constant() && problem.depth.constant() <= kWidestTiledHead &&
         fits_shared_memory(problem.depth.constant(), hardware) &&
         nominal(problem.queries * problem.keys) >= kFewestScores;
}

std::optional<std::string> reason_to_decline_attention(const LoopNest& nest,
                                                       const Hardware& hardware) {
  const Body& body = nest.body;
  const Expr &width = nest.outer().back(), &keys = nest.inner()[0];
  if (nest.outer_rank < 2) return "it has no rows";
  const uint64_t rows = TiledAttention::bit(nest.outer_rank - 2);
  const std::vector<Placement> placements = place(nest);
  if (!tiles_attention(attention_problem_of(nest), hardware))
    return "tiled attention needs Ampere, a half type, and heads that are small enough";
  if (interval_of(keys).low < 1 || !is_at_most(2, width)) return "it may be empty";
  int contracts = 0, sums = 0;
  for (const Op& op : body) {
    if (op.kind == OpKind::AtomicAdd) return "it adds atomically";
    if (!op.multiplies_matrices()) continue;
    ++(op.kind == OpKind::Contract ? contracts : sums);
    if ((placements[op.args[1]].axes & rows) != 0) return "its rows do not share their keys";
  }
  if (contracts > 2 || sums > 2 ||
      (sums > 1 && sums * width.constant() / 2 + 64 > fragment_registers(hardware)))
    return "its products do not fit in registers";
  return std::nullopt;
}

// Made-up data says nothing of a mask's tiles, so only a wide search times more than the first.
std::vector<Tiling> attention_tilings(const LoopNest& nest, const Workload& workload,
                                      const Hardware& hardware) {
  std::vector<Tiling> tilings;
  for (int keys = 128; keys >= kFewestTileKeys; keys /= 2) {
    if (keys > kFewestTileKeys && is_at_most(nest.inner()[0], keys / 2)) continue;
    const AttentionPlan plan(nest, attention_tiling(keys, false, hardware), workload.assumptions);
    for (const bool overlaps : {true, false}) {
      const bool is_last = keys == kFewestTileKeys && !overlaps;
      if (is_last || (!plan.is_cramped && (hardware.has_wgmma || !overlaps) &&
                      fits_registers(plan, overlaps, hardware)))
        tilings.push_back(attention_tiling(keys, overlaps, hardware));
    }
  }
  if (workload.search != Search::Wide) tilings.resize(1);
  return tilings;
}

}  // namespace ferrite::cuda
