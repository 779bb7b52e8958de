#include "targets/cuda/emit/skeletons.h"
#include "targets/cuda/emit/tile_results.h"

namespace ferrite::cuda {
namespace {

constexpr int kKeysInARun = 2;  // as ptx_transpose leaves the weights
constexpr int kMaskLanes = 8;
// Elements of a key and a value, above which a thread has no room to wait for both at once.
constexpr int kMostFetchedTogether = 256;

class FewQueriesWriter {
 public:
  FewQueriesWriter(KernelText& kernel, const Visibility& visibility)
      : kernel_(kernel),
        nest_(kernel.nest),
        out_(kernel.out),
        form_(nest_),
        visibility_(visibility),
        layout_(WarpLayout::of(kernel.tiling)),
        type_(nest_.body[form_.attend].stored),
        groups_(layout_.rows / kQuads),
        tile_(kernel.tiling.rows_each),
        cluster_(kernel.tiling.cluster),
        batches_(nest_, form_.batch_axes),
        rows_{{nest_, form_.row_axes}, "first_row", layout_.rows},
        keys_{{nest_, uint64_t{1} << form_.key_axis}, "first_key", tile_},
        depth_{{nest_, uint64_t{1} << form_.depth_axis}, "", layout_.step()},
        width_{{nest_, uint64_t{1} << form_.width_axis}, "", layout_.columns},
        height_(layout_.held_rows(rows_.group.points())) {}

  Expr write() {
    const Expr row_blocks = ceil_div(rows_.group.points(), layout_.rows);
    declare_thread_roles(kernel_);
    declare_block_numbers(kernel_, {{"rank", cluster_},
                                    {"row_block", row_blocks},
                                    {"slice", nest_.slices},
                                    {"batch", batches_.points()}});
    kernel_.write(kernel_.coordinates("batch", batches_.axes, batches_.extents));
    out_.line("const idx i", nest_.rank(), " = slice;");
    out_.line("const uidx first_row = row_block * ", layout_.rows, ";");
    out_.line("__shared__ WarpResults<", layout_.depth_warps, ", ", height_, ", ",
              layout_.columns + kSharedPadding, "> results;");
    TileResults results(kernel_, rows_, height_, width_, layout_.columns, {form_.attend});
    if (cluster_ > 1) {
      out_.line("__shared__ ClusterResults<", cluster_, ", ", height_, ", ",
                results.points_per_block(), "> blocks;");
      out_.line("blocks.open();");
    }
    out_.line("const uidx warps_tile = (warp * ", kernel_.count(nest_.slices), " + slice) * ",
              cluster_, " + rank;");
    prefetch_first_tile();
    if (cluster_ > 1) out_.line("ptx_cluster_wait();");
    kernel_.await_earlier_kernels(true);
    results.fetch();
    Fragment(kernel_, "_q", rows_, depth_, {groups_, layout_.run, layout_.runs}, false)
        .fill("queries", {form_.query}, type_);
    write_passes();
    write_results(results);
    return row_blocks * nest_.slices * batches_.points() * cluster_;
  }

 private:
  bool skips() const { return nest_.body[visibility_.is_visible].kind != OpKind::Constant; }

  std::string tile_count() { return kernel_.count(ceil_div(keys_.group.points(), tile_)); }
  bool is_streamed() const { return rows_.group.points() == height_; }

  Fragment key_fragment() const {
    return {kernel_,      "_k", keys_, depth_, {tile_ / kQuads, layout_.run, layout_.runs},
            is_streamed()};
  }

  Fragment value_fragment() const {
    return {kernel_,
            "_v",
            width_,
            keys_,
            {layout_.columns / kQuads, kKeysInARun, tile_ / kQuads, layout_.lanes},
            is_streamed()};
  }

  // The mask cannot be read yet, and mostly shows a cache's first keys.
  void prefetch_first_tile() {
    out_.open("if (warps_tile < ", tile_count(), ")");
    out_.line("const uidx first_key = warps_tile * ", tile_, ";");
    key_fragment().prefetch_if("", {form_.key});
    value_fragment().prefetch_if("", {form_.value});
    out_.close();
  }

  // A second pass, which is rare, takes every key and cannot overflow.
  void write_passes() {
    out_.line("f32 scale = 1.0f;");
    out_.line("#pragma unroll 1");
    out_.open("for (bool is_careful = false;; is_careful = true)");
    out_.line("OnlineSoftmax<", cores_for(type_), ", ", layout_.columns / kQuads, ", ", groups_,
              "> softmax;");
    out_.line("softmax.start();");
    out_.line("bool has_skipped = false;");
    write_tile_loop();
    out_.line("softmax.share<", layout_.lanes, ">(results);");
    out_.line("bool needs_care = softmax.has_overflowed();");
    if (skips() && !visibility_.is_exact) {
      out_.line("has_skipped = __syncthreads_or(has_skipped);");
      const std::string test =
          cluster_ > 1 ? cat("blocks.has_hidden_row<", kernel_.block_threads(), ">(results)")
                       : "results.has_hidden_row()";
      out_.line("if (!is_careful) needs_care |= ", test, " && has_skipped;");
    }
    out_.line("if (!__syncthreads_or(needs_care) || is_careful) break;");
    if (type_ == DType::BF16) {
      out_.line("while (scale * f32(", kernel_.count(keys_.group.points()),
                ") > 1.0f) scale *= 0.5f;");
    }
    out_.close();
  }

