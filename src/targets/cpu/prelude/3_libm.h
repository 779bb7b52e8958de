// Functions that go lane by lane through the C library.

//: LIBM
#define LIBM(name, function)                                                           \
  template <class V, class... Rest>                                                    \
  INLINE V name(V x, Rest... rest) {                                                   \
    if constexpr (Packed<V>) {                                                         \
      return by_lane<Lane<V>>([&](int lane) { return name(x[lane], rest[lane]...); }); \
    } else if constexpr (Same<V, f32>) {                                               \
      return __builtin_##function##f(x, rest...);                                      \
    } else {                                                                           \
      return __builtin_##function(x, rest...);                                         \
    }                                                                                  \
  }

//: f_fmod
LIBM(f_fmod, fmod)
//: f_lgamma
LIBM(f_lgamma, lgamma)

//:
// These have quicker forms for some types and processors.
//: libm_fma
LIBM(libm_fma, fma)
//: libm_sqrt
LIBM(libm_sqrt, sqrt)
//: libm_floor
LIBM(libm_floor, floor)
//: libm_ceil
LIBM(libm_ceil, ceil)
//: libm_trunc
LIBM(libm_trunc, trunc)
//: libm_rint
LIBM(libm_rint, rint)
//: libm_exp
LIBM(libm_exp, exp)
//: libm_exp2
LIBM(libm_exp2, exp2)
//: libm_expm1
LIBM(libm_expm1, expm1)
//: libm_log
LIBM(libm_log, log)
//: libm_log1p
LIBM(libm_log1p, log1p)
//: libm_sin
LIBM(libm_sin, sin)
//: libm_cos
LIBM(libm_cos, cos)
//: libm_tanh
LIBM(libm_tanh, tanh)
//: libm_erf
LIBM(libm_erf, erf)
//: libm_pow
LIBM(libm_pow, pow)
//: libm_atan2
LIBM(libm_atan2, atan2)
//: libm_hypot
LIBM(libm_hypot, hypot)
//: libm_log2
LIBM(libm_log2, log2)
//: libm_log10
LIBM(libm_log10, log10)
//: libm_tan
LIBM(libm_tan, tan)
//: libm_asin
LIBM(libm_asin, asin)
//: libm_acos
LIBM(libm_acos, acos)
//: libm_atan
LIBM(libm_atan, atan)
//: libm_sinh
LIBM(libm_sinh, sinh)
//: libm_cosh
LIBM(libm_cosh, cosh)
//: libm_asinh
LIBM(libm_asinh, asinh)
//: libm_acosh
LIBM(libm_acosh, acosh)
//: libm_atanh
LIBM(libm_atanh, atanh)
//: libm_erfc
LIBM(libm_erfc, erfc)
