#include "targets/cuda/emit/tile_results.h"

#include <algorithm>

#include "targets/cuda/emit/sweeps.h"

namespace ferrite::cuda {
namespace {

constexpr size_t kMostEarlyLoads = 8;  // each holds a register through the main loop

}  // namespace

TileResults::TileResults(KernelText& kernel, Span rows, int height, Span columns, int width,
                         std::vector<OpId> sums)
    : kernel_(kernel),
      rows_(std::move(rows)),
      columns_(std::move(columns)),
      width_(width),
      points_(height * width / kernel.tiling.cluster),
      sums_(std::move(sums)) {}

Lines TileResults::locate(const std::string& point) {
  const int cluster = kernel_.tiling.cluster;
  const std::string whole =
      cluster > 1 ? cat("(blockIdx.x % ", cluster, " * ", points_, " + ", point, ")") : point;
  Lines lines{
      cat("const u32 row = ", whole, " / ", width_, ", column = ", whole, " % ", width_, ";")};
  std::ranges::move(rows_.coordinates(kernel_, "row"), std::back_inserter(lines));
  std::ranges::move(columns_.coordinates(kernel_, "column"), std::back_inserter(lines));
  return lines;
}

void TileResults::fetch() {
  if (points_ > kernel_.block_threads()) return;
  const Body& body = kernel_.body;
  const std::vector<bool> needed = needed_by(
      body, writes_of(body), [&](OpId id) { return std::ranges::find(sums_, id) != sums_.end(); });
  std::vector<OpId> loads;
  for (OpId id = 0; id < body.size() && loads.size() < kMostEarlyLoads; ++id) {
    if (needed[id] && body[id].kind == OpKind::Load && body[id].inputs().empty())
      loads.push_back(id);
  }
  Strip strip(kernel_, {.packing = Packing(kernel_.nest, kernel_.assumptions, 0, 1),
                        .suffix = "_early",
                        .coordinates = locate("threadIdx.x"),
                        .present = cat("threadIdx.x < ", points_)});
  strip.fetch(loads);
  for (const OpId id : loads) fetched_[id] = strip.value(id);
}

void TileResults::write(const std::function<void(Strip&)>& define) {
  SourceWriter& out = kernel_.out;
  out.line("#pragma unroll 1");
  out.open("for (u32 point = threadIdx.x; point < ", points_,
           "; point += ", kernel_.block_threads(), ")");
  kernel_.write(locate("point"));
  const std::string exists =
      all_of({rows_.holds(kernel_, "row"), columns_.holds(kernel_, "column")});
  if (!exists.empty()) out.line("if (!(", exists, ")) continue;");
  Strip strip(kernel_, {.packing = Packing(kernel_.nest, kernel_.assumptions, 0, 1)});
  for (const auto& [id, value] : fetched_) strip.define(id, value);
  define(strip);
  run_row_writes(kernel_, strip, writes_of(kernel_.body));
  out.close();
}

}  // namespace ferrite::cuda