  // Tiles are dealt out in turn, so that a cache that is partly filled keeps every warp busy. Each
  // lane tests one of its warp's next tiles.
  void write_tile_loop() {
    const std::string tiles = tile_count();
    out_.line("const uidx stride = ", kernel_.count(nest_.slices * layout_.depth_warps * cluster_),
              ";");
    out_.line("#pragma unroll 1");
    out_.open("for (uidx first_tile = warps_tile; first_tile < ", tiles, "; first_tile += ", kWarp,
              " * stride)");
    out_.line("const uidx own_tile = first_tile + threadIdx.x % ", kWarp, " * stride;");
    out_.line("bool is_seen = own_tile < ", tiles, ";");
    if (skips()) write_search();
    out_.line("#pragma unroll 1");
    out_.open("for (u32 due = __ballot_sync(~0u, is_seen); due != 0; due &= due - 1)");
    out_.line("const uidx first_key = (first_tile + (__ffs(due) - 1) * stride) * ", tile_, ";");
    write_tile();
    out_.close();
    out_.close();
  }

  void write_search() {
    const OpId is_visible = visibility_.is_visible;
    const bool varies_by_row = (kernel_.placements[is_visible].axes & form_.row_axes) != 0;
    const int lanes =
        kernel_.assumptions.divides(kMaskLanes, keys_.group.points()) ? kMaskLanes : 1;
    out_.open("if (is_seen && !is_careful)");
    out_.line("const uidx first_key = own_tile * ", tile_, ";");
    out_.line("is_seen = false;");
    out_.line("#pragma unroll 1");
    out_.open("for (int row = ", varies_by_row ? height_ - 1 : 0, "; row >= 0 && !is_seen; --row)");
    kernel_.write(rows_.coordinates(kernel_, "row"));
    Strip strip(kernel_, {.packing = Packing(nest_, kernel_.assumptions, form_.key_axis, lanes),
                          .packs = tile_ / lanes,
                          .suffix = "_mask",
                          .coordinates = keys_.coordinates(kernel_, times("u", lanes), lanes)});
    strip.run({is_visible});
    out_.open("UNROLL for (int u = 0; u < ", tile_ / lanes, "; ++u)");
    out_.line("UNROLL for (int l = 0; l < ", lanes, "; ++l) is_seen |= ", strip.value(is_visible),
              ";");
    out_.close();
    out_.close();
    out_.line("has_skipped |= !is_seen;");
    out_.close();
  }

  void write_tile() {
    const int key_slots = tile_ / kQuads;
    Fragment keys = key_fragment(), values = value_fragment();
    keys.fetch({form_.key});
    if (layout_.step() + layout_.columns <= kMostFetchedTogether) values.fetch({form_.value});
    finish_issuing(kernel_, "first_key", {&keys, &values});
    keys.fill("keys", {form_.key}, type_);
    out_.line("f32 scores[", key_slots, "][", groups_, "][2] = {};");
    out_.line("multiply_fragments<", cores_for(type_), ">(scores, keys, queries);");
    values.fetch({form_.value});
    write_scores(key_slots);
    out_.line("u32 weights[", groups_, "][", key_slots, "];");
    out_.line("softmax.weigh(scores, weights, scale);");
    values.fill("values", {form_.value}, type_);
    out_.line("multiply_fragments<", cores_for(type_), ">(softmax.sums, values, weights);");
  }

  void write_scores(int key_slots) {
    const std::string slot = cat("u / ", 2 * groups_), group = cat("u / 2 % ", groups_);
    const std::string key = cat(slot, " * ", kQuads, " + quad");
    const std::string own = cat("scores[", slot, "][", group, "][u % 2]");
    Lines coordinates =
        rows_.coordinates(kernel_, cat(group, " * ", kQuads, " + member * 2 + u % 2"));
    for (std::string& line : keys_.coordinates(kernel_, key))
      coordinates.push_back(std::move(line));
    Strip strip(kernel_, {.packing = Packing(nest_, kernel_.assumptions, form_.key_axis, 1),
                          .packs = key_slots * groups_ * 2,
                          .suffix = "_s",
                          .coordinates = std::move(coordinates)});
    strip.define(form_.product, own);
    strip.run({form_.score});
    const std::string exists = keys_.holds(kernel_, key);
    out_.open("UNROLL for (int u = 0; u < ", strip.points().packs, "; ++u)");
    out_.line(own, " = ", exists.empty() ? "" : cat("!(", exists, ") ? -infinity<f32>() : "),
              strip.value(form_.score), ";");
    out_.close();
  }

  void write_results(TileResults& results) {
    if (cluster_ > 1)
      out_.line("blocks.exchange<", layout_.columns, ", ", kernel_.block_threads(),
                ">(results, scale);");
    results.write([&](Strip& strip) {
      out_.line("const auto all = ",
                cluster_ > 1 ? "blocks.merged(point);" : "results.merged(row, column, scale);");
      strip.define(form_.attend, "all.mean");
      for (OpId id = form_.attend; id < nest_.body.size(); ++id) {
        const Op& op = nest_.body[id];
        if (op.kind != OpKind::Part) continue;
        strip.define(id, op.ref == kDivisor         ? "1.0f"
                         : op.ref == kGreatestScore ? "all.greatest"
                                                    : "all.weights");
      }
    });
  }

  KernelText& kernel_;
  const LoopNest& nest_;
  SourceWriter& out_;
  const AttentionNest form_;
  const Visibility visibility_;
  const WarpLayout layout_;
  DType type_;
  int groups_;  // of eight rows
  int tile_;    // keys
  int cluster_;
  AxisGroup batches_;
  Span rows_, keys_, depth_, width_;
  int height_;
};

}  // namespace

Expr write_few_queries(KernelText& kernel, const Visibility& visibility) {
  return FewQueriesWriter(kernel, visibility).write();
}

}  // namespace ferrite::cuda
