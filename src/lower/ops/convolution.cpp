// Convolutions over groups of a few channels, such as depthwise ones and filters of an image. They
// gain more from fusion, and from staying as they lie, than from a library.
#include "ir/convolution.h"

#include "ir/layout.h"
#include "lower/reduce.h"
#include "lower/registry.h"
#include "lower/sliding.h"
#include "sym/polynomial.h"

namespace ferrite {
namespace {

constexpr int kMostTaps = 32;        // of a sequence
constexpr int kMostInlinedTaps = 8;  // each of which computes its element of a sequence anew
constexpr int kLargestChannelsLastWindow = 49;
// A larger window is summed a row at a time, in a loop.
constexpr int kLargestUnrolledWindow = 9;
constexpr int kMostUnrolledTaps = 36;  // of all the channels of a group

// A sequence is taken for an image of one row.
class ThinConvolution {
 public:
  explicit ThinConvolution(Builder& b) : b_(b) {
    const std::optional<Convolution> convolution = Convolution::of(b.node(), b.graph());
    if (!convolution ||
        !convolution->has_thin_groups(b.graph(), b.lowers_as_for_cuda() ? kThinGroup : 1) ||
        convolution->stride.size() > 2)
      throw Unsupported("its groups have many channels");
    is_sequence_ = convolution->stride.size() == 1;
    weight_ = as_image(b.tensor("weight"));
    inputs_ = weight_.sizes[1];
    results_ = *exact_quotient(weight_.sizes[0], convolution->groups);
    const auto sliding = [&](const Expr& size, size_t dim) {
      return Sliding{static_cast<int>(size.constant()),
                     static_cast<int>(convolution->stride[dim].constant()),
                     convolution->padding[dim], convolution->dilation[dim]};
    };
    if (!is_sequence_) down_ = sliding(weight_.sizes[2], 0);
    across_ = sliding(weight_.sizes[3], is_sequence_ ? 0 : 1);
    const bool is_cuda = b.device().type == "cuda";
    const Tensor input = b.tensor("input");
    const bool has_planes = convolution->filters_planes(b.graph());
    is_channels_last_ = !has_planes && input.rank() == 4 && input.strides[1] == 1;
    const bool pays =
        is_sequence_
            ? (is_cuda || (convolution->groups != 1 && convolution->has_unit_strides())) &&
                  across_.size <= (is_cuda || b.device().is_host() ? kMostTaps : kMostInlinedTaps)
            : has_planes || (is_cuda && is_channels_last_ && convolution->is_depthwise(b.graph()) &&
                             window() <= kLargestChannelsLastWindow);
    if (!pays && !b.is_enabled())
      throw Unsupported("the library is faster for its window and layout");
  }

  void forward() const {
    const Tensor sum = filtered(windowed("input"), as_image(b_.result_type()).sizes, false);
    b_.define([&](Point& p) {
      return b_.has("bias") ? p(sum) + p.at(b_.tensor("bias"), {p[1]}) : p(sum);
    });
  }

  void backward() const {
    const Tensor grad = windowed("grad_output");
    if (b_.wants(0)) {
      const Tensor sum = filtered(grad, as_image(b_.result_type(0)).sizes, true);
      b_.define(0, [&](Point& p) { return p(sum); });
    }
    if (b_.wants(1)) define_weight_gradient(grad);
    if (!b_.wants(2)) return;
    const Tensor sum = reduce(b_, Reducer::Sum, grad.dtype, grad.sizes, {0, 2, 3},
                              [&](Point& p) { return p(grad); });
    b_.define(2, [&](Point& p) { return p.at(sum, {0, p[0], 0, 0}); });
  }

 private:
  int window() const { return down_.size * across_.size; }

  Tensor as_image(const Tensor& x) const { return is_sequence_ ? unsqueezed(x, {2}) : x; }
  Tensor as_image(const TensorType& type) const { return as_image(Tensor{type}); }

  Tensor stored_copy(const Tensor& x, const Shape& strides) const {
    Tensor stored = b_.allocate({x.dtype, x.device, x.sizes, strides});
    b_.loop(x.sizes, {}, [&](Point& p) { p.store(stored, p.index(), p(x)); });
    return stored;
  }

  // A pixel is read by too many taps for each to compute it, or to fetch it from afar.
  Tensor windowed(std::string_view name) const {
    const Tensor x = as_image(b_.tensor(name));
    if (is_sequence_ && window() <= kMostInlinedTaps) return x;
    if (x.strides[is_channels_last_ ? 1 : 3] == 1) {
      b_.keep_stored(x);
      return x;
    }
    return stored_copy(
        x, is_channels_last_ ? channels_last_strides(x.sizes) : contiguous_strides(x.sizes));
  }

