#include "targets/cuda/attention/attention_text.h"

#include <algorithm>

#include "sym/interval.h"

namespace ferrite::cuda {
namespace {

constexpr double kCachedBytes = 32 << 20;
constexpr double kMostHeadsTogether = 64;

// Under a causal mask the last queries have the most keys, and the first keys the most queries. The
// rows are keys where the statistic that is subtracted before an exponential does not follow them.
bool has_keys_for_rows(const KernelText& kernel, const TiledAttention& tiled) {
  const Body& body = kernel.body;
  return !tiled.has_softmax() && std::ranges::any_of(body, [&](const Op& op) {
    return op.kind == OpKind::Exp && body[op.args[0]].kind == OpKind::Sub &&
           (kernel.placements[body[op.args[0]].args[1]].axes & TiledAttention::bit(tiled.row)) == 0;
  });
}

}  // namespace

// Items come a band of heads at a time, whose keys stay in the cache, and the longest first.
void AttentionText::write_item_coordinates() const {
  double bytes = 0;
  for (const AttentionOperand& operand : plan.operands.all)
    bytes += operand.is_streamed ? nominal(tiled.keys) * operand.length * byte_size(plan.type) : 0;
  const auto band = static_cast<int>(std::clamp(kCachedBytes / bytes, 1.0, kMostHeadsTogether));
  const std::string tiles = kernel.count(tiled.nest.extents[tiled.row_tile]);
  out.line("const u32 first_head = item / (", band, " * ", tiles, ") * ", band,
           ", in_band = item - first_head * ", tiles, ";");
  out.line("const u32 heads = position_min(", kernel.count(product(tiled.batch())),
           " - first_head, ", band, "), head = first_head + in_band % heads;");
  kernel.write(kernel.coordinates("head", axis_range(0, tiled.row_tile), tiled.batch()));
  out.line("const idx i", tiled.row_tile, " = ",
           has_keys_for_rows(kernel, tiled) ? "" : cat(tiles, " - 1 - "), "in_band / heads;");
}

std::string AttentionText::exists(int axis, const std::string& place) const {
  const Expr &length = axis == tiled.row ? tiled.rows : tiled.keys,
             &side = tiled.nest.extents[axis];
  if (mod(length, side) == 0) return "";
  return cat("idx(", place, ") < ", kernel.indices.size(length), " - i", axis - 1, " * ", side);
}

std::string AttentionText::coordinate(int axis, const std::string& place, int lanes) const {
  const Expr &length = axis == tiled.row ? tiled.rows : tiled.keys,
             &side = tiled.nest.extents[axis];
  if (mod(length, side) == 0) return cat("const idx i", axis, " = ", place, ";");
  return cat("const idx i", axis, " = index_min(", place, ", ", kernel.indices.size(length - lanes),
             " - i", axis - 1, " * ", side, ");");
}

std::string AttentionText::index(const Expr& expr) const {
  return kernel.indices.print(expr, [](const AtomNode& leaf) { return cat("i", leaf.id); });
}

Strip AttentionText::strip(int axis, int lanes, int packs, std::string suffix, Lines coordinates,
                           std::string live) const {
  return {kernel,
          {.packing = Packing(kernel.nest, kernel.assumptions, axis, lanes),
           .packs = packs,
           .suffix = std::move(suffix),
           .coordinates = std::move(coordinates),
           .live = std::move(live)}};
}

std::string AttentionText::noted_array(const AttentionPlan::NotedValue& value) const {
  return cat("reinterpret_cast<", name_of(kernel.body[value.id].dtype), "*>(note + ", value.offset,
             ")");
}

std::string FragmentPlaces::element(bool by_lane) const {
  if (lanes == 1) return "u";
  return by_lane ? "2 * u + l" : "2 * u";
}

}  // namespace ferrite::cuda
