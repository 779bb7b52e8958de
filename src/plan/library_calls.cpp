#include "plan/library_calls.h"

#include "fuse/epilogues.h"
#include "ir/layout.h"
#include "sym/substitute.h"

namespace ferrite {
namespace {

constexpr int kTimedQuickly = 4, kTimedWidely = 16;  // algorithms
constexpr double kFewestTimedProducts = 1 << 27;

}  // namespace

ExternCall extern_call_for(const Call& call) {
  const Node& node = call.node;
  const std::span keywords = std::span(node.names).last(node.keywords);
  return {{node.op, node.schema, {keywords.begin(), keywords.end()}, node.callee},
          node.arguments,
          node.results};
}

std::optional<MatmulCall> matmul_call_for(const Program& program, const Typed<Matmul>& step,
                                          const TargetInfo& target_info, Rewrites& rewrites) {
  const Matmul& matmul = step.operation;
  const std::vector<Tensor>& values = program.values;
  if (!matmul.fits_gemm(values)) return std::nullopt;
  MatmulCall call{values[matmul.a], values[matmul.b], values[matmul.result]};
  if (matmul.bias != kNoValue) call.bias = values[matmul.bias];
  if (const std::optional<Tensor> bias = bias_epilogue_of(program, step)) {
    call.epilogue = {{}, *bias};
    call.result.buffer = footprint_of(program, {.work = step}).writes.at(0);
  }

  const Options& options = target_info.options;
  const Expr& k = call.a.sizes.back();
  call.convolves = step.node.convolves;
  if (!target_info.has_tensor_cores(call.result.device)) {
    call.uses_onednn = call.convolves || (call.result.rank() == 2 &&
                                          is_worth_timing_on_host(call.result, k, options) &&
                                          rewrites.choose("host_matmul"));
    return call;
  }
  call.uses_library = rewrites.choose("direct_matmul");
  call.allows_tf32 = options.allows_tf32;
  call.is_staggered = call.uses_library && is_worth_staggering(call.a, call.b) &&
                      rewrites.choose("staggered_matmul");
  // Tiles fit each size differently, so a winner says little about the sizes around it.
  const Expr work = call.result.elements() * k;
  if (work.is_constant() && nominal(work) >= kFewestTimedProducts && options.may_time())
    call.timed_algorithms = options.search == Search::Wide ? kTimedWidely : kTimedQuickly;
  return call;
}

std::optional<ConvolutionCall> convolution_call_for(const Program& program,
                                                    const Typed<Convolution>& step) {
  const Convolution& convolution = step.operation;
  const Tensor& image = program.values[convolution.output];
  // In other layouts PyTorch may give a depthwise convolution to kernels of its own.
  if (convolution.is_backward || convolution.is_transposed || convolution.bias != kNoValue ||
      image.device.type != "cuda" || image.rank() != 4 || !is_float(image.dtype) ||
      image.strides != channels_last_strides(image.sizes)) {
    return std::nullopt;
  }
  // PyTorch describes the operands by their own strides, and some of cuDNN's kernels then write the
  // result in that layout.
  const Tensor& input = program.values[convolution.input];
  if (input.strides != channels_last_strides(input.sizes)) return std::nullopt;
  return ConvolutionCall{convolution.input,  convolution.weight,   image.buffer,
                         convolution.stride, convolution.padding,  convolution.dilation,
                         convolution.groups, extern_call_for(step)};
}

}  // namespace ferrite