  // The weight's strides, if its channels lay as the image's do.
  Shape weight_strides() const {
    const Expr& channels = weight_.sizes[0];
    if (!is_channels_last_) return contiguous_strides(weight_.sizes);
    return {1, channels * window(), channels * across_.size, channels};
  }

  // The input's channel that a result's channel reads as the `member` of its group.
  Expr input_channel(const Expr& result, const Expr& member) const {
    return floor_div(result, results_) * inputs_ + member;
  }

  static Scalar or_zero(Point& p, const Tensor& x, const Shape& index, Scalar mask) {
    const Scalar exists = p.within(index[2], x.sizes[2]) & p.within(index[3], x.sizes[3]) & mask;
    return where(exists, p.at(x, index, exists), 0);
  }

  Tensor filtered(const Tensor& image, Shape sizes, bool is_backward) const {
    const Tensor weights = is_channels_last_ ? stored_copy(weight_, weight_strides()) : weight_;
    const int columns = across_.taps(is_backward);
    const auto row_of_taps = [&](Point& p) {
      const Sliding::Tap y = down_.tap(p[2], p[4], is_backward);
      const Expr result = is_backward ? floor_div(p[1], inputs_) * results_ + p[5] : p[1];
      const Expr member = is_backward ? mod(p[1], inputs_) : p[5];
      const Expr channel = is_backward ? result : input_channel(result, member);
      Scalar sum;
      for (int column = 0; column < columns; ++column) {
        const Sliding::Tap x = across_.tap(p[3], column, is_backward);
        const Scalar is_met = p.within(y.place, down_.size) & p.within(x.place, across_.size);
        const Scalar pixel = or_zero(p, image, {p[0], channel, y.element, x.element}, is_met);
        const Scalar weight = or_zero(p, weights, {result, member, y.place, x.place}, {});
        sum = column == 0 ? pixel * weight : fma(pixel, weight, sum);
      }
      return sum;
    };
    sizes.emplace_back(down_.taps(is_backward));
    sizes.push_back(is_backward ? results_ : inputs_);
    const auto unrolled =
        static_cast<int>(std::max(kLargestUnrolledWindow / columns, 1) * sizes.back().constant());
    const Tensor sum = reduce(b_, Reducer::Sum, image.dtype, sizes, {4, 5}, row_of_taps,
                              columns * unrolled <= kMostUnrolledTaps ? unrolled : 1);
    return squeezed(sum, is_sequence_ ? Dims{2, 4, 5} : Dims{4, 5});
  }

  // One sweep sums all the taps of a small window, or else those of one row.
  void define_weight_gradient(const Tensor& grad) const {
    const Tensor x = windowed("input");
    const int rows = window() <= kLargestUnrolledWindow ? down_.size : 1;
    const Tensor sums = b_.allocate({computed(x.dtype), x.device, weight_.sizes, weight_strides()});
    Shape sizes = grad.sizes;
    sizes.insert(sizes.end(), {down_.size / rows, inputs_});
    b_.loop(sizes, {0, 2, 3}, [&](Point& p) {
      const Scalar factor = p.at(grad, {p[0], p[1], p[2], p[3]});
      for (int tap = 0; tap < rows * across_.size; ++tap) {
        const Sliding::Tap down = down_.tap(p[2], p[4] + tap / across_.size, false);
        const Sliding::Tap across = across_.tap(p[3], tap % across_.size, false);
        const Scalar pixel =
            or_zero(p, x, {p[0], input_channel(p[1], p[5]), down.element, across.element}, {});
        p.store(sums, {p[1], p[5], down.place, across.place},
                add_reduce(p, Reducer::Sum, factor * pixel));
      }
    });
    b_.define(1, [&](Point& p) { return p(is_sequence_ ? squeezed(sums, {2}) : sums); });
  }

  Builder& b_;
  bool is_sequence_, is_channels_last_;
  Tensor weight_;
  Expr inputs_, results_;  // channels in a group
  Sliding down_, across_;
};

}  // namespace

void add_convolution(Registry& r) {
  r.add_seldom("convolution", [](Builder& b) { ThinConvolution(b).forward(); });
  r.add_seldom("convolution_backward", [](Builder& b) { ThinConvolution(b).backward(); });
}

}  // namespace ferrite
