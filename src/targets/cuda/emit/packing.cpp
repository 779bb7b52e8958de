#include "targets/cuda/emit/packing.h"

#include <algorithm>
#include <bit>
#include <set>

#include "codegen/access.h"
#include "sym/bounds.h"
#include "sym/polynomial.h"

namespace ferrite::cuda {
namespace {

constexpr int kWidestAccess = 16;

// Two axes that no nest uses.
constexpr int kPackAxis = kMaxAxes - 2;
constexpr int kLaneAxis = kMaxAxes - 1;

// Elements of the nest's wide accesses at nominal sizes, weighed by their bytes.
double wide_bytes(const LoopNest& nest, const Packing& packing) {
  const std::vector<Placement> placements = place(nest);
  double total = 0;
  for (OpId id = 0; id < nest.body.size(); ++id) {
    if (!packing.is_wide(id)) continue;
    // A narrow store costs more than a narrow load, which the cache makes up for.
    double bytes = byte_size(nest.body[id].stored) * (nest.body[id].writes() ? 2 : 1);
    for (int axis = 0; axis < nest.rank(); ++axis) {
      if (((placements[id].axes >> axis) & 1) != 0) bytes *= nominal(nest.extents[axis]);
    }
    total += bytes;
  }
  return total;
}

// Adds the indices whose signs a mask tests. False if it tests anything else.
bool collect_tests(const Body& body, OpId mask, std::vector<Expr>& tests) {
  if (mask == kNoOp) return true;
  const Op& op = body[mask];
  if (op.kind == OpKind::And)
    return collect_tests(body, op.args[0], tests) && collect_tests(body, op.args[1], tests);
  if (op.kind != OpKind::Inside || op.index[0].mentions().loaded) return false;
  tests.push_back(op.index[0]);
  return true;
}

}  // namespace

std::optional<std::vector<Expr>> index_tests_of(const Body& body, const Op& op) {
  std::vector<Expr> tests;
  if (op.kind != OpKind::Load || op.index[0].mentions().loaded ||
      !collect_tests(body, op.mask, tests))
    return std::nullopt;
  return tests;
}

Packing::Packing(const LoopNest& nest, const Assumptions& assumptions, int axis, int lanes,
                 std::optional<Expr> anchor)
    : nest_(nest),
      assumptions_(assumptions),
      axis_(axis),
      lanes_(lanes),
      anchor_(std::move(anchor)),
      varies_(nest.body.size()) {
  if (lanes == 1) return;
  const std::vector<Placement> placements = place(nest);
  const bool across_rows = axis < nest.outer_rank;
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const Op& op = nest.body[id];
    if (op.kind == OpKind::Reduce) {
      varies_[id] = across_rows;
    } else if (op.writes()) {
      varies_[id] = across_rows || placements[id].level != Level::Row;
    } else {
      const std::vector<OpId> inputs = op.inputs();
      varies_[id] = op.kind == OpKind::Scan || op.kind == OpKind::ColumnSum || index_varies(op) ||
                    std::any_of(inputs.begin(), inputs.end(), [&](OpId in) { return varies_[in]; });
    }
  }
}

// Splitting the axis lets the index algebra see, say, that x / 64 is the same across a pack.
Expr Packing::by_lane(const Expr& index) const {
  const Expr lane = Expr::axis(kLaneAxis, lanes_);
  const Expr& extent = nest_.extents[axis_];
  const Expr start = anchor_ ? Expr::axis(axis_, extent)
                             : Expr::axis(kPackAxis, ceil_div(extent, lanes_)) * lanes_;
  return substitute_axis(index, axis_, start + lane);
}

bool Packing::has_varying_loads(const Expr& index) const {
  bool found = false;
  if (index.mentions().loaded) {
    for_each_atom(index, [&](const AtomNode& atom) {
      found |= atom.kind == AtomKind::Loaded && varies_[atom.id];
    });
  }
  return found;
}

