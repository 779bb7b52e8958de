#pragma once

#include "targets/cuda/emit/strip.h"
#include "targets/cuda/emit/warp_layout.h"

// Operands of mma.sync, which go from memory through their prologues straight into registers. The
// words are those of prelude/8_fragments.cuh.
namespace ferrite::cuda {

// Some of a nest's axes, counted as one in row-major order.
struct AxisGroup {
  AxisGroup(const LoopNest& nest, uint64_t mask);

  Expr points() const { return product(extents); }

  std::vector<int> axes;
  std::vector<Expr> extents;
};

// The stretch of a group of axes that a warp takes.
struct Span {
  AxisGroup group;
  std::string first;  // a `uidx`
  int grain = 1;      // if this divides the group's points, no stretch goes past the end

  bool fits(const KernelText& kernel) const {
    return kernel.assumptions.divides(grain, group.points());
  }
  // Defines the axes at `offset` from the first point. Past the end, the last pack stands in.
  Lines coordinates(KernelText& kernel, const std::string& offset, int lanes = 1) const;
  // Whether that point exists; empty for always.
  std::string holds(KernelText& kernel, const std::string& offset) const;
};

struct FragmentShape {
  int slots = 1;
  int run = 1, runs = 1;  // a member's elements along K: runs of neighbours
  int row_lanes = 0;      // if positive, packs run across this many rows, and not along K
};

class Fragment {
 public:
  Fragment(KernelText& kernel, const std::string& suffix, Span rows, Span depth,
           FragmentShape shape, bool is_streamed);

  // Has the second-level cache fetch what `operands` load from known places.
  void prefetch_if(const std::string& condition, const std::vector<OpId>& operands) const;
  void fetch(const std::vector<OpId>& operands) { strip_.fetch(operands); }

  const Strip& strip() const { return strip_; }

  // Declares the array `name`, with `terms` rounded to `type` at each point in turn. It has zeros
  // past the end of K.
  void fill(const std::string& name, std::vector<OpId> terms, DType type);

 private:
  Points points(const std::string& suffix, bool is_streamed) const;
  std::string depth_offset(const std::string& element) const;

  KernelText& kernel_;
  Span rows_, depth_;
  FragmentShape shape_;
  Strip strip_;
};

// Has all that the fragments have fetched be in flight at once, in the loop that `step` counts. The
// assembler would put each load off until its use, to save registers.
void finish_issuing(KernelText& kernel, const std::string& step,
                    const std::vector<const Fragment*>& fragments);

// The prelude's name for the tensor cores' instructions on this type.
std::string cores_for(DType type);

// Declares `quad`, `member` and `warp`.
void declare_thread_roles(KernelText& kernel);

// Cuts blockIdx.x into a number below each count, the fastest first, and declares them.
void declare_block_numbers(KernelText& kernel,
                           const std::vector<std::pair<std::string, Expr>>& counts);

}  // namespace ferrite::cuda
