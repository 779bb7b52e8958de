// The rarer functions of an f32, in terms of the common ones.

//: f_tan
template <class V>
INLINE V f_tan(V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return libm_tan(x);
  } else {
    return f_sin(x) / f_cos(x);
  }
}

//: f_atan
template <class V>
INLINE V f_atan(V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return libm_atan(x);
  } else {
    return f_atan2(x, fill<V>(1));
  }
}

//: f_asin
template <class V>
INLINE V f_asin(V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return libm_asin(x);
  } else {
    return f_atan2(x, f_sqrt((1 - x) * (1 + x)));
  }
}

//: f_acos
template <class V>
INLINE V f_acos(V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return libm_acos(x);
  } else {
    return f_atan2(f_sqrt((1 - x) * (1 + x)), x);
  }
}

//: half_exp
// e^a / 2, which is finite a little beyond where e^a is.
template <class V>
INLINE V half_exp(V a) {
  const auto is_large = a > 80;
  const V power = f_exp(is_large ? a * 0.5f : a);
  return power * 0.5f * (is_large ? power : fill<V>(1));
}

//: f_sinh
template <class V>
INLINE V f_sinh(V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return libm_sinh(x);
  } else {
    const V a = absolute(x), t = f_expm1(a);
    return with_sign_of(x, a > 16 ? half_exp(a) : (t + t / (t + 1)) * 0.5f);
  }
}

//: f_cosh
template <class V>
INLINE V f_cosh(V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return libm_cosh(x);
  } else {
    const V half = half_exp(absolute(x));
    return half + 0.25f / half;
  }
}

//: f_asinh
template <class V>
INLINE V f_asinh(V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return libm_asinh(x);
  } else {
    const V a = absolute(x), square = a * a;
    const auto is_large = a > 0x1p30f;
    const V value = f_log1p(is_large ? a : a + square / (1 + f_sqrt(1 + square)));
    return with_sign_of(x, is_large ? value + 0.6931472f : value);
  }
}

//: f_acosh
template <class V>
INLINE V f_acosh(V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return libm_acosh(x);
  } else {
    const V t = x - 1;
    const auto is_large = x > 0x1p30f;
    const V value = f_log1p(is_large ? x : t + f_sqrt(t) * f_sqrt(x + 1));
    return is_large ? value + 0.6931472f : value;
  }
}

//: f_atanh
template <class V>
INLINE V f_atanh(V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return libm_atanh(x);
  } else {
    const V a = absolute(x);
    return with_sign_of(x, f_log1p(2 * a / (1 - a)) * 0.5f);
  }
}

//: f_erfc
// The polynomial is fitted to erfc(a) e^(a a) (1 + 2 a).
template <class V>
INLINE V f_erfc(V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return libm_erfc(x);
  } else {
    const V a = lesser(fill<V>(10.1f), absolute(x)), square = a * a;
    const V scaled = polynomial((a - 2) / (a + 2), 1.27697837f, -0.0927639678f, -0.16603148f,
                                0.164055049f, -0.0542039834f, -0.00805836916f, 0.00863161869f,
                                0.00131120067f, -0.00123092066f, -0.000400266465f) /
                     (1 + 2 * a);
    // The high part's square is exact, which gives what rounding took from the whole one.
    const V high = reinterpret<f32>(reinterpret<i32>(a) & ~0xfff);
    const V lost = (square - high * high) - (a - high) * (a + high);
    const V tail = mul_add(scaled, lost, scaled) * f_exp(-square);
    return x < 0 ? 2 - tail : tail;
  }
}
