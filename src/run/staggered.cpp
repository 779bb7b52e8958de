#include "run/staggered.h"

#include <algorithm>
#include <numeric>

#include "support/integer.h"

namespace ferrite {
namespace {

constexpr int64_t kAlignedBytes = 16, kWorkspaceStep = 256;
constexpr int64_t kFewestRowsInAPart = 256, kFewestResults = 1 << 25;

int64_t lanes_of(const Product& product) { return kAlignedBytes / byte_size(product.dtype); }

// In rows.
int64_t period_of(const Product& product) {
  return lanes_of(product) / std::gcd(product.columns, lanes_of(product));
}

struct Part {
  std::shared_ptr<const Multiplier> multiplier;
  int64_t row, column, columns;
};

// The workspace holds an aligned copy of each part's bias, and then what the parts need.
class Staggered final : public Multiplier {
 public:
  Staggered(const Target& target, const Product& product, std::vector<Part> parts)
      : target_(target),
        product_(product),
        parts_(std::move(parts)),
        bias_step_(product.has_bias
                       ? ceil_quotient(bytes(product.columns), kWorkspaceStep) * kWorkspaceStep
                       : 0) {}

  int64_t workspace_bytes() const override {
    int64_t most = 0;
    for (const Part& part : parts_) most = std::max(most, part.multiplier->workspace_bytes());
    return bias_step_ * std::ssize(parts_) + most;
  }

  void launch(const ProductOperands& operands, void* stream) const override {
    const auto after = [&](const void* start, int64_t elements) {
      return static_cast<const char*>(start) + bytes(elements);
    };
    char* workspace = static_cast<char*>(operands.workspace);
    std::vector<Copy> biases;
    for (size_t i = 0; product_.has_bias && i < parts_.size(); ++i, workspace += bias_step_) {
      biases.push_back(
          {workspace, after(operands.bias, parts_[i].column), bytes(parts_[i].columns)});
    }
    target_.copy(stream, biases);
    for (size_t i = 0; i < parts_.size(); ++i) {
      const Part& part = parts_[i];
      const int64_t first = part.row * product_.result_stride + part.column;
      part.multiplier->launch(
          {after(operands.a, part.row * product_.a[1]),
           after(operands.b, part.column * product_.b[2]), biases.empty() ? nullptr : biases[i].to,
           static_cast<char*>(operands.result) + bytes(first), workspace},
          stream);
    }
  }

 private:
  int64_t bytes(int64_t elements) const { return elements * byte_size(product_.dtype); }

  const Target& target_;
  Product product_;
  std::vector<Part> parts_;
  int64_t bias_step_;
};

}  // namespace

bool can_stagger(const Product& product) {
  const int64_t lanes = lanes_of(product);
  const bool operands_are_aligned = product.alignment >= kAlignedBytes && product.a[2] == 1 &&
                                    product.b[1] == 1 && product.a[1] % lanes == 0 &&
                                    product.b[2] % lanes == 0 && product.depth % lanes == 0;
  return operands_are_aligned && product.batch == 1 && product.result_stride == product.columns &&
         product.columns > 2 * lanes && period_of(product) > 1 &&
         product.rows % period_of(product) == 0;
}

bool is_worth_staggering(const Product& product) {
  return is_half(product.dtype) && can_stagger(product) &&
         product.rows / period_of(product) >= kFewestRowsInAPart &&
         product.rows * product.columns >= kFewestResults;
}

std::vector<std::shared_ptr<const Multiplier>> staggered_multipliers(const Target& target,
                                                                     const Product& product,
                                                                     int most) {
  const int64_t lanes = lanes_of(product), period = period_of(product);
  Product edge = product, middle = product;
  edge.columns = 2 * lanes;
  edge.alignment = byte_size(product.dtype);
  middle.rows /= period;
  middle.columns = (product.columns - lanes + 1) / lanes * lanes;
  middle.a[1] *= period;
  middle.result_stride *= period;
  middle.alignment = kAlignedBytes;

  const MatrixLibrary& library = *target.matrix_library();
  const auto edges = library.multipliers(edge, 1);
  if (edges.empty()) return {};
  std::vector<std::shared_ptr<const Multiplier>> made;
  for (const auto& multiplier : library.multipliers(middle, most)) {
    std::vector<Part> parts{{edges[0], 0, 0, edge.columns},
                            {edges[0], 0, product.columns - edge.columns, edge.columns}};
    for (int64_t row = 0; row < period; ++row) {
      parts.push_back(
          {multiplier, row, floor_remainder(-row * product.columns, lanes), middle.columns});
    }
    made.push_back(std::make_shared<Staggered>(target, product, std::move(parts)));
  }
  return made;
}

}  // namespace ferrite
