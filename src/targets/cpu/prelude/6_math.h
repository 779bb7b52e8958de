// The common transcendental functions in f32, without branches; f64 goes to the C library. The
// polynomials are minimax fits on the intervals named, rounded one coefficient at a time.

//: polynomial
// The coefficients start with the constant term. Taking the others in pairs halves the chain of
// operations that wait for each other.
template <class V>
INLINE V in_pairs(V, V, f32 last) {
  return fill<V>(last);
}
template <class V, class... Rest>
INLINE V in_pairs(V x, V square, f32 even, f32 odd, Rest... rest) {
  const V pair = mul_add(x, fill<V>(odd), fill<V>(even));
  if constexpr (sizeof...(rest) == 0) {
    return pair;
  } else {
    return mul_add(in_pairs(x, square, rest...), square, pair);
  }
}
template <class V, class... Rest>
INLINE V polynomial(V x, f32 first, f32 second, Rest... rest) {
  return mul_add(mul_add(in_pairs(x, x * x, rest...), x, fill<V>(second)), x, fill<V>(first));
}

//: times_power_of_two
// x * 2^n for a whole n in [-252, 254], rounded once.
template <class V>
INLINE V times_power_of_two(V x, V n) {
#if defined(__AVX512F__)
  if constexpr (Packed<V>) {
    asm("vscalefps %2, %1, %0" : "=v"(x) : "v"(x), "v"(n));
    return x;
  }
#endif
  const auto whole = convert<i32>(n);
  const auto half = whole >> 1;
  return x * reinterpret<f32>((half + 127) << 23) * reinterpret<f32>((whole - half + 127) << 23);
}

//: kRounder
// Adding this and taking it off again rounds a small number to a whole one.
constexpr f32 kRounder = 0x1.8p23f;

//: kLn2High kLn2Low
// The high part has few enough bits for its product with an exponent to be exact.
constexpr f32 kLn2High = 0x1.62ep-1f;
constexpr f32 kLn2Low = f32(0.6931471805599453 - 0x1.62ep-1);

//: split_exponent
// Returns r and sets the whole number n such that x = n ln 2 + r, with |r| <= ln 2 / 2.
template <class V>
INLINE V split_exponent(V x, V& n) {
  n = mul_add(x, fill<V>(1.442695f), fill<V>(kRounder)) - kRounder;
  return mul_add(n, fill<V>(-kLn2Low), mul_add(n, fill<V>(-kLn2High), x));
}

//: exp_of_small
// For |r| <= ln 2 / 2.
template <class V>
INLINE V exp_of_small(V r) {
  return polynomial(r, 1, 1, 0.49999994f, 0.16666521f, 0.04166829f, 0.008368704f, 0.0013818939f);
}

//: f_exp f_exp_relaxed
template <class V>
INLINE V f_exp(V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return libm_exp(x);
  } else {
    V n;
    const V power = exp_of_small(split_exponent(lesser(fill<V>(89), x), n));
    // A product that underflows is slow, and masked logits bring many: scale a zero instead.
    return times_power_of_two(x < -104 ? V{} : power, x < -104 ? V{} : n);
  }
}
#define f_exp_relaxed f_exp

//: exp2_in_range
// For x in [-252, 254].
template <class V>
INLINE V exp2_in_range(V x) {
  const V n = x + kRounder - kRounder;
  return times_power_of_two(polynomial(x - n, 1, 0.6931472f, 0.24022648f, 0.055503596f,
                                       0.009618499f, 0.001339097f, 0.0001532931f),
                            n);
}

//: f_exp2
template <class V>
INLINE V f_exp2(V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return libm_exp2(x);
  } else {
    return exp2_in_range(greater(fill<V>(-160), lesser(fill<V>(160), x)));
  }
}

//: f_expm1
template <class V>
INLINE V f_expm1(V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return libm_expm1(x);
  } else {
    V n;
    const V r = split_exponent(greater(fill<V>(-20), lesser(fill<V>(89), x)), n);
    const V tail =
        polynomial(r, 0.5f, 0.16666667f, 0.04166649f, 0.008333208f, 0.0013932708f, 0.00019944267f);
    // 2^n (e^r - 1) + (2^n - 1), halved so that 2^128 need not be formed.
    const V half_scale = times_power_of_two(fill<V>(0.5f), n);
    const V small = mul_add(r * r, tail, r);
    return n == 0 ? f_copysign(small, x) : 2 * mul_add(half_scale, small, half_scale - 0.5f);
  }
}

