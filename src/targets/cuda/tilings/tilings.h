#pragma once

#include "codegen/tiling.h"
#include "ir/attention_nest.h"

// The heuristics. They steer speed only, within what emit/skeletons.h allows.
namespace ferrite::cuda {

struct Hardware {
  Chip chip;
  int architecture = 0;    // compute capability times ten
  bool has_wgmma = false;  // and a driver that makes tensor maps

  // That a block may take.
  int most_shared_bytes() const {
    if (architecture == 80 || architecture == 87) return 163 << 10;
    return architecture >= 90 && architecture < 120 ? 227 << 10 : 99 << 10;
  }
};

// As Target::tilings.
std::vector<Tiling> propose_tilings(const LoopNest& nest, const Workload& workload,
                                    const Hardware& hardware);

// As Target has them.
int64_t most_generated_rows(const LoopNest& one_row, const Hardware& hardware);
bool shares_launches(const LoopNest& nest, const Hardware& hardware);
bool stages_activations(const LoopNest& nest, const Hardware& hardware);
bool beats_fused_attention(const AttentionProblem& problem, const Hardware& hardware);

}  // namespace ferrite::cuda
