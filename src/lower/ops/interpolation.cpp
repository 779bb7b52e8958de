// Nearest, linear and cubic resizing, one dimension after another. The backward gathers too.
#include <algorithm>
#include <cmath>

#include "ir/layout.h"
#include "lower/reduce.h"
#include "lower/registry.h"
#include "support/text.h"

namespace ferrite {
namespace {

constexpr int kUnrolledShares = 12;

// How one dimension is resized. Positions are computed in floats, with the roundings of eager's.
class Resized {
 public:
  struct Tap {
    Scalar input, weight;
  };

  Resized(const Builder& b, int64_t inputs, int64_t outputs, const Argument& given, DType dtype)
      : inputs_(inputs),
        outputs_(outputs),
        is_nearest_(is_named(b, "nearest")),
        is_cubic_(is_named(b, "cubic")),
        dtype_(is_nearest_ ? DType::F32 : computed(dtype)),
        margin_(b.flag("align_corners") || (is_nearest_ && !is_named(b, "exact")) ? 0 : 0.5) {
    const auto* factor = given.as<double>();
    if (factor == nullptr && !given.is_none()) throw Unsupported("its scale is symbolic");
    const auto ratio = [](int64_t a, int64_t b) {
      return b == 0 ? 0 : static_cast<double>(a) / static_cast<double>(b);
    };
    scale_ = b.flag("align_corners")            ? ratio(inputs - 1, outputs - 1)
             : factor != nullptr && *factor > 0 ? 1 / *factor
                                                : ratio(inputs, outputs);
  }

  int64_t inputs() const { return inputs_; }
  int64_t outputs() const { return outputs_; }
  int tap_count() const { return is_cubic_ ? 4 : is_nearest_ ? 1 : 2; }

  // How many outputs in a row are copies of each input, if that is all that it does; else 0.
  int64_t repeats() const {
    if (!is_nearest_ || outputs_ % inputs_ != 0) return 0;
    const int64_t count = outputs_ / inputs_;
    for (int64_t output = 0; output < outputs_; ++output) {
      if (std::min(whole_part<float>(output), inputs_ - 1) != output / count) return 0;
    }
    return count;
  }

  std::vector<Tap> taps_of(Point& p, const Expr& output) const {
    Scalar position = p.value_of(output, dtype_) + margin_;
    position = apply(OpKind::Fma, position, position.like(scale_), position.like(shift()));
    if (!is_cubic_) position = maximum(position, position.like(0));
    const Scalar whole = floor(position), t = position - whole;
    std::vector<Scalar> weights{1 - t, t};
    if (is_nearest_) weights = {t.like(1)};
    if (is_cubic_)
      weights = {far_weight(t + 1), near_weight(t), near_weight(1 - t), far_weight(2 - t)};
    std::vector<Tap> taps;
    for (const Scalar weight : weights) {
      const Scalar input = whole.to(DType::I32) + static_cast<double>(std::ssize(taps) - reach());
      const Scalar last = input.like(static_cast<double>(inputs_ - 1));
      taps.push_back({minimum(maximum(input, input.like(0)), last), weight});
    }
    return taps;
  }

  // The outputs with a tap on input i are among the `count` from i * outputs / inputs + lead.
  struct Readers {
    int64_t lead = 0, count = 0;
  };

  Readers readers() const {
    int64_t low = kNoUpperBound, high = kNoLowerBound;
    for (int64_t output = 0; output < outputs_; ++output) {
      const int64_t first =
          dtype_ == DType::F32 ? whole_part<float>(output) : whole_part<double>(output);
      for (int tap = 0; tap < tap_count(); ++tap) {
        const int64_t input = std::clamp<int64_t>(first + tap - reach(), 0, inputs_ - 1);
        low = std::min(low, output - input * outputs_ / inputs_);
        high = std::max(high, output - input * outputs_ / inputs_);
      }
    }
    return {low, high - low + 1};
  }

 private:
  // Keys's cubic convolution kernel, at a distance under 1 and under 2.
  static constexpr double kSlope = -0.75;
  static Scalar near_weight(Scalar x) { return ((kSlope + 2) * x - (kSlope + 3)) * x * x + 1; }
  static Scalar far_weight(Scalar x) {
    return ((kSlope * x - 5 * kSlope) * x + 8 * kSlope) * x - 4 * kSlope;
  }

  static bool is_named(const Builder& b, const char* part) {
    return b.node().op.find(part) != std::string::npos;
  }

  double shift() const { return is_nearest_ ? 0 : -margin_; }
  int reach() const { return is_cubic_ ? 1 : 0; }

  // As `taps_of` finds it.
  template <typename Real>
  int64_t whole_part(int64_t output) const {
    const auto margin = static_cast<Real>(margin_);
    const Real position = std::fma(static_cast<Real>(output) + margin, static_cast<Real>(scale_),
                                   static_cast<Real>(shift()));
    return static_cast<int64_t>(std::floor(is_cubic_ ? position : std::max<Real>(position, 0)));
  }

