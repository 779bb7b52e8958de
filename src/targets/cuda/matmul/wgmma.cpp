#include "targets/cuda/matmul/wgmma.h"

#include "support/text.h"

namespace ferrite::cuda {

std::string wgmma_definition(const Body& body, const GemmNest& gemm, int columns) {
  const DType type = body[gemm.dots[0]].dtype;
  const int count = columns / 2;
  std::vector<std::string> places, sums;
  for (int i = 0; i < count; ++i) {
    places.push_back(cat("%", i));
    sums.push_back(cat(is_float(type) ? "\"+f\"" : "\"+r\"", "(d[", i, "])"));
  }
  const TiledAccess &a = gemm.operands.a, &b = gemm.operands.b[0];
  const auto operand_type = [&](const TiledAccess& operand) {
    return body[operand.id].stored == DType::F32 ? "tf32" : name_of(body[operand.id].stored);
  };
  const std::string types =
      is_float(type) ? cat("f32.", operand_type(a), ".", operand_type(b)) : "s32.s8.s8";
  // Floats have a sign for each operand, and 16-bit ones then say whether each is transposed.
  std::string flags = is_float(type) ? ", 1, 1" : "";
  if (gemm.element_bytes == 2)
    flags += cat(", ", a.is_k_major() ? 0 : 1, ", ", b.is_k_major() ? 0 : 1);
  return cat("__device__ inline void ptx_wgmma(", name_of(type),
             "* d, u64 a, u64 b, u32 accumulates) {\n",
             "  asm volatile(\"{.reg .pred p; setp.ne.b32 p, %", count + 2, ", 0;\"\n",
             "    \"wgmma.mma_async.sync.aligned.m64n", columns, "k",
             kWgmmaDepthBytes / gemm.element_bytes, ".", types, " {", join(places), "}, %", count,
             ", %", count + 1, ", p", flags, ";}\"\n    : ", join(sums),
             "\n    : \"l\"(a), \"l\"(b), \"r\"(accumulates));\n}\n");
}

}  // namespace ferrite::cuda
