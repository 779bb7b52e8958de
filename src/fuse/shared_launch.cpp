#include "fuse/shared_launch.h"

#include <algorithm>
#include <bit>

#include "codegen/access.h"
#include "fuse/kernel_size.h"
#include "fuse/step_graph.h"
#include "ir/contraction.h"
#include "support/interrupt.h"

namespace ferrite {
namespace {

constexpr int kFarthestSharer = 8;    // steps, past which its results would be held for long
constexpr int kMostSharers = 4;       // each has code of its own
constexpr int64_t kColumnGrain = 64;  // so that no block has columns of two matmuls

// A matmul whose columns are one axis of a known length.
struct ColumnRange {
  const LoopNest& nest;
  Contraction contraction;
  int axis;

  static std::optional<ColumnRange> of(const LoopNest& nest) {
    const std::optional<Contraction> contraction = Contraction::of(nest);
    if (!contraction || !std::has_single_bit(contraction->column_axes)) return std::nullopt;
    const int axis = std::countr_zero(contraction->column_axes);
    if (!nest.extents[axis].is_constant()) return std::nullopt;
    return ColumnRange{nest, *contraction, axis};
  }

  int64_t width() const { return nest.extents[axis].constant(); }

  // What one tiling must suit in both matmuls.
  auto form() const {
    std::vector<Expr> others = nest.extents;
    others[axis] = 0;
    const OpId dot = contraction.dots[0];
    return std::tuple(others, nest.outer_rank, axis, contraction.dots.size(), nest.body[dot].stored,
                      terms_of(nest.body, dot).size(), nest.body[contraction.streamed].stored,
                      streamed_axis(nest, contraction));
  }
};

// Copies a matmul into the columns of a wider nest that start at `first`.
class ColumnCopier {
 public:
  ColumnCopier(const ColumnRange& range, int64_t first, OpId inside, LoopNest& to)
      : range_(range),
        placements_(place(range.nest)),
        inside_(inside),
        to_(to.body),
        copier_(range.nest.body, shifted(to.axes(), range.axis, first)) {}

  OpId copy(OpId root) {
    const Body& from = range_.nest.body;
    const auto is_bound = [&](OpId id) { return copier_[id] != kNoOp; };
    const std::vector<bool> needed = needed_by(from, {root}, is_bound);
    for (OpId id = 0; id <= root; ++id) {
      if (!needed[id] || is_bound(id)) continue;
      Op op = copier_.translate(id);
      const bool varies = ((placements_[id].axes >> range_.axis) & 1) != 0;
      if (op.writes() || (varies && (op.accesses_memory() || op.is_check())))
        op.mask = to_.both(op.mask, inside_);
      copier_.bind(id, to_.add(std::move(op)));
    }
    return copier_[root];
  }

  // The activation and the weight of each term of a Dot.
  std::vector<std::pair<OpId, OpId>> factors(size_t dot) {
    std::vector<std::pair<OpId, OpId>> all;
    for (const OpId term : terms_of(range_.nest.body, range_.contraction.dots[dot])) {
      const OpId activation = copy(range_.nest.body[term].args[0]);
      all.emplace_back(activation, copy(range_.nest.body[term].args[1]));
    }
    return all;
  }

  void bind(size_t dot, OpId copy) { copier_.bind(range_.contraction.dots[dot], copy); }

  void copy_writes() {
    for (const OpId write : writes_of(range_.nest.body)) copy(write);
  }

 private:
  static std::vector<Expr> shifted(std::vector<Expr> axes, int axis, int64_t first) {
    axes[axis] = axes[axis] - first;
    return axes;
  }

  const ColumnRange& range_;
  const std::vector<Placement> placements_;
  OpId inside_;
  Body& to_;
  Copier copier_;
};

// A matmul whose weight is the cat of both weights, and whose columns each get their own epilogue.
std::optional<LoopNest> side_by_side(const LoopNest& first, const LoopNest& second) {
  const std::optional<ColumnRange> a = ColumnRange::of(first), b = ColumnRange::of(second);
  if (!a || !b || a->form() != b->form() || a->width() % kColumnGrain != 0) return std::nullopt;
  LoopNest both{first.extents, first.outer_rank, {}};
  both.extents[a->axis] = a->width() + b->width();
  Body& body = both.body;
  const Expr past = both.axes()[a->axis] - a->width();
  const auto inside = [&](const Expr& index) {
    return body.add({.kind = OpKind::Inside, .dtype = DType::Bool, .index = {index}});
  };
  const OpId is_left = inside(-past - 1);
  ColumnCopier left(*a, 0, is_left, both), right(*b, a->width(), inside(past), both);
  for (size_t dot = 0; dot < a->contraction.dots.size(); ++dot) {
    const auto ours = left.factors(dot), theirs = right.factors(dot);
    if (!std::ranges::equal(ours, theirs, {}, &std::pair<OpId, OpId>::first,
                            &std::pair<OpId, OpId>::first))
      return std::nullopt;
    Op reduce = first.body[a->contraction.dots[dot]];
    for (size_t i = 0; i < ours.size(); ++i) {
      const OpId weight = body.apply(OpKind::Select, is_left, ours[i].second, theirs[i].second);
      const OpId term = body.apply(OpKind::Mul, ours[i].first, weight);
      reduce.args[0] = i == 0 ? term : body.apply(OpKind::Add, reduce.args[0], term);
    }
    const OpId sum = body.add(std::move(reduce));
    left.bind(dot, sum);
    right.bind(dot, sum);
  }
  left.copy_writes();
  right.copy_writes();
  if (is_too_large(both, first)) return std::nullopt;
  return both;
}

}  // namespace

int share_matmul_launches(Program& program, const TargetInfo& target_info) {
  std::vector<Step>& steps = program.steps;
  std::vector<int> matmuls;
  for (int id = 0; id < steps.size(); ++id) {
    if (steps[id].is_nest() && target_info.shares_launches(steps[id].device, steps[id].nest()))
      matmuls.push_back(id);
  }
  if (matmuls.size() < 2) return 0;
  StepGraph graph(program);
  const auto try_joining = [&](int first, int second) {
    if (!graph.is_alive(second) || steps[first].device != steps[second].device ||
        graph.position(second) < graph.position(first) || graph.follows_directly(first, second) ||
        !graph.can_join(first, second)) {
      return false;
    }
    std::optional<LoopNest> both = side_by_side(steps[first].nest(), steps[second].nest());
    if (!both) return false;
    steps[first].nest() = std::move(*both);
    steps[first].origins = united(steps[first].origins, steps[second].origins);
    steps[first].mutates |= steps[second].mutates;
    graph.join(first, second);
    return true;
  };
  for (auto first = matmuls.begin(); first != matmuls.end(); ++first) {
    check_interrupt();
    int sharers = 1;
    for (auto second = first + 1; graph.is_alive(*first) && second != matmuls.end() &&
                                  *second <= *first + kFarthestSharer && sharers < kMostSharers;
         ++second) {
      sharers += try_joining(*first, *second) ? 1 : 0;
    }
  }
  std::vector<Step> joined;
  for (const int id : graph.order()) joined.push_back(std::move(steps[id]));
  const auto saved = static_cast<int>(steps.size() - joined.size());
  steps = std::move(joined);
  return saved;
}

}  // namespace ferrite
