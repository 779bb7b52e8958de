// Float functions. The strict ones are CUDA's own, which eager calls too.

//: fused_multiply_add
__device__ inline f32 fused_multiply_add(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
__device__ inline f64 fused_multiply_add(f64 a, f64 b, f64 c) { return fma(a, b, c); }

//: f_fmod
__device__ inline f32 f_fmod(f32 a, f32 b) { return fmodf(a, b); }
__device__ inline f64 f_fmod(f64 a, f64 b) { return fmod(a, b); }

//: f_pow
__device__ inline f32 f_pow(f32 a, f32 b) { return powf(a, b); }
__device__ inline f64 f_pow(f64 a, f64 b) { return pow(a, b); }

//: f_atan2
__device__ inline f32 f_atan2(f32 a, f32 b) { return atan2f(a, b); }
__device__ inline f64 f_atan2(f64 a, f64 b) { return atan2(a, b); }

//: f_copysign
__device__ inline f32 f_copysign(f32 a, f32 b) { return copysignf(a, b); }
__device__ inline f64 f_copysign(f64 a, f64 b) { return copysign(a, b); }

//: f_hypot
__device__ inline f32 f_hypot(f32 a, f32 b) { return hypotf(a, b); }
__device__ inline f64 f_hypot(f64 a, f64 b) { return hypot(a, b); }

//: f_floor
__device__ inline f32 f_floor(f32 a) { return floorf(a); }
__device__ inline f64 f_floor(f64 a) { return floor(a); }

//: f_ceil
__device__ inline f32 f_ceil(f32 a) { return ceilf(a); }
__device__ inline f64 f_ceil(f64 a) { return ceil(a); }

//: f_trunc
__device__ inline f32 f_trunc(f32 a) { return truncf(a); }
__device__ inline f64 f_trunc(f64 a) { return trunc(a); }

//: f_rint
__device__ inline f32 f_rint(f32 a) { return rintf(a); }
__device__ inline f64 f_rint(f64 a) { return rint(a); }

//: f_sqrt
__device__ inline f32 f_sqrt(f32 a) { return sqrtf(a); }
__device__ inline f64 f_sqrt(f64 a) { return sqrt(a); }

//: f_rsqrt
__device__ inline f32 f_rsqrt(f32 a) { return rsqrtf(a); }
__device__ inline f64 f_rsqrt(f64 a) { return rsqrt(a); }

//: f_exp
__device__ inline f32 f_exp(f32 a) { return expf(a); }
__device__ inline f64 f_exp(f64 a) { return exp(a); }

//: f_exp2
__device__ inline f32 f_exp2(f32 a) { return exp2f(a); }
__device__ inline f64 f_exp2(f64 a) { return exp2(a); }

//: f_expm1
__device__ inline f32 f_expm1(f32 a) { return expm1f(a); }
__device__ inline f64 f_expm1(f64 a) { return expm1(a); }

//: f_log
__device__ inline f32 f_log(f32 a) { return logf(a); }
__device__ inline f64 f_log(f64 a) { return log(a); }

//: f_log2
__device__ inline f32 f_log2(f32 a) { return log2f(a); }
__device__ inline f64 f_log2(f64 a) { return log2(a); }

//: f_log10
__device__ inline f32 f_log10(f32 a) { return log10f(a); }
__device__ inline f64 f_log10(f64 a) { return log10(a); }

//: f_log1p
__device__ inline f32 f_log1p(f32 a) { return log1pf(a); }
__device__ inline f64 f_log1p(f64 a) { return log1p(a); }

//: f_sin
__device__ inline f32 f_sin(f32 a) { return sinf(a); }
__device__ inline f64 f_sin(f64 a) { return sin(a); }

//: f_cos
__device__ inline f32 f_cos(f32 a) { return cosf(a); }
__device__ inline f64 f_cos(f64 a) { return cos(a); }

//: f_tan
__device__ inline f32 f_tan(f32 a) { return tanf(a); }
__device__ inline f64 f_tan(f64 a) { return tan(a); }

//: f_asin
__device__ inline f32 f_asin(f32 a) { return asinf(a); }
__device__ inline f64 f_asin(f64 a) { return asin(a); }

//: f_acos
__device__ inline f32 f_acos(f32 a) { return acosf(a); }
__device__ inline f64 f_acos(f64 a) { return acos(a); }

//: f_atan
__device__ inline f32 f_atan(f32 a) { return atanf(a); }
__device__ inline f64 f_atan(f64 a) { return atan(a); }

//: f_sinh
__device__ inline f32 f_sinh(f32 a) { return sinhf(a); }
__device__ inline f64 f_sinh(f64 a) { return sinh(a); }

//: f_cosh
__device__ inline f32 f_cosh(f32 a) { return coshf(a); }
__device__ inline f64 f_cosh(f64 a) { return cosh(a); }

//: f_tanh
__device__ inline f32 f_tanh(f32 a) { return tanhf(a); }
__device__ inline f64 f_tanh(f64 a) { return tanh(a); }

//: f_asinh
__device__ inline f32 f_asinh(f32 a) { return asinhf(a); }
__device__ inline f64 f_asinh(f64 a) { return asinh(a); }

//: f_acosh
__device__ inline f32 f_acosh(f32 a) { return acoshf(a); }
__device__ inline f64 f_acosh(f64 a) { return acosh(a); }

//: f_atanh
__device__ inline f32 f_atanh(f32 a) { return atanhf(a); }
__device__ inline f64 f_atanh(f64 a) { return atanh(a); }

//: f_erf
__device__ inline f32 f_erf(f32 a) { return erff(a); }
__device__ inline f64 f_erf(f64 a) { return erf(a); }

//: f_erfc
__device__ inline f32 f_erfc(f32 a) { return erfcf(a); }
__device__ inline f64 f_erfc(f64 a) { return erfc(a); }

//: f_lgamma
__device__ inline f32 f_lgamma(f32 a) { return lgammaf(a); }
__device__ inline f64 f_lgamma(f64 a) { return lgamma(a); }

//: f_normal_cdf
template <class T>
__device__ inline T f_normal_cdf(T a) {
  return T(0.5) * (T(1) + f_erf(a * T(0.70710678118654752440)));
}

//: divide_relaxed
__device__ inline f32 divide_relaxed(f32 a, f32 b) { return ptx_divide(a, b); }

//: divide_sparse
// Exactly a / b, but a zero does not take the hardware's slow path for exceptional operands.
template <class T>
__device__ inline T divide_sparse(T a, T b) {
  const T quotient = (a == 0 ? 1 : a) / b;
  return a != 0 ? quotient : b > 0 ? a : b < 0 ? -a : a * quotient;
}

//: divide_by_large
// For b >= 1, as in a sigmoid, which spares scaling it into the range of the hardware's reciprocal.
__device__ inline f32 divide_by_large(f32 a, f32 b) { return a * ptx_reciprocal(b); }

//: f_rsqrt_relaxed
__device__ inline f32 f_rsqrt_relaxed(f32 a) { return rsqrtf(a); }

//: f_exp_relaxed
__device__ inline f32 f_exp_relaxed(f32 a) { return ptx_exp2(a * 1.44269504f); }

//: f_tanh_relaxed
// Not the hardware's tanh, whose error of 5e-4 would show in 1 + tanh(a).
__device__ inline f32 f_tanh_relaxed(f32 a) {
  const f32 far = fmaf(-2.0f, ptx_reciprocal(ptx_exp2(a * 2.88539008f) + 1.0f), 1.0f);
  return fabsf(a) < 0.0078125f ? a : far;
}

//: f_normal_cdf_relaxed
// A minimax fit of the logarithm of the tail: the relative error is 3e-6 to |a| = 3, 7e-5 to 5.
__device__ inline f32 f_normal_cdf_relaxed(f32 a) {
  const f32 t = fabsf(a);
  f32 p = fmaf(-1.46589593e-06f, t, 5.51309356e-05f);
  p = fmaf(p, t, -8.8701593e-04f);
  p = fmaf(p, t, 8.36554076e-03f);
  p = fmaf(p, t, -5.37236081e-02f);
  p = fmaf(p, t, -0.458652988f);
  p = fmaf(p, t, -1.15119071f);
  const f32 tail = ptx_exp2(fmaf(p, t, -1.0f));
  return a > 0.0f ? 1.0f - tail : tail;
}
