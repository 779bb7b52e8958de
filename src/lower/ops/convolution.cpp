// Depthwise convolutions of a sequence with a few taps, and of an image that is not channels-last.
// They gain more from fusion, and from staying as they lie, than from a library.
#include "ir/convolution.h"

#include "lower/reduce.h"
#include "lower/registry.h"

namespace ferrite {
namespace {

constexpr int kMostTaps = 8;  // of a sequence
// A larger window is summed a row at a time, in a loop.
constexpr int kLargestUnrolledWindow = 9;

// A sequence is taken for an image of one row.
class Depthwise {
 public:
  explicit Depthwise(Builder& b) : b_(b) {
    const std::optional<Convolution> convolution = Convolution::of(b.node(), b.graph());
    const Tensor weight = b.tensor("weight");
    is_sequence_ = weight.rank() == 3;
    const auto is_short = [&] {
      return is_sequence_ && convolution->filters_channels(b.graph()) && convolution->groups != 1 &&
             weight.sizes[2].constant() <= kMostTaps;
    };
    if (!convolution || (!is_short() && !convolution->filters_planes(b.graph())))
      throw Unsupported("it is no depthwise convolution of a sequence or of planes");
    weight_ = as_image(weight);
    padding_ = {is_sequence_ ? 0 : convolution->padding[0], convolution->padding.back()};
    dilation_ = {convolution->dilation[0], convolution->dilation.back()};
  }

  void forward() const {
    const Tensor sum = filtered(windowed("input"), as_image(b_.result_type()).sizes, 1);
    b_.define([&](Point& p) {
      return b_.has("bias") ? p(sum) + p.at(b_.tensor("bias"), {p[1]}) : p(sum);
    });
  }

  void backward() const {
    const Tensor grad = windowed("grad_output");
    if (b_.wants(0)) {
      const Tensor sum = filtered(grad, as_image(b_.result_type(0)).sizes, -1);
      b_.define(0, [&](Point& p) { return p(sum); });
    }
    if (b_.wants(1)) define_weight_gradient(grad);
    if (!b_.wants(2)) return;
    const Tensor sum = reduce(b_, Reducer::Sum, grad.dtype, grad.sizes, {0, 2, 3},
                              [&](Point& p) { return p(grad); });
    b_.define(2, [&](Point& p) { return p.at(sum, {0, p[0], 0, 0}); });
  }

 private:
  int height() const { return static_cast<int>(weight_.sizes[2].constant()); }
  int width() const { return static_cast<int>(weight_.sizes[3].constant()); }

  Tensor as_image(const Tensor& x) const { return is_sequence_ ? unsqueezed(x, {2}) : x; }
  Tensor as_image(const TensorType& type) const { return as_image(Tensor{type}); }

  // An image's pixel is read by too many taps for each to compute it.
  Tensor windowed(std::string_view name) const {
    const Tensor x = b_.tensor(name);
    if (is_sequence_ || (b_.layout_if_defined(x.buffer) == nullptr && x.strides[3] == 1))
      return as_image(x);
    Tensor stored = b_.allocate(x.dtype, x.sizes);
    b_.loop(x.sizes, {}, [&](Point& p) { p.store(stored, p.index(), p(x)); });
    return stored;
  }

  // The pixel under a tap of the point's window, or with `direction` -1, whose tap it is under.
  Scalar under_tap(Point& p, const Tensor& image, const Expr& row, int column,
                   int direction) const {
    const Expr y = p[2] + (dilation_[0] * row - padding_[0]) * direction;
    const Expr x = p[3] + (dilation_[1] * column - padding_[1]) * direction;
    const Scalar exists = p.within(y, image.sizes[2]) & p.within(x, image.sizes[3]);
    return where(exists, p.at(image, {p[0], p[1], y, x}, exists), 0);
  }

  Tensor filtered(const Tensor& image, Shape sizes, int direction) const {
    const auto row_of_taps = [&](Point& p) {
      Scalar sum;
      for (int column = 0; column < width(); ++column) {
        const Scalar pixel = under_tap(p, image, p[4], column, direction);
        const Scalar weight = p.at(weight_, {p[1], 0, p[4], column});
        sum = column == 0 ? pixel * weight : fma(pixel, weight, sum);
      }
      return sum;
    };
    sizes.emplace_back(height());
    const int unrolled = std::max(kLargestUnrolledWindow / width(), 1);
    const Tensor sum = reduce(b_, Reducer::Sum, image.dtype, sizes, {4}, row_of_taps, unrolled);
    return squeezed(sum, is_sequence_ ? Dims{2, 4} : Dims{4});
  }

  void define_weight_gradient(const Tensor& grad) const {
    const Tensor x = windowed("input");
    Shape sizes = grad.sizes;
    sizes.emplace_back(height());
    std::vector<Tensor> sums;  // apart, so that fusion takes them all in one sweep
    for (int column = 0; column < width(); ++column) {
      sums.push_back(reduce(b_, Reducer::Sum, x.dtype, sizes, {0, 2, 3}, [&](Point& p) {
        return p.at(grad, {p[0], p[1], p[2], p[3]}) * under_tap(p, x, p[4], column, 1);
      }));
    }
    b_.define(1, [&](Point& p) {
      const Shape index{0, p[0], 0, 0, is_sequence_ ? 0 : p[2]};
      Scalar value = p.at(sums[0], index);
      for (int column = 1; column < width(); ++column)
        value = where(p.nonnegative(p.index().back() - column), p.at(sums[column], index), value);
      return value;
    });
  }

  Builder& b_;
  bool is_sequence_;
  Tensor weight_;
  Shape padding_, dilation_;
};

}  // namespace

void add_convolution(Registry& r) {
  r.add_seldom("convolution", [](Builder& b) { Depthwise(b).forward(); });
  r.add_seldom("convolution_backward", [](Builder& b) { Depthwise(b).backward(); });
}

}  // namespace ferrite
