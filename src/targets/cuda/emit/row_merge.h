#pragma once

#include "targets/cuda/emit/kernel_text.h"

namespace ferrite::cuda {

// Merges accumulators among the threads of a row: by shuffles within a warp, through shared memory
// within a block, and by sending to every block's shared memory within a cluster.
class RowMerge {
 public:
  // Writes what must come first in the kernel.
  explicit RowMerge(KernelText& kernel);

  // Merges the Reduces of one sweep.
  void merge(const std::vector<OpId>& reduces);

  // Lets the same threads go on to another row.
  void end_row();

 private:
  void merge_in_block(const std::vector<OpId>& reduces);
  void merge_in_cluster(const std::vector<OpId>& reduces);

  KernelText& kernel_;
  int warps_;  // that a row has in one block
  int merges_ = 0;
};

}  // namespace ferrite::cuda
