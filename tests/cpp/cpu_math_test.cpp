// The CPU prelude's functions against the C library, on each instruction set of this processor.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <iomanip>
#include <limits>
#include <numbers>
#include <numeric>

#include "cpu_rig.h"
#include "testing/builder.h"

namespace ferrite::testing {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Function {
  OpKind kind;
  double (*exact)(double);
  double ulps;
  double absolute = 0;  // an error this small passes whatever its size in ulps
};

const std::vector<Function> kFunctions{
    {OpKind::Exp, [](double x) { return std::exp(x); }, 1.5},
    {OpKind::Exp2, [](double x) { return std::exp2(x); }, 1.5},
    {OpKind::Expm1, [](double x) { return std::expm1(x); }, 2},
    {OpKind::Log, [](double x) { return std::log(x); }, 1.5},
    {OpKind::Log1p, [](double x) { return std::log1p(x); }, 2},
    {OpKind::Sin, [](double x) { return std::sin(x); }, 2},
    {OpKind::Cos, [](double x) { return std::cos(x); }, 2},
    {OpKind::Tanh, [](double x) { return std::tanh(x); }, 2},
    {OpKind::Tan, [](double x) { return std::tan(x); }, 4},
    {OpKind::Asin, [](double x) { return std::asin(x); }, 4},
    {OpKind::Acos, [](double x) { return std::acos(x); }, 4},
    {OpKind::Atan, [](double x) { return std::atan(x); }, 4},
    {OpKind::Sinh, [](double x) { return std::sinh(x); }, 4},
    {OpKind::Cosh, [](double x) { return std::cosh(x); }, 4},
    {OpKind::Asinh, [](double x) { return std::asinh(x); }, 4},
    {OpKind::Acosh, [](double x) { return std::acosh(x); }, 4},
    {OpKind::Atanh, [](double x) { return std::atanh(x); }, 4},
    {OpKind::Erfc, [](double x) { return std::erfc(x); }, 6},
    {OpKind::Erf, [](double x) { return std::erf(x); }, 1.5},
    {OpKind::NormalCdf, [](double x) { return std::erfc(-x / std::sqrt(2.0)) / 2; }, 0, 1e-7},
    {OpKind::Rsqrt, [](double x) { return 1 / std::sqrt(x); }, 1.5},
    {OpKind::Sqrt, [](double x) { return std::sqrt(x); }, 0.5},
    {OpKind::Floor, [](double x) { return std::floor(x); }, 0},
    {OpKind::Ceil, [](double x) { return std::ceil(x); }, 0},
    {OpKind::Trunc, [](double x) { return std::trunc(x); }, 0},
    {OpKind::Rint, [](double x) { return std::rint(x); }, 0},
};

// Every binade of both signs, denormals and NaNs among them, and the range where curves bend.
std::vector<float> arguments() {
  std::vector<float> xs{0,         -0.0F,     kInfinity, -kInfinity, 1,    -1,   88.72283F,
                        88.72284F, -103.972F, -103.973F, 128,        -149, 0.5F, -2.5F};
  for (uint64_t bits = 1; bits >> 32 == 0; bits += 65521) {
    xs.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  }
  for (float x = -6; x < 6; x += 1.7e-4F) xs.push_back(x);
  // Where a sine or a cosine nearly vanishes.
  for (int n = 1; n < 70'000; ++n) xs.push_back(static_cast<float>(n * std::numbers::pi / 2));
  return xs;
}

bool is_close(const Function& function, float got, double exact) {
  const auto rounded = static_cast<float>(exact);
  if (std::isnan(rounded)) return std::isnan(got);
  if (std::isinf(rounded) || exact == 0) {
    return got == rounded && std::signbit(got) == std::signbit(rounded);
  }
  const double ulp = std::ldexp(1.0, std::max(std::ilogb(exact), -126) - 23);
  return std::abs(got - exact) <= std::max(function.ulps * ulp, function.absolute);
}

using Results = std::vector<std::vector<float>>;

class CpuFunctions : public OnEachIsa {
 protected:
  // Each function at each argument. With a second axis the arguments are the same in all lanes.
  Results evaluate(std::vector<float> xs, bool as_scalars) const {
    std::vector<Expr> extents{std::ssize(xs)};
    if (as_scalars) extents.emplace_back(2);
    Builder b(extents);
    const Value x = b.load(DType::F32, b.axis(0));
    Results results(kFunctions.size(), std::vector<float>(xs.size()));
    std::vector<void*> buffers{xs.data()};
    for (size_t f = 0; f < kFunctions.size(); ++f) {
      b.store(DType::F32, b.axis(0), apply(kFunctions[f].kind, x));
      buffers.push_back(results[f].data());
    }
    run(b.finish(), buffers);
    return results;
  }
};

TEST_P(CpuFunctions, AreAccurateAndTheSameInScalarsAndPacks) {
  const std::vector<float> xs = arguments();
  const Results packs = evaluate(xs, false);
  // Comparing two kernels' copies of one value, as the backward of amax does, needs equal bits.
  const Results scalars = evaluate(xs, true);
  for (size_t f = 0; f < kFunctions.size(); ++f) {
    for (size_t at = 0; at < xs.size(); ++at) {
      const double exact = kFunctions[f].exact(xs[at]);
      const float got = packs[f][at];
      const bool same = std::isnan(got) ? std::isnan(scalars[f][at]) : scalars[f][at] == got;
      if (same && is_close(kFunctions[f], got, exact)) continue;
      ADD_FAILURE() << name_of(kFunctions[f].kind) << std::setprecision(9) << "(" << xs[at]
                    << ") is " << exact << ", not " << got << " and " << scalars[f][at];
      break;
    }
  }
}

INSTANTIATE_ON_EACH_ISA(CpuFunctions);

LoopNest conversion(DType from, DType to, int64_t count) {
  Builder b({count});
  b.store(to, b.point(), b.load(from, b.point()));
  return b.finish();
}

class CpuHalves : public OnEachIsa {};

struct HalfFormat {
  DType type;
  int fraction_bits;

  uint16_t infinity() const { return 0x7fff >> fraction_bits << fraction_bits; }

  // Of positive bits; those of infinity give the power of two that follows the largest number.
  float magnitude(int bits) const {
    const int exponent = bits >> fraction_bits;
    const int bias = infinity() >> fraction_bits >> 1;
    const int fraction = bits - (std::max(exponent - 1, 0) << fraction_bits);
    return std::ldexp(static_cast<float>(fraction), std::max(exponent, 1) - bias - fraction_bits);
  }
};

constexpr std::array kHalves{HalfFormat{DType::F16, 10}, HalfFormat{DType::BF16, 7}};

TEST_P(CpuHalves, WidenExactly) {
  for (const HalfFormat& half : kHalves) {
    std::vector<uint16_t> bits(1 << 16);
    std::iota(bits.begin(), bits.end(), 0);
    std::vector<float> wide(bits.size());
    run(conversion(half.type, DType::F32, std::ssize(bits)), {bits.data(), wide.data()});
    for (const uint16_t at : bits) {
      const int positive = at & 0x7fff;
      ASSERT_EQ(std::isnan(wide[at]), positive > half.infinity()) << at;
      if (positive > half.infinity()) continue;
      ASSERT_EQ(std::abs(wide[at]),
                positive == half.infinity() ? kInfinity : half.magnitude(positive));
      ASSERT_EQ(std::signbit(wide[at]), at != positive);
    }
  }
}

TEST_P(CpuHalves, RoundToNearestEven) {
  for (const HalfFormat& half : kHalves) {
    std::vector<float> xs;
    std::vector<uint16_t> expected;
    const auto expect = [&](float x, int bits) {
      xs.insert(xs.end(), {x, -x});
      expected.insert(expected.end(), {uint16_t(bits), uint16_t(bits | 0x8000)});
    };
    for (int bits = 0; bits < half.infinity(); ++bits) {
      const int even = bits & ~1;
      const float spacing = half.magnitude(even + 1) - half.magnitude(even);
      const float middle = half.magnitude(bits) + spacing / 2;
      expect(half.magnitude(bits), bits);
      expect(std::nextafter(middle, 0.0F), bits);
      expect(middle, bits + bits % 2);
      expect(std::nextafter(middle, kInfinity), bits + 1);
    }
    expect(kInfinity, half.infinity());
    expect(std::numeric_limits<float>::max(), half.infinity());
    // NaNs whose payload would be dropped, or would carry into the sign.
    for (const uint32_t bits : {0x7f800001U, 0x7fffffffU, 0xffffffffU}) {
      xs.push_back(std::bit_cast<float>(bits));
    }

    std::vector<uint16_t> narrow(xs.size());
    run(conversion(DType::F32, half.type, std::ssize(xs)), {xs.data(), narrow.data()});
    for (size_t at = 0; at < expected.size(); ++at) ASSERT_EQ(narrow[at], expected[at]) << xs[at];
    for (size_t at = expected.size(); at < xs.size(); ++at) {
      EXPECT_GT(narrow[at] & 0x7fff, half.infinity());
    }
  }
}

INSTANTIATE_ON_EACH_ISA(CpuHalves);

}  // namespace
}  // namespace ferrite::testing
