#pragma once

// CUDA's built-ins for a host compiler. It precedes each emulated kernel, and includes no standard
// header, so that kernels build quickly.
#include "interface.h"

#define __device__
#define __global__
#define __grid_constant__
#define __noinline__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __shared__ static __attribute__((section("shared_memory")))
#define threadIdx emulator::device.thread
#define blockIdx emulator::device.block

namespace emulator {

static Device device;

template <class To, class From>
inline To cast(From from) {
  return __builtin_bit_cast(To, from);
}

template <class... Arguments>
inline void call(void (*kernel)(Arguments...), void** arguments) {
  struct Ordered {
    Ordered(void (*kernel)(Arguments...), Arguments... values) { kernel(values...); }
  };
  Ordered{kernel, *static_cast<Arguments*>(*arguments++)...};
}

struct TransactionBarrier {
  int bytes_due;
  unsigned stamp;
};
inline constexpr unsigned kInitialised = 0x600d600d;

}  // namespace emulator

#define EMULATOR_UNARY(name)      \
  extern "C" double name(double); \
  extern "C" float name##f(float);
#define EMULATOR_BINARY(name)             \
  extern "C" double name(double, double); \
  extern "C" float name##f(float, float);
// clang-format off
EMULATOR_UNARY(fabs) EMULATOR_UNARY(floor) EMULATOR_UNARY(ceil) EMULATOR_UNARY(trunc)
EMULATOR_UNARY(rint) EMULATOR_UNARY(sqrt) EMULATOR_UNARY(exp) EMULATOR_UNARY(exp2)
EMULATOR_UNARY(expm1) EMULATOR_UNARY(log) EMULATOR_UNARY(log2) EMULATOR_UNARY(log10)
EMULATOR_UNARY(log1p) EMULATOR_UNARY(sin) EMULATOR_UNARY(cos) EMULATOR_UNARY(tan)
EMULATOR_UNARY(asin) EMULATOR_UNARY(acos) EMULATOR_UNARY(atan) EMULATOR_UNARY(sinh)
EMULATOR_UNARY(cosh) EMULATOR_UNARY(tanh) EMULATOR_UNARY(asinh) EMULATOR_UNARY(acosh)
EMULATOR_UNARY(atanh) EMULATOR_UNARY(erf) EMULATOR_UNARY(erfc) EMULATOR_UNARY(lgamma)
EMULATOR_BINARY(fmod) EMULATOR_BINARY(pow) EMULATOR_BINARY(atan2) EMULATOR_BINARY(copysign)
EMULATOR_BINARY(hypot)
    // clang-format on
    extern "C" double fma(double, double, double);
extern "C" float fmaf(float, float, float);
inline void memcpy(void* to, const void* from, unsigned long bytes) {
  for (unsigned long i = 0; i < bytes; ++i)
    static_cast<char*>(to)[i] = static_cast<const char*>(from)[i];
}
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return static_cast<float>(rsqrt(x)); }

inline unsigned __umulhi(unsigned a, unsigned b) { return 1ULL * a * b >> 32; }

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (1ULL * high << 32 | low) >> shift % 32;
}

inline long long clock64() {
  static long long cycles = 0;
  return cycles += 1 << 20;
}

inline void __syncthreads() { emulator::device.sync_block(); }
inline void __syncwarp() { emulator::device.exchange({}); }

__shared__ int block_vote;

inline int __syncthreads_or(int flag) {
  __syncthreads();
  block_vote = 0;
  __syncthreads();
  block_vote |= flag;
  __syncthreads();
  return block_vote;
}

inline unsigned __shfl_xor_sync(unsigned, unsigned word, unsigned bits) {
  return emulator::device.exchange({word})[threadIdx.x % 32 ^ bits].at[0];
}

inline unsigned __shfl_sync(unsigned, unsigned word, unsigned lane, unsigned width) {
  return emulator::device.exchange({word})[threadIdx.x % 32 / width * width + lane % width].at[0];
}

