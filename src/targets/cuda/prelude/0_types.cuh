// The scalar types and the index helpers. `idx` and `uidx` are defined by the kernel.

//: u8 i8 i16 i32 i64 u16 u32 u64 f32 f64 e4m3 e5m2 f16 bf16
using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using i16 = short;
using u32 = unsigned;
using i32 = int;
using u64 = unsigned long long;
using i64 = long long;
using e4m3 = i8;
using e5m2 = i8;
using f16 = u16;
using bf16 = u16;
using f32 = float;
using f64 = double;

//: UNROLL
#define UNROLL _Pragma("unroll")

//: bit_cast
template <class To, class From>
__device__ inline To bit_cast(From from) {
  union {
    From from;
    To to;
  } both{from};
  return both.to;
}

//: reinterpret
template <class To, class From>
__device__ inline To reinterpret(From from) {
  return bit_cast<To>(from);
}

//: infinity
template <class T>
__device__ inline T infinity() {
  return T(bit_cast<f32>(0x7f800000u));
}

//: not_a_number
template <class T>
__device__ inline T not_a_number() {
  return T(bit_cast<f32>(0x7fc00000u));
}

//: index_min
__device__ inline idx index_min(idx a, idx b) { return a < b ? a : b; }

//: position_min
__device__ inline uidx position_min(uidx a, uidx b) { return a < b ? a : b; }

//: index_max
__device__ inline idx index_max(idx a, idx b) { return a < b ? b : a; }

//: index_floor_div
__device__ inline idx index_floor_div(idx a, idx b) { return a / b - (a % b < 0); }

//: index_floor_mod
__device__ inline idx index_floor_mod(idx a, idx b) { return a % b + (a % b < 0 ? b : 0); }

//: index_div
__device__ inline idx index_div(u32 x, i64 reciprocal) {
  return idx((__umulhi(x, u32(reciprocal)) + x) >> u32(reciprocal >> 32));
}

//: index_mod
__device__ inline idx index_mod(u32 x, i64 reciprocal, idx divisor) {
  return idx(x - u32(index_div(x, reciprocal)) * u32(divisor));
}

//: Fault
// A check only notes its fault: a call would keep the loads around it from being issued together.
struct Fault {
  bool index = false, probability = false;
};

//: check_index
__device__ inline i64 check_index(i64 index, i64 size, Fault& fault) {
  const bool inside = u64(index) < u64(size);
  fault.index |= !inside;
  return inside ? index : 0;
}

//: check_probability
template <class T>
__device__ inline T check_probability(T value, Fault& fault) {
  fault.probability |= !(value >= 0 && value <= 1);
  return value;
}

//: assert_no_fault
__device__ inline void assert_no_fault(Fault fault, const char* kernel) {
  if (fault.index) __assertfail("index out of range", "ferrite", 0, kernel, 1);
  if (fault.probability) __assertfail("a probability is not in [0, 1]", "ferrite", 0, kernel, 1);
}
