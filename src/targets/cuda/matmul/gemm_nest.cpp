#include "targets/cuda/matmul/gemm_nest.h"

#include <algorithm>
#include <numeric>

#include "ir/contraction.h"
#include "ir/joined_matmuls.h"
#include "sym/bounds.h"
#include "sym/interval.h"
#include "sym/polynomial.h"
#include "targets/cuda/matmul/linear_use.h"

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
    const Op& first = body_[gemm_.dots[0]];
    type_ = first.stored;
    gemm_.element_bytes = byte_size(type_);
    gemm_.promotes = is_fp8(type_) && !first.relaxed;
    const auto is_like_first = [&](OpId dot) {
      return body_[dot].stored == type_ && body_[dot].relaxed == first.relaxed &&
             terms_of(body_, dot).size() == 1;
    };
    const bool is_tf32 = type_ == DType::F32 && first.relaxed;
    if ((!is_narrow_float(type_) && type_ != DType::I8 && !is_tf32) ||
        gemm_.dots.size() > kMostProducts || !std::ranges::all_of(gemm_.dots, is_like_first) ||
        (contraction.activations.size() > 1 && !find_addend()) || !find_scales() ||
        !find_main_operands() || !has_plain_epilogue()) {
      return std::nullopt;
    }
    find_staged_accesses();
    return gemm_;
  }

 private:
  // Whether all but the Dots' own terms is done once for each result. A failed check would call a
  // function, which the tensor cores' pipeline does not allow.
  bool has_plain_epilogue() const {
    if (std::ranges::any_of(body_, &Op::is_check)) return false;
    const std::vector<bool> epilogue = gemm_.epilogue(body_);
    for (OpId id = 0; id < body_.size(); ++id) {
      if (epilogue[id] &&
          (placements_[id].level != Level::Row || body_[id].kind == OpKind::Reduce)) {
        return false;
      }
    }
    return true;
  }

  OpId factor_of(OpId dot, int side) const { return body_[body_[dot].args[0]].args[side]; }

  bool is_zero(OpId id) const {
    const Op& op = body_[id];
    return op.kind == OpKind::Round ? is_zero(op.args[0])
                                    : op.kind == OpKind::Constant && op.real == 0;
  }

  // Whether a load gives one value for each block of this length along the axis.
  bool is_by_blocks(OpId id, GemmAxis axis, int length) const {
    const Op& load = body_[id];
    if (load.kind != OpKind::Load || !load.inputs().empty()) return false;
    const Expr start = floor_div(axes_[axis], length) * length;
    return substitute_axis(load.index[0], axis, start) == load.index[0];
  }

  bool find_scales() {
    const Op &a = body_[factor_of(gemm_.dots[0], 0)], &b = body_[factor_of(gemm_.dots[0], 1)];
    if (a.kind != OpKind::Mul || b.kind != OpKind::Mul) return true;
    gemm_.scales = {a.args[1], b.args[1], !is_by_blocks(b.args[1], kColumnAxis, kScaleBlock)};
    return gemm_.promotes && gemm_.dots.size() == 1 &&
           is_by_blocks(a.args[1], kDepthAxis, kScaleBlock) &&
           is_by_blocks(b.args[1], kDepthAxis, kScaleBlock);
  }

  // Integers are widened before they are multiplied, and terms that are masked off are zeroed.
  OpId load_of(OpId factor) const {
    const Op& op = body_[factor];
    if (gemm_.scales) return op.args[0];
    if (op.kind == OpKind::Select && body_[op.args[1]].mask == op.args[0] && is_zero(op.args[2]))
      return op.args[1];
    return op.kind == OpKind::Cast && op.dtype == DType::I32 ? op.args[0] : factor;
  }

  bool loads_operand(OpId id) const {
    const Op& op = body_[id];
    return op.kind == OpKind::Load && (is_fp8(type_) ? is_fp8(op.stored) : op.stored == type_);
  }

  // How much of the axis the mask lets through, from its start. Empty if it does something else.
  std::optional<Expr> length_under(OpId mask, GemmAxis axis) const {
    if (mask == kNoOp) return nest_.extents[axis];
    if (body_[mask].kind != OpKind::Inside) return std::nullopt;
    const Expr length = body_[mask].index[0] + axes_[axis] + 1;
    return length.mentions().axes == 0 ? std::optional(length) : std::nullopt;
  }

  bool find_groups(OpId mask) {
    const GemmAxis axis = length_under(mask, kDepthAxis) ? kDepthAxis : kRowAxis;
    const Expr extent = length_under(mask, axis).value_or(0);
    const AtomNode* const length = extent.as_atom();
    if (length == nullptr || length->kind != AtomKind::Loaded ||
        body_[length->id].kind != OpKind::Sub) {
      return false;
    }
    gemm_.groups = {axis, body_[length->id].args[1], length->id, mask};
    const auto is_masked = [&](OpId id) {
      return body_[id].mask != kNoOp && needed_by(body_, {body_[id].mask})[mask];
    };
    return placements_[length->id].axes >> kRowAxis == 0 &&
           (axis == kDepthAxis || std::ranges::all_of(writes_of(body_), is_masked));
  }

  // The tensor cores can transpose only 16-bit operands.
  std::optional<TiledAccess> operand(OpId factor, GemmAxis side, OpId mask) const {
    const OpId load = load_of(factor);
    if (!loads_operand(load)) return std::nullopt;
    const auto k_major = tiled(load, kDepthAxis, side, mask);
    return k_major || !is_half(type_) ? k_major : tiled(load, side, kDepthAxis, mask);
  }

  // `mask` is one that shortens K.
  std::optional<GemmOperands> operands_of(const std::optional<TiledAccess>& a,
                                          const std::vector<OpId>& dots, OpId mask) const {
    const std::optional<Expr> depth = length_under(mask, kDepthAxis);
    if (!a || !depth || !depth->is_size() || !is_positive(*depth)) return std::nullopt;
    GemmOperands operands{*a, {}, *depth};
    for (const OpId dot : dots) {
      const std::optional<TiledAccess> b = operand(factor_of(dot, 1), kColumnAxis, mask);
      if (!b || (!b->is_k_major() && b->columns_within(2 * kShortestRun) < 2 * kShortestRun) ||
          (!operands.b.empty() && !lie_alike(*b, operands.b[0]))) {
        return std::nullopt;
      }
      operands.b.push_back(*b);
    }
    return operands;
  }

  bool lie_alike(const TiledAccess& x, const TiledAccess& y) const {
    return x.along == y.along && body_[x.id].stored == body_[y.id].stored;
  }

  bool find_addend() {
    const auto mask_of = [&](OpId dot) { return body_[load_of(factor_of(dot, 0))].mask; };
    for (const int place : {1, 0}) {
      const OpId dot = gemm_.dots[place], main = gemm_.dots[1 - place], mask = mask_of(dot);
      const std::optional<double> factor = factor_of_second(body_, main, dot);
      const auto operands = operands_of(operand(factor_of(dot, 0), kRowAxis, mask), {dot}, mask);
      if (!factor || !operands || !is_half(type_) || mask_of(main) != kNoOp) continue;
      gemm_.addend = {dot, *operands, *factor};
      gemm_.dots = {main};
      return true;
    }
    return false;
  }

  bool is_gathered(OpId id) const {
    const Op& load = body_[id];
    if (!loads_operand(id) || !is_half(type_) || gemm_.is_grouped_along(kDepthAxis)) return false;
    const Expr start = load.index[0] - axes_[kDepthAxis];
    const auto is_by_row = [&](OpId input) { return placements_[input].axes >> kColumnAxis == 0; };
    const int alignment = kLineAlignment / gemm_.element_bytes;
    return start.mentions().loaded && start.mentions().axes >> kColumnAxis == 0 &&
           is_nonnegative(start) && std::ranges::all_of(load.inputs(), is_by_row) &&
           assumptions_.divides(alignment, start) &&
           assumptions_.divides(alignment, nest_.extents[kDepthAxis]);
  }

  bool find_main_operands() {
    const OpId factor = factor_of(gemm_.dots[0], 0);
    const auto [condition, chosen, otherwise] = body_[factor].args;
    const bool zeroes_rows = body_[factor].kind == OpKind::Select && is_zero(chosen) &&
                             placements_[condition].axes >> kColumnAxis == 0;
    const OpId load = zeroes_rows ? otherwise : load_of(factor);
    if (body_[load].mask != kNoOp && !find_groups(body_[load].mask)) return false;
    std::optional<TiledAccess> a = operand(factor, kRowAxis, kNoOp);
    if (!a && is_gathered(load)) {
      a = {load, kDepthAxis, kRowAxis, {}, {}, {}};
      gemm_.gather = {zeroes_rows ? condition : kNoOp};
    }
    const std::optional<GemmOperands> operands = operands_of(a, gemm_.dots, kNoOp);
    if (!operands || (gemm_.is_grouped_along(kRowAxis) && !operands->a.is_k_major())) return false;
    gemm_.operands = *operands;
    return !gemm_.addend || (!gemm_.gather && lie_alike(gemm_.addend->operands.a, operands->a) &&
                             lie_alike(gemm_.addend->operands.b[0], operands->b[0]));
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

  std::optional<TiledAccess> tiled(OpId id, GemmAxis along, GemmAxis across,
                                   OpId mask = kNoOp) const {
    const Op& op = body_[id];
    const bool is_grouped = gemm_.is_grouped_along(across);
    TiledAccess access{id, along, across, {}, {}, {}};
    const std::optional<Expr> index = by_matrix_columns(op.index[0], access);
    if (!index || op.mask != (is_grouped ? gemm_.groups->mask : mask)) return std::nullopt;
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
  DType type_ = DType::BF16;  // of the operands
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

std::vector<GemmPart> gemm_parts(const LoopNest& nest, const Assumptions& assumptions) {
  if (!has_gemm_axes(nest, assumptions)) return {};
  std::vector<GemmPart> parts;
  for (LoopNest& own : parts_of_matmul(nest)) {
    std::optional<GemmNest> gemm = GemmNest::of(own, assumptions);
    if (!gemm) return {};
    parts.push_back({std::move(own), std::move(*gemm)});
  }
  const auto form_of = [](const GemmPart& part) {
    const TiledAccess& b = part.gemm.operands.b[0];
    return std::tuple(b.along, part.nest.body[b.id].stored, part.gemm.promotes);
  };
  const auto can_share = [&](const GemmPart& part) {
    return part.gemm.is_plain() && form_of(part) == form_of(parts[0]);
  };
  if (parts.size() > kMostGemmParts || (parts.size() > 1 && !std::ranges::all_of(parts, can_share)))
    return {};
  return parts;
}

std::vector<bool> GemmNest::epilogue(const Body& body) const {
  const auto is_given = [&](OpId id) {
    return std::ranges::count(dots, id) > 0 || (addend && id == addend->dot) ||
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
    const bool is_function = is_expensive(op.kind) || op.kind == OpKind::Random ||
                             op.kind == OpKind::Div || op.kind == OpKind::Sqrt ||
                             op.kind == OpKind::Rsqrt;
    const bool is_approximate =
        op.relaxed && (op.kind == OpKind::Div || op.kind == OpKind::Exp ||
                       op.kind == OpKind::Tanh || op.kind == OpKind::NormalCdf);
    count += !is_function ? 1 : is_approximate ? kApproximate : kExact;
  }
  return count;
}

}  // namespace ferrite::cuda
