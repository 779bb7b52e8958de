#include "targets/cuda/matmul/block_scales.h"

#include "targets/cuda/emit/fragment.h"

namespace ferrite::cuda {
namespace {

int column_scales(const GemmText& text) {
  return text.gemm.scales->is_by_column ? text.shape.columns / 4 : 1;
}

// Fills an array with the scales at `place`, which depends on u, along the axis.
void load_scales(GemmText& text, OpId id, const char* array, int count, const Span& span,
                 const std::string& place) {
  KernelText& kernel = text.kernel;
  const Op& load = kernel.body[id];
  text.out.open("UNROLL for (int u = 0; u < ", count, "; ++u)");
  kernel.write(span.coordinates(kernel, cat("idx(", place, ")")));
  text.out.line(
      "next.", array, "[u] = b", load.ref, "[",
      kernel.indices.print(load.index[0], [](const AtomNode& axis) { return cat("i", axis.id); }),
      "];");
  text.out.close();
}

}  // namespace

void load_first_scales(GemmText& text) {
  const LoopNest& nest = text.kernel.nest;
  const GemmShape& shape = text.shape;
  const auto& [of_a, of_b, is_by_column] = *text.gemm.scales;
  const int rows = 2 * shape.row_blocks();
  text.out.line("struct { f32 rows[", rows, "], columns[", column_scales(text), "]; } next;");
  text.out.open("const auto load_next = [&](u32 step)");
  text.out.line("const idx i", int{kDepthAxis}, " = step * ", text.line(), ";");
  load_scales(text, of_a, "rows", rows,
              {{nest, 1 << kRowAxis}, "first_row", shape.rows * shape.cluster},
              cat("own_rows + warp % ", kWarpgroupWarps, " * ", kWarpRows,
                  " + quad + u % 2 * 8 + u / 2 * ", kWgmmaRows));
  load_scales(text, of_b, "columns", column_scales(text),
              {{nest, 1 << kColumnAxis}, "first_column", shape.columns},
              is_by_column ? "u / 2 * 8 + member * 2 + u % 2" : "0");
  text.out.close(";");
  text.out.line("load_next(0);");
}

void advance_scales(GemmText& text) {
  text.out.line("const auto scales = next;");
  text.out.line("if (step + 1 < steps) load_next(step + 1);");
}

std::string scale_of_sum(const GemmText& text, int block) {
  return cat("scales.rows[", 2 * block, " + i / 2 % 2] * scales.columns[",
             text.gemm.scales->is_by_column ? "i / 4 * 2 + i % 2" : "0", "]");
}

}  // namespace ferrite::cuda
