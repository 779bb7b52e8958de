#include "targets/cuda/attention/operands.h"

#include <algorithm>

#include "ir/attention_nest.h"
#include "sym/bounds.h"
#include "sym/interval.h"
#include "sym/polynomial.h"

namespace ferrite::cuda {
namespace {

constexpr int kHalvesInAVector = 8;

std::optional<AttentionOperand::Source> copy_source(const TiledAttention& tiled, const Op& load,
                                                    const AttentionOperand& operand,
                                                    const Assumptions& assumptions) {
  if (load.kind != OpKind::Load || load.mask != kNoOp || load.index[0].mentions().loaded ||
      load.stored != tiled.nest.body[tiled.sums[0]].stored || !assumptions.aligned_pointers) {
    return std::nullopt;
  }
  const int tile = operand.is_streamed ? tiled.key_tile : tiled.row_tile, line = tile + 1;
  const Expr element = Expr::axis(operand.element_axis, operand.length);
  const Expr offset = substitute_axis(load.index[0], operand.element_axis, element);
  std::optional<Expr> stride = stride_of(offset, line);
  if (!stride) return std::nullopt;
  const std::vector<Expr> axes = tiled.nest.axes();
  const Expr base =
      offset - element - *stride * (axes[tile] * tiled.nest.extents[line] + axes[line]);
  if ((operand.is_streamed ? tiled.keys : tiled.rows) == 1) stride = kHalvesInAVector;
  // The base becomes a coordinate of 32 bits, in vectors.
  const bool is_near =
      assumptions.narrow_indices || interval_of(base).high < (int64_t{kHalvesInAVector} << 31);
  const bool is_regular = base.mentions().axes >> tiled.row_tile == 0 && is_nonnegative(base) &&
                          range_of(base) && is_near && is_nonnegative(*stride - 1) &&
                          assumptions.divides(kHalvesInAVector, base) &&
                          assumptions.divides(kHalvesInAVector, *stride);
  return is_regular ? std::optional(AttentionOperand::Source{load.ref, base, *stride})
                    : std::nullopt;
}

AttentionOperand operand_at(const TiledAttention& tiled, OpId id, int element_axis,
                            bool is_streamed, const Assumptions& assumptions) {
  const auto [factor, length] = unpadded_factor(tiled.nest, id, element_axis);
  AttentionOperand operand{factor, element_axis, static_cast<int>(length), is_streamed, {}};
  operand.source = copy_source(tiled, tiled.nest.body[factor], operand, assumptions);
  return operand;
}

}  // namespace

AttentionOperands::AttentionOperands(const TiledAttention& tiled, const Assumptions& assumptions) {
  const auto position_of = [&](OpId id, int element_axis, bool is_streamed) {
    const AttentionOperand made = operand_at(tiled, id, element_axis, is_streamed, assumptions);
    const auto found = std::ranges::find_if(all, [&](const AttentionOperand& known) {
      return made.source && known.source == made.source && known.length == made.length &&
             known.is_streamed == is_streamed;
    });
    const auto position = static_cast<int>(found - all.begin());
    if (found == all.end()) all.push_back(made);
    (element_axis == tiled.depth ? all[position].is_contracted : all[position].is_weighed) = true;
    return position;
  };
  const Body& body = tiled.nest.body;
  for (const OpId contract : tiled.contracts) {
    lefts.push_back(position_of(body[contract].args[0], tiled.depth, false));
    rights.push_back(position_of(body[contract].args[1], tiled.depth, true));
  }
  for (const OpId sum : tiled.sums)
    values.push_back(position_of(body[sum].args[1], tiled.width, true));
}

}  // namespace ferrite::cuda
