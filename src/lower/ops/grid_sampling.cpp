// Sampling an image at computed positions.
#include "ir/layout.h"
#include "lower/atomic_sums.h"
#include "lower/reduce.h"
#include "lower/registry.h"

namespace ferrite {
namespace {

// Values of PyTorch's enumerations.
constexpr int64_t kBilinearSampling = 0, kNearestSampling = 1;
constexpr int64_t kZerosOutside = 0, kBorderOutside = 1;

// A row or a column of the image, which may lie outside it.
struct Line {
  Expr coordinate;
  Scalar exists, weight;
  Scalar slope;  // of the weight, by the grid's value
};

// cuDNN's operators have no settings: they are bilinear, with zeros outside and aligned corners.
class Sampler {
 public:
  Sampler(Builder& b, bool is_backward)
      : b_(b),
        is_backward_(is_backward),
        image_(b.tensor(b.has("input") ? "input" : "self")),
        grid_(b.tensor("grid")),
        mode_(b.has("input") ? b.integer("interpolation_mode") : kBilinearSampling),
        padding_(b.has("input") ? b.integer("padding_mode") : kZerosOutside),
        aligns_corners_(!b.has("input") || b.flag("align_corners")),
        sizes_(is_backward ? b.tensor("grad_output").sizes : b.result_type().sizes) {
    if ((mode_ != kBilinearSampling && mode_ != kNearestSampling) ||
        (padding_ != kZerosOutside && padding_ != kBorderOutside)) {
      throw Unsupported("it is bicubic, or reflects");
    }
    if (!is_float(image_.dtype) || grid_.dtype != image_.dtype || image_.rank() != 4 ||
        grid_.rank() != 4 || sizes_.size() != 4)
      throw Unsupported("it takes an image and a grid of one floating-point type");
    b.require_shape("grid", grid_.sizes, {image_.sizes[0], sizes_[2], sizes_[3], 2});
  }

  void forward() const {
    b_.define([&](Point& p) {
      return sum_over_corners(p, [&](const Line& row, const Line& column) {
        const Scalar exists = row.exists & column.exists, weight = row.weight * column.weight;
        // A position that is not finite gives 0 on CUDA, and NaN on the CPU.
        return b_.device().is_host() ? where(exists, pixel(p, row, column), 0) * weight
                                     : where(exists, pixel(p, row, column) * weight, 0);
      });
    });
  }

  void backward() const {
    if (!b_.lowers_as_for_cuda()) throw Unsupported("PyTorch's kernel is faster here");
    if (b_.options().deterministic)
      throw Unsupported("the order of its sums would not be deterministic");
    const Tensor grad = b_.tensor("grad_output");
    if (b_.wants(0)) define_image_gradient(grad);
    if (b_.wants(1)) define_grid_gradient(grad);
  }

 private:
  std::vector<Line> lines_around(Point& p, int component) const {
    const Expr& size = image_.sizes[3 - component];
    const Scalar given = p.at(grid_, {p[0], p[2], p[3], component});
    const Scalar extent = p.value_of(size, given.dtype());
    Scalar slope = (aligns_corners_ ? extent - 1 : extent) * 0.5;
    Scalar position =
        aligns_corners_ ? (given + 1) * slope : fma(given + 1, slope, slope.like(-0.5));
    if (padding_ == kBorderOutside) {
      slope = where((position > 0) & (position < extent - 1), slope, 0);
      // A NaN goes to the first pixel, but gives it no gradient.
      const Scalar bounded = minimum(position, extent - 1);
      position = is_backward_ ? where(position <= 0, 0, bounded) : where(position > 0, bounded, 0);
    }
    const auto line = [&](Scalar whole, Scalar weight, Scalar change) {
      const Scalar exists = (whole >= 0) & (whole < extent);
      return Line{p.coordinate(where(exists, whole, 0).to(DType::I32), size), exists, weight,
                  change};
    };
    if (mode_ == kNearestSampling)
      return {line(apply(OpKind::Rint, position), position.like(1), position.like(0))};
    const Scalar below = floor(position), past = position - below;
    return {line(below, 1 - past, -slope), line(below + 1, past, slope)};
  }

  Scalar pixel(Point& p, const Line& row, const Line& column) const {
    return p.at(image_, {p[0], p[1], row.coordinate, column.coordinate});
  }

  Scalar sum_over_corners(Point& p,
                          const std::function<Scalar(const Line&, const Line&)>& term) const {
    const std::vector<Line> columns = lines_around(p, 0);
    Scalar sum;
    for (const Line& row : lines_around(p, 1)) {
      for (const Line& column : columns)
        sum = sum.id() == kNoOp ? term(row, column) : sum + term(row, column);
    }
    return sum;
  }

  void define_image_gradient(const Tensor& grad) const {
    const Tensor sums = zeros_for_sums(b_, computed(image_.dtype), image_.sizes);
    b_.scatter(sizes_, [&](Point& p) {
      const std::vector<Line> columns = lines_around(p, 0);
      for (const Line& row : lines_around(p, 1)) {
        for (const Line& column : columns) {
          p.accumulate_on_zeros(sums, {p[0], p[1], row.coordinate, column.coordinate},
                                p(grad) * (row.weight * column.weight), row.exists & column.exists);
        }
      }
    });
    const TensorType& type = b_.result_type(0);
    if (sums.dtype == type.dtype && same_layout(sums, type)) return b_.set_result(0, sums);
    b_.define(0, [&](Point& p) { return p(sums); });
  }

  void define_grid_gradient(const Tensor& grad) const {
    if (mode_ == kNearestSampling)
      return void(b_.define(1, [&](Point& p) { return p.constant(grid_.dtype, 0); }));
    const auto along = [&](bool is_across) {
      return reduce(b_, Reducer::Sum, grid_.dtype, sizes_, {1}, [&](Point& p) {
        return sum_over_corners(p, [&](const Line& row, const Line& column) {
          const Scalar slope = is_across ? column.slope * row.weight : row.slope * column.weight;
          return where(row.exists & column.exists, pixel(p, row, column) * p(grad) * slope, 0);
        });
      });
    };
    const Tensor across = along(true), down = along(false);
    b_.define(1, [&](Point& p) {
      const Shape index{p[0], 0, p[1], p[2]};
      return where(p.nonnegative(-p[3]), p.at(across, index), p.at(down, index));
    });
  }

  Builder& b_;
  bool is_backward_;
  Tensor image_, grid_;
  int64_t mode_, padding_;
  bool aligns_corners_;
  Shape sizes_;  // of the samples
};

}  // namespace

void add_grid_sampling(Registry& r) {
  r.add_discontinuous("grid_sampler_2d cudnn_grid_sampler",
                      [](Builder& b) { Sampler(b, false).forward(); });
  r.add_discontinuous("grid_sampler_2d_backward cudnn_grid_sampler_backward",
                      [](Builder& b) { Sampler(b, true).backward(); });
}

}  // namespace ferrite
