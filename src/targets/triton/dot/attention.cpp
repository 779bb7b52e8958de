// Attention: for each tile of queries, a loop over tiles of keys with an online softmax.
// A gradient is the same loop, with weights that need no softmax.
#include <bit>
#include <cmath>
#include <numbers>

#include "ir/attention_nest.h"
#include "sym/interval.h"
#include "targets/triton/dot/footprint.h"
#include "targets/triton/dot/key_ranges.h"
#include "targets/triton/dot/plane.h"
#include "targets/triton/dot/skeletons.h"
#include "targets/triton/dot/walk.h"
#include "targets/triton/emit/arithmetic.h"
#include "targets/triton/emit/module.h"
#include "targets/triton/emit/reductions.h"

namespace ferrite::triton {
namespace {

constexpr const char* kLeastScore = "float(\"-inf\")";
constexpr int64_t kMostKeysInSum = 1 << 24;

std::string single(double value) { return number(DType::F32, value, 0); }

class AttentionWriter {
 public:
  AttentionWriter(KernelText& kernel, const TiledNest& tiled, const TileVisibility& visibility)
      : kernel_(kernel),
        tiled_(tiled),
        products_(tiled.products),
        sums_(products_.sums()),
        visibility_(visibility),
        key_axis_(products_.terms),
        has_softmax_(tiled.nest.body.has(OpKind::Attend)) {
    // Weights that add up to at most 1 keep the sum from overflowing where eager's does not.
    const int64_t keys = std::min(interval_of(tiled.whole.extents[key_axis_]).high, kMostKeysInSum);
    if (products_.type != DType::F16)
      halvings_ = static_cast<int>(std::bit_width(static_cast<uint64_t>(keys - 1)));
  }

  void write() {
    const KeyRanges ranges = write_key_ranges(kernel_, tiled_, visibility_);
    for (const auto& [contract, product] : products_.inner)
      write_factor(kernel_, tiled_, cat("q", contract), product, Side::Left);
    const int rows = side(products_.rows);
    if (has_softmax_) {
      kernel_.line("peak = tl.full([", rows, "], ", kLeastScore, ", tl.float32)");
      kernel_.line("total = tl.full([", rows, "], 0.0, tl.float32)");
    }
    for (const auto& [sum, product] : sums_)
      kernel_.line(accumulator(sum), " = tl.full([", rows, ", ", side(product.columns),
                   "], 0.0, tl.float32)");
    Plane plane(kernel_, tiled_, "_s", {products_.rows, key_axis_});
    plane.mask(products_.rows);
    for (const auto& [sum, product] : sums_) plane.hoist(product.left, key_axis_);

    if (ranges.has_clear_tiles()) {
      open_keys(ranges.clear_start, ranges.clear_end, "step");
      write_step(plane, true);
    }
    if (ranges.has_masked_tiles()) write_masked_tiles(plane, ranges);
    write_results();
  }

 private:
  int side(int axis) const { return tiled_.tile[tiled_.offset_of(axis)]; }
  std::string accumulator(OpId sum) const {
    return sum == products_.result ? "acc" : cat("acc", sum);
  }

  void open_keys(const std::string& start, const std::string& end, const std::string& number) {
    kernel_.line("for step in range(", start, ", ", end, "):");
    ++kernel_.depth;
    kernel_.line("i", key_axis_, " = ",
                 kernel_.narrow ? number : kernel_.as_index(cat("(", number, ")")));
  }

  void write_masked_tiles(const Plane& plane, const KeyRanges& ranges) {
    if (ranges.start == ranges.clear_start) {
      open_keys(ranges.clear_end, ranges.end, "step");
      return write_step(plane, false);
    }
    if (std::isfinite(visibility_.fill)) {
      // A finite fill has weight in a row that has no score far above it.
      kernel_.line("may_skip = tl.min(peak, 0) > ", single(visibility_.fill + kWeightlessGap));
      kernel_.line("start = tl.where(may_skip, start, 0)");
      kernel_.line("end = tl.where(may_skip, end, ", kernel_.size(tiled_.tiles(key_axis_)), ")");
    }
    kernel_.line("gap = clear_end - clear_start");
    open_keys("start", "end - gap", "tl.where(step < clear_start, step, step + gap)");
    write_step(plane, false);
  }

