#pragma once

#include "run/frame.h"

namespace ferrite {

// A call of mm, addmm or bmm that goes straight to the target's library. Where the sizes are static
// and the work is large, the library's first few algorithms are timed.
class Matmul {
 public:
  // Null if the step is something else, or the target has no library.
  static std::unique_ptr<Matmul> of(
      const Program& program, const Step& step,
      const std::function<std::shared_ptr<Target>(const Device&)>& target_for,
      const Options& options);

  // Whether a @ b will be computed in staggered rows, if its operands arrive aligned.
  static bool staggers(const TensorType& a, const TensorType& b, const Options& options);
  bool is_staggered() const { return is_staggered_; }

  // Gives the frame the result. False if PyTorch has to run the call. `data` is by buffer.
  bool launch(Frame& frame, std::span<void* const> data, std::span<const int64_t> symbols) const;

 private:
  Matmul() = default;
  std::shared_ptr<const Multiplier> multiplier_for(const Product& product,
                                                   const ProductOperands& operands, void* stream,
                                                   Host& host) const;
  int fastest(std::span<const std::shared_ptr<const Multiplier>> multipliers,
              const Product& product, ProductOperands operands, void* stream, Host& host) const;

  Tensor a_, b_, result_;
  std::optional<Tensor> bias_;
  std::shared_ptr<Target> target_;
  bool allows_tf32_ = false, is_staggered_ = false;
  int most_timed_ = 1;
};

}  // namespace ferrite
