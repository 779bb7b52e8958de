#include "targets/cuda/matmul/gemm_nest.h"

#include <algorithm>
#include <numeric>

#include "ir/contraction.h"
#include "sym/interval.h"
#include "sym/polynomial.h"

namespace ferrite::cuda {
namespace {

constexpr int kLineAlignment = 16;  // bytes
constexpr int kShortestRun = 32;    // columns
constexpr size_t kMostProducts = 2;
constexpr int kMostStagedBytes = 12;  // of all the staged accesses at one point
// A shorter side would leave most of a tile empty. The kernel for few rows takes those.
constexpr int64_t kShortestSide = 65;

bool is_positive(const Expr& size) { return interval_of(size).low > 0; }

bool has_gemm_axes(const LoopNest& nest, const Assumptions& assumptions) {
  const auto is_long = [&](GemmAxis axis) {
    return interval_of(nest.extents[axis]).high >= kShortestSide;
  };
  return nest.rank() == kDepthAxis + 1 && nest.outer_rank == kDepthAxis && is_long(kRowAxis) &&
         is_long(kColumnAxis) && is_positive(nest.extents[kDepthAxis]) &&
         assumptions.divides(2, nest.extents[kColumnAxis]);
}

class GemmFinder {
 public:
  GemmFinder(const LoopNest& nest, const Assumptions& assumptions)
      : nest_(nest),
        body_(nest.body),
        assumptions_(assumptions),
        placements_(place(nest)),
        axes_(nest.axes()) {}

  std::optional<GemmNest> find(const Contraction& contraction) {
    gemm_.dots = contraction.dots;
    if (contraction.activations.size() != 1 || gemm_.dots.size() > kMostProducts ||
        !has_plain_epilogue() || !find_groups(load_of(contraction.activations[0])) ||
        !find_operands(contraction.activations[0])) {
      return std::nullopt;
    }
    find_staged_accesses();
    return gemm_;
  }

 private:
  // Whether all but the Dots' own terms is done once for each result. A failed check would call a
  // function, which the tensor cores' pipeline does not allow.
  bool has_plain_epilogue() const {
    const std::vector<bool> epilogue = gemm_.epilogue(body_);
    for (OpId id = 0; id < body_.size(); ++id) {
      if (epilogue[id] && (placements_[id].level != Level::Row ||
                           body_[id].kind == OpKind::Reduce || body_[id].is_check())) {
        return false;
      }
    }
    return true;
  }

  // Integers are widened before they are multiplied, and terms past a group's end are zeroed.
  OpId load_of(OpId factor) const {
    const Op& op = body_[factor];
    if (op.kind == OpKind::Select && body_[op.args[1]].mask == op.args[0] &&
        body_[op.args[2]].kind == OpKind::Constant && body_[op.args[2]].real == 0) {
      return op.args[1];
    }
    return op.kind == OpKind::Cast && op.dtype == DType::I32 ? op.args[0] : factor;
  }

  // False if A has a mask that is not a group's.
  bool find_groups(OpId a) {
    const OpId mask = body_[a].mask;
    if (mask == kNoOp) return true;
    if (body_[a].kind != OpKind::Load || body_[mask].kind != OpKind::Inside) return false;
    const GemmAxis axis = body_[mask].index[0].uses_axis(kDepthAxis) ? kDepthAxis : kRowAxis;
 const Expr length = body_[mask].index[0] + axes_[axis] + 1;
    std::vector<OpId> loaded = body_[a].inputs();
    std::erase(loaded, mask);
    if (length.as_atom() == nullptr || length.as_atom()->kind != AtomKind::Loaded ||
        loaded.size() != 1) {
      return false;
    }
    const GemmGroups& groups = gemm_.groups.emplace(axis, loaded[0], length.as_atom()->id, mask);
    const auto is_masked = [&](OpId id) {
      return body_[id].mask != kNoOp && needed_by(body_, {body_[id].mask})[mask];
    };
    return (placements_[groups.start].axes | placements_[groups.length].axes) >> kRowAxis == 0 &&
           (axis == kDepthAxis || std::ranges::all_of(writes_of(body_), is_masked));
  }

  bool find_operands(OpId activation) {
    const Op& first = body_[gemm_.dots[0]];
    const DType type = first.stored;
    gemm_.element_bytes = byte_size(type);
    gemm_.promotes = is_fp8(type) && !first.relaxed;
    const auto operand = [&](OpId factor, GemmAxis side) -> std::optional<TiledAccess> {
      const Op& load = body_[load_of(factor)];
      if (load.kind != OpKind::Load || (is_fp8(type) ? !is_fp8(load.stored) : load.stored != type))
        return std::nullopt;
      // The tensor cores can transpose only 16-bit operands.
      const auto k_major = tiled(load_of(factor), kDepthAxis, side);
      return k_major || !is_half(type) ? k_major : tiled(load_of(factor), side, kDepthAxis);
    };
    const std::optional<TiledAccess> a = operand(activation, kRowAxis);
    if (!a || (!is_half(type) && !is_fp8(type) && type != DType::I8) ||
        (gemm_.is_grouped_along(kRowAxis) && !a->is_k_major())) {
      return false;
    }
    gemm_.a = *a;
    for (const OpId dot : gemm_.dots) {
      const std::vector<OpId> terms = terms_of(body_, dot);
      const auto b = operand(body_[terms[0]].args[1], kColumnAxis);
      if (terms.size() != 1 || !b || body_[dot].relaxed != first.relaxed) return false;
      const TiledAccess& model = gemm_.b.empty() ? *b : gemm_.b[0];
      if (b->along != model.along || body_[b->id].stored != body_[model.id].stored ||
          (!b->is_k_major() && b->columns_within(2 * kShortestRun) < 2 * kShortestRun)) {
        return false;
      }
      gemm_.b.push_back(*b);
    }
    return true;
  }

