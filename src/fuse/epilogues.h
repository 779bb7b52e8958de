#pragma once

#include "ir/program.h"
#include "ir/target_info.h"

namespace ferrite {

inline constexpr int kFarthestEpilogue = 8;  // steps, past which buffers would be held for long

// Moves a nest into the matmul just before it, where some candidate can run the two as one.
// Returns how many it moved.
int attach_epilogues(Program& program, const Options& options);

// Likewise for one pair of steps, of which `next` must be the only reader of `step`'s result.
bool try_attaching_bias(const Program& program, const Options& options, Step& step,
                        const Step& next);

// Gives nests that fusion leaves alone the map that reads their results.
class EpilogueMerger {
 public:
  explicit EpilogueMerger(const Program& program);

  // The map's position, and one nest that does the work of both. `host` does that of the step at
  // `position`, where the merged nest can run.
  std::optional<std::pair<int, LoopNest>> merged(int position, const LoopNest& host) const;

  // `both` does the work of the steps at `positions`, of which the last reads the others. This
  // drops the stores that only that one needed, unless they are `still_read`. Empty unless each
  // write is made once a row.
  std::optional<LoopNest> finished(const LoopNest& both, std::span<const int> positions,
                                   const std::vector<BufferId>& still_read = {}) const;

  int users_of(BufferId buffer) const { return users_[buffer]; }

 private:
  int reader_of(int position, const std::vector<BufferId>& results) const;

  const Program& program_;
  std::vector<int> users_;  // by buffer: the steps that touch it, and the outputs that it is
};

// Merges its map into each attention nest whose target takes that. Returns how many it merged.
int attach_attention_epilogues(Program& program, const TargetInfo& target_info);

// Makes steps of their own of the prologues and epilogues that no candidate takes.
void detach_unfusable(Program& program);

// The bias, if the step's epilogue only adds one to each column.
std::optional<Tensor> bias_epilogue_of(const Program& program, const Typed<Matmul>& step);

}  // namespace ferrite