bool Packing::index_varies(const Op& op) const {
  if (op.index.empty() || !op.index[0].uses_axis(axis_)) return false;
  if (anchor_) return true;
  const Expr index = by_lane(op.index[0]);
  if (op.kind != OpKind::Inside) return index.uses_axis(kLaneAxis);
  // The sign changes only between packs if the least value in a pack is a multiple of its length.
  const std::optional<Expr> step = stride_of(index, kLaneAxis);
  if (step == Expr(1) || step == Expr(-1)) {
    const Expr least = substitute_axis(index, kLaneAxis, *step == 1 ? 0 : lanes_ - 1);
    if (assumptions_.divides(lanes_, least)) return false;
  }
  return floor_div(index, lanes_).uses_axis(kLaneAxis);
}

bool Packing::is_contiguous(OpId id) const {
  const Op& op = nest_.body[id];
  if (lanes_ == 1 || op.index.empty() || (op.mask != kNoOp && varies_[op.mask])) return false;
  if (has_varying_loads(op.index[0])) return false;
  return (anchor_ ? stride_of(op.index[0], axis_) : stride_of(by_lane(op.index[0]), kLaneAxis)) ==
         Expr(1);
}

bool Packing::is_aligned(OpId id, int factor) const {
  if (!is_contiguous(id)) return false;
  const Expr& index = nest_.body[id].index[0];
  return assumptions_.divides(
      factor, anchor_ ? index - *anchor_ : substitute_axis(by_lane(index), kLaneAxis, 0));
}

bool Packing::is_wide(OpId id) const {
  const Op& op = nest_.body[id];
  const bool adds_fours = op.kind == OpKind::AtomicAdd && op.stored == DType::F32 && lanes_ >= 4;
  return (op.kind == OpKind::Load || op.kind == OpKind::Store || adds_fours) &&
         assumptions_.aligned_pointers &&
         is_aligned(id, std::min(lanes_, kWidestAccess / byte_size(op.stored)));
}

bool Packing::is_shifted(OpId id) const {
  const Op& op = nest_.body[id];
  return op.kind == OpKind::Load && op.mask == kNoOp && assumptions_.aligned_pointers &&
         byte_size(op.stored) < 4 && lanes_ * byte_size(op.stored) >= kWidestAccess &&
         is_contiguous(id) && !is_wide(id);
}

std::optional<Packing::Straddling> Packing::cut_from_aligned(OpId id) const {
  const Op& op = nest_.body[id];
  const std::optional<std::vector<Expr>> tests = index_tests_of(nest_.body, op);
  if (!tests || stride_of(op.index[0], axis_) != Expr(1)) return std::nullopt;
  const auto is_aligned_at = [&](const Expr& index, int lane) {
    return assumptions_.divides(lanes_, substitute_axis(by_lane(index), kLaneAxis, lane));
  };
  Straddling cut;
  while (cut.shift < lanes_ && !is_aligned_at(op.index[0], -cut.shift)) ++cut.shift;
  if (cut.shift == lanes_) return std::nullopt;
  for (int first = -cut.shift; first < lanes_; first += lanes_) {
    AlignedPack& pack = cut.packs.emplace_back(AlignedPack{op.index[0] + first, {}});
    for (const Expr& test : *tests) {
      const std::optional<Expr> step = stride_of(test, axis_);
      if (step == Expr(0)) {
        pack.tests.push_back(test);
        continue;
      }
      // As in index_varies, the test's least value in the pack must be a multiple of its length.
      const int least = step == Expr(1) ? first : first + lanes_ - 1;
      if ((step != Expr(1) && step != Expr(-1)) || !is_aligned_at(test, least)) return std::nullopt;
      const Expr at_least = test + *step * least;
      if (!is_nonnegative(substitute_axis(by_lane(at_least), kLaneAxis, 0)))
        pack.tests.push_back(at_least);
    }
  }
  return cut;
}

