// Operators that make a tensor from numbers.
#include <cmath>

#include "lower/registry.h"

namespace ferrite {
namespace {

Lowering unpinned(const Lowering& lowering) {
  return [lowering](Builder& b) {
    if (b.flag("pin_memory")) throw Unsupported("its result is in pinned memory");
    lowering(b);
  };
}

Lowering filled_with(double value) {
  return unpinned([value](Builder& b) {
    b.define([&](Point& p) { return p.constant(b.result_type().dtype, value); });
  });
}

Lowering filled_with(const char* argument) {
  return unpinned([argument](Builder& b) {
    b.define([&](Point& p) { return p.fitting(argument, b.result_type().dtype); });
  });
}

// A half type takes a number that is too large for it as an infinity.
void scalar_tensor(Builder& b) {
  const DType dtype = b.result_type().dtype;
  b.define(
      [&](Point& p) { return is_half(dtype) ? p.exactly("s", dtype) : p.fitting("s", dtype); });
}

void arange(Builder& b) {
  const DType dtype = b.result_type().dtype;
  // Wide, and in scalar arithmetic rather than an index, which may be narrowed to 32 bits.
  const DType wide = is_float(dtype) ? DType::F64 : DType::I64;
  b.define([&](Point& p) {
    Scalar value = p.value_of(p[0], wide);
    if (b.has("step")) value = value * p("step", wide);
    if (b.has("start") && b.node()["start"] != Argument{Expr(0)}) value = value + p("start", wide);
    return value.rounded_to(dtype);
  });
}

// As in eager, each half counts from its own end, so that both ends are exact.
void linspace(Builder& b) {
  const DType dtype = b.result_type().dtype;
  if (dtype != DType::F32 && dtype != DType::F64) throw Unsupported("its steps would be rounded");
  const int64_t count = b.integer("steps");
  b.define([&](Point& p) {
    const Scalar start = p.fitting("start", dtype), end = p.fitting("end", dtype);
    if (count == 1) return start;
    const Scalar step = (end - start) / static_cast<double>(count - 1);
    return where(p.nonnegative(count / 2 - 1 - p[0]), fma(step, p.value_of(p[0], dtype), start),
                 fma(-step, p.value_of(count - 1 - p[0], dtype), end));
  });
}

void eye(Builder& b) {
  b.define([](Point& p) { return p.within(p[0] - p[1], 1); });
}

void empty(Builder& b) {
  if (!b.options().deterministic) return b.set_result(0, b.allocate(b.result_type()));
  // As PyTorch fills it.
  const DType dtype = b.result_type().dtype;
  b.define([&](Point& p) {
    return is_float(dtype) ? p.constant(dtype, NAN) : p.value_of(highest_integer(dtype), dtype);
  });
}

}  // namespace

void add_factories(Registry& r) {
  r.add("zeros zeros_like new_zeros zero", filled_with(0.0));
  r.add("ones ones_like new_ones", filled_with(1.0));
  r.add("full full_like new_full", filled_with("fill_value"));
  r.add("fill.Scalar fill.Tensor", filled_with("value"));
  r.add("scalar_tensor", unpinned(scalar_tensor));
  r.add("arange arange.start arange.start_step", unpinned(arange));
  r.add("linspace", unpinned(linspace));
  r.add("eye eye.m", unpinned(eye));
  r.add("empty.memory_format empty_like empty_strided empty_permuted new_empty new_empty_strided",
        unpinned(empty));
}

}  // namespace ferrite
