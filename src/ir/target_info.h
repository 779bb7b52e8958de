#pragma once

#include <functional>

#include "ir/attention_nest.h"
#include "ir/graph.h"
#include "runtime/eligibility.h"
#include "support/options.h"

namespace ferrite {

// What the early stages need to know of the later ones.
struct TargetInfo {
  Options options{};
  // Whether the operator becomes generated code, which reads and writes any layout.
  std::function<bool(const Node&)> is_lowered = [](const Node&) { return false; };
  // Whether the device's matmuls and convolutions run on tensor cores, through cuBLAS and cuDNN.
  std::function<bool(const Device&)> has_tensor_cores = [](const Device&) { return false; };
  // As the device's Target has them.
  std::function<int64_t(const Device&, const LoopNest&)> most_generated_rows =
      [](const Device&, const LoopNest&) { return 0; };
  std::function<bool(const Device&, const LoopNest&)> shares_launches =
      [](const Device&, const LoopNest&) { return false; };
  std::function<bool(const Device&, const LoopNest&)> stages_activations =
      [](const Device&, const LoopNest&) { return false; };
  std::function<bool(const Device&)> batches_launches = [](const Device&) { return false; };
  std::function<bool(const Device&)> generates_attention = [](const Device&) { return false; };
  std::function<bool(const Device&, const AttentionProblem&)> beats_fused_attention =
      [](const Device&, const AttentionProblem&) { return false; };
  std::function<bool(const Device&, const AttentionProblem&)> tiles_attention =
      [](const Device&, const AttentionProblem&) { return false; };
  std::function<bool(const Device&, const LoopNest&)> streams_factors =
      [](const Device&, const LoopNest&) { return false; };
  std::function<bool(const Device&)> is_tiled = [](const Device&) { return false; };
  // Whether a matmul of any size may become a nest, and when such a nest is to run.
  std::function<bool(const Device&)> generates_matmuls = [](const Device&) { return false; };
  std::function<Eligibility(const Device&, const LoopNest&)> eligibility_of =
      [](const Device&, const LoopNest&) { return Eligibility::never(); };
  // Whether the device's target can run a nest, and expects to do it well.
  std::function<bool(const Device&, const LoopNest&)> takes = [](const Device&, const LoopNest&) {
    return true;
  };
  // Whether the planner may stagger a matmul's rows, which makes padding them needless.
  bool may_stagger = false;
};

}  // namespace ferrite
