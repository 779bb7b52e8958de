// The operations that take a few instructions, on scalars and packs alike.

//: neg
template <class V>
INLINE V neg(V a) {
  return V(-a);
}
//: add
template <class V>
INLINE V add(V a, V b) {
  return V(a + b);
}
//: sub
template <class V>
INLINE V sub(V a, V b) {
  return V(a - b);
}
//: mul
template <class V>
INLINE V mul(V a, V b) {
  return V(a * b);
}
//: divide divide_relaxed
template <class V>
INLINE V divide(V a, V b) {
  return a / b;
}
#define divide_relaxed divide

//: is_real
template <class V>
constexpr bool is_real = Same<Lane<V>, f32> || Same<Lane<V>, f64>;

//: with_sign_of
// `magnitude` must have its sign bit clear.
template <class V>
INLINE V with_sign_of(V sign, V magnitude) {
  if constexpr (sizeof(Lane<V>) == 4) {
    return reinterpret<f32>(reinterpret<u32>(magnitude) | (reinterpret<u32>(sign) & 1u << 31));
  } else {
    return reinterpret<f64>(reinterpret<u64>(magnitude) | (reinterpret<u64>(sign) & 1ull << 63));
  }
}

//: absolute
template <class V>
INLINE V absolute(V a) {
  if constexpr (Same<Lane<V>, f32>) {
    return reinterpret<f32>(reinterpret<u32>(a) & ~0u >> 1);
  } else if constexpr (Same<Lane<V>, f64>) {
    return reinterpret<f64>(reinterpret<u64>(a) & ~0ull >> 1);
  } else {
    return a < 0 ? V(-a) : a;
  }
}

//: f_copysign
template <class V>
INLINE V f_copysign(V a, V b) {
  return with_sign_of(b, absolute(a));
}

//: kept_apart
// GCC 12 crashes where it folds a selection into an extreme of 8- or 16-bit lanes.
template <class V>
INLINE V kept_apart(V x) {
#if defined(__AVX512BW__)
  if constexpr (sizeof(V) >= 16 && sizeof(Lane<V>) <= 2) asm("" : "+v"(x));
#endif
  return x;
}

//: lesser greater
// Both give b if either is NaN, as x86 does. GCC would compare and blend, at thrice the latency.
#if defined(__AVX__)
#define X86_EXTREME(name)                                                                  \
  if constexpr (sizeof(V) >= 16 && is_real<V>) {                                           \
    if constexpr (sizeof(a[0]) == 4) asm(name "ps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b)); \
    if constexpr (sizeof(a[0]) == 8) asm(name "pd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b)); \
    return a;                                                                              \
  }
#else
#define X86_EXTREME(name)
#endif
template <class V>
INLINE V lesser(V a, V b) {
  X86_EXTREME("vmin")
  return kept_apart<V>(a < b ? a : b);
}
template <class V>
INLINE V greater(V a, V b) {
  X86_EXTREME("vmax")
  return kept_apart<V>(b < a ? a : b);
}
//: minimum
template <class V>
INLINE V minimum(V a, V b) {
  const V least = lesser(b, a);
  return b != b ? b : least;
}
//: maximum
template <class V>
INLINE V maximum(V a, V b) {
  const V most = greater(b, a);
  return b != b ? b : most;
}

//: eq
template <class V>
INLINE Like<bool, V> eq(V a, V b) {
  return as_bool(a == b);
}
//: ne
template <class V>
INLINE Like<bool, V> ne(V a, V b) {
  return as_bool(a != b);
}
//: lt
template <class V>
INLINE Like<bool, V> lt(V a, V b) {
  return as_bool(a < b);
}
//: le
template <class V>
INLINE Like<bool, V> le(V a, V b) {
  return as_bool(a <= b);
}
//: choose
template <class V>
INLINE V choose(Like<bool, V> condition, V a, V b) {
  if constexpr (Packed<V>) {
    return kept_apart<V>(__builtin_convertvector(condition, decltype(a < b)) != 0 ? a : b);
  } else {
    return condition ? a : b;
  }
}

//: logical_not
template <class V>
INLINE V logical_not(V a) {
  return as_bool(a == 0);
}
//: bit_not
template <class V>
INLINE V bit_not(V a) {
  return V(~a);
}
//: bit_and
template <class V>
INLINE V bit_and(V a, V b) {
  return V(a & b);
}
//: bit_or
template <class V>
INLINE V bit_or(V a, V b) {
  return V(a | b);
}
//: bit_xor
template <class V>
INLINE V bit_xor(V a, V b) {
  return V(a ^ b);
}
//: shift_left
template <class V>
INLINE V shift_left(V a, V b) {
  return V(a << b);
}
//: shift_right
template <class V>
INLINE V shift_right(V a, V b) {
  return V(a >> b);
}

//: trunc_div
template <class V>
INLINE V trunc_div(V a, V b) {
  if constexpr (Packed<V>) {
    return by_lane<Lane<V>>([&](int lane) { return trunc_div(a[lane], b[lane]); });
  } else {
    return V(b == 0 ? 0 : b == -1 ? -a : a / b);
  }
}
//: trunc_rem
template <class V>
INLINE V trunc_rem(V a, V b) {
  if constexpr (Packed<V>) {
    return by_lane<Lane<V>>([&](int lane) { return trunc_rem(a[lane], b[lane]); });
  } else {
    return V(b == 0 || b == -1 ? 0 : a % b);
  }
}
