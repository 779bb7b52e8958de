#pragma once

#include "targets/cuda/tilings/tilings.h"

namespace ferrite::cuda {

// Whether the kernel of emit.h takes attention of these sizes, and its gradients.
bool tiles_attention(const AttentionProblem& problem, const Hardware& hardware);

// Why it cannot run this attention nest, if it cannot.
std::optional<std::string> reason_to_decline_attention(const LoopNest& nest,
                                                       const Hardware& hardware);

std::vector<Tiling> attention_tilings(const LoopNest& nest, const Workload& workload,
                                      const Hardware& hardware);

}  // namespace ferrite::cuda
