// Narrowing to fp8, to nearest even. Too large a number gives 448 in e4m3, and infinity in e5m2.

//: ptx_saturate_e4m3x2
__device__ inline u32 ptx_saturate_e4m3x2(f32 low, f32 high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
}

//: ptx_saturate_e5m2x2
__device__ inline u32 ptx_saturate_e5m2x2(f32 low, f32 high) {
  u16 pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
}

//: narrow_fp8
// To kFraction bits after the point, with magnitudes cut off at the code kMost. Beside kAnchor an
// f32 has the spacing of the subnormals, so an addition rounds those.
template <int kFraction, int kBias, u32 kMost>
__device__ inline u32 narrow_fp8(f32 x) {
  constexpr int kDropped = 23 - kFraction;
  constexpr f32 kAnchor = 1 << (kDropped + 1 - kBias);
  const u32 magnitude = bit_cast<u32>(fabsf(x));
  const u32 subnormal = bit_cast<u32>(fabsf(x) + kAnchor) & 0xff;
  const u32 normal = (magnitude - ((127 - kBias) << 23) + ((1 << (kDropped - 1)) - 1) +
                      (magnitude >> kDropped & 1)) >>
                     kDropped;
  const u32 number = magnitude < (128 - kBias) << 23 ? subnormal : normal < kMost ? normal : kMost;
  return (x != x ? 0x7f : number) | (bit_cast<u32>(x) >> 24 & 0x80);
}

//: narrow_e4m3_pair
__device__ inline u32 narrow_e4m3_pair(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 890
  return ptx_saturate_e4m3x2(low, high);
#else
  return narrow_fp8<3, 7, 0x7e>(low) | narrow_fp8<3, 7, 0x7e>(high) << 8;
#endif
}

//: narrow_e5m2_pair
__device__ inline u32 narrow_e5m2_pair(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 890
  // The instruction can only saturate, to the code before infinity's.
  return ptx_saturate_e5m2x2(low, high) + (fabsf(low) >= 61440.0f ? 1 : 0) +
         (fabsf(high) >= 61440.0f ? 0x100 : 0);
#else
  return narrow_fp8<2, 15, 0x7c>(low) | narrow_fp8<2, 15, 0x7c>(high) << 8;
#endif
}

//: narrow_by_pairs
template <u32 (*kNarrow)(f32, f32), int N>
__device__ inline Pack<i8, N> narrow_by_pairs(const f32 (&x)[N]) {
  Pack<u16, N / 2> pairs = {};
  UNROLL for (int i = 0; i < N / 2; ++i) pairs.set(i, u16(kNarrow(x[2 * i], x[2 * i + 1])));
  return bit_cast<Pack<i8, N>>(pairs);
}

//: narrow_e4m3
__device__ inline e4m3 narrow_e4m3(f32 x) { return e4m3(narrow_e4m3_pair(x, 0.0f)); }
template <int N>
__device__ inline Pack<e4m3, N> narrow_e4m3(const f32 (&x)[N]) {
  return narrow_by_pairs<narrow_e4m3_pair>(x);
}

//: narrow_e5m2
__device__ inline e5m2 narrow_e5m2(f32 x) { return e5m2(narrow_e5m2_pair(x, 0.0f)); }
template <int N>
__device__ inline Pack<e5m2, N> narrow_e5m2(const f32 (&x)[N]) {
  return narrow_by_pairs<narrow_e5m2_pair>(x);
}

//: round_e4m3
__device__ inline f32 round_e4m3(f32 x) { return widen_e4m3(narrow_e4m3(x)); }

//: round_e5m2
__device__ inline f32 round_e5m2(f32 x) { return widen_e5m2(narrow_e5m2(x)); }
