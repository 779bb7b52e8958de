#pragma once

#include "targets/cuda/emit/fragment.h"

namespace ferrite::cuda {

// The epilogue of a tile of `height` rows and `width` columns, whose points the threads of a block
// or a cluster share out.
class TileResults {
 public:
  // `sums` are the operations that the main loop gives.
  TileResults(KernelText& kernel, Span rows, int height, Span columns, int width,
              std::vector<OpId> sums);

  int points_per_block() const { return points_; }

  // Issues its loads from known places, so that they wait for memory beside the main loop's.
  void fetch();

  // Does the nest's writes. `define` gives the strip its sums at `row` and `column`, which is the
  // block's point number `point`.
  void write(const std::function<void(Strip&)>& define);

 private:
  // Declares `row` and `column`, and the axes.
  Lines locate(const std::string& point);

  KernelText& kernel_;
  Span rows_, columns_;
  int width_, points_;
  std::vector<OpId> sums_;
  std::map<OpId, std::string> fetched_;
};

}  // namespace ferrite::cuda
