// Sampling an image at computed positions.
#include "lower/registry.h"

namespace ferrite {
namespace {

// Values of PyTorch's enumerations.
constexpr int64_t kBilinearSampling = 0, kNearestSampling = 1;
constexpr int64_t kZerosOutside = 0, kBorderOutside = 1;

// A position in pixels, from one in [-1, 1].
Scalar pixel_position(const Builder& b, Scalar given, Scalar size) {
  const Scalar position = b.flag("align_corners") ? (given + 1) * ((size - 1) * 0.5)
                                                  : fma(given + 1, size * 0.5, size.like(-0.5));
  if (b.integer("padding_mode") == kZerosOutside) return position;
  return where(position > 0, minimum(position, size - 1), 0);
}

// A row or a column of the image, which may lie outside it.
struct Line {
  Expr coordinate;
  Scalar exists, weight;
};

std::vector<Line> lines_around(const Builder& b, Point& p, Scalar given, const Expr& size) {
  const Scalar extent = p.value_of(size, given.dtype());
  const Scalar position = pixel_position(b, given, extent);
  const auto line = [&](Scalar whole, Scalar weight) {
    const Scalar exists = (whole >= 0) & (whole < extent);
    return Line{p.coordinate(where(exists, whole, 0).to(DType::I32), size), exists, weight};
  };
  if (b.integer("interpolation_mode") == kNearestSampling)
    return {line(apply(OpKind::Rint, position), position.like(1))};
  const Scalar below = floor(position), past = position - below;
  return {line(below, 1 - past), line(below + 1, past)};
}

void grid_sample(Builder& b) {
  const Tensor image = b.tensor("input"), grid = b.tensor("grid");
  const int64_t mode = b.integer("interpolation_mode"), padding = b.integer("padding_mode");
  if ((mode != kBilinearSampling && mode != kNearestSampling) ||
      (padding != kZerosOutside && padding != kBorderOutside)) {
    throw Unsupported("it is bicubic, or reflects");
  }
  if (!is_float(image.dtype) || grid.dtype != image.dtype || image.rank() != 4 || grid.rank() != 4)
    throw Unsupported("it takes an image and a grid of one floating-point type");
  const Shape& sizes = b.result_type().sizes;
  b.require_shape("grid", grid.sizes, {image.sizes[0], sizes[2], sizes[3], 2});
  b.define([&](Point& p) {
    const auto lines = [&](int component, const Expr& size) {
      return lines_around(b, p, p.at(grid, {p[0], p[2], p[3], component}), size);
    };
    const std::vector<Line> columns = lines(0, image.sizes[3]);
    Scalar sum;
    for (const Line& row : lines(1, image.sizes[2])) {
      for (const Line& column : columns) {
        const Scalar exists = row.exists & column.exists, weight = row.weight * column.weight;
        const Scalar pixel = p.at(image, {p[0], p[1], row.coordinate, column.coordinate});
        // A position that is not finite gives 0 on CUDA, and NaN on the CPU.
        const Scalar term = b.device().is_host() ? where(exists, pixel, 0) * weight
                                                 : where(exists, pixel * weight, 0);
        sum = sum.id() == kNoOp ? term : sum + term;
      }
    }
    return sum;
  });
}

}  // namespace

void add_grid_sampling(Registry& r) { r.add_discontinuous("grid_sampler_2d", grid_sample); }

}  // namespace ferrite
