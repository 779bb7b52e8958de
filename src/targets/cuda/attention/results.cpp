#include "ir/attention_nest.h"
#include "targets/cuda/attention/roles.h"

namespace ferrite::cuda {
namespace {

constexpr int kHalvesInAStore = 8;

class AttentionResults : AttentionText {
 public:
  explicit AttentionResults(const AttentionText& text)
      : AttentionText(text),
        width_(static_cast<int>(kernel.nest.extents[tiled.width].constant())) {}

  void write() const {
    if (tiled.has_softmax()) out.line("softmax.finish(sums0);");
    std::vector<OpId> of_rows;
    for (const OpId id : writes_of(kernel.body)) {
      const Op& store = kernel.body[id];
      if (id == plan.ticket) continue;
      if (!store.index[0].uses_axis(tiled.width)) {
        of_rows.push_back(id);
        continue;
      }
      write_elements(id);
    }
    if (of_rows.empty()) return;
    const FragmentPlaces places{2};
    Strip rows =
        strip(tiled.width, 1, 2, "_rows",
              {cat("const idx i", tiled.row, " = ", places.row(), ", i", tiled.width, " = 0;")},
              exists(tiled.row, places.row()));
    define_sums(rows, places);
    rows.run(of_rows, "member == 0");
  }

 private:
  void define_sums(Strip& points, const FragmentPlaces& places) const {
    for (size_t n = 0; n < tiled.sums.size(); ++n) {
      const bool by_lane = points.points().packing.varies(tiled.sums[n]);
      points.define(tiled.sums[n], cat("sums", n, "[", places.element(by_lane), "]"));
    }
    for (OpId id = 0; id < kernel.body.size(); ++id) {
      const Op& op = kernel.body[id];
      if (op.kind != OpKind::Part) continue;
      const std::string half = cat("[", places.half(), "]");
      points.define(id, op.ref == kDivisor        ? "1.0f"
                        : op.ref == kSumOfWeights ? "softmax.total" + half
                                                  : cat("(softmax.peak", half, " * ",
                                                        literal({.real = plan.scale}), ")"));
    }
  }

  std::string is_inside(const std::string& row, const std::string& column) const {
    return all_of(
        {exists(tiled.row, row), width_ == plan.columns ? "" : cat(column, " < ", width_)});
  }

  // Whether a store can move 16 bytes at a time along the rows, or along the width.
  bool has_vectors_along(OpId id, int axis) const {
    const Op& store = kernel.body[id];
    return is_half(store.stored) && width_ % kHalvesInAStore == 0 && store.mask == kNoOp &&
           !store.index[0].mentions().loaded &&
           (axis == tiled.width || kernel.assumptions.divides(kHalvesInAStore, tiled.rows)) &&
           Packing(kernel.nest, kernel.assumptions, axis, kHalvesInAStore).is_wide(id);
  }

  void write_elements(OpId id) const {
    const bool is_transposed = has_vectors_along(id, tiled.row);
    const bool in_vectors = is_transposed || has_vectors_along(id, tiled.width);
    const FragmentPlaces places{width_ % 2 == 0 ? 2 : 1};
    out.open();
    Strip points = strip(tiled.width, places.lanes, plan.columns / 2 / places.lanes, "_out",
                         {cat("const idx i", tiled.row, " = ", places.row(), ", i", tiled.width,
                              " = ", places.column(), ";")},
                         is_inside(places.row(), places.column()));
    define_sums(points, places);
    const OpId value = kernel.body[id].args[0];
    points.run({in_vectors ? value : id});
    if (in_vectors) write_vectors(kernel.body[id], points.value(value), is_transposed);
    out.close();
  }

  // A thread has only two neighbours in a row, and none in a column. Pack u is its part of an 8 x 8
  // matrix, and of four of those each member of a quad stores one's line.
  void write_vectors(const Op& store, const std::string& value, bool is_transposed) const {
    out.open("UNROLL for (int v = 0; v < ", plan.columns / 16, "; ++v)");
    out.line("Pack<u32, 4> words;");
    out.open("UNROLL for (int w = 0; w < 4; ++w)");
    out.line("const int u = ", is_transposed ? "v * 4 + w;" : "v / 2 * 8 + w * 2 + v % 2;");
    out.line("f32 pair[2];");
    out.line("UNROLL for (int l = 0; l < 2; ++l) pair[l] = ", value, ";");
    out.line("words.word[w] = ptx_narrow_", name_of(store.stored), "x2(pair[0], pair[1]);");
    if (is_transposed) out.line("words.word[w] = ptx_transpose_matrix(words.word[w]);");
    out.close();
    out.line("words = transposed_in_quad(words);");
    out.line("const idx i", tiled.row, " = ",
             is_transposed ? "own_warp * 16 + member % 2 * 8" : "own_row + v % 2 * 8", ", i",
             tiled.width, " = ",
             is_transposed ? "v * 16 + member / 2 * 8 + lane / 4;" : "v / 2 * 32 + member * 8;");
    const std::string live = is_inside(cat("i", tiled.row), cat("i", tiled.width));
    out.line(live.empty() ? "" : cat("if (", live, ") "), "store_pack(reinterpret_cast<u32*>(&b",
             store.ref, "[", index(store.index[0]), "]), words);");
    out.close();
  }

  int width_;
};

}  // namespace

void write_attention_results(const AttentionText& text) { AttentionResults(text).write(); }

}  // namespace ferrite::cuda