  int64_t inputs_, outputs_;
  bool is_nearest_, is_cubic_;
  DType dtype_;
  double margin_, scale_;
};

// The resized dimensions, which follow the batch and the channels.
std::vector<Resized> resized_dims(const Builder& b, const TensorType& input,
                                  const TensorType& output) {
  if (!is_float(input.dtype) || input.dtype != output.dtype || input.elements() == 0 ||
      output.elements() == 0)
    throw Unsupported("it has no floats to resize");
  static constexpr std::array kScales{"scales_d", "scales_h", "scales_w"};
  const int rank = input.rank();
  std::vector<Resized> dims;
  for (int dim = 2; dim < rank; ++dim) {
    if (!input.sizes[dim].is_constant() || !output.sizes[dim].is_constant())
      throw Unsupported("its sizes are symbolic");
    const Argument& scale = b.node()[rank == 3 ? "scales" : kScales[kScales.size() + dim - rank]];
    dims.emplace_back(b, input.sizes[dim].constant(), output.sizes[dim].constant(), scale,
                      input.dtype);
  }
  return dims;
}

// What a pass gives: `source` with one size changed, laid out as the operator's result is.
TensorType after_pass(const Builder& b, const Tensor& source, int dim, int64_t size) {
  TensorType type{computed(source.dtype), source.device, source.sizes, source.sizes};
  type.sizes[dim] = size;
  type.strides = contiguous_strides(type.sizes);
  if (type.rank() == 4 && is_channels_last(b.result_type()))
    type.strides = channels_last_strides(type.sizes);
  return type;
}

Tensor resize_dim(Builder& b, const Tensor& x, int dim, const Resized& resized) {
  if (const int64_t repeats = resized.repeats()) {
    return b.map(after_pass(b, x, dim, resized.outputs()),
                 [&](Point& p) { return p.at(x, p.with(dim, floor_div(p[dim], repeats))); });
  }
  const Shape sizes{resized.tap_count(), resized.outputs()};
  const Tensor inputs = b.allocate(DType::I32, sizes),
               weights = b.allocate(computed(x.dtype), sizes);
  b.loop({resized.outputs()}, {}, [&](Point& p) {
    int tap = 0;
    for (const auto& [input, weight] : resized.taps_of(p, p[0])) {
      p.store(inputs, {tap, p[0]}, input);
      p.store(weights, {tap++, p[0]}, weight);
    }
  });
  return b.map(after_pass(b, x, dim, resized.outputs()), [&](Point& p) {
    Scalar sum;
    for (int tap = 0; tap < resized.tap_count(); ++tap) {
      const Expr input = p.coordinate(p.at(inputs, {tap, p[dim]}), resized.inputs());
      const Scalar value = p.at(x, p.with(dim, input)), weight = p.at(weights, {tap, p[dim]});
      sum = tap == 0 ? value * weight : fma(value, weight, sum);
    }
    return sum;
  });
}

Tensor gather_shares(Builder& b, const Tensor& grad, int dim, const Resized& resized) {
  const Resized::Readers readers = resized.readers();
  const auto reader = [&](const Expr& input, const Expr& number) {
    return floor_div(input * resized.outputs(), resized.inputs()) + readers.lead + number;
  };
  // A weight of 0 would pass on a NaN, so an output with no tap on the input has an infinite one.
  const Tensor weights = b.allocate(computed(grad.dtype), {readers.count, resized.inputs()});
  b.loop(weights.sizes, {}, [&](Point& p) {
    const Expr output = reader(p[1], p[0]);
    Scalar sum = p.constant(weights.dtype, 0), is_read = p.constant(DType::Bool, 0);
    for (const auto& [input, weight] : resized.taps_of(p, output)) {
      const Scalar hits = equal(input, p.value_of(p[1], DType::I32));
      sum = sum + where(hits, weight.to(weights.dtype), 0);
      is_read = is_read | hits;
    }
    p.store(weights, p.index(),
            where(is_read & p.within(output, resized.outputs()), sum, HUGE_VAL));
  });
  const TensorType type = after_pass(b, grad, dim, resized.inputs());
  const bool repeats = resized.repeats() > 0;
  const auto share = [&](Point& p, const Expr& number) {
    Shape index(p.index().begin(), p.index().begin() + type.rank());
    index[dim] = reader(p[dim], number);
    if (repeats) return p.at(grad, index);
    const Scalar weight = p.at(weights, {number, p[dim]});
    const Scalar value = p.at(grad, index, p.within(index[dim], resized.outputs()));
    return where(weight < HUGE_VAL, value * weight, 0);
  };
  if (readers.count <= kUnrolledShares) {
    return b.map(type, [&](Point& p) {
      Scalar sum = p.constant(type.dtype, 0);
      for (int64_t number = 0; number < readers.count; ++number) sum = sum + share(p, number);
      return sum;
    });
  }
  Shape sizes = type.sizes;
  sizes.emplace_back(readers.count);
  const auto element = [&](Point& p) { return share(p, p.index().back()); };
  return squeezed(reduce(b, Reducer::Sum, type.dtype, sizes, {type.rank()}, element),
                  {type.rank()});
}

// The last dimension takes gathers of single elements, so it is resized where the image is small.
void interpolate(Builder& b) {
  Tensor x = b.tensor("self");
  const std::vector<Resized> dims = resized_dims(b, x, b.result_type());
  const bool copies = x.sizes == b.result_type().sizes;
  for (int dim = x.rank(); !copies && dim-- > 2;) x = resize_dim(b, x, dim, dims[dim - 2]);
  b.define([&](Point& p) { return p(x); });
}

void interpolate_backward(Builder& b) {
  Tensor grad = b.tensor("grad_output");
  Shape expected = b.sizes("input_size");
  const Shape outputs = b.sizes("output_size");
  std::ranges::copy(outputs, expected.end() - std::ssize(outputs));
  b.require_shape("grad_output", grad.sizes, expected);
  const std::vector<Resized> dims = resized_dims(b, b.result_type(), grad);
  const bool copies = grad.sizes == b.result_type().sizes;
  for (int dim = 2; !copies && dim < grad.rank(); ++dim)
    grad = gather_shares(b, grad, dim, dims[dim - 2]);
  b.define([&](Point& p) { return p(grad); });
}

}  // namespace

void add_interpolation(Registry& r) {
  for (const char* kind :
       {"upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d",
        "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d",
        "_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"}) {
    r.add(kind, interpolate);
    r.add(cat(kind, "_backward"), interpolate_backward);
  }
}

}  // namespace ferrite