//: logarithm
// With x = 2^e (1 + f) and 1 + f in [sqrt(1/2), sqrt 2), finish(e, f, rest) has ln(1 + f) as
// f + f^2 rest.
template <class V, class Finish>
INLINE V logarithm(V x, Finish finish) {
  constexpr i32 kSqrtHalf = 0x3f3504f3;
  const auto bits = reinterpret<i32>(x < 0x1p-126f ? x * 0x1p23f : x) - kSqrtHalf;
  const V e = convert<f32>(bits >> 23) - (x < 0x1p-126f ? fill<V>(23) : V{});
  const V f = reinterpret<f32>((bits & 0x7fffff) + kSqrtHalf) - 1;
  const V rest = polynomial(f, -0.5f, 0.3333333f, -0.2500082f, 0.20001243f, -0.1662341f, 0.1420154f,
                            -0.1315955f, 0.12762485f, -0.076369405f);
  const V result = finish(e, f, rest);
  const V not_positive = x == 0 ? fill<V>(-infinity<f32>()) : fill<V>(not_a_number<f32>());
  return x > 0 ? (x == infinity<f32>() ? x : result) : not_positive;
}

//: f_log
template <class V>
INLINE V f_log(V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return libm_log(x);
  } else {
    return logarithm(x, [](V e, V f, V rest) {
      return mul_add(e, fill<V>(kLn2High), mul_add(f * f, rest, e * kLn2Low) + f);
    });
  }
}

//: f_log2
// Exact for a power of two.
template <class V>
INLINE V f_log2(V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return libm_log2(x);
  } else {
    return logarithm(x, [](V e, V f, V rest) {
      return mul_add(mul_add(f * f, rest, f), fill<V>(1.442695f), e);
    });
  }
}

//: f_log10
// Exact for a whole power of ten.
template <class V>
INLINE V f_log10(V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return libm_log10(x);
  } else {
    return logarithm(x, [](V e, V f, V rest) {
      constexpr f32 kHigh = 0x1.344p-2f, kLow = f32(0.30102999566398120 - 0x1.344p-2);
      return e * kHigh + mul_add(mul_add(f * f, rest, f), fill<V>(0.43429448f), e * kLow);
    });
  }
}

//: f_pow
// In f64, so that a result which f32 can hold is exact. The C library takes the special cases.
template <class V>
INLINE V f_pow(V x, V y) {
  if constexpr (Same<Lane<V>, f64> || !Packed<V>) {
    return libm_pow(x, y);
  } else {
    constexpr i32 kSqrtHalf = 0x3f3504f3;
    const auto bits = reinterpret<i32>(x) - kSqrtHalf;
    const auto m = convert<f64>(reinterpret<f32>((bits & 0x7fffff) + kSqrtHalf));
    const auto s = (m - 1) / (m + 1), q = s * s;
    const auto half_log =
        s *
        (1 + q * (1. / 3 + q * (1. / 5 + q * (1. / 7 + q * (1. / 9 + q * (1. / 11 + q / 13))))));
    const auto t = convert<f64>(y) * (convert<f64>(bits >> 23) + half_log * 2.8853900817779268);
    const V rough = convert<f32>(t), n = rough + kRounder - kRounder;
    const auto r = (t - convert<f64>(n)) * 0.6931471805599453;
    const auto high = 1. / 120 + r * (1. / 720 + r * (1. / 5040 + r * (1. / 40320)));
    const auto power = 1 + r * (1 + r * (0.5 + r * (1. / 6 + r * (1. / 24 + r * high))));
    const auto vanishes = (reinterpret<i32>(x) == 0) & (y > 0);
    const auto is_plain = (x >= 0x1p-126f) & (x < infinity<f32>()) & (absolute(rough) < 125);
    const V result = is_plain ? times_power_of_two(convert<f32>(power), is_plain ? n : V{}) : V{};
    const auto is_special = (is_plain | vanishes) == 0;
    if (__builtin_expect(lanes_where(as_bool(is_special)) == 0, 1)) return result;
    return is_special ? libm_pow(x, y) : result;
  }
}

//: f_hypot
template <class V>
INLINE V f_hypot(V a, V b) {
  if constexpr (Same<Lane<V>, f64> || !Packed<V>) {
    return libm_hypot(a, b);
  } else {
    const V size = greater(absolute(a), absolute(b));
    // The squares must neither overflow nor vanish.
    const V scale = size > 0x1p60f    ? fill<V>(0x1p-70f)
                    : size < 0x1p-60f ? fill<V>(0x1p100f)
                                      : fill<V>(1);
    const V x = a * scale, y = b * scale, root = f_sqrt(mul_add(x, x, y * y));
    const auto is_infinite = (absolute(a) == infinity<f32>()) | (absolute(b) == infinity<f32>());
    return is_infinite ? fill<V>(infinity<f32>()) : root / scale;
  }
}

