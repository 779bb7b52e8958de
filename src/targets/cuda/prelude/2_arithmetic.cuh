// The scalar operations of the loop form, under the names that name_of(OpKind) gives.

//: is_float
template <class T>
constexpr bool is_float = T(0.5) > T(0) && T(0.5) < T(1);

//: wrapping
// Signed overflow is undefined, so integers are computed unsigned.
template <class T>
__device__ inline auto wrapping(T x) {
  if constexpr (sizeof(T) == 8) {
    return u64(x);
  } else {
    return u32(x);
  }
}

//: convert
// A float becomes a small integer by way of i64, as in eager.
template <class To, class From>
__device__ inline To convert(From x) {
  constexpr bool is_small_integer = sizeof(To) < 4 && To(2) != To(1);
  if constexpr (is_float<From> && is_small_integer) {
    return To(i64(x));
  } else {
    return To(x);
  }
}

//: small_to_float
// x + offset, by way of the mantissa of 2^23: a multiprocessor converts integers more slowly than it
// reads quantised weights. `sign` is the top bit of `mask` if x can be negative.
__device__ inline f32 small_to_float(i32 x, u32 mask, i32 sign, i32 offset) {
  const u32 bits = (u32(x) & mask) ^ ptx_in_register(0x4b000000u | sign);
  return bit_cast<f32>(bits) - f32((1 << 23) + sign - offset);
}

//: neg
template <class T>
__device__ inline T neg(T a) {
  if constexpr (is_float<T>) {
    return -a;
  } else {
    return T(0 - wrapping(a));
  }
}

//: absolute
template <class T>
__device__ inline T absolute(T a) {
  return a < T(0) ? neg(a) : a;
}
__device__ inline f32 absolute(f32 a) { return fabsf(a); }
__device__ inline f64 absolute(f64 a) { return fabs(a); }

//: add
template <class T>
__device__ inline T add(T a, T b) {
  if constexpr (is_float<T>) {
    return a + b;
  } else {
    return T(wrapping(a) + wrapping(b));
  }
}

//: sub
template <class T>
__device__ inline T sub(T a, T b) {
  if constexpr (is_float<T>) {
    return a - b;
  } else {
    return T(wrapping(a) - wrapping(b));
  }
}

//: mul
template <class T>
__device__ inline T mul(T a, T b) {
  if constexpr (is_float<T>) {
    return a * b;
  } else {
    return T(wrapping(a) * wrapping(b));
  }
}

//: minimum
template <class T>
__device__ inline T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}
__device__ inline f32 minimum(f32 a, f32 b) { return ptx_min(a, b); }

//: maximum
template <class T>
__device__ inline T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}
__device__ inline f32 maximum(f32 a, f32 b) { return ptx_max(a, b); }

//: eq
template <class T>
__device__ inline bool eq(T a, T b) {
  return a == b;
}

//: ne
template <class T>
__device__ inline bool ne(T a, T b) {
  return a != b;
}

//: lt
template <class T>
__device__ inline bool lt(T a, T b) {
  return a < b;
}

//: le
template <class T>
__device__ inline bool le(T a, T b) {
  return a <= b;
}

//: choose
template <class T>
__device__ inline T choose(bool condition, T a, T b) {
  return condition ? a : b;
}

//: any_of
template <int N>
__device__ inline bool any_of(const bool (&tests)[N]) {
  bool any = false;
  UNROLL for (int i = 0; i < N; ++i) any |= tests[i];
  return any;
}

//: bit_not
template <class T>
__device__ inline T bit_not(T a) {
  return T(~a);
}
__device__ inline bool bit_not(bool a) { return !a; }

//: bit_and
template <class T>
__device__ inline T bit_and(T a, T b) {
  return T(a & b);
}
// Conditions then stay in predicate registers.
__device__ inline bool bit_and(bool a, bool b) { return a && b; }

//: bit_or
template <class T>
__device__ inline T bit_or(T a, T b) {
  return T(a | b);
}
__device__ inline bool bit_or(bool a, bool b) { return a || b; }

//: bit_xor
template <class T>
__device__ inline T bit_xor(T a, T b) {
  return T(a ^ b);
}

//: shift_left
template <class T>
__device__ inline T shift_left(T a, T b) {
  return T(wrapping(a) << b);
}

//: shift_right
template <class T>
__device__ inline T shift_right(T a, T b) {
  return T(a >> b);
}

//: trunc_div
template <class T>
__device__ inline T trunc_div(T a, T b) {
  if (b == T(0)) return T(0);
  return b < T(0) && b == T(-1) ? neg(a) : T(a / b);
}

//: trunc_rem
template <class T>
__device__ inline T trunc_rem(T a, T b) {
  return b == T(0) || (b < T(0) && b == T(-1)) ? T(0) : T(a % b);
}

//: divide
template <class T>
__device__ inline T divide(T a, T b) {
  return a / b;
}
