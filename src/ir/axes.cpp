#include "ir/axes.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "sym/polynomial.h"

namespace ferrite {
namespace {

constexpr int kMostAxesAfterSplitting = 16;
constexpr double kStoreWeight = 1.25;  // a scattered store costs more than a scattered load

// A nest's iteration space and index expressions, without the rest of its body.
class Space {
 public:
  explicit Space(const LoopNest& nest)
      : extents_(nest.extents),
        outer_rank_(nest.outer_rank),
        slices_(nest.slices),
        old_axes_(make_axes(nest.extents)) {
    const std::vector<Placement> placements = place(nest);
    for (OpId id = 0; id < nest.body.size(); ++id) {
      const Op& op = nest.body[id];
      const double bytes = op.accesses_memory() ? nominal_bytes(nest, op, placements[id]) : 0;
      for (const Expr& expr : op.index) note(expr, op.writes() ? bytes * kStoreWeight : bytes);
    }
  }

  int inner_rank() const { return rank() - outer_rank_; }

  void drop_unit_axes() {
    std::vector<int> kept;
    for (int axis = 0; axis < rank(); ++axis) {
      if (extents_[axis] != 1) kept.push_back(axis);
    }
    select(kept);
  }

  // Splits one axis, if that leaves fewer divisions. The last `kept` axes stay whole.
  bool split(int kept = 0) {
    if (rank() >= kMostAxesAfterSplitting) return false;
    for (const auto& [axis, factor] : split_points()) {
      if (axis >= rank() - kept) continue;
      Space trial = *this;
      trial.split_at(axis, factor);
      if (trial.divisions() < divisions()) {
        *this = std::move(trial);
        return true;
      }
    }
    return false;
  }

  void sort(bool inner_too) {
    std::vector<int> order(rank());
    std::iota(order.begin(), order.end(), 0);
    // An insertion sort that passes over ties, since accesses may disagree or say nothing.
    for (int next = 1; next < (inner_too ? rank() : outer_rank_); ++next) {
      const int first = next < outer_rank_ ? 0 : outer_rank_;
      int place = next;
      for (int other = next - 1; other >= first; --other) {
        const double vote = lies_outside(order[next], order[other]);
        if (vote < 0) break;
        if (vote > 0) place = other;
      }
      std::rotate(order.begin() + place, order.begin() + next, order.begin() + next + 1);
    }
    select(order);
  }

  void merge() {
    for (int axis = rank() - 2; axis >= 0; --axis) {
      if (axis + 1 == outer_rank_ || !can_merge(axis)) continue;
      std::vector<Expr> extents = extents_;
      extents[axis] = extents[axis] * extents[axis + 1];
      extents.erase(extents.begin() + axis + 1);
      std::vector<Expr> axes = make_axes(extents);
      axes.insert(axes.begin() + axis, 0);
      change(std::move(extents), outer_rank_ - (axis < outer_rank_ ? 1 : 0), std::move(axes));
    }
  }

  LoopNest applied_to(const LoopNest& nest) const {
    return changed_ ? reindexed(nest, extents_, outer_rank_, old_axes_) : pruned(nest);
  }

 private:
  struct Use {
    Expr expr;
    double bytes = 0;
  };

  int rank() const { return static_cast<int>(extents_.size()); }

  void note(const Expr& expr, double bytes) {
    if (expr.mentions().axes == 0) return;
    const auto known =
        std::find_if(uses_.begin(), uses_.end(), [&](const Use& use) { return use.expr == expr; });
    if (known == uses_.end()) {
      uses_.push_back({expr, bytes});
    } else {
      known->bytes += bytes;
    }
  }

  static Substitution replacing(const std::vector<Expr>& axes) {
    return Substitution([&axes](const AtomNode& leaf) -> std::optional<Expr> {
      if (leaf.kind == AtomKind::Axis && leaf.id < axes.size()) return axes[leaf.id];
      return std::nullopt;
    });
  }

  void change(std::vector<Expr> extents, int outer_rank, std::vector<Expr> axes) {
    axes.push_back(Expr::axis(static_cast<int>(extents.size()), slices_));
    Substitution substitute = replacing(axes);
    for (Use& use : uses_) use.expr = substitute(use.expr);
    for (Expr& axis : old_axes_) axis = substitute(axis);
    extents_ = std::move(extents);
    outer_rank_ = outer_rank;
    changed_ = true;
  }

  // Keeps these axes, in this order.
  void select(const std::vector<int>& kept) {
    if (kept.size() == rank() && std::is_sorted(kept.begin(), kept.end())) return;
    std::vector<Expr> extents;
    std::vector<Expr> axes(rank());
    int outer_rank = 0;
    for (const int axis : kept) {
      axes[axis] = Expr::axis(static_cast<int>(extents.size()), extents_[axis]);
      extents.push_back(extents_[axis]);
      outer_rank += axis < outer_rank_ ? 1 : 0;
    }
    change(std::move(extents), outer_rank, std::move(axes));
  }

  int divisions() const {
    int count = 0;
    for (const Use& use : uses_) count += use.expr.mentions().divisions;
    return count;
  }

