#include "targets/cuda/attention/tilings.h"

#include <algorithm>

#include "sym/bounds.h"
#include "sym/interval.h"
#include "targets/cuda/attention/plan.h"

namespace ferrite::cuda {
namespace {

constexpr int kWidestTiledHead = 256;
constexpr int kMostAttentionSlots = 4;
// Of a consumer's 232. The rest are for addresses and the score function.
constexpr int kFragmentRegisters = 192;
constexpr int kFewestTileKeys = 32;

Tiling attention_tiling(int keys, bool overlaps, const Hardware& hardware) {
  Tiling tiling{.skeleton = Skeleton::Row, .tile_queue = true};
  tiling.unroll = overlaps ? 2 : 1;
  tiling.inner_threads = 384;
  tiling.blocks_per_core = 1;
  tiling.tile = {kAttentionRows, keys};
  tiling.programs = {hardware.chip.cores};
  tiling.stages = kMostAttentionSlots;
  tiling.warps = 1;
  return tiling;
}

// What a thread loads for each of its scores, in registers.
double loaded_for_each_score(const AttentionPlan& plan) {
  const TiledAttention& tiled = plan.tiled;
  const Body& body = tiled.nest.body;
  const std::vector<Placement> placements = place(tiled.nest);
  const std::vector<bool> needed = needed_by(body, plan.masked_terms, [&](OpId id) {
    return body[id].kind == OpKind::Contract;
  });
  const uint64_t plane = TiledAttention::bit(tiled.row) | TiledAttention::bit(tiled.key);
  double registers = 0;
  for (OpId id = 0; id < body.size(); ++id) {
    if (needed[id] && body[id].kind == OpKind::Load && (placements[id].axes & plane) == plane)
      registers += std::max(byte_size(body[id].stored) / 4.0, 0.5);
  }
  return registers;
}

bool fits_registers(const AttentionPlan& plan, bool overlaps) {
  const auto sums = static_cast<double>(plan.tiled.sums.size());
  const double for_each_score = static_cast<double>(plan.tiled.contracts.size()) +
                                (overlaps ? sums / 2 : 0) + loaded_for_each_score(plan) / 2;
  return (sums * plan.columns + for_each_score * plan.tile_keys) / 2 <= kFragmentRegisters;
}

}  // namespace

bool tiles_attention(const AttentionProblem& problem, const Hardware& hardware) {
  return hardware.has_wgmma && is_half(problem.dtype) && problem.depth.is_constant() &&
         problem.depth.constant() <= kWidestTiledHead;
}

std::optional<std::string> reason_to_decline_attention(const LoopNest& nest,
                                                       const Hardware& hardware) {
  const Body& body = nest.body;
  const Expr &width = nest.outer().back(), &keys = nest.inner()[0];
  if (nest.outer_rank < 2) return "it has no rows";
  const uint64_t rows = TiledAttention::bit(nest.outer_rank - 2);
  const std::vector<Placement> placements = place(nest);
  if (!tiles_attention(attention_problem_of(nest), hardware))
    return "tiled attention needs Hopper, a half type and heads of at most 256";
  if (interval_of(keys).low < 1 || !is_at_most(2, width)) return "it may be empty";
  int contracts = 0, sums = 0;
  for (const Op& op : body) {
    if (op.kind == OpKind::AtomicAdd) return "it adds atomically";
    if (!op.multiplies_matrices()) continue;
    ++(op.kind == OpKind::Contract ? contracts : sums);
    if ((placements[op.args[1]].axes & rows) != 0) return "its rows do not share their keys";
  }
  if (contracts > 2 || sums * width.constant() > kWidestTiledHead)
    return "its products do not fit in registers";
  return std::nullopt;
}

// Made-up data says nothing of a mask's tiles, so only a wide search times more than the first.
std::vector<Tiling> attention_tilings(const LoopNest& nest, const Workload& workload,
                                      const Hardware& hardware) {
  std::vector<Tiling> tilings;
  const bool has_softmax = nest.body.has(OpKind::Attend);
  const int kind = has_softmax ? 0 : std::ranges::count(nest.body, OpKind::Weigh, &Op::kind);
  const char* knob = getenv(cat("FA_", kind).c_str());
  for (int keys = 128; keys >= kFewestTileKeys; keys /= 2) {
    if (keys > kFewestTileKeys && is_at_most(nest.inner()[0], keys / 2)) continue;
    if (knob && keys > (32 << (knob[0] - '0'))) continue;
    const AttentionPlan plan(nest, attention_tiling(keys, false, hardware), workload.assumptions);
    for (const bool overlaps : {true, false}) {
      if (knob && overlaps && knob[1] == '0') continue;
      const bool is_last = keys == kFewestTileKeys && !overlaps;
      if (is_last || (plan.fits() && fits_registers(plan, overlaps)))
        tilings.push_back(attention_tiling(keys, overlaps, hardware));
    }
  }
  if (knob) tilings[0].warps = knob[2] - '0';
  if (workload.search != Search::Wide) tilings.resize(1);
  return tilings;
}

}  // namespace ferrite::cuda
