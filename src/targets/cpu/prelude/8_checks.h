// Checks on the user's data. A kernel notes its first fault and goes on with a harmless value.

//: Fault
// The host has the same layout in driver/function.cpp.
struct Fault {
  enum : i64 { kNone, kIndex, kDivision, kProbability, kMemory } kind;
  i64 index;
  i64 size;
};

//: check_index
template <class V>
INLINE V check_index(Fault& fault, Lanes live, V index, idx size) {
  const auto inside = as_bool(reinterpret<u64>(index) < u64(size));
  const Lanes outside = live & ~lanes_where(inside);
  if (__builtin_expect(outside != 0 && fault.kind == Fault::kNone, 0)) {
    if constexpr (Packed<V>) {
      fault = {Fault::kIndex, index[__builtin_ctz(outside)], size};
    } else {
      fault = {Fault::kIndex, index, size};
    }
  }
  if constexpr (Packed<V>) {
    return live_or(live & ~outside, index, 0);
  } else {
    return live != 0 && inside ? index : 0;
  }
}

//: check_divisor
template <class V>
INLINE V check_divisor(Fault& fault, Lanes live, V divisor) {
  if ((live & lanes_where(as_bool(divisor == 0))) != 0 && fault.kind == Fault::kNone) {
    fault.kind = Fault::kDivision;
  }
  return divisor;
}

//: check_probability
template <class V>
INLINE V check_probability(Fault& fault, Lanes live, V value) {
  const Lanes inside = lanes_where(as_bool(value >= 0)) & lanes_where(as_bool(value <= 1));
  if ((live & ~inside) != 0 && fault.kind == Fault::kNone) fault.kind = Fault::kProbability;
  return value;
}
