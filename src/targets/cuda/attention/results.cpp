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
    const Packing vectors(kernel.nest, kernel.assumptions, tiled.width, kHalvesInAStore);
    std::vector<OpId> of_rows;
    for (const OpId id : writes_of(kernel.body)) {
      const Op& store = kernel.body[id];
      if (id == plan.ticket) continue;
      if (!store.index[0].uses_axis(tiled.width)) {
        of_rows.push_back(id);
        continue;
      }
      write_elements(id, is_half(store.stored) && width_ % kHalvesInAStore == 0 &&
                             store.mask == kNoOp && !store.index[0].mentions().loaded &&
                             vectors.is_wide(id));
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

  void write_elements(OpId id, bool in_vectors) const {
    const FragmentPlaces places{width_ % 2 == 0 ? 2 : 1};
    out.open();
    Strip points = strip(tiled.width, places.lanes, plan.columns / 2 / places.lanes, "_out",
                         {cat("const idx i", tiled.row, " = ", places.row(), ", i", tiled.width,
                              " = ", places.column(), ";")},
                         is_inside(places.row(), places.column()));
    define_sums(points, places);
    const OpId value = kernel.body[id].args[0];
    points.run({in_vectors ? value : id});
    if (in_vectors) write_vectors(kernel.body[id], points.value(value));
    out.close();
  }

  // A thread has only two neighbours in a row, which would take four times as many stores.
  void write_vectors(const Op& store, const std::string& value) const {
    out.open("UNROLL for (int v = 0; v < ", plan.columns / 16, "; ++v)");
    out.line("Pack<u32, 4> words;");
    out.open("UNROLL for (int w = 0; w < 4; ++w)");
    out.line("const int u = v / 2 * 8 + w * 2 + v % 2;");
    out.line("f32 pair[2];");
    out.line("UNROLL for (int l = 0; l < 2; ++l) pair[l] = ", value, ";");
    out.line("words.word[w] = ptx_narrow_", name_of(store.stored), "x2(pair[0], pair[1]);");
    out.close();
    out.line("words = transposed_in_quad(words);");
    out.line("const idx i", tiled.row, " = own_row + v % 2 * 8, i", tiled.width,
             " = v / 2 * 32 + member * 8;");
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
