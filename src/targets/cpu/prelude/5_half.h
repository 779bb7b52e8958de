// Conversions between f32 and the narrower floats, which exist only as bits in memory. Narrowing
// rounds to nearest even and keeps NaN.

//: widen_bf16
template <class V>
INLINE Like<f32, V> widen_bf16(V half) {
#if defined(__AVX2__)
  // GCC would widen each half of the pack by itself.
  if constexpr (sizeof(V) >= 16) {
    Pack<u32> wide;
    asm("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(half));
    return reinterpret<f32>(wide << 16);
  }
#endif
  return reinterpret<f32>(convert<u32>(half) << 16);
}

//: bf16_on_top
// The upper half of the result is x as a bf16.
template <class V>
INLINE Like<u32, V> bf16_on_top(V x) {
  const auto bits = reinterpret<u32>(x);
  return x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
}

//: narrow_bf16
template <class V>
INLINE Like<bf16, V> narrow_bf16(V x) {
  return convert<bf16>(bf16_on_top(x) >> 16);
}

//: round_bf16
template <class V>
INLINE V round_bf16(V x) {
  return reinterpret<f32>(bf16_on_top(x) & 0xffff0000);
}

//: widen_f16
template <class V>
INLINE Like<f32, V> widen_f16(V half) {
#if defined(__F16C__)
  if constexpr (sizeof(V) >= 16) {
    Pack<f32> wide;
    asm("vcvtph2ps %1, %0" : "=v"(wide) : "v"(half));
    return wide;
  }
#endif
  const auto bits = convert<i32>(half);
  const auto magnitude = bits & 0x7fff;
  const auto normal = (magnitude << 13) + ((127 - 15) << 23);
  const auto subnormal = reinterpret<i32>(convert<f32>(magnitude) * 0x1p-24f);
  const auto finite = magnitude < 0x400 ? subnormal : normal;
  return reinterpret<f32>((magnitude < 0x7c00 ? finite : normal | 0x7f800000) | bits >> 15 << 31);
}

//: narrow_f16
template <class V>
INLINE Like<f16, V> narrow_f16(V x) {
#if defined(__F16C__)
  if constexpr (sizeof(V) >= 32) {
    Pack<f16> half;
    asm("vcvtps2ph $0, %1, %0" : "=v"(half) : "v"(x));
    return half;
  }
#endif
  using Bits = Like<i32, V>;
  const Bits magnitude = reinterpret<i32>(absolute(x));
  // Beside 0.5 an f32 has the spacing of the f16 subnormals, so the addition does the rounding.
  const Bits subnormal = reinterpret<i32>(absolute(x) + 0.5f) - 0x3f000000;
  const Bits normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Bits number = magnitude < (127 - 14) << 23 ? subnormal : lesser(normal, fill<Bits>(0x7c00));
  return convert<f16>((x != x ? fill<Bits>(0x7e00) : number) |
                      (reinterpret<i32>(x) >> 16 & 0x8000));
}

//: round_f16
template <class V>
INLINE V round_f16(V x) {
  return widen_f16(narrow_f16(x));
}

//: widen_e5m2
// It is the upper byte of an f16.
template <class V>
INLINE Like<f32, V> widen_e5m2(V byte) {
  return widen_f16(convert<f16>(convert<i16>(byte) << 8));
}

//: widen_e4m3
// As an f16 it is 256 times too small. Only its NaN carries into the exponent's top bit.
template <class V>
INLINE Like<f32, V> widen_e4m3(V byte) {
  const auto bits = convert<f16>(convert<i16>(byte) << 7) & 0xbf80;
  return widen_f16(convert<f16>(bits | (bits + 0x80 & 0x4000))) * 256;
}

//: narrow_fp8
// To kFraction bits after the point, with magnitudes cut off at the code kMost. Beside kAnchor an
// f32 has the spacing of the subnormals, so an addition rounds those.
template <int kFraction, int kBias, int kMost, class V>
INLINE Like<i8, V> narrow_fp8(V x) {
  using Bits = Like<i32, V>;
  constexpr int kDropped = 23 - kFraction;
  constexpr f32 kAnchor = 1 << (kDropped + 1 - kBias);
  const Bits magnitude = reinterpret<i32>(absolute(x));
  const Bits subnormal = reinterpret<i32>(absolute(x) + kAnchor) & 0xff;
  const Bits normal = (magnitude - ((127 - kBias) << 23) + ((1 << (kDropped - 1)) - 1) +
                       (magnitude >> kDropped & 1)) >>
                      kDropped;
  const Bits number =
      magnitude < (128 - kBias) << 23 ? subnormal : lesser(normal, fill<Bits>(kMost));
  return convert<i8>((x != x ? fill<Bits>(0x7f) : number) | (reinterpret<i32>(x) >> 24 & 0x80));
}

//: narrow_e4m3
template <class V>
INLINE Like<e4m3, V> narrow_e4m3(V x) {
  return narrow_fp8<3, 7, 0x7e>(x);
}

//: narrow_e5m2
template <class V>
INLINE Like<e5m2, V> narrow_e5m2(V x) {
  return narrow_fp8<2, 15, 0x7c>(x);
}

//: round_e4m3
template <class V>
INLINE V round_e4m3(V x) {
  return widen_e4m3(narrow_e4m3(x));
}

//: round_e5m2
template <class V>
INLINE V round_e5m2(V x) {
  return widen_e5m2(narrow_e5m2(x));
}
