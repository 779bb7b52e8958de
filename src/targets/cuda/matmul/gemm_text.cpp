#include "targets/cuda/matmul/gemm_text.h"

#include "support/error.h"

namespace ferrite::cuda {

GemmText::GemmText(KernelText& kernel)
    : kernel(kernel), out(kernel.out), shape(GemmShape::of(kernel.tiling)) {
  const std::optional<GemmNest> found = GemmNest::of(kernel.nest, kernel.assumptions);
  const auto layout = found ? SharedLayout::of(kernel.body, *found, shape) : std::nullopt;
  if (!found || !layout) throw InternalError(cat(kernel.tiling, " cannot run\n", kernel.nest));
  gemm = *found;
  shared = *layout;
  kernel.shared_bytes = shared.bytes;
}

// Rows that are loaded from the next group only reach results that are not stored.
bool GemmText::stops_with_group(const TiledAccess& access) const {
  return gemm.is_grouped_along(access.across) &&
         (access.across == kDepthAxis || kernel.body[access.id].writes());
}

void GemmText::add_map(const TiledAccess& access, int length, int lines, const Expr& depth) {
  const Op& op = kernel.body[access.id];
  const auto size = [&](GemmAxis axis) {
    const Expr& extent = axis == kDepthAxis ? depth : kernel.nest.extents[axis];
    if (axis != kColumnAxis || access.run == 0) return extent;
    return (floor_div(extent, access.run) - 1) * access.pitch + access.run;
  };
  const bool is_batched = access.batch_stride != 0;
  TensorMap& map = kernel.tensor_maps[access.id] = {
      op.ref,
      byte_size(op.stored),
      access.offset,
      {size(access.along), size(access.across), is_batched ? size(kBatchAxis) : 1},
      {access.line_stride, is_batched ? access.batch_stride : access.line_stride},
      {length, lines, 1},
      // The tensor cores would only drop the low bits.
      op.stored == DType::F32 && access.along == kDepthAxis};
  // The map has a matrix for each line, of the `lines` lines before that one, and the box goes as
  // far down such a matrix as it has lines to leave out.
  if (stops_with_group(access)) {
    map.offset = map.offset - access.line_stride * lines;
    map.sizes = {map.sizes[0], lines, map.sizes[1] + 1};
  }
}

void GemmText::define_group(Strip& strip) const {
  if (!gemm.groups) return;
  strip.define(gemm.groups->start, "group_start");
  strip.define(gemm.groups->length, "group_length");
}

std::string GemmText::box(const TiledAccess& access, const std::string& along,
                          const std::string& across) const {
  const auto coordinate = [&](GemmAxis axis, const std::string& place) {
    if (gemm.is_grouped_along(axis)) return cat("group_start + ", place);
    if (axis != kColumnAxis || access.run == 0) return place;
    return cat("(", place, ") / ", access.run, " * ", access.pitch, " + (", place, ") % ",
               access.run);
  };
  const std::string x = coordinate(access.along, along), y = coordinate(access.across, across);
  if (stops_with_group(access)) {
    const int lines = kernel.tensor_maps.at(access.id).box[1];
    const std::string kept =
        cat("index_max(0, index_min(idx(group_length - (", across, ")), ", lines, "))");
    return cat("m", access.id, ", ", x, ", ", lines, " - ", kept, ", ", y, " + ", kept);
  }
  return cat("m", access.id, ", ", x, ", ", y, ", ", access.batch_stride != 0 ? "batch" : "0");
}

}  // namespace ferrite::cuda
