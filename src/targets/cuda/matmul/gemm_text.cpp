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

void GemmText::add_map(const TiledAccess& access, int length, int lines) {
  const Op& op = kernel.body[access.id];
  const std::vector<Expr>& extents = kernel.nest.extents;
  const bool is_batched = access.batch_stride != 0;
  kernel.tensor_maps[access.id] = {
      op.ref,
      byte_size(op.stored),
      access.offset,
      {extents[access.along], extents[access.across], is_batched ? extents[kBatchAxis] : 1},
      {access.line_stride, is_batched ? access.batch_stride : access.line_stride},
      {length, lines, 1}};
}

std::string GemmText::box(const TiledAccess& access, const std::string& along,
                          const std::string& across) {
  return cat("m", access.id, ", ", along, ", ", across, ", ",
             access.batch_stride != 0 ? "batch" : "0");
}

}  // namespace ferrite::cuda