std::optional<Packing::Straddling> Packing::straddling(OpId id) const {
  const Op& op = nest_.body[id];
  // With one axis, the last pack might reach past the end of the buffer.
  if (op.kind != OpKind::Load || lanes_ == 1 || anchor_ || !assumptions_.aligned_pointers ||
      nest_.rank() == 1) {
    return std::nullopt;
  }
  const bool has_neighbour = std::ranges::any_of(nest_.body, [&](const Op& other) {
    if (other.kind != OpKind::Load || other.ref != op.ref) return false;
    const Expr apart = other.index[0] - op.index[0];
    return apart.is_constant() && apart != 0 && std::abs(apart.constant()) < lanes_;
  });
  return has_neighbour ? cut_from_aligned(id) : std::nullopt;
}

std::optional<Packing::Interleaving> Packing::interleaving(OpId id) const {
  const Op& op = nest_.body[id];
  if ((op.kind != OpKind::Load && op.kind != OpKind::Store) || anchor_ ||
      !assumptions_.aligned_pointers || op.mask != kNoOp || axis_ < 0 ||
      has_varying_loads(op.index[0])) {
    return std::nullopt;
  }
  const Expr index = by_lane(op.index[0]);
  const std::optional<Expr> step = stride_of(index, kLaneAxis);
  if (lanes_ > 1 && (!step || !step->is_constant() || step->constant() < 2)) return std::nullopt;
  // The elements in between are accessed too, so the pack stays inside its buffer.
  const std::set<int64_t> places = distances_to_peers(nest_.body, op);
  const int64_t period = lanes_ > 1 ? step->constant() : std::ssize(places);
  if (period == 1 || period > std::ssize(places)) return std::nullopt;
  const auto elements = static_cast<int>(lanes_ * period);
  const int at_once = std::min(elements, kWidestAccess / byte_size(op.stored));
  if (!std::has_single_bit<unsigned>(at_once) || elements % at_once != 0) return std::nullopt;
  for (int phase = 0; phase < period; ++phase) {
    if (std::distance(places.lower_bound(-phase), places.lower_bound(period - phase)) == period &&
        assumptions_.divides(at_once, substitute_axis(index, kLaneAxis, 0) - phase)) {
      return Interleaving{static_cast<int>(period), phase, at_once};
    }
  }
  return std::nullopt;
}

OpId Packing::common_mask() const {
  const std::vector<OpId> writes = writes_of(nest_.body);
  const OpId mask = writes.empty() ? kNoOp : nest_.body[writes[0]].mask;
  const bool is_common = std::all_of(writes.begin(), writes.end(),
                                     [&](OpId id) { return nest_.body[id].mask == mask; });
  return is_common && mask != kNoOp && !varies(mask) ? mask : kNoOp;
}

std::optional<Expr> best_anchor(const LoopNest& nest, const Assumptions& assumptions, int lanes) {
  if (lanes == 1) return std::nullopt;
  const int axis = nest.rank() - 1;
  const Packing plain(nest, assumptions, axis, lanes);
  double most = wide_bytes(nest, plain);
  std::optional<Expr> best;
  std::vector<Expr> tried;
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const Op& op = nest.body[id];
    if (!op.accesses_memory() || plain.is_wide(id)) continue;
    const Expr& offset = op.index[0];
    const auto is_alike = [&](const Expr& other) {
      return assumptions.divides(lanes, offset - other);
    };
    if (offset.mentions().loaded || stride_of(offset, axis) != Expr(1) ||
        std::any_of(tried.begin(), tried.end(), is_alike)) {
      continue;
    }
    tried.push_back(offset);
    const double bytes = wide_bytes(nest, Packing(nest, assumptions, axis, lanes, offset));
    if (bytes > most) {
      most = bytes;
      best = offset;
    }
  }
  return best;
}

}  // namespace ferrite::cuda
