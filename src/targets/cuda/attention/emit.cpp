#include "targets/cuda/attention/emit.h"

#include "support/error.h"
#include "targets/cuda/attention/products.h"
#include "targets/cuda/attention/roles.h"

namespace ferrite::cuda {
namespace {

void write_channels(KernelText& kernel, const AttentionPlan& plan) {
  SourceWriter& out = kernel.out;
  out.line("char* const shared = ptx_dynamic_shared();");
  Lines names;
  const auto declare = [&](const std::string& name, const AttentionPlan::Channel& channel) {
    out.line("const Channel<", channel.slots, ", ", channel.bytes, "> ", name, "{shared + ",
             channel.start, ", reinterpret_cast<u64*>(shared + ", channel.barriers, ")};");
    names.push_back(name);
  };
  for (size_t n = 0; n < plan.channels.size(); ++n) declare(cat("c", n), plan.channels[n]);
  declare("notes", plan.notes);
  out.line("u64* const turns = reinterpret_cast<u64*>(shared + ", plan.turns, ");");
  if (plan.needs_verdicts()) {
    out.line("auto& verdicts = *reinterpret_cast<Verdicts<", kAttentionWarps, ">*>(shared + ",
             plan.verdicts, ");");
  }
  out.open("if (threadIdx.x == 0)");
  for (const AttentionOperand& operand : plan.operands.all) {
    if (operand.source && plan.has_wgmma) out.line("ptx_prefetch_map(m", operand.id, ");");
  }
  for (const std::string& name : names) out.line(name, ".init(", kAttentionWarps, ");");
  out.line(
      "for (int consumer = 0; consumer < 2; ++consumer) ptx_barrier_init(turns + consumer, 4);");
  if (plan.needs_verdicts()) out.line("verdicts.init();");
  if (plan.has_wgmma) out.line("ptx_publish_barriers();");
  out.close();
  out.line("__syncthreads();");
}

}  // namespace

Expr write_attention(KernelText& kernel, const AttentionPlan& plan) {
  FERRITE_ASSERT(plan.shared_bytes > 0, kernel.tiling);
  const AttentionText text{kernel, plan};
  SourceWriter& out = kernel.out;
  if (plan.has_wgmma) kernel.definitions = product_definitions(plan);
  kernel.shared_bytes = plan.shared_bytes;
  // The shuffle tells the compiler that a warp's threads agree.
  out.line("const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0, 32), lane = threadIdx.x % 32;");
  write_channels(kernel, plan);
  kernel.await_earlier_kernels();
  out.open("if (warp < ", producer_warps(plan.has_wgmma), ")");
  if (plan.has_wgmma) out.line("ptx_give_registers();");
  out.open("if (warp == 0)");
  write_attention_producer(text);
  out.close();
  out.close();
  out.open("else");
  if (plan.has_wgmma) out.line("ptx_take_registers();");
  write_attention_consumer(text);
  out.close();
  return min(plan.tiled.items(), kernel.tiling.programs.at(0));
}

}  // namespace ferrite::cuda