inline unsigned __ballot_sync(unsigned, bool flag) {
  const emulator::Words* const lanes = emulator::device.exchange({flag});
  unsigned flags = 0;
  for (int lane = 0; lane < 32; ++lane) flags |= lanes[lane].at[0] << lane;
  return flags;
}

inline int __ffs(unsigned word) { return __builtin_ffs(word); }

inline void __assertfail(const char* message, const char*, unsigned, const char*, unsigned long) {
  emulator::device.fail(emulator::kAssertionFailed, message);
}

// Kernels are built with -fsanitize=alignment, which calls this.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) {
  emulator::device.fail(emulator::kMisalignedAddress, "misaligned address");
}

// Threads take turns, so a plain update is atomic.
template <class T>
inline T atomicAdd(T* place, T value) {
  const T old = *place;
  *place = old + value;
  return old;
}

template <class T>
inline T atomicMax(T* place, T value) {
  const T old = *place;
  if (old < value) *place = value;
  return old;
}

inline unsigned short atomicCAS(unsigned short* place, unsigned short expected,
                                unsigned short value) {
  const unsigned short old = *place;
  if (old == expected) *place = value;
  return old;
}

inline float ptx_widen_f16(unsigned short x) {
  const unsigned sign = (x & 0x8000U) << 16;
  const unsigned rest = (x & 0x7fffU) << 13;
  const float size = rest >= 0x0f800000U ? emulator::cast<float>(rest | 0x7f800000U)
                                         : emulator::cast<float>(rest) * 0x1p112F;
  return emulator::cast<float>(emulator::cast<unsigned>(size) | sign);
}

inline unsigned ptx_narrow_f16x2(float low, float high) {
  const auto narrow = [](float x) -> unsigned {
    const unsigned sign = emulator::cast<unsigned>(x) >> 16 & 0x8000;
    const float size = fabsf(x);
    if (x != x) return 0x7fff;
    if (size >= 65520.0F) return sign | 0x7c00;
    if (size < 0x1p-14F) return sign | static_cast<unsigned>(rintf(size * 0x1p24F));
    const unsigned bits = emulator::cast<unsigned>(size) - (112U << 23);
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
  };
  return narrow(low) | narrow(high) << 16;
}

