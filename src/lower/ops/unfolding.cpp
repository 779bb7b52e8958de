// Windows that are laid out side by side, and summed back. Each element gathers its sum.
#include "lower/reduce.h"
#include "lower/registry.h"
#include "lower/sliding.h"
#include "sym/substitute.h"

namespace ferrite {
namespace {

constexpr int kMostUnrolledWindows = 32;  // over one element

// The windows of an image, whose last two sizes are given.
class Patches {
 public:
  Patches(const Builder& b, const Shape& image) : channels_(static_cast<int>(image.size()) - 3) {
    if (!is_float(b.tensor("self").dtype)) throw Unsupported("its input is not floating-point");
    for (const int side : {0, 1}) {
      const auto setting = [&](std::string_view name) {
        const std::vector<int64_t> values = b.integers(name);
        if (values.size() != 2) throw Unsupported("a setting is not a pair");
        return static_cast<int>(values[side]);
      };
      const Sliding& window = windows_[side] = {setting("kernel_size"), setting("stride"),
                                                setting("padding"), setting("dilation")};
      const Expr reach = (window.size - 1) * window.dilation + 1;
      counts_[side] =
          floor_div(image[channels_ + 1 + side] + 2 * window.padding - reach, window.stride) + 1;
    }
  }

  void unfold(Builder& b) const {
    const Tensor image = b.tensor("self");
    b.define([&](Point& p) {
      const Shape row{image.sizes[channels_], windows_[0].size, windows_[1].size};
      const Shape tap = delinearize(p[channels_], row), at = delinearize(p[channels_ + 1], counts_);
      Shape index(p.index().begin(), p.index().begin() + channels_);
      index.push_back(tap[0]);
      Scalar exists;
      for (const int side : {0, 1}) {
        index.push_back(windows_[side].tap(at[side], tap[side + 1], false).element);
        exists = exists & p.within(index.back(), image.sizes[channels_ + 1 + side]);
      }
      return where(exists, p.at(image, index, exists), 0);
    });
  }

  void fold(Builder& b) const {
    const Tensor patches = b.tensor("self");
    Shape sizes = b.result_type().sizes;
    Shape expected(sizes.begin(), sizes.end() - 1);
    expected[channels_] = sizes[channels_] * windows_[0].size * windows_[1].size;
    expected.back() = product(counts_);
    b.require_shape("self", patches.sizes, expected);
    for (const Sliding& window : windows_) {
      if (window.stride != 1 && window.dilation != 1) throw Unsupported("it strides and dilates");
      sizes.emplace_back(window.taps(true));
    }
    const auto term = [&](Point& p) {
      Shape index(p.index().begin(), p.index().begin() + channels_ + 1);
      index.emplace_back(0);
      Scalar exists;
      for (const int side : {0, 1}) {
        const Sliding& window = windows_[side];
        const auto [element, place] =
            window.tap(p[channels_ + 1 + side], p[channels_ + 3 + side], true);
        exists = exists & p.within(element, counts_[side]) & p.within(place, window.size);
        index[channels_] = index[channels_] * window.size + place;
        index.back() = index.back() * counts_[side] + element;
      }
      return where(exists, p.at(patches, index, exists), 0);
    };
    const Dims taps{channels_ + 3, channels_ + 4};
    const Tensor sum =
        reduce(b, Reducer::Sum, patches.dtype, sizes, taps, term, kMostUnrolledWindows);
    b.define([&](Point& p) { return p(squeezed(sum, taps)); });
  }

 private:
  int channels_;  // their dimension
  std::array<Sliding, 2> windows_;
  std::array<Expr, 2> counts_;
};

void unfold_backward(Builder& b) {
  const Tensor grad = b.tensor("grad_in");
  Shape sizes = b.result_type().sizes;
  const int rank = b.result_type().rank(), dim = b.dim("dim", rank);
  const Sliding window{static_cast<int>(b.integer("size")), static_cast<int>(b.integer("step"))};
  if (rank == 0 || grad.elements() == 0 || window.stride < 1)
    throw Unsupported("it has no windows");
  Shape expected = sizes;
  expected[dim] = floor_div(sizes[dim] - window.size, window.stride) + 1;
  expected.emplace_back(window.size);
  b.require_shape("grad_in", grad.sizes, expected);
  sizes.emplace_back(window.taps(true));
  const auto term = [&](Point& p) {
    const auto [element, place] = window.tap(p[dim], p[rank], true);
    const Scalar exists = p.within(element, grad.sizes[dim]) & p.within(place, window.size);
    Shape index = p.with(dim, element);
    index.back() = place;
    return where(exists, p.at(grad, index, exists), 0);
  };
  const Tensor sum = reduce(b, Reducer::Sum, grad.dtype, sizes, {rank}, term, kMostUnrolledWindows);
  b.define([&](Point& p) { return p(squeezed(sum, {rank})); });
}

}  // namespace

void add_unfolding(Registry& r) {
  r.add("im2col", [](Builder& b) { Patches(b, b.tensor("self").sizes).unfold(b); });
  r.add("col2im", [](Builder& b) { Patches(b, b.result_type().sizes).fold(b); });
  r.add("unfold_backward", unfold_backward);
}

}  // namespace ferrite