  // (c * axis + ...) / d suggests splitting d / c off the axis.
  std::vector<std::pair<int, Expr>> split_points() const {
    std::vector<std::pair<int, Expr>> points;
    const auto visit = [&](const AtomNode& atom) {
      if (atom.kind != AtomKind::FloorDiv && atom.kind != AtomKind::Mod) return;
      for (const auto& [coefficient, variable] : decompose(atom.a).summands) {
        const AtomNode* axis = variable.as_atom();
        if (axis == nullptr || axis->kind != AtomKind::Axis || axis->id >= rank()) continue;
        const Expr step = nominal(coefficient) < 0 ? -coefficient : coefficient;
        const std::optional<Expr> factor = exact_quotient(atom.b, common_factor(step, atom.b));
        if (!factor || *factor == 1 || *factor == axis->b || axis->b == 0) continue;
        const std::pair point{axis->id, *factor};
        if (exact_quotient(axis->b, *factor) &&
            std::find(points.begin(), points.end(), point) == points.end()) {
          points.push_back(point);
        }
      }
    };
    for (const Use& use : uses_) {
      if (use.expr.mentions().divisions > 0) for_each_atom(use.expr, visit);
    }
    return points;
  }

  void split_at(int axis, const Expr& factor) {
    std::vector<Expr> extents = extents_;
    extents[axis] = floor_div(extents[axis], factor);
    extents.insert(extents.begin() + axis + 1, factor);
    std::vector<Expr> axes = make_axes(extents);
    axes[axis] = axes[axis] * factor + axes[axis + 1];
    axes.erase(axes.begin() + axis + 1);
    change(std::move(extents), outer_rank_ + (axis < outer_rank_ ? 1 : 0), std::move(axes));
  }

  // Positive if accesses, weighed by their bytes, step further along `a` than along `b`.
  double lies_outside(int a, int b) const {
    double vote = 0;
    for (const Use& use : uses_) {
      if (use.bytes == 0 || !use.expr.uses_axis(a) || !use.expr.uses_axis(b)) continue;
      const std::optional<Expr> along_a = stride_of(use.expr, a);
      const std::optional<Expr> along_b = stride_of(use.expr, b);
      if (!along_a || !along_b) continue;
      const double difference = std::abs(nominal(*along_a)) - std::abs(nominal(*along_b));
      if (difference != 0) vote += std::copysign(use.bytes, difference);
    }
    return vote;
  }

  bool can_merge(int axis) const {
    std::vector<Expr> axes = make_axes(extents_);
    axes[axis + 1] = axes[axis] * extents_[axis + 1] + axes[axis + 1];
    axes[axis] = 0;
    Substitution substitute = replacing(axes);
    return std::all_of(uses_.begin(), uses_.end(), [&](const Use& use) {
      if (use.expr.uses_axis(axis) != use.expr.uses_axis(axis + 1)) return false;
      return !use.expr.uses_axis(axis) || substitute(use.expr) == use.expr;
    });
  }

  std::vector<Expr> extents_;
  int outer_rank_;
  Expr slices_;
  std::vector<Expr> old_axes_;
  std::vector<Use> uses_;
  bool changed_ = false;
};

// Over one element, a reducer's state is that element's.
LoopNest without_reducers(const LoopNest& nest) {
  LoopNest result{nest.extents, nest.outer_rank, {}};
  Copier copier(nest.body, nest.axes());
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const Op& op = nest.body[id];
    if (op.kind == OpKind::Reduce || op.kind == OpKind::Scan) {
      copier.bind(id, copier[op.args[0]]);
    } else if (op.kind == OpKind::Part) {
      copier.bind(id, copier[nest.body[op.args[0]].args[op.ref]]);
    } else {
      copier.bind(id, result.body.add(copier.translate(id)));
    }
  }
  return pruned(result);
}

}  // namespace

LoopNest normalized(const LoopNest& nest) {
  const bool scans = nest.body.has(OpKind::Scan);
  Space fine(nest);
  fine.drop_unit_axes();
  // Only a scan along one axis can be cut into chunks.
  while (fine.split(scans ? fine.inner_rank() : 0)) {
  }
  // Merging runs an axis past its extent, which only indices already in the finer axes can bear.
  const LoopNest split = fine.applied_to(nest);
  Space space(split);
  space.sort(!scans);
  space.merge();
  LoopNest result = space.applied_to(split);
  const bool trivial = !result.has_inner() && result.slicing == Slicing::None &&
                       (scans || result.body.has(OpKind::Reduce));
  return trivial ? without_reducers(result) : result;
}

LoopNest with_divided_axes_split(const LoopNest& nest, int count) {
  Space space(nest);
  while (space.split(nest.rank() - count)) {
  }
  return space.applied_to(nest);
}

Expr points_of(const LoopNest& nest, uint64_t axes) {
  Expr points = 1;
  for (int axis = 0; axis < nest.rank(); ++axis) {
    if (((axes >> axis) & 1) != 0) points = points * nest.extents[axis];
  }
  return points;
}

double nominal_bytes(const LoopNest& nest, const Op& access, const Placement& placement) {
  double bytes = byte_size(access.stored);
  for (int axis = 0; axis < nest.rank(); ++axis) {
    if (((placement.axes >> axis) & 1) != 0) bytes *= nominal(nest.extents[axis]);
  }
  return bytes;
}

}  // namespace ferrite