  // One tile of keys, which ends its loop.
  void write_step(Plane plane, bool is_clear) {
    const int whole_axis = is_clear ? key_axis_ : -1;
    if (!is_clear) plane.mask(key_axis_);
    for (const auto& [contract, product] : products_.inner) {
      write_factor(kernel_, tiled_, cat("k", contract), product, Side::Right, whole_axis);
      plane.define(contract, dot(cat("q", contract), cat("k", contract), product.type));
    }
    for (size_t i = 0; i < sums_.size(); ++i) {
      const auto& [sum, product] = sums_[i];
      const std::string left = plane.spread(is_clear ? visibility_.unmasked[i] : product.left);
      if (has_softmax_) {
        write_softmax(plane.selected(key_axis_, left, kLeastScore));
      } else {
        kernel_.line("weights = ", plane.selected(key_axis_, left, "0.0"));
      }
      if (reuses_tile(product, kernel_.description)) {
        kernel_.line("v = tl.trans(k", products_.inner[product.transpose_of].first, ")");
      } else {
        write_factor(kernel_, tiled_, "v", product, Side::Right, whole_axis);
      }
      const std::string weights = converted("weights", DType::F32, product.type);
      kernel_.line(accumulator(sum), " = ", dot(weights, "v", product.type, accumulator(sum)));
    }
    --kernel_.depth;
  }

  // Defines the tile's weights, and brings the sums to their scale.
  void write_softmax(const std::string& scores) {
    kernel_.line("scores = ", scores);
    kernel_.line("top = greatest_of(peak, tl.reduce(scores, 1, greatest_of))");
    kernel_.line("base = tl.where(top == ", kLeastScore, ", 0.0, top)");
    kernel_.line("weights = ", weight_of("scores - base[:, None]"));
    kernel_.line("decay = tl.exp(peak - base)");
    kernel_.line("peak, total = top, total * decay + tl.sum(weights, 1)");
    kernel_.line("acc = acc * decay[:, None]");
  }

  std::string weight_of(const std::string& gap) const {
    if (halvings_ == 0) return cat("tl.exp(", gap, ")");
    // A GPU's exponential multiplies first, so halving is free, at an error that bf16 hides.
    if (products_.type == DType::BF16 && kernel_.description.dialect == Family::Stock)
      return cat("tl.exp2(tl.fma(", gap, ", ", single(std::numbers::log2e), ", ",
                 single(-halvings_), "))");
    return cat("tl.exp(", gap, ") * ", single(std::ldexp(1, -halvings_)));
  }

  void write_results() {
    Plane plane(kernel_, tiled_, "", {products_.rows, products_.columns});
    plane.mask(products_.rows);
    plane.mask(products_.columns);
    for (const auto& [sum, product] : sums_) plane.define(sum, accumulator(sum));
    if (has_softmax_) {
      const OpId sum = products_.result;
      kernel_.line(component(sum, kGreatestScore), " = peak[:, None]");
      kernel_.line(component(sum, kDivisor), " = total[:, None]");
      kernel_.line(component(sum, kSumOfWeights), " = total[:, None] * ",
                   single(std::ldexp(1, halvings_)));
    }
    for (const OpId write : writes_of(tiled_.nest.body)) plane.value(write);
  }

  KernelText& kernel_;
  const TiledNest& tiled_;
  const Products& products_;
  const std::vector<NamedProduct> sums_;
  const TileVisibility& visibility_;
  int key_axis_;
  bool has_softmax_;
  int halvings_ = 0;  // of each weight
};

}  // namespace

KernelSource emit_attention(const Phase& phase, const Products& products, const Setting& setting) {
  TiledNest tiled(phase.nest, products, phase.tiling.tile);
  const TileVisibility visibility = add_tile_visibility(tiled);
  KernelText kernel(tiled.nest, tiled.varying(), setting.description, setting.assumptions);
  const Expr programs = write_walk(kernel, tiled);
  AttentionWriter(kernel, tiled, visibility).write();
  return module_of(kernel, setting.name, phase.tiling, setting.comments, {programs});
}

}  // namespace ferrite::triton
