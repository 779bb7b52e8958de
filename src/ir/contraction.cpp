#include "ir/contraction.h"

#include <algorithm>

#include "ir/axes.h"
#include "ir/unroll.h"
#include "sym/polynomial.h"

namespace ferrite {
namespace {

constexpr int64_t kMostPackedWeights = 16;  // of two bits, in an i32

void add_distinct(std::vector<OpId>& ids, OpId id) {
  if (std::ranges::count(ids, id) == 0) ids.push_back(id);
}

bool is_short(const Expr& extent) {
  return extent.is_constant() && extent.constant() <= kMostPackedWeights;
}

// A short axis along which the weight changes, but not the element that it is loaded from.
int packed_axis(const LoopNest& nest, const Contraction& contraction) {
  const std::vector<Placement> placements = place(nest);
  uint64_t axes = 0;
  for (const OpId weight : contraction.weights) axes |= placements[weight].axes;
  const Expr& offset = nest.body[contraction.streamed].index[0];
  for (int axis = nest.rank(); axis-- > 0;) {
    if (((axes >> axis) & 1) != 0 && !offset.uses_axis(axis) && !offset.mentions().loaded &&
        is_short(nest.extents[axis])) {
      return axis;
    }
  }
  return -1;
}

// Where the weight is a cat of equal pieces of one buffer, their axis and their length.
std::optional<std::pair<int, Expr>> pieces_of(const LoopNest& nest,
                                              const Contraction& contraction) {
  const Op& first = nest.body[contraction.streamed];
  if (first.mask == kNoOp) return std::nullopt;
  for (const Op& other : nest.body) {
    if (other.kind != OpKind::Load || other.ref != first.ref || other.mask == kNoOp) continue;
    const Expr apart = first.index[0] - other.index[0];
    const uint64_t masked = place(nest)[other.mask].axes;
    if (apart == 0 || !apart.is_size() || !std::has_single_bit(masked)) continue;
    const int axis = std::countr_zero(masked);
    const std::optional<Expr> stride = stride_of(first.index[0], axis);
    if (!stride || *stride == 0) continue;
    const std::optional<Expr> length = exact_quotient(nominal(apart) < 0 ? -apart : apart, *stride);
    const auto count = length ? exact_quotient(nest.extents[axis], *length) : std::nullopt;
    if (count && count->constant() > 1 && is_short(*count)) return std::pair{axis, *length};
  }
  return std::nullopt;
}

}  // namespace

std::vector<OpId> terms_of(const Body& body, OpId dot) {
  std::vector<OpId> terms;
  OpId rest = body[dot].args[0];
  for (; body[rest].kind == OpKind::Add; rest = body[rest].args[0]) {
    terms.push_back(body[rest].args[1]);
  }
  terms.push_back(rest);
  std::ranges::reverse(terms);
  return terms;
}

std::optional<Contraction> Contraction::of(const LoopNest& nest) {
  const Body& body = nest.body;
  Contraction found;
  for (OpId id = 0; id < body.size(); ++id) {
    const Op& op = body[id];
    if (op.kind == OpKind::Scan || op.kind == OpKind::ColumnSum || op.is_atomic())
      return std::nullopt;
    if (op.kind != OpKind::Reduce || op.reducer() != Reducer::Dot) continue;
    found.dots.push_back(id);
    for (const OpId term : terms_of(body, id)) {
      if (body[term].kind != OpKind::Mul) return std::nullopt;
      add_distinct(found.activations, body[term].args[0]);
      add_distinct(found.weights, body[term].args[1]);
    }
  }
  if (found.dots.empty()) return std::nullopt;
  const std::vector<Placement> placements = place(nest);
  const std::vector<bool> decodes = needed_by(body, found.weights);
  double most = 0;
  for (OpId id = 0; id < body.size(); ++id) {
    if (!decodes[id] || body[id].kind != OpKind::Load) continue;
    // What a loaded index picks from may be no more than a small table.
    Placement own = placements[id];
    own.axes = body[id].index[0].mentions().axes;
    if (const double bytes = nominal_bytes(nest, body[id], own); bytes > most) {
      most = bytes;
      found.streamed = id;
    }
  }
  if (found.streamed == kNoOp) return std::nullopt;
  found.row_axes = found.column_axes = nest.outer_mask();
  for (const OpId id : found.weights) found.row_axes &= ~placements[id].axes;
  // A statistic is placed as if it varied with every outer axis, so the indices are asked instead.
  const std::vector<bool> activates = needed_by(body, found.activations);
  for (OpId id = 0; id < body.size(); ++id) {
    if (!activates[id]) continue;
    if (body[id].kind == OpKind::Reduce) found.statistics.push_back(id);
    for (const Expr& index : body[id].index) found.column_axes &= ~index.mentions().axes;
  }
  found.column_axes &= ~found.row_axes;
  return found;
}

LoopNest with_packed_weights_unrolled(LoopNest nest) {
  const std::optional<Contraction> contraction = Contraction::of(nest);
  if (!contraction) return nest;
  int axis = packed_axis(nest, *contraction);
  if (axis < 0) {
    const auto pieces = pieces_of(nest, *contraction);
    if (!pieces) return nest;
    axis = pieces->first;
    nest = with_axis_split(nest, axis, pieces->second);
  }
  std::vector<int> factors(nest.rank(), 1);
  factors[axis] = static_cast<int>(nest.extents[axis].constant());
  return normalized(unrolled(nest, factors));
}

}  // namespace ferrite
