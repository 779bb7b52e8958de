// Operations that are one vector instruction, which C++ has no operator for.

//: fused_multiply_add
template <class V>
INLINE V fused_multiply_add(V a, V b, V c) {
  constexpr bool single = Same<Lane<V>, f32>;
  if constexpr (!Packed<V> || sizeof(V) < 16) {
    return libm_fma(a, b, c);
  } else {
#if defined(__FMA__)
    if constexpr (sizeof(V) == 16 && single) return __builtin_ia32_vfmaddps(a, b, c);
    if constexpr (sizeof(V) == 32 && single) return __builtin_ia32_vfmaddps256(a, b, c);
    if constexpr (sizeof(V) == 32 && !single) return __builtin_ia32_vfmaddpd256(a, b, c);
#if defined(__AVX512F__)
    constexpr int kUsualRounding = 4;
    if constexpr (sizeof(V) == 64 && single) {
      return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, kUsualRounding);
    }
    if constexpr (sizeof(V) == 64 && !single) {
      return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, kUsualRounding);
    }
#endif
#elif defined(__aarch64__)
    if constexpr (single) asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    if constexpr (!single) asm("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
    return c;
#else
    return libm_fma(a, b, c);
#endif
  }
}

//: mul_add
// Fused where that is the quicker way.
template <class V>
INLINE V mul_add(V a, V b, V c) {
#if defined(__FMA__) || defined(__aarch64__)
  return fused_multiply_add(a, b, c);
#else
  return a * b + c;
#endif
}

//: INSTRUCTION X86_ROUND
#if defined(__AVX2__)
#define APPLY_INSTRUCTION(x, x86_single, x86_double, arm)                         \
  if constexpr (Same<Lane<V>, f32>) asm(x86_single " %1, %0" : "=v"(x) : "v"(x)); \
  if constexpr (Same<Lane<V>, f64>) asm(x86_double " %1, %0" : "=v"(x) : "v"(x)); \
  return x;
#elif defined(__aarch64__)
#define APPLY_INSTRUCTION(x, x86_single, x86_double, arm)                        \
  if constexpr (Same<Lane<V>, f32>) asm(arm " %0.4s, %1.4s" : "=w"(x) : "w"(x)); \
  if constexpr (Same<Lane<V>, f64>) asm(arm " %0.2d, %1.2d" : "=w"(x) : "w"(x)); \
  return x;
#else
#define APPLY_INSTRUCTION(...)
#endif
#define INSTRUCTION(name, fallback, ...) \
  template <class V>                     \
  INLINE V name(V x) {                   \
    if constexpr (sizeof(V) >= 16) {     \
      APPLY_INSTRUCTION(x, __VA_ARGS__)  \
    }                                    \
    return fallback(x);                  \
  }
#if defined(__AVX512F__)
#define X86_ROUND(mode) "vrndscaleps $" #mode ",", "vrndscalepd $" #mode ","
#else
#define X86_ROUND(mode) "vroundps $" #mode ",", "vroundpd $" #mode ","
#endif

//: f_sqrt
INSTRUCTION(f_sqrt, libm_sqrt, "vsqrtps", "vsqrtpd", "fsqrt")
//: f_rint
INSTRUCTION(f_rint, libm_rint, X86_ROUND(8), "frintn")
//: f_floor
INSTRUCTION(f_floor, libm_floor, X86_ROUND(9), "frintm")
//: f_ceil
INSTRUCTION(f_ceil, libm_ceil, X86_ROUND(10), "frintp")
//: f_trunc
INSTRUCTION(f_trunc, libm_trunc, X86_ROUND(11), "frintz")

//: f_rsqrt f_rsqrt_relaxed
template <class V>
INLINE V f_rsqrt(V x) {
  return 1 / f_sqrt(x);
}
#define f_rsqrt_relaxed f_rsqrt
