#include "codegen/access.h"

#include <algorithm>

#include "ir/attention_nest.h"
#include "ir/axes.h"
#include "sym/bounds.h"
#include "sym/polynomial.h"

namespace ferrite {
namespace {

// An access is minor if another touches this many times more elements: a bias beside its input.
constexpr double kMinorRatio = 4;

// A window this small (pooling, a sum over colours) cannot fill a pack, so packs run across rows.
constexpr int64_t kWindowWidth = 7;
constexpr int64_t kWindowElements = 25;

constexpr int64_t kSmallestMatmulTile = 256;  // results

// A nest's memory operations, weighed at nominal sizes.
class Accesses {
 public:
  explicit Accesses(const LoopNest& nest) : placements_(place(nest)) {
    for (OpId id = 0; id < nest.body.size(); ++id) {
      if (!nest.body[id].accesses_memory()) continue;
      all_.push_back({&nest.body[id], nominal(points_of(nest, placements_[id].axes))});
    }
    double most = 0;
    for (const Weighed& access : all_) most = std::max(most, access.elements);
    for (const Weighed& access : all_) {
      if (access.elements * kMinorRatio > most) major_.push_back(access.op);
    }
  }

  const std::vector<const Op*>& major() const { return major_; }
  Walk walk(const Op& op, int axis) const { return walk_of(op, axis, placements_); }

  double contiguous_bytes(int axis) const {
    double bytes = 0;
    for (const auto& [op, elements] : all_) {
      if (walk(*op, axis) == Walk::Contiguous) bytes += elements * byte_size(op->stored);
    }
    return bytes;
  }

 private:
  struct Weighed {
    const Op* op;
    double elements;
  };

