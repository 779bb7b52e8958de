#include "targets/cuda/matmul/row_gather.h"

#include "targets/cuda/emit/fragment.h"

namespace ferrite::cuda {
namespace {

constexpr int kThreadsPerLine = 8;
constexpr int kLinesAtOnce = kWarpgroupWarps * kWarp / kThreadsPerLine;

}  // namespace

void locate_gathered_rows(GemmText& text) {
  KernelText& kernel = text.kernel;
  SourceWriter& out = text.out;
  const Op& load = kernel.body[text.gemm.operands.a.id];
  const OpId is_zero = text.gemm.gather->is_zero;
  const Span rows{{kernel.nest, 1 << kRowAxis}, "first_row", text.shape.rows * text.shape.cluster};
  const Points points{
      .packing = Packing(kernel.nest, kernel.assumptions, kRowAxis, 1),
      .packs = text.shape.rows / kLinesAtOnce,
      .coordinates = rows.coordinates(
          kernel, cat("idx(threadIdx.x / ", kThreadsPerLine, " + u * ", kLinesAtOnce, ")"))};
  out.line("idx row_starts[", points.packs, "];");
  out.open();
  out.line("const idx i", int{kBatchAxis}, " = batch, i", int{kDepthAxis}, " = 0;");
  Strip strip(kernel, points);
  text.define_group(strip);
  std::vector<OpId> needed = load.inputs();
  if (is_zero != kNoOp) needed.push_back(is_zero);
  strip.run(needed);
  const std::string start = kernel.indices.print(load.index[0], [&](const AtomNode& leaf) {
    return leaf.kind == AtomKind::Loaded ? cat("idx(", strip.value(leaf.id), ")")
                                         : cat("i", leaf.id);
  });
  const std::string exists = all_of({load.mask == kNoOp ? "true" : strip.value(load.mask),
                                     is_zero == kNoOp ? "" : cat("!", strip.value(is_zero))});
  out.open("UNROLL for (int u = 0; u < ", points.packs, "; ++u)");
  kernel.write(points.coordinates);
  out.line("row_starts[u] = ", exists, " ? ", start, " : -1;");
  out.close();
  out.close();
}

void copy_gathered_lines(GemmText& text) {
  KernelText& kernel = text.kernel;
  text.out.line("gather_lines(pipeline.stage(), b", kernel.body[text.gemm.operands.a.id].ref,
                ", row_starts, depth, ", kernel.count(text.gemm.operands.depth), ");");
  text.out.line("ptx_arrive_after_copies(pipeline.full());");
}

}  // namespace ferrite::cuda
