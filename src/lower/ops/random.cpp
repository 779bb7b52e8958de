// Dropout and other draws, from a counter-based generator inside the kernel.
#include <cmath>
#include <numbers>

#include "lower/ops/pointwise.h"
#include "support/text.h"

namespace ferrite {
namespace {

// Draws have 24 bits, which would show in a double.
Formula draws_for(Builder& b) {
  if (b.has("generator")) throw Unsupported("it has a generator of its own");
  if (b.flag("pin_memory")) throw Unsupported("its result is in pinned memory");
  if (b.result_type().dtype == DType::F64) throw Unsupported("it draws doubles");
  return b.uniform_draws();
}

// A number that PyTorch checks, and that must therefore be known here.
double known_number(const Builder& b, std::string_view name) {
  if (const auto* real = b.node()[name].as<double>()) return *real;
  if (b.node()[name].as<Expr>() != nullptr) return static_cast<double>(b.integer(name));
  throw Unsupported(cat("`", name, "` is known only at run time, and needs checking"));
}

bool is_probability(double p) { return p >= 0 && p <= 1; }

void dropout(Builder& b) {
  if (b.has("train") && !b.flag("train")) throw Unsupported("it is not training");
  const Tensor x = b.tensor("input");
  if (!is_float(x.dtype)) throw Unsupported("its input is not floating-point");
  if (const auto* rate = b.node()["p"].as<double>(); rate != nullptr && !is_probability(*rate)) {
    throw Unsupported("its rate is no probability");
  }
  const Formula draw = b.uniform_draws(1);
  const Tensor kept = b.define(1, [&](Point& p) { return draw(p) >= p("p", DType::F32); });
  b.define([&](Point& p) {
    Scalar scale;
    if (const auto* rate = b.node()["p"].as<double>()) {
      scale = p.constant(x.dtype, *rate == 1 ? 0 : 1 / (1 - *rate));
    } else {
      const Scalar share = 1 - p("p", DType::F64);
      scale = where(equal(share, 0), 0, 1 / share).to(x.dtype);
    }
    return p(x) * where(p(kept), scale, 0);
  });
}

void uniform(Builder& b) {
  const DType dtype = b.result_type().dtype;
  if (b.has("from")) {
    const double low = known_number(b, "from");
    const double high = known_number(b, "to");
    const auto fits = [&](double x) { return std::isfinite(x) && is_in_range(x, dtype); };
    if (low > high || !fits(low) || !fits(high) || !fits(high - low)) {
      throw Unsupported("its range is invalid");
    }
  }
  const Formula draw = draws_for(b);
  b.define([&](Point& p) {
    const Scalar low = b.has("from") ? p("from", dtype) : p.constant(dtype, 0);
    const Scalar high = b.has("to") ? p("to", dtype) : p.constant(dtype, 1);
    // Rounding may reach the excluded end.
    const Scalar value = fma(draw(p), high - low, low).rounded_to(dtype);
    return where(equal(value, high.rounded_to(dtype)), low.rounded_to(dtype), value);
  });
}

// Box and Muller's transform.
Formula normal_draws(Builder& b) {
  return [radius = draws_for(b), angle = draws_for(b)](Point& p) {
    return sqrt(log(1 - radius(p)) * -2) * apply(OpKind::Cos, angle(p) * (2 * std::numbers::pi));
  };
}

void standard_normal(Builder& b) { b.keep_rounding(b.define(normal_draws(b))); }

// A tensor of deviations is left to PyTorch, which checks their signs.
void normal(Builder& b) {
  const DType dtype = b.result_type().dtype;
  if (!(known_number(b, "std") >= 0) || !is_float(dtype))
    throw Unsupported("its deviation or type is invalid");
  const Formula draw = normal_draws(b);
  b.keep_rounding(
      b.define([&](Point& p) { return fma(draw(p), p("std", dtype), p("mean", dtype)); }));
}

// Never 0, as its logarithm is often taken.
void exponential(Builder& b) {
  constexpr double kHalfStep = 0x1p-25;  // of the draws
  const double rate = known_number(b, "lambd");
  if (!(rate > 0) || !is_float(b.result_type().dtype))
    throw Unsupported("its rate or type is invalid");
  const Formula draw = draws_for(b);
  b.keep_rounding(b.define([&](Point& p) {
    p.be_strict();
    const Scalar value = -log(1 - draw(p));
    // The least half is twice that step.
    const double least = b.result_type().dtype == DType::F16 ? 2 * kHalfStep : kHalfStep;
    return maximum(value / rate, value.like(std::max(least, kHalfStep / rate)));
  }));
}

void bernoulli(Builder& b) {
  const double rate = known_number(b, "p");
  if (!is_probability(rate)) throw Unsupported("its rate is no probability");
  const Formula draw = draws_for(b);
  b.define([&](Point& p) { return draw(p) < rate; });
}

Lowering bernoulli_of(const char* rates) {
  return [rates](Builder& b) {
    const Tensor given = b.tensor(rates);
    if (!is_float(given.dtype) || given.dtype == DType::F64)
      throw Unsupported("its rates are not of a float type of at most 32 bits");
    const Formula draw = draws_for(b);
    b.define([&](Point& p) { return draw(p) < p.checked_probability(p(given)); });
  };
}

}  // namespace

void add_random(Registry& r) {
  r.add("native_dropout", dropout);
  r.add("native_dropout_backward", pointwise([](const Operands& x) {
          return x["grad_output"] * where(x.flags("mask"), x["scale"], 0);
        }));
  r.add("rand rand_like uniform", uniform);
  r.add("randn randn_like", standard_normal);
  r.add("normal_functional normal.Tensor_float normal.float_float", normal);
  r.add("exponential", exponential);
  r.add("bernoulli.p", bernoulli);
  r.add_discontinuous("bernoulli", bernoulli_of("self"));
  r.add_discontinuous("bernoulli.Tensor", bernoulli_of("p"));
}

}  // namespace ferrite