  std::vector<Placement> placements_;
  std::vector<Weighed> all_;
  std::vector<const Op*> major_;
};

bool is_window(const LoopNest& nest) {
  const Expr elements = product(nest.inner());
  return elements.is_constant() && elements.constant() <= kWindowElements &&
         nest.extents.back().constant() <= kWindowWidth;
}

// Adds `size` unless a member of the set covers it, and drops the members that it covers.
template <typename Covers>
void add_uncovered(std::vector<Expr>& set, const Expr& size, const Covers& covers) {
  if (std::any_of(set.begin(), set.end(), [&](const Expr& known) { return covers(known, size); })) {
    return;
  }
  std::erase_if(set, [&](const Expr& known) { return covers(size, known); });
  set.push_back(size);
}

}  // namespace

Skeleton skeleton_of(const LoopNest& nest) {
  if (!nest.has_inner()) return Skeleton::Map;
  if (nest.outer_rank == 0 || nest.body.has(OpKind::Scan) || nest.body.has(OpKind::ColumnSum)) {
    return Skeleton::Row;
  }
  if (is_window(nest)) return Skeleton::Column;
  const Accesses accesses(nest);
  const double along_row = accesses.contiguous_bytes(nest.rank() - 1);
  const double across_rows = accesses.contiguous_bytes(nest.outer_rank - 1);
  return across_rows > along_row ? Skeleton::Column : Skeleton::Row;
}

int pack_axis(const LoopNest& nest, Skeleton skeleton) {
  return (skeleton == Skeleton::Row ? nest.rank() : nest.outer_rank) - 1;
}

Walk walk_of(const Op& op, int axis, const std::vector<Placement>& placements) {
  if (axis < 0) return Walk::Fixed;
  const Expr& offset = op.index[0];
  uint64_t loaded_axes = 0;
  if (offset.mentions().loaded) {
    for_each_atom(offset, [&](const AtomNode& atom) {
      if (atom.kind == AtomKind::Loaded) loaded_axes |= placements[atom.id].axes;
    });
  }
  if (((loaded_axes >> axis) & 1) != 0) return Walk::Scattered;
  const std::optional<Expr> stride = stride_of(offset, axis);
  if (stride && *stride == 0) return Walk::Fixed;
  return stride && *stride == 1 ? Walk::Contiguous : Walk::Scattered;
}

std::set<int64_t> distances_to_peers(const Body& body, const Op& access) {
  std::set<int64_t> distances;
  for (const Op& peer : body) {
    if (peer.kind != access.kind || peer.ref != access.ref || peer.stored != access.stored ||
        peer.mask != kNoOp)
      continue;
    if (const Expr distance = peer.index[0] - access.index[0]; distance.is_constant())
      distances.insert(distance.constant());
  }
  return distances;
}

int streamed_axis(const LoopNest& nest, const Contraction& contraction) {
  const std::vector<Placement> placements = place(nest);
  for (int axis = nest.rank() - 1; axis >= 0; axis = std::min(axis, nest.outer_rank) - 1) {
    if (walk_of(nest.body[contraction.streamed], axis, placements) == Walk::Contiguous) return axis;
  }
  return -1;
}

int natural_lanes(const LoopNest& nest, const Chip& chip) {
  const Accesses accesses(nest);
  int narrowest = accesses.major().empty() ? byte_size(DType::F32) : byte_size(DType::I64);
  for (const Op* op : accesses.major()) narrowest = std::min(narrowest, byte_size(op->stored));
  return std::max(chip.vector_bytes / narrowest, 1);
}

int transposed_axis(const LoopNest& nest) {
  if (nest.has_inner()) return -1;
  const Accesses accesses(nest);
  const int packed = pack_axis(nest, Skeleton::Map);
  int best = -1;
  int best_bytes = 0;
  for (int axis = 0; axis < packed; ++axis) {
    int bytes = 0;
    for (const Op* op : accesses.major()) {
      if (accesses.walk(*op, packed) == Walk::Scattered &&
          accesses.walk(*op, axis) == Walk::Contiguous) {
        bytes += byte_size(op->stored);
      }
    }
    if (bytes > best_bytes) {
      best = axis;
      best_bytes = bytes;
    }
  }
  return best;
}

std::vector<Expr> alignment_sizes(const LoopNest& nest, int lanes) {
  std::vector<Expr> sizes;
  const auto implies = [&](const Expr& known, const Expr& size) {
    return Assumptions{.modulus = lanes, .multiples = {known}}.divides(lanes, size);
  };
  const auto require = [&](const Expr& size) {
    if (!size.is_constant() && !Assumptions{}.divides(lanes, size)) {
      add_uncovered(sizes, size, implies);
    }
  };
  const std::vector<Placement> placements = place(nest);
  for (const int axis : {pack_axis(nest, skeleton_of(nest)), transposed_axis(nest)}) {
    if (axis < 0) continue;
    require(nest.extents[axis]);
    for (const Op& op : nest.body) {
      if (!op.accesses_memory() || walk_of(op, axis, placements) != Walk::Contiguous) continue;
      const Decomposition parts = decompose(op.index[0]);
      require(parts.offset);
      for (const Summand& summand : parts.summands) require(summand.coefficient);
    }
  }
  return sizes;
}

std::vector<Expr> index_magnitudes(const LoopNest& nest) {
  std::vector<Expr> sizes;
  const auto bound = [&](const Expr& size) {
    add_uncovered(sizes, size, [](const Expr& a, const Expr& b) { return is_at_most(b, a); });
  };
  // A matmul's multiplications are never counted, only its results and its terms.
  if (std::ranges::none_of(nest.body, &Op::multiplies_matrices)) bound(product(nest.extents));
  // Groups share out one set of rows, so only their tiles are counted, and not their points.
  const auto is_in_group = [](const Op& op) {
    return op.writes() && op.index[0].mentions().loaded;
  };
  const bool has_groups = Contraction::of(nest) && std::ranges::any_of(nest.body, is_in_group);
  bound(floor_div(product(nest.outer()), has_groups ? kSmallestMatmulTile : 1));
  bound(product(nest.inner()));
  for (const Op& op : nest.body) {
    for (const Expr& index : op.index) {
      // A size used as a value is passed whole, and may hold any bits.
      if (op.kind != OpKind::Index || !index.is_size()) bound(magnitude_of(index));
    }
  }
  return sizes;
}

Expr traffic_of(const LoopNest& nest) {
  const std::vector<Placement> placements = place(nest);
  Expr bytes;
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const Op& op = nest.body[id];
    const auto repeats = [&](const Op& earlier) {
      return earlier.kind == op.kind && earlier.ref == op.ref && earlier.index == op.index;
    };
    if (op.accesses_memory() && std::none_of(nest.body.begin(), nest.body.begin() + id, repeats)) {
      bytes = bytes + points_of(nest, placements[id].axes) * byte_size(op.stored);
    }
  }
  return bytes;
}

}  // namespace ferrite
