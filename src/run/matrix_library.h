#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "support/dtype.h"

namespace ferrite {

// result = a @ b, plus a bias for each column if there is one. The result is row-major.
struct Product {
  // Between batches, rows and columns, in elements.
  using Strides = std::array<int64_t, 3>;

  int64_t batch = 1, rows = 0, columns = 0, depth = 0;
  Strides a{}, b{};
  int64_t result_stride = 0;  // between rows
  int64_t alignment = 0;      // of every pointer, in bytes
  DType dtype = DType::F32;
  bool has_bias = false;
  bool allows_tf32 = false;

  auto operator<=>(const Product&) const = default;
};

struct ProductOperands {
  const void *a = nullptr, *b = nullptr, *bias = nullptr;
  void *result = nullptr, *workspace = nullptr;
};

// One way to compute one product. Safe to launch from several threads.
class Multiplier {
 public:
  virtual ~Multiplier() = default;
  virtual int64_t workspace_bytes() const = 0;
  virtual void launch(const ProductOperands& operands, void* stream) const = 0;
};

// A vendor's library, called without PyTorch in between.
class MatrixLibrary {
 public:
  virtual ~MatrixLibrary() = default;
  // All that the list of multipliers depends on.
  virtual std::string fingerprint() const = 0;
  // The likeliest to be fastest first. None if it cannot compute the product.
  virtual std::vector<std::shared_ptr<const Multiplier>> multipliers(const Product& product,
                                                                     int most) const = 0;
};

}  // namespace ferrite