inline unsigned ptx_narrow_bf16x2(float low, float high) {
  const auto narrow = [](float x) {
    const auto bits = emulator::cast<unsigned>(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return narrow(low) | narrow(high) << 16;
}

inline float ptx_max(float a, float b) { return a != a || a > b ? a : b; }
inline float ptx_min(float a, float b) { return a != a || a < b ? a : b; }
inline float ptx_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float ptx_reciprocal(float x) { return 1 / x; }
inline float ptx_divide(float a, float b) { return a / b; }
inline unsigned ptx_opaque(unsigned word, bool) { return word; }
inline bool ptx_await_earlier_kernels() { return true; }
inline void ptx_start_next_kernel(unsigned /*most_blocks*/ = 0) {}
inline void ptx_finish_issuing() {}
inline bool ptx_never(unsigned) { return false; }
inline void ptx_need(unsigned) {}
inline unsigned ptx_in_register(unsigned constant) { return constant; }
// Reads the byte, so that a stray address is noticed.
inline void ptx_prefetch(const void* place) { *static_cast<const volatile char*>(place); }

inline void ptx_load_once(unsigned* to, const void* from, int words) {
  if (reinterpret_cast<unsigned long>(from) % (4 * words) != 0)
    emulator::device.fail(emulator::kMisalignedAddress, "misaligned address");
  memcpy(to, from, 4 * words);
}

namespace emulator {

inline unsigned short half_of(unsigned word, int which) { return word >> 16 * which; }

// mma.m16n8k16, with the fragments' layouts of the PTX manual.
inline void multiply(float* top, float* bottom, const unsigned* a, const unsigned* b,
                     float (*widen)(unsigned short)) {
  const Words* const lanes = device.exchange({a[0], a[1], a[2], a[3], b[0], b[1]});
  const auto left = [&](int m, int k) {
    return widen(half_of(lanes[m % 8 * 4 + k % 8 / 2].at[m / 8 + k / 8 * 2], k % 2));
  };
  const auto right = [&](int k, int n) {
    return widen(half_of(lanes[n * 4 + k % 8 / 2].at[4 + k / 8], k % 2));
  };
  const int lane = device.thread.x % 32;
  for (int i = 0; i < 4; ++i) {
    const int m = lane / 4 + i / 2 * 8, n = lane % 4 * 2 + i % 2;
    float& sum = (i < 2 ? top : bottom)[i % 2];
    double exact = sum;
    for (int k = 0; k < 16; ++k) exact += static_cast<double>(left(m, k)) * right(k, n);
    sum = static_cast<float>(exact);
  }
}

}  // namespace emulator

inline void ptx_mma_f16(float* top, float* bottom, const unsigned* a, const unsigned* b) {
  emulator::multiply(top, bottom, a, b, ptx_widen_f16);
}

inline void ptx_mma_bf16(float* top, float* bottom, const unsigned* a, const unsigned* b) {
  emulator::multiply(top, bottom, a, b,
                     [](unsigned short x) { return emulator::cast<float>(unsigned{x} << 16); });
}

inline unsigned ptx_transpose(unsigned pair) {
  const emulator::Words* const lanes = emulator::device.exchange({pair});
  const auto before = [&](int row, int column) -> unsigned {
    return emulator::half_of(lanes[row * 4 + column / 2].at[0], column % 2);
  };
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  return before(column, row) | before(column + 1, row) << 16;
}

inline void ptx_add_four(float* place, float a, float b, float c, float d) {
  struct alignas(16) Four {
    float a, b, c, d;
  };
  Four& sums = *reinterpret_cast<Four*>(place);
  sums = {sums.a + a, sums.b + b, sums.c + c, sums.d + d};
}

inline void ptx_cluster_arrive() { emulator::device.arrive_at_cluster(); }
inline void ptx_cluster_wait() { emulator::device.wait_for_cluster(); }

inline void ptx_cluster_sync() {
  ptx_cluster_arrive();
  ptx_cluster_wait();
}

inline void ptx_expect_bytes(unsigned long long* barrier, unsigned bytes) {
  *barrier = emulator::cast<unsigned long long>(
      emulator::TransactionBarrier{static_cast<int>(bytes), emulator::kInitialised});
}

inline void ptx_send(unsigned block, unsigned* place, unsigned word, unsigned long long* barrier) {
  auto* remote =
      static_cast<emulator::TransactionBarrier*>(emulator::device.in_block(block, barrier));
  if (remote->stamp != emulator::kInitialised || remote->bytes_due < 4) {
    emulator::device.fail(emulator::kLaunchFailed, "a send that its barrier did not expect");
  }
  *static_cast<unsigned*>(emulator::device.in_block(block, place)) = word;
  remote->bytes_due -= 4;
}

inline bool ptx_has_opened(const unsigned long long* barrier) {
  if (emulator::cast<emulator::TransactionBarrier>(*barrier).bytes_due == 0) return true;
  emulator::device.let_others_run();
  return false;
}

// So that the section exists even if the kernel has no shared memory.
__shared__ __attribute__((used)) char shared_placeholder;
extern "C" __attribute__((visibility("hidden"))) char __start_shared_memory[];
extern "C" __attribute__((visibility("hidden"))) char __stop_shared_memory[];

// Follows the kernel's text.
#define EMULATOR_EXPORT(name, most_threads, cluster)             \
  extern "C" const emulator::Kernel emulated_##name{             \
      [](void** arguments) { emulator::call(name, arguments); }, \
      &emulator::device,                                         \
      __start_shared_memory,                                     \
      __stop_shared_memory,                                      \
      most_threads,                                              \
      cluster};
