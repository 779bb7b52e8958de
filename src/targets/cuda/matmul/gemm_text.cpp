#include "targets/cuda/matmul/gemm_text.h"

#include "support/error.h"

namespace ferrite::cuda {

GemmText::GemmText(KernelText& kernel, KernelText& launch, const GemmNest& gemm, int part)
    : kernel(kernel),
      out(kernel.out),
      gemm(gemm),
      shape(GemmShape::of(kernel.tiling)),
      part(part),
      maps_(launch.tensor_maps) {
  const std::optional<SharedLayout> layout = SharedLayout::of(kernel.body, gemm, shape);
  if (!layout) throw InternalError(cat(kernel.tiling, " cannot run\n", kernel.nest));
  shared = *layout;
  launch.shared_bytes = shared.bytes;
  if (shape.has_wgmma) return;
  this->gemm.loads.clear();
  this->gemm.stores.clear();
}

// Rows that are loaded from the next group only reach results that are not stored.
bool GemmText::stops_with_group(const TiledAccess& access) const {
  return gemm.is_grouped_along(kRowAxis) && kernel.body[access.id].writes();
}

Expr GemmText::size(const TiledAccess& access, GemmAxis axis, const Expr& depth) const {
  const Expr& extent = axis == kDepthAxis ? depth : kernel.nest.extents[axis];
  if (axis != kColumnAxis || access.run == 0) return extent;
  return (floor_div(extent, access.run) - 1) * access.pitch + access.run;
}

std::string GemmText::coordinate(const TiledAccess& access, GemmAxis axis,
                                 const std::string& place) const {
  if (axis == kRowAxis && gemm.is_grouped_along(axis)) return cat("group_start + ", place);
  if (axis != kColumnAxis || access.run == 0) return place;
  return cat("(", place, ") / ", access.run, " * ", access.pitch, " + (", place, ") % ",
             access.run);
}

void GemmText::add_map(const TiledAccess& access, int length, int lines, const Expr& depth) {
  const Op& op = kernel.body[access.id];
  const bool is_batched = access.batch_stride != 0;
  TensorMap& map = maps_[map_number(access)] = {
      op.ref,
      byte_size(op.stored),
      access.offset,
      {size(access, access.along, depth), size(access, access.across, depth),
       is_batched ? kernel.nest.extents[kBatchAxis] : 1},
      {access.line_stride, is_batched ? access.batch_stride : access.line_stride},
      {length, lines, 1},
      // The tensor cores would only drop the low bits.
      op.stored == DType::F32 && access.along == kDepthAxis};
  // The map has a matrix that starts at each line. A group's steps end with its last line, so the
  // first may start above its matrix, where it loads zeros.
  if (access.across == kDepthAxis && gemm.is_grouped_along(kDepthAxis))
    map.sizes[2] = map.sizes[1] + 1;
  // A store cannot start above its matrix. So the map has one for each line, of the `lines` lines
  // before it, and the box goes as far down as it has lines to leave out. Such a map starts before
  // its buffer, which only a store allows: a load of zeros faults if the start is not mapped.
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
  const std::string start =
      cat("m", map_number(access), ", ", coordinate(access, access.along, along));
  const std::string y = coordinate(access, access.across, across);
  if (stops_with_group(access)) {
    const int lines = maps_.at(map_number(access)).box[1];
    const std::string kept =
        cat("index_max(0, index_min(idx(group_length - (", across, ")), ", lines, "))");
    return cat(start, ", ", lines, " - ", kept, ", ", y, " + ", kept);
  }
  if (access.across == kDepthAxis && gemm.is_grouped_along(kDepthAxis))
    return cat(start, ", ", y, ", group_start");
  return cat(start, ", ", y, ", ", access.batch_stride != 0 ? "batch" : "0");
}

}  // namespace ferrite::cuda
