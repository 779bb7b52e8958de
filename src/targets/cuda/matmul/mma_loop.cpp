#include "targets/cuda/matmul/mma_loop.h"

#include "targets/cuda/matmul/epilogue.h"
#include "targets/cuda/matmul/tile_walk.h"

namespace ferrite::cuda {
namespace {

// Copies `extent` rows or columns of an operand, from `first` on, to line `start` of the stage.
void copy_operand(GemmText& text, const TiledAccess& operand, int start, int extent,
                  const std::string& first) {
  KernelText& kernel = text.kernel;
  const auto size = [&](GemmAxis axis) {
    return kernel.count(text.size(operand, axis, text.gemm.operands.depth));
  };
  const bool is_k_major = operand.is_k_major();
  const int lines = is_k_major ? operand.columns_within(extent) : text.line();
  for (int done = 0; done < extent; done += lines) {
    const std::string side = sum_of({first, done > 0 ? cat(done) : ""});
    text.out.line("copy_box<", lines, ", ", text.shape.threads(), ">(stage + ",
                  (start + done) * kLineBytes, ", b", kernel.body[operand.id].ref, " + ",
                  kernel.count(operand.offset), " + batch * ", kernel.count(operand.batch_stride),
                  ", ", kernel.count(operand.line_stride), ", ",
                  text.coordinate(operand, operand.along, is_k_major ? "depth" : side), ", ",
                  text.coordinate(operand, operand.across, is_k_major ? side : "depth"), ", ",
                  size(operand.along), ", ", size(operand.across), ");");
  }
}

std::string stage_of_step(const GemmShape& shape) {
  return cat("char* const stage = shared + step % ", shape.stages, " * ", shape.stage_bytes(), ";");
}

// A step past the last commits an empty group, so that every wait counts alike.
void define_fill(GemmText& text) {
  SourceWriter& out = text.out;
  out.open("const auto fill = [&](u32 step)");
  out.open("if (step < steps)");
  out.line(stage_of_step(text.shape));
  out.line("const u32 depth = step * ", text.line(), ";");
  copy_operand(text, text.gemm.operands.a, 0, text.shape.rows, "first_row");
  int start = text.shape.rows;
  for (const TiledAccess& b : text.gemm.operands.b) {
    copy_operand(text, b, start, text.width(), "first_column");
    start += text.width();
  }
  out.close();
  out.line("ptx_commit_copies();");
  out.close(";");
}

void write_mma_steps(GemmText& text) {
  SourceWriter& out = text.out;
  const GemmShape& shape = text.shape;
  const auto& [a, b, depth] = text.gemm.operands;
  out.line("__syncthreads();");  // the last tile's stages have been read
  out.line("UNROLL for (u32 step = 0; step < ", shape.stages - 1, "; ++step) fill(step);");
  out.line("f32 sums[", shape.row_blocks(), "][", shape.columns / 2, "] = {};");
  out.line("#pragma unroll 1");
  out.open("for (u32 step = 0; step < steps; ++step)");
  out.line("ptx_await_copy_groups(", shape.stages - 2, ");");
  out.line("__syncthreads();");
  out.line("fill(step + ", shape.stages - 1, ");");
  out.line(stage_of_step(shape));
  out.line("multiply_stage<", cores_for(text.kernel.body[a.id].stored), ", ",
           a.is_k_major() ? "false" : "true", ", ", b[0].is_k_major() ? "false" : "true",
           ">(sums, stage + own_rows * ", kLineBytes, ", stage + ", shape.rows * kLineBytes, ");");
  out.close();
}

}  // namespace

bool suits_mma_loop(std::span<const GemmPart> parts) {
  return parts.size() == 1 && parts[0].gemm.is_plain() && parts[0].gemm.element_bytes == 2;
}

Expr write_mma_gemm(KernelText& kernel, const GemmNest& gemm) {
  GemmText text(kernel, kernel, gemm);
  GemmEpilogue epilogue(text);
  SourceWriter& out = kernel.out;
  out.line("char* const shared = ptx_dynamic_shared();");
  out.line("const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, rank = 0;");
  out.line("const u32 own_rows = warp / ", kWarpgroupWarps, " * ", text.shape.consumer_rows, ";");
  out.line("const u32 steps = ", kernel.count(ceil_div(gemm.operands.depth, text.line())), ";");
  epilogue.declare();
  kernel.await_earlier_kernels();
  start_tile_walk(out, text.shape, "");
  open_tile_loop(text, 1);
  define_fill(text);
  epilogue.start_loads();
  write_mma_steps(text);
  epilogue.write();
  close_tile_loop(text);
  return block_count(text.shape, tile_count(text));
}

}  // namespace ferrite::cuda