  // Stores come first, since a direct one fills only part of a sector.
  void find_staged_accesses() {
    int bytes = 0;
    for (const OpKind kind : {OpKind::Store, OpKind::Load}) {
      for (OpId id = 0; id < body_.size(); ++id) {
        const int size = byte_size(body_[id].stored);
        if (body_[id].kind != kind || size > byte_size(DType::F32) ||
            bytes + size > kMostStagedBytes ||
            !assumptions_.divides(kLineAlignment / size, nest_.extents[kColumnAxis])) {
          continue;
        }
        const std::optional<TiledAccess> access = tiled(id, kColumnAxis, kRowAxis);
        if (!access || (gemm_.is_grouped_along(kRowAxis) && access->batch_stride != 0)) continue;
        (kind == OpKind::Store ? gemm_.stores : gemm_.loads).push_back(*access);
        bytes += size;
      }
    }
  }

  // Where the index divides the column, finds its runs. Gives it in terms of the matrix's columns.
  std::optional<Expr> by_matrix_columns(const Expr& index, TiledAccess& access) const {
    const Expr& column = axes_[kColumnAxis];
    for_each_atom(index, [&](const AtomNode& atom) {
      const bool divides = atom.kind == AtomKind::FloorDiv || atom.kind == AtomKind::Mod;
      if (divides && atom.a == column && atom.b.is_constant())
        access.run = static_cast<int>(atom.b.constant());
    });
    if (access.run == 0) return index;
    const auto at = [&](const Expr& place) { return substitute_axis(index, kColumnAxis, place); };
    const Expr step = at(1) - at(0);
    const auto pitch = step != 0 ? exact_quotient(at(access.run) - at(0), step) : std::nullopt;
    if (!pitch || !pitch->is_constant() || pitch->constant() < access.run ||
        access.run % kShortestRun != 0 || mod(nest_.extents[kColumnAxis], access.run) != 0) {
      return std::nullopt;
    }
    access.pitch = static_cast<int>(pitch->constant());
    const Expr own = floor_div(column, access.run) * access.pitch + mod(column, access.run);
    if (recombine(index - at(0) - step * own) != 0) return std::nullopt;
    return at(0) + step * column;
  }

  std::optional<TiledAccess> tiled(OpId id, GemmAxis along, GemmAxis across) const {
    const Op& op = body_[id];
    const bool is_grouped = gemm_.is_grouped_along(across);
    TiledAccess access{id, along, across, {}, {}, {}};
    const std::optional<Expr> index = by_matrix_columns(op.index[0], access);
    if (!index || op.mask != (is_grouped ? gemm_.groups->mask : kNoOp)) return std::nullopt;
    const auto line = stride_of(*index, across), batch = stride_of(*index, kBatchAxis);
    if (!line || !batch || (is_grouped && *batch != 0)) return std::nullopt;
    Expr offset = *index - axes_[along] - *line * axes_[across] - *batch * axes_[kBatchAxis];
    if (is_grouped)
      offset = offset - *line * Expr::loaded(gemm_.groups->start, nest_.extents[across] + 1);
    const auto is_aligned = [&](const Expr& size) {
      return assumptions_.divides(kLineAlignment / byte_size(op.stored), size);
    };
    if (!offset.is_size() || !is_positive(*line) || (*batch != 0 && !is_positive(*batch)) ||
        !is_aligned(offset) || !is_aligned(*line) || !is_aligned(*batch)) {
      return std::nullopt;
    }
    access.offset = offset;
    access.line_stride = *line;
    access.batch_stride = *batch;
    return access;
  }

  const LoopNest& nest_;
  const Body& body_;
  const Assumptions& assumptions_;
  std::vector<Placement> placements_;
  std::vector<Expr> axes_;
  GemmNest gemm_;
};

}  // namespace

int TiledAccess::columns_within(int most) const { return std::gcd(run, most); }

std::optional<GemmNest> GemmNest::of(const LoopNest& nest, const Assumptions& assumptions) {
  if (!assumptions.aligned_pointers || !assumptions.narrow_indices ||
      !has_gemm_axes(nest, assumptions)) {
    return std::nullopt;
  }
  const std::optional<Contraction> contraction = Contraction::of(nest);
  return contraction ? GemmFinder(nest, assumptions).find(*contraction) : std::nullopt;
}

std::vector<bool> GemmNest::epilogue(const Body& body) const {
  const auto is_given = [&](OpId id) {
    return std::ranges::count(dots, id) > 0 ||
           (groups && (id == groups->start || id == groups->length));
  };
  std::vector<bool> marked = needed_by(body, writes_of(body), is_given);
  for (OpId id = 0; id < body.size(); ++id) marked[id] = marked[id] && !is_given(id);
  return marked;
}

int GemmNest::epilogue_instructions(const Body& body) const {
  constexpr int kApproximate = 8, kExact = 40;  // for a function
  const std::vector<bool> marked = epilogue(body);
  int count = 0;
  for (OpId id = 0; id < body.size(); ++id) {
    const Op& op = body[id];
    if (!marked[id] || op.kind == OpKind::Constant) continue;
    const bool is_function = is_expensive(op.kind) || op.kind == OpKind::Div ||
                             op.kind == OpKind::Sqrt || op.kind == OpKind::Rsqrt;
    const bool is_approximate =
        op.relaxed && (op.kind == OpKind::Div || op.kind == OpKind::Exp ||
                       op.kind == OpKind::Tanh || op.kind == OpKind::NormalCdf);
    count += !is_function ? 1 : is_approximate ? kApproximate : kExact;
  }
  return count;
}

}  // namespace ferrite::cuda
