#include "targets/cuda/attention/plan.h"

#include <algorithm>

#include "codegen/tile_queue.h"
#include "ir/attention_nest.h"
#include "support/integer.h"
#include "sym/polynomial.h"

namespace ferrite::cuda {
namespace {

constexpr int kColumnGrain = 32;  // that a quad stores at once
constexpr int kNoteAlignment = 16;
constexpr int kMbarrierBytes = 8, kVerdictBytes = 2 * (kMbarrierBytes + 4 * kAttentionWarps);

int rounded_up(int64_t number, int grain) {
  return static_cast<int>(ceil_quotient(number, grain)) * grain;
}

}  // namespace

AttentionPlan::AttentionPlan(const LoopNest& nest, const Tiling& tiling,
                             const Assumptions& assumptions, const TileQueue& queue)
    : tiled(nest, kAttentionRows, tiling.tile.at(1)),
      operands(tiled, assumptions),
      has_wgmma(tiling.warps == producer_warps(true) + kAttentionWarps),
      type(tiled.nest.body[tiled.sums[0]].stored),
      tile_keys(tiling.tile[1]),
      columns(rounded_up(tiled.nest.extents[tiled.width].constant(), kColumnGrain)),
      clear_terms(tiled.masks.unmasked),
      kept(tiled.nest.body[tiled.sums[0]].mask) {
  for (const OpId sum : tiled.sums) masked_terms.push_back(tiled.nest.body[sum].args[0]);
  if (tiled.has_softmax()) take_scale_out();
  add_queue(queue);
  if (!needs_verdicts()) assume(tiled.may_show, true);
  assume(tiled.is_all_clear, false);
  hoist_values();
  lay_out(tiling, 2);
  is_cramped = shared_bytes == 0;
  if (!is_cramped) return;
  noted.clear();
  notes.bytes = kNoteAlignment;
  lay_out(tiling, 1);
}

bool AttentionPlan::has_clear_tiles() const {
  const Op& is_clear = tiled.nest.body[tiled.is_all_clear];
  return is_clear.kind != OpKind::Constant || is_clear.integer != 0;
}

bool AttentionPlan::needs_verdicts() const {
  return std::isfinite(tiled.masks.fill) && skips_tiles();
}

std::vector<OpId> AttentionPlan::score_loads(const std::vector<OpId>& terms) const {
  const Body& body = tiled.nest.body;
  const std::vector<Placement> placements = place(tiled.nest);
  const std::vector<bool> follows = following_products(body);
  const std::vector<bool> needed =
      needed_by(body, terms, [&](OpId id) { return body[id].kind == OpKind::Contract; });
  const uint64_t plane = TiledAttention::bit(tiled.row) | TiledAttention::bit(tiled.key);
  return ops_where(body, [&](OpId id) {
    return needed[id] && !follows[id] && body[id].kind == OpKind::Load &&
           (placements[id].axes & plane) == plane;
  });
}

bool AttentionPlan::loads_only_packed_masks() const {
  const std::vector<OpId> loads = score_loads(masked_terms);
  return !loads.empty() && std::ranges::all_of(loads, [&](OpId id) {
    const Op& load = tiled.nest.body[id];
    return load.stored == DType::I32 && load.inputs().empty() &&
           !stride_of(load.index[0], tiled.key);
  });
}

// Only where every mask is a fill of -inf, and the scale cannot make a finite score infinite.
void AttentionPlan::take_scale_out() {
  Body& body = tiled.nest.body;
  const Op scaling = body[clear_terms[0]];
  if (scaling.kind != OpKind::Mul || std::isfinite(tiled.masks.fill)) return;
  OpId last = masked_terms[0];
  while (last != clear_terms[0] && body[last].kind == OpKind::Select) {
    const auto [condition, chosen, otherwise] = body[last].args;
    last = body[chosen].kind == OpKind::Constant ? otherwise : chosen;
  }
  const int side = body[scaling.args[0]].kind == OpKind::Constant ? 0 : 1;
  const Op factor = body[scaling.args[side]];
  const OpId unscaled = scaling.args[1 - side];
  const double most = body[unscaled].kind == OpKind::Tanh ? 1e4 : 1;
  if (last != clear_terms[0] || factor.kind != OpKind::Constant ||
      !(factor.real > 1e-10 && factor.real <= most)) {
    return;
  }
  scale = factor.real;
  clear_terms = {unscaled};
  masked_terms = {body.apply(OpKind::Select, tiled.masks.is_shown, unscaled,
                             body.constant(DType::F32, -HUGE_VAL))};
}

void AttentionPlan::add_queue(const TileQueue& queue) {
  Body& body = tiled.nest.body;
  const auto word = [&](int value) { return body.integer(DType::I32, value); };
  if (queue.survey >= 0) {
    const OpId state = body.add({.kind = OpKind::Load,
                                 .dtype = DType::I32,
                                 .index = {queue.survey_offset},
                                 .ref = queue.survey,
                                 .stored = DType::I32});
    const auto has = [&](int flag) {
      return body.apply(OpKind::Ne, body.apply(OpKind::And, state, word(flag)), word(0));
    };
    tiled.may_show = has(kTileIsShown);
    tiled.is_all_clear = has(kTileIsClear);
  }
  const OpId shown = body.apply(OpKind::Select, tiled.may_show, word(kTileIsShown), word(0));
  tile_state =
      body.apply(OpKind::Or, shown,
                 body.apply(OpKind::Select, tiled.is_all_clear, word(kTileIsClear), word(0)));
  if (queue.counter < 0) return;
  ticket = body.add({.kind = OpKind::AtomicAdd,
                     .dtype = DType::I32,
                     .args = {word(1), kNoOp, kNoOp},
                     .index = {0},
                     .ref = queue.counter,
                     .stored = DType::I32});
}

void AttentionPlan::assume(OpId condition, bool holds) {
  const Op& op = tiled.nest.body[condition];
  if (op.kind == OpKind::Constant || !known_if_masked.emplace(condition, holds).second) return;
  if (op.kind != OpKind::And && op.kind != OpKind::Or) return;
  for (const int side : {0, 1}) {
    const auto other = known_if_masked.find(op.args[1 - side]);
    const bool decides = other != known_if_masked.end() && other->second != holds;
    if (holds == (op.kind == OpKind::And) || decides) assume(op.args[side], holds);
  }
}

void AttentionPlan::hoist_values() {
  const Body& body = tiled.nest.body;
  const std::vector<Placement> placements = place(tiled.nest);
  const std::vector<bool> follows = following_products(body);
  std::vector<bool> loads(body.size());
  for (OpId id = 0; id < body.size(); ++id) {
    loads[id] = body[id].kind == OpKind::Load ||
                std::ranges::any_of(body[id].inputs(), [&](OpId input) { return loads[input]; });
  }
  const auto varies = [&](OpId id, int axis) {
    return (placements[id].axes & TiledAttention::bit(axis)) != 0;
  };
  const auto is_row_value = [&](OpId id) {
    return loads[id] && !follows[id] && !varies(id, tiled.key_tile) && !varies(id, tiled.key);
  };
  const auto is_hoisted = [&](OpId id) {
    return is_row_value(id) || (loads[id] && !follows[id] && !varies(id, tiled.row));
  };
  const auto stops = [&](OpId id) { return is_hoisted(id) || body[id].kind == OpKind::Contract; };
  const auto with_dropout = [&](std::vector<OpId> terms) {
    if (kept != kNoOp) terms.push_back(kept);
    return terms;
  };
  std::vector<bool> for_masks = needed_by(body, with_dropout(masked_terms), [&](OpId id) {
    return stops(id) || known_if_masked.contains(id);
  });
  for (const auto& [id, holds] : known_if_masked) for_masks[id] = false;
  const std::vector<bool> for_clear =
      has_clear_tiles() ? needed_by(body, with_dropout(clear_terms), stops) : for_masks;
  notes.bytes = kNoteAlignment;  // the item and the TileCode
  for (OpId id = 0; id < body.size(); ++id) {
    if (!(for_masks[id] || for_clear[id]) || !is_hoisted(id)) continue;
    if (is_row_value(id)) {
      row_values.push_back(id);
      continue;
    }
    noted.push_back({id, varies(id, tiled.key), !for_clear[id], notes.bytes});
    const int count = noted.back().is_for_each_key ? tile_keys : 1;
    notes.bytes += rounded_up(int64_t{count} * byte_size(body[id].dtype), kNoteAlignment);
  }
}

// Spare room goes first to the operands that a step holds the longest.
void AttentionPlan::lay_out(const Tiling& tiling, int least_slots) {
  const int most_slots = tiling.stages;
  channels.clear();
  std::vector<int> streamed;
  for (const AttentionOperand& operand : operands.all) {
    if (operand.is_streamed) streamed.push_back(static_cast<int>(channels.size()));
    channels.push_back({operand.is_streamed ? least_slots : 1,
                        operand.slabs() * lines_of(operand) * kHalvesInALine * byte_size(type)});
  }
  const auto place_all = [&] {
    notes.slots = most_slots;
    for (const int position : streamed)
      notes.slots = std::min(notes.slots, channels[position].slots);
    int end = 0;
    const auto take = [&](int bytes) { return std::exchange(end, end + bytes); };
    for (Channel& channel : channels) channel.start = take(channel.slots * channel.bytes);
    notes.start = take(notes.slots * notes.bytes);
    for (Channel& channel : channels) channel.barriers = take(2 * channel.slots * kMbarrierBytes);
    notes.barriers = take(2 * notes.slots * kMbarrierBytes);
    turns = take(2 * kMbarrierBytes);
    verdicts = take(kVerdictBytes);
    shared_bytes = end <= tiling.shared_bytes ? end : 0;
    return shared_bytes > 0;
  };
  std::ranges::stable_sort(streamed, std::greater{}, [&](int position) {
    return operands.all[position].is_weighed && operands.all[position].is_contracted;
  });
  for (int slots = least_slots + 1; slots <= most_slots; ++slots) {
    for (const int position : streamed) {
      ++channels[position].slots;
      if (!place_all()) --channels[position].slots;
    }
  }
  place_all();
}

}  // namespace ferrite::cuda
