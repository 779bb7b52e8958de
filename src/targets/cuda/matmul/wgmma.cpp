#include "targets/cuda/matmul/wgmma.h"

#include "support/text.h"

namespace ferrite::cuda {

std::string wgmma_definition(const GemmNest& gemm, int columns) {
  const int count = columns / 2;
  std::vector<std::string> places, sums;
  for (int i = 0; i < count; ++i) {
    places.push_back(cat("%", i));
    sums.push_back(cat("\"+f\"(d[", i, "])"));
  }
  const auto transposes = [](const TiledAccess& operand) { return operand.is_k_major() ? 0 : 1; };
  const std::string_view type = name_of(gemm.type);
  return cat("__device__ inline void ptx_wgmma(f32* d, u64 a, u64 b, u32 accumulates) {\n",
             "  asm volatile(\"{.reg .pred p; setp.ne.b32 p, %", count + 2, ", 0;\"\n",
             "    \"wgmma.mma_async.sync.aligned.m64n", columns, "k16.f32.", type, ".", type, " {",
             join(places), "}, %", count, ", %", count + 1, ", p, 1, 1, ", transposes(gemm.a), ", ",
             transposes(gemm.b[0]), ";}\"\n    : ", join(sums),
             "\n    : \"l\"(a), \"l\"(b), \"r\"(accumulates));\n}\n");
}

}  // namespace ferrite::cuda
