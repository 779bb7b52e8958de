#include "targets/cpu/body_writer.h"

#include <algorithm>

#include "ir/contraction.h"
#include "support/error.h"
#include "sym/bounds.h"

namespace ferrite::cpu {
namespace {

constexpr uint64_t kEveryAxis = ~uint64_t{0};
constexpr int64_t kLargestRampStep = 1 << 20;  // of ramp_is_nonnegative

std::string from_memory(DType stored, const std::string& raw) {
  return stored == DType::Bool ? cat("convert<bool>(", raw, ")") : widened(stored, raw);
}

std::string to_memory(DType stored, const std::string& value) {
  return stored == DType::Bool ? cat("convert<u8>(", value, ")") : narrowed(stored, value);
}

}  // namespace

std::string_view element_type(DType stored) {
  return name_of(stored == DType::Bool ? DType::U8 : stored);
}

void BodyWriter::declare_states(const std::vector<OpId>& sweep, int64_t copies) {
  latest_states_.clear();
  const auto declare = [&](OpId id, const std::string& type, const std::string& name) {
    scope_.line(copies > 0 ? cat("Slots<", type, ", ", copies, ">") : type, " ", name, ";");
    latest_states_.push_back(id);
    states_[id] = copies > 0 ? name + "[slot]" : name;
  };
  for (const OpId id : sweep) {
    const Op& op = packed_[id];
    if (op.kind != OpKind::Reduce) continue;
    const bool has_position = op.reducer() == Reducer::ArgMax || op.reducer() == Reducer::ArgMin;
    const std::string position = has_position ? cat(", ", name_of(packed_[op.args[1]].dtype)) : "";
    declare(id, cat(name_of(op.reducer()), "<", name_of(op.dtype), position, ">"), cat("r", id));
  }
  // A later sweep runs a scan again, from a state of its own.
  const std::vector<bool> used = packed_.operands_of(sweep);
  for (OpId id = 0; id < used.size(); ++id) {
    if (!used[id] || packed_[id].kind != OpKind::Scan) continue;
    const std::string_view type = name_of(packed_.scan_type(id));
    const Reducer reducer = packed_[id].reducer();
    declare(id,
            reducer == Reducer::Affine ? cat("Recurrence<", type, ">")
                                       : cat("Scan<", type, ", ", name_of(reducer), ">"),
            cat("scan", id, "_for", sweep.front()));
  }
}

void BodyWriter::reset_states() {
  for (const OpId id : latest_states_) scope_.line(states_.at(id), " = {};");
}

void BodyWriter::tell_reducers(const std::vector<OpId>& sweep, std::string_view method) {
  for (const OpId id : sweep) {
    if (packed_[id].kind == OpKind::Reduce) scope_.line(states_.at(id), ".", method, "();");
  }
}

void BodyWriter::stream(OpId store) {
  const Op& op = packed_[store];
  scope_.line(packed_.is_aligned(store, scope_.assumptions()) ? "AlignedStream<" : "Stream<",
              element_type(op.stored), "> stream", store, ";");
  streamed_.insert(store);
}

void BodyWriter::hoist(const std::vector<OpId>& effects, uint64_t axes) {
  define_all(packed_.operands_of(effects, [&](OpId id) { return scope_.knows(id); }), axes);
}

void BodyWriter::compute(OpId id) {
  if (scope_.knows(id)) return;
  if (packed_[id].kind != OpKind::Reduce) hoist({id}, kEveryAxis);
  define(id);
}

void BodyWriter::perform(const std::vector<OpId>& effects) {
  const auto is_dot = [&](OpId id) {
    return packed_[id].kind == OpKind::Reduce && packed_[id].reducer() == Reducer::Dot;
  };
  if (std::ranges::all_of(effects, is_dot)) return take_products(effects);
  // Every load comes first, since it means the value before any store.
  hoist(effects, kEveryAxis);
  for (const OpId id : effects) {
    const Op& op = packed_[id];
    if (op.kind == OpKind::Reduce) {
      scope_.line(take(id), ";");
    } else if (op.kind == OpKind::AtomicAdd) {
      compute(id);
    } else if (op.kind == OpKind::AtomicMax) {
      scope_.line(update(id, op.args[0]), ";");
    } else if (packed_.sums_columns(id)) {
      scope_.line(update(id, packed_[op.args[0]].args[0]), ";");
    } else {
      scope_.line(store(id), ";");
    }
  }
}

void BodyWriter::clear_column_sum(OpId store) {
  const Op& op = packed_[store];
  const std::optional<std::string> to = address(store);
  FERRITE_ASSERT(to && op.mask == kNoOp && op.stored == packed_[op.args[0]].dtype);
  scope_.line("store(", *to, ", live, Pack<", element_type(op.stored), ">{});");
}

void BodyWriter::define_all(const std::vector<bool>& wanted, uint64_t axes) {
  for (OpId id = 0; id < wanted.size(); ++id) {
    if (wanted[id] && !scope_.knows(id) && (packed_.axes(id) & ~axes) == 0) define(id);
  }
}

void BodyWriter::define(OpId id) {
  const Op& op = packed_[id];
  const std::string type = op.writes() ? "auto" : scope_.type_of(id);
  scope_.line("const ", type, " v", id, " = ", value_of(id), ";");
  scope_.bind(id, cat("v", id));
  if (op.kind == OpKind::CheckIndex && !is_at_most(1, op.index[0])) {
    // In an empty tensor even the stand-in for a bad index is out of range.
    scope_.line("if (", scope_.index(op.index[0]), " == 0 && fault.kind != Fault::kNone) return;");
  }
}

std::string BodyWriter::value_of(OpId id) {
  const Op& op = packed_[id];
  switch (op.kind) {
    case OpKind::Index: return position(id);
    case OpKind::Inside: return inside(id);
    case OpKind::Load:
      if (const std::optional<Expr> entry = packed_.table_entry(id)) return look_up(id, *entry);
      return from_memory(op.stored, load(id));
    case OpKind::Random: return random(id);
    case OpKind::CheckIndex:
      return cat("check_index(fault, ", live_lanes(id), ", ", operand(id, op.args[0]), ", ",
                 scope_.index(op.index[0]), ")");
    case OpKind::CheckDivisor:
    case OpKind::CheckProbability:
      return cat(name_of(op.kind), "(fault, ", live_lanes(id), ", ", operand(id, op.args[0]), ")");
    case OpKind::Reduce: return reduced(id, 0);
    case OpKind::Part: return reduced(op.args[0], op.ref);
    case OpKind::Scan: return scanned(id);
    case OpKind::AtomicAdd: return update(id, op.args[0]);
    default: return arithmetic(id);
  }
}

std::string BodyWriter::arithmetic(OpId id) {
  const Op& op = packed_[id];
  if (op.kind == OpKind::Not && op.dtype == DType::Bool) {
    return cat("logical_not(", scope_.value(op.args[0]), ")");
  }
  return expression(op, [&](OpId arg) { return operand(id, arg); });
}

std::string BodyWriter::position(OpId id) {
  const Expr& index = packed_[id].index[0];
  if (!packed_.is_packed(id)) return scope_.index(index);
  const std::optional<Expr> step = lane_stride(id);
  const std::string_view type = name_of(packed_[id].dtype);
  if (step) return cat("ramp<", type, ">(", scope_.index(index), ", ", scope_.size(*step), ")");
  return cat("by_lane<", type, ">(", scope_.index_by_lane(index), ")");
}

std::string BodyWriter::inside(OpId id) {
  const Expr& index = packed_[id].index[0];
  const std::optional<Expr> step = lane_stride(id);
  if (!packed_.is_packed(id)) return cat(scope_.index(index), " >= 0");
  if (step && step->is_constant() && std::abs(step->constant()) < kLargestRampStep) {
    return cat(scope_.assumptions().narrow_indices ? "narrow_" : "", "ramp_is_nonnegative(",
               scope_.index(index), ", ", step->constant(), ")");
  }
  return cat("by_lane<bool>([&](idx lane) { return ", scope_.index_in_lane(index), " >= 0; })");
}

std::string BodyWriter::random(OpId id) {
  const Op& op = packed_[id];
  const OpId seed = op.args[0];
  const std::string key = cat(scope_.in_lane(seed), ", u32(", op.integer, "), ");
  if (!packed_.is_packed(id)) return cat("draw(", key, scope_.index(op.index[0]), ")");
  if (lane_stride(id) == 1 && !packed_.is_packed(seed)) {
    return cat("draw_run(", key, scope_.index(op.index[0]), ")");
  }
  return cat("by_lane<f32>([&](idx lane) { return draw(", key, scope_.index_in_lane(op.index[0]),
             "); })");
}

std::string BodyWriter::reduced(OpId reduce, int part) {
  return cat(states_.at(reduce), ".part<", part, ">()", lanes_share_a_row() ? "[0]" : "");
}

std::string BodyWriter::scanned(OpId id) {
  const Op& op = packed_[id];
  std::vector<std::string> parts;
  for (const OpId arg : std::span(op.args).first(state_size(op.reducer())))
    parts.push_back(cat("convert<", name_of(packed_.scan_type(id)), ">(", scope_.pack(arg), ")"));
  return cat("convert<", name_of(op.dtype), ">(", states_.at(id),
             lanes_share_a_row() ? ".across_lanes(live, " : ".in_each_lane(", join(parts), "))");
}

// A lane beyond the last row may hold anything, since its result is never stored.
std::string BodyWriter::reduced_lanes() const { return lanes_share_a_row() ? "live" : "kAllLanes"; }

// Each factor is computed just before its first product, so that few registers hold factors.
void BodyWriter::take_products(const std::vector<OpId>& dots) {
  std::multimap<size_t, std::pair<OpId, OpId>> by_place;
  for (const OpId dot : dots) {
    size_t place = 0;
    for (const OpId term : terms_of(packed_.body(), dot)) by_place.insert({place++, {dot, term}});
  }
  for (const auto& [place, entry] : by_place) {
    const auto [dot, term] = entry;
    std::vector<OpId> factors{term};
    if (packed_[term].kind == OpKind::Mul) factors = packed_[term].inputs();
    std::vector<std::string> operands{reduced_lanes()};
    for (const OpId factor : factors) {
      compute(factor);
      operands.push_back(scope_.pack(factor));
    }
    scope_.line(states_.at(dot), ".take(", join(operands), ");");
  }
}

std::string BodyWriter::take(OpId reduce) {
  std::vector<std::string> operands{reduced_lanes()};
  for (const OpId arg : packed_[reduce].args) {
    if (arg != kNoOp) operands.push_back(scope_.pack(arg));
  }
  return cat(states_.at(reduce), ".take(", join(operands), ")");
}

std::string BodyWriter::load(OpId id) {
  const Op& op = packed_[id];
  const auto element_if = [&](const std::string& condition) {
    const std::string element = cat("b", op.ref, "[", scope_.index(op.index[0]), "]");
    if (op.mask == kNoOp) return element;
    return cat("(", condition, " ? ", element, " : ", element_type(op.stored), "{})");
  };
  if (!packed_.is_packed(id)) return element_if(op.mask == kNoOp ? "" : scope_.value(op.mask));
  if (const auto from = address(id)) return cat("load(", *from, ", ", live_lanes(id), ")");
  if (lane_stride(id) == 0)
    return cat("splat(", element_if(cat("(", live_lanes(id), ") != 0")), ")");
  if (const int64_t stride = small_stride(id); stride != 0) {
    return cat("load_every<", stride, ">(&b", op.ref, "[", scope_.index(op.index[0]), "], ",
               live_lanes(id), ")");
  }
  if (const std::optional<int> member = packed_.place_in_quad(id)) {
    return cat("gather_quads<", *member, ">(b", op.ref, ", ", live_lanes(id), ", ",
               scope_.index_by_lane(op.index[0] - *member), ")");
  }
  return cat("gather(b", op.ref, ", ", live_lanes(id), ", ", scope_.index_by_lane(op.index[0]),
             ")");
}

std::string BodyWriter::look_up(OpId id, const Expr& entry) {
  const Op& op = packed_[id];
  const std::string part =
      cat("load(&b", op.ref, "[", scope_.index(op.index[0] - entry), " + first], part)");
  return cat("look_up<", entry.as_atom()->b, ">(", scope_.value(entry.as_atom()->id),
             ", [&](idx first, Lanes part) { return ", from_memory(op.stored, part), "; })");
}

std::string BodyWriter::store(OpId id) {
  const Op& op = packed_[id];
  const std::string value = to_memory(op.stored, operand(id, op.args[0]));
  if (!packed_.is_packed(id)) {
    return cat(op.mask == kNoOp ? "" : cat("if (", scope_.value(op.mask), ") "), "b", op.ref, "[",
               scope_.index(op.index[0]), "] = ", value);
  }
  if (const auto to = address(id)) {
    return cat(streamed_.contains(id) ? cat("stream", id, ".put(") : "store(", *to, ", ",
               live_lanes(id), ", ", value, ")");
  }
  if (const int64_t stride = small_stride(id); stride > 0) {
    return cat("store_every<", stride, ">(&b", op.ref, "[", scope_.index(op.index[0]), "], ",
               live_lanes(id), ", ", value, ")");
  }
  return cat("scatter(b", op.ref, ", ", live_lanes(id), ", ", value, ", ",
             scope_.index_by_lane(op.index[0]), ")");
}

// No other thread updates the same element: see `parting_axis`.
std::string BodyWriter::update(OpId id, OpId term) {
  const Op& op = packed_[id];
  const bool adds = op.kind != OpKind::AtomicMax;
  const std::string operands = cat(live_lanes(id), ", ", operand(id, term));
  if (!packed_.is_packed(id)) {
    return cat(adds ? "add_to_element(b" : "raise_element(b", op.ref, " + ",
               scope_.index(op.index[0]), ", ", operands, ")");
  }
  if (const auto to = address(id))
    return cat(adds ? "add_to(" : "raise_to(", *to, ", ", operands, ")");
  return cat(adds ? "scatter_add(b" : "scatter_max(b", op.ref, ", ", operands, ", ",
             scope_.index_by_lane(op.index[0]), ")");
}

std::string BodyWriter::operand(OpId of, OpId id) const {
  return packed_.is_packed(of) ? scope_.pack(id) : scope_.value(id);
}

std::string BodyWriter::live_lanes(OpId id) {
  const OpId mask = packed_[id].mask;
  if (mask == kNoOp) return packed_.is_packed(id) ? "live" : "kAllLanes";
  return cat(packed_.is_packed(id) ? "live & " : "", lanes_where(mask));
}

// The edges of a pad or a cat follow from the position, with no trip through a vector.
std::string BodyWriter::lanes_where(OpId mask) {
  const Op& op = packed_[mask];
  if (op.kind == OpKind::And && scope_.knows(op.args[0]) && scope_.knows(op.args[1])) {
    return cat(lanes_where(op.args[0]), " & ", lanes_where(op.args[1]));
  }
  if (op.kind == OpKind::Inside && !op.index[0].mentions().loaded) {
    const std::optional<Expr> step = lane_stride(mask);
    if (step == 1) return cat("rising_lanes(", scope_.index(op.index[0]), ")");
    if (step == -1) return cat("falling_lanes(", scope_.index(op.index[0]), ")");
  }
  return cat("lanes_where(", scope_.value(mask), ")");
}

std::optional<Expr> BodyWriter::lane_stride(OpId id) const {
  return packed_.stride(packed_[id].index[0], packed_.axis());
}

int64_t BodyWriter::small_stride(OpId id) const {
  const Expr stride = lane_stride(id).value_or(0);
  const bool is_small = stride.is_constant() && 2 * std::abs(stride.constant()) <= packed_.lanes();
  return is_small ? stride.constant() : 0;
}

std::optional<std::string> BodyWriter::address(OpId id) {
  const Op& op = packed_[id];
  if (const auto other = redirected_.find(id); other != redirected_.end()) return other->second;
  if (lane_stride(id) != 1 && packed_.nest().extents[packed_.axis()] != 1) return std::nullopt;
  if (!lane_stride(id)) return std::nullopt;
  return cat("&b", op.ref, "[", scope_.index(op.index[0]), "]");
}

}  // namespace ferrite::cpu