//: f_atan2
template <class V>
INLINE V f_atan2(V y, V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return libm_atan2(y, x);
  } else {
    constexpr f64 kPi = 3.141592653589793;
    const V a = absolute(x), b = absolute(y);
    // The tangent of the angle to the nearest axis. Two zeros or two infinities have no quotient.
    const V tangent = a == b ? (a == 0 ? V{} : fill<V>(1)) : a < b ? a / b : b / a;
    const auto is_steep = tangent > 0.41421357f;
    const V t = is_steep ? (tangent - 1) / (tangent + 1) : tangent;
    const V square = t * t;
    const V tail = polynomial(square, -1.f / 3, 1.f / 5, -1.f / 7, 1.f / 9, -1.f / 11, 1.f / 13,
                              -1.f / 15, 1.f / 17);
    V angle = mul_add(t * square, tail, t) + (is_steep ? fill<V>(kPi / 4) : V{});
    angle = a < b ? f32(kPi / 2) - angle : angle;
    return with_sign_of(y, reinterpret<i32>(x) < 0 ? f32(kPi) - angle : angle);
  }
}

//: f_log1p
template <class V>
INLINE V f_log1p(V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return libm_log1p(x);
  } else {
    // The quotient puts back, to first order, what rounding took from 1 + x.
    const V sum = 1 + x;
    const V lost = x - (sum - 1);
    return sum == 1 ? x : f_log(sum) + (absolute(lost) > 0 ? lost / sum : V{});
  }
}

//: sine_turned
// sin(x + quarters * pi / 2). Taking whole quarter turns off x needs fused products, and is exact
// enough only so far out: the C library takes the rest.
template <class V, class Library>
INLINE V sine_turned(V x, int quarters, Library library) {
#if defined(__FMA__) || defined(__aarch64__)
  if constexpr (Same<Lane<V>, f32>) {
    const V rounded = mul_add(x, fill<V>(0.63661975f), fill<V>(kRounder));
    const V n = rounded - kRounder;
    V r = mul_add(n, fill<V>(-0x1.921fb4p0f), x);
    r = mul_add(n, fill<V>(-0x1.4442dp-24f), r);
    r = mul_add(n, fill<V>(-0x1.84698ap-48f), r);
    const V square = r * r;
    const V tail = polynomial(square, -0.16666655f, 0.008332161f, -0.00019515296f);
    const V sine = x == 0 ? x : mul_add(r * square, tail, r);
    const V cosine = polynomial(square, 1, -0.5f, 0.041666646f, -0.0013887316f, 2.4433157e-05f);
    const auto turn = reinterpret<u32>(rounded) + quarters;
    const V near =
        reinterpret<f32>(reinterpret<u32>((turn & 1) != 0 ? cosine : sine) ^ (turn & 2) << 30);
    const auto is_far = absolute(x) > 1e5f;
    if (__builtin_expect(lanes_where(as_bool(is_far)) == 0, 1)) return near;
    return is_far ? library(x) : near;
  }
#endif
  return library(x);
}

//: f_sin
template <class V>
INLINE V f_sin(V x) {
  return sine_turned(x, 0, [](V far) { return libm_sin(far); });
}

//: f_cos
template <class V>
INLINE V f_cos(V x) {
  return sine_turned(x, 1, [](V far) { return libm_cos(far); });
}

//: f_tanh f_tanh_relaxed
template <class V>
INLINE V f_tanh(V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return libm_tanh(x);
  } else {
    const V a = lesser(fill<V>(10), absolute(x));
    const V square = a * a;
    const V tail =
        polynomial(square, -0.33333284f, 0.13331486f, -0.053743172f, 0.020649709f, -0.005716203f);
    const V large = 1 - 2 / (exp2_in_range(a * 2.88539f) + 1);
    return with_sign_of(x, a < 0.625f ? mul_add(a * square, tail, a) : large);
  }
}
#define f_tanh_relaxed f_tanh

//: f_erf
template <class V>
INLINE V f_erf(V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return libm_erf(x);
  } else {
    const V a = lesser(fill<V>(4), absolute(x));
    const V tail = polynomial(a * a, 0.12837917f, -0.3761263f, 0.11283618f, -0.026855126f,
                              0.005190734f, -0.00080307614f, 7.920368e-05f);
    const V log2_erfc = polynomial(a - 1, -2.6684167f, -3.8072214f, -1.2164017f, -0.059698768f,
                                   0.0139460135f, -0.0023766863f, 0.0001954663f);
    return with_sign_of(x, a < 1 ? mul_add(a, tail, a) : 1 - exp2_in_range(log2_erfc));
  }
}

//: f_normal_cdf f_normal_cdf_relaxed
// As with (1 + erf) / 2, the error is small in absolute terms only.
template <class V>
INLINE V f_normal_cdf(V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return 0.5 * (1 + libm_erf(x * 0.7071067811865476));
  } else {
    constexpr f32 kReach = 12;
    const V a = lesser(fill<V>(kReach), absolute(x));
    const V log2_tail =
        polynomial(a, -1, -1.1511074f, -0.45918182f, -0.05259587f, 0.007232127f, -0.00028095688f,
                   -0.00012303422f, 2.6456652e-05f, -2.098201e-06f, 5.859398e-08f);
    const V tail = a == kReach ? V{} : exp2_in_range(log2_tail);
    return x < 0 ? tail : 1 - tail;
  }
}
#define f_normal_cdf_relaxed f_normal_cdf
