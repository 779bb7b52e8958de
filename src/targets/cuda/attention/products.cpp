#include "targets/cuda/attention/products.h"

namespace ferrite::cuda {
namespace {

constexpr int kTermsAtOnce = 16;
constexpr int kSlabLineBytes = 128, kDescribedBytes = 16;

// `flags` follow the instruction's operands, of which the sums come first.
std::string wgmma_function(std::string_view name, DType type, int columns,
                           std::string_view parameters, std::string_view setup,
                           std::string_view operands, std::string_view inputs) {
  std::vector<std::string> places, sums;
  for (int i = 0; i < columns / 2; ++i) {
    places.push_back(cat("%", i));
    sums.push_back(cat("\"+f\"(d[", i, "])"));
  }
  return cat("__device__ inline void ", name, "_", name_of(type), "(f32 (&d)[", columns / 2, "], ",
             parameters, ") {\n  asm volatile(\"{.reg .pred p; ", setup,
             ";\"\n    \"wgmma.mma_async.sync.aligned.m64n", columns, "k16.f32.", name_of(type),
             ".", name_of(type), " {", join(places), "}, ", operands, ";}\"\n    : ", join(sums),
             "\n    : ", inputs, ");\n}\n");
}

int depth_of(const AttentionOperands& operands, size_t contract) {
  return std::min(operands.all[operands.lefts[contract]].length,
                  operands.all[operands.rights[contract]].length);
}

void contract_by_warps(const AttentionText& text) {
  const AttentionOperands& operands = text.plan.operands;
  for (size_t n = 0; n < operands.lefts.size(); ++n) {
    text.out.line("contract_by_warp<", depth_of(operands, n), ", ", kAttentionRows, ", ptx_mma_",
                  name_of(text.plan.type), ">(products", n, ", c", operands.lefts[n],
                  ".at(round), own_warp * 16, c", operands.rights[n], ".at(step));");
  }
}

}  // namespace

std::string product_definitions(const AttentionPlan& plan) {
  const int scores = plan.tile_keys / 2, sums = plan.columns / 2;
  return wgmma_function("ptx_contract", plan.type, plan.tile_keys, "u64 a, u64 b, u32 accumulates",
                        cat("setp.ne.b32 p, %", scores + 2, ", 0"),
                        cat("%", scores, ", %", scores + 1, ", p, 1, 1, 0, 0"),
                        R"("l"(a), "l"(b), "r"(accumulates))") +
         wgmma_function("ptx_weigh", plan.type, plan.columns, "const u32* a, u64 b",
                        "setp.eq.b32 p, 0, 0",
                        cat("{%", sums, ", %", sums + 1, ", %", sums + 2, ", %", sums + 3, "}, %",
                            sums + 4, ", p, 1, 1, 1"),
                        R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))");
}

void issue_contracts(const AttentionText& text) {
  const AttentionOperands& operands = text.plan.operands;
  SourceWriter& out = text.out;
  for (const int right : operands.rights) out.line("c", right, ".await_full(step);");
  if (!text.plan.has_wgmma) return contract_by_warps(text);
  out.line("ptx_wgmma_begin();");
  for (size_t n = 0; n < operands.lefts.size(); ++n) {
    const int left = operands.lefts[n], right = operands.rights[n];
    const auto advance = [](int lines) {
      return cat(" + k / 4 * ", lines * kSlabLineBytes / kDescribedBytes, " + k % 4 * 2");
    };
    out.open("UNROLL for (int k = 0; k * ", kTermsAtOnce, " < ", depth_of(operands, n), "; ++k)");
    out.line("ptx_contract_", name_of(text.plan.type), "(products", n, ", describe_operand(c", left,
             ".at(round) + consumer * ", kAttentionRows / 2 * kSlabLineBytes, ", ", kDescribedBytes,
             ")", advance(kAttentionRows), ", describe_operand(c", right, ".at(step), ",
             kDescribedBytes, ")", advance(text.plan.tile_keys), ", k);");
    out.close();
  }
  out.line("ptx_wgmma_commit();");
}

void issue_sums(const AttentionText& text, const std::string& step) {
  const AttentionOperands& operands = text.plan.operands;
  SourceWriter& out = text.out;
  for (size_t n = 0; n < operands.values.size(); ++n) {
    if (!operands.all[operands.values[n]].is_contracted)
      out.line("c", operands.values[n], ".await_full(", step, ");");
    if (text.plan.has_wgmma) {
      out.line("pin_all(sums", n, "), pin_all(weights", n, ");");
    } else {
      out.line("weigh_by_warp<ptx_mma_", name_of(text.plan.type), ">(sums", n, ", weights", n,
               ", c", operands.values[n], ".at(", step, "));");
    }
  }
  if (!text.plan.has_wgmma) return;
  out.line("ptx_wgmma_begin();");
  for (size_t n = 0; n < operands.values.size(); ++n) {
    out.open("UNROLL for (int k = 0; k < ", text.plan.tile_keys / kTermsAtOnce, "; ++k)");
    out.line("ptx_weigh_", name_of(text.plan.type), "(sums", n, ", weights", n,
             " + 4 * k, describe_operand(c", operands.values[n], ".at(", step, "), ",
             text.plan.tile_keys * kSlabLineBytes, ") + k * ",
             kTermsAtOnce * kSlabLineBytes / kDescribedBytes, ");");
    out.close();
  }
  out.line("ptx_wgmma_commit();");
}

void await_contracts(const AttentionText& text, int pending) {
  if (!text.plan.has_wgmma) return;
  text.out.line("ptx_wgmma_wait(", pending, ");");
  for (size_t n = 0; n < text.tiled.contracts.size(); ++n)
    text.out.line("pin_all(products", n, ");");
}

void await_sums(const AttentionText& text) {
  if (!text.plan.has_wgmma) return;
  text.out.line("ptx_wgmma_wait(0);");
  for (size_t n = 0; n < text.tiled.sums.size(); ++n)
    text.out.line("pin_all(sums", n, "), pin_all(weights", n, ");");
}

}  // namespace ferrite::cuda
